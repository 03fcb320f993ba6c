"""The trainer of GMIC: full training of every ensemble member, or refitting of their fusion layers.

In this module, `member` is a network of the ensemble, and a cohort's `Member` is called `exam`.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from pydantic import JsonValue
from torch import Tensor, nn
from torch.nn import functional

from dicom_ai.cohort.members import Member, Split
from dicom_ai.cohort.prepared import read_prepared_exam
from dicom_ai.mammogram.views import View
from dicom_ai.models.common.checkpoints import serialize_weights
from dicom_ai.models.common.findings import BENIGN, MALIGNANT
from dicom_ai.models.gmic.config import GmicConfig
from dicom_ai.models.gmic.engine import GmicEngine, MemberResult
from dicom_ai.models.gmic.model import load_ensemble
from dicom_ai.models.gmic.networks import Ensemble, EnsembleMember, Heads
from dicom_ai.training.feature_cache import load_features
from dicom_ai.training.head_fitting import compute_mean_and_scale, fit_regularized, fold_input_transform
from dicom_ai.training.job import SPLITS, TrainingJob, TrainingResult, ValidationScores
from dicom_ai.training.loader import WindowBatch
from dicom_ai.training.multiple_instance import argmax_by_group
from dicom_ai.training.recipe import Mode
from dicom_ai.training.record import History
from dicom_ai.training.targets import SIDES, Targets, compute_negative_log_likelihoods, sample_balanced_indices
from dicom_ai.training.trainers import Branch, LoopFactory, TrainingPlan

# GMIC has no published training code. Shen et al. searched learning rates of 3e-6 to 1e-4, and sparsity weights of
# 3e-6 to 3e-4.
LEARNING_RATE, SCRATCH_LEARNING_RATE = 2e-5, 1e-4
SPARSITY_WEIGHT = 3e-5  # of the L1 penalty on the saliency maps
HEAD_MODE_CONTROL_COUNT = 10_000  # limited because head mode holds all features in memory, 60 KB per exam

_SIDE_INDEX_BY_VIEW = [SIDES.index(view.side) for view in View]

type MemberLogits = tuple[Tensor, Tensor, Tensor]  # fusion, local and saliency


class GmicTrainer:
    """The `Trainer` of the family `gmic`."""

    def train_full(self, job: TrainingJob, create_loop: LoopFactory) -> TrainingResult:
        """Train every ensemble member of `job` with the loop that `create_loop` returns."""
        config, parent = GmicConfig.from_manifest(job.parent.manifest), load_ensemble(job.parent)
        ensemble = _create_random_ensemble(config, job.recipe.seed) if job.recipe.scratch else load_ensemble(job.parent)
        loop = create_loop(create_plan(ensemble, config, job.recipe.scratch))
        history, settings = loop.fit(_create_targets(job, parent))
        settings["sparsity_weight"] = SPARSITY_WEIGHT
        validation_features = extract_features(job, ensemble, job.members[Split.VALIDATION])
        return _create_result(job, parent, ensemble, validation_features, settings, history)

    def refit_heads(self, job: TrainingJob) -> TrainingResult:
        """Refit the fusion layer of every ensemble member of `job`."""
        parent, ensemble = load_ensemble(job.parent), load_ensemble(job.parent)
        job = _subsample_controls(job)
        targets = _create_targets(job, parent)
        train_set, validation_set = (
            LabelledImages(extract_features(job, parent, job.members[split]), targets[split]) for split in SPLITS
        )
        settings = {
            "penalty": fit_heads(ensemble, train_set, validation_set),
            "train_exams_used": len(job.members[Split.TRAIN]),
        }
        return _create_result(job, parent, ensemble, validation_set.features, settings, history=None)


TRAINER = GmicTrainer()


class MemberBranch(Branch):
    """One ensemble member, applied to every image of a batch."""

    def __init__(self, member: EnsembleMember, top_fraction: float) -> None:
        super().__init__()
        self.views, self.member, self.top_fraction = tuple(View), member, top_fraction

    def forward(self, pixels: Tensor) -> MemberLogits:
        """Return the logits for `pixels` in float32, also under mixed precision."""
        outputs = self.member(pixels)
        return outputs.fusion_logits.float(), outputs.local_logits.float(), outputs.saliency_logits.float()

    def compute_losses(self, outputs: MemberLogits, windows: WindowBatch, targets: Targets) -> Tensor:
        """Return the losses for `targets` as (exams, findings, sides), summed over the `windows` of each breast.

        The loss of an image is the cross-entropy of its three `outputs` plus the L1 penalty on its saliency maps.
        """
        fusion_logits, local_logits, saliency_logits = outputs
        labels = get_image_labels(fusion_logits, windows.exam_indices, windows.side_indices, targets)
        image_losses = (
            _compute_cross_entropies(fusion_logits, labels)
            + _compute_cross_entropies(local_logits, labels)
            + _compute_cross_entropies(compute_global_logits(saliency_logits, self.top_fraction), labels)
            + SPARSITY_WEIGHT * saliency_logits.sigmoid().sum(dim=(2, 3))
        )
        return _sum_by_breast(image_losses, windows.exam_indices, windows.side_indices, len(targets))

    def select_images(self, images: Mapping[View, Iterable[Tensor]]) -> tuple[Mapping[View, Tensor], Tensor]:
        """Return the image of each view in `images` with the highest fusion output, and the breasts' scores."""
        maxima = [torch.cat([self(pixels)[0] for pixels in images[view]]).cpu().max(dim=0) for view in images]
        side_indices = torch.tensor([SIDES.index(view.side) for view in images])
        view_scores = torch.stack([maximum.values for maximum in maxima]).sigmoid()
        scores = _average_by_breast(view_scores, torch.zeros_like(side_indices), side_indices, exam_count=1)
        # A view does not affect the other breast. With the same index for both, one pass trains both breasts.
        indices = [maximum.indices[:, None].expand(-1, len(SIDES)) for maximum in maxima]
        return dict(zip(images, indices, strict=True)), scores[0]


def create_plan(ensemble: Ensemble, config: GmicConfig, scratch: bool) -> TrainingPlan:
    """Return a plan with one branch for each member of `ensemble`, which has `config`.

    All branches receive the same batches, so that each exam is read once. `scratch` selects a higher learning rate.
    """
    rows, columns = config.geometry.cc_window

    def estimate_exam_bytes(dtype: torch.dtype) -> float:
        # Per pixel: the input, the activations of one member, and the indices of its max pooling.
        window_bytes = rows * columns * (dtype.itemsize * (1 + 1.25 * config.tower_width) + config.tower_width / 2)
        patch_bytes = config.patches * config.patch_px**2 * config.patch_width * (2 * dtype.itemsize + 0.5)
        return len(View) * (window_bytes + patch_bytes)

    branches = map(MemberBranch, ensemble.members, config.top_shares, strict=True)
    return TrainingPlan(
        branches={f"member{index}": branch for index, branch in enumerate(branches, 1)},
        geometry=config.geometry,
        has_heatmaps=False,
        backbone_width=config.tower_width,
        estimate_exam_bytes=estimate_exam_bytes,
        learning_rate=SCRATCH_LEARNING_RATE if scratch else LEARNING_RATE,
        is_balanced=True,
    )


def get_image_labels(logits: Tensor, exam_indices: Tensor, side_indices: Tensor, targets: Targets) -> Tensor:
    """Return the labels in `targets` of each image's breast, with the shape of `logits`: (images, findings).

    `logits` has one image for each view. `exam_indices` and `side_indices` identify the breast of each image.
    """
    scores = _average_by_breast(logits.detach().sigmoid(), exam_indices, side_indices, len(targets))
    return targets.resolve_breast_labels(scores)[exam_indices, :, side_indices]


def compute_global_logits(saliency_logits: Tensor, top_fraction: float) -> Tensor:
    """Return the logit of the mean probability of the highest `top_fraction` of cells in each saliency map.

    `saliency_logits` has the shape (images, findings, rows, columns).
    """
    cells = saliency_logits.flatten(2)
    top_logits = cells.topk(max(1, round(top_fraction * cells.shape[-1])), dim=-1).values
    # The odds are sum(p) / sum(1 − p). In log space they stay finite when the sigmoid saturates.
    return functional.logsigmoid(top_logits).logsumexp(dim=-1) - functional.logsigmoid(-top_logits).logsumexp(dim=-1)


@dataclass(frozen=True, eq=False)
class ImageFeatures:
    """The input of each member's fusion layer, for the central window of every image of some exams."""

    values: Tensor  # (images, members, features)
    exam_indices: Tensor  # for each image, the index of its exam
    view_indices: Tensor  # for each image, the index of its view in `View`
    exam_count: int

    def reduce_by_view(self, image_outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the maximum of `image_outputs`, of shape (images, findings), over the images of each exam's views.

        Also return the exam index and the side index of each of these views.
        """
        keys, group_indices = torch.unique(self.exam_indices * len(View) + self.view_indices, return_inverse=True)
        maxima = image_outputs.gather(0, argmax_by_group(image_outputs, group_indices, len(keys)))
        return maxima, keys // len(View), torch.tensor(_SIDE_INDEX_BY_VIEW)[keys % len(View)]


@dataclass(frozen=True, eq=False)
class LabelledImages:
    """The image features of some exams and their labels."""

    features: ImageFeatures
    targets: Targets


def extract_features(job: TrainingJob, ensemble: Ensemble, exams: Sequence[Member]) -> ImageFeatures:
    """Return the features of `exams` from the inference engine of `ensemble`, cached in the cohort of `job`."""
    engine = GmicEngine(ensemble, GmicConfig.from_manifest(job.parent.manifest), job.feature_precision, str(job.device))
    heads = [member.heads for member in ensemble.members]
    image_dtype = np.dtype([("view", np.int64), ("values", np.float32, (len(heads), heads[0].fusion.in_features))])

    def compute_features(exam: Member) -> np.ndarray:
        crops = read_prepared_exam(job.get_prepared_path(exam), heatmaps=False).crops
        images = [
            (list(View).index(crop.view), list(map(_compute_fusion_input, heads, results, strict=True)))
            for crop, results in zip(crops, engine.run_members(crops), strict=True)
        ]
        return np.array(images, image_dtype)

    features_by_exam = load_features(
        job, exams, serialize_weights(ensemble) + engine.compute_precision.encode(), compute_features
    )
    return ImageFeatures(
        values=torch.from_numpy(np.concatenate([images["values"] for images in features_by_exam])),
        exam_indices=torch.tensor([exam_index for exam_index, images in enumerate(features_by_exam) for _ in images]),
        view_indices=torch.from_numpy(np.concatenate([images["view"] for images in features_by_exam])),
        exam_count=len(exams),
    )


@torch.no_grad()
def compute_breast_scores(ensemble: Ensemble, features: ImageFeatures) -> Tensor:
    """Return the scores of `ensemble` for `features`, of shape (exams, findings, sides).

    As in inference, an image's score is the mean over the members, a view's is the maximum over its images, and a
    breast's is the mean over its views.
    """
    image_scores = torch.stack(list(_compute_member_logits(ensemble, features))).sigmoid().mean(dim=0)
    return _average_by_breast(*features.reduce_by_view(image_scores), features.exam_count)


def fit_heads(ensemble: Ensemble, train_set: LabelledImages, validation_set: LabelledImages) -> float:
    """Refit the fusion layers of `ensemble` to `train_set`, and return the best penalty on `validation_set`."""
    layers = [member.heads.fusion for member in ensemble.members]
    means, scales = compute_mean_and_scale(train_set.features.values)

    def standardize_features(dataset: LabelledImages) -> LabelledImages:
        values = (dataset.features.values - means) / scales
        return LabelledImages(replace(dataset.features, values=values), dataset.targets)

    for layer, mean, scale in zip(layers, means, scales, strict=True):
        fold_input_transform(layer, mean, scale)
    penalty = fit_regularized(
        nn.ModuleList(layers),
        unpenalized=[layer.bias for layer in layers],
        train_loss=partial(_compute_loss_terms, ensemble, standardize_features(train_set)),
        validation_loss=partial(_compute_loss_terms, ensemble, standardize_features(validation_set)),
    )
    for layer, mean, scale in zip(layers, means, scales, strict=True):
        fold_input_transform(layer, -mean / scale, 1 / scale)
    return penalty


def _create_random_ensemble(config: GmicConfig, seed: int) -> Ensemble:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return Ensemble(config).eval()


def _subsample_controls(job: TrainingJob) -> TrainingJob:
    exams = job.members[Split.TRAIN]
    indices = sample_balanced_indices(exams, np.random.default_rng(job.recipe.seed), HEAD_MODE_CONTROL_COUNT)
    return replace(job, members={**job.members, Split.TRAIN: [exams[index] for index in indices]})


def _create_targets(job: TrainingJob, parent: Ensemble) -> dict[Split, Targets]:
    targets_by_split = {}
    for split, exams in job.members.items():
        targets = Targets.from_members(exams)
        if job.distills_benign_score:
            parent_scores = compute_breast_scores(parent, extract_features(job, parent, exams))
            targets = targets.replace_benign_labels(parent_scores[:, BENIGN])
        elif not job.has_benign_labels:
            # Patch selection weights both saliency maps equally, so an untrained benign map would select arbitrary
            # patches. That map is therefore trained on the cancer labels, and the model outputs no benign score.
            targets = targets.replace_benign_labels(
                targets.breast_labels[:, MALIGNANT], targets.exam_labels[:, MALIGNANT]
            )
        targets_by_split[split] = targets
    return targets_by_split


def _create_result(
    job: TrainingJob,
    parent: Ensemble,
    ensemble: Ensemble,
    validation_features: ImageFeatures,
    settings: Mapping[str, JsonValue],
    history: History | None,
) -> TrainingResult:
    parent_scores = compute_breast_scores(parent, extract_features(job, parent, job.members[Split.VALIDATION]))
    return TrainingResult(
        config=GmicConfig.from_manifest(job.parent.manifest).to_dict(),
        weights=serialize_weights(ensemble),
        settings=settings,
        history=history,
        four_view=None,
        one_image=ValidationScores(compute_breast_scores(ensemble, validation_features), parent_scores),
        card_rows=_create_card_rows(job),
    )


def _create_card_rows(job: TrainingJob) -> dict[str, str]:
    if job.recipe.mode is Mode.HEAD:
        return {"Retrained": "each member's fusion layer alone, held near the parent's", "Heatmaps": "the parent's"}
    return {
        "Retrained": f"all of every member, from {job.recipe.initial_weights_description}",
        "Heatmaps": "learned with the score",
    }


def _average_by_breast(scores: Tensor, exam_indices: Tensor, side_indices: Tensor, exam_count: int) -> Tensor:
    """Reduce `scores` from (images, findings) to (exams, findings, sides), with NaN for a breast that has no image."""
    counts = _sum_by_breast(torch.ones_like(scores), exam_indices, side_indices, exam_count)
    return _sum_by_breast(scores, exam_indices, side_indices, exam_count) / counts


def _sum_by_breast(values: Tensor, exam_indices: Tensor, side_indices: Tensor, exam_count: int) -> Tensor:
    """Reduce `values` from (images, findings) to (exams, findings, sides)."""
    totals = values.new_zeros(exam_count, len(SIDES), values.shape[1])
    return totals.index_put((exam_indices, side_indices), values, accumulate=True).transpose(1, 2)


def _compute_cross_entropies(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the cross-entropy of each of `logits`, or 0 where its label in `labels` is unknown."""
    log_present, log_absent = functional.logsigmoid(logits), functional.logsigmoid(-logits)
    return compute_negative_log_likelihoods(log_present, log_absent, labels)


@torch.inference_mode()
def _compute_fusion_input(heads: Heads, result: MemberResult) -> np.ndarray:
    return heads.concatenate_features(
        result.feature_map.pool_max(), heads.apply_attention(result.patch_features)
    ).numpy()


def _compute_member_logits(ensemble: Ensemble, features: ImageFeatures) -> Iterator[Tensor]:
    for member, values in zip(ensemble.members, features.values.unbind(dim=1), strict=True):
        yield member.heads.fusion(values)


def _compute_loss_terms(ensemble: Ensemble, dataset: LabelledImages) -> Iterator[Tensor]:
    """Yield the loss of each member on its highest image of each view, averaged over the exams."""
    features = dataset.features
    for image_logits in _compute_member_logits(ensemble, features):
        logits, exam_indices, side_indices = features.reduce_by_view(image_logits)
        labels = get_image_labels(logits, exam_indices, side_indices, dataset.targets)
        yield _compute_cross_entropies(logits, labels).sum(dim=1).sum() / features.exam_count
