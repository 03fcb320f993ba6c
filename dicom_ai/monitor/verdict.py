"""The drift verdict of each unit, for a whole table or incrementally. The node imports it, so it needs no pandas."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from enum import StrEnum
from functools import cached_property
from typing import Any

import numpy as np

from dicom_ai.models.alignment import Alignment, get_unit_and_version
from dicom_ai.models.method import Method
from dicom_ai.models.preprocessing_version import PREPROCESSING_VERSION, PREPROCESSING_VERSION_COLUMN
from dicom_ai.monitor.change_detection import (
    CLEARING_EXAM_COUNT,
    Alarm,
    SignalSeries,
    evaluate_signal,
    find_steady_periods,
)
from dicom_ai.monitor.exams import (
    INPUT_SIGNALS,
    MAX_STREAM_COUNT,
    SCORE_SIGNALS,
    UNKNOWN_DAY,
    Exams,
    Reference,
    ReferenceSample,
    ReferenceSource,
    Signal,
)

MIN_EXAM_COUNT = 50  # in a reference, and tested against it before a unit is steady
BASELINE_SIZES = (MIN_EXAM_COUNT, 200, 1000)  # a small baseline is available early; a large one detects smaller shifts
MAX_LATENESS_DAYS = 30  # a study that is this much older than the newest one was sent late, such as a prior exam
MAX_IDLE_DAYS = 90  # a unit whose last study is this much older than the newest one is considered out of use

_MEASUREMENT_COLUMNS = ("malignant", "aligned", *INPUT_SIGNALS)
_ENTRY_DTYPE = np.dtype(
    [
        ("stream_id", np.int32),
        ("day", np.int32),
        ("preprocessing_version", np.int16),
        ("is_one_image", bool),
        *((str(column), np.float64) for column in _MEASUREMENT_COLUMNS),
    ]
)
_NO_STREAM_ID = 0


class UnitStatus(StrEnum):
    """The outcome of monitoring a unit."""

    STEADY = "steady"
    SHIFTED = "shifted"
    TOO_FEW = "too_few"


@dataclass(frozen=True, eq=False)
class UnitVerdict:
    """The result of drift detection for the exams of one unit and one software version."""

    unit: str
    software_version: str
    exams: Exams
    series: Mapping[Signal, SignalSeries]  # for the signals that have a reference
    first_aligned_index: int | None = None  # the first exam to which the bundle's alignment was applied, if any

    @property
    def alarms(self) -> list[Alarm]:
        """The active and cleared alarms that determine the status. Alarms on input statistics only explain them."""
        alarms = (alarm for series in self.series.values() for alarm in series.alarms)
        return sorted(
            (alarm for alarm in alarms if alarm.signal not in INPUT_SIGNALS), key=lambda alarm: alarm.raised_index
        )

    @property
    def active_alarm(self) -> Alarm | None:
        """The earliest alarm that has not been cleared."""
        return next((alarm for alarm in self.alarms if alarm.cleared_index is None), None)

    @property
    def alarm_at(self) -> int | None:
        """The 1-based position of the exam that raised the active alarm."""
        return self.active_alarm.raised_index + 1 if self.active_alarm else None

    @property
    def status(self) -> UnitStatus:
        """Shifted while an alarm is active, and otherwise steady once enough exams have been tested."""
        if self.active_alarm:
            return UnitStatus.SHIFTED
        scores = self.series.get(Signal.SCORE)
        return UnitStatus.STEADY if scores and len(scores.exam_indices) >= MIN_EXAM_COUNT else UnitStatus.TOO_FEW

    @property
    def has_recent_input_change(self) -> bool:
        """Whether the input left the unit's baseline so recently that a small score shift may still be undetected."""
        input_series = (series for signal, series in self.series.items() if signal in INPUT_SIGNALS)
        alarms = (series.active_alarm for series in input_series if series.sample.source is ReferenceSource.FIRST_EXAMS)
        return any(alarm and len(self.exams) - alarm.raised_index < CLEARING_EXAM_COUNT for alarm in alarms)

    @cached_property
    def steady_periods(self) -> list[range]:
        """The ranges of exam indices in which the level of the raw scores is constant."""
        return find_steady_periods(self.exams.scores)

    @property
    def current_start_index(self) -> int:
        """The index of the first exam that represents the unit's current state."""
        if len(self.steady_periods) > 1 or not self.active_alarm:
            return self.steady_periods[-1].start
        return self.active_alarm.onset_index if self.active_alarm.onset_index >= MIN_EXAM_COUNT else 0

    @property
    def reference_flagged_fraction(self) -> float:
        """The fraction of the reference exams at or above the threshold."""
        flagged = self.series.get(Signal.FLAGGED)
        return flagged.bounds.reference_mean if flagged else math.nan

    @property
    def flagged_fraction(self) -> float:
        """The fraction of the exams from `current_start_index` onward that are at or above the threshold."""
        flagged = self.series.get(Signal.FLAGGED)
        return flagged.compute_mean_since(self.current_start_index) if flagged else math.nan


def compute_unit_verdicts(unit: str, exams_by_version: Mapping[str, Exams], reference: Reference) -> list[UnitVerdict]:
    """Return the verdict of `unit` against `reference` for each software version in `exams_by_version`.

    The versions, and the exams of each, must be in chronological order. If a version's results were aligned, the
    aligned scores are tested, because the threshold is applied to those.
    """
    exams_by_version = {version: exams.mask_uncovered_scores(reference) for version, exams in exams_by_version.items()}
    alignments = {alignment.software_version: alignment for alignment in reference.alignments if alignment.unit == unit}
    series_by_version: dict[str, dict[Signal, SignalSeries]] = {version: {} for version in exams_by_version}
    for signal in Signal:
        if sample := reference.get_sample(signal):
            for version, exams in exams_by_version.items():
                series = evaluate_signal(signal, exams.get_measurements(signal), 0, sample, reference.threshold)
                series_by_version[version][signal] = series
        else:
            for version, series in _evaluate_against_baseline(signal, exams_by_version, reference.threshold):
                series_by_version[version][signal] = series

    return [
        _evaluate_aligned_scores(
            UnitVerdict(unit, version, exams, series_by_version[version]), reference, alignments.get(version)
        )
        for version, exams in exams_by_version.items()
    ]


class DriftMonitor:
    """Maintains the verdicts of one model as score rows arrive. It stores no patient id.

    Study ids are small integers that increase in order of arrival. Each preprocessing version is tested separately, and
    a unit's verdict is that of its highest version, except while `_is_alarm_carried_over` applies.
    """

    def __init__(self, reference: Reference) -> None:
        self.reference = reference
        self.late_study_ids: set[int] = set()  # excluded because they were sent late
        self._entries = np.zeros(0, _ENTRY_DTYPE)  # indexed by study id
        self._stream_ids: dict[tuple[str, str], int] = {}  # by unit and software version
        self._newest_day = UNKNOWN_DAY
        self._changed_stream_ids: set[int] = set()
        self._verdicts_by_unit: dict[str, list[UnitVerdict]] = {}
        self._last_days_by_unit: dict[str, dict[str, int]] = {}  # by the software versions of its latest exams

    def add_study(self, study_id: int, row: Mapping[str, Any], today: date) -> bool:
        """Store `row` for `study_id`, replacing an earlier row, and return whether its unit or software version is new.

        The study date is capped at `today`, so that a scanner whose clock is ahead does not make other studies late.
        """
        was_included = self.remove_study(study_id)
        day = min(date.fromisoformat(row["study_date"]), today).toordinal() if row["study_date"] else self._newest_day
        if day < self._newest_day - MAX_LATENESS_DAYS and not was_included:
            self.late_study_ids.add(study_id)
            return False
        stream_key = get_unit_and_version(row)
        is_new = stream_key not in self._stream_ids
        if is_new and len(self._stream_ids) >= MAX_STREAM_COUNT:
            return False
        stream_id = self._stream_ids.setdefault(stream_key, len(self._stream_ids) + 1)
        if study_id >= len(self._entries):
            self._entries = np.concatenate([self._entries, np.zeros(study_id + 1024, _ENTRY_DTYPE)])
        measurements = (np.nan if row.get(column) in (None, "") else row[column] for column in _MEASUREMENT_COLUMNS)
        preprocessing_version = row.get(PREPROCESSING_VERSION_COLUMN, PREPROCESSING_VERSION)
        is_one_image = row.get("method") == Method.ONE_IMAGE
        self._entries[study_id] = (stream_id, day, preprocessing_version, is_one_image, *measurements)
        self._newest_day = max(self._newest_day, day)
        self._changed_stream_ids.add(stream_id)
        return is_new

    def remove_study(self, study_id: int) -> bool:
        """Remove `study_id`, for example after its result is withdrawn, and return whether it was included."""
        self.late_study_ids.discard(study_id)
        if study_id >= len(self._entries) or self._entries["stream_id"][study_id] == _NO_STREAM_ID:
            return False
        self._changed_stream_ids.add(int(self._entries["stream_id"][study_id]))
        self._entries["stream_id"][study_id] = _NO_STREAM_ID
        return True

    def compute_verdicts(self) -> list[UnitVerdict]:
        """Return the verdict of every unit and software version, recomputing only the units that have changed."""
        versions_by_unit: dict[str, dict[int, str]] = defaultdict(dict)
        for (unit, version), stream_id in self._stream_ids.items():
            versions_by_unit[unit][stream_id] = version
        for unit, version_by_stream_id in versions_by_unit.items():
            if not self._changed_stream_ids.isdisjoint(version_by_stream_id):
                self._update_unit(unit, version_by_stream_id)
        self._changed_stream_ids.clear()
        return [verdict for unit in sorted(self._verdicts_by_unit) for verdict in self._verdicts_by_unit[unit]]

    def is_in_use(self, verdict: UnitVerdict) -> bool:
        """Return whether the unit of `verdict` is not idle and its latest exams include that software version."""
        last_day = self._last_days_by_unit[verdict.unit].get(verdict.software_version)
        return last_day is not None and last_day >= self._newest_day - MAX_IDLE_DAYS

    def _update_unit(self, unit: str, version_by_stream_id: Mapping[int, str]) -> None:
        entries = self._entries[np.isin(self._entries["stream_id"], list(version_by_stream_id))]
        entries = entries[np.argsort(entries["day"], kind="stable")]
        verdicts: dict[str, UnitVerdict] = {}  # by software version
        for preprocessing_version in np.unique(entries["preprocessing_version"]):
            comparable_entries = entries[entries["preprocessing_version"] == preprocessing_version]
            stream_ids = comparable_entries["stream_id"]
            exams_by_version = {
                version_by_stream_id[stream_id]: _to_exams(comparable_entries[stream_ids == stream_id])
                for stream_id in dict.fromkeys(stream_ids.tolist())
            }
            for verdict in compute_unit_verdicts(unit, exams_by_version, self.reference):
                previous = verdicts.get(verdict.software_version)
                if previous is None or not _is_alarm_carried_over(previous, verdict):
                    verdicts[verdict.software_version] = verdict
        self._verdicts_by_unit[unit] = list(verdicts.values())
        self._last_days_by_unit[unit] = {
            version_by_stream_id[stream_id]: day
            for stream_id, day in entries[["stream_id", "day"]][-MIN_EXAM_COUNT:].tolist()
        }


def _is_alarm_carried_over(previous: UnitVerdict, verdict: UnitVerdict) -> bool:
    """Return whether the alarm of `previous` still applies, given the `verdict` of a later preprocessing version.

    An upgrade does not correct a shifted unit. Its alarm therefore stays until the new version raises its own, has as
    many exams as would clear one, or is aligned for the first time.
    """
    is_newly_aligned = previous.first_aligned_index is None and verdict.first_aligned_index is not None
    is_superseded = verdict.active_alarm or len(verdict.exams) >= CLEARING_EXAM_COUNT or is_newly_aligned
    return previous.active_alarm is not None and not is_superseded


def _evaluate_against_baseline(
    signal: Signal, exams_by_version: Mapping[str, Exams], threshold: float | None
) -> Iterator[tuple[str, SignalSeries]]:
    """Yield each version's series against the baseline: the first exams of the first version that has enough."""
    measurements = {version: exams.get_measurements(signal) for version, exams in exams_by_version.items()}
    valid_indices = {version: np.flatnonzero(~np.isnan(values)) for version, values in measurements.items()}
    baseline_version = next(
        (version for version in measurements if len(valid_indices[version]) >= MIN_EXAM_COUNT), None
    )
    if baseline_version is None:
        return

    baseline_indices = valid_indices[baseline_version]
    candidates: dict[str, list[SignalSeries]] = {version: [] for version in measurements}
    for size in sorted({min(size, len(baseline_indices)) for size in BASELINE_SIZES}):
        stop_index = int(baseline_indices[size - 1]) + 1
        if any(alarm.onset_index < stop_index for series in candidates[baseline_version] for alarm in series.alarms):
            break  # a baseline of this size would contain shifted exams
        sample = ReferenceSample.from_values(ReferenceSource.FIRST_EXAMS, measurements[baseline_version][:stop_index])
        for version, values in measurements.items():
            start_index = stop_index if version == baseline_version else 0
            candidates[version].append(evaluate_signal(signal, values, start_index, sample, threshold))
    for version, version_candidates in candidates.items():
        yield version, _select_series(version_candidates)


def _select_series(candidates: Sequence[SignalSeries]) -> SignalSeries:
    """Return the candidate with the earliest active alarm, or else the largest baseline that leaves enough exams."""
    if raised_indices := {series: series.active_alarm.raised_index for series in candidates if series.active_alarm}:
        return min(raised_indices, key=raised_indices.__getitem__)
    return next(
        (series for series in reversed(candidates) if len(series.exam_indices) >= MIN_EXAM_COUNT), candidates[0]
    )


def _evaluate_aligned_scores(verdict: UnitVerdict, reference: Reference, alignment: Alignment | None) -> UnitVerdict:
    """Return `verdict` with the score signals retested from the first result to which `alignment` was applied."""
    sample = reference.get_sample(Signal.SCORE)
    if alignment is None or sample is None:
        return verdict
    exams = verdict.exams
    # A table rounds the raw and the aligned score to six decimals, and the mapping can be steep.
    low, high = alignment.apply(exams.scores - 1e-6) - 1e-6, alignment.apply(exams.scores + 1e-6) + 1e-6
    uses_alignment = (low <= exams.aligned_scores) & (exams.aligned_scores <= high)
    if not uses_alignment.any():
        return verdict
    start_index = int(uses_alignment.argmax())
    scores = np.where(uses_alignment, exams.aligned_scores, np.nan)
    sample = replace(sample, exam_count=min(sample.exam_count, alignment.exams))  # the mapping has sampling error too
    series = {
        signal: evaluate_signal(signal, scores, start_index, sample, reference.threshold) for signal in SCORE_SIGNALS
    }
    return replace(verdict, series={**verdict.series, **series}, first_aligned_index=start_index)


def _to_exams(entries: np.ndarray) -> Exams:
    return Exams(
        days=entries["day"].astype(np.intp),
        is_analysed=~np.isnan(entries["malignant"]),
        is_one_image=entries["is_one_image"],
        scores=entries["malignant"],
        aligned_scores=entries["aligned"],
        input_statistics={signal: entries[signal] for signal in INPUT_SIGNALS},
        has_known_cancer=np.zeros(len(entries), bool),
    )
