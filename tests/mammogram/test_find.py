import os
import pickle
import shutil
import subprocess

import pytest
from pydicom import uid

from dicom_ai.errors import DicomAiError
from dicom_ai.mammogram.find import SPLIT_STUDY_NOTE, find_studies, group_datasets
from dicom_ai.mammogram.headers.attributes import get_age_years
from dicom_ai.mammogram.read import read_exam
from dicom_ai.mammogram.view_selection import IMPLANTS, MULTIPLE_PATIENTS
from dicom_ai.settings.reading import ReadingSettings
from tests.mammogram.images import (
    INPUT_SPEC,
    UPRIGHT_ORIENTATIONS,
    make_breast,
    make_four_views,
    make_image,
    save_dataset,
)
from tests.peers import find_program

STRIPPED_ATTRIBUTES = dict.fromkeys(
    ["SOPClassUID", "Modality", "Manufacturer", "ViewPosition", "PatientOrientation", "ImageLaterality"]
)


def read_exams(directory, table=None):
    return [read_exam(study, INPUT_SPEC, ReadingSettings()) for study in find_studies([directory], table)]


def get_views_by_name(exam):
    return {image.path.stem: image.view for image in exam.images}


def test_find_studies_skips_non_dicom_entries_and_survives_symlink_loops(tmp_path):
    indexed = {"StudyDate": "20260105", "StudyTime": "0930", "SeriesInstanceUID": "2.25.9", "PatientName": ""}
    for index, dataset in enumerate(make_four_views(AccessionNumber="A1", **indexed)):
        save_dataset(dataset, tmp_path / f"S{index}" / "IM1")
    save_dataset(make_image(StudyInstanceUID="2.25.2", PatientID="P2", **indexed), tmp_path / "S9" / "IM1")
    subprocess.run([find_program("dcmmkdir"), "--invent", "--recurse"], cwd=tmp_path, check=True)
    shutil.copy(tmp_path / "S0" / "IM1", tmp_path / "copy [1].jpg")
    save_dataset(make_image(StudyInstanceUID="2.25.3"), tmp_path / ".partial" / "IM1")
    (tmp_path / "notes.dcm").write_text("not DICOM" * 50)
    (tmp_path / "empty").touch()
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "broken").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe")

    first, second = studies = find_studies([tmp_path / "S1", tmp_path])
    assert (first.patient_id, first.accession_number, first.study_date, len(first.files)) == ("P1", "A1", "20260105", 5)
    assert (second.study_instance_uid, second.patient_id) == ("2.25.2", "P2")
    assert pickle.loads(pickle.dumps(studies)) == find_studies([tmp_path])
    exam = read_exam(first, INPUT_SPEC, ReadingSettings())
    assert (len(exam.images), exam.complete) == (4, True)


def test_find_studies_raises_when_path_is_missing(tmp_path):
    with pytest.raises(FileNotFoundError):
        find_studies([tmp_path / "absent"])


def test_truncated_file_is_reported_in_a_study(tmp_path):
    content = save_dataset(make_image(), tmp_path / "a" / "1").read_bytes()
    (tmp_path / "b").mkdir()
    for directory in "ab":
        (tmp_path / directory / "2").write_bytes(content[:200])
    with_sibling, isolated = read_exams(tmp_path)
    assert (len(with_sibling.images), with_sibling.left_out[0].path.name) == (1, "2")
    assert "cut off" in isolated.refusal
    assert isolated.header is None


def test_files_without_study_uid_are_grouped_by_patient_and_date(tmp_path):
    for name, patient, date in [("a/1", "P1", "20240101"), ("b/1", "P1", "20240101"), ("b/2", "P1", "20260101")]:
        save_dataset(make_image(StudyInstanceUID=None, PatientID=patient, StudyDate=date), tmp_path / name)
    for name in ["c/1", "c/2", "d/1"]:
        save_dataset(make_image(StudyInstanceUID=None, PatientID=None), tmp_path / name)
    studies = find_studies([tmp_path])
    assert [len(study.files) for study in studies] == [2, 1, 2, 1]
    assert len({study.study_instance_uid for study in studies}) == 4


def test_split_study_note_is_added_when_each_image_has_own_study_uid(tmp_path):
    for name, patient, date in [
        ("1", "P1", "20240101"),
        ("2", "P1", "20240101"),
        ("3", "P1", "20260101"),
        ("4", "P2", "20240101"),
    ]:
        save_dataset(make_image(StudyInstanceUID=f"2.25.{name}", PatientID=patient, StudyDate=date), tmp_path / name)
    assert [SPLIT_STUDY_NOTE in exam.notes for exam in read_exams(tmp_path)] == [True, True, False, False]


def test_group_datasets_groups_by_study_uid():
    studies = group_datasets([make_image(), make_image(StudyInstanceUID="2.25.2"), make_image("R-CC")])
    assert [len(study.datasets) for study in studies] == [2, 1]


def save_stripped_images(directory, names, **attributes):
    """Save an image without `STRIPPED_ATTRIBUTES` for each of `names`, which have the form <patient>/<image>."""
    for seed, name in enumerate(names):
        patient = name.split("/")[0]
        identity = {"PatientID": patient, "StudyInstanceUID": f"2.25.{patient}"}
        save_dataset(
            make_image(stored=make_breast(seed=seed), **STRIPPED_ATTRIBUTES | identity | attributes),
            directory / "images" / f"{name}.dcm",
        )


def write_images_table(directory, *lines):
    (directory / "table.csv").write_text("\n".join(lines))
    return directory / "table.csv"


@pytest.mark.parametrize("identity", [{}, {"PatientID": None, "StudyInstanceUID": None, "SOPInstanceUID": None}])
def test_images_table_in_rsna_layout_supplies_views(identity, tmp_path):
    save_stripped_images(tmp_path, ["10/101", "10/102", "10/103", "10/104", "10/105", "10/106", "20/201"], **identity)
    table = write_images_table(
        tmp_path,
        "site_id,patient_id,image_id,laterality,view,age,cancer,biopsy,invasive,BIRADS,implant,density,machine_id",
        *(
            f"2,10,{index}.0,{view.replace('-', ',')},6.1E+01,0,0,0,,0,,29"
            for index, view in enumerate([*UPRIGHT_ORIENTATIONS, "L-AT"], 101)
        ),
        "1,20,201,L,CC,,0,0,0,1,1,B,49",
        "1,30,301,L,CC,50,0,0,0,1,0,B,49",
    )
    first, *_, last = read_exams(tmp_path, table)
    assert get_views_by_name(first) == {"101": "L-CC", "102": "R-CC", "103": "L-MLO", "104": "R-MLO"}
    assert [entry.reason for entry in first.left_out] == ["not a standard view: AT", "the header names no view"]
    assert (first.header.PatientID, get_age_years(first.header)) == ("10", 61)
    assert last.refusal == IMPLANTS


@pytest.mark.parametrize(
    "lines",
    [
        ["File Name;Side;View", "images\\10\\1.DCM;left;cc", "./images/20/1.dcm;Right;mlo"],
        ["path,view", "10/1,LCC", "{directory}/images/20/1.dcm,R-MLO"],
        ["patient_id,image_id,laterality,view", "20,1,R,MLO", "10,1,L,CC", "10,1,L,CC"],
    ],
)
def test_images_table_disambiguates_files_with_same_name(lines, tmp_path):
    save_stripped_images(tmp_path, ["10/1", "20/1"])
    table = write_images_table(tmp_path, *(line.format(directory=tmp_path) for line in lines))
    assert [get_views_by_name(exam) for exam in read_exams(tmp_path, table)] == [{"1": "L-CC"}, {"1": "R-MLO"}]


def test_secondary_captures_in_cbis_ddsm_layout_are_used_when_listed(tmp_path):
    lines = ["patient_id,left or right breast,image view,image file path"]
    for seed, (side, view) in enumerate([("LEFT", "CC"), ("LEFT", "MLO"), ("RIGHT", "CC")]):
        name = f"Mass-Test_P_00016_{side}_{view}"
        identity = {"PatientID": name, "PatientName": name, "StudyInstanceUID": f"2.25.{seed}"}
        capture = {"SOPClassUID": uid.SecondaryCaptureImageStorage, "PatientOrientation": view}
        save_dataset(
            make_image(stored=make_breast(seed=seed), **STRIPPED_ATTRIBUTES | identity | capture),
            tmp_path / name / f"{seed}.dcm",
        )
        lines.append(f"P_00016,{side},{view},{name}/{seed}.dcm")
    listed, unlisted = read_exams(tmp_path, write_images_table(tmp_path, *lines[:3]))
    assert (get_views_by_name(listed), listed.header.PatientID) == ({"0": "L-CC", "1": "L-MLO"}, "P_00016")
    assert any("Secondary Capture, such as scanned film" in note for note in listed.notes)
    assert "Secondary Capture, not a scanner's own" in unlisted.refusal


def test_images_table_row_of_other_patient_is_not_matched(tmp_path):
    save_stripped_images(tmp_path, ["20/1", "20/2"])
    table = write_images_table(tmp_path, "patient_id,image_id,laterality,view", "10,1,L,CC", "20,2,R,CC")
    assert [get_views_by_name(exam) for exam in read_exams(tmp_path, table)] == [{"2": "R-CC"}]


def test_exam_is_refused_when_images_table_lists_two_patients(tmp_path):
    save_stripped_images(tmp_path, ["10/1", "10/2"], PatientID="ANONYMOUS")
    (tmp_path / "images" / "10").rename(tmp_path / "all")
    table = write_images_table(tmp_path, "patient_id,file,view", "A,1,LCC", "B,2,RCC")
    assert [exam.refusal for exam in read_exams(tmp_path, table)] == [MULTIPLE_PATIENTS]


@pytest.mark.parametrize(("view", "expected"), [("RCC", "different sides"), ("LMLO", "different views")])
def test_image_is_excluded_when_images_table_contradicts_header(view, expected, tmp_path):
    save_dataset(make_image("L-CC"), tmp_path / "1.dcm")
    assert expected in read_exams(tmp_path, write_images_table(tmp_path, "file,view", f"1,{view}"))[0].refusal


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["file,side,view", "1,L,CC"], "row 2 matches both"),
        (["file,side,view", "10/1,L,CC", "10/1,R,CC"], "row 2 and row 3 differ"),
        (["patient_id,file,side,view", ",10/1,R,CC", "10,10/1,L,CC"], "row 3 and row 2 differ"),
        (["file,side,view", "10/1,X,CC"], "row 2: side 'X' is not a side"),
        (["file,side,view", "10/1,L,RCC"], "row 2 names both"),
        (["file,view,implant", "10/1,LCC,2"], "row 2: implant '2' is neither"),
        (["file,side,view", "7,L,CC"], "matches none of the files"),
        (["file,side", "10/1,L"], "no column view"),
    ],
)
def test_invalid_images_table_raises_error_that_locates_problem(lines, message, tmp_path):
    save_stripped_images(tmp_path, ["10/1", "20/1"])
    with pytest.raises(DicomAiError, match=message):
        find_studies([tmp_path], write_images_table(tmp_path, *lines))
