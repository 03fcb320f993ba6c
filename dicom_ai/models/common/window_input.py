"""The backbone's input for one window: the standardised image and, optionally, two heatmaps."""

from dataclasses import dataclass

import cv2
import numpy as np
import torch

from dicom_ai.arrays import Float32Array, IndexArray
from dicom_ai.models.common.crop import Crop, compute_mean_and_std
from dicom_ai.models.common.maps import PatchGrid, compute_patch_weights, multiply_matrices
from dicom_ai.models.common.windows import Window

_CUBIC_SUPPORT_PX = 3  # how far cubic interpolation can spread a pixel


@dataclass(frozen=True, eq=False)
class WindowInput:
    """A window's channels in compact form. Outside `box`, the image equals `background` and the heatmaps are 0."""

    shape: tuple[int, int]
    box: tuple[slice, slice]
    image: Float32Array  # the standardised pixels inside `box`
    background: float
    # Each heatmap is `row_factors[channel] @ column_factors.T`. Both are None for a model without heatmaps.
    row_factors: Float32Array | None
    column_factors: Float32Array | None

    def to_array(self, rows: slice = slice(None)) -> Float32Array:
        """Return `rows` of the input as (channels, rows, columns). The channels are image, benign and malignant."""
        top, bottom, _ = rows.indices(self.shape[0])
        channels = np.empty((1 if self.row_factors is None else 3, bottom - top, self.shape[1]), np.float32)
        channels[0] = self.background
        box_top = self.box[0].start
        tissue = self.image[max(top - box_top, 0) : max(bottom - box_top, 0)]
        channels[0, max(box_top - top, 0) :][: len(tissue), self.box[1]] = tissue
        if self.row_factors is not None and self.column_factors is not None:
            # torch's thread count is per thread, whereas NumPy's BLAS can only be limited for the whole process.
            factors = torch.from_numpy(self.row_factors[:, rows]), torch.from_numpy(self.column_factors).T
            torch.matmul(*factors, out=torch.from_numpy(channels[1:]))
        return channels


def extract_window(crop: Crop, grid: PatchGrid | None, window: Window) -> WindowInput:
    """Return `window` of `crop`, resized and standardised, with the heatmaps of `grid` if there is one."""
    rows, columns = np.arange(window.top, window.bottom), np.arange(window.left, window.right)
    top, left = max(window.top, 0), max(window.left, 0)
    tissue = crop.pixels[top : window.bottom, left : window.right]
    top, left = top - window.top, left - window.left
    pixels = np.zeros((len(rows), len(columns)), np.float32)
    pixels[top : top + tissue.shape[0], left : left + tissue.shape[1]] = tissue

    # A crop that is smaller than a patch was padded, and its heatmaps cover the padding too.
    height, width = (max(length, grid.patch_size if grid else 0) for length in crop.shape)
    box = (_find_covered_range(rows, height, window.shape[0]), _find_covered_range(columns, width, window.shape[1]))
    resized = _resize_image(pixels, window.shape)[box]
    mean, std = compute_mean_and_std(resized, window.shape[0] * window.shape[1])
    image = resized - np.float32(mean)
    image *= np.float32(1 / std)
    if grid is None:
        return WindowInput(window.shape, box, image, -mean / std, None, None)
    # Resizing is linear and separable, so it can be applied to the heatmaps' factors.
    row_weights, column_weights = (
        _resize_image(compute_patch_weights(starts, grid.patch_size, positions), (size, len(starts)))
        for starts, positions, size in zip((grid.rows, grid.columns), (rows, columns), window.shape, strict=True)
    )
    row_factors = multiply_matrices(row_weights, grid.probabilities)
    return WindowInput(window.shape, box, image, -mean / std, row_factors, column_weights)


def _resize_image(image: Float32Array, shape: tuple[int, int]) -> Float32Array:
    return np.asarray(cv2.resize(image, shape[::-1], interpolation=cv2.INTER_CUBIC), np.float32)


def _find_covered_range(positions: IndexArray, crop_length: int, size: int) -> slice:
    """Return the range that the crop can affect, once the window's `positions` on the crop are resized to `size`."""
    scale = size / len(positions)
    first = (-positions[0] - _CUBIC_SUPPORT_PX) * scale
    last = (crop_length - positions[0] + _CUBIC_SUPPORT_PX) * scale
    return slice(max(int(first), 0), min(int(last) + 1, size))
