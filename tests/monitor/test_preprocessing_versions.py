"""Monitoring across an upgrade that changes the preprocessing version."""

import numpy as np
import pandas as pd
import pytest

from dicom_ai import DicomAiError, run_monitor
from dicom_ai.models.alignment import Alignment
from dicom_ai.monitor.exams import Reference
from dicom_ai.monitor.formatting import format_details
from dicom_ai.monitor.verdict import CLEARING_EXAM_COUNT, MAX_IDLE_DAYS, DriftMonitor
from tests.commands import run_dicom_ai
from tests.monitor.simulation import compute_verdict, create_exams, create_reference, simulate_scores
from tests.monitor.test_drift_monitor import TODAY, create_rows, get_statuses_in_use

REFERENCE_SCORES = simulate_scores(0, 2000)


def create_table(version, scores):
    model_columns = {"model": "local", "model_hash": "a", "weights_hash": "a"}
    return pd.DataFrame({"unit": "ROOM1", "malignant": scores, **model_columns, "preprocessing_version": version})


def create_upgrade_table():
    """Return the scores of an unchanged unit, which version 3 raises by one standard deviation."""
    old_table = create_table(2, simulate_scores(1, 600))
    return pd.concat([old_table, create_table(3, simulate_scores(2, 400, 1))])


def summarize_units(table, **options):
    return run_monitor(table, **options).units[["preprocessing_version", "exams", "status"]].to_numpy().tolist()


def test_monitor_tests_each_version_separately_unless_they_are_pooled():
    table = create_upgrade_table()
    assert summarize_units(table) == [["2", 600, "steady"], ["3", 400, "steady"]]
    assert summarize_units(table, preprocessing_version=3) == [["3", 400, "steady"]]
    assert summarize_units(table, preprocessing_version=[3, 2]) == [["2+3", 1000, "shifted"]]


def test_monitor_command_names_versions_and_repeats_unselected_rows(capsys, tmp_path):
    create_upgrade_table().to_csv(tmp_path / "scores.csv", index=False)
    command = ("monitor", tmp_path / "scores.csv", "--output", tmp_path / "monitoring")
    output = run_dicom_ai(capsys, *command).text
    assert "ROOM1 (preprocessing version 2): 600 exams" in output
    assert "ROOM1 (preprocessing version 3): 400 exams" in output
    assert "ROOM1: 400 exams" in run_dicom_ai(capsys, *command, "--preprocessing-version", 3).text
    assert pd.read_csv(tmp_path / "monitoring" / "aligned.csv")["aligned"].notna().tolist() == [0] * 600 + [1] * 400


def test_each_version_is_compared_with_reference_rows_of_that_version():
    old_reference, new_reference = create_table(2, REFERENCE_SCORES), create_table(3, simulate_scores(3, 1500, 1))
    units = run_monitor(create_upgrade_table(), reference=pd.concat([old_reference, new_reference])).units
    assert units[["status", "reference_exams"]].to_numpy().tolist() == [["steady", 2000], ["steady", 1500]]
    units = run_monitor(create_upgrade_table(), reference=new_reference).units
    assert units["reference"].tolist() == ["first_exams", "table"]
    with pytest.raises(DicomAiError, match=r"has preprocessing version 2, but the monitored scores have .* version 3"):
        run_monitor(create_upgrade_table(), reference=old_reference)
    new_table = create_table(3, simulate_scores(2, 400))
    assert summarize_units(new_table, reference=old_reference, preprocessing_version=[2, 3]) == [["3", 400, "steady"]]


def test_monitor_rejects_reference_with_several_versions_for_scores_without_one():
    with pytest.raises(DicomAiError, match=r"has preprocessing versions 2 and 3. Select one"):
        run_monitor(pd.DataFrame({"score": simulate_scores(1, 100)}), reference=create_upgrade_table())


def test_monitor_accepts_model_hash_without_model_column():
    table = create_table(2, simulate_scores(1, 300)).drop(columns=["model", "preprocessing_version"])
    assert summarize_units(table) == [["2", 300, "steady"]]


def test_details_count_exams_that_calibration_does_not_cover():
    exams = create_exams(simulate_scores(1, 300))
    exams.is_one_image[:7] = True
    verdict = compute_verdict(exams, create_reference(REFERENCE_SCORES, covers_one_image=False))
    assert "leave out 7 exams that the calibration does not cover" in " ".join(format_details(verdict))


class UpgradedMonitor(DriftMonitor):
    """A `DriftMonitor` that numbers the studies of one unit."""

    study_count = 0

    def add_scores(self, version, scores, days_ago=0, **columns):
        """Add `scores` with the preprocessing `version`, and return the status of the unit if it is in use."""
        for index, row in enumerate(create_rows("ROOM1", scores, days_ago)):
            self.study_count += 1
            cells = {name: values[index] for name, values in columns.items()}
            self.add_study(self.study_count, row | cells | {"preprocessing_version": version}, TODAY)
        return get_statuses_in_use(self).get(("ROOM1", "1.0"))


def test_drift_monitor_raises_no_alarm_when_upgrade_changes_scores_and_input():
    monitor = UpgradedMonitor(Reference({}))
    assert monitor.add_scores(2, simulate_scores(1, 600), input_contrast=simulate_scores(2, 600)) == "steady"
    assert monitor.add_scores(3, simulate_scores(3, 400, 1), input_contrast=simulate_scores(4, 400, 2)) == "steady"
    (verdict,) = monitor.compute_verdicts()
    assert len(verdict.exams) == 400 and not verdict.has_recent_input_change
    assert monitor.add_scores(3, simulate_scores(5, 300, 2.5)) == "shifted"


@pytest.mark.parametrize(("shift", "expected_status"), [(0, "steady"), (1, "shifted")])
def test_alarm_stays_after_upgrade_until_new_version_has_enough_exams(shift, expected_status):
    monitor = UpgradedMonitor(create_reference(REFERENCE_SCORES))
    assert monitor.add_scores(2, simulate_scores(1, 300, 1), days_ago=MAX_IDLE_DAYS + 1) == "shifted"
    *first_scores, last_score = simulate_scores(2, CLEARING_EXAM_COUNT, shift)
    assert monitor.add_scores(3, first_scores[:1]) == "shifted"
    assert monitor.add_scores(3, first_scores[1:]) == "shifted"
    assert monitor.add_scores(3, [last_score]) == expected_status


def test_alarm_from_before_upgrade_ends_with_first_aligned_exam():
    shifted_scores = simulate_scores(1, 400, 1)
    alignment = Alignment.fit("ROOM1", "1.0", shifted_scores, REFERENCE_SCORES)
    monitor = UpgradedMonitor(create_reference(REFERENCE_SCORES, alignments=[alignment]))
    assert monitor.add_scores(2, shifted_scores) == "shifted"
    assert monitor.add_scores(3, [0.1], aligned=np.round(alignment.apply([0.1]), 6)) == "too_few"
