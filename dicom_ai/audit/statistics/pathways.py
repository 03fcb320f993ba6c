"""Simulation of reading pathways that include the model, compared with double reading of the same exams."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dicom_ai.arrays import BoolArray, FloatArray, IndexArray
from dicom_ai.audit.data.cohort import AuditCohort, Cases
from dicom_ai.audit.data.readers import Reader, read_readers
from dicom_ai.audit.options import AuditOptions
from dicom_ai.audit.statistics.bootstrap import NOT_MEASURED, Bootstrap, Estimate, combine_estimates
from dicom_ai.audit.statistics.roc import RocCurve
from dicom_ai.audit.statistics.thresholds import Threshold, get_site_thresholds, weight_by_prevalence
from dicom_ai.errors import DicomAiError

DOUBLE_READING, SECOND_READER = "double reading", "model as second reader"
TRIAGE, EXTRA_READ = "triage to single reading", "extra read"
ASSUME_SECOND_READER, ASSUME_RECALLED = "the second reader's call decides", "all are recalled"

_SINGLE_READ_FRACTIONS = (0.5, 0.75)  # of the exams without cancer
_EXTRA_READ_FRACTIONS = (0.02, 0.05)


@dataclass(frozen=True, eq=False)
class Calls:
    """The readers' recorded decisions for each exam. True is a recall."""

    first: BoolArray
    second: BoolArray
    arbitrated: BoolArray  # whether arbitration took place
    arbitration: BoolArray  # the arbitration's decision, where `arbitrated` is true

    @classmethod
    def from_columns(cls, first: BoolArray, second: BoolArray, recorded: BoolArray, arbitration: BoolArray) -> Calls:
        """Return the calls, given an `arbitration` column that has a value where `recorded` is true.

        Some programmes arbitrate disagreements, and some every recall. A column that is filled even where neither
        `first` nor `second` recalled holds a final decision or a default. It indicates arbitration only where the
        readers disagreed.
        """
        neither_recalled = ~first & ~second
        always_filled = 2 * np.count_nonzero(recorded & neither_recalled) > np.count_nonzero(neither_recalled)
        could_be_arbitrated = first != second if always_filled else first | second
        return cls(first, second, recorded & could_be_arbitrated, arbitration)


@dataclass(frozen=True, eq=False)
class PathwayOutcome:
    """The outcome of each exam under one reading pathway."""

    recalled: BoolArray
    reads: IndexArray  # the number of human reads, including arbitration
    assumed: BoolArray  # whether the outcome depends on an assumed decision

    def select_where(self, condition: BoolArray, otherwise: PathwayOutcome) -> PathwayOutcome:
        """Return this outcome for the exams where `condition` is true, and `otherwise` for the rest."""
        return PathwayOutcome(
            np.where(condition, self.recalled, otherwise.recalled),
            np.where(condition, self.reads, otherwise.reads),
            np.where(condition, self.assumed, otherwise.assumed),
        )


def simulate_double_reading(calls: Calls) -> PathwayOutcome:
    """Return the outcome of `calls`: arbitration decides where it took place, and elsewhere either reader's recall."""
    recalled = np.where(calls.arbitrated, calls.arbitration, calls.first | calls.second)
    unresolved = (calls.first != calls.second) & ~calls.arbitrated
    return PathwayOutcome(recalled, 2 + calls.arbitrated, unresolved & calls.arbitrated.any())


def simulate_single_reading(calls: Calls) -> PathwayOutcome:
    """Return the outcome when the first reader of `calls` decides alone."""
    return PathwayOutcome(calls.first, np.ones(len(calls.first), int), np.zeros_like(calls.first))


def simulate_model_as_second_reader(calls: Calls, flagged: BoolArray, assumed_decision: BoolArray) -> PathwayOutcome:
    """Return the outcome when the model's `flagged` replaces the second reader of `calls`.

    The model may disagree with the first reader where the second did not. If that exam was never arbitrated,
    `assumed_decision` is used.
    """
    baseline = simulate_double_reading(calls)
    same_as_second = PathwayOutcome(baseline.recalled, baseline.reads - 1, baseline.assumed)
    programme_arbitrates = calls.arbitrated.any()
    new_disagreement = PathwayOutcome(
        recalled=np.where(calls.arbitrated, calls.arbitration, assumed_decision),
        reads=np.full(len(flagged), 2 if programme_arbitrates else 1),
        assumed=~calls.arbitrated & programme_arbitrates,
    )
    different_from_second = simulate_single_reading(calls).select_where(
        flagged == calls.first, otherwise=new_disagreement
    )
    return same_as_second.select_where(flagged == calls.second, otherwise=different_from_second)


def simulate_triage(calls: Calls, flagged: BoolArray) -> PathwayOutcome:
    """Return the outcome when `flagged` exams are double read, and the rest are read by the first reader alone."""
    return simulate_double_reading(calls).select_where(flagged, otherwise=simulate_single_reading(calls))


def simulate_extra_read(calls: Calls, flagged: BoolArray) -> PathwayOutcome:
    """Return the outcome when `flagged` exams that were not recalled get one more read, which is assumed to recall."""
    baseline = simulate_double_reading(calls)
    read_again = flagged & ~baseline.recalled
    return PathwayOutcome(baseline.recalled | read_again, baseline.reads + read_again, baseline.assumed | read_again)


@dataclass(frozen=True)
class PathwayRow:
    """A row of pathways.csv. Counts are of the cohort, and rates are at the assumed prevalence.

    Gains, additions and savings are relative to double reading.
    """

    score: str  # empty for double reading
    pathway: str
    rule: str
    threshold: float
    assumption: str  # what is assumed where no decision was recorded
    exams: int
    cancers: int
    cancers_found: int
    recalls: int
    reads: int
    assumed: int  # exams whose outcome depends on that assumption
    sensitivity: Estimate
    recalls_per_1000: Estimate
    cancers_gained_per_1000: Estimate
    recalls_added_per_1000: Estimate
    reads_saved_per_1000: Estimate


class _Simulation(NamedTuple):
    pathway: str
    threshold: Threshold
    assumption: str
    outcome: PathwayOutcome


class _PossibleChanges(NamedTuple):
    """The values by which an exam's recall and read count can differ from double reading."""

    recalls: Sequence[int]
    reads_saved: Sequence[int]


_POSSIBLE_CHANGES = {
    SECOND_READER: _PossibleChanges((-1, 1), (1, 2)),
    TRIAGE: _PossibleChanges((-1, 1), (1, 2)),
    EXTRA_READ: _PossibleChanges((1,), (-1,)),
}


def compare_pathways(cohort: AuditCohort, bootstrap: Bootstrap, options: AuditOptions) -> Iterator[PathwayRow]:
    """Yield double reading, then each score's pathways, on the exams in `cohort` that have both readers' calls."""
    if not (options.first_reader and options.second_reader):
        return
    cases = cohort.cases[0]
    first, second = (
        _load_single_reader(cohort, name, options) for name in (options.first_reader, options.second_reader)
    )
    arbitration = _load_single_reader(cohort, options.arbitration, options) if options.arbitration else None
    is_double_read = (first.has_read & second.has_read)[cases.studies]
    if cases.level != "exam" or cases.positive[is_double_read].all() or not cases.positive[is_double_read].any():
        raise DicomAiError("Pathways need exams with cancer and exams without that have a call from both readers.")
    exams = cases.studies[is_double_read], cases.indices[1][is_double_read]
    all_false = np.zeros(is_double_read.sum(), bool)
    calls = Calls.from_columns(
        first.recalled[exams],
        second.recalled[exams],
        arbitration.has_read[exams[0]] if arbitration else all_false,
        arbitration.recalled[exams] if arbitration else all_false,
    )
    double_read_cases = Cases(
        cases.level, cases.finding, exams, cases.patients[is_double_read], cases.positive[is_double_read], cases.scores
    )
    evaluator = _PathwayEvaluator(double_read_cases, simulate_double_reading(calls), bootstrap, options.prevalence)
    yield evaluator.add_row("", None)
    for score in cases.scores:
        thresholds = get_site_thresholds(cohort, double_read_cases, score, options)[:1]
        for simulation in _simulate_pathways(double_read_cases, calls, score.values[exams], thresholds):
            # The node can flag an exam that the threshold does not cover. If it does not, the exam is double read.
            has_verdict = simulation.threshold.covered | (score.values[exams] >= simulation.threshold.value)
            outcome = simulation.outcome.select_where(has_verdict, otherwise=evaluator.baseline)
            yield evaluator.add_row(score.name, simulation._replace(outcome=outcome))


def _load_single_reader(cohort: AuditCohort, column: str, options: AuditOptions) -> Reader:
    reader, *others = read_readers(cohort, [column], options.reader_threshold).values()
    if others:
        raise DicomAiError(f"{column} matches {len(others) + 1} columns, but a pathway needs one for each reader.")
    if not reader.has_read.any():
        raise DicomAiError(f"{column} has no call for any of these studies.")
    if reader.threshold is None:
        raise DicomAiError(f"{column} does not hold yes or no. Set `reader_threshold` to its lowest recall score.")
    return reader


def _simulate_pathways(
    cases: Cases, calls: Calls, scores: FloatArray, site_thresholds: Sequence[Threshold]
) -> Iterator[_Simulation]:
    """Yield each pathway at the site's threshold, if there is one, and at the pathway's default thresholds."""
    non_cancer = ~cases.positive

    def compute_quantile_threshold(fraction: float, rule: str) -> Threshold:
        return Threshold.from_value(rule, float(np.quantile(scores[non_cancer], fraction, method="higher")), cases)

    matched_threshold = RocCurve.from_scores(scores, cases.positive).find_threshold_for_specificity(
        (~calls.second[non_cancer]).mean()
    )
    assumptions = {ASSUME_SECOND_READER: calls.second, ASSUME_RECALLED: np.ones_like(non_cancer)}
    if not calls.arbitrated.any():
        assumptions = {"": np.ones_like(non_cancer)}  # either reader's recall is final, so nothing is assumed
    for threshold in (
        *site_thresholds,
        Threshold.from_value("the second reader's specificity", matched_threshold, cases),
    ):
        for assumption, assumed_decision in assumptions.items():
            outcome = simulate_model_as_second_reader(calls, scores >= threshold.value, assumed_decision)
            yield _Simulation(SECOND_READER, threshold, assumption, outcome)
    for threshold in (
        *site_thresholds,
        *(compute_quantile_threshold(fraction, f"the lowest {fraction:.0%}") for fraction in _SINGLE_READ_FRACTIONS),
    ):
        yield _Simulation(TRIAGE, threshold, "", simulate_triage(calls, scores >= threshold.value))
    for threshold in (
        *site_thresholds,
        *(
            compute_quantile_threshold(1 - fraction, f"the highest {fraction:.0%}")
            for fraction in _EXTRA_READ_FRACTIONS
        ),
    ):
        yield _Simulation(EXTRA_READ, threshold, ASSUME_RECALLED, simulate_extra_read(calls, scores >= threshold.value))


@dataclass(frozen=True, eq=False)
class _PathwayEvaluator:
    """Adds to a bootstrap the statistics that compare a pathway with double reading, the `baseline`."""

    cases: Cases
    baseline: PathwayOutcome
    bootstrap: Bootstrap
    prevalence: float

    def add_row(self, score: str, simulation: _Simulation | None) -> PathwayRow:
        """Return the row of `simulation` for `score`, or the row of double reading if `simulation` is None."""
        cancer, patients = self.cases.positive, self.cases.patients
        outcome, changes = self.baseline, (NOT_MEASURED,) * 3
        description = DOUBLE_READING, "", math.nan, ASSUME_RECALLED if outcome.assumed.any() else ""
        if simulation:
            outcome = simulation.outcome
            changes = self._add_changes(outcome, _POSSIBLE_CHANGES[simulation.pathway])
            description = (
                simulation.pathway,
                simulation.threshold.rule,
                simulation.threshold.value,
                simulation.assumption,
            )
        among_cancers, among_non_cancers = (
            self.bootstrap.add_proportion(outcome.recalled, case_mask, patients) for case_mask in (cancer, ~cancer)
        )
        cancers_gained, recalls_added, reads_saved = changes
        return PathwayRow(
            score,
            *description,
            exams=len(cancer),
            cancers=int(cancer.sum()),
            cancers_found=int(outcome.recalled[cancer].sum()),
            recalls=int(outcome.recalled.sum()),
            reads=int(outcome.reads.sum()),
            assumed=int(outcome.assumed.sum()),
            sensitivity=among_cancers,
            recalls_per_1000=weight_by_prevalence(among_cancers, among_non_cancers, self.prevalence, per=1000),
            cancers_gained_per_1000=cancers_gained,
            recalls_added_per_1000=recalls_added,
            reads_saved_per_1000=reads_saved,
        )

    def _add_changes(self, outcome: PathwayOutcome, possible: _PossibleChanges) -> tuple[Estimate, Estimate, Estimate]:
        """Return the cancers gained, the recalls added and the reads saved per 1,000 exams."""
        cancer = self.cases.positive

        def add_mean(changes: IndexArray, possible_changes: Sequence[int], case_mask: BoolArray) -> Estimate:
            return self.bootstrap.add_mean_change(changes, possible_changes, case_mask, self.cases.patients)

        added = outcome.recalled.astype(int) - self.baseline.recalled
        among_cancers, among_non_cancers = (
            add_mean(added, possible.recalls, case_mask) for case_mask in (cancer, ~cancer)
        )
        saved = self.baseline.reads - outcome.reads
        saved_on_cancers, saved_on_non_cancers = (
            add_mean(saved, possible.reads_saved, case_mask) for case_mask in (cancer, ~cancer)
        )
        return (
            combine_estimates(lambda gained: 1000 * self.prevalence * gained, among_cancers),
            weight_by_prevalence(among_cancers, among_non_cancers, self.prevalence, per=1000),
            weight_by_prevalence(saved_on_cancers, saved_on_non_cancers, self.prevalence, per=1000),
        )
