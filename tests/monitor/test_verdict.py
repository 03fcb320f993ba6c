"""The sequential test, on simulated streams."""

import numpy as np
import pytest

from dicom_ai.models.alignment import Alignment
from dicom_ai.models.manifest import OperatingPoint
from dicom_ai.monitor import formatting
from dicom_ai.monitor.change_detection import CLEARING_EXAM_COUNT, find_excursions, find_steady_periods
from dicom_ai.monitor.exams import Reference, Signal
from dicom_ai.monitor.verdict import UnitStatus, compute_unit_verdicts
from tests.monitor.simulation import compute_verdict, create_exams, create_reference, simulate_scores

REFERENCE = create_reference(simulate_scores(0, 1500))


@pytest.mark.parametrize("seed", range(5))
def test_find_excursions_matches_naive_cusum_recursion(seed):
    generator = np.random.default_rng(seed)
    values = np.concatenate([generator.random(3000), generator.random(2000) ** 0.6])
    evidence, onset_index = 0, 0
    for raised_index, value in enumerate(values):
        evidence += np.log(0.5 + 0.5 * value / 0.55)
        if evidence <= 0:
            evidence, onset_index = 0, raised_index + 1
        if evidence >= np.log(10_000 / 0.001):
            break
    (excursion,) = find_excursions(values, 0.55, [0.5])
    assert (excursion.onset_index, excursion.raised_index) == (onset_index, raised_index)


@pytest.mark.parametrize("size", [50, 300, 3000, None])
@pytest.mark.parametrize("decimals", [6, 1], ids=["fine", "nearly all tied"])
def test_false_alarms_are_rare_in_one_year_of_unchanged_unit(size, decimals):
    alarm_count = 0
    for seed in range(40):
        reference = create_reference(simulate_scores(1000 + seed, size).round(decimals)) if size else None
        alarm_count += bool(
            compute_verdict(create_exams(simulate_scores(seed, 10_000).round(decimals)), reference).alarms
        )
    assert alarm_count <= 1


def test_shift_within_tolerance_raises_no_alarm_in_long_stream():
    assert (
        compute_verdict(
            create_exams(simulate_scores(1, 200_000, 0.12)), create_reference(simulate_scores(0, 20_000))
        ).alarms
        == []
    )


@pytest.mark.parametrize(("shift", "max_delay"), [(0.8, 200), (-0.8, 200), (0.4, 1500), (5, 45)])
def test_alarm_follows_shift_within_max_delay(shift, max_delay):
    for seed in range(1, 11):
        verdict = compute_verdict(
            create_exams(simulate_scores(seed, 700), simulate_scores(100 + seed, 1500, shift)), REFERENCE
        )
        assert verdict.status is UnitStatus.SHIFTED
        assert 700 < verdict.alarm_at <= 700 + max_delay
        assert verdict.active_alarm.is_increase == (shift > 0)


def test_flagged_fraction_covers_only_exams_since_shift():
    verdict = compute_verdict(create_exams(simulate_scores(1, 3000), simulate_scores(2, 2000, 0.75)), REFERENCE)
    assert verdict.current_start_index == pytest.approx(3000, abs=30)
    assert verdict.reference_flagged_fraction == pytest.approx(0.1, abs=0.002)
    assert verdict.flagged_fraction == pytest.approx(0.3, abs=0.03)


def test_flagged_signal_raises_alarm_when_only_variance_increases():
    spread = 1 / (1 + np.exp(3 - 2.5 * np.random.default_rng(1).normal(size=600)))
    assert compute_verdict(create_exams(spread), REFERENCE).active_alarm.signal is Signal.FLAGGED


@pytest.mark.parametrize("reference", [REFERENCE, None], ids=["table", "first exams"])
def test_concentration_signal_raises_alarm_when_scores_collapse_to_median(reference):
    before = simulate_scores(1, 60)
    verdict = compute_verdict(
        create_exams(before, np.random.default_rng(2).normal(np.median(before), 0.001, 50)), reference
    )
    assert verdict.active_alarm.signal is Signal.CONCENTRATION
    assert "closer together" in formatting.format_details(verdict)[0]


@pytest.mark.parametrize("reference", [REFERENCE, None], ids=["table", "first exams"])
def test_alarm_position_is_independent_of_later_exams(reference):
    stream = create_exams(simulate_scores(1, 260), simulate_scores(2, 900, 1))
    alarm_at = compute_verdict(stream, reference).alarm_at
    assert compute_verdict(stream.select_subset(np.arange(alarm_at - 1)), reference).status is UnitStatus.STEADY
    assert [
        compute_verdict(stream.select_subset(np.arange(exam_count)), reference).alarm_at
        for exam_count in (alarm_at, alarm_at + 1, 1001)
    ] == [alarm_at] * 3


@pytest.mark.parametrize("reference", [REFERENCE, None], ids=["table", "first exams"])
def test_alarm_clears_after_recovery_and_can_be_raised_again(reference):
    parts = [simulate_scores(1, 300), simulate_scores(2, 400, 2), simulate_scores(3, 4 * CLEARING_EXAM_COUNT)]
    recovered = compute_verdict(create_exams(*parts), reference)
    assert (recovered.status, recovered.alarm_at) == (UnitStatus.STEADY, None)
    assert any("An earlier alarm" in sentence for sentence in formatting.format_details(recovered))
    assert compute_verdict(create_exams(*parts, simulate_scores(4, 200, 2)), reference).alarm_at > 2700


def test_status_is_too_few_below_min_exam_count_unless_alarm_is_active():
    assert compute_verdict(create_exams(simulate_scores(1, 49)), REFERENCE).status is UnitStatus.TOO_FEW
    assert compute_verdict(create_exams(simulate_scores(1, 50)), REFERENCE).status is UnitStatus.STEADY
    assert compute_verdict(create_exams(simulate_scores(1, 49, 5)), REFERENCE).status is UnitStatus.SHIFTED
    statuses = [
        compute_verdict(create_exams(simulate_scores(1, count))).status for count in (1, 99, 100, 200, 201, 1000, 1001)
    ]
    assert statuses == [UnitStatus.TOO_FEW] * 2 + [UnitStatus.STEADY] * 5


def test_new_software_version_is_compared_with_baseline_of_earlier_version():
    versions = {
        "0.9": create_exams(simulate_scores(3, 4)),
        "1.0": create_exams(simulate_scores(1, 400)),
        "2.0": create_exams(simulate_scores(2, 400, 1)),
    }
    statuses = [verdict.status for verdict in compute_unit_verdicts("ROOM1", versions, Reference({}))]
    assert statuses == [UnitStatus.TOO_FEW, UnitStatus.STEADY, UnitStatus.SHIFTED]


def test_not_analysed_signal_raises_alarm_when_scores_are_missing():
    verdict = compute_verdict(create_exams(simulate_scores(1, 300), np.full(40, np.nan)), REFERENCE)
    assert verdict.active_alarm.signal is Signal.NOT_ANALYSED
    assert (
        "100% of the studies since exam 301 were not analysed, against 0% in the reference."
        in formatting.format_details(verdict)
    )


def test_input_change_is_reported_without_changing_status():
    contrast = np.concatenate([simulate_scores(5, 300), simulate_scores(6, 300, 3)])
    verdict = compute_verdict(
        create_exams(simulate_scores(1, 600), contrast=contrast, brightness=simulate_scores(7, 600)), REFERENCE
    )
    assert verdict.status is UnitStatus.STEADY
    assert formatting.describe_input_changes(verdict) == ["more contrast"]
    assert "its images have changed" in formatting.format_headline(verdict)
    later_verdict = compute_verdict(
        create_exams(simulate_scores(1, 1500), contrast=np.append(contrast, simulate_scores(8, 900, 3))), REFERENCE
    )
    assert (later_verdict.has_recent_input_change, formatting.describe_input_changes(later_verdict)) == (
        False,
        ["more contrast"],
    )


def test_verdict_uses_aligned_scores_when_results_are_aligned():
    before, after = simulate_scores(1, 1000, 1), simulate_scores(2, 400, 1)
    alignment = Alignment.fit("ROOM1", "", before, simulate_scores(0, 1500))
    reference = create_reference(simulate_scores(0, 1500), alignments=[alignment])
    assert compute_verdict(create_exams(before), reference).status is UnitStatus.SHIFTED

    def compute_verdict_with(later):
        recorded = np.concatenate([np.full(1000, np.nan), alignment.apply(later).round(6)])
        return compute_verdict(create_exams(before, later, aligned=recorded), reference)

    assert (compute_verdict_with(after).status, compute_verdict_with(after).first_aligned_index) == (
        UnitStatus.STEADY,
        1000,
    )
    assert (
        compute_verdict_with(simulate_scores(3, 400)).status is UnitStatus.SHIFTED
    )  # the shift has ended, so the mapping is wrong


def test_find_steady_periods_splits_only_at_change_points():
    assert [len(find_steady_periods(simulate_scores(seed, 5000))) for seed in range(30)] == [1] * 30
    periods = find_steady_periods(
        np.concatenate([simulate_scores(1, 800), [np.nan] * 5, simulate_scores(2, 600, 1), simulate_scores(3, 900, 2)])
    )
    assert [period.start for period in periods] == pytest.approx([0, 805, 1405], abs=20)


def test_complete_exams_are_not_tested_when_calibration_covers_only_one_image():
    point = OperatingPoint(
        threshold=0.2,
        sensitivity=0.9,
        specificity=0.9,
        exams=1000,
        cancers=10,
        percentiles=np.percentile(simulate_scores(0, 1000), range(101)),
        covers_one_image=True,
        covers_complete=False,
    )
    complete_exams = create_exams(simulate_scores(1, 500, shift=2))
    assert compute_verdict(complete_exams, Reference.from_calibration(point)).status is UnitStatus.TOO_FEW
