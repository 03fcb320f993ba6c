"""The family for a site's own model: an ONNX file that scores one image at a time, described by a model.toml.

ONNX Runtime is imported only when a model is imported or loaded.
"""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from dicom_ai.arrays import FloatArray
from dicom_ai.errors import DicomAiError, require_extra
from dicom_ai.mammogram.exam import Exam
from dicom_ai.models.manifest import Manifest
from dicom_ai.models.onnx.config import OnnxConfig, Resize
from dicom_ai.models.onnx.preprocessing import frame_exam
from dicom_ai.models.protocol import Abilities, Framing, Imported, ImportRequest, Model
from dicom_ai.settings.options import Precision

MAX_PYTHON_VERSION = (3, 14)  # the latest for which ONNX Runtime has a build


class OnnxFamily:
    """Imports and loads any ONNX network that scores one image at a time."""

    design = OnnxConfig
    weights_file = "model.onnx"

    def recognises(self, folder: Path) -> bool:
        """Return whether `folder` contains an .onnx file."""
        return bool(_list_onnx_files(folder))

    def import_folder(self, request: ImportRequest) -> Imported:
        """Return the bundle contents for `request`, after a smoke test of the network against its model.toml."""
        with _require_onnx_packages():
            from dicom_ai.models.onnx.importing import import_onnx

        return import_onnx(request, _list_onnx_files(request.folder))

    def load(self, manifest: Manifest, weights: bytes, precision: Precision, device: str) -> Model:
        """Return the model of `manifest` and `weights` on `device`. It runs as exported, and ignores `precision`."""
        with _require_onnx_packages():
            from dicom_ai.models.onnx.model import OnnxModel

        return OnnxModel(manifest, weights, device)

    def abilities(self, manifest: Manifest) -> Abilities:
        """Return the capabilities of the model of `manifest`, which has heatmaps if its model.toml has a [map]."""
        return Abilities(heatmaps=OnnxConfig.from_manifest(manifest).map is not None, any_views=True)

    def frame(self, manifest: Manifest, exam: Exam) -> tuple[Exam, Sequence[Framing]]:
        """Return the usable part of `exam`, and the regions that the model of `manifest` crops from its images."""
        exam, framed_images = frame_exam(exam, OnnxConfig.from_manifest(manifest).input)
        return exam, [framed_image.framing for framed_image in framed_images]

    def describe_input(self, manifest: Manifest) -> str:
        """Return the dtype and the shape of the input of the model of `manifest`, and its model.toml settings."""
        config = OnnxConfig.from_manifest(manifest).input
        keys = ("crop", "fit", "facing", "resize", "scaling", "scale_before_resize", "subtract", "divide")
        settings = {key: json.dumps(getattr(config, key)) for key in keys}
        if config.resize is Resize.AUTO:
            settings["resize"] += f" ({Resize.OPENCV_AREA} to downscale, {Resize.OPENCV_LINEAR} to upscale)"
        return f"{config.dtype} {config.shape}, " + ", ".join(f"{key}={value}" for key, value in settings.items())

    def build_input_tensors(self, manifest: Manifest, exam: Exam) -> Sequence[FloatArray]:
        """Return the tensor that the model of `manifest` receives for each usable image of `exam`."""
        _, framed_images = frame_exam(exam, OnnxConfig.from_manifest(manifest).input)
        return [framed_image.to_tensor() for framed_image in framed_images]


FAMILY = OnnxFamily()


@contextmanager
def _require_onnx_packages() -> Iterator[None]:
    """Convert a failed import in the block to a DicomAiError that says how to get the packages."""
    with require_extra("onnx"):
        try:
            yield
        except ModuleNotFoundError as error:
            if (version := tuple(sys.version_info[:2])) <= MAX_PYTHON_VERSION:
                raise
            current, required = (f"Python {major}.{minor}" for major, minor in (version, MAX_PYTHON_VERSION))
            raise DicomAiError(
                f"An ONNX model needs {required}, because ONNX Runtime has no build for {current}. "
                f"Install dicom-ai with the 'onnx' extra under {required}."
            ) from error


def _list_onnx_files(directory: Path) -> list[Path]:
    """Return the .onnx files, without hidden ones such as the ._model.onnx that macOS writes to removable drives."""
    return sorted(file for file in directory.glob("[!.]*") if file.suffix.lower() == ".onnx")
