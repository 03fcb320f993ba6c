"""A model's result for an exam, and its verdict at this site. Every report starts here. Does not import torch."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from dicom_ai.mammogram.exam import Exam
from dicom_ai.mammogram.summary import get_header_columns
from dicom_ai.mammogram.views import Side, View
from dicom_ai.models.alignment import Alignment, get_unit_and_version
from dicom_ai.models.manifest import ModelRef, OperatingPoint
from dicom_ai.models.method import Method
from dicom_ai.models.prediction import ImagePrediction, Prediction, Refusal, Score, Target, Value, compute_exam_score
from dicom_ai.outputs import BENIGN, MALIGNANT, OutputSpec

STORED_DECIMALS = 6  # the precision of a score table, from which thresholds are computed

ONE_IMAGE_NOTE = "Not all four views are usable, so each image was scored alone by the one-image model."
ALIGNED_NOTE = "This unit's scores are aligned with the site's. The threshold and the rank use the aligned score."
OTHER_SCALE_NOTE = (
    "The site's threshold was set on {calibration_exams}, which are scored on another scale. "
    "It can flag this exam, but cannot clear or rank it."
)
SHIFTED_NOTE = "This unit's results have shifted from their usual pattern, so the threshold may not hold."


class VerdictStatus(StrEnum):
    """How an exam's malignant score relates to the site's threshold. Only BELOW may be presented as reassuring."""

    ABOVE = "above"  # at or above the threshold, even if a view is missing or the threshold has another scale
    BELOW = "below"  # never used if a view is missing or the threshold has another scale
    NO_THRESHOLD = "no-threshold"  # a complete exam that no threshold flags or can clear
    PARTIAL = "partial"  # a view is missing, and the other views do not reach a threshold
    NOT_ANALYSED = "not-analysed"
    NOT_ASSESSED = "not-assessed"  # the exam was analysed for other outputs, and has no malignant score


@dataclass(frozen=True)
class SiteRanking:
    """The position of an exam's score among the site's screening exams."""

    score: float  # on the site's scale: the aligned score, if the unit has an alignment
    threshold: float
    percentile: int
    rank: int  # the decile, from 1 (least suspicious) to 10


@dataclass(frozen=True)
class Verdict:
    """The conclusion about malignancy that every kind of result shows first."""

    status: VerdictStatus
    score: float | None = None  # the exam's raw malignant score, which is that of the higher-scoring breast
    side: Side | None = None  # the higher-scoring breast
    ranking: SiteRanking | None = None  # set only with ABOVE and BELOW, and only on the threshold's own scale
    missing_views: tuple[View, ...] = ()  # set only if the exam has a malignant score
    missing_breast: Side | None = None  # set only if the other breast has a malignant score
    threshold: float | None = None  # set only with ABOVE and BELOW

    @property
    def is_partial(self) -> bool:
        """Whether the exam was scored on fewer than four views."""
        return bool(self.missing_views)

    @property
    def is_inconclusive(self) -> bool:
        """Whether the reader must be warned that this verdict does not mean that the study is normal."""
        return self.status in (VerdictStatus.PARTIAL, VerdictStatus.NOT_ANALYSED, VerdictStatus.NOT_ASSESSED)


@dataclass(frozen=True, eq=False)
class ExamScores:
    """An exam's scores and everything else that determines its verdict. A cohort can create this without images."""

    breasts: Mapping[Side, Score]
    method: Method | None  # None if the exam was not analysed
    missing_views: tuple[View, ...]
    unit: tuple[str, str]  # the unit's name and software version
    calibration: OperatingPoint | None

    @property
    def threshold(self) -> float | None:
        """The site score at which a breast is flagged and marked, even if the calibration does not cover `method`."""
        return self.calibration.threshold if self.breasts and self.calibration else None

    @property
    def is_on_other_scale(self) -> bool:
        """Whether `threshold` was calibrated only on scores from another network than the one that scored this exam."""
        return self.threshold is not None and self.operating_point is None

    @property
    def operating_point(self) -> OperatingPoint | None:
        """The site's calibration, if there is a malignant score and the calibration covers its method."""
        if self.breasts and self.calibration and self.method and self.calibration.covers(self.method):
            return self.calibration
        return None

    @property
    def alignment(self) -> Alignment | None:
        """The stored alignment of this unit, if it was fitted on scores of this exam's scale."""
        return self.operating_point.get_alignment(*self.unit) if self.operating_point else None

    def to_site_scale(self, malignant: float) -> float:
        """Return the raw score `malignant` on the scale of the site's threshold and percentiles."""
        return float(self.alignment.apply(malignant)) if self.alignment else malignant

    def get_site_score(self, side: Side) -> float:
        """Return the malignant score of `side` on the site's scale, rounded as in a table so that the audit agrees."""
        return round(self.to_site_scale(self.breasts[side].malignant), STORED_DECIMALS)

    def compute_verdict(self) -> Verdict:
        """Return the verdict.

        Any exam that reaches the threshold is ABOVE. BELOW requires all four views, since a missing view may show a
        cancer, and a score on the threshold's own scale, since its sensitivity is unknown on another.
        """
        breasts, point, threshold = self.breasts, self.operating_point, self.threshold
        if not breasts:
            return Verdict(VerdictStatus.NOT_ASSESSED if self.method else VerdictStatus.NOT_ANALYSED)
        higher_side = max(breasts, key=lambda side: breasts[side].malignant)
        missing_breast = next((side for side in Side if side not in breasts), None)
        site_score = self.get_site_score(higher_side)
        ranking = _rank_score(site_score, point) if point else None
        if threshold is not None and site_score >= threshold:
            status = VerdictStatus.ABOVE
        elif self.missing_views:
            status, ranking, threshold = VerdictStatus.PARTIAL, None, None
        elif ranking:
            status = VerdictStatus.BELOW
        else:
            status, threshold = VerdictStatus.NO_THRESHOLD, None
        score = breasts[higher_side].malignant
        return Verdict(status, score, higher_side, ranking, self.missing_views, missing_breast, threshold)


class OutputItem(NamedTuple):
    """One value of a declared output, from which a table cell, a report item or an HL7 segment is made."""

    spec: OutputSpec
    target: Target
    value: Value


@dataclass(frozen=True, eq=False)
class Analysis:
    """One model's result for one exam. It has either output values or a `reason`."""

    outcome: Prediction | Refusal
    model: ModelRef
    compute_precision: str  # the precision that the model actually used, such as "fp32"
    calibration: OperatingPoint | None = None  # the bundle's, if it applies under these device settings
    model_notes: tuple[str, ...] = ()
    unit_shifted: bool = False  # set only by the node, which monitors the unit's other exams

    @property
    def is_analysed(self) -> bool:
        """Whether the model returned any output. It need not be a malignant score."""
        return isinstance(self.outcome, Prediction)

    @property
    def exam(self) -> Exam:
        """The exam, with only the images that the model used in `exam.images`."""
        return self.outcome.exam

    @property
    def breasts(self) -> Mapping[Side, Score]:
        """The scores of each breast that has a malignant score."""
        return self.outcome.breasts if isinstance(self.outcome, Prediction) else {}

    @property
    def images(self) -> tuple[ImagePrediction, ...]:
        """The crop and maps of each of `exam.images`; empty if the exam was not analysed."""
        return self.outcome.images if isinstance(self.outcome, Prediction) else ()

    @property
    def method(self) -> Method | None:
        """How the outputs were computed; None if the exam was not analysed."""
        return self.outcome.method if isinstance(self.outcome, Prediction) else None

    @property
    def reason(self) -> str | None:
        """Why the exam was not analysed. It contains no patient details."""
        return self.outcome.reason if isinstance(self.outcome, Refusal) else None

    @property
    def score(self) -> Score | None:
        """The exam's score, which is the maximum over its breasts."""
        return compute_exam_score(self.breasts)

    @cached_property
    def scores(self) -> ExamScores:
        """Everything that determines the verdict."""
        return ExamScores(self.breasts, self.method, tuple(self.exam.missing_views), self.unit, self.calibration)

    @property
    def operating_point(self) -> OperatingPoint | None:
        """The site's calibration, if it covers the method that scored this exam."""
        return self.scores.operating_point

    @cached_property
    def unit(self) -> tuple[str, str]:
        """The name and software version of the unit that acquired the exam."""
        return get_unit_and_version(get_header_columns(self.exam))

    @property
    def alignment(self) -> Alignment | None:
        """The stored alignment of this unit, if it was fitted on scores of this exam's scale."""
        return self.scores.alignment

    @property
    def notes(self) -> tuple[str, ...]:
        """The notes that every result must include, other than the model's caveat and the excluded images."""
        shift_notes = (SHIFTED_NOTE,) if self.unit_shifted and self.breasts else ()
        alignment_notes = (ALIGNED_NOTE,) if self.alignment else ()
        method_notes = (ONE_IMAGE_NOTE,) if self.method is Method.ONE_IMAGE else ()
        calibration_exams = "complete exams" if self.method is Method.ONE_IMAGE else "partial exams"
        scale_note = OTHER_SCALE_NOTE.format(calibration_exams=calibration_exams)
        scale_notes = (scale_note,) if self.scores.is_on_other_scale else ()
        return (*shift_notes, *alignment_notes, *method_notes, *scale_notes, *self.exam.notes, *self.model_notes)

    def to_site_scale(self, malignant: float) -> float:
        """Return the raw score `malignant` on the scale of the site's threshold and percentiles."""
        return self.scores.to_site_scale(malignant)

    def iter_outputs(self) -> Iterator[OutputItem]:
        """Yield every output value, in the order of declaration and then of side (left first) or image."""
        if not isinstance(self.outcome, Prediction):
            return
        values = {(output.name, output.target): output.value for output in self.outcome.outputs}
        for side, score in self.breasts.items():
            values[MALIGNANT.name, side] = score.malignant
            if score.benign is not None:
                values[BENIGN.name, side] = score.benign
        targets: list[Target] = [None, *Side, *self.exam.images]
        for spec in self.model.outputs:
            for target in targets:
                if (spec.name, target) in values:
                    yield OutputItem(spec, target, values[spec.name, target])


def compute_verdict(analysis: Analysis) -> Verdict:
    """Return the verdict on the scores of `analysis`."""
    return analysis.scores.compute_verdict()


def _rank_score(score: float, point: OperatingPoint) -> SiteRanking:
    decile_boundaries = point.percentiles[10:100:10]
    return SiteRanking(
        score,
        point.threshold,
        percentile=max(bisect_right(point.percentiles, score) - 1, 0),
        rank=1 + bisect_left(decile_boundaries, score),
    )
