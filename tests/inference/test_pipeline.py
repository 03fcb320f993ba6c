import csv
import subprocess
import sys

import numpy as np
import pytest

from dicom_ai.errors import DicomAiError
from dicom_ai.inference import pipeline, score
from dicom_ai.models.nyu.config import OneImageForm
from dicom_ai.outputs import STANDARD_COLUMNS
from dicom_ai.phantom import make_study
from tests.commands import run_dicom_ai
from tests.models.nyu.standins import replace_architecture, write_random_bundle


@pytest.fixture
def images(tmp_path):
    for seed in range(3):
        make_study(seed).save(tmp_path / "images" / str(seed))
    return tmp_path / "images"


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_score_command_writes_one_row_per_study_with_reason_when_not_scored(images, tiny_model, tmp_path, capsys):
    implants = make_study(3)
    for dataset in implants.datasets:
        dataset.BreastImplantPresent, dataset.PatientID = "YES", "=1+1"
    implants.save(images / "3")
    outcome = run_dicom_ai(capsys, "score", images, "--model", tiny_model, "--output", tmp_path / "new" / "scores.csv")
    rows = read_rows(tmp_path / "new" / "scores.csv")
    assert outcome.code == 0
    assert "Scored 3 of 4" in outcome.text
    assert tuple(rows[0]) == STANDARD_COLUMNS
    assert [row["status"] for row in rows] == ["scored"] * 3 + ["not_scored"]
    assert (rows[3]["patient_id"], rows[3]["malignant"], "implants" in rows[3]["reason"]) == ("'=1+1", "", True)
    assert all("unverified weights" in row["notice"] and "Research use only" in row["notice"] for row in rows)
    assert all(row["malignant"] == max(row["left_malignant"], row["right_malignant"], key=float) for row in rows[:3])


def test_score_is_equal_for_files_and_datasets_in_any_order(images, tiny_model):
    assert score(images, tiny_model)[2:] == score(make_study(2).datasets[::-1], tiny_model)


def test_breast_score_is_mean_of_images_when_views_are_missing(tiny_model):
    left_cc, _, left_mlo, _ = make_study(0).datasets
    (both,), (cc,), (mlo,) = (score(views, tiny_model) for views in ([left_cc, left_mlo], left_cc, left_mlo))
    assert (both["method"], both["right_malignant"]) == ("one-image", None)
    assert both["left_malignant"] == pytest.approx(np.mean([cc["malignant"], mlo["malignant"]]), abs=2e-6)
    assert "one-image model" in both["notes"]


def test_notes_count_images_excluded_for_same_reason(tiny_model):
    datasets = make_study(0).datasets
    for dataset in datasets[2:]:
        dataset.ImageType = ["DERIVED", "PRIMARY", "TOMOSYNTHESIS", "GENERATED_2D"]
    assert "Left out (2 images): synthetic 2D" in score(datasets, tiny_model)[0]["notes"]


def test_reason_names_missing_view_when_model_has_no_one_image_form(tiny_model, tmp_path):
    write_random_bundle(tmp_path, config=replace_architecture(one_image=OneImageForm.NONE))
    datasets = make_study(0).datasets
    datasets[1].PixelData = bytes(len(datasets[1].PixelData))
    (row,) = score(datasets, tmp_path)
    assert row["status"] == "not_scored"
    assert all(fragment in row["reason"] for fragment in ("R-CC", "no one-image form", "blank"))


def test_interrupted_run_resumes_and_rescores_only_changed_studies(images, tiny_model, tmp_path, capsys, monkeypatch):
    command, scored_patients, build_score_row = (
        ["score", images, "--model", tiny_model, "--output", tmp_path / "s.csv"],
        [],
        pipeline.build_score_row,
    )

    def interrupt_third_study(analysis):
        scored_patients.append(analysis.exam.header.PatientID)
        if len(scored_patients) == 3:
            raise KeyboardInterrupt
        return build_score_row(analysis)

    monkeypatch.setattr(pipeline, "build_score_row", interrupt_third_study)
    assert run_dicom_ai(capsys, *command).code == 130
    assert not (tmp_path / "s.csv").exists()
    with (tmp_path / "s.csv.unfinished").open("a") as journal:
        journal.write('\n["cut off')
    (images / "1" / "R-CC.dcm").unlink()
    assert run_dicom_ai(capsys, *command).code == 0
    assert scored_patients[3:] == scored_patients[1:3]
    assert [row["method"] for row in read_rows(tmp_path / "s.csv")] == ["four-view", "one-image", "four-view"]
    assert not (tmp_path / "s.csv.unfinished").exists()


def test_score_command_refuses_to_overwrite_other_file(images, tiny_model, tmp_path, capsys):
    (labels := tmp_path / "labels.csv").write_text("patient_id,cancer\n1,0\n")
    assert run_dicom_ai(capsys, "score", images, "--model", tiny_model, "--output", labels).code == 1
    assert labels.read_text() == "patient_id,cancer\n1,0\n"


def test_score_errors_name_invalid_argument(images, tiny_model, tmp_path, capsys):
    output = ["--output", tmp_path / "s.csv"]
    (tmp_path / "empty").mkdir()
    assert "models fetch" in run_dicom_ai(capsys, "score", images, *output).text
    assert "no model 'typo'" in run_dicom_ai(capsys, "score", images, "--model", "typo", *output).text
    assert "no DICOM files" in run_dicom_ai(capsys, "score", tmp_path / "empty", "--model", tiny_model, *output).text
    with pytest.raises(DicomAiError, match="not both"):
        score([images, *make_study(0).datasets], tiny_model)
    with pytest.raises(DicomAiError, match="nothing to score"):
        score([], tiny_model)
    with pytest.raises(DicomAiError, match="one of fast, fp32, not 'fp16'"):
        score(images, tiny_model, precision="fp16")
    with pytest.raises(DicomAiError, match="one of auto, cpu, cuda, not 'gpu'"):
        score(images, tiny_model, device="gpu")


@pytest.mark.parametrize("module", ["dicom_ai.cli.app", "scp.cli.app"])
def test_cli_app_imports_no_heavy_library(module):
    heavy_modules = "{'torch', 'numpy', 'pydicom', 'pandas', 'cv2'}"
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"import sys, {module}; print({heavy_modules} & set(sys.modules))"]
    )
    assert loaded.strip() == b"set()"
