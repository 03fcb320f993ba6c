import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from dicom_ai.audit.statistics.roc import compute_auc
from dicom_ai.cohort.members import Split
from dicom_ai.cohort.prepared import read_prepared_exam
from dicom_ai.inference import score
from dicom_ai.labels.truth import GroundTruth
from dicom_ai.mammogram.views import View
from dicom_ai.models.bundle import find_bundle, write_bundle
from dicom_ai.models.gmic.engine import GmicEngine
from dicom_ai.models.gmic.model import load_ensemble
from dicom_ai.outputs import MALIGNANT
from dicom_ai.settings.options import Precision
from dicom_ai.training import evaluation, loop
from dicom_ai.training.gmic import (
    SPARSITY_WEIGHT,
    ImageFeatures,
    LabelledImages,
    MemberBranch,
    compute_breast_scores,
    compute_global_logits,
    fit_heads,
    get_image_labels,
)
from dicom_ai.training.loader import ExamSample, Loader, WindowBatch
from dicom_ai.training.recipe import Mode, Recipe
from dicom_ai.training.record import Record
from dicom_ai.training.targets import Targets, sample_balanced_indices
from dicom_ai.training.train import train
from tests.commands import run_dicom_ai
from tests.models.gmic.standins import SMALL_CONFIG, create_random_ensemble

NAN = math.nan
LEFT, RIGHT = 0, 1


def find_changed_weights(parent, bundle):
    parent_weights, new_weights = (load_ensemble(model).state_dict() for model in (parent, bundle))
    return {name for name in parent_weights if not torch.equal(parent_weights[name], new_weights[name])}


@pytest.mark.parametrize("options", [["--mode=head"], ["--epochs=2"], ["--epochs=1", "--scratch", "--batch-size=1"]])
def test_retrained_gmic_scores_match_validation_scores_when_views_are_missing(
    gmic_site, gmic_cohort, gmic, options, capsys, monkeypatch
):
    assert len(gmic_cohort.members) == 12
    compared_scores, compare = [], evaluation.compare_aucs
    monkeypatch.setattr(
        evaluation, "compare_aucs", lambda members, scores: compared_scores.append(scores) or compare(members, scores)
    )
    result = run_dicom_ai(capsys, "train", gmic_cohort.directory, "--from", gmic.directory, "--name", "local", *options)
    bundle = find_bundle("local")
    record, card = Record.of(bundle.manifest), (bundle.directory / "MODEL_CARD.md").read_text()
    assert record.comparison.verdict in result.text and record.comparison.verdict in card
    assert "four views" not in card

    weight_names = set(load_ensemble(gmic).state_dict())
    if "--mode=head" in options:
        assert find_changed_weights(gmic, bundle) == {name for name in weight_names if ".fusion." in name}
    else:
        assert find_changed_weights(gmic, bundle) >= {name for name in weight_names if "num_batches" not in name}

    validation = gmic_cohort.get_split(Split.VALIDATION)
    study_directories = [next(gmic_site.glob(f"images/{index}-*")) for index in range(8, 12)]
    for model, scores in ((gmic.directory, compared_scores[0].parent), ("local", compared_scores[0].retrained)):
        rows = {row["study_instance_uid"]: row for row in score(study_directories, model)}
        rows = [rows[member.study_instance_uid] for member in validation]
        file_scores = np.array([[row["left_malignant"], row["right_malignant"]] for row in rows], float)
        assert np.isnan(file_scores).sum() == 1
        np.testing.assert_allclose(scores[:, 1], file_scores, atol=1e-4)
    has_benign = "--scratch" not in options
    assert bundle.manifest.benign is has_benign
    assert all((row["benign"] is not None) is has_benign for row in rows)
    assert ("gives no benign score" in card) is not has_benign


def test_member_branch_matches_inference_engine_for_each_image(gmic_cohort, gmic):
    paths = [gmic_cohort.directory / member.prepared_file for member in gmic_cohort.members]
    ensemble, loader = load_ensemble(gmic), Loader(SMALL_CONFIG.geometry, False, 0, torch.device("cpu"))
    (batch,) = loader.load_batches([[ExamSample(path, None) for path in paths]], [tuple(View)])
    windows = batch[tuple(View)]
    with torch.no_grad():
        fusion, _, _ = MemberBranch(ensemble.members[0], 0.1)(windows.pixels)
    indexed_crops = [(index, crop) for index, path in enumerate(paths) for crop in read_prepared_exam(path).crops]
    results = GmicEngine(ensemble, SMALL_CONFIG, Precision.FP32, "cpu").run_members([crop for _, crop in indexed_crops])
    torch.testing.assert_close(
        fusion.sigmoid(), torch.stack([member_results[0].scores for member_results in results]), atol=1e-4, rtol=0
    )
    assert windows.exam_indices.tolist() == [index for index, _ in indexed_crops]
    assert windows.side_indices.tolist() == [LEFT if crop.view.startswith("L") else RIGHT for _, crop in indexed_crops]


@pytest.mark.parametrize(
    ("breasts", "sides", "expected"),
    [
        ([1, 0], [LEFT, RIGHT, LEFT], [1, 0, 1]),
        ([1, NAN], [LEFT, RIGHT, LEFT], [1, NAN, 1]),
        ([1, NAN], [RIGHT, RIGHT, RIGHT], [NAN, NAN, NAN]),
        ([NAN, NAN], [LEFT, RIGHT, LEFT], [NAN, 1, NAN]),
        ([NAN, 0], [LEFT, RIGHT, LEFT], [1, 0, 1]),
        ([NAN, NAN], [LEFT, LEFT, LEFT], [1, 1, 1]),
        ([0, NAN], [LEFT, LEFT, LEFT], [0, 0, 0]),
    ],
)
def test_image_labels_assign_cancer_of_unknown_side_to_higher_scoring_breast(breasts, sides, expected):
    logits = torch.tensor([[0.0, 2], [0, 1], [0, -2]])  # the second image scores above the mean of the others
    targets = Targets(torch.tensor([[[NAN, NAN], breasts]]), torch.tensor([[False, True]]))
    labels = get_image_labels(logits, torch.zeros(3, dtype=int), torch.tensor(sides), targets)
    np.testing.assert_array_equal(labels, [[NAN, label] for label in expected])


def test_loss_sums_three_cross_entropies_and_saliency_penalty():
    maps = torch.tensor([[[[0.5, 0.1], [0.1, 0.3]], [[0.9, 0.2], [0.7, 0.1]]]])
    outputs = torch.tensor([[0.2, 0.6]]).logit(), torch.tensor([[0.3, 0.9]]).logit(), maps.logit()
    windows = WindowBatch(None, torch.tensor([1]), torch.tensor([RIGHT]))
    targets = Targets(torch.tensor([[[1, 1], [0, 0]], [[1, 0], [0, 1.0]]]), torch.ones(2, 2, dtype=bool))
    likelihood = (0.8 * 0.6) * (0.7 * 0.9) * (0.6 * 0.8)
    losses = MemberBranch(None, top_fraction=0.5).compute_losses(outputs, windows, targets).sum(dim=(1, 2))
    assert losses.tolist() == pytest.approx([0, -math.log(likelihood) + SPARSITY_WEIGHT * 2.9], abs=1e-5)
    assert compute_global_logits(torch.full((1, 2, 3, 3), 200.0), 0.5).isfinite().all()


def test_balanced_sample_has_all_findings_and_equally_many_controls(gmic_cohort):
    control = next(member for member in gmic_cohort.members if not member.malignant.anywhere)
    findings = [replace(control, **{finding: GroundTruth(anywhere=True)}) for finding in ("benign", "malignant")]
    epochs = [sample_balanced_indices([*findings, *[control] * 50], np.random.default_rng(seed)) for seed in (0, 1)]
    assert all(len(set(epoch)) == 4 and {0, 1} < set(epoch) for epoch in epochs)
    assert set(epochs[0]) != set(epochs[1])


def test_fit_heads_learns_side_of_cancer():
    def create_dataset(count):
        cancer = (torch.rand(count, 2) < 0.3).float()
        exams, sides = (torch.rand(count, 2) < 0.8).nonzero().T
        values = torch.randn(len(exams), SMALL_CONFIG.member_count, 64)
        values[..., 0] += 3 * cancer[exams, sides, None]
        breasts = torch.stack([torch.full_like(cancer, NAN), cancer], dim=1)
        return LabelledImages(
            ImageFeatures(0.02 * values + 3, exams, sides, count), Targets(breasts, (breasts == 1).any(-1))
        )

    torch.manual_seed(0)
    ensemble, test_set = create_random_ensemble(), create_dataset(200)
    fit_heads(ensemble, create_dataset(200), create_dataset(100))
    scores = compute_breast_scores(ensemble, test_set.features)[:, 1]
    has_image = ~scores.isnan()
    assert has_image.sum() == len(test_set.features.exam_indices)
    assert compute_auc(scores[has_image], test_set.targets.breast_labels[:, 1][has_image]) > 0.97


def test_gmic_training_gives_identical_weights_when_interrupted(gmic_cohort, gmic, monkeypatch):
    recipe = Recipe(epochs=1, effective_batch=4, batch_size=4)
    uninterrupted = train(gmic_cohort, gmic, "uninterrupted", recipe)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        save = loop.TrainingRun._save_checkpoint

        def save_and_interrupt(self):
            save(self)
            raise KeyboardInterrupt

        patch.setattr(loop, "CHECKPOINT_INTERVAL_S", 0)
        patch.setattr(loop.TrainingRun, "_save_checkpoint", save_and_interrupt)
        train(gmic_cohort, gmic, "interrupted", recipe)
    assert train(gmic_cohort, gmic, "interrupted", recipe).manifest.weights_hash == uninterrupted.manifest.weights_hash


@pytest.mark.parametrize("declaration", [{"benign": False}, {"outputs": (MALIGNANT,)}])
def test_retrained_gmic_has_no_benign_score_when_parent_has_none(gmic_cohort, gmic, declaration, tmp_path):
    parent = write_bundle(tmp_path / "parent", gmic.manifest.model_copy(update=declaration), gmic.read_weights())
    manifest = train(gmic_cohort, parent, "local", Recipe(Mode.HEAD)).manifest
    assert not manifest.benign and manifest.output_specs == (MALIGNANT,)
