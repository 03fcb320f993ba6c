from dataclasses import replace

import numpy as np
import pytest
import torch

from dicom_ai.cohort.prepared import read_prepared_exam
from dicom_ai.cohort.store import open_cohort
from dicom_ai.mammogram.views import Projection, View
from dicom_ai.models.bundle import find_bundle
from dicom_ai.models.nyu.engine import NyuEngine
from dicom_ai.models.nyu.model import load_networks
from dicom_ai.settings.options import Precision
from dicom_ai.training.loader import ExamSample, Loader
from dicom_ai.training.nyu.trainer import ProjectionBranch
from dicom_ai.training.phantom import GEOMETRY

LOADER = Loader(GEOMETRY, has_heatmaps=True, noise_std=0.0, device=torch.device("cpu"))


@pytest.fixture
def prepared_paths(site):
    cohort = open_cohort(site / "cohort")
    return [cohort.directory / member.prepared_file for member in cohort.members[:3]]


def test_projection_branches_match_inference_engine_for_each_side(prepared_paths, tiny_model):
    networks = load_networks(find_bundle(tiny_model))
    branches = [ProjectionBranch(networks, projection) for projection in Projection]
    samples = [[ExamSample(path, 0) for path in prepared_paths[:2]], [ExamSample(prepared_paths[2], 0)]]
    with torch.no_grad():
        outputs = [
            torch.stack([branch(batch[branch.views].pixels) for branch in branches], dim=1)
            for batch in LOADER.load_batches(samples, [branch.views for branch in branches])
        ]
    training_scores = torch.cat(outputs)[..., 1].exp().mean(dim=1).flatten(1)
    engine = NyuEngine(networks, replace(GEOMETRY, rounds=1), Precision.FP32, "cpu")
    inference_scores = [
        engine.score_exam(exam.crops, exam.grids).outputs
        for exam in (read_prepared_exam(path, True) for path in prepared_paths)
    ]
    np.testing.assert_allclose(training_scores, inference_scores, atol=1e-5)
    assert np.ptp(inference_scores, axis=0).min() > 1e-4


def test_loader_augmentation_depends_on_seed_and_is_disabled_without_seed(prepared_paths):
    def load_pixels(seed, noise_std):
        (batch,) = replace(LOADER, noise_std=noise_std).load_batches(
            [[ExamSample(prepared_paths[0], seed)]], [(view,) for view in View]
        )
        return torch.cat([windows.pixels.flatten() for windows in batch.values()])

    assert torch.equal(load_pixels(1, 0.01), load_pixels(1, 0.01))
    assert (load_pixels(1, 0.01) - load_pixels(1, 0)).std() == pytest.approx(0.01, rel=0.01)
    assert (load_pixels(1, 0) - load_pixels(2, 0)).std() > 0.05
    assert torch.equal(load_pixels(None, 0.01), load_pixels(None, 0))
