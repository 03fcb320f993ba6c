"""Stand-ins for GMIC's weights."""

from dicom_ai.models.bundle import write_bundle
from dicom_ai.models.common.checkpoints import serialize_weights
from dicom_ai.models.common.config import CropGeometry
from dicom_ai.models.gmic.config import GmicConfig
from dicom_ai.models.gmic.networks import Ensemble
from dicom_ai.models.manifest import Manifest, Origin
from dicom_ai.phantom.spec import PHANTOM_INPUT_SPEC
from tests.models.nyu.standins import create_random_module
from tests.models.reference import get_cached_directory

SMALL_CONFIG = GmicConfig(
    geometry=CropGeometry((384, 256), (384, 256), erosion=12, crop_margin=6, jitter=12),
    top_shares=(0.1, 0.2),
    tower_width=2,
    patch_width=4,
    patches=3,
    patch_cells=1,
)


def create_random_ensemble(config=SMALL_CONFIG, seed=0):
    return create_random_module(lambda: Ensemble(config), seed)


def write_random_gmic_bundle(directory, seed=0, *, config=SMALL_CONFIG, ensemble=None, **fields):
    """Write a bundle with random weights, at the phantom model's resolution unless `config` says otherwise."""
    fields = {"name": "tiny-gmic", "origin": Origin.UNVERIFIED, "licence": "none", "input": PHANTOM_INPUT_SPEC} | fields
    manifest = Manifest(family="gmic", design=config.to_dict(), **fields)
    return write_bundle(directory, manifest, serialize_weights(ensemble or create_random_ensemble(config, seed)))


def get_full_size_checkpoints():
    """Return the directory of the reference stand-ins, which the first call creates."""
    return get_cached_directory("standins-gmic", "make_gmic_weights.py")


if __name__ == "__main__":
    get_full_size_checkpoints()
