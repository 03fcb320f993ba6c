"""Domain adaptation without gradients: new batch-norm statistics from a site's images, and a heatmap offset.

A different tone curve, sharpening or noise level shifts the activations of every layer away from the stored statistics.
The patch classifier then gives high probabilities on healthy tissue, which refitted heads cannot correct.

New statistics alone leave the heatmaps biased, because the class distribution of a site's patches differs from that of
the classifier's training set, and the backbones are very sensitive to that bias. An offset on the logits removes it.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched

import numpy as np
import torch
from torch import Tensor
from torch.optim.swa_utils import update_bn

from dicom_ai.cohort.members import Member
from dicom_ai.cohort.prepared import read_prepared_exam
from dicom_ai.jobs.progress import track_progress
from dicom_ai.mammogram.views import Projection
from dicom_ai.models.common.crop import Crop, compute_mean_and_std
from dicom_ai.models.common.window_input import extract_window
from dicom_ai.models.common.windows import sample_round
from dicom_ai.models.nyu.config import NyuConfig
from dicom_ai.models.nyu.networks import Networks, PatchClassifier
from dicom_ai.training.job import TrainingJob
from dicom_ai.training.nyu.features import FeatureExtractor, SiteHeatmaps, add_logit_offset

SAMPLE_EXAM_COUNT = 48  # exams on which the statistics are estimated
PATCHES_PER_IMAGE = 8
PATCH_BATCH_SIZE, WINDOW_BATCH_SIZE = 64, 8
HEATMAP_OFFSETS = (0, -2, 2, -4, 4, -6, -8)  # in a tie, the first is selected


def adapt_batch_norm(job: TrainingJob, networks: Networks, members: Sequence[Member]) -> FeatureExtractor:
    """Return an extractor for `job` with a copy of `networks` whose statistics are estimated on `members`.

    The patch classifier is adapted first, because its heatmaps are an input of the backbones.
    """
    networks, generator = copy.deepcopy(networks), np.random.default_rng(job.recipe.seed)
    sampled_members = [members[index] for index in generator.permutation(len(members))[:SAMPLE_EXAM_COUNT].tolist()]
    heatmaps = None
    if networks.patch:
        _adapt_patch_classifier(job, networks.patch, sampled_members, generator)
        heatmaps = _select_heatmap_offset(job, networks, members)
        add_logit_offset(networks.patch, heatmaps.offset)

    extractor = FeatureExtractor(job, networks, heatmaps)
    for backbones in filter(None, (networks.towers, networks.one_image_towers)):
        for projection in Projection:
            batches = _load_window_batches(extractor, sampled_members, projection)
            update_bn(batches, backbones[projection].to(job.device), job.device)
    return FeatureExtractor(job, networks.cpu(), heatmaps)


def _adapt_patch_classifier(
    job: TrainingJob, network: PatchClassifier, members: Sequence[Member], generator: np.random.Generator
) -> None:
    patch_size = NyuConfig.from_manifest(job.parent.manifest).geometry.patch
    crops = (
        crop for member in members for crop in read_prepared_exam(job.get_prepared_path(member), heatmaps=False).crops
    )
    patches = np.concatenate([_sample_patches(crop, patch_size, generator) for crop in crops])
    generator.shuffle(patches)
    batches = torch.from_numpy(patches)[:, None].tensor_split(math.ceil(len(patches) / PATCH_BATCH_SIZE))
    update_bn(
        track_progress(job.progress, batches, "Patch statistics", len(batches)), network.to(job.device), job.device
    )


def _select_heatmap_offset(job: TrainingJob, networks: Networks, members: Sequence[Member]) -> SiteHeatmaps:
    """Return the heatmaps whose offset gives the parent's backbones and heads the highest AUC on `members`."""
    heatmaps = SiteHeatmaps.from_networks(job, networks)
    return max(
        (replace(heatmaps, offset=offset) for offset in HEATMAP_OFFSETS),
        key=lambda candidate: FeatureExtractor(job, networks, candidate).compute_cancer_auc(members, round_count=1),
    )


def _sample_patches(crop: Crop, size: int, generator: np.random.Generator) -> np.ndarray:
    """Return patches from uniformly random positions in `crop`, standardised as in inference."""
    pixels = np.pad(crop.pixels, [(0, max(size - length, 0)) for length in crop.shape])
    mean, deviation = compute_mean_and_std(pixels, pixels.size)
    corners = generator.integers(0, np.array(pixels.shape) - size + 1, (PATCHES_PER_IMAGE, 2))
    patches = np.stack([pixels[top : top + size, left : left + size] for top, left in corners])
    return ((patches - mean) / deviation).astype(np.float32)


def _load_window_batches(
    extractor: FeatureExtractor, members: Sequence[Member], projection: Projection
) -> Iterator[Tensor]:
    generator = np.random.RandomState(0)
    tracked_members = track_progress(extractor.job.progress, members, f"{projection} statistics", len(members))
    windows = (
        extract_window(crop, grid, window).to_array()
        for images in map(extractor.load_images, tracked_members)
        for crop, grid, window in zip(
            images.crops, images.grids, sample_round(images.crops, extractor.geometry, generator), strict=True
        )
        if crop.view.projection is projection
    )
    for batch in batched(windows, WINDOW_BATCH_SIZE, strict=False):
        yield torch.from_numpy(np.stack(batch)).contiguous(memory_format=torch.channels_last)
