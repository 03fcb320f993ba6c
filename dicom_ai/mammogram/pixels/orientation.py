"""Orienting an image upright and facing right, from its header and its pixels, and resizing it to the working size."""

from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
from pydicom import Dataset

from dicom_ai.arrays import UInt16Array
from dicom_ai.mammogram.headers.attributes import get_text_values
from dicom_ai.mammogram.image import Placement
from dicom_ai.mammogram.pixels.background import find_breast_mask, sample_pixels
from dicom_ai.mammogram.views import Projection, Side, View

_ROTATED_NOTE = "The image lies on its side, which the header does not say. Which end is up was guessed."
_CHEST_WALL_CONFLICT_NOTE = (
    "Header and pixels disagree on where the chest wall is. The pixels were followed; check the side."
)


class _Orientation(NamedTuple):
    """The transpose and the flips of a `Placement`. The flips apply after the transpose."""

    transposed: bool = False
    rows_flipped: bool = False
    columns_flipped: bool = False


class _EdgeLengths(NamedTuple):
    """The length of tissue along each edge of the breast's bounding box. It is greatest at the chest wall."""

    top: float
    bottom: float
    left: float
    right: float

    def to_transposed(self) -> _EdgeLengths:
        return _EdgeLengths(top=self.left, bottom=self.right, left=self.top, right=self.bottom)

    @property
    def is_chest_wall_horizontal(self) -> bool:
        is_horizontal_edge_longest = max(self.top, self.bottom) > 1.5 * max(self.left, self.right)
        return is_horizontal_edge_longest and _is_clearly_different(self.top, self.bottom)

    @property
    def is_chest_wall_side_certain(self) -> bool:
        """Whether the left and right edges differ enough to locate the chest wall."""
        return _is_clearly_different(self.left, self.right)

    @property
    def is_chest_wall_right(self) -> bool:
        return self.right > self.left

    @property
    def is_upside_down(self) -> bool:
        """Whether the superior edge is at the bottom. An MLO view is wider there, because of the pectoral muscle."""
        return self.bottom > self.top


def detect_orientation(header: Dataset, view: View, pixels: UInt16Array) -> tuple[Placement, tuple[str, ...]]:
    """Return the unscaled placement of an image of `view`, and notes on any ambiguity.

    `pixels`, whose air must be 0, override the PatientOrientation of `header` if they clearly contradict it.
    """
    declared = _get_declared_orientation(header, view)
    orientation = declared or _Orientation(columns_flipped=view.side is Side.RIGHT)  # the standard hanging
    edges = _measure_edge_lengths(pixels)
    if orientation.transposed:
        edges = edges.to_transposed()

    notes: tuple[str, ...] = ()
    if edges.is_chest_wall_horizontal:
        edges = edges.to_transposed()
        orientation = _Orientation(
            not orientation.transposed, rows_flipped=edges.is_upside_down, columns_flipped=edges.is_chest_wall_right
        )
        notes = (_ROTATED_NOTE,)
    elif edges.is_chest_wall_side_certain and orientation.columns_flipped != edges.is_chest_wall_right:
        orientation = orientation._replace(columns_flipped=edges.is_chest_wall_right)
        notes = (_CHEST_WALL_CONFLICT_NOTE,) if declared else ()

    rows, columns = pixels.shape
    placement = Placement(
        stored_shape=(rows, columns),
        working_shape=(columns, rows) if orientation.transposed else (rows, columns),
        transposed=orientation.transposed,
        rows_flipped=orientation.rows_flipped,
        columns_flipped=orientation.columns_flipped,
    )
    return placement, notes


def scale_placement(placement: Placement, rows: int) -> Placement:
    """Return `placement` with a working image of height `rows` and the same aspect ratio."""
    height, width = placement.working_shape
    return replace(placement, working_shape=(rows, max(1, round(width * rows / height))))


def apply_placement(pixels: UInt16Array, placement: Placement, white: int) -> UInt16Array:
    """Return `pixels` resized and oriented by `placement`.

    Resizing follows Condon et al.: bicubic interpolation, rounded and clipped to `white`.
    """
    rows, columns = placement.working_shape[::-1] if placement.transposed else placement.working_shape
    if (rows, columns) != pixels.shape:
        pixels = np.minimum(cv2.resize(pixels, (columns, rows), interpolation=cv2.INTER_CUBIC), white)
    return np.ascontiguousarray(placement.to_working_orientation(pixels), np.uint16)


def describe_placement(placement: Placement) -> list[str]:
    """Return a description of each transform that `placement` applies."""
    rows, columns = placement.working_shape
    steps = {
        "transposed": placement.transposed,
        "flipped top to bottom": placement.rows_flipped,
        "mirrored": placement.columns_flipped,
        f"shrunk to {rows} × {columns}": sorted(placement.working_shape) != sorted(placement.stored_shape),
    }
    return [description for description, is_applied in steps.items() if is_applied]


def _get_declared_orientation(header: Dataset, view: View) -> _Orientation | None:
    """Return the orientation from PatientOrientation (PS3.3 C.7.6.1.1.1), or None if it is absent or invalid.

    In the working image, rows point to the nipple (A), and columns to the feet (F) or, in CC, to the other breast.
    """
    directions = [direction.upper() for direction in get_text_values(header, "PatientOrientation")]
    is_anteroposterior = [direction.startswith(("A", "P")) for direction in directions]
    if is_anteroposterior not in ([True, False], [False, True]):
        return None
    transposed = is_anteroposterior[1]
    row_direction, column_direction = directions[::-1] if transposed else directions

    if view.projection is Projection.MLO and ("F" in column_direction or "H" in column_direction):
        upside_down = "H" in column_direction
    else:
        points_to_axilla = view.side in column_direction
        upside_down = points_to_axilla or column_direction == "H"
    points_to_chest_wall = row_direction.startswith("P")
    return _Orientation(transposed, rows_flipped=upside_down, columns_flipped=points_to_chest_wall)


def _is_clearly_different(length: float, other: float) -> bool:
    return min(length, other) < 0.85 * max(length, other)


def _measure_edge_lengths(pixels: UInt16Array) -> _EdgeLengths:
    mask = find_breast_mask(sample_pixels(pixels))
    if not mask.any():
        return _EdgeLengths(0, 0, 0, 0)
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    breast = mask[top : top + height, left : left + width]
    rows, columns = max(1, height // 10), max(1, width // 10)
    return _EdgeLengths(
        top=np.count_nonzero(breast[:rows]) / rows,
        bottom=np.count_nonzero(breast[-rows:]) / rows,
        left=np.count_nonzero(breast[:, :columns]) / columns,
        right=np.count_nonzero(breast[:, -columns:]) / columns,
    )
