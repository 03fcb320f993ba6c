"""GMIC's networks as plain modules, which are loaded and trained. `GmicEngine` derives its fused layers from them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from dicom_ai.models.common.backbone import Backbone, Shortcut
from dicom_ai.models.common.config import BACKBONE_STRIDE_PX
from dicom_ai.models.common.findings import FINDINGS
from dicom_ai.models.gmic.config import GmicConfig

type Corner = tuple[int, int]  # (top, left) in pixels of the window


class PatchBlock(nn.Module):
    """The basic block of ResNet-18. A block with stride 2 has a convolution in its shortcut."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.shortcut = Shortcut(in_channels, out_channels, stride) if stride > 1 else None
        self.shortcut_bn = nn.BatchNorm2d(out_channels) if stride > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        """Return the block's output for `x`. Unlike in the backbone, the activation follows the sum."""
        residual: Tensor = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        if self.shortcut and self.shortcut_bn:
            x = self.shortcut_bn(self.shortcut(x))
        return (residual + x).relu_()


class PatchNetwork(nn.Module):
    """ResNet-18 without its last layer, which maps patches of shape (batch, 1, size, size) to feature vectors."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, width, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.layer1 = _create_stage(width, width, stride=1)
        self.layer2 = _create_stage(width, 2 * width, stride=2)
        self.layer3 = _create_stage(2 * width, 4 * width, stride=2)
        self.layer4 = _create_stage(4 * width, 8 * width, stride=2)

    def list_blocks(self) -> list[PatchBlock]:
        """Return the residual blocks in the order in which they run."""
        return [module for module in self.modules() if isinstance(module, PatchBlock)]

    def forward(self, patches: Tensor) -> Tensor:
        """Return the features of `patches`, whose single channel is repeated for the ResNet's three input channels."""
        x = self.bn1(self.conv1(patches.expand(-1, 3, -1, -1))).relu_()
        x = functional.max_pool2d(x, 3, stride=2, padding=1)
        for block in self.list_blocks():
            x = block(x)
        features: Tensor = x.mean(dim=(2, 3))
        return features


class Heads(nn.Module):
    """The layers on top of the backbone and the patch network. Each output has one logit for each finding."""

    def __init__(self, backbone_features: int, patch_features: int) -> None:
        super().__init__()
        hidden_features = patch_features // 4
        self.saliency = nn.Conv2d(backbone_features, len(FINDINGS), 1, bias=False)
        self.attention_gate = nn.Linear(patch_features, hidden_features, bias=False)
        self.attention_value = nn.Linear(patch_features, hidden_features, bias=False)
        self.attention_weight = nn.Linear(hidden_features, 1, bias=False)
        self.local = nn.Linear(patch_features, len(FINDINGS), bias=False)  # used only in training
        self.fusion = nn.Linear(backbone_features + patch_features, len(FINDINGS))

    def apply_attention(self, patch_features: Tensor) -> Tensor:
        """Return the attention-weighted mean of `patch_features`, which has shape (..., patches, features)."""
        gated = self.attention_gate(patch_features).sigmoid() * self.attention_value(patch_features).tanh()
        weights: Tensor = self.attention_weight(gated).softmax(dim=-2)
        return (weights * patch_features).sum(dim=-2)

    def concatenate_features(self, pooled_features: Tensor, attended_features: Tensor) -> Tensor:
        """Return the fusion layer's input: the backbone's max-`pooled_features`, then the `attended_features`."""
        return torch.cat([pooled_features, attended_features], dim=-1)

    def compute_fusion_logits(self, pooled_features: Tensor, attended_features: Tensor) -> Tensor:
        """Return the logits of the image's score from `pooled_features` and `attended_features`."""
        logits: Tensor = self.fusion(self.concatenate_features(pooled_features, attended_features))
        return logits


@dataclass(frozen=True, eq=False)
class MemberOutputs:
    """One member's outputs for a batch of windows."""

    fusion_logits: Tensor  # (batch, findings)
    local_logits: Tensor  # (batch, findings)
    saliency_logits: Tensor  # (batch, findings, rows, columns)


class EnsembleMember(nn.Module):
    """One network of the ensemble. Its attribute names are keys in stored weights; `tower` is the backbone."""

    def __init__(self, config: GmicConfig) -> None:
        super().__init__()
        self.config = config
        self.tower = Backbone(1, config.tower_width, padding=3)
        self.patch_network = PatchNetwork(config.patch_width)
        self.heads = Heads(16 * config.tower_width, 8 * config.patch_width)

    def forward(self, windows: Tensor) -> MemberOutputs:
        """Return the outputs for standardised `windows` of shape (batch, 1, rows, columns)."""
        features = self.tower.compute_feature_maps(windows)
        saliency_logits = self.heads.saliency(features)
        saliency = saliency_logits.detach().float().sigmoid().cpu()
        patches = [
            extract_patches(window[0], select_patches(window_saliency, self.config), self.config)
            for window, window_saliency in zip(windows, saliency, strict=True)
        ]
        patch_features = self.patch_network(torch.cat(patches)[:, None]).view(len(windows), self.config.patches, -1)
        attended_features = self.heads.apply_attention(patch_features)
        fusion_logits = self.heads.compute_fusion_logits(features.amax(dim=(2, 3)), attended_features)
        return MemberOutputs(fusion_logits, self.heads.local(attended_features), saliency_logits)


class Ensemble(nn.Module):
    """All members, and therefore all the weights of a bundle."""

    def __init__(self, config: GmicConfig) -> None:
        super().__init__()
        self.members = [EnsembleMember(config) for _ in range(config.member_count)]
        for index, member in enumerate(self.members, 1):
            self.add_module(f"member{index}", member)


def select_patches(saliency: Tensor, config: GmicConfig) -> list[Corner]:
    """Return the corners of `config.patches` patches, selected greedily from `saliency` (findings, rows, columns)."""
    minimum, maximum = saliency.amin(dim=(1, 2), keepdim=True), saliency.amax(dim=(1, 2), keepdim=True)
    value_range = (maximum - minimum).clamp(min=torch.finfo(saliency.dtype).tiny)
    remaining = ((saliency - minimum) / value_range).sum(dim=0)
    corners = []
    for _ in range(config.patches):
        block_means = functional.avg_pool2d(remaining[None], config.patch_cells, stride=1)[0]
        row, column = divmod(int(block_means.argmax()), block_means.shape[1])  # ties go to the first in row-major order
        remaining[row : row + config.patch_cells, column : column + config.patch_cells] = 0
        corners.append((row * BACKBONE_STRIDE_PX, column * BACKBONE_STRIDE_PX))
    return corners


def extract_patches(window: Tensor, corners: Sequence[Corner], config: GmicConfig) -> Tensor:
    """Return the patches at `corners` of `window` (rows, columns), as (patches, size, size)."""
    size = config.patch_px
    return torch.stack([window[top : top + size, left : left + size] for top, left in corners])


def _create_stage(in_channels: int, out_channels: int, stride: int) -> nn.Sequential:
    return nn.Sequential(PatchBlock(in_channels, out_channels, stride), PatchBlock(out_channels, out_channels, 1))
