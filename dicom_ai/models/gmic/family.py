"""The GMIC family, which is trainable and published. torch is imported only when weights are needed."""

from collections.abc import Sequence
from pathlib import Path
from types import MappingProxyType

from dicom_ai.mammogram.exam import Exam
from dicom_ai.models.common.windows import frame_exam
from dicom_ai.models.download import find_local_file
from dicom_ai.models.gmic.config import GmicConfig
from dicom_ai.models.gmic.published import MEMBER_FILES, NAME, REPOSITORY
from dicom_ai.models.manifest import Manifest
from dicom_ai.models.protocol import Abilities, Framing, Imported, ImportRequest, Model, Preparation
from dicom_ai.models.published import PublishedFiles
from dicom_ai.settings.options import Precision


class GmicFamily:
    """GMIC, and the models that are retrained from it."""

    design = GmicConfig
    weights_file = "weights.safetensors"
    repository = REPOSITORY
    files = MappingProxyType({NAME: PublishedFiles(MEMBER_FILES)})

    def recognises(self, folder: Path) -> bool:
        """Return whether `folder` holds any member's checkpoint under its published name."""
        return any(find_local_file(folder, path) for path in MEMBER_FILES)

    def import_folder(self, request: ImportRequest) -> Imported:
        """Return a bundle's content, converted from the checkpoints that `request` names."""
        from dicom_ai.models.gmic.checkpoints import import_checkpoints

        return import_checkpoints(request)

    def load(self, manifest: Manifest, weights: bytes, precision: Precision, device: str) -> Model:
        """Return the model of `manifest` with `weights`, at `precision` on `device`."""
        from dicom_ai.models.gmic.model import GmicModel

        return GmicModel(manifest, weights, precision, device)

    def abilities(self, manifest: Manifest) -> Abilities:
        """Return the same abilities for any `manifest`: GMIC has saliency maps, and scores each image separately."""
        return Abilities(heatmaps=True, any_views=True)

    def frame(self, manifest: Manifest, exam: Exam) -> tuple[Exam, Sequence[Framing]]:
        """Return the crop and the central window of each image of `exam`."""
        return frame_exam(exam, GmicConfig.from_manifest(manifest).geometry)

    def preparation(self, manifest: Manifest, weights_path: Path) -> Preparation:
        """Return the crop geometry of `manifest`. GMIC has no patch classifier, so `weights_path` is not read."""
        return Preparation(GmicConfig.from_manifest(manifest).model_dump(mode="json")["geometry"])

    def has_published_geometry(self, manifest: Manifest) -> bool:
        """Return whether `manifest` has the crop and window sizes of the published GMIC."""
        return GmicConfig.from_manifest(manifest).geometry == GmicConfig().geometry


FAMILY = GmicFamily()
