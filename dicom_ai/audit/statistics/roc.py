"""The ROC curve and its AUC, with bootstrap and DeLong intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri

from dicom_ai.arrays import BoolArray, FloatArray, IndexArray
from dicom_ai.audit.options import DEFAULT_RESAMPLES
from dicom_ai.audit.statistics.bootstrap import (
    SMALL_SAMPLE_PATIENTS,
    Bootstrap,
    Estimate,
    Limits,
    compute_two_sided_p_value,
    count_patients,
    divide_counts,
)

_MIN_MISRANKED_PATIENTS = 5  # the conventional minimum count for the normal approximation of a proportion
_BISECTION_STEPS = 40  # gives 12 decimal digits, and avoids the slow import of scipy.optimize


@dataclass(frozen=True, eq=False)
class RocCurve:
    """The accuracy at each distinct threshold, in descending order from infinity. A score >= threshold is positive.

    The tests compare it with scikit-learn's curve. Importing scikit-learn would take as long as all the other
    statistics of a small audit.
    """

    thresholds: FloatArray
    sensitivity: FloatArray
    specificity: FloatArray
    precision: FloatArray  # NaN where nothing is flagged

    @classmethod
    def from_scores(cls, scores: FloatArray, positive: BoolArray) -> RocCurve:
        """Return the curve of `scores`. The mask `positive` must contain both classes."""
        thresholds = np.append(np.inf, np.unique(scores)[::-1])
        positives, negatives = np.sort(scores[positive]), np.sort(scores[~positive])
        false_negatives, true_negatives = positives.searchsorted(thresholds), negatives.searchsorted(thresholds)
        true_positives, false_positives = len(positives) - false_negatives, len(negatives) - true_negatives
        precision = divide_counts(true_positives.astype(float), (true_positives + false_positives).astype(float))
        return cls(thresholds, true_positives / len(positives), true_negatives / len(negatives), precision)

    @property
    def average_precision(self) -> float:
        """The mean over the positives of the precision at each one's score."""
        return float(np.diff(self.sensitivity) @ self.precision[1:])

    def find_threshold_for_sensitivity(self, target: float) -> float:
        """Return the most specific threshold with a sensitivity >= `target`. Ties go to the most sensitive."""
        return self.find_threshold_for_specificity(self.specificity[np.argmax(self.sensitivity >= target)])

    def find_threshold_for_specificity(self, target: float) -> float:
        """Return the most sensitive threshold with a specificity >= `target`. Ties go to the most specific.

        The result is infinity if no such threshold detects a positive.
        """
        sensitivities = self.sensitivity[self.specificity >= target]
        return float(self.thresholds[np.argmax(sensitivities == sensitivities[-1])])


def compute_auc(scores: ArrayLike, labels: ArrayLike) -> float:
    """Return the AUC of `scores` for the binary `labels`, with ties counting half. NaN unless both classes occur."""
    positive = np.asarray(labels, bool)
    if positive.all() or not positive.any():
        return np.nan
    values = np.asarray(scores, float)
    return float(compute_placements(values[positive], values[~positive]).mean())


def estimate_auc(
    scores: ArrayLike, labels: ArrayLike, patients: ArrayLike, resamples: int = DEFAULT_RESAMPLES, seed: int = 0
) -> Estimate:
    """Return the AUC of `scores` for `labels`, with an interval from resampling `patients` (one id per case).

    Calls with the same `patients` and `seed` use the same resamples, so their difference has a paired interval.
    """
    patient_ids, patient_indices = np.unique(np.asarray(patients), return_inverse=True)
    bootstrap, positive = Bootstrap(len(patient_ids), resamples, seed), np.asarray(labels, bool)
    return add_aucs(bootstrap, np.asarray(scores, float), patient_indices, [positive], ~positive)[0]


def compute_placements(scores: FloatArray, other_scores: FloatArray) -> FloatArray:
    """Return, for each of `scores`, the fraction of `other_scores` below it, with ties counting half."""
    sorted_scores = np.sort(other_scores)
    below, at_or_below = sorted_scores.searchsorted(scores, "left"), sorted_scores.searchsorted(scores, "right")
    return (below + at_or_below) / (2 * len(sorted_scores))


def add_aucs(
    bootstrap: Bootstrap, scores: FloatArray, patients: IndexArray, positives: Sequence[BoolArray], negative: BoolArray
) -> list[Estimate]:
    """Add to `bootstrap` the AUC of each mask in `positives` against `negative`, and return the estimates."""
    steps, group_rows = _add_roc_steps(bootstrap, scores, patients, positives, negative)
    # To give ties half weight, each negative is counted twice: from the first step above it, and from the first step
    # that is not below it.
    bins = np.concatenate([steps.searchsorted(scores[negative], side) for side in ("left", "right")])
    negative_rows = bootstrap.allocate_bins(bins, np.tile(patients[negative], 2), len(steps) + 1)

    def compute_statistic(counts: FloatArray) -> FloatArray:
        fraction_below = counts[negative_rows].cumsum(axis=0)
        fraction_below /= np.where(fraction_below[-1], fraction_below[-1], np.nan)
        positive_counts = (counts[rows] for rows in group_rows)
        return np.stack(
            [
                divide_counts(np.einsum("sr,sr->r", group_counts, fraction_below), np.einsum("sr->r", group_counts))
                for group_counts in positive_counts
            ]
        )

    negative_patient_count = count_patients(patients[negative])
    return [
        _widen_interval_for_small_sample(resampled, count_patients(patients[positive]), negative_patient_count)
        for resampled, positive in zip(
            bootstrap.add_statistic(compute_statistic, len(positives)), positives, strict=True
        )
    ]


def add_target_accuracies(
    bootstrap: Bootstrap,
    scores: FloatArray,
    patients: IndexArray,
    positive: BoolArray,
    sensitivity: float,
    specificity: float,
) -> list[Estimate]:
    """Return the highest specificity that meets `sensitivity`, and the highest sensitivity that meets `specificity`.

    The threshold is selected again in each resample, so that the intervals account for its selection on these data.
    """
    curve = _ResampledCurve(bootstrap, scores, patients, positive, ~positive)

    def compute_statistic(counts: FloatArray) -> FloatArray:
        sensitivities, specificities = curve.compute_points(counts)
        return np.stack(
            [
                _compute_constrained_maximum(specificities, sensitivities, sensitivity),
                _compute_constrained_maximum(sensitivities, specificities, specificity),
            ]
        )

    return bootstrap.add_statistic(compute_statistic, 2)


def add_matched_sensitivity(
    bootstrap: Bootstrap,
    scores: FloatArray,
    patients: IndexArray,
    positive: BoolArray,
    negative: BoolArray,
    recalled: BoolArray,
) -> Estimate:
    """Return the highest sensitivity with no more false positives than a reader's `recalled`, matched per resample."""
    curve = _ResampledCurve(bootstrap, scores, patients, positive, negative)
    call_rows = bootstrap.allocate_bins(recalled[negative].astype(np.intp), patients[negative], 2)

    def compute_statistic(counts: FloatArray) -> FloatArray:
        true_negatives, false_positives = counts[call_rows]
        return _compute_constrained_maximum(
            *curve.compute_points(counts), divide_counts(true_negatives, true_negatives + false_positives)
        )[None]

    return bootstrap.add_statistic(compute_statistic, 1)[0]


class _ResampledCurve:
    """The sensitivity and the specificity at each step of the ROC curve."""

    def __init__(
        self, bootstrap: Bootstrap, scores: FloatArray, patients: IndexArray, positive: BoolArray, negative: BoolArray
    ) -> None:
        steps, (self._positive_rows,) = _add_roc_steps(bootstrap, scores, patients, [positive], negative)
        bins = steps.searchsorted(scores[negative], "right")
        self._negative_rows = bootstrap.allocate_bins(bins, patients[negative], len(steps) + 1)

    def compute_points(self, counts: FloatArray) -> tuple[FloatArray, FloatArray]:
        true_negatives = counts[self._negative_rows].cumsum(axis=0)
        true_positives = counts[self._positive_rows][::-1].cumsum(axis=0)[::-1]
        return divide_counts(true_positives, true_positives[0]), divide_counts(true_negatives, true_negatives[-1])


def _compute_constrained_maximum(
    objective: FloatArray, constraint: FloatArray, target: float | FloatArray
) -> FloatArray:
    """Return, per resample, the maximum of `objective` over the ROC steps at which `constraint` >= `target`."""
    maximum = np.where(constraint >= target, objective, 0).max(axis=0)
    return np.where(np.isnan(objective[0] + constraint[0]), np.nan, maximum)


def _add_roc_steps(
    bootstrap: Bootstrap, scores: FloatArray, patients: IndexArray, positives: Sequence[BoolArray], negative: BoolArray
) -> tuple[FloatArray, list[slice]]:
    """Return the lowest score of each ROC step, and the count rows of each mask in `positives`.

    A step is a run of positives with no negative between them. One extra bin holds the negatives above all steps.
    """
    sorted_scores = np.sort(scores[np.any(positives, axis=0)])
    fraction_below = compute_placements(sorted_scores, scores[negative]) if negative.any() else sorted_scores
    steps = sorted_scores[np.unique(fraction_below, return_index=True)[1]]
    return steps, [
        bootstrap.allocate_bins(steps.searchsorted(scores[group], "right") - 1, patients[group], len(steps) + 1)
        for group in positives
    ]


def _widen_interval_for_small_sample(resampled: Estimate, positive_count: int, negative_count: int) -> Estimate:
    """Widen the interval if there are few patients, or few misranked ones: resamples then underrepresent hard cases."""
    smaller_count = min(positive_count, negative_count)

    def compute_min_interval() -> Limits:
        misranked_count = smaller_count * min(resampled.value, 1 - resampled.value)
        if smaller_count >= SMALL_SAMPLE_PATIENTS and misranked_count >= _MIN_MISRANKED_PATIENTS:
            return math.nan, math.nan
        return _compute_newcombe_interval(resampled.value, positive_count, negative_count)

    return Estimate(lambda: resampled.values, compute_min_interval, smaller_count)


def _compute_newcombe_interval(observed_auc: float, positive_count: int, negative_count: int) -> Limits:
    """Return the AUCs within 1.96 standard errors of `observed_auc`: Newcombe's method 5 (Stat Med 25:559, 2006)."""

    def is_in_interval(true_auc: float) -> bool:
        variance_factor = 1 + ((positive_count + negative_count) / 2 - 1) * (
            (1 - true_auc) / (2 - true_auc) + true_auc / (1 + true_auc)
        )
        return abs(observed_auc - true_auc) <= 1.96 * math.sqrt(
            true_auc * (1 - true_auc) * variance_factor / (positive_count * negative_count)
        )

    def bisect_limit(outside: float) -> float:
        inside = observed_auc
        for _ in range(_BISECTION_STEPS):
            middle = (inside + outside) / 2
            inside, outside = (middle, outside) if is_in_interval(middle) else (inside, middle)
        return inside

    return bisect_limit(0), bisect_limit(1)


def compute_delong_interval(scores: FloatArray, positive: BoolArray, negative: BoolArray) -> tuple[float, float]:
    """Return DeLong's 95% interval for the AUC of `scores` on the cases in `positive` and `negative`.

    The method (Biometrics 44:837, 1988) assumes that all cases are independent.
    """
    if min(positive.sum(), negative.sum()) < 2:
        return np.nan, np.nan
    positive_placements, negative_placements = _compute_delong_components(scores, positive, negative)
    standard_error = _compute_delong_standard_error(positive_placements, negative_placements)
    low, high = np.clip(positive_placements.mean() + ndtri([0.025, 0.975]) * standard_error, 0, 1)
    return float(low), float(high)


def compute_delong_p_value(scores: FloatArray, other_scores: FloatArray, positive: BoolArray) -> float:
    """Return DeLong's two-sided p-value for `scores` and `other_scores` of the same cases having equal AUCs."""
    if min(positive.sum(), (~positive).sum()) < 2:
        return np.nan
    positive_placements, negative_placements = map(
        np.subtract,
        _compute_delong_components(scores, positive, ~positive),
        _compute_delong_components(other_scores, positive, ~positive),
        strict=True,
    )
    return compute_two_sided_p_value(
        positive_placements.mean(), _compute_delong_standard_error(positive_placements, negative_placements)
    )


def _compute_delong_components(
    scores: FloatArray, positive: BoolArray, negative: BoolArray
) -> tuple[FloatArray, FloatArray]:
    positives, negatives = scores[positive], scores[negative]
    return compute_placements(positives, negatives), compute_placements(negatives, positives)


def _compute_delong_standard_error(positive_placements: FloatArray, negative_placements: FloatArray) -> float:
    return float(
        np.sqrt(
            positive_placements.var(ddof=1) / len(positive_placements)
            + negative_placements.var(ddof=1) / len(negative_placements)
        )
    )
