"""Compares the inference-only implementation with the plain networks."""

import numpy as np
import pytest
import torch

from dicom_ai.mammogram.views import View
from dicom_ai.models.common.config import CropGeometry
from dicom_ai.models.common.crop import Crop
from dicom_ai.models.common.window_input import extract_window
from dicom_ai.models.common.windows import select_window
from dicom_ai.models.gmic.config import GmicConfig
from dicom_ai.models.gmic.engine import GmicEngine
from dicom_ai.models.gmic.networks import select_patches
from dicom_ai.settings.options import Precision
from tests.models.gmic.standins import SMALL_CONFIG, create_random_ensemble


@pytest.mark.parametrize("seed", range(6))
@torch.no_grad()
def test_engine_equals_plain_members(seed):
    generator = np.random.default_rng(seed)
    window = tuple((64 * generator.integers(6, 20, 2)).tolist())
    config = SMALL_CONFIG.model_copy(
        update={"geometry": CropGeometry(window, window), "patch_cells": 1 + seed % 2, "patches": 2}
    )
    ensemble = create_random_ensemble(config, seed)
    shape = generator.integers(300, 700, 2)
    crop = Crop(list(View)[seed % 4], generator.integers(1, 4096, shape).astype(np.uint16), (0, 0), (shape[0] // 2, 0))
    pixels = torch.from_numpy(extract_window(crop, None, select_window(crop, config.geometry, None)).to_array())[None]
    (results,) = GmicEngine(ensemble, config, Precision.FP32, "cpu").run_members([crop])
    for member, result in zip(ensemble.members, results, strict=True):
        plain = member(pixels)
        torch.testing.assert_close(result.saliency, plain.saliency_logits[0].sigmoid(), atol=1e-4, rtol=0)
        torch.testing.assert_close(result.scores, plain.fusion_logits[0].sigmoid(), atol=1e-4, rtol=0)


def test_select_patches_normalises_each_finding_and_breaks_ties_in_row_major_order():
    saliency = torch.zeros(2, 46, 30)
    saliency[0, 10:14, 3:7], saliency[1, 30:34, 20:23] = 0.001, 0.9
    assert select_patches(saliency, GmicConfig())[:3] == [(640, 192), (1920, 1216), (0, 0)]
    assert select_patches(torch.zeros(2, 46, 30), GmicConfig()) == [(0, 0)] * 6
