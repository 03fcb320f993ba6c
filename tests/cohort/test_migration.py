"""Cohorts in earlier and later stored formats."""

import json
import shutil
from pathlib import Path

import pytest

from dicom_ai.cohort.members import Split
from dicom_ai.cohort.prepared import read_prepared_exam
from dicom_ai.cohort.store import open_cohort, withdraw_from_cohort
from dicom_ai.cohort.summary import FlowCounts, build_label_table, build_patient_table, compute_cohort_flow
from dicom_ai.errors import DicomAiError
from dicom_ai.labels.truth import GroundTruth
from dicom_ai.mammogram.views import View
from tests.cohort.sites import read_all_bytes

FORMATS = Path(__file__).parents[1] / "formats"


def test_open_cohort_requests_upgrade_when_format_is_newer(cohort):
    settings = cohort.directory / "cohort.json"
    settings.write_text(settings.read_text().replace('"format_version": 2', '"format_version": 3'))
    with pytest.raises(DicomAiError, match="Upgrade"):
        open_cohort(cohort.directory)


def test_open_cohort_reads_format_1():
    cohort = open_cohort(FORMATS / "cohort-1")
    (member,) = cohort.members
    assert (member.patient_id, member.split, member.details) == ("PHANTOM-01", Split.TRAIN, {"finding": "mass"})
    assert (member.malignant, member.benign) == (GroundTruth(True, False, True), GroundTruth(False, False, False))
    exam = read_prepared_exam(cohort.directory / member.prepared_file, heatmaps=True)
    assert [crop.view for crop in exam.crops] == list(View)
    assert exam.attributes["manufacturer"] == "Phantom Window"
    for crop, grid in zip(exam.crops, exam.grids, strict=True):
        assert (grid.rows[-1] + grid.patch_size, grid.columns[-1] + grid.patch_size) == crop.shape
        assert 0 < grid.compute_heatmaps(crop.shape).min() < 1


def test_format_1_cohort_supports_summary_and_withdrawal(tmp_path):
    directory = shutil.copytree(FORMATS / "cohort-1", tmp_path / "cohort")
    exams = directory / "exams.csv"
    exams.write_text(exams.read_text().replace(",finding", ",finding,name").replace(",mass", ",mass,Phantom"))
    cohort = open_cohort(directory)
    assert compute_cohort_flow(cohort).total == FlowCounts(2, 2, 1)
    assert build_patient_table(cohort)[["finding", "manufacturer"]].to_numpy().tolist() == [["mass", "Phantom Window"]]
    assert list(build_label_table(cohort.members).columns[-2:]) == ["malignant", "finding"]
    assert withdraw_from_cohort(directory, ["PHANTOM-01"]) == 1
    assert b"phantom-01" not in read_all_bytes(directory)


def test_open_cohort_reads_format_2():
    flow = compute_cohort_flow(open_cohort(FORMATS / "cohort-2"))
    assert flow.exclusions == {"excluded: implants = yes": FlowCounts(1, 1, 1), "withdrawn": FlowCounts(1, 1, 0)}
    assert flow.splits == {Split.RESERVE: FlowCounts(1, 1, 1)}


def test_format_1_settings_are_converted_on_read_and_upgraded_on_write(tmp_path):
    directory = shutil.copytree(FORMATS / "cohort-1", tmp_path / "cohort")
    original_content = read_all_bytes(directory)
    assert open_cohort(directory).settings == open_cohort(FORMATS / "cohort-2").settings
    assert read_all_bytes(directory) == original_content
    withdraw_from_cohort(directory, ["PHANTOM-02"])
    expected = json.loads((FORMATS / "cohort-2" / "cohort.json").read_text())
    assert json.loads((directory / "cohort.json").read_text()) == expected
