"""Compares each step with the output of NYU's published code, for stand-in weights and a real exam."""

import json
import random
import subprocess

import numpy as np
import pytest

from dicom_ai.mammogram.views import Projection, Side, View
from dicom_ai.models.common.crop import crop_breast, find_breast
from dicom_ai.models.common.maps import PatchGrid
from dicom_ai.models.common.windows import select_window
from dicom_ai.models.installing import import_model
from dicom_ai.models.nyu.config import Geometry
from dicom_ai.models.nyu.engine import NyuEngine, sample_windows
from dicom_ai.models.nyu.heatmaps import compute_patch_starts
from dicom_ai.models.nyu.model import load_networks
from dicom_ai.models.protocol import ImportRequest
from dicom_ai.settings.options import Precision
from tests.models.nyu.standins import get_full_size_checkpoints
from tests.models.reference import get_stored_box, read_facing_right, read_reference_images
from tests.peers import skip_missing_dependency

GEOMETRY = Geometry()
SCORE_TOLERANCE = {Precision.FP32: 0.001, Precision.FAST: 0.02}


@pytest.fixture(scope="module")
def exams(shared):
    """The images, crops and expected values of each reference exam, by the exam's name."""
    files = {"original": "expected.json", "large": "expected_large.json"}
    return {
        name: (
            images,
            [crop_breast(image, view, GEOMETRY) for image, view in zip(images, View, strict=True)],
            json.loads((shared / "exams" / "a" / files[name]).read_text()),
        )
        for name, images in read_reference_images(shared).items()
    }


@pytest.fixture(scope="module")
def networks(shared, tmp_path_factory):
    try:
        directory = get_full_size_checkpoints()
    except subprocess.CalledProcessError:
        skip_missing_dependency("the DenseNet that the stand-in weights start from")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DICOM_AI_HOME", str(tmp_path_factory.mktemp("home")))
        return {
            n: load_networks(import_model(ImportRequest(directory, f"standin-{n}", image_only=n == "nyu1")).bundle)
            for n in ("nyu1", "nyu2")
        }


@pytest.mark.parametrize("name", ["original", "large"])
def test_crops_and_windows_equal_published_code(exams, name):
    images, crops, expected = exams[name]
    samples = sample_windows(crops, GEOMETRY, np.random.RandomState(0))
    for crop_index, (image, crop) in enumerate(zip(images, crops, strict=True)):
        view = expected["views"][crop.view]
        extent = find_breast(image, GEOMETRY)
        assert get_stored_box(crop, image.shape[1]) == view["crop"]
        assert extent.front_column - extent.left + (crop.view.side is Side.RIGHT) == view["reach"]
        assert extent.bottom - 1 - crop.corner[0] == view["lowest_row"]
        assert list(crop.centre) == view["centre"]

        def to_canvas_box(window, canvas, crop=crop):
            above = (canvas[0] - crop.shape[0]) // 2 * (crop.view.projection is Projection.CC)
            return [window.top + above, window.bottom + above, window.left, window.right]

        assert [to_canvas_box(window, view["canvas"]) for window in samples[crop_index]] == view["windows"]
        assert (
            to_canvas_box(select_window(crop, GEOMETRY, None), view["central"]["canvas"]) == view["central"]["window"]
        )


def test_crop_excludes_a_burned_in_label(shared):
    crop = crop_breast(read_facing_right(shared / "exams" / "nyu_1_R_CC.png", View.R_CC), View.R_CC, GEOMETRY)
    assert (get_stored_box(crop, 2560), crop.centre) == ([587, 3011, 1398, 2560], (1212, 140))


def test_patch_grid_reproduces_a_real_heatmap(shared):
    real = np.load(shared / "nyu" / "real_heatmap.npz")
    generator = random.Random(0)
    rows, columns = (compute_patch_starts(int(length), GEOMETRY, generator) for length in real["shape"])
    assert (rows.tolist(), columns.tolist()) == (real["patch_rows"].tolist(), real["patch_columns"].tolist())
    grid = PatchGrid(rows, columns, 256, np.stack([real["patch_benign"], real["patch_malignant"]]))
    expected = np.stack([real["benign_every_16th"], real["malignant_every_16th"]])
    np.testing.assert_allclose(grid.compute_heatmaps(real["shape"])[:, ::16, ::16], expected, atol=1e-5)


def compute_central_scores(engine, crops, grids):
    windows = [(crop, grid, select_window(crop, GEOMETRY, None)) for crop, grid in zip(crops, grids, strict=True)]
    features = engine.compute_features(windows)
    return engine.networks.heads(dict(zip(View, features, strict=True)))[..., 1].exp().mean(dim=0)


def assert_scores(actual, expected, precision):
    np.testing.assert_allclose(actual, list(expected.values()), rtol=0, atol=SCORE_TOLERANCE[precision])


@pytest.mark.parametrize("precision", Precision)
def test_nyu2_agrees_with_published_code(exams, networks, precision):
    _, crops, expected = exams["original"]
    engine = NyuEngine(networks["nyu2"], GEOMETRY, precision, "auto")
    grids = engine.compute_patch_grids(crops)
    for grid, view in zip(grids, expected["views"].values(), strict=True):
        assert (grid.rows.tolist(), grid.columns.tolist()) == (view["patch_rows"], view["patch_columns"])
        errors = np.abs(grid.probabilities - [view["patch_benign"], view["patch_malignant"]])
        assert errors.max() < 0.001 if precision is Precision.FP32 else errors.mean() < 0.01
    assert_scores(engine.score_exam(crops, grids).outputs, expected["scores"]["nyu2"], precision)
    assert_scores(compute_central_scores(engine, crops, grids), expected["scores"]["nyu2_central_window"], precision)
    assert_scores(engine.score_image(crops[0], grids[0]).outputs, expected["scores"]["nyu2_single_L-CC"], precision)


@pytest.mark.parametrize("precision", Precision)
def test_nyu1_agrees_with_published_code(exams, networks, precision):
    engine, no_grids = NyuEngine(networks["nyu1"], GEOMETRY, precision, "auto"), [None] * 4
    for _, crops, expected in exams.values():
        assert_scores(engine.score_exam(crops, no_grids).outputs, expected["scores"]["nyu1"], precision)
    _, crops, expected = exams["large"]
    assert_scores(compute_central_scores(engine, crops, no_grids), expected["scores"]["nyu1_central_window"], precision)
    _, crops, expected = exams["original"]
    assert_scores(engine.score_image(crops[0], None).outputs, expected["scores"]["nyu1_single_L-CC"], precision)
    assert_scores(engine.score_image(crops[3], None).outputs, expected["scores"]["nyu1_single_R-MLO"], precision)
