"""Tests that independent validators find no error in any kind of result."""

import numpy as np
import pytest
from highdicom.sr import CodedConcept
from PIL import Image
from pydicom import dcmread
from pydicom.sr.codedict import codes

from dicom_ai.phantom import Vendor
from reports.build import build_results
from reports.settings import ResultKind
from tests.reports.analyses import (
    CALIBRATED_MODEL,
    MODEL_WITHOUT_MAPS,
    analyse_images,
    analyse_partial_exam,
    analyse_refused_exam,
    build_datasets,
    create_phantom,
    edit_headers,
    replace_scores,
)
from tests.reports.validators import find_errors, find_study_errors, find_template_errors, save_results

IDENTITY_KEYWORDS = (
    "PatientName PatientSex StudyID StudyTime AccessionNumber ReferringPhysicianName Manufacturer PatientAge"
)
DISPLAY_KEYWORDS = "PatientOrientation ImagerPixelSpacing WindowCenter WindowWidth WindowCenterWidthExplanation"
DATE_KEYWORDS = "StudyDate ContentDate AcquisitionDate"
STUDIES = {
    **{str(vendor): lambda vendor=vendor: create_phantom(vendor=vendor).datasets for vendor in Vendor},
    "one breast": lambda: create_phantom().datasets[::2],
    "sparse": lambda: edit_headers(
        create_phantom(), PatientBirthDate="00000000", **dict.fromkeys(IDENTITY_KEYWORDS.split())
    ),
    "bare": lambda: edit_headers(create_phantom(), **dict.fromkeys(f"{DISPLAY_KEYWORDS} {DATE_KEYWORDS}".split())),
    "latin": lambda: edit_headers(create_phantom(), SpecificCharacterSet="ISO 2022 IR 100", PatientName="Phantôm^Zoë"),
    "japanese": lambda: edit_headers(
        create_phantom(), SpecificCharacterSet=["", "ISO 2022 IR 87"], PatientName="Mokei=模型^一"
    ),
    "implants": lambda: edit_headers(create_phantom(), BreastImplantPresent="YES"),
    "nothing usable": lambda: edit_headers(create_phantom(), PresentationIntentType="FOR PROCESSING"),
}


def save_sources(datasets, directory):
    paths = [directory / f"source-{index}.dcm" for index in range(len(datasets))]
    for dataset, path in zip(datasets, paths, strict=True):
        dataset.save_as(path, enforce_file_format=True)
    return paths


@pytest.mark.parametrize("name", STUDIES)
def test_all_result_kinds_are_valid(name, tmp_path):
    sources = save_sources(STUDIES[name](), tmp_path)
    results = build_results(analyse_images(sources, model=CALIBRATED_MODEL), list(ResultKind))
    assert len(results) >= 3
    assert find_study_errors(sources, save_results(results, tmp_path)) == []


@pytest.mark.parametrize("model", [CALIBRATED_MODEL, MODEL_WITHOUT_MAPS], ids=["heatmaps", "no heatmaps"])
def test_replacing_results_are_valid(model, results, tmp_path):
    sources = save_sources(create_phantom().datasets, tmp_path)
    replacements = build_results(
        analyse_images(sources, model=model), list(ResultKind), replaces=[result.reference for result in results]
    )
    assert find_study_errors(sources, save_results(replacements, tmp_path)) == []


def test_results_add_no_errors_when_name_contains_backslash_byte(tmp_path):
    """dciodvfy splits the name at a byte of its second ideograph."""
    sources = save_sources(
        edit_headers(create_phantom(), SpecificCharacterSet=["", "ISO 2022 IR 87"], PatientName="Mihon=見本"), tmp_path
    )
    results = save_results(build_results(analyse_images(sources), list(ResultKind)), tmp_path)
    assert {line.partition(": ")[2] for line in find_study_errors(sources, results)} <= set(
        find_errors("dciodvfy", sources[0])
    )
    assert {str(dcmread(path).PatientName) for path in (*sources, *results)} == {"Mihon=見本"}


def test_results_are_valid_when_sources_lack_uids(tmp_path):
    analysis = analyse_images(
        edit_headers(create_phantom(), SOPClassUID=None, SeriesInstanceUID=None, SOPInstanceUID=None)
    )
    paths = save_results(build_results(analysis, list(ResultKind)), tmp_path)
    assert len(paths) == 15
    assert [line for path in paths for line in find_errors("dciodvfy", path)] == []


@pytest.mark.filterwarnings("ignore:Invalid value for VR")
@pytest.mark.parametrize(("source_values", "expected"), [(("W", "54"), ("F", "054Y")), (("unknown", "n/a"), ("", ""))])
def test_malformed_sex_and_age_are_normalised(source_values, expected, tmp_path):
    analysis = analyse_images(edit_headers(create_phantom(), PatientSex=source_values[0], PatientAge=source_values[1]))
    paths = save_results(build_results(analysis, list(ResultKind)), tmp_path)
    assert {(dcmread(path).PatientSex, dcmread(path).PatientAge) for path in paths} == {expected}
    assert [line for path in paths for line in find_errors("dciodvfy", path)] == []


def test_validators_detect_injected_errors(analysis, tmp_path):
    [report] = build_datasets(analysis, ResultKind.REPORT)
    del report.CompletionFlag
    report.PatientID = "another"
    report.save_as(path := tmp_path / "report.dcm")
    error_lines = find_study_errors(save_sources(create_phantom().datasets, tmp_path), [path])
    assert any("CompletionFlag" in line for line in error_lines)
    assert any("PatientID" in line for line in error_lines)


@pytest.mark.parametrize(("kind", "template"), [(ResultKind.REPORT, 1500), (ResultKind.CAD, 4000)])
@pytest.mark.parametrize("exam", ["scored", "partial", "flagged partial", "not analysed"])
def test_reports_follow_their_templates(analysis, kind, template, exam, tmp_path):
    [document] = build_datasets(
        {
            "scored": lambda: analysis,
            "partial": analyse_partial_exam,
            "flagged partial": lambda: replace_scores(analyse_partial_exam(CALIBRATED_MODEL), right=0.9),
            "not analysed": analyse_refused_exam,
        }[exam](),
        kind,
    )
    if kind is ResultKind.REPORT and exam == "not analysed":
        # CID 7021 may be extended, but PixelMed does not validate a document with a private title.
        document.ConceptNameCodeSequence = [CodedConcept.from_code(codes.DCM.ImagingMeasurementReport)]
    document.save_as(path := tmp_path / "document.dcm")
    assert find_template_errors(path, template) == []


@pytest.mark.parametrize("vendor", Vendor)
def test_presentation_state_keeps_window_and_polarity_in_dcmtk(vendor, tmp_path):
    [source] = save_sources(create_phantom(vendor=vendor).datasets[:1], tmp_path)
    analysis = analyse_images([source])
    [state] = save_results(build_results(analysis, [ResultKind.PRESENTATION_STATE]), tmp_path)
    assert find_errors("dcmpschk", state) == []
    assert find_errors("dcmp2pgm", "-p", state, source, tmp_path / "shown.pgm") == []
    rendered, display = np.asarray(Image.open(tmp_path / "shown.pgm")), analysis.exam.images[0].display
    assert np.corrcoef(rendered[display > 0], display[display > 0])[0, 1] > 0.99
    assert abs(rendered[display > 0].mean() - display[display > 0].mean()) < 8
