import shutil
from dataclasses import replace

import pydicom
import pytest
from filelock import FileLock

from dicom_ai.cohort import processing
from dicom_ai.cohort.members import UNMATCHED_CONTROL_REASON, Split
from dicom_ai.cohort.prepared import read_exam_attributes, read_prepared_exam, write_prepared_exam
from dicom_ai.cohort.processing import score_members
from dicom_ai.cohort.store import open_cohort
from dicom_ai.errors import DicomAiError
from dicom_ai.jobs.progress import NO_PROGRESS
from dicom_ai.labels.truth import GroundTruth
from dicom_ai.models.alignment import Alignment, get_unit_and_version
from dicom_ai.models.bundle import find_bundle, update_manifest
from dicom_ai.models.manifest import OperatingPoint
from dicom_ai.models.nyu.config import NyuConfig
from dicom_ai.models.nyu.model import load_networks
from dicom_ai.outputs import MALIGNANT, STANDARD_COLUMNS
from dicom_ai.settings.options import Precision
from dicom_ai.tables.reading import read_table
from dicom_ai.training.phantom import CONFIG
from tests.cohort.sites import add_study, build_from_rows, write_labels
from tests.commands import run_dicom_ai
from tests.models.nyu.standins import create_random_networks, write_random_bundle


@pytest.fixture
def images(tmp_path):
    return tmp_path / "images"


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "built"


@pytest.fixture
def prepared_uids(monkeypatch):
    """The UIDs of the studies that have been prepared, in order."""
    studies, prepare = [], processing.prepare_study

    def record_and_prepare(scorer, directory, job):
        studies.append(job[0].study_instance_uid)
        return prepare(scorer, directory, job)

    monkeypatch.setattr(processing, "prepare_study", record_and_prepare)
    return studies


def create_header_editor(**values):
    return lambda dataset: dataset.update(values)


def get_splits(result):
    return {member.study_instance_uid: member.split for member in result.cohort.members}


def test_build_includes_or_excludes_every_study_with_reason(images, directory, tiny_model, capsys):
    rows = [add_study(images, index) for index in range(4)]
    add_study(images, 4)
    rows.append(add_study(images, 6) | {"left_malignant": None})
    rows.append(add_study(images, 7, edit=create_header_editor(BreastImplantPresent="YES")))
    rows.append(add_study(images, 8, edit=create_header_editor(PatientID="")))
    rows.append(add_study(images, 9))
    next(images.glob("9-*/L-CC.dcm")).unlink()
    rows.append(rows[0] | {"study_instance_uid": "1.2.3"})
    labels = write_labels(images.parent / "labels.csv", rows)

    result = run_dicom_ai(
        capsys, "cohort", "build", images, "--labels", labels, "--model", tiny_model, "--output", directory
    )
    reasons = [
        "breast implants, which the model was not trained on",
        "no label for one breast or both",
        "no patient id, or more than one",
        "not all four views are usable",
        "not in the label table",
    ]
    assert sorted(read_table(directory / "excluded.csv").columns["reason"]) == reasons
    assert all(f"1  {reason}" in result.text for reason in reasons)
    assert "match no study: 1" in result.text
    assert {member.patient_id: member.malignant for member in open_cohort(directory).members} == {
        "PHANTOM-00": GroundTruth(False, False, False),
        "PHANTOM-01": GroundTruth(True, False, True),
        "PHANTOM-02": GroundTruth(False, False, False),
        "PHANTOM-03": GroundTruth(False, True, True),
    }


def align_units(model, cohort):
    """Give the model a threshold that only aligned scores always reach."""
    units = {
        get_unit_and_version(read_exam_attributes(cohort.directory / member.prepared_file)) for member in cohort.members
    }
    alignments = [
        Alignment(unit=unit, software_version=version, exams=1, raw=(0, 1), aligned=(0.91, 0.99))
        for unit, version in units
    ]
    percentiles = [index / 100 for index in range(101)]
    point = OperatingPoint(
        threshold=0.9,
        sensitivity=1,
        specificity=1,
        exams=20,
        cancers=10,
        percentiles=percentiles,
        alignments=alignments,
    )
    bundle = find_bundle(model)
    return update_manifest(bundle, bundle.manifest.model_copy(update={"operating_point": point}))


def test_score_members_omits_verdict_when_unit_is_unknown_and_scores_are_aligned(cohort, tmp_path, tiny_model):
    bundle = align_units(shutil.copytree(tiny_model, tmp_path / "model"), cohort)
    member = cohort.members[0]
    exam = read_prepared_exam(cohort.directory / member.prepared_file)
    attributes_without_unit = {
        name: cell for name, cell in exam.attributes.items() if name not in ("unit", "software_version")
    }
    write_prepared_exam(cohort.directory / member.prepared_file, replace(exam, attributes=attributes_without_unit))
    (row,) = score_members(cohort, [member], bundle, "cpu")
    assert (row["status"], row["verdict"], row["rank"], row["aligned"]) == ("scored", "", "", "")


@pytest.mark.parametrize("aligned", [False, True])
def test_prepared_exam_scores_equal_dicom_scores(site, tmp_path, tiny_model, capsys, aligned):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    if aligned:
        align_units(model, open_cohort(site / "cohort"))

    def read_scores(*command):
        output = tmp_path / f"{command[0]}.csv"
        run_dicom_ai(capsys, *command, "--model", model, "--output", output)
        table = read_table(output)
        assert table.columns["verdict"] == ["above" if aligned else "no-threshold"] * 2
        assert table.columns["rank"] == ["10" if aligned else ""] * 2
        assert all(table.columns["aligned"]) == aligned
        return set(zip(*(cells for name, cells in table.columns.items() if name != "notes"), strict=True))

    cohort_scores = read_scores("cohort", "score", site / "cohort", "--split", "validation")
    assert cohort_scores == read_scores("score", *site.glob("images/[89]-*"))


def test_write_member_scores_writes_declared_columns_and_replaces_its_table(cohort, tmp_path, tiny_model, monkeypatch):
    bundle = find_bundle(tiny_model)
    outputs = (MALIGNANT, MALIGNANT.model_copy(update={"name": "risk"}))
    bundle = replace(bundle, manifest=bundle.manifest.model_copy(update={"outputs": outputs}))
    monkeypatch.setattr(processing, "score_members", lambda *_: [{"model": bundle.manifest.name}])
    path = tmp_path / "scores.csv"
    for _ in range(2):
        processing.write_member_scores(path, cohort, cohort.members, [bundle], "cpu", None, NO_PROGRESS)
        assert list(read_table(path).columns) == [*STANDARD_COLUMNS, "left_risk", "right_risk"]


def test_rebuild_adds_exams_without_preparing_or_resplitting_old_ones(images, directory, tiny_model, prepared_uids):
    rows = [add_study(images / "old", index) for index in range(8)]
    add_study(images / "old", 20)
    first = build_from_rows(images / "old", rows, directory, tiny_model)
    validation_member = first.cohort.get_split(Split.VALIDATION)[0]
    prepared_uids.clear()

    set_returning_patient = create_header_editor(PatientID=validation_member.patient_id.lower())
    new_rows = [add_study(images / "new", 8), add_study(images / "new", 9, edit=set_returning_patient)]
    second = build_from_rows(images / "new", new_rows, directory, tiny_model)
    assert sorted(prepared_uids) == sorted(row["study_instance_uid"] for row in new_rows)
    assert get_splits(first).items() < get_splits(second).items()
    assert get_splits(second)[new_rows[1]["study_instance_uid"]] is Split.VALIDATION
    assert second.exclusions == first.exclusions
    assert open_cohort(directory).members == second.cohort.members

    moved = shutil.move(images, images.with_name("moved"))
    assert get_splits(build_from_rows(moved, rows + new_rows, directory, tiny_model)) == get_splits(second)
    assert len(prepared_uids) == 2


def test_interrupted_build_resumes_and_repairs_damaged_file(images, directory, tiny_model, prepared_uids, monkeypatch):
    rows = [add_study(images, index) for index in range(4)]
    prepare = processing.prepare_study

    def interrupt_third_study(*arguments):
        if len(prepared_uids) == 2:
            raise KeyboardInterrupt
        return prepare(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(processing, "prepare_study", interrupt_third_study)
        build_from_rows(images, rows, directory, tiny_model)
    with pytest.raises(DicomAiError, match="not finished"):
        open_cohort(directory)
    damaged = next(directory.glob("prepared/*/*"))
    damaged.write_bytes(damaged.read_bytes()[:-100])
    with pytest.raises(DicomAiError, match="missing or damaged"):
        read_prepared_exam(damaged, heatmaps=True)

    assert len(build_from_rows(images, rows, directory, tiny_model).cohort.members) == 4
    assert len(prepared_uids) == 5


def test_rebuild_applies_corrected_headers_and_labels(images, directory, tiny_model, prepared_uids):
    rows = [add_study(images, index) for index in range(2)]
    build_from_rows(images, rows, directory, tiny_model)
    for path in images.glob("0-*/*"):
        dataset = pydicom.dcmread(path)
        dataset.PatientAge = "099Y"
        dataset.save_as(path)
    rows[1] |= {"left_malignant": 0, "right_malignant": 1}
    members = {
        member.patient_id: member for member in build_from_rows(images, rows, directory, tiny_model).cohort.members
    }
    assert prepared_uids[2:] == [rows[0]["study_instance_uid"]]
    assert read_prepared_exam(directory / members["PHANTOM-00"].prepared_file, False).attributes["age"] == "99"
    assert members["PHANTOM-01"].malignant == GroundTruth(False, True, True)


def test_rebuild_names_changed_model_or_setting(images, directory, tiny_model, tmp_path):
    rows = [add_study(images, 0)]
    cohort = build_from_rows(images, rows, directory, tiny_model).cohort
    bundle = find_bundle(tiny_model)
    manifest, networks = bundle.manifest, load_networks(bundle)
    other = create_random_networks(NyuConfig.from_manifest(manifest).architecture, seed=1)
    wider = CONFIG.model_copy(update={"geometry": replace(CONFIG.geometry, stride=16)})
    (tmp_path / "site.toml").write_text('[[devices]]\nmanufacturer = "Phantom"\nwindow = "none"\n')
    for model, options, differences in [
        (write_random_bundle(tmp_path / "other", networks=other).directory, {}, "patch classifier"),
        (write_random_bundle(tmp_path / "wider", config=wider, networks=networks).directory, {}, "geometry"),
        (tiny_model, {"settings": tmp_path / "site.toml"}, "reading"),
        (tiny_model, {"precision": Precision.FP32, "seed": 1, "controls": 2}, "precision, seed, controls"),
    ]:
        with pytest.raises(DicomAiError, match=f"differs in: {differences}\\."):
            build_from_rows(images, rows, directory, model, **options)
    with pytest.raises(DicomAiError, match="differs in its patch classifier"):
        cohort.check_compatibility(find_bundle(tmp_path / "other"))

    networks.towers = other.towers  # retraining changes only the backbones
    assert build_from_rows(
        images, rows, directory, write_random_bundle(tmp_path / "retrained", networks=networks).directory
    ).cohort.members


def test_build_uses_split_column_and_rejects_patient_in_two_splits(images, directory, tiny_model):
    rows = [add_study(images, index, Split=split) for index, split in enumerate(["Training", "VAL", "test", ""])]
    result = build_from_rows(images, rows, directory, tiny_model)
    assert get_splits(result) == {row["study_instance_uid"]: split for row, split in zip(rows[:3], Split, strict=False)}
    assert [exclusion.reason for exclusion in result.exclusions] == ["no split in the label table"]

    with pytest.raises(DicomAiError, match="row 2: Split 'later' is not a split"):
        build_from_rows(images, [rows[0] | {"Split": "later"}], directory, tiny_model)
    with pytest.raises(DicomAiError, match="'PHANTOM-02' in train, and the cohort already has her in test"):
        build_from_rows(images, [rows[2] | {"Split": "train"}], directory, tiny_model)
    second_visit = add_study(images, 4, edit=create_header_editor(PatientID="PHANTOM-02"), Split="train")
    with pytest.raises(DicomAiError, match="No patient may be in two splits"):
        build_from_rows(images, [*rows, second_visit], directory.with_name("new"), tiny_model)


def test_build_matches_controls_by_age_and_replaces_unusable_ones(images, directory, tiny_model, prepared_uids):
    rows = [
        add_study(images, 1, age=70),
        add_study(images, 3, age=None, edit=create_header_editor(PatientAge="045Y")),
        add_study(images, 5, age=58, edit=create_header_editor(BreastImplantPresent="YES")),
        add_study(images, 0, age=70, edit=create_header_editor(BreastImplantPresent="YES")),
        add_study(images, 2, age=72),
        add_study(images, 4, age=45),
        add_study(images, 6, age=58),
        add_study(images, 8, age=47),
        add_study(images, 10, age=20) | {"left_benign": 1},
    ]
    for _ in range(2):
        result = build_from_rows(images, rows, directory, tiny_model, controls=1)
        assert sorted(int(member.patient_id[-2:]) for member in result.cohort.members) == [1, 2, 3, 4, 10]
        unneeded = {
            exclusion.study_instance_uid
            for exclusion in result.exclusions
            if exclusion.reason == UNMATCHED_CONTROL_REASON
        }
        assert unneeded >= {rows[6]["study_instance_uid"], rows[7]["study_instance_uid"]}
    assert rows[6]["study_instance_uid"] not in prepared_uids
    assert result.missing_control_count == 0


def test_build_excludes_same_images_under_second_patient_id(images, directory, tiny_model):
    rows = [add_study(images, 0)]
    build_from_rows(images, rows, directory, tiny_model)
    rows.append(add_study(images, 0, edit=create_header_editor(PatientID="ALIAS", StudyInstanceUID="1.2.3")))
    result = build_from_rows(images, rows, directory, tiny_model)
    assert [member.patient_id for member in result.cohort.members] == ["PHANTOM-00"]
    assert [(exclusion.patient_id, exclusion.reason) for exclusion in result.exclusions] == [
        ("ALIAS", "holds the same image as another patient's exam")
    ]


def test_build_raises_when_directory_is_locked_or_not_a_cohort(images, directory, tiny_model):
    rows = [add_study(images, 0)]
    directory.mkdir()
    with FileLock(directory / ".lock"), pytest.raises(DicomAiError, match="Another command"):
        build_from_rows(images, rows, directory, tiny_model)
    (directory / "exams.csv").write_text("mine")
    with pytest.raises(DicomAiError, match="not a cohort"):
        build_from_rows(images, rows, directory, tiny_model)
    assert (directory / "exams.csv").read_text() == "mine"


def test_open_cohort_raises_when_split_was_edited(cohort):
    exams = cohort.directory / "exams.csv"
    exams.write_text(exams.read_text().replace(",test,", ",train,", 1))
    with pytest.raises(DicomAiError, match=r"1 exam is not in the split"):
        open_cohort(cohort.directory)


def test_cohort_files_are_private_and_contain_no_personal_columns(images, directory, tiny_model):
    personal = {"Surname": "Phantom", "DOB": "1960-01-02", "seen on": "2020-01-02"}
    (member,) = build_from_rows(
        images, [add_study(images, 1, clinic="North", **personal)], directory, tiny_model
    ).cohort.members
    assert member.details == {"clinic": "North"}
    files = [*directory.glob("*.csv"), directory / member.prepared_file]
    assert {file.stat().st_mode & 0o777 for file in files} == {0o600}
