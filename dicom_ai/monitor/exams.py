"""The monitor's input: the measurements of a sequence of exams, and the reference that they are compared with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from enum import StrEnum

import numpy as np

from dicom_ai.arrays import BoolArray, Float64Array, IndexArray
from dicom_ai.models.alignment import Alignment
from dicom_ai.models.manifest import OperatingPoint

UNKNOWN_DAY = 0
MAX_STREAM_COUNT = 2000  # a stream is one combination of unit, software version and model


class Signal(StrEnum):
    """A monitored quantity. The values of the input statistics are their column names in a score table."""

    SCORE = "score"
    FLAGGED = "flagged"
    CONCENTRATION = "bunched"  # scores lie close together, as when a model no longer discriminates between exams
    NOT_ANALYSED = "not_analysed"
    BRIGHTNESS = "input_brightness"
    CONTRAST = "input_contrast"
    SHARPNESS = "input_sharpness"
    TISSUE_FRACTION = "input_tissue_share"


SCORE_SIGNALS = (Signal.SCORE, Signal.FLAGGED, Signal.CONCENTRATION)
INPUT_SIGNALS = (Signal.BRIGHTNESS, Signal.CONTRAST, Signal.SHARPNESS, Signal.TISSUE_FRACTION)


@dataclass(frozen=True, eq=False)
class Exams:
    """Parallel arrays with one element per exam. NaN means unknown."""

    days: IndexArray  # `date.toordinal` of the study date, or `UNKNOWN_DAY`
    is_analysed: BoolArray
    is_one_image: BoolArray  # scored by the one-image form of a four-view model, whose scale differs
    scores: Float64Array  # without alignment
    aligned_scores: Float64Array  # as recorded with the result
    input_statistics: Mapping[Signal, Float64Array]
    has_known_cancer: BoolArray  # used only to detect a cancer-enriched cohort

    def __len__(self) -> int:
        return len(self.scores)

    def select_subset(self, indices: IndexArray) -> Exams:
        """Return the exams at `indices`, in that order."""
        arrays = {name: values[indices] for name, values in vars(self).items() if name != "input_statistics"}
        input_statistics = {signal: values[indices] for signal, values in self.input_statistics.items()}
        return Exams(**arrays, input_statistics=input_statistics)

    def mask_uncovered_scores(self, reference: Reference) -> Exams:
        """Return these exams with NaN for each score from a form of the model that `reference` does not cover."""
        is_covered = np.where(self.is_one_image, reference.covers_one_image, reference.covers_complete)
        return replace(self, scores=np.where(is_covered, self.scores, np.nan))

    def get_date(self, index: int) -> date | None:
        """Return the study date of the exam at `index`, or None if it is unknown."""
        return None if self.days[index] == UNKNOWN_DAY else date.fromordinal(self.days[index])

    def get_measurements(self, signal: Signal) -> Float64Array:
        """Return, for each exam, the measurement from which `signal` is computed."""
        if signal is Signal.NOT_ANALYSED:
            return (~self.is_analysed).astype(float)
        if signal in INPUT_SIGNALS:
            return self.input_statistics[signal] if signal in self.input_statistics else np.full(len(self), np.nan)
        return self.scores


class ReferenceSource(StrEnum):
    """The origin of a reference sample."""

    TABLE = "table"
    CALIBRATION = "calibration"
    FIRST_EXAMS = "first_exams"


@dataclass(frozen=True, eq=False)
class ReferenceSample:
    """The reference distribution of one signal."""

    source: ReferenceSource
    values: Float64Array  # sorted
    exam_count: int  # the number of exams behind `values`, which determines the sampling error

    @classmethod
    def from_values(cls, source: ReferenceSource, values: Float64Array) -> ReferenceSample:
        """Return the sample from `source` that consists of the `values` that are not NaN."""
        sorted_values = np.sort(values[~np.isnan(values)])
        return cls(source, sorted_values, len(sorted_values))

    def compute_ranks(self, values: Float64Array) -> Float64Array:
        """Return the mid-rank of each of `values` in this sample, from 0 to 1. The sample's own mean rank is 0.5."""
        below, not_above = np.searchsorted(self.values, values, "left"), np.searchsorted(self.values, values, "right")
        return np.asarray((below + not_above) / (2 * len(self.values)))


@dataclass(frozen=True, eq=False)
class Reference:
    """The expected distributions for one model. A signal without a sample is compared with each unit's first exams."""

    samples: Mapping[Signal, ReferenceSample]
    threshold: float | None = None  # None selects the 90th percentile of the reference scores
    alignments: Sequence[Alignment] = ()  # those stored in the model's bundle
    cancer_fraction: float = 0  # counting known cancers only
    covers_one_image: bool = True
    covers_complete: bool = True

    @classmethod
    def from_calibration(cls, point: OperatingPoint | None) -> Reference:
        """Return the reference that the operating point `point` defines, or an empty reference for None.

        A calibration stores only score percentiles, in which exams without cancer have nearly all the weight.
        """
        if point is None:
            return cls({})
        quantile_levels = (np.arange(1000) + 0.5) / 1000
        scores = np.interp(quantile_levels, np.linspace(0, 1, len(point.percentiles)), point.percentiles)
        sample = ReferenceSample(ReferenceSource.CALIBRATION, scores, point.exams - point.cancers)
        return cls(
            {Signal.SCORE: sample},
            point.threshold,
            point.alignments,
            covers_one_image=point.covers_one_image,
            covers_complete=point.covers_complete,
        )

    def get_sample(self, signal: Signal) -> ReferenceSample | None:
        """Return the sample for `signal`, if there is one. All of `SCORE_SIGNALS` use the sample of scores."""
        return self.samples.get(Signal.SCORE if signal in SCORE_SIGNALS else signal)
