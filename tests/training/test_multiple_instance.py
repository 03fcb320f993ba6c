"""Training on exams with several images of a view, of which only one shows the cancer."""

import hashlib
import math
from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch

from dicom_ai.cohort.members import Split, hash_members
from dicom_ai.cohort.prepared import read_prepared_exam
from dicom_ai.cohort.processing import score_members
from dicom_ai.errors import DicomAiError
from dicom_ai.jobs.progress import NO_PROGRESS
from dicom_ai.labels.truth import GroundTruth
from dicom_ai.mammogram.views import View
from dicom_ai.models.common.checkpoints import serialize_weights
from dicom_ai.models.common.findings import MALIGNANT
from dicom_ai.models.gmic.config import GmicConfig
from dicom_ai.models.gmic.model import load_ensemble
from dicom_ai.models.nyu.config import NyuConfig
from dicom_ai.models.nyu.model import load_networks
from dicom_ai.models.nyu.networks import FourViewHeads, OneImageHeads
from dicom_ai.settings.options import Precision
from dicom_ai.training import evaluation, gmic, loop
from dicom_ai.training.feature_cache import FeatureCache
from dicom_ai.training.job import SPLITS, ProcessTopology, TrainingJob, compute_run_hash
from dicom_ai.training.loader import WindowBatch
from dicom_ai.training.multiple_instance import argmax_by_group
from dicom_ai.training.nyu import heads, trainer
from dicom_ai.training.nyu.features import FeatureExtractor, SiteHeatmaps
from dicom_ai.training.recipe import Mode, Recipe
from dicom_ai.training.targets import SIDES, Targets
from dicom_ai.training.train import train
from tests.training.conftest import IMAGE_COUNTS

LEFT = 0
nyu_only = pytest.mark.parametrize("tiled_parent", ["nyu"], indirect=True)
gmic_only = pytest.mark.parametrize("tiled_parent", ["gmic"], indirect=True)


def get_member(cohort, index):
    (member,) = (member for member in cohort.members if member.patient_id == f"PHANTOM-{index:02}")
    return member


def create_job(cohort, parent, members, **recipe):
    recipe, device, splits = Recipe(noise=0, **recipe), torch.device("cpu"), dict.fromkeys(SPLITS, members)
    return TrainingJob(cohort, parent, "local", recipe, device, Precision.FP32, ProcessTopology(), NO_PROGRESS, splits)


def create_run(job):
    manifest = job.parent.manifest
    if manifest.family == "gmic":
        plan = gmic.create_plan(load_ensemble(job.parent), GmicConfig.from_manifest(manifest), scratch=False)
    else:
        plan = trainer.create_plan(load_networks(job.parent), NyuConfig.from_manifest(manifest))
    return loop.FullTraining(job, plan).create_run(
        {split: Targets.from_members(job.members[split]) for split in SPLITS}
    )


def compute_reference_loss(run, sample, targets):
    """Return the loss of one exam from every combination of its images, with the highest one for each output."""
    images, total_loss = run.loader.load_windows(sample), 0
    for branch in run.plan.branches.values():
        side_indices = torch.tensor([SIDES.index(view.side) for view in branch.views])
        windows = WindowBatch(None, torch.zeros_like(side_indices), side_indices)
        outputs = [
            branch(torch.from_numpy(np.stack([window.to_array() for window in combination])))
            for combination in product(*(images[view] for view in branch.views))
        ]
        if isinstance(branch, gmic.MemberBranch):
            scores = torch.stack([fusion.sigmoid().view(2, 2, 2).mean(dim=0).T for fusion, _, _ in outputs])[:, None]
        else:
            scores = torch.stack(outputs)[..., heads.PRESENT]
        resolved = Targets(targets.resolve_breast_labels(scores.amax(dim=0)), targets.exam_labels)
        losses = torch.stack([branch.compute_losses(output, windows, resolved) for output in outputs])
        total_loss += losses.gather(0, scores.argmax(dim=0, keepdim=True)).sum()
    return total_loss


@pytest.mark.parametrize("is_side_known", [True, False])
def test_gradient_and_validation_loss_equal_those_of_maximum_over_images(tiled_cohort, tiled_parent, is_side_known):
    members = [get_member(tiled_cohort, index) for index in (0, 3)]
    if not is_side_known:
        members[1] = replace(members[1], malignant=GroundTruth(anywhere=True))
    run = create_run(create_job(tiled_cohort, tiled_parent, members, batch_size=2))
    targets = [run.train_set.targets[index : index + 1] for index in range(2)]
    central_samples = [run.validation_set.get_sample(index, None) for index in range(2)]
    with torch.no_grad():
        expected_loss = sum(map(compute_reference_loss, [run] * 2, central_samples, targets, strict=True)) / 2
    assert run.compute_validation_loss(NO_PROGRESS) == pytest.approx(expected_loss.item(), rel=1e-4)

    loss = sum(map(compute_reference_loss, [run] * 2, run._create_samples(np.arange(2), 0), targets, strict=True)) / 2
    expected_gradient = torch.cat([value.flatten() for value in torch.autograd.grad(loss, [*run.model.parameters()])])
    gradients = []
    run.optimizer.step = lambda: gradients.extend(value.grad.flatten() for value in run.model.parameters())
    run.train_epoch(NO_PROGRESS)
    assert (torch.cat(gradients) - expected_gradient).norm() < 1e-3 * expected_gradient.norm()


@nyu_only
def test_full_training_gives_normal_tiles_no_gradient_towards_cancer(tiled_cohort, tiled_parent):
    run = create_run(create_job(tiled_cohort, tiled_parent, [get_member(tiled_cohort, 1)], batch_size=1))
    branch, records = run.plan.branches["CC"], []

    def record_gradient(_, inputs, outputs):
        pixels = inputs[0].clone()
        outputs.register_hook(lambda gradient: records.append((pixels, gradient[0, MALIGNANT, LEFT, heads.PRESENT])))

    branch.register_forward_hook(record_gradient)
    for epoch in range(3):
        records.clear()
        run.train_epoch(NO_PROGRESS)
        (sample,) = run._create_samples(np.arange(1), epoch)
        *_, cancer_tile = run.loader.load_windows(sample)[View.L_CC]
        (trained_pixels,) = (pixels[LEFT] for pixels, gradient in records if gradient != 0)
        np.testing.assert_array_equal(trained_pixels, cancer_tile.to_array())
        assert {len(pixels) for pixels, _ in records} == {len(SIDES)}  # the memory of an exam without tiles
        run._finish_epoch(1)


@nyu_only
@pytest.mark.parametrize("one_image", [False, True])
def test_head_fitting_gives_normal_tiles_no_gradient_towards_cancer(tiled_cohort, tiled_parent, one_image):
    members, networks = [get_member(tiled_cohort, 1)], load_networks(tiled_parent)
    extractor = FeatureExtractor(create_job(tiled_cohort, tiled_parent, members), networks)
    features = extractor.extract_train_features(members, one_image=one_image)
    values = [features[view].values.requires_grad_() for view in (View.L_CC, View.L_MLO)]
    targets = Targets(torch.tensor([[[math.nan, math.nan], [1, math.nan]]]), torch.tensor([[False, True]]))
    layers = networks.one_image_heads if one_image else networks.heads
    gradients = torch.autograd.grad(
        sum(heads._compute_loss_terms(layers, heads.LabelledExams(features, targets))), values
    )
    assert [gradient.flatten(1).any(dim=1).tolist() for gradient in gradients] == [[False, False, True], [False, True]]


@gmic_only
def test_gmic_head_fitting_gives_gradient_towards_cancer_to_highest_image_only(tiled_cohort, tiled_parent):
    members, ensemble = [get_member(tiled_cohort, 1)], load_ensemble(tiled_parent)
    features = gmic.extract_features(create_job(tiled_cohort, tiled_parent, members), ensemble, members)
    features.values.requires_grad_()
    targets = Targets(torch.tensor([[[math.nan, math.nan], [1, math.nan]]]), torch.tensor([[False, True]]))
    sum(gmic._compute_loss_terms(ensemble, gmic.LabelledImages(features, targets))).backward()
    for member_index, member in enumerate(ensemble.members):
        logits = member.heads.fusion(features.values[:, member_index])[:, MALIGNANT]
        expected = [int(logits[:3].argmax()), 4 + int(logits[4:6].argmax())]  # 3 L-CC, R-CC, 2 L-MLO and R-MLO
        assert features.values.grad[:, member_index].any(dim=1).nonzero().flatten().tolist() == expected


@pytest.mark.parametrize(
    "recipe", [Recipe(Mode.HEAD), Recipe(epochs=1), Recipe(epochs=1, scratch=True)], ids=["head", "full", "scratch"]
)
def test_validation_scores_equal_cohort_scores(tiled_cohort, tiled_parent, recipe, monkeypatch):
    for index, expected_counts in enumerate(IMAGE_COUNTS):
        crops = read_prepared_exam(tiled_cohort.directory / get_member(tiled_cohort, index).prepared_file).crops
        assert tuple(Counter(crop.view for crop in crops).values()) == expected_counts
    compared_scores, compare = [], evaluation.compare_aucs
    monkeypatch.setattr(
        evaluation, "compare_aucs", lambda members, scores: compared_scores.append(scores) or compare(members, scores)
    )
    aucs = iter([0.5, 1])  # selects the site's statistics, which need new heatmaps
    monkeypatch.setattr(trainer.Candidate, "compute_validation_auc", lambda *_: next(aucs))
    bundle = train(tiled_cohort, tiled_parent, "local", recipe)
    members = tiled_cohort.get_split(Split.VALIDATION)
    for model, scores in ((tiled_parent, compared_scores[0].parent), (bundle, compared_scores[0].retrained)):
        rows = {row["study_instance_uid"]: row for row in score_members(tiled_cohort, members, model, "cpu")}
        expected = [
            [
                [rows[member.study_instance_uid][f"{side}_{finding}"] for side in ("left", "right")]
                for finding in ("benign", "malignant")
            ]
            for member in members
        ]
        np.testing.assert_allclose(scores, expected, atol=1e-5)


@pytest.mark.parametrize("heads_class", [FourViewHeads, OneImageHeads])
def test_breast_scores_of_chunks_equal_maximum_over_pairs(heads_class, monkeypatch):
    monkeypatch.setattr(heads, "CHUNK_SIZE", 8)
    torch.manual_seed(0)
    layers, counts = heads_class(8), dict(zip(View, torch.randint(1, 5, (4, 12)), strict=True))
    features = {view: heads.ViewFeatures(torch.randn(counts[view].sum(), 3, 8), counts[view]) for view in View}
    images_by_exam = zip(*(features[view].values.split(counts[view].tolist()) for view in View), strict=True)
    for images, scores in zip(images_by_exam, heads.compute_breast_scores(layers, features), strict=True):
        combinations = map(torch.stack, zip(*product(*images), strict=True))
        single_images = dict(zip(View, map(heads.ViewFeatures.from_single_images, combinations), strict=True))
        torch.testing.assert_close(scores, heads.compute_breast_scores(layers, single_images).amax(dim=0))


def test_argmax_by_group_selects_first_maximum_and_propagates_nan():
    scores = torch.tensor([[1, -math.inf], [5, 0], [3, -math.inf], [5, math.nan]])
    assert argmax_by_group(scores, torch.tensor([0, 1, 0, 1]), 2).tolist() == [[2, 0], [1, 3]]


@nyu_only
def test_resumed_training_gives_identical_weights(tiled_cohort, tiled_parent, monkeypatch):
    recipe, save = Recipe(epochs=2, effective_batch=4, batch_size=4), loop.TrainingRun._save_checkpoint
    uninterrupted = train(tiled_cohort, tiled_parent, "uninterrupted", recipe)

    def save_and_interrupt(run):
        save(run)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop.TrainingRun, "_save_checkpoint", save_and_interrupt)
        train(tiled_cohort, tiled_parent, "resumed", recipe)
    resumed = train(tiled_cohort, tiled_parent, "resumed", recipe)
    assert resumed.manifest.weights_hash == uninterrupted.manifest.weights_hash


def compute_release_0_2_0_run_hash(cohort, parent):
    exams_hash = hash_members([member for split in SPLITS for member in cohort.get_split(split)])
    settings = Recipe(epochs=0, patience=0).get_full_training_settings()
    return hashlib.sha256(f"{parent.manifest.weights_hash} {exams_hash} {settings}".encode()).hexdigest()


@nyu_only
def test_run_of_release_0_2_0_is_resumable_only_without_tiles(tiled_cohort, tiled_parent):
    untiled = replace(tiled_cohort, members=[get_member(tiled_cohort, index) for index in (0, 2, 6)])
    assert compute_run_hash(untiled, tiled_parent, Recipe()) == compute_release_0_2_0_run_hash(untiled, tiled_parent)
    run_directory = tiled_cohort.directory / "runs" / "local"
    run_directory.mkdir(parents=True)
    (run_directory / "checkpoint.pt").touch()
    (run_directory / loop.RUN_HASH_FILE).write_text(compute_release_0_2_0_run_hash(tiled_cohort, tiled_parent))
    with pytest.raises(DicomAiError, match="several images of a view"):
        train(tiled_cohort, tiled_parent, "local", Recipe())


@gmic_only
def test_feature_cache_of_release_0_2_0_is_not_read(tiled_cohort, tiled_parent):
    members, ensemble = [get_member(tiled_cohort, 1)], load_ensemble(tiled_parent)
    digest = hashlib.sha256(serialize_weights(ensemble) + b"fp32").hexdigest()
    stale_cache = FeatureCache(tiled_cohort.directory / "features" / digest[:16])
    stale_cache.load_array(members[0], lambda _: np.zeros(7, [("side", np.int64), ("values", np.float32)]))
    features = gmic.extract_features(create_job(tiled_cohort, tiled_parent, members), ensemble, members)
    assert features.view_indices.tolist() == [0, 0, 0, 1, 2, 2, 3]


@nyu_only
def test_site_heatmaps_do_not_use_patch_positions_of_release_0_2_0(tiled_cohort, tiled_parent):
    member = get_member(tiled_cohort, 1)
    job = create_job(tiled_cohort, tiled_parent, [member])
    exam = read_prepared_exam(job.get_prepared_path(member))
    stale_grids = [replace(grid, rows=grid.rows + 1, columns=grid.columns + 1) for grid in exam.grids]
    grids = SiteHeatmaps.from_networks(job, load_networks(tiled_parent)).load_grids(
        member, replace(exam, grids=stale_grids)
    )
    for grid, expected in zip(grids, exam.grids, strict=True):
        assert (grid.rows.tolist(), grid.columns.tolist()) == (expected.rows.tolist(), expected.columns.tolist())
        np.testing.assert_allclose(grid.probabilities, expected.probabilities, atol=1e-5)
