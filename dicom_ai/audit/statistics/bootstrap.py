"""The patient-level bootstrap, and the estimates with 95% intervals that it produces.

Patients are the sampling unit, because their breasts and visits are correlated. A resample is a vector of draw counts
per patient. Every statistic is a function of case counts in fixed bins, so one sparse matrix product gives all counts
for a block of resamples, and nothing is sorted twice. All statistics share the resamples, so differences are paired.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from scipy.special import betaincinv, fdtrc, ndtr, stdtr, stdtrit

from dicom_ai.arrays import BoolArray, FloatArray, IndexArray
from dicom_ai.audit.options import DEFAULT_RESAMPLES
from dicom_ai.jobs.progress import NO_PROGRESS, Progress

type Limits = tuple[float, float]

SMALL_SAMPLE_PATIENTS = 30  # with fewer patients, the bootstrap noticeably underestimates the variance

type Statistic = Callable[[FloatArray], FloatArray]  # maps counts (bin, resample) to values (output, resample)

# Larger cohorts are randomly partitioned into this many clusters, which are resampled as units. Clusters of independent
# patients are also independent, and this many estimate a standard error to within about 1%.
MAX_CLUSTERS = 5_000
_BLOCK_BYTES = 2**25
_BLOCK_RESAMPLES = 256  # larger blocks do not fit in the CPU cache


class Estimate:
    """A statistic and its bootstrap resamples, computed lazily when first read.

    Args:
        compute: Returns the statistic on the original data, followed by its value on each resample.
        min_interval: Returns limits to which the 95% percentile interval is widened. Resamples contain only
            observed cases, so that with no missed cancer, for example, the percentile interval has zero width.
        patient_count: The number of patients on which the statistic is based.
    """

    def __init__(
        self,
        compute: Callable[[], FloatArray],
        min_interval: Callable[[], Limits] | None = None,
        patient_count: float = math.inf,
    ) -> None:
        self._compute, self._min_interval, self.patient_count = compute, min_interval, patient_count

    @classmethod
    def from_margin(cls, value: float, margin: float) -> Estimate:
        """Return an estimate with no resamples, whose interval is `value` ± `margin`."""
        return cls(lambda: np.array([value]), lambda: (value - margin, value + margin))

    @cached_property
    def values(self) -> FloatArray:
        """The value on the original data, then on each resample. NaN where undefined, as when no cancer was drawn."""
        return self._compute()

    @property
    def value(self) -> float:
        """The value on the original data."""
        return float(self.values[0])

    @cached_property
    def limits(self) -> Limits:
        """The 95% confidence interval, or NaN if the statistic is undefined."""
        if math.isnan(self.value):
            return math.nan, math.nan
        low, high = (
            np.quantile(self._resampled_values, [self._tail_fraction, 1 - self._tail_fraction])
            if len(self._resampled_values)
            else (np.nan, np.nan)
        )
        required_low, required_high = self._min_interval() if self._min_interval else (low, high)
        return float(np.fmin(low, required_low)), float(np.fmax(high, required_high))

    @property
    def low(self) -> float:
        """The lower confidence limit."""
        return self.limits[0]

    @property
    def high(self) -> float:
        """The upper confidence limit."""
        return self.limits[1]

    @property
    def standard_error(self) -> float:
        """The resamples' standard deviation; NaN if there are none."""
        return float(self._resampled_values.std()) if len(self._resampled_values) else math.nan

    @property
    def p(self) -> float:
        """The two-sided p-value for a true value of zero. It is at least what the widened interval implies."""
        if self.patient_count >= SMALL_SAMPLE_PATIENTS:
            p = compute_two_sided_p_value(self.value, self.standard_error)
        elif self.patient_count > 1 and self.standard_error > 0:
            error = self.standard_error * math.sqrt(self.patient_count / (self.patient_count - 1))
            p = float(2 * stdtr(self.patient_count - 1, -abs(self.value) / error))
        else:
            p = 1.0 if self.value == 0 else math.nan
        if not self._min_interval:
            return p
        margin_towards_zero = self.value - self.low if self.value > 0 else self.high - self.value
        return float(np.fmax(p, compute_two_sided_p_value(self.value, margin_towards_zero / 1.96)))

    def widen_to_include(self, *others: Estimate) -> Estimate:
        """Return a copy whose interval also contains those of `others`, which estimate the same quantity."""

        def compute_union() -> Limits:
            lows, highs = zip(*(estimate.limits for estimate in (self, *others)), strict=True)
            return float(np.fmin.reduce(lows)), float(np.fmax.reduce(highs))

        return Estimate(lambda: self.values, compute_union, self.patient_count)

    def __neg__(self) -> Estimate:
        return Estimate(lambda: -self.values, lambda: (-self.high, -self.low), self.patient_count)

    def __sub__(self, other: Estimate) -> Estimate:
        return derive_estimate(np.subtract, self, other)

    @cached_property
    def _resampled_values(self) -> FloatArray:
        return self.values[1:][~np.isnan(self.values[1:])]

    @property
    def _tail_fraction(self) -> float:
        """The fraction of resamples outside each limit. Small samples use Hesterberg's expanded percentile interval."""
        if self.patient_count >= SMALL_SAMPLE_PATIENTS:
            return 0.025
        if self.patient_count < 2:
            return 0
        return float(
            ndtr(math.sqrt(self.patient_count / (self.patient_count - 1)) * stdtrit(self.patient_count - 1, 0.025))
        )


NOT_MEASURED = Estimate(lambda: np.array([np.nan]))


def derive_estimate(function: Callable[..., Any], *estimates: Estimate) -> Estimate:
    """Return the estimate that results from applying `function` to `estimates` in each resample."""
    patient_count = min(estimate.patient_count for estimate in estimates)
    return Estimate(lambda: function(*(estimate.values for estimate in estimates)), patient_count=patient_count)


def combine_estimates(
    function: Callable[..., Any], *estimates: Estimate, bounds: Limits = (-math.inf, math.inf)
) -> Estimate:
    """Return `function` of `estimates` that are based on different cases, with its interval clipped to `bounds`.

    Unlike `derive_estimate`, this propagates each estimate's widened interval: each is moved to its limits in turn,
    and the effects are added in quadrature (Zou and Donner's MOVER).
    """

    def compute_mover_interval() -> Limits:
        values = [np.float64(estimate.value) for estimate in estimates]
        centre = function(*values)
        effects = [
            [function(*values[:i], np.float64(limit), *values[i + 1 :]) - centre for limit in estimate.limits]
            for i, estimate in enumerate(estimates)
        ]
        lower_effects, upper_effects = (
            np.fmin.reduce(effects, axis=1, initial=0),
            np.fmax.reduce(effects, axis=1, initial=0),
        )
        return max(centre - math.hypot(*lower_effects), bounds[0]), min(centre + math.hypot(*upper_effects), bounds[1])

    return Estimate(lambda: function(*(estimate.values for estimate in estimates)), compute_mover_interval)


def compute_equality_p_value(estimates: Sequence[Estimate], group_sizes: Sequence[float]) -> float:
    """Return the ANOVA p-value for equal true values of `estimates`, from groups with `group_sizes` cases.

    The per-case variance is pooled over the groups' resamples, so that a small group with no errors is not treated as
    having zero variance.
    """
    if len(estimates) < 2:
        return math.nan
    values, weights = np.array([estimate.value for estimate in estimates]), np.array(group_sizes, float)
    between_variance = weights @ (values - np.average(values, weights=weights)) ** 2 / (len(values) - 1)
    degrees_of_freedom = weights.sum() - len(values)
    within_variance = (
        weights**2 @ np.array([estimate.standard_error for estimate in estimates]) ** 2 / degrees_of_freedom
    )
    if within_variance == 0:
        return 1.0 if np.ptp(values) == 0 else 0.0
    return float(fdtrc(len(values) - 1, degrees_of_freedom, between_variance / within_variance))


def compute_two_sided_p_value(difference: float, standard_error: float) -> float:
    """Return the two-sided p-value for a normally distributed `difference` with `standard_error` being zero."""
    if standard_error == 0:
        return 1.0 if difference == 0 else math.nan
    return float(2 * ndtr(-abs(difference) / standard_error))


def compute_binomial_interval(success_count: int, trial_count: int) -> Limits:
    """Return the 95% Clopper–Pearson interval for `success_count` successes in `trial_count` trials."""
    low = betaincinv(success_count, trial_count - success_count + 1, 0.025) if success_count else 0
    high = betaincinv(success_count + 1, trial_count - success_count, 0.975) if success_count < trial_count else 1
    return float(low), float(high)


def divide_counts(numerator: FloatArray, denominator: FloatArray) -> FloatArray:
    """Return `numerator` / `denominator` in float64, with NaN and no warning for 0 / 0."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.divide(numerator, denominator, dtype=np.float64)


def count_patients(patients: IndexArray) -> int:
    """Return the number of distinct patient indices in `patients`."""
    return int(np.count_nonzero(np.bincount(patients)))


class Bootstrap:
    """Resamples of the patients with indices 0 to `patient_count` - 1.

    The resamples are drawn once, so add every statistic before reading any estimate.
    """

    def __init__(self, patient_count: int, resamples: int = DEFAULT_RESAMPLES, seed: int = 0) -> None:
        self._resample_count, self._generator = resamples, np.random.default_rng(seed)
        self._cluster_count = min(patient_count, MAX_CLUSTERS)
        order = self._generator.permutation(patient_count) if patient_count > MAX_CLUSTERS else np.arange(patient_count)
        self._cluster_of_patient = order % MAX_CLUSTERS
        self._statistics: list[tuple[Statistic, list[FloatArray]]] = []
        self._cases: list[IndexArray] = []  # each case's bin and cluster
        self._bin_count = 0

    def allocate_bins(self, bins: IndexArray, patients: IndexArray, bin_count: int) -> slice:
        """Allocate `bin_count` bins and return their rows in the counts that each statistic receives.

        `bins` and `patients` give the bin index and the patient index of each case to be counted.
        """
        self._cases.append(np.array([bins + self._bin_count, self._cluster_of_patient[patients]], np.int32))
        self._bin_count += bin_count
        return slice(self._bin_count - bin_count, self._bin_count)

    def add_statistic(self, statistic: Statistic, output_count: int) -> list[Estimate]:
        """Register `statistic` and return a lazy estimate for each of its `output_count` outputs."""
        blocks: list[FloatArray] = []
        self._statistics.append((statistic, blocks))

        def create_estimate(output_index: int) -> Estimate:
            def compute_values() -> FloatArray:
                if not blocks:
                    self.run_resampling()
                return np.concatenate([block[output_index] for block in blocks])

            return Estimate(compute_values)

        return [create_estimate(output_index) for output_index in range(output_count)]

    def add_proportion(self, successes: BoolArray, case_mask: BoolArray, patients: IndexArray) -> Estimate:
        """Return the proportion of `successes` among the cases in `case_mask`. `patients` has each case's patient."""
        return self._add_category_proportions(successes.astype(np.intp), 2, case_mask, patients)[1]

    def add_mean_change(
        self, changes: IndexArray, possible_changes: Sequence[int], case_mask: BoolArray, patients: IndexArray
    ) -> Estimate:
        """Return the mean of `changes` over `case_mask`, such as 1 for a cancer gained and -1 for one lost.

        The interval allows for every value in `possible_changes`, including values that were not observed.
        """
        categories = np.select(
            [changes == change for change in possible_changes], range(1, len(possible_changes) + 1), default=0
        )
        _unchanged, *proportions = self._add_category_proportions(
            categories, len(possible_changes) + 1, case_mask, patients
        )
        return combine_estimates(
            lambda *values: sum(
                change * proportion for change, proportion in zip(possible_changes, values, strict=True)
            ),
            *proportions,
        )

    def run_resampling(self, progress: Progress = NO_PROGRESS) -> None:
        """Draw the resamples and evaluate every registered statistic, reporting to `progress`."""
        bins, clusters = np.concatenate(self._cases, axis=1)
        matrix = csr_array(
            (np.ones(len(bins), np.float32), (bins, clusters)), shape=(self._bin_count, self._cluster_count)
        )
        task = progress.add_task("Resampling", total=1 + self._resample_count)
        for weights in self._generate_weights():
            counts = matrix @ weights
            for statistic, blocks in self._statistics:
                blocks.append(statistic(counts))
            progress.advance(task, weights.shape[1])

    def _add_category_proportions(
        self, categories: IndexArray, category_count: int, case_mask: BoolArray, patients: IndexArray
    ) -> list[Estimate]:
        """Return the proportion of cases in each category, with intervals at least as wide as the binomial ones."""
        categories, patients = categories[case_mask], patients[case_mask]
        rows = self.allocate_bins(categories, patients, category_count)
        resampled = self.add_statistic(
            lambda counts: divide_counts(counts[rows], counts[rows].sum(axis=0)), category_count
        )
        case_count = len(categories)

        def widen_to_binomial(proportion: Estimate) -> Estimate:
            def compute_limits() -> Limits:
                return compute_binomial_interval(round(proportion.value * case_count), case_count)

            return Estimate(lambda: proportion.values, compute_limits)

        return list(map(widen_to_binomial, resampled))

    def _generate_weights(self) -> Iterator[FloatArray]:
        """Yield blocks of cluster weights: first all ones for the original data, then the resamples' draw counts."""
        yield np.ones((self._cluster_count, 1))
        block_size = int(np.clip(_BLOCK_BYTES // (4 * max(self._cluster_count, self._bin_count)), 16, _BLOCK_RESAMPLES))
        for start in range(0, self._resample_count, block_size):
            draw_counts = np.empty((min(block_size, self._resample_count - start), self._cluster_count), np.uint8)
            for row in draw_counts:
                row[:] = np.bincount(
                    self._generator.integers(self._cluster_count, size=self._cluster_count),
                    minlength=self._cluster_count,
                )
            yield draw_counts.T.astype(np.float32, order="C")
