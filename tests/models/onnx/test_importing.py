import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from dicom_ai import DicomAiError, score
from dicom_ai.mammogram.views import View
from dicom_ai.models.bundle import get_models_directory
from dicom_ai.models.common.self_test import create_test_exam
from dicom_ai.models.onnx.config import OnnxInput, OnnxOutput
from dicom_ai.models.onnx.preprocessing import frame_exam
from dicom_ai.phantom import make_study
from dicom_ai.phantom.spec import PHANTOM_INPUT_SPEC
from tests.commands import run_dicom_ai
from tests.models.onnx.graphs import DESCRIPTION, GRAPH, write_onnx

onnx_model = pytest.importorskip("dicom_ai.models.onnx.model")

SCORE = 'output = "logits"\nindex = 1\nactivation = "sigmoid"'
MAP = 'output = "saliency"\nindex = 1\nactivation = "sigmoid"'


def run_import(capsys, directory, name="mine"):
    return run_dicom_ai(capsys, "models", "import", directory, "--name", name)


@pytest.mark.parametrize(
    ("valid_text", "invalid_text", "expected_message"),
    [
        ("rows = 256\ncolumns = 160", "rows = 160\ncolumns = 256", "shape ('n', 1, 256, 160), but [input] gives"),
        ("rows = 256", "rows = 256\nchannels = 3", "but [input] gives (1, 3, 256, 160)"),
        ("rows = 256", "rows = true", "input.rows"),
        ('scaling = "0-1"', "", "input.scaling: Field required"),
        ('scaling = "0-1"', 'scaling = "0-255"', "is 1 on each of 4 different images"),
        ('scaling = "0-1"', 'scaling = "0-1"\ndivide = [1, 2]', "one for each channel"),
        ('crop = "breast"', 'crop = "breast"\nlicence = "x"', "keys go above its first table"),
        (SCORE, SCORE.replace("logits", "score"), "The model has: logits, chances, saliency"),
        (SCORE, SCORE.replace("index = 1\n", ""), "has 2 classes. Select one"),
        (SCORE, SCORE.replace("1", "2"), "from 0 to 1"),
        (SCORE, SCORE.replace("sigmoid", "none"), "needs an activation"),
        (SCORE, SCORE.replace("sigmoid", "peak"), "is for a map"),
        (SCORE, SCORE.replace("logits", "chances"), "already includes an activation"),
        (SCORE, MAP, "holds no scores"),
        (SCORE, f"{SCORE}\n[benign]\n{SCORE}", "name the same value"),
        (MAP, SCORE, "A map has"),
        (MAP, MAP.replace("sigmoid", "none"), "needs an activation"),
        ("[map]", "[map", "is not TOML"),
    ],
)
def test_import_rejects_invalid_description_with_cause(tmp_path, capsys, valid_text, invalid_text, expected_message):
    outcome = run_import(capsys, write_onnx(tmp_path, DESCRIPTION.replace(valid_text, invalid_text)))
    assert outcome.code == 1 and expected_message in outcome.text and "model.toml" in outcome.text
    assert not get_models_directory().exists()


def test_import_requires_activation_when_logit_is_in_unit_interval_by_chance(tmp_path, capsys):
    negative_of_mean = SCORE.replace("index = 1", "index = 0").replace("sigmoid", "none")
    description = DESCRIPTION.replace(SCORE, negative_of_mean).replace('"0-1"', '"0-1"\nsubtract = [1]')
    assert "needs an activation" in run_import(capsys, write_onnx(tmp_path, description)).text


def test_import_ignores_undescribed_outputs_and_hidden_files(tmp_path, capsys):
    graph = GRAPH.replace("float[n, 2] chances", "string name").replace(
        "chances = Softmax(logits)", 'name = Constant <value = string {{"spots"}}> ()'
    )
    (write_onnx(tmp_path, graph=graph) / "._spots.onnx").write_bytes(b"Mac OS X")
    assert run_import(capsys, tmp_path).code == 0


def test_decode_score_clips_only_rounding_errors():
    output_config = OnnxOutput(output="score", activation="none")
    assert [onnx_model.decode_score(np.float32([value]), output_config) for value in (1.0000001, -1e-7, 1.5)] == [
        1,
        0,
        1.5,
    ]


@pytest.mark.parametrize("working_rows", ["", "working_rows = 8192"])
def test_crop_scales_with_image_when_it_is_below_working_size(tmp_path, capsys, working_rows):
    """No image here is downscaled, so the working size must not change the score."""
    run_import(capsys, write_onnx(tmp_path / "a"), "fitting")
    run_import(capsys, write_onnx(tmp_path / "b", DESCRIPTION.replace("working_rows = 416", working_rows)), "larger")
    fitting, larger = score(make_study(0, rows=416).datasets, ["fitting", "larger"])
    assert fitting["status"] == "scored" and larger["malignant"] == fitting["malignant"]


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_session_fails_when_requested_gpu_is_listed_but_unusable(tmp_path, monkeypatch):
    if "CUDAExecutionProvider" in onnx_model.onnxruntime.get_available_providers():
        pytest.skip("this ONNX Runtime may have a GPU")
    graph = (write_onnx(tmp_path) / "spots.onnx").read_bytes()
    monkeypatch.setattr(onnx_model.onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    assert onnx_model.OnnxSession(graph, "auto").output_names
    with pytest.raises(DicomAiError, match="cannot use a GPU"):
        onnx_model.OnnxSession(graph, "cuda")


def test_import_error_names_missing_or_damaged_file(tmp_path, capsys):
    write_onnx(tmp_path)
    (tmp_path / "spots.onnx").write_bytes((tmp_path / "spots.onnx").read_bytes()[:200])
    assert "spots.onnx is not a valid ONNX model" in run_import(capsys, tmp_path).text
    (tmp_path / "model.toml").unlink()
    assert "model.toml is missing" in run_import(capsys, tmp_path).text
    (tmp_path / "other.onnx").touch()
    assert "one .onnx file" in run_import(capsys, tmp_path).text


def test_score_is_independent_of_serialisation_and_description(tmp_path, capsys):
    softmax = DESCRIPTION.replace(SCORE, SCORE.replace("sigmoid", "softmax"))
    directories = {
        "softmax": write_onnx(tmp_path / "a", softmax),
        "beside": write_onnx(tmp_path / "b", softmax, save_as_external_data=True, size_threshold=0),
        "ready": write_onnx(tmp_path / "c", DESCRIPTION.replace(SCORE, 'output="chances"\nindex=1\nactivation="none"')),
        "colour": write_onnx(tmp_path / "d", softmax.replace('"0-1"', '"0-255"\nchannels=3\ndivide=[255]'), channels=3),
    }
    assert len(list(directories["beside"].iterdir())) == 3
    for name, directory in directories.items():
        assert run_import(capsys, directory, name).code == 0
        shutil.rmtree(directory)
    rows = score(make_study(0).datasets, list(directories))
    assert [row["malignant"] for row in rows] == pytest.approx([rows[0]["malignant"]] * 4, abs=2e-6)
    assert all(row["benign"] is None and "site's own model" in row["notice"] for row in rows)


@pytest.mark.parametrize(("facing", "chest_wall_left"), [("right", "LR"), ("left", ""), ("as hung", "L")])
def test_input_tensor_faces_configured_direction(facing, chest_wall_left):
    input_config = OnnxInput(rows=64, columns=64, crop="breast", facing=facing, scaling="0-1")
    for view, framed in zip(View, frame_exam(create_test_exam(PHANTOM_INPUT_SPEC), input_config)[1], strict=True):
        pixels = framed.to_tensor()[0, 0]
        assert (pixels[:, 0].any(), pixels[:, -1].any()) == (
            view.side in chest_wall_left,
            view.side not in chest_wall_left,
        )
        assert np.ptp(pixels) == pytest.approx(1)


def test_telemetry_is_disabled_before_import_and_writes_no_files(tmp_path):
    program = """
import os, sys
from dicom_ai.cli.app import main

def report_import(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print("telemetry off:", os.environ["ORT_DISABLE_TELEMETRY"])

sys.addaudithook(report_import)
main()
"""
    (home_directory := tmp_path / "user").mkdir()
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("XDG_", "ORT_"))}
    command = [sys.executable, "-c", program, "models", "import", write_onnx(tmp_path / "model"), "--name", "mine"]
    printed = subprocess.check_output(command, env=environment | {"HOME": str(home_directory)}, text=True)
    assert "telemetry off: 1" in printed and "Installed mine" in printed
    assert not any(home_directory.iterdir())  # with telemetry on, it keeps an id and a queue of events there
