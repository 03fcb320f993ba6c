"""Conversion of a working image to an ONNX model's input, and of the model's map back to stored coordinates."""

from dataclasses import dataclass

import numpy as np

from dicom_ai.arrays import Float32Array, FloatArray
from dicom_ai.mammogram.exam import Exam
from dicom_ai.mammogram.image import Mammogram
from dicom_ai.mammogram.views import Side
from dicom_ai.models.common.config import NYU_INPUT_NEEDS, CropGeometry
from dicom_ai.models.common.crop import crop_images
from dicom_ai.models.common.maps import interpolate_map
from dicom_ai.models.onnx.config import Layout, OnnxInput, Resize, Scaling
from dicom_ai.models.onnx.resizing import resize_pixels
from dicom_ai.models.prediction import Box, ImageMap
from dicom_ai.models.protocol import Framing


@dataclass(frozen=True, eq=False)
class FramedImage:
    """An image, and the region of it that the model receives."""

    image: Mammogram
    framing: Framing
    config: OnnxInput

    @property
    def is_mirrored(self) -> bool:
        """Whether the model expects this breast to face left. A working image faces right."""
        is_right_breast = self.image.view.side is Side.RIGHT
        return self.config.facing == "left" or (self.config.facing == "as hung" and is_right_breast)

    def to_tensor(self) -> FloatArray:
        """Return the network input, with the shape and the dtype that `config` specifies."""
        config, pixels = self.config, self._crop_and_pad()
        # Nearest-neighbour resizing is asymmetric, so a library's result is reproduced only on the mirrored image.
        # "auto" mirrors last, because the order affects rounding, and the scores of installed models must not change.
        is_mirrored_last = self.is_mirrored and config.resize is Resize.AUTO
        if self.is_mirrored and not is_mirrored_last:
            pixels = pixels[:, ::-1]
        if config.scale_before_resize:
            pixels = resize_pixels(_scale_pixels(pixels, config.scaling), config.rows, config.columns, config.resize)
        else:
            pixels = _scale_pixels(resize_pixels(pixels, config.rows, config.columns, config.resize), config.scaling)
        if is_mirrored_last:
            pixels = pixels[:, ::-1]
        channels = np.broadcast_to(pixels, (config.channels, *pixels.shape))
        subtract, divide = (np.reshape(values, (-1, 1, 1)) for values in (config.subtract, config.divide))
        tensor = np.asarray((channels - subtract) / divide, np.float32)[None]
        if config.layout is Layout.CHANNELS_LAST:
            tensor = np.moveaxis(tensor, 1, -1)
        return np.ascontiguousarray(tensor, config.dtype)

    def to_stored_map(self, cells: Float32Array) -> ImageMap:
        """Return `cells`, which tile the network input, as a map of the stored image."""
        working_cells = cells[:, ::-1] if self.is_mirrored else cells
        return interpolate_map(self.image, working_cells, self.framing.window, self.framing.crop)

    def _crop_and_pad(self) -> Float32Array:
        crop, window = self.framing.crop, self.framing.window
        top, bottom, left, right = map(int, (crop.top, crop.bottom, crop.left, crop.right))
        padded = np.zeros((int(window.shape[0]), int(window.shape[1])), np.float32)
        top_padding = top - int(window.top)
        padded[top_padding : top_padding + bottom - top, : right - left] = self.image.pixels[top:bottom, left:right]
        return padded


def frame_exam(exam: Exam, config: OnnxInput) -> tuple[Exam, list[FramedImage]]:
    """Return `exam` without the images that show no breast, and the other images framed as `config` specifies."""
    exam, crops = crop_images(exam, _compute_crop_geometry)
    framed_images = []
    for image, crop in zip(exam.images, crops, strict=True):
        row_count, column_count = image.pixels.shape
        box = crop.box if config.crop == "breast" else Box(0, row_count, 0, column_count)
        window = _pad_to_aspect_ratio(box, config) if config.fit == "pad" else box
        framed_images.append(FramedImage(image, Framing(box, window), config))
    return exam, framed_images


def _compute_crop_geometry(image: Mammogram) -> CropGeometry:
    """Return NYU's crop geometry scaled to `image`. Unscaled, its erosion would remove the breast of a small image."""
    default, scale = CropGeometry(), len(image.pixels) / NYU_INPUT_NEEDS.working_rows
    return CropGeometry(erosion=round(default.erosion * scale), crop_margin=round(default.crop_margin * scale))


def _pad_to_aspect_ratio(box: Box, config: OnnxInput) -> Box:
    """Extend `box` to the input's aspect ratio: equally above and below, or away from the chest wall."""
    height, width = box.shape
    padded_height = max(height, round(width * config.rows / config.columns))
    padded_width = max(width, round(height * config.columns / config.rows))
    top = box.top - (padded_height - height) // 2
    return Box(top, top + padded_height, box.left, box.left + padded_width)


def _scale_pixels(pixels: Float32Array, scaling: Scaling) -> Float32Array:
    if scaling is Scaling.STANDARDISED:
        return np.asarray((pixels - pixels.mean()) / max(float(pixels.std()), 1e-5), np.float32)
    max_value = 255 if scaling is Scaling.BYTE else 1
    return pixels * np.float32(max_value / pixels.max())
