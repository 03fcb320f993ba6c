"""Interpolating a network's coarse outputs into maps over an image."""

from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from dicom_ai.arrays import Float32Array, Float64Array, IndexArray
from dicom_ai.mammogram.image import Mammogram
from dicom_ai.models.prediction import Box, ImageMap

MAP_ROW_COUNT = 416  # cells of about 0.6 mm, which is finer than any model's output


@dataclass(frozen=True, eq=False)
class PatchGrid:
    """The patch classifier's probabilities on a crop. A heatmap pixel is the mean of the patches that cover it."""

    rows: IndexArray  # the top of each row of patches
    columns: IndexArray  # the left edge of each column of patches
    patch_size: int
    probabilities: Float32Array  # (2, rows, columns): BENIGN, MALIGNANT

    def compute_heatmaps(self, shape: tuple[int, int]) -> Float32Array:
        """Return both heatmaps of a crop of `shape`, as (2, rows, columns)."""
        return self.sample_heatmaps(np.arange(shape[0]), np.arange(shape[1]))

    def sample_heatmaps(self, rows: IndexArray, columns: IndexArray) -> Float32Array:
        """Return both heatmaps at `rows` × `columns` of the crop. They are 0 outside the crop."""
        row_weights = compute_patch_weights(self.rows, self.patch_size, rows)
        column_weights = compute_patch_weights(self.columns, self.patch_size, columns)
        return multiply_matrices(row_weights, self.probabilities, column_weights.T)


def multiply_matrices(*matrices: Float32Array) -> Float32Array:
    """Return the product of the small `matrices`, computed on the calling thread.

    The `@` operator would start BLAS's threads, which then busy-wait and slow down the next exam.
    """
    return reduce(partial(np.einsum, "...ij,...jk->...ik"), map(np.ascontiguousarray, matrices))


def compute_patch_weights(starts: IndexArray, patch_size: int, positions: IndexArray) -> Float32Array:
    """Return the weight of each patch in the mean at each of `positions` along one axis, as (positions, `starts`)."""
    is_covered = (positions[:, None] >= starts) & (positions[:, None] < starts + patch_size)
    return np.asarray(is_covered / np.maximum(is_covered.sum(axis=1, keepdims=True), 1), np.float32)


def compute_interpolation_weights(
    positions: Float64Array, centres: Float64Array, start: float, end: float
) -> Float32Array:
    """Return linear interpolation weights as (`positions`, `centres`). They are 0 outside `start` to `end`."""
    weights = np.stack([np.interp(positions, centres, one_hot) for one_hot in np.eye(len(centres))], axis=1)
    is_inside = (positions >= start) & (positions < end)
    return np.asarray(weights * is_inside[:, None], np.float32)


def compute_cell_size_px(image: Mammogram) -> float:
    """Return the size of a cell of `image`'s maps, in working-image pixels."""
    return max(image.pixels.shape[0] / MAP_ROW_COUNT, 1)


def interpolate_map(image: Mammogram, values: Float32Array, extent: Box, clip_box: Box) -> ImageMap:
    """Return a map of `image` from `values`, whose cells evenly tile `extent`. It is 0 outside either box.

    Both `extent` and `clip_box` are in the working image.
    """

    def compute_weights(
        positions: Float64Array, cell_count: int, span: tuple[float, float], limits: tuple[float, float]
    ) -> Float32Array:
        centres = span[0] + (np.arange(cell_count) + 0.5) * (span[1] - span[0]) / cell_count
        return compute_interpolation_weights(positions, centres, max(span[0], limits[0]), min(span[1], limits[1]))

    def sample_values(rows: Float64Array, columns: Float64Array) -> Float32Array:
        row_count, column_count = values.shape
        row_weights = compute_weights(rows, row_count, (extent.top, extent.bottom), (clip_box.top, clip_box.bottom))
        column_weights = compute_weights(
            columns, column_count, (extent.left, extent.right), (clip_box.left, clip_box.right)
        )
        return multiply_matrices(row_weights, values, column_weights.T)

    return ImageMap.sampled(image, sample_values, compute_cell_size_px(image))
