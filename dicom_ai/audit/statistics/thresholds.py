"""The thresholds that an audit tests, their effect on screening and triage, and the cancer rate by score."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import bdtr

from dicom_ai.arrays import BoolArray, FloatArray
from dicom_ai.audit.data.cohort import AuditCohort, Cases, Level
from dicom_ai.audit.data.readers import Reader
from dicom_ai.audit.data.scores import ScoreColumn
from dicom_ai.audit.options import AuditOptions
from dicom_ai.audit.statistics.bootstrap import (
    NOT_MEASURED,
    Bootstrap,
    Estimate,
    combine_estimates,
    compute_binomial_interval,
    divide_counts,
)
from dicom_ai.audit.statistics.roc import RocCurve, add_target_accuracies
from dicom_ai.models.manifest import Manifest
from dicom_ai.models.method import Method

USER_THRESHOLD_RULE, STORED_THRESHOLD_RULE = "the given threshold", "the model's stored threshold"

_CALIBRATION_BINS = 10

_TRIAGE_QUANTILES = (0.25, 0.5, 0.75, 0.9)  # of the exams without cancer


@dataclass(frozen=True, eq=False)
class Threshold:
    """A decision threshold. A score >= `value` is flagged."""

    rule: str  # how the value was selected
    value: float
    covered: BoolArray  # the cases of the kind on which it was calibrated; the node never clears the others

    @classmethod
    def from_value(cls, rule: str, value: float, cases: Cases) -> Threshold:
        """Return a threshold at `value` that applies to all of `cases`."""
        return cls(rule, value, np.ones_like(cases.positive))


def get_site_thresholds(
    cohort: AuditCohort, cases: Cases, score: ScoreColumn, options: AuditOptions
) -> list[Threshold]:
    """Return the thresholds of `score` that were not selected on these data: the user's, then the stored one."""
    user_thresholds = (
        [] if options.threshold is None else [Threshold.from_value(USER_THRESHOLD_RULE, options.threshold, cases)]
    )
    return [*user_thresholds, *filter(None, [_get_stored_threshold(cohort, cases, score)])]


def compute_target_thresholds(cases: Cases, score: ScoreColumn, options: AuditOptions) -> tuple[Threshold, Threshold]:
    """Return the thresholds of `score` that meet `options.sensitivity` and `options.specificity` on `cases`."""
    curve = RocCurve.from_scores(score.values[cases.indices], cases.positive)
    for_sensitivity = curve.find_threshold_for_sensitivity(options.sensitivity)
    for_specificity = curve.find_threshold_for_specificity(options.specificity)
    return (
        Threshold.from_value(f"sensitivity at least {options.sensitivity * 100:g}%", for_sensitivity, cases),
        Threshold.from_value(f"specificity at least {options.specificity * 100:g}%", for_specificity, cases),
    )


def select_primary_threshold(cohort: AuditCohort, cases: Cases, score: ScoreColumn, options: AuditOptions) -> Threshold:
    """Return the first site threshold of `score` or, if there is none, the one that meets `options.sensitivity`."""
    return (get_site_thresholds(cohort, cases, score, options) or compute_target_thresholds(cases, score, options))[0]


def generate_threshold_warnings(cohort: AuditCohort) -> Iterator[str]:
    """Yield a warning for each score in `cohort` whose stored threshold was not applied as the node applies it."""
    cases = cohort.cases[0]
    aligned_models = {score.model for score in cases.scores if score.aligned}
    for score in cases.scores:
        manifest, stored = _get_manifest(cohort, score), _get_stored_threshold(cohort, cases, score)
        if manifest is None or manifest.operating_point is None or score.aligned:
            continue
        if stored and manifest.operating_point.alignments and score.model not in aligned_models:
            yield (
                f"The node aligns some units' scores of {score.title} before it applies the stored threshold, but "
                "these tables hold only raw scores."
            )
        if stored is None and cases.level == "exam":
            yield f"The stored threshold of {score.title} was chosen under other device settings, so it was not tested."
        elif stored and not stored.covered.all():
            flags_text = describe_uncovered_flags(cases, score, stored.value, ~stored.covered)
            yield (
                f"The stored threshold of {score.title} does not cover {np.count_nonzero(~stored.covered):,} of the "
                f"exams ({np.count_nonzero(~stored.covered & cases.positive):,} with cancer), which another of its "
                f"networks scored. {flags_text} Its sensitivity, specificity and recall rate leave them out."
            )


def describe_uncovered_flags(cases: Cases, score: ScoreColumn, threshold: float, uncovered: BoolArray) -> str:
    """Return a sentence that counts the `uncovered` ones of `cases` whose raw `score` reaches `threshold`."""
    flagged = uncovered & (score.values[cases.indices] >= threshold)
    flagged_count, cancer_count = np.count_nonzero(flagged), np.count_nonzero(flagged & cases.positive)
    return f"The threshold flags {flagged_count:,} of them ({cancer_count:,} with cancer), and clears none."


def find_one_image_cases(cohort: AuditCohort, cases: Cases, score: ScoreColumn) -> BoolArray:
    """Return the mask of the `cases` that the model of `score` scored with its one-image network.

    The mask depends on `score`, because each model in a table has its own `method` cells.
    """
    study_mask = np.zeros(len(score.values), bool)
    for source in cohort.sheet.sources:
        table = source.score_table
        for row in np.flatnonzero(table.one_image_mask):
            if table.models[row] == score.model:
                study_mask[source.study_of_row[row]] = True
    return study_mask[cases.studies]


def _get_manifest(cohort: AuditCohort, score: ScoreColumn) -> Manifest | None:
    bundle = cohort.bundles.get(score.model) if score.model else None
    return bundle.manifest if bundle else None


def _get_stored_threshold(cohort: AuditCohort, cases: Cases, score: ScoreColumn) -> Threshold | None:
    """Return the stored threshold, limited to exams with the calibration's settings and networks."""
    manifest = _get_manifest(cohort, score)
    if manifest is None or score.model is None or cases.level != "exam":
        return None
    point = manifest.get_operating_point(score.model)
    if point is None:
        return None
    one_image = find_one_image_cases(cohort, cases, score)
    covered = np.where(one_image, point.covers(Method.ONE_IMAGE), point.covers(Method.FOUR_VIEW))
    return Threshold(STORED_THRESHOLD_RULE, point.threshold, covered)


@dataclass(frozen=True)
class OperatingRow:
    """A row of operating_points.csv: the accuracy of one score at one threshold."""

    score: str
    level: Level
    rule: str
    threshold: float  # a score >= threshold is flagged
    sensitivity: Estimate
    specificity: Estimate
    # The next three are at the assumed prevalence, which is per exam.
    recall_rate: Estimate
    ppv: Estimate
    cancers_per_1000: Estimate
    n: int  # the cases to which the threshold applies
    positives: int


@dataclass(frozen=True)
class CalibrationRow:
    """A row of calibration.csv: the cancer rate in one decile of a score."""

    score: str
    level: Level
    n: int
    positives: int
    mean_score: float
    cancer_rate: float
    cancer_rate_low: float
    cancer_rate_high: float


def weight_by_prevalence(cancer_rate: Estimate, non_cancer_rate: Estimate, prevalence: float, per: int = 1) -> Estimate:
    """Return the rate per `per` exams in a population with `prevalence`, from the rates with and without cancer."""
    return combine_estimates(
        lambda cancers, non_cancers: per * (prevalence * cancers + (1 - prevalence) * non_cancers),
        cancer_rate,
        non_cancer_rate,
    )


def add_operating_rows(cohort: AuditCohort, bootstrap: Bootstrap, options: AuditOptions) -> Iterator[OperatingRow]:
    """Yield a row for each cancer score in `cohort` at the two target thresholds, then at the site's thresholds."""
    for cases in cohort.cancer_cases:
        for score in cases.scores:
            for threshold, (sensitivity, specificity) in _add_threshold_accuracies(
                cohort, cases, score, bootstrap, options
            ):
                by_exam = cases.level == "exam"
                screening = (
                    _compute_screening_rates(sensitivity, specificity, options.prevalence)
                    if by_exam
                    else (NOT_MEASURED,) * 3
                )
                yield OperatingRow(
                    score.name,
                    cases.level,
                    threshold.rule,
                    threshold.value,
                    sensitivity,
                    specificity,
                    *screening,
                    n=int(threshold.covered.sum()),
                    positives=int(cases.positive[threshold.covered].sum()),
                )


def compute_calibration_rows(cohort: AuditCohort) -> Iterator[CalibrationRow]:
    """Yield the cancer rate in each decile of each score in `cohort`."""
    cases = cohort.cases[0]
    for score in cases.scores:
        values = score.values[cases.indices]
        deciles = np.quantile(values, np.arange(1, _CALIBRATION_BINS) / _CALIBRATION_BINS).searchsorted(values)
        groups = pd.DataFrame({"score": values, "cancer": cases.positive}).groupby(deciles)
        decile_table = groups.agg(n=("cancer", "size"), cancers=("cancer", "sum"), mean_score=("score", "mean"))
        for case_count, cancers, mean_score in decile_table.itertuples(index=False):
            low, high = compute_binomial_interval(cancers, case_count)
            yield CalibrationRow(
                score.name, cases.level, case_count, cancers, mean_score, cancers / case_count, low, high
            )


def _add_threshold_accuracies(
    cohort: AuditCohort, cases: Cases, score: ScoreColumn, bootstrap: Bootstrap, options: AuditOptions
) -> Iterator[tuple[Threshold, tuple[Estimate, Estimate]]]:
    """Yield each threshold with its sensitivity and specificity on the cases that it covers."""
    values = score.values[cases.indices]

    def add_accuracy(threshold: Threshold) -> tuple[Estimate, Estimate]:
        flagged = values >= threshold.value
        return (
            bootstrap.add_proportion(flagged, threshold.covered & cases.positive, cases.patients),
            bootstrap.add_proportion(~flagged, threshold.covered & ~cases.positive, cases.patients),
        )

    # The metric that a target does not fix is also estimated as a point of the ROC curve, with an uncertain threshold.
    best_specificity, best_sensitivity = add_target_accuracies(
        bootstrap, values, cases.patients, cases.positive, options.sensitivity, options.specificity
    )
    for_sensitivity, for_specificity = compute_target_thresholds(cases, score, options)
    sensitivity, specificity = add_accuracy(for_sensitivity)
    by_rank = _estimate_specificity_by_rank(values, cases.positive, options.sensitivity)
    yield for_sensitivity, (sensitivity, best_specificity.widen_to_include(specificity, by_rank))
    sensitivity, specificity = add_accuracy(for_specificity)
    yield for_specificity, (best_sensitivity.widen_to_include(sensitivity), specificity)
    for threshold in get_site_thresholds(cohort, cases, score, options):
        yield threshold, add_accuracy(threshold)


def _estimate_specificity_by_rank(values: FloatArray, cancer: BoolArray, sensitivity: float) -> Estimate:
    """Return an interval for the specificity at `sensitivity`, from the order statistics of the cancers' scores.

    The number of cancers below the true threshold is binomial, which gives two cancer scores that bracket it. The
    bootstrap understates this uncertainty, since no resample has a cancer below the lowest observed score. With too
    few cancers, the result is NOT_MEASURED.
    """
    cancer_scores = np.sort(values[cancer])
    cumulative_probability = bdtr(np.arange(len(cancer_scores) + 1), len(cancer_scores), 1 - sensitivity)
    min_missed, max_missed = cumulative_probability.searchsorted([0.025, 0.975])
    if min_missed < 1 or max_missed >= len(cancer_scores):
        return NOT_MEASURED
    low, high = ((values[~cancer] < cancer_scores[rank]).mean() for rank in (min_missed - 1, max_missed))
    return Estimate.from_margin((low + high) / 2, (high - low) / 2)


def _compute_screening_rates(
    sensitivity: Estimate, specificity: Estimate, prevalence: float
) -> tuple[Estimate, Estimate, Estimate]:
    """Return the recall rate, the PPV and the cancers detected per 1,000 exams at `prevalence`."""

    def compute_recall_rate(sensitivity: FloatArray, specificity: FloatArray) -> FloatArray:
        return prevalence * sensitivity + (1 - prevalence) * (1 - specificity)

    def compute_ppv(sensitivity: FloatArray, specificity: FloatArray) -> FloatArray:
        return divide_counts(prevalence * sensitivity, compute_recall_rate(sensitivity, specificity))

    return (
        combine_estimates(compute_recall_rate, sensitivity, specificity),
        combine_estimates(compute_ppv, sensitivity, specificity, bounds=(0, 1)),
        combine_estimates(lambda sensitivity: 1000 * prevalence * sensitivity, sensitivity),
    )


@dataclass(frozen=True)
class TriageRow:
    """A row of triage.csv: the effect of not reading the exams that score below a threshold."""

    score: str
    threshold: float
    workload_saved: Estimate  # at the assumed prevalence
    cancers: int
    cancers_set_aside: int
    share_set_aside: Estimate


@dataclass(frozen=True)
class ReaderTriageRow:
    """A row of reader_triage.csv: the recalls that one reader would not have made after triage."""

    reader: str
    score: str
    threshold: float
    cancers_found: int
    cancers_lost: int
    false_recalls: int
    false_recalls_avoided: int


def add_triage_rows(cohort: AuditCohort, bootstrap: Bootstrap, prevalence: float) -> Iterator[TriageRow]:
    """Yield a row for each score in `cohort` at fixed quantiles of the non-cancers, with workloads at `prevalence`."""
    cases = cohort.cases[0]
    if cases.level != "exam":
        return
    cancer = cases.positive
    for score in cases.scores:
        values = score.values[cases.indices]
        for threshold in np.unique(np.quantile(values[~cancer], _TRIAGE_QUANTILES, method="higher")).tolist():
            is_unread = values < threshold
            unread_cancers, unread_non_cancers = (
                bootstrap.add_proportion(is_unread, group, cases.patients) for group in (cancer, ~cancer)
            )
            workload_saved = weight_by_prevalence(unread_cancers, unread_non_cancers, prevalence)
            yield TriageRow(
                score.name, threshold, workload_saved, int(cancer.sum()), int(is_unread[cancer].sum()), unread_cancers
            )


def compute_reader_triage_rows(
    cohort: AuditCohort, readers: Mapping[str, Reader], triage_rows: Sequence[TriageRow]
) -> Iterator[ReaderTriageRow]:
    """Yield a row for each of `triage_rows` and each of `readers` whose recalls are known."""
    cases = cohort.cases[0]
    scores = {score.name: score.values[cases.indices] for score in cases.scores}
    for row in triage_rows:
        is_unread = scores[row.score] < row.threshold
        for name, reader in readers.items():
            if reader.threshold is not None:
                recalled = reader.recalled[cases.indices]
                true_positives, false_positives = recalled & cases.positive, recalled & ~cases.positive
                counts = (
                    int(mask.sum())
                    for mask in (
                        true_positives,
                        true_positives & is_unread,
                        false_positives,
                        false_positives & is_unread,
                    )
                )
                yield ReaderTriageRow(name, row.score, row.threshold, *counts)
