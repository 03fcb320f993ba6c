"""Compares the inference-only implementations with the plain networks."""

import numpy as np
import pytest
import torch

from dicom_ai.mammogram.views import View
from dicom_ai.models.common import devices
from dicom_ai.models.common.crop import Crop
from dicom_ai.models.common.fused import NormReluClamp
from dicom_ai.models.common.window_input import extract_window
from dicom_ai.models.nyu import fast_patches
from dicom_ai.models.nyu.config import Architecture, Geometry, OneImageForm
from dicom_ai.models.nyu.engine import NyuEngine, sample_windows
from dicom_ai.settings.options import Precision
from tests.models.nyu.standins import create_random_networks

SMALL_PATCH_NETWORK = {"patch_stem": 8, "patch_growth": 4, "patch_blocks": (3, 1, 2, 1)}


def create_breast_crop(generator, view, shape):
    rows, columns = np.indices(shape)
    inside = (2 * rows / shape[0] - 1) ** 2 + (columns / shape[1] / 0.7) ** 2 < 0.6
    return Crop(view, (inside * generator.integers(1, 4096, shape)).astype(np.uint16), (0, 0), (shape[0] // 2, 0))


def classify_patches_separately(networks, crop, grid):
    pixels = np.pad(crop.pixels, [(0, max(grid.patch_size - length, 0)) for length in crop.shape])
    image = torch.from_numpy((pixels - pixels.mean()) / pixels.std()).float()
    patches = [image[top:, left:][: grid.patch_size, : grid.patch_size] for top in grid.rows for left in grid.columns]
    probabilities = networks.patch(torch.stack(patches)[:, None]).softmax(-1)
    return probabilities.T[[1, 0]].reshape(grid.probabilities.shape)


@pytest.fixture(params=["oneDNN", "conv2d"])
def convolutions(request, monkeypatch):
    """Run with oneDNN, and with the conv2d that a build of torch without oneDNN uses."""
    if request.param == "conv2d":
        monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)


@pytest.mark.parametrize("seed", range(12))
def test_mosaic_patches_equal_separately_classified_patches(seed, convolutions, monkeypatch):
    generator = np.random.default_rng(seed)
    monkeypatch.setattr(fast_patches, "MAX_MOSAIC_CELLS", int(generator.integers(20, 200)))
    geometry = Geometry(patch=int(generator.choice([32, 96, 128])), stride=int(generator.choice([20, 22, 35])))
    networks = create_random_networks(Architecture(tower_width=2, **SMALL_PATCH_NETWORK), seed)
    crops = [create_breast_crop(generator, View.L_CC, generator.integers(20, 360, 2)) for _ in range(2)]
    for crop, grid in zip(
        crops, NyuEngine(networks, geometry, Precision.FP32, "cpu").compute_patch_grids(crops), strict=True
    ):
        np.testing.assert_allclose(grid.probabilities, classify_patches_separately(networks, crop, grid), atol=1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_fast_backbone_equals_plain_backbone_on_whole_windows(seed, convolutions):
    generator = np.random.default_rng(seed)
    heatmaps = bool(seed % 3)
    cc, mlo = (tuple(generator.integers(200, 1500, 2).tolist()) for _ in range(2))
    geometry = Geometry(cc, mlo, patch=32, stride=30, jitter=20, rounds=1)
    networks = create_random_networks(Architecture(heatmaps, tower_width=2, **SMALL_PATCH_NETWORK), seed)
    engine = NyuEngine(networks, geometry, Precision.FP32, "cpu")
    crops = [create_breast_crop(generator, view, generator.integers(20, 400, 2)) for view in View]
    grids = engine.compute_patch_grids(crops)
    samples = sample_windows(crops, geometry, np.random.RandomState(0))
    windows = [(crop, grid, window) for crop, grid, (window,) in zip(crops, grids, samples, strict=True)]
    plain_features = [
        networks.towers[source[0].view.projection](torch.from_numpy(extract_window(*source).to_array())[None])
        for source in windows
    ]
    torch.testing.assert_close(engine.compute_features(windows), torch.cat(plain_features), atol=1e-4, rtol=1e-4)
    expected = networks.heads(dict(zip(View, plain_features, strict=True)))[0, :, :, 1].exp().mean(dim=0)
    np.testing.assert_allclose(engine.score_exam(crops, grids).outputs, expected, atol=1e-5)


def test_bfloat16_clamp_is_exact_for_every_sign_of_scale_and_threshold():
    norm = torch.nn.BatchNorm2d(9, eps=1e-30).eval()
    norm.weight.data, norm.bias.data = torch.cartesian_prod(*[torch.tensor([-2.0, 0.0, 0.5])] * 2).T
    x = torch.linspace(-4, 4, 129).view(1, 129, 1, 1).repeat(1, 1, 1, 9)
    clamp = NormReluClamp(norm, torch.bfloat16)
    with pytest.MonkeyPatch.context() as patch:  # not every CPU has oneDNN's bfloat16
        patch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
        actual = clamp.fold_into_conv(torch.eye(9)[:, :, None, None])(clamp(x.bfloat16()))
    expected = norm(x.permute(0, 3, 1, 2)).relu().permute(0, 2, 3, 1)
    torch.testing.assert_close(actual.float(), expected, atol=1e-15, rtol=2**-8)


def test_bfloat16_stays_near_fp32(monkeypatch):
    if not devices.has_bfloat16(torch.device("cpu")):
        monkeypatch.setattr(devices, "has_bfloat16", lambda device: True)
        monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    networks = create_random_networks(Architecture(one_image=OneImageForm.SEPARATE_BACKBONES, **SMALL_PATCH_NETWORK))
    geometry = Geometry((200, 150), (220, 140), patch=96, stride=20, jitter=8, rounds=2)
    crops = [create_breast_crop(np.random.default_rng(0), view, (180, 130)) for view in View]
    outputs = {}
    for precision in Precision:
        engine = NyuEngine(networks, geometry, precision, "cpu")
        grids = engine.compute_patch_grids(crops)
        scores = [*engine.score_exam(crops, grids).outputs, *engine.score_image(crops[1], grids[1]).outputs]
        outputs[engine.compute_precision] = np.append(scores, grids[0].probabilities)
    assert 0 < np.abs(outputs["bfloat16"] - outputs["fp32"]).max() < 0.01
