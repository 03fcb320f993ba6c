"""Comparisons of a model with other models, with published AUCs and with human readers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from dicom_ai.arrays import BoolArray, FloatArray
from dicom_ai.audit.data.cohort import AuditCohort, Cases, Level
from dicom_ai.audit.data.readers import Reader
from dicom_ai.audit.data.scores import ScoreColumn
from dicom_ai.audit.data.strata import ALL
from dicom_ai.audit.statistics.bootstrap import Bootstrap, Estimate, combine_estimates, derive_estimate
from dicom_ai.audit.statistics.roc import RocCurve, add_aucs, add_matched_sensitivity, compute_delong_p_value
from dicom_ai.audit.statistics.subgroups import AucRow

MEAN_OF_READERS = "mean of readers"


class PublishedAuc(NamedTuple):
    """An AUC from the literature."""

    name: str
    level: Level  # Condon et al. had one exam for each woman
    auc: float
    margin: float  # half the width of its 95% interval


# The AUCs are from Condon et al., medRxiv 2021.05.28.21257892, and the intervals from the abstract of its published
# form, Radiology: Artificial Intelligence 6(4):e230383.
PUBLISHED_AUCS = (
    PublishedAuc("NYU2 in Condon et al., as published", "exam", 0.845, 0.025),
    PublishedAuc("NYU2 in Condon et al., retrained", "exam", 0.863, 0.02),
    PublishedAuc("NYU2 in Condon et al., from scratch", "exam", 0.859, 0.02),
    PublishedAuc("NYU1 in Condon et al., as published", "exam", 0.758, 0.03),
    PublishedAuc("NYU1 in Condon et al., retrained", "exam", 0.824, 0.025),
    PublishedAuc("NYU1 in Condon et al., from scratch", "exam", 0.658, 0.035),
    PublishedAuc("NYU2 at NYU", "breast", 0.886, 0.005),
    PublishedAuc("NYU1 at NYU", "breast", 0.830, 0.01),
)


@dataclass(frozen=True)
class ComparisonRow:
    """A row of comparisons.csv: two scores on the same cases."""

    score: str
    other: str
    level: Level
    difference: Estimate  # the AUC of `score` minus that of `other`
    delong_p: float


@dataclass(frozen=True)
class PublishedRow:
    """A row of published.csv: a score against a published AUC of the same level."""

    score: str
    level: Level
    published: str
    published_auc: float
    difference: Estimate  # its interval includes the uncertainty of both AUCs
    published_margin: float


def compare_models(cohort: AuditCohort, aucs: Sequence[AucRow]) -> Iterator[ComparisonRow]:
    """Yield the paired difference of the overall `aucs` for every pair of cancer scores in `cohort`, at each level."""
    overall = {(row.score, row.level): row.auc for row in aucs if row.stratum == ALL and row.finding == "malignant"}
    for cases in cohort.cancer_cases:
        for other, score in combinations(cases.scores, 2):
            yield ComparisonRow(
                score.name,
                other.name,
                cases.level,
                overall[score.name, cases.level] - overall[other.name, cases.level],
                compute_delong_p_value(score.values[cases.indices], other.values[cases.indices], cases.positive),
            )


def compare_published(aucs: Sequence[AucRow]) -> Iterator[PublishedRow]:
    """Yield the difference between each overall cancer AUC in `aucs` and each published AUC of the same level."""
    for row in aucs:
        for reference in PUBLISHED_AUCS:
            if (row.stratum, row.finding, row.level) == (ALL, "malignant", reference.level):
                difference = combine_estimates(
                    np.subtract, row.auc, Estimate.from_margin(reference.auc, reference.margin)
                )
                yield PublishedRow(row.score, row.level, reference.name, reference.auc, difference, reference.margin)


@dataclass(frozen=True)
class ReaderRow:
    """A row of readers.csv: a reader's scores against a model's, on the cases that the reader read."""

    reader: str
    score: str
    level: Level
    n: int
    positives: int
    reader_auc: Estimate
    model_auc: Estimate
    difference: Estimate  # the model's AUC minus the reader's
    averaged_auc: Estimate
    gain: Estimate  # the AUC of the averaged scores minus the reader's


@dataclass(frozen=True)
class CallRow:
    """A row of reader_calls.csv: a reader's recalls against the model at the reader's specificity."""

    reader: str
    score: str
    level: Level
    sensitivity: Estimate
    specificity: Estimate
    model_sensitivity: Estimate
    difference: Estimate  # the model's sensitivity minus the reader's
    n: int
    positives: int


class _ReaderAucs(NamedTuple):
    """The AUCs on the cases that one reader read."""

    reader: Estimate
    model: Estimate
    averaged: Estimate


def compare_readers(cohort: AuditCohort, readers: Mapping[str, Reader], bootstrap: Bootstrap) -> Iterator[ReaderRow]:
    """Yield AUC comparisons between each score in `cohort` and each of `readers` who gave graded scores.

    Binary calls are skipped: their AUC greatly understates a reader's accuracy, which would favour any model.
    """
    reader_scores = {
        name: _rescale_to_unit_range(reader.values) for name, reader in readers.items() if not reader.is_binary
    }
    for cases in cohort.cancer_cases:
        for score in cases.scores:
            for name, read_mask, aucs in _add_reader_aucs(cases, score, reader_scores, bootstrap):
                yield ReaderRow(
                    reader=name,
                    score=score.name,
                    level=cases.level,
                    n=int(read_mask.sum()),
                    positives=int(cases.positive[read_mask].sum()),
                    reader_auc=aucs.reader,
                    model_auc=aucs.model,
                    difference=aucs.model - aucs.reader,
                    averaged_auc=aucs.averaged,
                    gain=aucs.averaged - aucs.reader,
                )


def _add_reader_aucs(
    cases: Cases, score: ScoreColumn, readers: Mapping[str, FloatArray], bootstrap: Bootstrap
) -> list[tuple[str, BoolArray, _ReaderAucs]]:
    """Return each reader's name, mask of read cases and AUCs. With several readers, their mean comes last."""
    model_scores = _rescale_to_unit_range(score.values)[cases.indices]
    results = []
    for name, values in readers.items():
        reader_scores = values[cases.indices]
        read_mask = ~np.isnan(reader_scores)
        cancer, non_cancer = read_mask & cases.positive, read_mask & ~cases.positive
        if cancer.any() and non_cancer.any():
            aucs = [
                add_aucs(bootstrap, scores, cases.patients, [cancer], non_cancer)[0]
                for scores in (reader_scores, model_scores, (reader_scores + model_scores) / 2)
            ]
            results.append((name, read_mask, _ReaderAucs(*aucs)))
    if len(results) > 1:
        _, read_masks, by_reader = zip(*results, strict=True)
        means = (
            derive_estimate(lambda *values: np.mean(values, axis=0), *estimates)
            for estimates in zip(*by_reader, strict=True)
        )
        results.append((MEAN_OF_READERS, np.asarray(np.any(read_masks, axis=0)), _ReaderAucs(*means)))
    return results


def compare_calls(cohort: AuditCohort, readers: Mapping[str, Reader], bootstrap: Bootstrap) -> Iterator[CallRow]:
    """Yield the sensitivity of each of `readers`, and that of each score in `cohort` at the reader's specificity."""
    for cases in cohort.cancer_cases:
        patients = cases.patients
        for score in cases.scores:
            model_scores = score.values[cases.indices]
            for name, reader in readers.items():
                read_mask, recalled = ~np.isnan(reader.values[cases.indices]), reader.recalled[cases.indices]
                cancer, non_cancer = read_mask & cases.positive, read_mask & ~cases.positive
                if reader.threshold is None or not cancer.any() or not non_cancer.any():
                    continue
                sensitivity = bootstrap.add_proportion(recalled, cancer, patients)
                specificity = bootstrap.add_proportion(~recalled, non_cancer, patients)
                matched = add_matched_sensitivity(bootstrap, model_scores, patients, cancer, non_cancer, recalled)
                curve = RocCurve.from_scores(model_scores[read_mask], cases.positive[read_mask])
                flagged = model_scores >= curve.find_threshold_for_specificity((~recalled[non_cancer]).mean())
                gained = bootstrap.add_mean_change(flagged.astype(int) - recalled, (-1, 1), cancer, patients)
                yield CallRow(
                    name,
                    score.name,
                    cases.level,
                    sensitivity,
                    specificity,
                    matched.widen_to_include(bootstrap.add_proportion(flagged, cancer, patients)),
                    (matched - sensitivity).widen_to_include(gained),
                    int(read_mask.sum()),
                    int(cancer.sum()),
                )


def _rescale_to_unit_range(values: FloatArray) -> FloatArray:
    """Min-max scale `values` unless they already lie in [0, 1], so that two scores can be averaged."""
    low, high = np.nanmin(values, initial=np.inf), np.nanmax(values, initial=-np.inf)
    return values if low >= 0 and high <= 1 else (values - low) / ((high - low) or 1)
