from pathlib import Path

import numpy as np
from pydicom import dcmread

from dicom_ai.mammogram.views import Side
from dicom_ai.phantom import make_study
from dicom_ai.tables.reading import read_table
from tests.commands import run_dicom_ai

SAMPLES = Path(__file__).parents[2] / "sample_studies"


def list_dicom_files(directory):
    return sorted(path.relative_to(directory) for path in directory.rglob("*.dcm"))


def test_committed_samples_match_generated_samples(tmp_path, capsys):
    assert run_dicom_ai(capsys, "phantom", "samples", "--output", tmp_path).code == 0
    assert list_dicom_files(tmp_path) == list_dicom_files(SAMPLES)
    assert sum(path.stat().st_size for path in SAMPLES.rglob("*")) < 10_000_000

    presentations = set()
    for name in list_dicom_files(SAMPLES):
        generated, committed = dcmread(tmp_path / name), dcmread(SAMPLES / name)
        # CPUs round differently, which can also move a pixel across the skin line.
        assert (np.abs(generated.pixel_array.astype(int) - committed.pixel_array) > 1).sum() < 10
        del generated.PixelData, committed.PixelData
        assert generated == committed
        presentations.add((committed.PhotometricInterpretation, committed.get("VOILUTFunction")))
    assert ("MONOCHROME1", "SIGMOID") in presentations


def test_cohort_labels_match_lesions_and_shuffled_labels_are_permutation(tmp_path, capsys):
    assert run_dicom_ai(capsys, "phantom", "cohort", "--output", tmp_path, "--exams", 8, "--vendor", "table").code == 0
    labels, shuffled = (read_table(tmp_path / name).columns for name in ("labels.csv", "shuffled_labels.csv"))
    assert (
        labels["patient_id"] == shuffled["patient_id"] == sorted(path.name for path in (tmp_path / "images").iterdir())
    )
    for row, patient in enumerate(labels["patient_id"]):
        image = dcmread(tmp_path / "images" / patient / "L-CC.dcm")
        assert (image.PatientID, image.Manufacturer) == (patient, "Phantom Table")
        lesions = make_study(int(patient.removeprefix("PHANTOM-"))).lesions
        for side in Side:
            kinds = {"malignant" if lesion.malignant else "benign" for lesion in lesions if lesion.view.side is side}
            assert kinds == {
                outcome for outcome in ("malignant", "benign") if labels[f"{side.name.lower()}_{outcome}"][row] == "1"
            }

    rows, shuffled_rows = (list(zip(*list(table.values())[1:], strict=True)) for table in (labels, shuffled))
    assert rows != shuffled_rows and sorted(rows) == sorted(shuffled_rows)


def test_cohort_command_rejects_non_empty_directory(tmp_path, capsys):
    (tmp_path / "labels.csv").write_text("mine")
    outcome = run_dicom_ai(capsys, "phantom", "cohort", "--output", tmp_path)
    assert outcome.code == 1 and "is not empty" in outcome.text
    assert (tmp_path / "labels.csv").read_text() == "mine"
