"""An inference-only implementation of GMIC's ensemble, with fused layers. Its outputs equal `EnsembleMember`'s."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched, product

import torch
from torch import Tensor
from torch.nn import functional

from dicom_ai.models.common.crop import Crop
from dicom_ai.models.common.devices import format_dtype, select_device, select_dtype
from dicom_ai.models.common.fast_backbone import FastBackbone, FeatureMap
from dicom_ai.models.common.fused import Conv, PointwiseConv, apply_max_pool, fold_batch_norm
from dicom_ai.models.common.threads import run_on_device, run_on_worker, run_parallel
from dicom_ai.models.common.window_input import WindowInput, extract_window
from dicom_ai.models.common.windows import select_window
from dicom_ai.models.gmic.config import GmicConfig
from dicom_ai.models.gmic.networks import (
    Corner,
    Ensemble,
    EnsembleMember,
    PatchBlock,
    PatchNetwork,
    extract_patches,
    select_patches,
)
from dicom_ai.settings.options import Precision


@dataclass(frozen=True, eq=False)
class MemberResult:
    """One member's outputs for one image, in fp32 on the CPU."""

    feature_map: FeatureMap
    saliency: Tensor  # (findings, rows, columns), whose cells tile the window
    corners: Sequence[Corner]
    patch_features: Tensor  # (patches, features)
    scores: Tensor  # one for each finding


class GmicEngine:
    """Runs an ensemble on crops. The ensemble's weights must not change after the engine is created."""

    def __init__(self, ensemble: Ensemble, config: GmicConfig, precision: Precision, device: str) -> None:
        self.config, self.device = config, select_device(device)
        dtype = select_dtype(precision, config.tower_width, self.device)
        self._members = run_on_worker(
            lambda: [_FastMember(member, dtype, self.device) for member in ensemble.eval().members]
        )
        self.compute_precision = format_dtype(dtype)

    def run_members(self, crops: Sequence[Crop]) -> list[tuple[MemberResult, ...]]:
        """Return, for each of `crops`, every member's result on the central window."""
        windows = run_parallel(self._extract_central_window, crops)
        results = run_parallel(lambda pair: pair[1](pair[0]), product(windows, self._members))
        return list(batched(results, len(self._members), strict=True))

    def _extract_central_window(self, crop: Crop) -> WindowInput:
        return extract_window(crop, None, select_window(crop, self.config.geometry, None))


class _FastMember:
    def __init__(self, member: EnsembleMember, dtype: torch.dtype, device: torch.device) -> None:
        self._config, self._heads, self._device = member.config, member.heads, device
        # Patch selection is an argmax, so rounding can change it. The backbone therefore always runs in float32.
        self._backbone = FastBackbone(member.tower.to(device), torch.float32)
        self._patch_network = _FastPatchNetwork(member.patch_network.to(device), dtype)

    def __call__(self, window: WindowInput) -> MemberResult:
        feature_map = self._backbone(window)
        saliency_weights = self._heads.saliency.weight.flatten(1)
        saliency = torch.stack([feature_map.project_features(weights) for weights in saliency_weights]).sigmoid()
        corners = select_patches(saliency, self._config)
        patches = extract_patches(torch.from_numpy(window.to_array()[0]), corners, self._config)
        patch_features = run_on_device(self._device, lambda: self._patch_network(patches.to(self._device)))
        logits = self._heads.compute_fusion_logits(feature_map.pool_max(), self._heads.apply_attention(patch_features))
        return MemberResult(feature_map, saliency, corners, patch_features, logits.sigmoid())


class _FastPatchNetwork:
    def __init__(self, network: PatchNetwork, dtype: torch.dtype) -> None:
        self._dtype = dtype
        # The three input channels are equal, so their weights can be summed.
        weight, bias = fold_batch_norm(network.conv1.weight.sum(dim=1, keepdim=True), network.bn1)
        self._stem = Conv(weight, bias, torch.float32, stride=2, padding=(3, 3))
        self._blocks = [_FastPatchBlock(block, dtype) for block in network.list_blocks()]

    def __call__(self, patches: Tensor) -> Tensor:
        # The ReLU commutes with max pooling, so it runs on the smaller output, and zero padding has no effect. The
        # last pooling window ends inside the patch, so only the top and left are padded.
        pooled = [
            apply_max_pool(functional.pad(self._stem(patch[None, :, :, None]), (0, 0, 1, 0, 1, 0))) for patch in patches
        ]
        x = torch.cat(pooled).relu_().to(self._dtype)
        for block in self._blocks:
            x = block(x)
        return x.float().mean(dim=(1, 2)).cpu()


class _FastPatchBlock:
    def __init__(self, block: PatchBlock, dtype: torch.dtype) -> None:
        stride = block.conv1.stride[0]
        weight, bias = fold_batch_norm(block.conv1.weight, block.bn1)
        self._conv1 = Conv(weight, bias, dtype, stride=stride, padding=(1, 1), relu=True)
        self._conv2 = Conv(*fold_batch_norm(block.conv2.weight, block.bn2), dtype, padding=(1, 1))
        self._shortcut = None
        if block.shortcut and block.shortcut_bn:
            weight, bias = fold_batch_norm(block.shortcut.weight, block.shortcut_bn)
            self._shortcut = PointwiseConv(weight, bias, dtype, stride=stride)

    def __call__(self, x: Tensor) -> Tensor:
        return self._conv2(self._conv1(x)).add_(self._shortcut(x) if self._shortcut else x).relu_()
