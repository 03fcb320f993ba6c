"""AUC, sensitivity and specificity overall and in each stratum, and tests for differences between strata."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dicom_ai.arrays import BoolArray
from dicom_ai.audit.data.cohort import MIN_PATIENTS, AuditCohort, Cases, Level
from dicom_ai.audit.data.strata import ALL, Column, Strata
from dicom_ai.audit.options import AuditOptions
from dicom_ai.audit.statistics.bootstrap import (
    NOT_MEASURED,
    Bootstrap,
    Estimate,
    compute_equality_p_value,
    count_patients,
)
from dicom_ai.audit.statistics.roc import add_aucs, compute_delong_interval
from dicom_ai.audit.statistics.thresholds import select_primary_threshold
from dicom_ai.labels.truth import FindingKind

ALL_NON_CANCERS, STRATUM_NON_CANCERS, CONTRAST_NON_CANCERS = (
    "all non-cancers",
    "non-cancers in the stratum",
    "non-cancers as named",
)


@dataclass(frozen=True)
class CohortRow:
    """A row of cohort.csv: the number of cases with one value of a column."""

    column: str
    value: str
    with_cancer: int
    without_cancer: int


@dataclass(frozen=True)
class AucRow:
    """A row of auc_details.csv: the AUC of one score in one stratum."""

    score: str
    level: Level
    stratum: str
    n: int
    positives: int
    auc: Estimate
    delong_low: float
    delong_high: float
    finding: FindingKind
    against: str
    too_small: bool
    column: str  # empty for the whole cohort, and for one stratum against another


@dataclass(frozen=True)
class AccuracyRow:
    """A row of subgroups.csv: the sensitivity and specificity in one stratum at the score's primary threshold."""

    score: str
    level: Level
    stratum: str
    column: str
    rule: str
    threshold: float
    positives: int
    negatives: int  # 0 in a stratum of lesions
    sensitivity: Estimate
    specificity: Estimate
    patients_with_cancer: int
    patients_without: int


@dataclass(frozen=True)
class EqualityRow:
    """A row of subgroup_tests.csv: p-values for equal metrics in all sufficiently large strata of a column."""

    score: str
    level: Level
    column: str
    auc_p: float
    sensitivity_p: float
    specificity_p: float


class _CaseGroup(NamedTuple):
    stratum: str
    column: str
    against: str
    positive: BoolArray
    negative: BoolArray | None = None  # None means all negatives; such groups share one set of bootstrap bins


def compute_cohort_rows(cases: Cases, strata: Strata) -> Iterator[CohortRow]:
    """Yield the number of `cases` with and without cancer in each of `strata`."""
    for column in strata.columns:
        for value, members in (
            *column.find_members(cases).items(),
            ("not recorded", ~column.find_recorded_cases(cases)),
        ):
            if len(cancer := cases.positive[members]):
                yield CohortRow(column.name, value, int(cancer.sum()), int((~cancer).sum()))


def add_auc_rows(cases: Cases, strata: Strata, bootstrap: Bootstrap) -> Iterator[AucRow]:
    """Yield the AUC of each score of `cases`: overall, in each of `strata`, and for each contrast."""
    groups = list(_generate_case_groups(cases, strata))
    positive_masks = [group.positive for group in groups if group.negative is None]
    for score in cases.scores:
        values = score.values[cases.indices]
        aucs = iter(add_aucs(bootstrap, values, cases.patients, positive_masks, ~cases.positive))
        for name, column, against, positive, group_negative in groups:
            negative = ~cases.positive if group_negative is None else group_negative
            auc = (
                next(aucs)
                if group_negative is None
                else add_aucs(bootstrap, values, cases.patients, [positive], group_negative)[0]
            )
            yield AucRow(
                score.name,
                cases.level,
                name,
                int(positive.sum() + negative.sum()),
                int(positive.sum()),
                auc,
                *compute_delong_interval(values, positive, negative),
                cases.finding,
                against,
                too_small=auc.patient_count < MIN_PATIENTS,
                column=column,
            )


def add_accuracy_rows(
    cohort: AuditCohort, strata: Strata, bootstrap: Bootstrap, options: AuditOptions
) -> Iterator[AccuracyRow]:
    """Yield each score's sensitivity and specificity in each of `strata`, at the score's primary threshold."""
    cases = cohort.cases[0]
    groups = [group for group in _generate_case_groups(cases, strata) if group.against != CONTRAST_NON_CANCERS]
    if len(groups) == 1:  # no strata, only the whole cohort
        return
    for score in cases.scores:
        threshold = select_primary_threshold(cohort, cases, score, options)
        flagged = score.values[cases.indices] >= threshold.value
        for group in groups:
            group_negative = ~cases.positive if group.stratum == ALL else group.negative
            positive = group.positive & threshold.covered
            negative = np.zeros_like(positive) if group_negative is None else group_negative & threshold.covered
            yield AccuracyRow(
                score.name,
                cases.level,
                group.stratum,
                group.column,
                threshold.rule,
                threshold.value,
                int(positive.sum()),
                int(negative.sum()),
                bootstrap.add_proportion(flagged, positive, cases.patients),
                NOT_MEASURED
                if group_negative is None
                else bootstrap.add_proportion(~flagged, negative, cases.patients),
                count_patients(cases.patients[positive]),
                count_patients(cases.patients[negative]),
            )


def compute_equality_rows(aucs: Sequence[AucRow], accuracies: Sequence[AccuracyRow]) -> Iterator[EqualityRow]:
    """Yield tests of equality between the strata of each column in `aucs` and `accuracies`.

    This reads the estimates, so call it only after every statistic has been added to the bootstrap.
    """
    for score, level, column in dict.fromkeys((row.score, row.level, row.column) for row in accuracies if row.column):
        column_aucs = [row for row in aucs if (row.score, row.level, row.column) == (score, level, column)]
        column_aucs = [row for row in column_aucs if not row.too_small]
        column_accuracies = [row for row in accuracies if (row.score, row.column) == (score, column)]
        cancer_rows = [row for row in column_accuracies if row.patients_with_cancer >= MIN_PATIENTS]
        non_cancer_rows = [row for row in column_accuracies if row.patients_without >= MIN_PATIENTS]
        yield EqualityRow(
            score,
            level,
            column,
            compute_equality_p_value(
                [row.auc for row in column_aucs], [row.positives * (1 - row.positives / row.n) for row in column_aucs]
            ),
            compute_equality_p_value([row.sensitivity for row in cancer_rows], [row.positives for row in cancer_rows]),
            compute_equality_p_value(
                [row.specificity for row in non_cancer_rows], [row.negatives for row in non_cancer_rows]
            ),
        )


def _generate_case_groups(cases: Cases, strata: Strata) -> Iterator[_CaseGroup]:
    cancer = cases.positive
    if cases.finding == "benign":
        yield _CaseGroup(ALL, "", "all without a benign finding", cancer)
        return
    yield _CaseGroup(ALL, "", ALL_NON_CANCERS, cancer)
    for column in strata.columns:
        yield from _generate_column_groups(cases, column)
    for contrast in strata.contrasts:
        cancers, non_cancers = (
            contrast.cancers.find_members(cases) & cancer,
            contrast.non_cancers.find_members(cases) & ~cancer,
        )
        yield _CaseGroup(contrast.name, "", CONTRAST_NON_CANCERS, cancers, non_cancers)


def _generate_column_groups(cases: Cases, column: Column) -> Iterator[_CaseGroup]:
    cancer, members = cases.positive, column.find_members(cases)
    has_mixed_stratum = any((mask & cancer).any() and (mask & ~cancer).any() for mask in members.values())
    is_cancer_attribute = column.is_lesion_attribute or not has_mixed_stratum
    for value, mask in members.items():
        name, cancers, non_cancers = f"{column.name}={value}", mask & cancer, mask & ~cancer
        if mask.all():
            continue
        if non_cancers.any() and not is_cancer_attribute:
            yield _CaseGroup(name, column.name, STRATUM_NON_CANCERS, cancers, non_cancers)
        elif cancers.any():
            yield _CaseGroup(name, column.name, ALL_NON_CANCERS, cancers)
