"""A preprocessed image, and the coordinate transform between it and the file's pixel array.

The *stored* image is the file's pixel array. The *working* image is the model's input: upright, and facing right.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from dicom_ai.arrays import Float64Array, UInt8Array, UInt16Array
from dicom_ai.mammogram.pixels.presentation import VoiTable, VoiWindow
from dicom_ai.mammogram.views import View


@dataclass(frozen=True)
class Placement:
    """The transform from the stored image to the working image: transpose, then flip, then resize.

    Points are (row, column), measured from the outer corner of the first pixel, whose centre is (0.5, 0.5).
    """

    stored_shape: tuple[int, int]
    working_shape: tuple[int, int]
    transposed: bool = False
    rows_flipped: bool = False
    columns_flipped: bool = False

    def to_stored(self, points: Float64Array) -> Float64Array:
        """Return `points`, of shape (n, 2), converted from working to stored coordinates."""
        normalized = self._flip_normalized_points(np.asarray(points, np.float64) / self.working_shape)
        if self.transposed:
            normalized = np.fliplr(normalized)  # swaps each point's row and column
        return np.asarray(normalized * self.stored_shape)

    def to_working(self, points: Float64Array) -> Float64Array:
        """Return `points`, of shape (n, 2), converted from stored to working coordinates."""
        normalized = np.asarray(points, np.float64) / self.stored_shape
        if self.transposed:
            normalized = np.fliplr(normalized)
        return np.asarray(self._flip_normalized_points(normalized) * self.working_shape)

    def to_working_orientation(self, pixels: NDArray[np.generic]) -> NDArray[np.generic]:
        """Return a NumPy view of `pixels`, converted from the stored to the working orientation without resizing."""
        return self._flip_pixels(pixels.swapaxes(0, 1) if self.transposed else pixels)

    def to_stored_orientation(self, pixels: NDArray[np.generic]) -> NDArray[np.generic]:
        """Return a NumPy view of `pixels`, converted from the working to the stored orientation without resizing."""
        unflipped = self._flip_pixels(pixels)
        return unflipped.swapaxes(0, 1) if self.transposed else unflipped

    def _flip_pixels(self, pixels: NDArray[np.generic]) -> NDArray[np.generic]:
        if self.rows_flipped:
            pixels = np.flipud(pixels)
        if self.columns_flipped:
            pixels = np.fliplr(pixels)
        return pixels

    def _flip_normalized_points(self, points: Float64Array) -> Float64Array:
        """Apply the flips to `points`, whose coordinates are fractions of the height and the width."""
        return np.where([self.rows_flipped, self.columns_flipped], 1 - points, points)


@dataclass(frozen=True, eq=False)
class Mammogram:
    """An image of a standard view, preprocessed for a model."""

    header: Dataset  # without pixel data
    view: View
    pixels: UInt16Array  # the working image: superior edge up, chest wall at column 0, air at 0, tissue bright
    placement: Placement
    display: UInt8Array  # the image as a viewer should display it, in the stored size and orientation, with air at 0
    presentation: str  # a description of the transforms that were applied to the stored values
    digest: str  # SHA-256 of the stored pixel values, in hexadecimal
    pitch_mm: tuple[float, float] | None = None  # row spacing and column spacing of the stored image
    notes: tuple[str, ...] = ()
    path: Path | None = None  # None for an in-memory dataset
    voi: VoiTable | VoiWindow | None = None  # the VOI transform that was applied to `display`
    inverted: bool = False  # whether the highest stored values are displayed darkest
