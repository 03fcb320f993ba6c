"""Change detection in one signal: a sequential test that raises alarms, and a retrospective segmentation.

The sequential test is a distribution-free CUSUM of a betting martingale. Each value, between 0 and 1, multiplies the
evidence by `1 - stake + stake * value / bound`. While the true mean is at most `bound`, the expectation of that factor
is at most 1, so by Ville's inequality the product from any fixed exam onward reaches L with a probability of at most
1 / L. The CUSUM is the largest product over all starting exams. Its false alarm probability over N exams is therefore
at most N / L, however often it is evaluated.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dicom_ai.arrays import Float64Array, IndexArray
from dicom_ai.monitor.exams import ReferenceSample, ReferenceSource, Signal

EXAMS_PER_YEAR = 10_000  # of a busy unit
FALSE_ALARMS_PER_YEAR = 0.001  # for one stake, in one direction
CLEARING_EXAM_COUNT = 500

# Shifts below these tolerances are ignored. For normally distributed scores, RANK_TOLERANCE and FLAGGED_ODDS_TOLERANCE
# each correspond to a rise of the flagged fraction from 10% to 13%.
RANK_TOLERANCE = 0.05
FLAGGED_ODDS_TOLERANCE = 1.35
NOT_ANALYSED_TOLERANCE = 0.03
CONCENTRATION_TOLERANCE = 0.1
INPUT_RANK_TOLERANCE = 0.1
# If this many standard errors of the reference sample exceed a tolerance, they replace it.
REFERENCE_STANDARD_ERRORS = 3

_LOG_EVIDENCE_THRESHOLD = math.log(EXAMS_PER_YEAR / FALSE_ALARMS_PER_YEAR)
_CLOSE_RANK_DISTANCE = 0.1  # without tied scores, 19% of the pairs of exams are closer than this
_RANK_STAKES = (0.25, 0.8)
# For the signals that are proportions: the odds ratios, relative to the bound, for which the stakes are optimal.
_ODDS_RATIOS = {Signal.FLAGGED: (1.4, 3), Signal.NOT_ANALYSED: (1.4, 3), Signal.CONCENTRATION: (2, 10)}
_CHANGE_POINT_STANDARD_ERRORS = 5  # high, because the maximum over all candidate change points is tested
_MAX_SEGMENTATION_DEPTH = 12


@dataclass(frozen=True)
class Excursion:
    """A period in which the mean of a sequence exceeded a bound, as indices into that sequence."""

    onset_index: int  # where the evidence started to accumulate
    raised_index: int
    cleared_index: int | None  # None while the excursion continues


@dataclass(frozen=True)
class Alarm:
    """A period in which a signal was outside its bounds, as 0-based exam indices."""

    signal: Signal
    is_increase: bool
    onset_index: int
    raised_index: int
    cleared_index: int | None  # None while the alarm is active


@dataclass(frozen=True)
class Bounds:
    """The mean of a signal in the reference, and the range of means in which a unit is steady."""

    low: float
    reference_mean: float
    high: float


@dataclass(frozen=True, eq=False)
class SignalSeries:
    """The values of one signal for the tested exams, and the alarms that they raised."""

    signal: Signal
    sample: ReferenceSample
    threshold: float | None  # the score from which an exam is flagged
    exam_indices: IndexArray
    values: Float64Array  # for each exam, its rank in the reference, or 1 or 0 if the signal is a proportion
    bounds: Bounds
    alarms: tuple[Alarm, ...]

    @property
    def active_alarm(self) -> Alarm | None:
        """The alarm that has not been cleared, if there is one."""
        return next((alarm for alarm in self.alarms if alarm.cleared_index is None), None)

    def compute_mean_since(self, start_index: int) -> float:
        """Return the mean value of the exams from `start_index` onward, or NaN if there are none."""
        values = self.values[self.exam_indices >= start_index]
        return float(values.mean()) if len(values) else math.nan


def evaluate_signal(
    signal: Signal, measurements: Float64Array, start_index: int, sample: ReferenceSample, threshold: float | None
) -> SignalSeries:
    """Test the `measurements` from `start_index` onward against `sample`, and return the series of `signal`.

    `threshold` defines a flagged exam. None selects the 90th percentile of `sample`.
    """
    indices = start_index + np.flatnonzero(~np.isnan(measurements[start_index:]))
    if signal is Signal.FLAGGED:
        threshold = float(np.quantile(sample.values, 0.9, method="higher")) if threshold is None else threshold
        values = (measurements[indices] >= threshold).astype(float)
        bounds = _compute_flagged_bounds(float(np.mean(sample.values >= threshold)), sample.exam_count)
    elif signal is Signal.NOT_ANALYSED:
        values = measurements[indices]
        bounds = _compute_one_sided_bounds(float(sample.values.mean()), NOT_ANALYSED_TOLERANCE, sample.exam_count)
    elif signal is Signal.CONCENTRATION:
        # The pairs do not overlap, so they are independent if the exams are.
        previous_indices, indices = indices[:-1:2], indices[1::2]
        distances = sample.compute_ranks(measurements[indices]) - sample.compute_ranks(measurements[previous_indices])
        values = (np.abs(distances) < _CLOSE_RANK_DISTANCE).astype(float)
        close_fraction = _compute_close_pair_fraction(sample)
        bounds = _compute_one_sided_bounds(close_fraction, CONCENTRATION_TOLERANCE, sample.exam_count)
    else:
        values = sample.compute_ranks(measurements[indices])
        tolerance = RANK_TOLERANCE if signal is Signal.SCORE else INPUT_RANK_TOLERANCE
        bounds = _compute_rank_bounds(tolerance, sample.exam_count)

    alarms = []
    # A decrease of the values is tested as an increase of their complement.
    for is_increase, tested_values, bound in ((True, values, bounds.high), (False, 1 - values, 1 - bounds.low)):
        for excursion in find_excursions(tested_values, bound, _select_stakes(signal, bound)):
            onset_index, raised_index = int(indices[excursion.onset_index]), int(indices[excursion.raised_index])
            cleared_index = None if excursion.cleared_index is None else int(indices[excursion.cleared_index])
            alarms.append(Alarm(signal, is_increase, onset_index, raised_index, cleared_index))
    alarms.sort(key=lambda alarm: alarm.raised_index)
    return SignalSeries(signal, sample, threshold, indices, values, bounds, tuple(alarms))


def find_excursions(values: Float64Array, bound: float, stakes: Sequence[float]) -> list[Excursion]:
    """Return every period in which the CUSUM finds that the mean of `values` exceeds `bound`.

    Of the `stakes`, a high one detects a large shift quickly, and a low one eventually detects a small shift. An
    excursion is cleared when the mean of `CLEARING_EXAM_COUNT` consecutive values is below `bound`, and the test then
    restarts. Later values never move an alarm, so testing after every exam gives the same alarms.
    """
    log_factors = np.log([1 - stake + stake * values / bound for stake in stakes])
    cumulative_sums = np.concatenate([[0], np.cumsum(values)])
    window_sums = cumulative_sums[CLEARING_EXAM_COUNT:] - cumulative_sums[:-CLEARING_EXAM_COUNT]
    in_bound_window_starts = np.flatnonzero(window_sums / CLEARING_EXAM_COUNT < bound)

    excursions: list[Excursion] = []
    start = 0
    while offsets := _find_first_alarm(log_factors[:, start:]):
        onset_index, raised_index = start + offsets[0], start + offsets[1]
        later_window_starts = in_bound_window_starts[np.searchsorted(in_bound_window_starts, raised_index + 1) :]
        if not len(later_window_starts):
            return [*excursions, Excursion(onset_index, raised_index, None)]
        start = int(later_window_starts[0]) + CLEARING_EXAM_COUNT
        excursions.append(Excursion(onset_index, raised_index, start - 1))
    return excursions


def find_steady_periods(scores: Float64Array) -> list[range]:
    """Return the index ranges in which the level of `scores` is constant, by binary segmentation of their ranks."""
    scored_indices = np.flatnonzero(~np.isnan(scores))
    change_points = scored_indices[_find_change_points(scores[scored_indices], _MAX_SEGMENTATION_DEPTH)].tolist()
    return list(map(range, [0, *change_points], [*change_points, len(scores)], strict=True))


def compute_wilson_interval(proportion: float, count: int, standard_errors: float) -> tuple[float, float]:
    """Return the Wilson interval of `proportion` in `count` trials, with `standard_errors` as z. It is valid at 0."""
    weight = standard_errors**2 / count
    centre = (proportion + weight / 2) / (1 + weight)
    half_width = math.sqrt(weight * proportion * (1 - proportion) + weight**2 / 4) / (1 + weight)
    return max(centre - half_width, 0), min(centre + half_width, 1)


def _find_first_alarm(log_factors: Float64Array) -> tuple[int, int] | None:
    """Return the onset index and the raised index of the first alarm, or None.

    The searched prefix grows geometrically, so that each of many alarms does not cost a pass over the whole sequence.
    """
    prefix_length = 2048
    while True:
        sums = np.cumsum(np.pad(log_factors[:, :prefix_length], ((0, 0), (1, 0))), axis=1)
        evidence = sums - np.minimum.accumulate(sums, axis=1)
        crossings = np.flatnonzero(evidence.max(axis=0) >= _LOG_EVIDENCE_THRESHOLD)
        if len(crossings):
            value_count = int(crossings[0])
            stake_index = evidence[:, value_count].argmax()
            return int(sums[stake_index, :value_count].argmin()), value_count - 1
        if prefix_length >= log_factors.shape[1]:
            return None
        prefix_length *= 8


def _find_change_points(scores: Float64Array, max_depth: int) -> list[int]:
    count = len(scores)
    if count < 2 or not max_depth:
        return []
    ranks = ReferenceSample.from_values(ReferenceSource.FIRST_EXAMS, scores).compute_ranks(scores)
    left_counts = np.arange(1, count)
    weights = left_counts * (count - left_counts) / count
    rank_differences = np.abs(np.cumsum(ranks - 0.5)[:-1]) / weights  # between the means on either side of each index
    z_scores = np.where(rank_differences > RANK_TOLERANCE, rank_differences * np.sqrt(12 * weights), 0)
    if z_scores.max() < _CHANGE_POINT_STANDARD_ERRORS:
        return []
    index = int(z_scores.argmax()) + 1
    left, right = _find_change_points(scores[:index], max_depth - 1), _find_change_points(scores[index:], max_depth - 1)
    return [*left, index, *(index + offset for offset in right)]


def _compute_rank_bounds(tolerance: float, exam_count: int) -> Bounds:
    standard_error = math.sqrt(1 / 12 / exam_count)  # ranks are uniform, with variance 1/12
    margin = max(tolerance, REFERENCE_STANDARD_ERRORS * standard_error)
    return Bounds(0.5 - margin, 0.5, 0.5 + margin)


def _compute_flagged_bounds(reference_mean: float, exam_count: int) -> Bounds:
    low, high = compute_wilson_interval(reference_mean, exam_count, REFERENCE_STANDARD_ERRORS)
    tolerated_low = _scale_odds(reference_mean, 1 / FLAGGED_ODDS_TOLERANCE)
    tolerated_high = _scale_odds(reference_mean, FLAGGED_ODDS_TOLERANCE)
    return Bounds(min(low, tolerated_low), reference_mean, max(high, tolerated_high))


def _compute_one_sided_bounds(reference_mean: float, tolerance: float, exam_count: int) -> Bounds:
    """Return the bounds of a proportion for which only an increase raises an alarm."""
    _, high = compute_wilson_interval(reference_mean, exam_count, REFERENCE_STANDARD_ERRORS)
    return Bounds(0, reference_mean, min(max(high, reference_mean + tolerance), 1))


def _compute_close_pair_fraction(sample: ReferenceSample) -> float:
    ranks = sample.compute_ranks(sample.values)
    stop_indices = np.searchsorted(ranks, ranks + _CLOSE_RANK_DISTANCE, "left")
    start_indices = np.searchsorted(ranks, ranks - _CLOSE_RANK_DISTANCE, "right")
    return float((stop_indices - start_indices).mean() / len(ranks))


def _select_stakes(signal: Signal, bound: float) -> tuple[float, ...]:
    if signal not in _ODDS_RATIOS:
        return _RANK_STAKES
    # With this stake, the factor is the likelihood ratio of a proportion with `ratio` times the odds of `bound`.
    return tuple(bound * (ratio - 1) / (1 + bound * (ratio - 1)) for ratio in _ODDS_RATIOS[signal])


def _scale_odds(proportion: float, ratio: float) -> float:
    return proportion * ratio / (1 - proportion + proportion * ratio)
