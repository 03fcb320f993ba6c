"""Cohorts that change: corrected labels, withdrawals and a low-prevalence test set."""

from pathlib import Path

import pandas as pd
import pydicom
import pytest

from dicom_ai.cohort.build import BuildOptions, build_cohort
from dicom_ai.cohort.members import UNMATCHED_CONTROL_REASON, Split
from dicom_ai.cohort.store import open_cohort, withdraw_from_cohort
from dicom_ai.cohort.summary import FlowCounts, build_patient_table, compute_cohort_flow, select_low_prevalence_test_set
from dicom_ai.errors import DicomAiError
from dicom_ai.labels.options import LabelOptions
from tests.cohort.sites import add_study, build_from_rows, read_all_bytes, write_labels
from tests.commands import run_dicom_ai


@pytest.fixture
def rows(site):
    return pd.read_csv(site / "cohort-labels.csv").to_dict("records")


def test_rebuild_raises_when_cancers_would_be_lost(site, cohort, rows, tiny_model):
    before = (cohort.directory / "exams.csv").read_bytes()
    with pytest.raises(DicomAiError, match=r"lose 2 of the cohort's 7 exams with cancer: 2 would be left out .not in"):
        build_from_rows(site / "images", rows[4:], cohort.directory, tiny_model)
    newest_cancers = [row for row in rows[4:] if row["left_malignant"] or row["right_malignant"]]
    newest_cancers = pd.DataFrame(newest_cancers).drop(columns="split")
    options = BuildOptions(str(tiny_model), LabelOptions(unlisted_normal=True))
    with pytest.raises(DicomAiError, match="2 would be negative"):
        build_cohort([site / "images"], newest_cancers, cohort.directory, options)
    assert (cohort.directory / "exams.csv").read_bytes() == before
    assert len(list(cohort.directory.glob("prepared/*/*"))) == 14


def test_rebuild_reports_changed_labels_and_deletes_removed_exam(site, cohort, rows, tiny_model, tmp_path, capsys):
    removed_member = next(member for member in cohort.members if member.patient_id == "PHANTOM-03")
    feature = (
        cohort.directory
        / "features"
        / "key"
        / Path(removed_member.prepared_file).with_suffix(".npy").relative_to("prepared")
    )
    feature.parent.mkdir(parents=True)
    feature.touch()
    rows[0] |= {"right_malignant": 1}
    rows[1] |= {"left_malignant": 0, "right_malignant": 1}
    labels = write_labels(tmp_path / "labels.csv", rows[:3] + rows[4:])
    arguments = (site / "images", "--labels", labels, "--model", tiny_model, "--output", cohort.directory)
    text = run_dicom_ai(capsys, "cohort", "build", *arguments, "--allow-lost-cancers").text
    assert "1  negative is now malignant (right)" in text
    assert "1  malignant (left) is now malignant (right)" in text
    assert "1  malignant (right) is now left out (not in the label table)" in text
    assert not feature.exists()
    expected_files = {
        cohort.directory / member.prepared_file for member in cohort.members if member is not removed_member
    }
    assert set(cohort.directory.glob("prepared/*/*")) == expected_files


def test_withdrawal_deletes_ids_and_pixels_and_survives_rebuild(site, cohort, rows, tiny_model, capsys):
    patient, exam = (
        next(member for member in cohort.members if member.patient_id == identifier)
        for identifier in ("PHANTOM-01", "PHANTOM-02")
    )
    with pytest.raises(DicomAiError, match=r"no patient 'PHANTOM-99'. Nothing was withdrawn"):
        withdraw_from_cohort(cohort.directory, ["PHANTOM-01", "PHANTOM-99"])
    for _ in range(2):
        run_dicom_ai(
            capsys,
            "cohort",
            "withdraw",
            cohort.directory,
            "--patient",
            "phantom-01",
            "--study",
            exam.study_instance_uid,
        )
    for _ in range(2):
        content = read_all_bytes(cohort.directory)
        assert not any(
            identifier.encode() in content
            for identifier in ("phantom-01", patient.study_instance_uid, exam.study_instance_uid)
        )
        assert len(open_cohort(cohort.directory).members) == len(list(cohort.directory.glob("prepared/*/*"))) == 12
        build_from_rows(site / "images", rows, cohort.directory, tiny_model)
    assert compute_cohort_flow(open_cohort(cohort.directory)).exclusions == {"withdrawn": FlowCounts(2, 2, 0)}


def test_low_prevalence_test_set_keeps_cancers_and_adds_unassigned_controls(tmp_path, tiny_model):
    images, directory = tmp_path / "images", tmp_path / "cohort"
    ages = [60, 60, 60, 60, 61, 58, 45, 45]
    rows = [add_study(images, 1, age=60, finding="mass")]
    rows += [add_study(images, 2 * index, age=age, finding="") for index, age in enumerate(ages)]
    add_study(images, 30)
    directory.mkdir()
    (directory / "clients.csv").write_text("client,split\nphantom-01,test\nphantom-00,train\n")

    cohort = build_from_rows(images, rows, directory, tiny_model, controls=1, low_prevalence=0.25).cohort
    test_set = select_low_prevalence_test_set(cohort)
    assert [member.malignant.anywhere for member in test_set] == [True, False, False, False]
    assert {member.patient for member in test_set}.isdisjoint(
        {"phantom-00", *(member.patient for member in cohort.get_split(Split.TRAIN))}
    )
    assert all(abs(int(member.details["age"]) - 60) <= 1 for member in test_set)
    assert len(select_low_prevalence_test_set(cohort, 0.5)) == 2
    assert open_cohort(directory).members == cohort.members
    assert sorted(map(str, build_from_rows(images, rows, directory, tiny_model, controls=1).cohort.members)) == sorted(
        map(str, cohort.members)
    )

    flow = compute_cohort_flow(cohort)
    assert flow.total == FlowCounts(10, 10, 1)
    assert list(flow.exclusions.items()) == [
        ("not in the label table", FlowCounts(1, 1, 0)),
        (UNMATCHED_CONTROL_REASON, FlowCounts(4, 4, 0)),
    ]
    assert flow.splits == {
        Split.TRAIN: FlowCounts(1, 1, 0),
        Split.TEST: FlowCounts(1, 1, 1),
        Split.RESERVE: FlowCounts(3, 3, 0),
    }
    table = build_patient_table(cohort)
    (case,) = table[table["outcome"] == "malignant"].itertuples()
    assert (len(table), case.split, case.finding, case.age) == (5, "test", "mass", 60)
    assert table["manufacturer"].str.startswith("Phantom").all()


def test_build_applies_registry_dates_and_one_exam_each(tmp_path, tiny_model):
    images = tmp_path / "images"
    visits = [("a", "20180301"), ("a", "20200301"), ("a", "20220301"), ("b", "20180301"), ("b", "20200301")]
    uids = [
        add_study(
            images,
            index,
            edit=lambda image, identifier=identifier, day=day: image.update(
                {"PatientID": identifier, "StudyDate": day}
            ),
        )
        for index, (identifier, day) in enumerate(visits)
    ]
    uids = [row["study_instance_uid"] for row in uids]
    registry = pd.DataFrame({"patient": ["a"], "side": "L", "cancer": 1, "diagnosis_date": pd.Timestamp("2020-04-01")})
    options = BuildOptions(str(tiny_model), LabelOptions(unlisted_normal=True, one_exam_each=True))
    result = build_cohort([images], registry, tmp_path / "cohort", options)
    assert {member.study_instance_uid: member.malignant.anywhere for member in result.cohort.members} == {
        uids[1]: True,
        uids[4]: False,
    }
    assert {exclusion.study_instance_uid: exclusion.reason for exclusion in result.exclusions} == {
        uids[0]: "another exam of this patient is used",
        uids[2]: "after the patient's diagnosis of cancer",
        uids[3]: "another exam of this patient is used",
    }


def test_build_accepts_label_for_only_imaged_breast(tmp_path, tiny_model):
    rows = [add_study(tmp_path / "images", index) | {"right_malignant": None} for index in (0, 2)]
    for path in tmp_path.glob("images/0-*/R-*"):
        report = pydicom.dcmread(path, specific_tags=["SOPInstanceUID", "PatientID", "StudyInstanceUID"])
        report.SOPClassUID = pydicom.uid.XRayRadiationDoseSRStorage
        report.save_as(path)
    reasons = {
        exclusion.patient_id: exclusion.reason
        for exclusion in build_from_rows(tmp_path / "images", rows, tmp_path / "c", tiny_model).exclusions
    }
    assert reasons == {"PHANTOM-00": "not all four views are usable", "PHANTOM-02": "no label for one breast or both"}


def test_rebuild_removes_exam_reassigned_to_withdrawn_patient(cohort, tmp_path, tiny_model):
    withdraw_from_cohort(cohort.directory, ["PHANTOM-04"])
    row = add_study(tmp_path / "images", 2, edit=lambda dataset: setattr(dataset, "PatientID", "PHANTOM-04"))
    result = build_from_rows(tmp_path / "images", [row], cohort.directory, tiny_model)
    assert [change.after for change in result.changes] == ["left out (its patient is now one who was withdrawn)"]
    assert row["study_instance_uid"].encode() not in read_all_bytes(cohort.directory)
