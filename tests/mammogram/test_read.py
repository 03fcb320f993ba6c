from dataclasses import replace

import numpy as np
import pytest
from pydicom import uid

from dicom_ai.analyser import Analyser
from dicom_ai.mammogram.find import build_study
from dicom_ai.mammogram.header_scan import MAX_IMAGES
from dicom_ai.mammogram.read import StudyReader
from dicom_ai.mammogram.view_selection import IMPLANTS, MULTIPLE_PATIENTS
from dicom_ai.models.common.config import NYU_INPUT_NEEDS
from dicom_ai.settings.reading import ReadingSettings
from dicom_ai.training.phantom import GEOMETRY
from tests.mammogram.images import (
    INPUT_SPEC,
    get_exclusion_reason,
    make_breast,
    make_code_item,
    make_four_views,
    make_image,
    read_image,
    read_sources,
    save_dataset,
)


def test_images_are_sorted_by_view_then_time():
    repeats = [
        make_image(
            stored=make_breast() // (index + 2),
            AcquisitionDate="20260105",
            AcquisitionTime=time,
            SOPInstanceUID=f"2.25.{index}",
        )
        for index, time in enumerate(["0945", "0930", "0931"])
    ]
    exam = read_sources(*make_four_views()[:0:-1], *repeats[::-1])
    assert [image.view for image in exam.images] == ["L-CC"] * 3 + ["R-CC", "L-MLO", "R-MLO"]
    assert [image.header.SOPInstanceUID for image in exam.images[:3]] == ["2.25.1", "2.25.2", "2.25.0"]
    assert exam.complete


def test_intact_lossless_duplicate_is_preferred():
    lossy = make_image(stored=make_breast() // 2, SOPInstanceUID="2.25.7", LossyImageCompression="01")
    truncated = make_image(SOPInstanceUID="2.25.7", PixelData=bytes(100))
    exam = read_sources(lossy, truncated, make_image(SOPInstanceUID="2.25.7"), make_image(SOPInstanceUID="2.25.8"))
    assert [image.pixels.max() for image in exam.images] == [make_breast().max()]
    assert sorted(entry.reason.split()[0] for entry in exam.left_out) == ["duplicate", "duplicate", "truncated"]


def test_corrupt_image_does_not_affect_other_images():
    exam = read_sources(make_image(PixelData=bytes(100)), *make_four_views()[1:])
    assert (len(exam.images), exam.refusal, exam.left_out[0].view) == (3, None, "L-CC")


@pytest.mark.parametrize(
    "other",
    [
        {"PatientID": "P2"},
        {"PatientID": "P2", "SOPClassUID": uid.SecondaryCaptureImageStorage},
        {"PatientID": "", "PatientName": "Phantom^02"},
        {"PatientName": "Phantom^02"},
        {"IssuerOfPatientID": "South"},
        {"PatientBirthDate": "19700101"},
    ],
)
def test_exam_is_refused_when_patients_differ(other):
    patient = {"PatientName": "Phantom^01", "IssuerOfPatientID": "North", "PatientBirthDate": "19640312"}
    images = [*make_four_views(**patient), make_image(**patient | other)]
    for exam in (read_sources(*images), StudyReader(build_study(images)).read_refused_exam("another reason")):
        assert (exam.refusal, exam.header, exam.images) == (MULTIPLE_PATIENTS, None, ())


@pytest.mark.parametrize(
    "attributes",
    [{"PatientName": "PHANTOM^01^X^^"}, {"PatientID": "", "PatientName": None}, {"PatientBirthDate": "19640312"}],
)
def test_reformatted_or_absent_patient_details_count_as_one_patient(attributes):
    exam = read_sources(make_image(**attributes), *make_four_views(PatientName="Phantom^01")[1:])
    assert exam.complete
    assert exam.header.PatientID == "P1"


@pytest.mark.parametrize(
    "attributes",
    [
        {"BreastImplantPresent": "YES"},
        {"ViewPosition": "CCID"},
        {
            "ViewCodeSequence": [
                make_code_item("R-10242", "SRT", ViewModifierCodeSequence=[make_code_item("R-102D5", "SRT")])
            ]
        },
    ],
)
def test_exam_is_refused_when_any_image_indicates_implant(attributes):
    exam = read_sources(*make_four_views(), make_image(**attributes))
    assert (exam.refusal, exam.header.PatientID, len(exam.left_out)) == (IMPLANTS, "P1", 5)


def test_exam_is_refused_when_empty_or_too_large():
    assert read_sources(make_image(ViewPosition="ML")).refusal == "no usable image (not a standard view: ML)"
    assert read_sources().refusal == "no usable image"
    assert "over 64 standard views" in read_sources(*[make_image()] * (MAX_IMAGES + 1)).refusal
    assert "pixels in them" in read_sources(*[make_image(Rows=10_000, Columns=10_000)] * 11).refusal
    assert StudyReader(build_study(make_four_views())).read_refused_exam("it crashed").refusal == "it crashed"


@pytest.mark.parametrize(
    ("spacing", "expected"),
    [([0.8, 0.8], "pixels of 0.8 mm"), (None, "260 pixels"), ([0, 0], "260 pixels"), ([0.07, 0.07], "260 pixels")],
)
def test_low_resolution_image_is_excluded_by_pitch_or_size(spacing, expected):
    assert f"too coarse: {expected}" in get_exclusion_reason(
        make_image(ImagerPixelSpacing=spacing), input_spec=NYU_INPUT_NEEDS
    )


@pytest.mark.parametrize(
    ("attributes", "note"),
    [
        ({}, None),
        ({"stored": make_breast(640), "ImagerPixelSpacing": [0.3, 0.3]}, None),
        ({"stored": make_breast(640)}, "pixels of 1.6 mm, but was trained on 0.5 to 1 mm"),
        ({"Manufacturer": "Sample Imaging"}, "this manufacturer (Sample Imaging)"),
        ({"Manufacturer": ""}, "names no manufacturer"),
        ({"Laterality": "R"}, "the other side"),
        ({"ViewCodeSequence": [make_code_item("399162004")], "ViewPosition": "MLO"}, "ViewPosition differs"),
        ({"DetectorType": "FILM"}, "scanned from film"),
        ({"ConversionType": "DF"}, "scanned from film"),
        ({"AcquisitionDeviceProcessingDescription": "R MAMMOGRAPHY,CC"}, "the other side"),
        ({"PartialView": "YES"}, "part of the breast"),
    ],
)
def test_image_notes_match_header(attributes, note):
    notes = read_image(make_image(**{"Manufacturer": "HOLOGIC"} | attributes)).notes
    assert [note in actual_note for actual_note in notes] == ([True] if note else [])


def test_note_lists_views_unless_all_images_have_it():
    common_note, partial_view_note = read_sources(
        make_image(), make_image("R-MLO", make_breast(seed=1)[:, ::-1], PartialView="YES")
    ).notes
    assert common_note.startswith("The model")
    assert partial_view_note.startswith("R-MLO: ")


def test_breast_narrower_than_patch_is_scored(tiny_model):
    narrow = np.zeros((400, 200))
    narrow[100:300, :25] = np.random.default_rng(0).uniform(2000, 3000, (200, 25))
    analysis = Analyser(tiny_model).analyse(build_study([make_image(stored=narrow)]))
    assert analysis.images[0].breast.shape[1] < GEOMETRY.patch
    assert 0 < analysis.score.malignant < 1


def test_study_reader_reads_files_once_for_all_models(tmp_path):
    files = [
        save_dataset(dataset, tmp_path / f"{index}.dcm")
        for index, dataset in enumerate([*make_four_views(), make_image(PixelData=bytes(100))])
    ]
    reader = StudyReader(build_study(files))
    first = reader.read_exam(INPUT_SPEC, ReadingSettings())
    for file in files:
        file.unlink()
    assert reader.read_exam(replace(INPUT_SPEC), ReadingSettings()) is first
    smaller = reader.read_exam(replace(INPUT_SPEC, max_rows=200, working_rows=130), ReadingSettings())
    assert [(image.path, image.pixels.shape) for image in smaller.images] == [(file, (130, 100)) for file in files[:4]]
    assert smaller.left_out[0].reason == first.left_out[0].reason
