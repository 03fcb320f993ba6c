"""The resize methods of model.toml. Each reproduces the library that it is named after, on float32 pixels."""

import cv2
import numpy as np
from PIL import Image

from dicom_ai.arrays import Float32Array
from dicom_ai.models.onnx.config import Resize

_OPENCV_FLAGS = {
    Resize.OPENCV_NEAREST: cv2.INTER_NEAREST,
    Resize.OPENCV_LINEAR: cv2.INTER_LINEAR,
    Resize.OPENCV_CUBIC: cv2.INTER_CUBIC,
    Resize.OPENCV_AREA: cv2.INTER_AREA,
    Resize.OPENCV_LANCZOS4: cv2.INTER_LANCZOS4,
    # Preprocessing runs without torch. Without antialiasing torch uses OpenCV's kernels, and with it Pillow's.
    Resize.TORCH_BILINEAR: cv2.INTER_LINEAR,
    Resize.TORCH_BICUBIC: cv2.INTER_CUBIC,
}
_PILLOW_FILTERS = {
    Resize.PILLOW_NEAREST: Image.Resampling.NEAREST,
    Resize.PILLOW_BOX: Image.Resampling.BOX,
    Resize.PILLOW_BILINEAR: Image.Resampling.BILINEAR,
    Resize.PILLOW_HAMMING: Image.Resampling.HAMMING,
    Resize.PILLOW_BICUBIC: Image.Resampling.BICUBIC,
    Resize.PILLOW_LANCZOS: Image.Resampling.LANCZOS,
    Resize.TORCHVISION_BILINEAR: Image.Resampling.BILINEAR,
    Resize.TORCHVISION_BICUBIC: Image.Resampling.BICUBIC,
}


def resize_pixels(pixels: Float32Array, row_count: int, column_count: int, method: Resize) -> Float32Array:
    """Return `pixels` resized to (`row_count`, `column_count`) by `method`. A kernel's overshoot is not clipped."""
    if method is Resize.AUTO:
        method = Resize.OPENCV_AREA if pixels.size > row_count * column_count else Resize.OPENCV_LINEAR
    if method in _OPENCV_FLAGS:
        resized = cv2.resize(pixels, (column_count, row_count), interpolation=_OPENCV_FLAGS[method])
        return np.asarray(resized, np.float32)
    if method in _PILLOW_FILTERS:
        return np.array(Image.fromarray(pixels).resize((column_count, row_count), _PILLOW_FILTERS[method]), np.float32)
    # torch computes nearest-neighbour indices in float32, so they differ from OpenCV's for some sizes.
    rows, columns = (
        (np.arange(count, dtype=np.float32) * (np.float32(size) / np.float32(count))).astype(np.intp)
        for size, count in zip(pixels.shape, (row_count, column_count), strict=True)
    )
    return pixels[np.ix_(rows, columns)]
