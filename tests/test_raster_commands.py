"""Tests that each command gives the same result for PNG files and arrays as for the DICOM files that they came from."""

import cv2
import numpy as np
import pytest
from PIL import Image
from pydicom import dcmread
from typer.testing import CliRunner

import dicom_ai
from dicom_ai.cohort.store import read_members
from dicom_ai.mammogram.find import build_study
from dicom_ai.mammogram.read import read_exam
from dicom_ai.mammogram.views import Side
from dicom_ai.phantom import make_study
from dicom_ai.phantom.spec import PHANTOM_INPUT_SPEC, Finding, Kind
from dicom_ai.settings.reading import ReadingSettings
from dicom_ai.tables.reading import read_table
from reports.settings import ResultKind
from scp.cli.app import app
from tests.commands import run_dicom_ai
from tests.reports.validators import find_errors, find_study_errors

SCORE_COLUMNS = ("left_malignant", "right_malignant")


@pytest.fixture(scope="module")
def study():
    return make_study(1, findings=[Finding(Side.LEFT, Kind.MASS, malignant=True)])


@pytest.fixture(scope="module")
def expected_scores(study):
    (row,) = dicom_ai.score(study.datasets, "phantom", precision="fp32")
    assert row["left_malignant"] > 0.8
    return [row[column] for column in SCORE_COLUMNS]


def export_arrays(study):
    """Return each view of `study` as an export has it: windowed, and in the stored orientation."""
    exam = read_exam(build_study(study.datasets), PHANTOM_INPUT_SPEC, ReadingSettings())
    return {image.view: image.placement.to_stored_orientation(image.pixels) for image in exam.images}


def export_pngs(directory, studies_by_patient, pixel_spacing=""):
    """Write each study as PNG files, and return a table that serves as both `--images` and `--labels`."""
    lines = ["patient_id,exam_id,image_id,laterality,view,pixel_spacing,cancer"]
    for patient_id, study in studies_by_patient.items():
        for view, pixels in export_arrays(study).items():
            Image.fromarray(pixels).save(directory / f"{patient_id}_{view}.png", compress_level=1)
            has_cancer = any(finding.side is view.side and finding.malignant for finding in study.findings)
            cells = patient_id, f"E{len(patient_id)}", view, view.side, view.projection, pixel_spacing, int(has_cancer)
            lines.append(",".join(map(str, cells)))
    (directory / "table.csv").write_text("\n".join(lines), encoding="utf-8")
    return directory / "table.csv"


def test_score_and_inspect_read_pngs(study, expected_scores, capsys, tmp_path):
    options = tmp_path, "--images", export_pngs(tmp_path, {"P1": study}), "--model", "phantom", "--output"
    assert "Images used: 4. Left out: 0." in run_dicom_ai(capsys, "inspect", *options, tmp_path / "sheet.png").text
    assert run_dicom_ai(capsys, "score", *options, tmp_path / "scores.csv", "--precision", "fp32").code == 0
    columns = read_table(tmp_path / "scores.csv").columns
    assert (columns["patient_id"], columns["accession_number"]) == (["P1"], ["E2"])
    assert [float(columns[column][0]) for column in SCORE_COLUMNS] == pytest.approx(expected_scores, abs=1e-4)


def test_score_reads_wrapped_arrays(study, expected_scores):
    arrays = export_arrays(study)
    datasets = [dicom_ai.wrap_array(pixels, view, "P1") for view, pixels in arrays.items()]
    (row,) = dicom_ai.score(datasets, "phantom", precision="fp32")
    assert [row[column] for column in SCORE_COLUMNS] == pytest.approx(expected_scores, abs=1e-4)
    with pytest.raises(dicom_ai.DicomAiError, match="wrap_array"):
        dicom_ai.score(list(arrays.values()), "phantom")


def test_enlarge_scores_coarse_images_as_if_user_had_resized_them(study, tmp_path):
    datasets, resized_datasets = [], []
    for view, pixels in export_arrays(study).items():
        coarse = cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        resized = cv2.resize(coarse, None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC)
        datasets.append(dicom_ai.wrap_array(coarse, view, "P1", pixel_spacing_mm=1.4))
        resized_datasets.append(dicom_ai.wrap_array(resized, view, "P1", pixel_spacing_mm=0.7))
    (tmp_path / "settings.toml").write_text('[[devices]]\nmodel = "raster"\nenlarge = true')
    (refused,) = dicom_ai.score(datasets, "phantom")
    (enlarged,) = dicom_ai.score(datasets, "phantom", settings=tmp_path / "settings.toml")
    assert "too coarse" in refused["reason"]
    (expected,) = dicom_ai.score(resized_datasets, "phantom")
    assert all(enlarged[column] == pytest.approx(expected[column], rel=0.01) for column in SCORE_COLUMNS)
    assert "enlarged from pixels of 1.4 mm" in enlarged["notes"]
    assert enlarged["model_hash"] != refused["model_hash"]


@pytest.mark.parametrize(("patient_id", "pixel_spacing"), [("P1", ""), ("Zoë", "0.7")])
def test_analyze_writes_valid_results_with_their_source_images(patient_id, pixel_spacing, study, tmp_path):
    table, output = export_pngs(tmp_path, {patient_id: study}, pixel_spacing), tmp_path / "results"
    options = "--images", table, "--model", "phantom", "--output", output, "--results", ",".join(ResultKind)
    assert CliRunner().invoke(app, ["analyze", *map(str, (tmp_path, *options))]).exit_code == 0
    image_paths = sorted(output.glob("*/image-*.dcm"))
    result_paths = sorted(set(output.glob("*/*.dcm")) - set(image_paths))
    images, results = list(map(dcmread, image_paths)), list(map(dcmread, result_paths))
    elements = [element for result in results for element in result.iterall()]
    referenced_uids = {element.value for element in elements if element.keyword == "ReferencedSOPInstanceUID"}
    assert sorted(image.SeriesDescription for image in images) == ["L-CC", "L-MLO", "R-CC", "R-MLO"]
    assert referenced_uids - {result.SOPInstanceUID for result in results} == {image.SOPInstanceUID for image in images}
    identities = {(dataset.PatientID, dataset.StudyInstanceUID) for dataset in images + results}
    assert identities == {(patient_id, image_paths[0].parent.name)}
    arrays = export_arrays(study)
    assert all(
        np.array_equal(image.pixel_array, arrays[f"{image.ImageLaterality}-{image.ViewPosition}"]) for image in images
    )
    assert find_errors("dciodvfy", image_paths[0]) + find_study_errors(image_paths, result_paths) == []


def test_cohort_build_reads_pngs(study, capsys, tmp_path):
    table = export_pngs(tmp_path, {"A": study, "BB": make_study(2, findings=[])})
    options = "--images", table, "--labels", table, "--model", "phantom", "--output", tmp_path / "cohort"
    result = run_dicom_ai(capsys, "cohort", "build", tmp_path, *options)
    assert result.code == 0, result.text
    members = read_members(tmp_path / "cohort")
    assert {member.patient_id: member.malignant.left for member in members} == {"A": True, "BB": False}
    assert all((tmp_path / "cohort" / member.prepared_file).is_file() for member in members)
