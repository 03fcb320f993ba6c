"""Trains NYU's four-view classifier, fully or in its heads only, and then fits its one-image heads."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from pydantic import JsonValue
from torch import Tensor

from dicom_ai.arrays import IndexArray
from dicom_ai.cohort.members import Member, Split
from dicom_ai.mammogram.views import Projection, View
from dicom_ai.models.common.checkpoints import serialize_weights
from dicom_ai.models.common.findings import BENIGN
from dicom_ai.models.nyu.config import NyuConfig, OneImageForm
from dicom_ai.models.nyu.model import load_networks
from dicom_ai.models.nyu.networks import Networks
from dicom_ai.training.job import SPLITS, TrainingJob, TrainingResult, ValidationScores
from dicom_ai.training.loader import WindowBatch
from dicom_ai.training.nyu.batch_norm import adapt_batch_norm
from dicom_ai.training.nyu.features import FeatureExtractor
from dicom_ai.training.nyu.heads import (
    PRESENT,
    LabelledExams,
    ViewFeatures,
    compute_breast_scores,
    compute_projection_losses,
    fit_heads,
    group_by_finding_and_side,
    select_image_pairs,
)
from dicom_ai.training.recipe import PAPER_LEARNING_RATE, Mode
from dicom_ai.training.record import History
from dicom_ai.training.targets import SIDES, Targets
from dicom_ai.training.trainers import Branch, LoopFactory, TrainingPlan

MAX_ADAPTATION_EXAMS = 500  # per split; limited because new heatmaps take as long as the preparation of an exam
PARENT_STATISTICS, SITE_STATISTICS = "the parent's", "the site's"  # stored as `batch_norm_statistics` in the record

log = logging.getLogger(__name__)


class NyuTrainer:
    """The `Trainer` of the family `nyu`."""

    def train_full(self, job: TrainingJob, create_loop: LoopFactory) -> TrainingResult:
        """Train the backbones and the four-view heads of `job` with the loop that `create_loop` returns."""
        parent = FeatureExtractor(job, load_networks(job.parent))
        config, networks = _initialize_networks(job)
        loop = create_loop(create_plan(networks, config))
        targets = _create_targets(job, parent)
        history, settings = loop.fit(targets)
        candidate = Candidate.from_all_exams(FeatureExtractor(job, networks), targets)
        return _create_result(parent, candidate, config, settings, history)

    def refit_heads(self, job: TrainingJob) -> TrainingResult:
        """Refit the heads of `job`, with the parent's or the site's batch-norm statistics, whichever scores better."""
        parent = FeatureExtractor(job, load_networks(job.parent))
        config, networks = _initialize_networks(job)
        candidate, settings = _fit_best_candidate(job, networks, _create_targets(job, parent))
        return _create_result(parent, candidate, config, settings, history=None)


TRAINER = NyuTrainer()


class ProjectionBranch(Branch):
    """The backbone and the four-view head of one projection."""

    def __init__(self, networks: Networks, projection: Projection) -> None:
        super().__init__()
        self.views = tuple(view for view in View if view.projection is projection)
        # The attribute names are keys in the checkpoint.
        self.tower, self.head = networks.towers[projection], networks.heads.get_head(projection)

    def forward(self, pixels: Tensor) -> Tensor:
        """Return log-probabilities of shape (exams, findings, sides, 2). `pixels` alternates left and right views."""
        exam_count = len(pixels) // len(SIDES)
        bilateral_features = self.tower(pixels).view(exam_count, -1)
        return group_by_finding_and_side(self.head(bilateral_features))

    def compute_losses(self, outputs: Tensor, windows: WindowBatch, targets: Targets) -> Tensor:
        """Return the losses of this projection's `outputs` for `targets`. `windows` is not needed."""
        return compute_projection_losses(outputs, targets)

    def select_images(self, images: Mapping[View, Iterable[Tensor]]) -> tuple[Mapping[View, Tensor], Tensor]:
        """Return the pair of a left and a right image in `images` that is highest for each output, and its score."""
        values = [torch.stack([self.tower(pixels) for pixels in images[view]]) for view in self.views]
        left, right = (ViewFeatures(view_values, torch.tensor([len(view_values)])) for view_values in values)
        log_probabilities, *image_indices = select_image_pairs(self.head, left, right)
        indices_by_view = {view: indices[0] for view, indices in zip(self.views, image_indices, strict=True)}
        return indices_by_view, log_probabilities[0, 0, ..., PRESENT].exp()


def create_plan(networks: Networks, config: NyuConfig) -> TrainingPlan:
    """Return a plan with one branch for each projection of `networks`, which have `config`."""
    width = config.architecture.tower_width
    rows, columns = config.geometry.cc_window

    def estimate_exam_bytes(dtype: torch.dtype) -> float:
        # Per pixel: the input of both branches, the activations of one, and the indices of its max pooling.
        return rows * columns * (dtype.itemsize * (12 + 2.5 * width) + width)

    return TrainingPlan(
        branches={projection.name: ProjectionBranch(networks, projection) for projection in Projection},
        geometry=config.geometry,
        has_heatmaps=config.architecture.heatmaps,
        backbone_width=width,
        estimate_exam_bytes=estimate_exam_bytes,
        learning_rate=PAPER_LEARNING_RATE,
    )


@dataclass(frozen=True, eq=False)
class Candidate:
    """A candidate model with frozen backbones, and the exams to which its heads are fitted."""

    extractor: FeatureExtractor
    targets: Mapping[Split, Targets]
    exam_indices: Mapping[Split, IndexArray]

    @classmethod
    def from_all_exams(cls, extractor: FeatureExtractor, targets: Mapping[Split, Targets]) -> Candidate:
        """Return the candidate for `extractor` whose heads are fitted to every exam in `targets`."""
        return cls(extractor, targets, {split: np.arange(len(targets[split])) for split in SPLITS})

    def load_datasets(self, *, one_image: bool = False) -> tuple[LabelledExams, LabelledExams]:
        """Return the train and validation sets for the four-view heads, or for the `one_image` heads."""
        extractor, indices = self.extractor, self.exam_indices
        train_members, validation_members = (_get_members(extractor.job, split, indices[split]) for split in SPLITS)
        train_targets, validation_targets = (self.targets[split][indices[split]] for split in SPLITS)
        train_features = extractor.extract_train_features(train_members, one_image=one_image)
        validation_features = extractor.extract_inference_features(validation_members, one_image=one_image)
        return LabelledExams(train_features, train_targets), LabelledExams(validation_features, validation_targets)

    def compute_validation_auc(self, exam_indices: IndexArray) -> float:
        """Return the exam-level cancer AUC on the validation exams at `exam_indices`."""
        members = _get_members(self.extractor.job, Split.VALIDATION, exam_indices)
        return self.extractor.compute_cancer_auc(members, self.extractor.geometry.rounds)


def _initialize_networks(job: TrainingJob) -> tuple[NyuConfig, Networks]:
    """Return the new model's config and networks: random weights, overwritten by the parent's that remain valid.

    One-image heads are valid only for the backbones that they were fitted to, so full training reinitialises them.
    """
    config, inherited_weights = NyuConfig.from_manifest(job.parent.manifest), load_networks(job.parent).state_dict()
    architecture = config.architecture
    if job.recipe.mode is Mode.FULL or architecture.one_image is OneImageForm.NONE:
        architecture = replace(architecture, one_image=OneImageForm.SHARED_BACKBONES)
        prefixes = ("patch.",) if job.recipe.scratch else ("patch.", "towers.", "heads.")
        inherited_weights = {name: value for name, value in inherited_weights.items() if name.startswith(prefixes)}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(job.recipe.seed)
        networks = Networks(architecture)
    networks.load_state_dict(networks.state_dict() | inherited_weights)
    return NyuConfig(architecture=architecture, geometry=config.geometry), networks.eval()


def _create_targets(job: TrainingJob, parent: FeatureExtractor) -> dict[Split, Targets]:
    targets = {split: Targets.from_members(members) for split, members in job.members.items()}
    if job.distills_benign_score:
        extractors = {Split.TRAIN: parent.extract_train_features, Split.VALIDATION: parent.extract_inference_features}
        for split, extract_features in extractors.items():
            parent_scores = compute_breast_scores(parent.networks.heads, extract_features(job.members[split]))
            targets[split] = targets[split].replace_benign_labels(parent_scores[:, BENIGN])
    return targets


def _fit_best_candidate(
    job: TrainingJob, networks: Networks, targets: Mapping[Split, Targets]
) -> tuple[Candidate, dict[str, JsonValue]]:
    """Fit the four-view heads with the parent's and with the site's batch-norm statistics.

    Return the candidate with the higher validation AUC, and the selected settings.
    """
    generator = np.random.default_rng(job.recipe.seed)
    subset_indices = {split: _sample_adaptation_indices(job.members[split], generator) for split in SPLITS}
    candidates = {PARENT_STATISTICS: Candidate.from_all_exams(FeatureExtractor(job, networks), targets)}
    if not job.recipe.keep_statistics:
        extractor = adapt_batch_norm(job, networks, _get_members(job, Split.TRAIN, subset_indices[Split.TRAIN]))
        candidates[SITE_STATISTICS] = Candidate(extractor, targets, subset_indices)

    penalties, aucs = {}, {}
    for name, candidate in candidates.items():
        penalties[name] = fit_heads(candidate.extractor.networks.heads, *candidate.load_datasets())
        aucs[name] = candidate.compute_validation_auc(subset_indices[Split.VALIDATION])
        log.info("With %s batch-norm statistics, validation AUC is %.3f.", name, aucs[name])
    best_name = max(aucs, key=aucs.__getitem__)  # a tie selects the parent's statistics
    settings: dict[str, JsonValue] = {
        "batch_norm_statistics": best_name,
        "validation_auc_by_statistics": ", ".join(f"{name} {value:.3f}" for name, value in aucs.items()),
        "train_exams_used": len(candidates[best_name].exam_indices[Split.TRAIN]),
        "four_view_penalty": penalties[best_name],
    }
    if heatmaps := candidates[best_name].extractor.heatmaps:
        settings["heat_offset"] = heatmaps.offset
    return candidates[best_name], settings


def _sample_adaptation_indices(members: Sequence[Member], generator: np.random.Generator) -> IndexArray:
    """Return the indices of at most `MAX_ADAPTATION_EXAMS` of `members`, with the two classes balanced if possible."""
    has_cancer = np.array([member.malignant.anywhere for member in members])
    minority, majority = sorted((np.flatnonzero(has_cancer), np.flatnonzero(~has_cancer)), key=len)
    minority = generator.permutation(minority)[: MAX_ADAPTATION_EXAMS // 2]
    majority = generator.permutation(majority)[: MAX_ADAPTATION_EXAMS - len(minority)]
    return np.sort(np.concatenate([minority, majority]))


def _get_members(job: TrainingJob, split: Split, indices: IndexArray) -> list[Member]:
    return [job.members[split][index] for index in indices]


def _create_result(
    parent: FeatureExtractor,
    candidate: Candidate,
    config: NyuConfig,
    settings: Mapping[str, JsonValue],
    history: History | None,
) -> TrainingResult:
    """Fit the one-image heads of `candidate`, and score the validation split with it and with `parent`."""
    job, networks = parent.job, candidate.extractor.networks
    assert networks.one_image_heads
    one_image_penalty = fit_heads(networks.one_image_heads, *candidate.load_datasets(one_image=True))
    parent_four_view, parent_one_image = _score_validation_split(parent)
    four_view, one_image = _score_validation_split(candidate.extractor)
    assert one_image is not None
    return TrainingResult(
        config=config.to_dict(),
        weights=serialize_weights(networks),
        settings={**settings, "one_image_penalty": one_image_penalty},
        history=history,
        four_view=ValidationScores(four_view, parent_four_view),
        one_image=ValidationScores(one_image, parent_one_image),
        card_rows=_create_card_rows(
            job, config, has_site_statistics=settings["batch_norm_statistics"] == SITE_STATISTICS
        ),
    )


def _score_validation_split(extractor: FeatureExtractor) -> tuple[Tensor, Tensor | None]:
    """Return the breast scores of the four-view heads, and those of the one-image heads if the model has them."""
    members = extractor.job.members[Split.VALIDATION]
    four_view = compute_breast_scores(extractor.networks.heads, extractor.extract_inference_features(members))
    if heads := extractor.networks.one_image_heads:
        return four_view, compute_breast_scores(heads, extractor.extract_inference_features(members, one_image=True))
    return four_view, None


def _create_card_rows(job: TrainingJob, config: NyuConfig, has_site_statistics: bool) -> dict[str, str]:
    heatmaps = "the parent's: its patch classifier is unchanged"
    if job.recipe.mode is Mode.FULL:
        retrained = f"towers and heads, from {job.recipe.initial_weights_description}"
    elif has_site_statistics:
        retrained = "the heads, held near the parent's, and batch-norm statistics measured on this site's images"
        heatmaps = "new: the patch classifier has this site's statistics and heat offset. Only scores were validated."
    else:
        retrained = "the heads alone, held near the parent's"
    return {"Retrained": retrained} | ({"Heatmaps": heatmaps} if config.architecture.heatmaps else {})
