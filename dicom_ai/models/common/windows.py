"""The position of the backbone's input window on a crop, with and without augmentation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dicom_ai.mammogram.exam import Exam
from dicom_ai.mammogram.views import Projection, View
from dicom_ai.models.common.config import CropGeometry
from dicom_ai.models.common.crop import Crop, crop_exam
from dicom_ai.models.prediction import Box
from dicom_ai.models.protocol import Framing


@dataclass(frozen=True)
class Window:
    """A half-open box in the crop's coordinates. Any part outside the crop is background."""

    top: int
    bottom: int
    left: int
    right: int
    shape: tuple[int, int]  # the shape that the box is resized to

    def to_working_box(self, crop: Crop) -> Box:
        """Return this window on `crop` as a box in the working image. It may extend past the image."""
        top, left = crop.corner
        return Box(top + self.top, top + self.bottom, left + self.left, left + self.right)


@dataclass(frozen=True)
class _AxisPosition:
    """A window's position along one axis of its canvas. The canvas is the crop, padded if the window does not fit."""

    start: int  # in the crop's coordinates
    margin_before: int  # the distance from the window to the canvas's edge
    margin_after: int

    @classmethod
    def from_centre(
        cls, crop_length: int, centre: int, size: int, margin: int, *, pad_both_ends: bool
    ) -> _AxisPosition:
        margin_before = margin if pad_both_ends else 0
        padding = margin_before + size + margin - crop_length
        if padding > 0:
            padding_before = padding // 2 if pad_both_ends else 0
            return cls(margin_before - padding_before, margin_before, margin)
        start = min(max(centre - size // 2, 0), crop_length - size)
        return cls(start, start, crop_length - size - start)

    def apply_shift(self, fraction: float, jitter: int) -> _AxisPosition:
        """Shift by `fraction` (-1 to 1) of the allowed distance. A window that touches an edge moves away from it."""
        if self.margin_before == 0:
            fraction = abs(fraction)
        elif self.margin_after == 0:
            fraction = -abs(fraction)
        shift = round(fraction * min(jitter, self.margin_before if fraction < 0 else self.margin_after))
        return _AxisPosition(self.start + shift, self.margin_before + shift, self.margin_after - shift)


def select_window(crop: Crop, geometry: CropGeometry, generator: np.random.RandomState | None) -> Window:
    """Return a window on `crop` that `generator` shifts and stretches, or the central window if `generator` is None."""
    height, width = shape = geometry.get_window_shape(crop.view.projection)
    margin = 0 if generator is None else 2 * geometry.jitter
    # The chest wall stays at the left edge, and an MLO view's axilla at the top.
    is_cc = crop.view.projection is Projection.CC
    rows = _AxisPosition.from_centre(crop.shape[0], crop.centre[0], height, margin, pad_both_ends=is_cc)
    columns = _AxisPosition.from_centre(crop.shape[1], crop.centre[1], width, margin, pad_both_ends=False)
    if generator is None:
        return Window(rows.start, rows.start + height, columns.start, columns.start + width, shape)

    row_shift, column_shift = generator.uniform(-1, 1, 2).tolist()
    rows, columns = rows.apply_shift(row_shift, geometry.jitter), columns.apply_shift(column_shift, geometry.jitter)

    max_rows = min(geometry.jitter, rows.margin_before, rows.margin_after, columns.margin_before, columns.margin_after)
    max_columns = round(max_rows * width / height)
    top_shift, bottom_shift, left_shift, right_shift = generator.uniform(-1, 1, 4).tolist()
    return Window(
        top=rows.start + round(top_shift * max_rows),
        bottom=rows.start + height + round(bottom_shift * max_rows),
        left=columns.start + round(left_shift * max_columns),
        right=columns.start + width + round(right_shift * max_columns),
        shape=shape,
    )


def sample_round(crops: Sequence[Crop], geometry: CropGeometry, generator: np.random.RandomState) -> list[Window]:
    """Return one round of augmentation: a random window on each of `crops`.

    All crops of a view get the same random numbers from `generator`, so one crop's window does not depend on how many
    other crops its view has.
    """
    windows = {}
    for view in View:
        state = generator.get_state()
        for index, crop in enumerate(crops):
            if crop.view is view:
                generator.set_state(state)
                windows[index] = select_window(crop, geometry, generator)
    return [windows[index] for index in range(len(crops))]


def frame_exam(exam: Exam, geometry: CropGeometry) -> tuple[Exam, list[Framing]]:
    """Return `exam` as `crop_exam` does, and each image's crop and central window. This implements `Family.frame`."""
    exam, crops = crop_exam(exam, geometry)
    return exam, [Framing(crop.box, select_window(crop, geometry, None).to_working_box(crop)) for crop in crops]
