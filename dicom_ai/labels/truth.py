"""The ground truth of one exam. Training's loader processes import this module, so it must not import pandas."""

from collections.abc import Collection
from typing import Literal, NamedTuple

from dicom_ai.mammogram.views import Side

type FindingKind = Literal["malignant", "benign"]

# Per-exam arrays have one row per exam and three columns, called slots: left breast, right breast and whole exam.
LEFT, RIGHT, EXAM = range(3)
BREASTS = slice(LEFT, RIGHT + 1)
SLOT_BY_SIDE: dict[Side | None, int] = {Side.LEFT: LEFT, Side.RIGHT: RIGHT, None: EXAM}


class GroundTruth(NamedTuple):
    """Whether an exam has one kind of finding. None means unknown."""

    left: bool | None = None
    right: bool | None = None
    anywhere: bool = False  # the exam is known to have the finding, even if its side is unknown

    def get_breast_label(self, side: Side) -> bool | None:
        """Return whether the breast on `side` has the finding."""
        return self.left if side is Side.LEFT else self.right

    def get_exam_label(self, imaged_sides: Collection[Side] = tuple(Side)) -> bool | None:
        """Return True if either breast has the finding, False if all `imaged_sides` are negative, or else None."""
        if self.anywhere:
            return True
        return False if all(self.get_breast_label(side) is False for side in imaged_sides) else None
