"""Comparing stored pixel arrays, to distinguish a copy of an exposure from another exposure."""

from collections.abc import Iterator

import numpy as np

from dicom_ai.arrays import Float64Array, StoredPixelArray

# A lossy copy retains part of the pixel noise, whereas another exposure has its own. JPEG quality 60 gives about 0.55.
_MIN_GRADIENT_CORRELATION = 0.25
# The mean difference of two images' block means, relative to that of neighbouring blocks. JPEG quality 60 gives up to
# 0.02, and a shift by two pixels gives 0.12.
_MAX_BLOCK_ERROR = 0.08
_BLOCK_SIZE = 16
_SAMPLE_ROW_COUNT = 32  # most pairs already differ in a sample of rows, which is fast to compare


def is_same_exposure(first: StoredPixelArray, second: StoredPixelArray, *, lossy: bool) -> bool:
    """Return whether `first` is a copy of `second` in any orientation. It is False for blank images.

    If `lossy` is set, the values may differ by compression error and by a linear rescaling, such as to 8 bits.
    """
    is_copy = _is_lossy_copy if lossy else _is_exact_copy
    return any(is_copy(first, oriented) for oriented in _iter_orientations(second) if oriented.shape == first.shape)


def _iter_orientations(pixels: StoredPixelArray) -> Iterator[StoredPixelArray]:
    """Yield all eight orientations of `pixels`, since a workstation that corrects the side also flips the image."""
    for oriented in (pixels, pixels.T):
        yield from (oriented, oriented[::-1], oriented[:, ::-1], oriented[::-1, ::-1])


def _is_exact_copy(first: StoredPixelArray, second: StoredPixelArray) -> bool:
    has_equal_samples = np.array_equal(_sample_rows(first), _sample_rows(second))
    return has_equal_samples and bool(first.min() < first.max()) and np.array_equal(first, second)


def _is_lossy_copy(first: StoredPixelArray, second: StoredPixelArray) -> bool:
    gradients = [_standardize_values(np.diff(_sample_rows(pixels).astype(np.float64))) for pixels in (first, second)]
    if np.mean(gradients[0] * gradients[1]) < _MIN_GRADIENT_CORRELATION:
        return False
    block_means = [_standardize_values(_compute_block_means(pixels)) for pixels in (first, second)]
    texture = min(np.abs(np.diff(values)).mean() for values in block_means)
    return bool(np.abs(block_means[0] - block_means[1]).mean() < _MAX_BLOCK_ERROR * texture)


def _sample_rows(pixels: StoredPixelArray) -> StoredPixelArray:
    return pixels[:: max(1, len(pixels) // _SAMPLE_ROW_COUNT)]


def _compute_block_means(pixels: StoredPixelArray) -> Float64Array:
    row_count, column_count = (length // _BLOCK_SIZE for length in pixels.shape)
    blocks = pixels[: row_count * _BLOCK_SIZE, : column_count * _BLOCK_SIZE]
    return np.asarray(blocks.reshape(row_count, _BLOCK_SIZE, column_count, _BLOCK_SIZE).mean(axis=(1, 3)))


def _standardize_values(values: Float64Array) -> Float64Array:
    """Return `values` with mean 0 and variance 1, or zeros if they are constant."""
    return np.asarray((values - values.mean()) / (values.std() or 1))
