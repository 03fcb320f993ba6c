import copy
import math

import numpy as np
import pytest
import torch

from dicom_ai.audit.statistics.roc import compute_auc
from dicom_ai.mammogram.views import View
from dicom_ai.models.nyu.networks import FourViewHeads, OneImageHeads
from dicom_ai.training import head_fitting
from dicom_ai.training.nyu.heads import (
    LabelledExams,
    ViewFeatures,
    compute_breast_scores,
    compute_projection_losses,
    fit_heads,
    group_by_finding_and_side,
)
from dicom_ai.training.targets import Targets

NAN = math.nan
# Left benign, right benign, left malignant and right malignant, from CC and from MLO.
PRESENT = torch.tensor([[[0.1, 0.2, 0.3, 0.4], [0.5, 0.6, 0.8, 0.7]]])


def create_dataset(count, signal):
    """Return `count` exams in which cancer adds `signal` to one feature in both views of its breast.

    The features are far from standardised, like those of a backbone.
    """
    cancer = (torch.rand(count, 2) < 0.3).float()
    values = torch.randn(count, 2, 4, 8)
    values[..., 0] += signal * cancer.repeat(1, 2)[:, None]
    values = 0.02 * values + torch.tensor([1.0, 1, 3, 3])[:, None]
    breasts = torch.stack([torch.full_like(cancer, torch.nan), cancer], dim=1)
    features = dict(zip(View, map(ViewFeatures.from_single_images, values.unbind(2)), strict=True))
    return LabelledExams(features, Targets(breasts, (breasts == 1).any(-1)))


@pytest.fixture(params=[FourViewHeads, OneImageHeads])
def heads(request):
    torch.manual_seed(0)
    return request.param(8)


def test_fit_heads_learns_side_of_cancer(heads):
    fit_heads(heads, create_dataset(200, 2), create_dataset(100, 2))
    test_set = create_dataset(300, 2)
    scores = compute_breast_scores(heads, test_set.features)
    for side in (0, 1):
        assert compute_auc(scores[:, 1, side], test_set.targets.breast_labels[:, 1, side]) > 0.98
        assert compute_auc(scores[:, 1, side], test_set.targets.breast_labels[:, 1, 1 - side]) == pytest.approx(
            0.5, abs=0.12
        )


def test_fit_heads_stays_near_parent_when_labels_are_uninformative(heads):
    fit_heads(heads, create_dataset(200, 2), create_dataset(100, 2))
    parent, test_set = copy.deepcopy(heads), create_dataset(300, 2)
    # The feature that the parent reads is the same in every exam, so these labels carry no information on it.
    uninformative_sets = [create_dataset(count, 0) for count in (60, 400)]
    for exams in uninformative_sets:
        for images in exams.features.values():
            images.values[..., 0] = images.values[..., 0].mean()
    assert fit_heads(heads, *uninformative_sets) >= 0.3
    before, after = (compute_breast_scores(model, test_set.features)[:, 1].flatten() for model in (parent, heads))
    assert before.std() > 0.2  # the parent's scores differ between breasts
    assert np.corrcoef(before, after)[0, 1] > 0.9


def test_fit_heads_preserves_scores_when_optimizer_is_disabled(heads, monkeypatch):
    monkeypatch.setattr(head_fitting, "_minimize_loss", lambda *_: None)
    dataset = create_dataset(50, 1)
    before = compute_breast_scores(heads, dataset.features)
    fit_heads(heads, dataset, dataset)
    torch.testing.assert_close(compute_breast_scores(heads, dataset.features), before, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("benign", "malignant", "likelihoods"),
    [
        ([0, 1, 1], [1, 0, 1], [0.9, 0.2, 0.3, 0.6, 0.5, 0.6, 0.8, 0.3]),
        ([NAN, NAN, NAN], [0, 0, 0], [0.7, 0.6, 0.2, 0.3]),
        ([NAN, NAN, NAN], [NAN, 1, 1], [0.4, 0.7]),
        ([NAN, NAN, NAN], [NAN, NAN, 1], [0.4, 0.8]),
        ([NAN, NAN, NAN], [NAN, 0, 1], [0.3, 0.6, 0.8, 0.3]),
        ([NAN, NAN, NAN], [0, 0, 1], [0.4, 0.8]),
    ],
    ids=["all eight", "no benign labels", "one breast", "side unknown", "not the right", "exam only"],
)
def test_projection_loss_sums_negative_log_likelihoods_of_known_labels(benign, malignant, likelihoods):
    outputs = torch.stack([1 - PRESENT, PRESENT], dim=-1).log().requires_grad_()
    labels = torch.tensor([[benign, malignant]], dtype=torch.float32)  # left, right and the exam
    targets = Targets(labels[..., :2], labels[..., 2] == 1)
    loss = sum(
        compute_projection_losses(projection_outputs, targets).sum()
        for projection_outputs in group_by_finding_and_side(outputs).unbind(1)
    )
    assert loss.item() == pytest.approx(-math.log(math.prod(likelihoods)), abs=1e-5)
    loss.backward()
    assert -outputs.grad.sum() == len(likelihoods)
