import subprocess

import numpy as np
from PIL import Image
from pydicom import dcmread

from dicom_ai.mammogram.find import build_study
from dicom_ai.mammogram.read import read_exam
from dicom_ai.mammogram.views import View
from dicom_ai.models.common.devices import describe_device, select_device
from dicom_ai.models.common.self_test import save_precision_check
from dicom_ai.models.download import compute_blob_id
from dicom_ai.models.installing import import_model
from dicom_ai.models.nyu import published
from dicom_ai.models.nyu.published import get_sample_path
from dicom_ai.models.protocol import ImportRequest
from dicom_ai.phantom import make_study
from dicom_ai.settings.options import Device, Precision
from dicom_ai.settings.reading import ReadingSettings
from scp.demo import run_demo
from tests.inference.tissue_model import install_tissue_model
from tests.models.mirror import serve_mirror
from tests.models.nyu.standins import get_full_size_checkpoints
from tests.models.reference import read_facing_right
from tests.scp.harness import COMMAND, run_command

RESULT_IMAGE_NAMES = ["summary", *(f"overlay_{view}" for view in View)]


def run_demo_command(directory, *options):
    return subprocess.run([*COMMAND, "demo", *options], cwd=directory, capture_output=True, text=True)


def test_demo_prints_correct_scores_and_writes_results_with_previews(tmp_path, home):
    process = run_demo_command(tmp_path)
    assert process.returncode == 0, process.stderr
    assert "Not for diagnosis" in process.stdout and "demonstration model" in process.stdout
    assert not any(home.iterdir())

    expected_scores = {"left_cancer": [1, 0], "right_cancer_left_benign": [0, 1], "normal": [0, 0]}  # left, then right
    rows = [line.split() for line in process.stdout.splitlines() if line.startswith(tuple(expected_scores))]
    assert {name: [round(float(score)) for score in scores[:2]] for name, *scores in rows} == expected_scores

    for name in expected_scores:
        directory = tmp_path / "demo_results" / "phantom" / name
        assert dcmread(directory / "report.dcm").StudyInstanceUID == dcmread(directory / "L-CC.dcm").StudyInstanceUID
        for image_name in RESULT_IMAGE_NAMES:
            result = dcmread(directory / f"{image_name}.dcm")
            assert "demonstration model" in result.ImageComments.lower()
            assert np.array_equal(Image.open(directory / f"{image_name}.png"), result.pixel_array)
        for view in View:
            (source,) = dcmread(directory / f"overlay_{view}.dcm").SourceImageSequence
            assert source.ReferencedSOPInstanceUID == dcmread(directory / f"{view}.dcm").SOPInstanceUID


def test_demo_sends_nyu_pixel_values_unchanged_when_the_model_is_not_the_phantom(tmp_path, tiny_model, monkeypatch):
    source_images = {view: image.pixel_array * 16 for view, image in zip(View, make_study(9).datasets, strict=True)}
    for view, pixel_array in source_images.items():
        path = tmp_path / get_sample_path(1, view)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixel_array).save(path)
        monkeypatch.setitem(published.BLOB_IDS, get_sample_path(1, view), compute_blob_id(path.read_bytes()))

    ((directory, row),) = run_demo(str(tiny_model), tmp_path / "out", Precision.FAST, Device.CPU, tmp_path).items()
    assert (row["patient_id"], row["status"], row["method"]) == ("NYU-1", "scored", "four-view")
    assert all((directory / f"{image_name}.png").is_file() for image_name in RESULT_IMAGE_NAMES)
    for view, pixel_array in source_images.items():
        assert np.array_equal(dcmread(directory / f"{view}.dcm").pixel_array, pixel_array)


def test_demo_prints_not_assessed_when_the_model_has_no_malignant_score(tmp_path, monkeypatch):
    install_tissue_model(monkeypatch, tmp_path / "weights")
    monkeypatch.setattr("scp.demo.load_sample_study", lambda samples: make_study(9).datasets)
    output = " ".join(run_command("demo", "--model", "tissue", "--output", tmp_path / "out").split())
    assert "nyu_sample_1 not assessed not assessed MALIGNANCY NOT ASSESSED" in output
    assert (tmp_path / "out" / "tissue" / "nyu_sample_1" / "summary.png").is_file()


def test_demo_suggests_fetch_when_the_model_is_not_installed(tmp_path):
    process = run_demo_command(tmp_path, "--model", "nyu2")
    assert process.returncode == 1 and "dicom-ai models fetch" in process.stderr
    assert not any(tmp_path.iterdir())


def test_demo_preserves_real_nyu_images_for_the_full_size_model(shared, tmp_path, monkeypatch):
    source_images = {view: shared / "exams" / f"nyu_1_{view.side}_CC.png" for view in (View.L_CC, View.R_CC)}
    for view, source_image in source_images.items():
        (path := tmp_path / get_sample_path(1, view)).parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(source_image)
    bundle = import_model(ImportRequest(get_full_size_checkpoints(), "standin")).bundle
    hardware = describe_device(select_device("auto"))
    save_precision_check(bundle.manifest, hardware, agrees=True)  # skips the self-test, which has its own tests
    with serve_mirror(tmp_path) as server:
        monkeypatch.setenv("DICOM_AI_NYU_SOURCE", server.address)
        process = run_demo_command(tmp_path, "--model", "standin")
    assert process.returncode == 0, process.stderr
    assert "Continuing without the L-MLO view" in process.stderr and "unverified weights" in process.stdout

    directory = tmp_path / "demo_results" / "standin" / "nyu_sample_1"
    assert all((directory / f"overlay_{view}.png").is_file() for view in source_images)
    exam = read_exam(
        build_study([directory / f"{view}.dcm" for view in source_images]), bundle.manifest.input, ReadingSettings()
    )
    assert len(exam.images) == 2
    for image in exam.images:
        source_image = read_facing_right(source_images[image.view], image.view)
        assert source_image.max() > 2**15
        assert np.corrcoef(image.pixels.ravel(), source_image.ravel())[0, 1] >= 0.999
