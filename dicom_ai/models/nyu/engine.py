"""An inference-only implementation of NYU's networks, which runs them on crops with fused layers."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, product

import numpy as np
import torch
from torch import Tensor

from dicom_ai.arrays import Float32Array
from dicom_ai.mammogram.views import Projection, Side, View
from dicom_ai.models.common.crop import Crop
from dicom_ai.models.common.devices import format_dtype, select_device, select_dtype
from dicom_ai.models.common.fast_backbone import FastBackbone, FeatureMap
from dicom_ai.models.common.findings import FOUR_VIEW_OUTPUTS, MALIGNANT
from dicom_ai.models.common.maps import PatchGrid
from dicom_ai.models.common.threads import run_on_worker, run_parallel
from dicom_ai.models.common.window_input import extract_window
from dicom_ai.models.common.windows import Window, sample_round
from dicom_ai.models.nyu.config import Geometry
from dicom_ai.models.nyu.evidence import WindowEvidence, decompose_logit
from dicom_ai.models.nyu.fast_patches import FastPatchClassifier
from dicom_ai.models.nyu.heatmaps import compute_patch_grids
from dicom_ai.models.nyu.networks import Backbones, Head, Networks
from dicom_ai.settings.options import Precision

type WindowSource = tuple[Crop, PatchGrid | None, Window]  # the arguments of `extract_window`


@dataclass(frozen=True, eq=False)
class NetworkOutputs:
    """A network's probabilities, with the evidence for its malignant scores."""

    outputs: Float32Array
    evidence: Sequence[Sequence[WindowEvidence]]  # for each crop, one item for each round


@dataclass(frozen=True, eq=False)
class _CropFeatures:
    """The backbone's outputs for one crop. Each sequence has one item for each round."""

    crop_index: int
    windows: Sequence[Window]
    feature_maps: Sequence[FeatureMap]

    @cached_property
    def pooled(self) -> Tensor:
        """The pooled features, as (rounds, features)."""
        return _pool_features(self.feature_maps)


class RandomGenerators:
    """The generators of patch positions and of windows. Each exam gets new ones, so that scores are reproducible."""

    def __init__(self) -> None:
        self.grid = random.Random(0)
        self.windows = np.random.RandomState(0)


def sample_windows(crops: Sequence[Crop], geometry: Geometry, generator: np.random.RandomState) -> list[list[Window]]:
    """Return, for each of `crops`, its window from `sample_round` with `generator` in each of `geometry.rounds`."""
    rounds = [sample_round(crops, geometry, generator) for _ in range(geometry.rounds)]
    return [list(crop_windows) for crop_windows in zip(*rounds, strict=True)]


class NyuEngine:
    """Runs networks on crops. The networks' weights must not change after the engine is created."""

    def __init__(self, networks: Networks, geometry: Geometry, precision: Precision, device: str) -> None:
        self.networks, self.geometry, self.device = networks.eval(), geometry, select_device(device)
        dtype = select_dtype(precision, networks.towers.cc.first_conv.out_channels, self.device)
        self.compute_precision = format_dtype(dtype)
        run_on_worker(lambda: self._fuse_networks(dtype))

    def compute_patch_grids(
        self, crops: Sequence[Crop], generators: RandomGenerators | None = None
    ) -> Sequence[PatchGrid | None]:
        """Return a grid for each of an exam's `crops` in view order, or None for each if the model has no heatmaps."""
        if self._patch_classifier is None:
            return [None] * len(crops)
        generator = (generators or RandomGenerators()).grid
        return compute_patch_grids(crops, self.geometry, self._patch_classifier, generator)

    def compute_feature_maps(self, windows: Sequence[WindowSource], one_image: bool = False) -> list[FeatureMap]:
        """Return the feature map of each of `windows`. `one_image` selects the backbones of the one-image form."""
        backbones = self._one_image_backbones if one_image else self._backbones
        return run_parallel(lambda source: backbones[source[0].view.projection](extract_window(*source)), windows)

    def compute_features(self, windows: Sequence[WindowSource], one_image: bool = False) -> Tensor:
        """Return the pooled features of `windows` as (windows, features), in fp32 on the CPU."""
        feature_maps = self.compute_feature_maps(windows, one_image)
        return run_on_worker(lambda: _pool_features(feature_maps))

    def score_exam(
        self, crops: Sequence[Crop], grids: Sequence[PatchGrid | None], generators: RandomGenerators | None = None
    ) -> NetworkOutputs:
        """Return the `FOUR_VIEW_OUTPUTS` for the `crops` of a complete exam and their `grids`.

        Each projection's head runs on every pair of a left and a right crop, and each output takes its highest pair.
        """
        features = self._compute_crop_features(crops, grids, generators or RandomGenerators(), one_image=False)
        by_view = {view: [item for item in features if crops[item.crop_index].view is view] for view in View}
        return run_on_worker(lambda: self._run_four_view_heads(by_view))

    def score_image(self, crop: Crop, grid: PatchGrid | None) -> NetworkOutputs:
        """Return the one-image form's output for each finding, for `crop` and its `grid`."""
        (features,) = self._compute_crop_features([crop], [grid], RandomGenerators(), one_image=True)
        return run_on_worker(lambda: self._run_one_image_head(crop.view, features))

    def _compute_crop_features(
        self, crops: Sequence[Crop], grids: Sequence[PatchGrid | None], generators: RandomGenerators, *, one_image: bool
    ) -> list[_CropFeatures]:
        windows = sample_windows(crops, self.geometry, generators.windows)
        sources = [(crops[index], grids[index], window) for index in range(len(crops)) for window in windows[index]]
        feature_maps = batched(self.compute_feature_maps(sources, one_image), self.geometry.rounds, strict=True)
        return list(map(_CropFeatures, range(len(crops)), windows, feature_maps, strict=True))

    def _fuse_networks(self, dtype: torch.dtype) -> None:
        def fuse_backbones(backbones: Backbones) -> dict[Projection, FastBackbone]:
            return {projection: FastBackbone(backbones[projection].to(self.device), dtype) for projection in Projection}

        one_image, patch = self.networks.one_image_towers, self.networks.patch
        self._backbones = fuse_backbones(self.networks.towers)
        self._one_image_backbones = fuse_backbones(one_image) if one_image else self._backbones
        self._patch_classifier = (
            FastPatchClassifier(patch.to(self.device), self.geometry.patch, dtype) if patch else None
        )

    def _run_four_view_heads(self, by_view: Mapping[View, Sequence[_CropFeatures]]) -> NetworkOutputs:
        selected_probabilities, evidence = [], {}
        for projection in Projection:
            head = self.networks.heads.get_head(projection)
            pairs = list(product(*(by_view[View.from_parts(side, projection)] for side in Side)))
            # (pairs, rounds, outputs)
            probabilities = torch.stack(
                [head(torch.cat([left.pooled, right.pooled], dim=-1))[..., 1].exp() for left, right in pairs]
            )
            pair_scores = probabilities.mean(dim=1)
            selected_probabilities.append(probabilities.take_along_dim(pair_scores.argmax(dim=0)[None, None], dim=0)[0])
            for side_index, side in enumerate(Side):
                # A crop's evidence is for the malignant score of its own breast, in the pair where that is highest.
                output_index = FOUR_VIEW_OUTPUTS.index((MALIGNANT, side))
                best_pairs = {
                    pairs[index][side_index].crop_index: pairs[index]
                    for index in pair_scores[:, output_index].argsort(stable=True).tolist()
                }
                for crop_index, pair in best_pairs.items():
                    evidence[crop_index] = _compute_evidence(head, output_index, pair, side_index)
        outputs = torch.stack(selected_probabilities, dim=1).mean(dim=(0, 1))  # over rounds and projections
        return NetworkOutputs(outputs.numpy(), [evidence[crop_index] for crop_index in sorted(evidence)])

    def _run_one_image_head(self, view: View, features: _CropFeatures) -> NetworkOutputs:
        heads = self.networks.one_image_heads
        assert heads is not None
        log_probabilities: Tensor = heads(features.pooled, view)
        evidence = _compute_evidence(heads.get_head(view), MALIGNANT, [features], 0)
        return NetworkOutputs(log_probabilities[..., 1].exp().mean(dim=0).numpy(), [evidence])


def _compute_evidence(
    head: Head, output_index: int, inputs: Sequence[_CropFeatures], input_index: int
) -> list[WindowEvidence]:
    """Return each round's evidence from `inputs[input_index]` for one output of `head`."""
    rounds = zip(*(features.feature_maps for features in inputs), strict=True)
    return [
        WindowEvidence(window, decompose_logit(head, output_index, feature_maps).positions[input_index])
        for window, feature_maps in zip(inputs[input_index].windows, rounds, strict=True)
    ]


def _pool_features(feature_maps: Sequence[FeatureMap]) -> Tensor:
    return torch.stack([feature_map.pool_mean() for feature_map in feature_maps])
