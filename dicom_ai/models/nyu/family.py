"""The NYU family, which is trainable and published. torch is imported only when weights are needed."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from types import MappingProxyType

from safetensors import safe_open

from dicom_ai.mammogram.exam import Exam
from dicom_ai.models.common.windows import frame_exam
from dicom_ai.models.download import find_local_file
from dicom_ai.models.manifest import Manifest
from dicom_ai.models.nyu.config import Geometry, NyuConfig, OneImageForm
from dicom_ai.models.nyu.published import NYU1, NYU2, REPOSITORY
from dicom_ai.models.protocol import Abilities, Framing, Imported, ImportRequest, Model, Preparation
from dicom_ai.models.published import PublishedFiles
from dicom_ai.settings.options import Precision


class NyuFamily:
    """NYU2, NYU1, the phantom model, and the models that are retrained from them."""

    design = NyuConfig
    weights_file = "weights.safetensors"
    repository = REPOSITORY
    files = MappingProxyType(
        {
            publication.name: PublishedFiles(publication.required, (publication.one_image,))
            for publication in (NYU2, NYU1)
        }
    )

    def recognises(self, folder: Path) -> bool:
        """Return whether `folder` holds a checkpoint of NYU2 or NYU1 under its published name."""
        return any(find_local_file(folder, path) for publication in (NYU2, NYU1) for path in publication.required)

    def import_folder(self, request: ImportRequest) -> Imported:
        """Return a bundle's content, converted from the checkpoints that `request` names."""
        from dicom_ai.models.nyu.checkpoints import import_checkpoints

        return import_checkpoints(request)

    def load(self, manifest: Manifest, weights: bytes, precision: Precision, device: str) -> Model:
        """Return the model of `manifest` with `weights`, at `precision` on `device`."""
        from dicom_ai.models.nyu.model import NyuModel

        return NyuModel(manifest, weights, precision, device)

    def abilities(self, manifest: Manifest) -> Abilities:
        """Return the abilities of `manifest`. An exam that lacks a view needs the one-image form."""
        architecture = NyuConfig.from_manifest(manifest).architecture
        return Abilities(heatmaps=architecture.heatmaps, any_views=architecture.one_image is not OneImageForm.NONE)

    def frame(self, manifest: Manifest, exam: Exam) -> tuple[Exam, Sequence[Framing]]:
        """Return the crop and the central window of each image of `exam`."""
        return frame_exam(exam, NyuConfig.from_manifest(manifest).geometry)

    def preparation(self, manifest: Manifest, weights_path: Path) -> Preparation:
        """Return the geometry of `manifest`, and the hash of any patch classifier in `weights_path`."""
        config = NyuConfig.from_manifest(manifest)
        patch_classifier = _hash_patch_classifier(weights_path) if config.architecture.heatmaps else None
        return Preparation(config.model_dump(mode="json")["geometry"], patch_classifier)

    def has_published_geometry(self, manifest: Manifest) -> bool:
        """Return whether `manifest` has the crop and window sizes of NYU's published models."""
        return NyuConfig.from_manifest(manifest).geometry == Geometry()


FAMILY = NyuFamily()


def _hash_patch_classifier(weights_path: Path) -> str:
    digest = hashlib.sha256()
    with safe_open(weights_path, "numpy") as file:
        for key in filter(lambda key: key.startswith("patch."), sorted(file.keys())):
            digest.update(file.get_tensor(key).tobytes())
    return digest.hexdigest()
