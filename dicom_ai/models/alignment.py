"""Quantile mapping of one unit's scores onto a reference, so that the reference's threshold and ranks apply to it."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, ConfigDict, Field, model_validator

from dicom_ai.arrays import Float64Array
from dicom_ai.tables.cells import is_blank

UNNAMED_UNIT = "unnamed unit"

_QUANTILES = (np.arange(200) + 0.5) / 200


def get_unit_name(unit: str, device: str) -> str:
    """Return `unit`, or else `device`: without a station or serial number, devices of one model count as one unit."""
    return unit or device or UNNAMED_UNIT


def get_unit_and_version(row: Mapping[str, object]) -> tuple[str, str]:
    """Return the unit name and software version of a score `row`. As in the table reader, "N/A" counts as empty."""
    cells = (str(row.get(column) or "").strip() for column in ("unit", "device", "software_version"))
    unit, device, software_version = ("" if is_blank(cell) else cell for cell in cells)
    return get_unit_name(unit, device), software_version


class Alignment(BaseModel):
    """A piecewise linear map between quantiles. It is monotonic, so it preserves the AUC of the unit's scores."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    unit: str
    software_version: str  # the map applies to this version only
    exams: int = Field(gt=0)  # the number of exams that it was fitted on
    raw: tuple[float, ...] = Field(min_length=2)
    aligned: tuple[float, ...]

    @classmethod
    def fit(cls, unit: str, software_version: str, scores: Float64Array, reference: Float64Array) -> Alignment:
        """Return the map from each quantile of `scores` to the same quantile of `reference`.

        Tied quantiles map to their midpoint. `unit` and `software_version` identify the source of `scores`.
        """
        raw, first_indices, tie_counts = np.unique(
            np.quantile(scores, _QUANTILES), return_index=True, return_counts=True
        )
        aligned = np.quantile(reference, (_QUANTILES[first_indices] + _QUANTILES[first_indices + tie_counts - 1]) / 2)
        # The ends of the scale are fixed points, so that scores outside the fitted range keep their order.
        minimum = min(0.0, float(scores.min()), float(reference.min()))
        maximum = max(1.0, float(scores.max()), float(reference.max()))
        knots = dict(
            sorted(
                {minimum: minimum, maximum: maximum, **dict(zip(raw.tolist(), aligned.tolist(), strict=True))}.items()
            )
        )
        return cls(
            unit=unit,
            software_version=software_version,
            exams=len(scores),
            raw=tuple(knots),
            aligned=tuple(knots.values()),
        )

    def apply(self, scores: ArrayLike) -> Float64Array:
        """Return `scores` on the reference's scale."""
        return np.asarray(np.interp(np.asarray(scores, float), self.raw, self.aligned))

    @model_validator(mode="after")
    def _validate_monotonic(self) -> Self:
        is_increasing = all(a < b for a, b in pairwise(self.raw)) and all(a <= b for a, b in pairwise(self.aligned))
        if not is_increasing or len(self.raw) != len(self.aligned):
            raise ValueError(
                f"raw ({len(self.raw)} values) and aligned ({len(self.aligned)} values) must be increasing lists of "
                "equal length"
            )
        return self
