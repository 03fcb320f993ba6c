"""Evidence must sum to the plain networks' logit, and be centred on the image region that raised the logit."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from pydicom import Dataset

from dicom_ai.mammogram.image import Mammogram, Placement
from dicom_ai.mammogram.views import Projection, Side, View
from dicom_ai.models.common.crop import Crop, crop_exam
from dicom_ai.models.common.self_test import create_test_exam
from dicom_ai.models.common.window_input import extract_window
from dicom_ai.models.nyu.config import Architecture, Geometry, OneImageForm
from dicom_ai.models.nyu.engine import NyuEngine
from dicom_ai.models.nyu.evidence import compute_evidence_map, decompose_logit
from dicom_ai.models.nyu.networks import Networks
from dicom_ai.phantom.spec import PHANTOM_INPUT_SPEC
from dicom_ai.settings.options import Precision
from dicom_ai.training.phantom import ARCHITECTURE, GEOMETRY
from tests.models.nyu.standins import create_random_networks

MALIGNANT_ROWS = {Side.LEFT: 2, Side.RIGHT: 3}  # of a four-view head, as in NYU's code
WIDE_GEOMETRY = Geometry(cc_window=(1400, 1100), mlo_window=(1500, 1000), jitter=40, rounds=3)


@torch.enable_grad()
def compute_plain_terms(backbone, head, row, sources):
    """Return the plain networks' logit, and for each view the gradient times the features at each position."""
    with torch.no_grad():
        maps = [
            backbone.compute_feature_maps(torch.from_numpy(extract_window(*item).to_array())[None]) for item in sources
        ]
    maps = [item.requires_grad_() for item in maps]
    absent, present = head(torch.cat([item.mean(dim=(2, 3)) for item in maps], dim=1))[0, row]
    gradients = torch.autograd.grad(present - absent, maps)
    terms = [(item * gradient).sum(dim=1)[0].detach().numpy() for item, gradient in zip(maps, gradients, strict=True)]
    return (present - absent).item(), terms


@pytest.mark.parametrize("heatmaps", [True, False], ids=["NYU2", "NYU1"])
@pytest.mark.parametrize("seed", range(2))
def test_evidence_sums_to_the_logit(seed, heatmaps):
    networks = create_random_networks(replace(ARCHITECTURE, heatmaps=heatmaps), seed)
    for head in (*networks.heads.children(), *networks.one_image_heads.children()):
        head.output_layer.weight *= 100  # which gives logits of several units, as trained weights do
    engine = NyuEngine(networks, replace(GEOMETRY, rounds=1), Precision.FP32, "cpu")
    _, crops = crop_exam(create_test_exam(PHANTOM_INPUT_SPEC), GEOMETRY)
    grids = engine.compute_patch_grids(crops)
    evidence = [rounds[0] for rounds in engine.score_exam(crops, grids).evidence]
    for index, crop in enumerate(crops):
        projection, side = crop.view.projection, crop.view.side
        pair = [(crops[i], grids[i], evidence[i].window) for i in range(4) if crops[i].view.projection is projection]
        head = networks.heads.get_head(projection)
        logit, terms = compute_plain_terms(networks.towers[projection], head, MALIGNANT_ROWS[side], pair)
        decomposition = decompose_logit(head, MALIGNANT_ROWS[side], engine.compute_feature_maps(pair))
        assert decomposition.constant + sum(item.sum() for item in decomposition.positions) == pytest.approx(
            logit, abs=0.001
        )
        assert (
            sum(np.abs(item).sum() for item in decomposition.positions) > 1
        )  # otherwise the constant alone would pass
        assert evidence[index].positions == pytest.approx(terms[list(Side).index(side)], abs=1e-4)

        [[one_image]] = engine.score_image(crop, grids[index]).evidence
        sources = [(crop, grids[index], one_image.window)]
        head = networks.one_image_heads.get_head(crop.view)
        logit, [one_image_terms] = compute_plain_terms(networks.towers[projection], head, 1, sources)
        assert decompose_logit(
            head, 1, engine.compute_feature_maps(sources)
        ).constant + one_image.positions.sum() == pytest.approx(logit, abs=0.001)
        assert one_image.positions == pytest.approx(one_image_terms, abs=1e-4)


def create_brightness_detector():
    """Return networks whose convolutions are means, which shift nothing, and whose logit rises with every feature."""
    networks = Networks(Architecture(heatmaps=False, one_image=OneImageForm.SHARED_BACKBONES, tower_width=2)).eval()
    for name, weights in networks.named_parameters():
        if weights.dim() > 1:
            weights.data.fill_(1 / weights[0].numel())
        if "output_layer.weight" in name:
            weights.data[::2] = 0
        if "fc1.bias" in name:
            weights.data.fill_(1)
    return networks


@pytest.mark.parametrize("view", [View.R_CC, View.L_MLO])
@pytest.mark.parametrize("seed", range(4))
def test_evidence_map_preserves_the_sum_and_is_centred_on_its_cause(seed, view):
    generator = np.random.default_rng(seed)
    spot, corner = generator.integers([560, 420], [800, 560]), generator.integers([100, 0], [200, 60])
    pixels = cv2.circle(np.zeros((1350, 950), np.uint16), spot[::-1].tolist(), 60, 1000, cv2.FILLED)
    crop = Crop(view, pixels, tuple(corner.tolist()), (675, 400))
    flips = {"rows_flipped": bool(seed & 1), "columns_flipped": view.projection is Projection.CC}
    placement = Placement((1800, 1300), (1800, 1300), **flips)
    image = Mammogram(Dataset(), view, np.ones((1800, 1300), np.uint16), placement, np.ones((1, 1), np.uint8), "", "")
    [rounds] = (
        NyuEngine(create_brightness_detector(), WIDE_GEOMETRY, Precision.FP32, "cpu").score_image(crop, None).evidence
    )

    evidence = compute_evidence_map(image, crop, rounds)
    assert evidence.cells.sum() == pytest.approx(np.mean([item.positions.sum() for item in rounds]), abs=0.001)
    weights = placement.to_working_orientation(evidence.pixels()).astype(float)
    centre = [np.average(np.arange(weights.shape[axis]), weights=weights.sum(axis=1 - axis)) for axis in (0, 1)]
    assert centre == pytest.approx(corner + spot, abs=4)
