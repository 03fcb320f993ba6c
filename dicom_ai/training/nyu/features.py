"""Cached outputs of NYU's frozen networks for prepared exams: backbone features and recomputed heatmaps."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from dicom_ai.audit.statistics.roc import compute_auc
from dicom_ai.cohort.members import Member
from dicom_ai.cohort.prepared import read_prepared_exam
from dicom_ai.mammogram.views import View
from dicom_ai.models.common.checkpoints import serialize_weights
from dicom_ai.models.common.maps import PatchGrid
from dicom_ai.models.nyu.config import Geometry, NyuConfig
from dicom_ai.models.nyu.engine import NyuEngine, RandomGenerators, sample_windows
from dicom_ai.models.nyu.networks import PATCH_BENIGN, PATCH_MALIGNANT, Networks, PatchClassifier
from dicom_ai.models.protocol import PreparedImages
from dicom_ai.training.evaluation import compute_exam_scores
from dicom_ai.training.feature_cache import FeatureCache, load_features
from dicom_ai.training.job import TrainingJob
from dicom_ai.training.nyu.heads import Features, ViewFeatures, compute_breast_scores

MAX_TRAIN_ROUNDS = 4
TARGET_WINDOW_COUNT = 4000  # per view, over all training exams


def select_train_round_count(exam_count: int) -> int:
    """Return the number of augmented windows per image for fitting heads to `exam_count` exams.

    More windows improve the fit on a small cohort, and only cost time on a large one.
    """
    return max(1, min(MAX_TRAIN_ROUNDS, TARGET_WINDOW_COUNT // exam_count))


@dataclass(frozen=True, eq=False)
class SiteHeatmaps:
    """The heatmaps of a patch classifier that differs from the one that prepared the cohort.

    They are cached without the offset, so that trying another offset needs no forward pass.
    """

    engine: NyuEngine
    cache: FeatureCache
    offset: float = 0  # added to the classifier's benign and malignant logits

    @classmethod
    def from_networks(cls, job: TrainingJob, networks: Networks) -> SiteHeatmaps:
        """Return the heatmaps of a copy of the patch classifier in `networks`, for the exams of `job`."""
        assert networks.patch
        geometry = NyuConfig.from_manifest(job.parent.manifest).geometry
        engine = NyuEngine(copy.deepcopy(networks), geometry, job.feature_precision, str(job.device))
        return cls(
            engine,
            FeatureCache.from_key(job.cohort, serialize_weights(networks.patch) + engine.compute_precision.encode()),
        )

    @cached_property
    def cache_key(self) -> bytes:
        """A key that identifies the patch classifier, its precision and the offset."""
        return f"{self.cache.directory.name} {self.offset}".encode()

    def load_grids(self, member: Member, stored_images: PreparedImages) -> Sequence[PatchGrid]:
        """Return new patch grids for the exam `member`, whose crops and stored grids are in `stored_images`.

        The positions are cached too, because release 0.2.0 stored other positions for several images of a view.
        """

        def compute_grids(_: Member) -> np.ndarray:
            grids = filter(None, self.engine.compute_patch_grids(stored_images.crops))
            return np.concatenate([_flatten_grid(grid) for grid in grids])

        stored_grids = [grid for grid in stored_images.grids if grid]
        end_indices = np.cumsum([_flatten_grid(grid).size for grid in stored_grids])
        values_by_image = np.split(self.cache.load_array(member, compute_grids), end_indices[:-1])
        grids = map(_unflatten_grid, values_by_image, stored_grids, strict=True)
        return [replace(grid, probabilities=shift_probabilities(grid.probabilities, self.offset)) for grid in grids]


def _flatten_grid(grid: PatchGrid) -> np.ndarray:
    return np.concatenate([grid.rows, grid.columns, grid.probabilities.ravel()], dtype=np.float32)


def _unflatten_grid(values: np.ndarray, template: PatchGrid) -> PatchGrid:
    """Return the grid that `_flatten_grid` converted to `values`. It has the shape and the patch size of `template`."""
    rows, columns, probabilities = np.split(values, np.cumsum([len(template.rows), len(template.columns)]))
    return PatchGrid(
        rows.astype(int), columns.astype(int), template.patch_size, probabilities.reshape(template.probabilities.shape)
    )


def shift_probabilities(probabilities: np.ndarray, offset: float) -> np.ndarray:
    """Return `probabilities`, of shape (findings, rows, columns), with `offset` added to the logit of each finding."""
    no_finding = np.maximum(1 - probabilities.sum(axis=0), 0)
    findings = probabilities * np.exp(offset)
    return np.asarray(findings / (no_finding + findings.sum(axis=0)), np.float32)


@torch.no_grad()
def add_logit_offset(network: PatchClassifier, offset: float) -> None:
    """Add `offset` to the benign and malignant output biases of `network`. A negative offset lowers both heatmaps."""
    network.classifier.bias[[PATCH_BENIGN, PATCH_MALIGNANT]] += offset


@dataclass(frozen=True, eq=False)
class FeatureExtractor:
    """Computes the backbone features of a job's exams. Only the heads of `networks` may change while it is in use."""

    job: TrainingJob
    networks: Networks
    heatmaps: SiteHeatmaps | None = None  # None selects the heatmaps that the cohort stores

    @cached_property
    def geometry(self) -> Geometry:
        """The parent's input geometry."""
        return NyuConfig.from_manifest(self.job.parent.manifest).geometry

    def extract_train_features(self, members: Sequence[Member], *, one_image: bool = False) -> Features:
        """Return the features of `members` for the first few augmentation rounds, for `one_image` heads if set."""
        return self._extract_features(members, select_train_round_count(len(members)), one_image)

    def extract_inference_features(self, members: Sequence[Member], *, one_image: bool = False) -> Features:
        """Return the features of `members` for all augmentation rounds of inference, for `one_image` heads if set."""
        return self._extract_features(members, self.geometry.rounds, one_image)

    def compute_cancer_auc(self, members: Sequence[Member], round_count: int) -> float:
        """Return the exam-level AUC of the current four-view heads on `members`, with `round_count` windows each."""
        features = self._extract_features(members, round_count, one_image=False)
        scores = compute_exam_scores(compute_breast_scores(self.networks.heads, features))
        return compute_auc(scores.numpy(), [member.malignant.anywhere for member in members])

    def load_images(self, member: Member) -> PreparedImages:
        """Return the crops of the exam `member`, with the heatmaps that these backbones receive."""
        images = read_prepared_exam(self.job.get_prepared_path(member), heatmaps=self.networks.patch is not None)
        return PreparedImages(images.crops, self.heatmaps.load_grids(member, images)) if self.heatmaps else images

    @cached_property
    def _engine(self) -> NyuEngine:
        return NyuEngine(self.networks, self.geometry, self.job.feature_precision, str(self.job.device))

    def _extract_features(self, members: Sequence[Member], round_count: int, one_image: bool) -> Features:
        networks, geometry = self.networks, replace(self.geometry, rounds=round_count)

        def compute_features(member: Member) -> np.ndarray:
            images = self.load_images(member)
            windows = sample_windows(images.crops, geometry, RandomGenerators().windows)
            inputs = [
                (crop, grid, window)
                for crop, grid, crop_windows in zip(images.crops, images.grids, windows, strict=True)
                for window in crop_windows
            ]
            pooled = self._engine.compute_features(inputs, one_image).float()
            values = torch.unflatten(pooled, 0, (-1, round_count)).numpy()
            view_indices = [list(View).index(crop.view) for crop in images.crops]
            image_dtype = np.dtype([("view", np.int64), ("values", np.float32, values.shape[1:])])
            return np.array(list(zip(view_indices, values, strict=True)), image_dtype)

        backbones = networks.one_image_towers if one_image and networks.one_image_towers else networks.towers
        heatmap_key = self.heatmaps.cache_key if self.heatmaps else b""
        cache_key = (
            heatmap_key + serialize_weights(backbones) + f"{round_count} {self._engine.compute_precision}".encode()
        )
        exams = load_features(self.job, members, cache_key, compute_features)
        features = {}
        for view_index, view in enumerate(View):
            values = [images["values"][images["view"] == view_index] for images in exams]
            features[view] = ViewFeatures(torch.from_numpy(np.concatenate(values)), torch.tensor([*map(len, values)]))
        return features
