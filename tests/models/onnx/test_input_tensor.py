"""The resize methods, and the tensors that `inspect` saves."""

import re
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import interpolate

from dicom_ai import score
from dicom_ai.models.common.self_test import create_test_exam
from dicom_ai.models.installing import import_model
from dicom_ai.models.onnx.config import OnnxInput, Resize
from dicom_ai.models.onnx.preprocessing import frame_exam
from dicom_ai.models.onnx.resizing import resize_pixels
from dicom_ai.models.protocol import ImportRequest
from dicom_ai.phantom.spec import PHANTOM_INPUT_SPEC
from tests.commands import run_dicom_ai
from tests.models.onnx.exports import Network, export_network
from tests.models.onnx.graphs import DESCRIPTION, write_onnx

STUDY = Path(__file__).parents[3] / "sample_studies" / "left_cancer"
LIBRARY_METHODS = [method for method in Resize if method is not Resize.AUTO]


def resize_with_library(pixels, shape, method):
    """Return `pixels` resized by the call that a user of the library in `method` would write."""
    library, kernel = method.split("-")
    pixels = np.ascontiguousarray(pixels)
    if library == "opencv":
        return cv2.resize(pixels, shape[::-1], interpolation=getattr(cv2, f"INTER_{kernel.upper()}"))
    if library == "pillow":
        return np.asarray(Image.fromarray(pixels).resize(shape[::-1], Image.Resampling[kernel.upper()]))
    # torchvision's Resize makes this call for a float tensor.
    tensor = torch.from_numpy(pixels)[None, None]
    return interpolate(tensor, shape, mode=kernel, antialias=library == "torchvision")[0, 0].numpy()


@pytest.fixture(scope="module")
def exam():
    return create_test_exam(PHANTOM_INPUT_SPEC)


@pytest.mark.parametrize("method", LIBRARY_METHODS)
@pytest.mark.parametrize("shape", [(97, 61), (512, 512), (448, 100)], ids=["down", "up", "mixed"])
@pytest.mark.parametrize("scale_before_resize", [False, True])
def test_tensor_equals_library_result(exam, method, shape, scale_before_resize):
    config = OnnxInput(
        rows=shape[0],
        columns=shape[1],
        crop="none",
        fit="stretch",
        facing="as hung",
        scaling="0-1",
        resize=method,
        scale_before_resize=scale_before_resize,
    )
    for framed in frame_exam(exam, config)[1]:
        pixels = framed.image.pixels.astype(np.float32)[:, :: -1 if framed.image.view.side == "R" else 1]
        resized = resize_with_library(pixels, shape, method)
        expected = resized / (pixels if scale_before_resize else resized).max()
        # torch computes sample coordinates in float32.
        np.testing.assert_allclose(framed.to_tensor()[0, 0], expected, atol=1e-4 if "torch" in method else 1e-6)


def test_torch_nearest_selects_same_pixels_as_torch_for_many_sizes():
    for source_size, size in np.random.default_rng(0).integers(16, 4096, (500, 2)).tolist():
        pixels = np.arange(source_size, dtype=np.float32)[None]
        expected = resize_with_library(pixels, (1, size), "torch-nearest")
        np.testing.assert_array_equal(resize_pixels(pixels, 1, size, Resize.TORCH_NEAREST), expected)


def test_resize_method_changes_score_and_hash(tmp_path):
    for method in ("auto", "opencv-nearest"):
        description = DESCRIPTION.replace("crop =", f'resize = "{method}"\ncrop =')
        import_model(ImportRequest(write_onnx(tmp_path / method, description), method))
    default, nearest = score(STUDY, ["auto", "opencv-nearest"])
    assert default["malignant"] != nearest["malignant"] and default["model_hash"] != nearest["model_hash"]


def test_saved_tensors_reproduce_scores_in_torch(tmp_path, capsys):
    network = Network(channels=3, is_input_last=True).eval()
    description = DESCRIPTION.replace("crop =", 'channels = 3\nresize = "pillow-bicubic"\nfacing = "as hung"\ncrop =')
    import_model(ImportRequest(export_network(tmp_path / "model", network, description), "mine"))
    outcome = run_dicom_ai(capsys, "inspect", STUDY, "--model", "mine", "--tensors", tmp_path / "tensors")
    assert outcome.code == 0 and 'resize="pillow-bicubic"' in outcome.text
    assert "float32 (1, 256, 160, 3)" in outcome.text and re.search(r"0001_L-CC_1\.npy from \S+\.dcm", outcome.text)
    (row,) = score(STUDY, "mine")
    for side, column in (("L", "left_malignant"), ("R", "right_malignant")):
        tensors = [np.load(tmp_path / "tensors" / f"0001_{side}-{projection}_1.npy") for projection in ("CC", "MLO")]
        scores = [network(torch.from_numpy(tensor))[0][0, 1].sigmoid().item() for tensor in tensors]
        assert row[column] == pytest.approx(np.mean(scores), abs=2e-6)


def test_inspect_refuses_tensors_for_other_family(tmp_path, capsys):
    outcome = run_dicom_ai(capsys, "inspect", STUDY, "--model", "phantom", "--tensors", tmp_path / "tensors")
    assert outcome.code == 1 and "such as an ONNX model" in outcome.text
    assert not (tmp_path / "tensors").exists()
