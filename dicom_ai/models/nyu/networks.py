"""NYU's networks as plain modules, which are loaded and trained. `NyuEngine` derives its fused layers from them.

Attribute names are keys in stored weights, and layers have the names used in NYU's checkpoints.
"""

from collections import OrderedDict
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from dicom_ai.mammogram.views import Projection, View
from dicom_ai.models.common.backbone import Backbone
from dicom_ai.models.nyu.config import Architecture, OneImageForm

PATCH_MALIGNANT, PATCH_BENIGN = 0, 1  # indices among the patch classifier's four classes


class DenseLayer(nn.Module):
    """A DenseNet layer with a bottleneck."""

    def __init__(self, channels: int, growth: int) -> None:
        super().__init__()
        self.norm1 = nn.BatchNorm2d(channels)
        self.conv1 = nn.Conv2d(channels, 4 * growth, 1, bias=False)
        self.norm2 = nn.BatchNorm2d(4 * growth)
        self.conv2 = nn.Conv2d(4 * growth, growth, 3, padding=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        """Return `x` with `growth` new channels appended."""
        bottleneck = self.conv1(self.norm1(x).relu())
        return torch.cat([x, self.conv2(self.norm2(bottleneck).relu())], dim=1)


class Transition(nn.Module):
    """The downsampling layer between two dense blocks."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channels)
        self.conv = nn.Conv2d(channels, channels // 2, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        """Return `x` reduced to half its channels, rows and columns."""
        return functional.avg_pool2d(self.conv(self.norm(x).relu()), 2)


class PatchClassifier(nn.Module):
    """A DenseNet with TensorFlow's padding, which maps patches of shape (batch, 1, size, size) to four logits."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        channels, growth = architecture.patch_stem, architecture.patch_growth
        self.conv0 = nn.Conv2d(3, channels, 7, stride=2, bias=False)
        self.norm0 = nn.BatchNorm2d(channels)
        body: OrderedDict[str, nn.Module] = OrderedDict()
        for block_index, depth in enumerate(architecture.patch_blocks, 1):
            if block_index > 1:
                body[f"transition{block_index - 1}"] = Transition(channels)
                channels //= 2
            layers = {f"denselayer{i + 1}": DenseLayer(channels + i * growth, growth) for i in range(depth)}
            body[f"denseblock{block_index}"] = nn.Sequential(OrderedDict[str, nn.Module](layers))
            channels += depth * growth
        self.body = nn.Sequential(body)
        self.norm5 = nn.BatchNorm2d(channels)
        self.classifier = nn.Linear(channels, 4)

    def forward(self, patches: Tensor) -> Tensor:
        """Return the logits of `patches`, whose single channel is repeated for the stem's three input channels."""
        x = self.norm0(self.conv0(functional.pad(patches.expand(-1, 3, -1, -1), (2, 3, 2, 3)))).relu()
        x = self.body(functional.max_pool2d(functional.pad(x, (0, 1, 0, 1)), 3, stride=2))
        logits: Tensor = self.classifier(self.norm5(x).relu().mean(dim=(2, 3)))
        return logits


class Backbones(nn.Module):
    """One backbone for both CC views, and one for both MLO views."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        channels = 3 if architecture.heatmaps else 1
        self.cc, self.mlo = (Backbone(channels, architecture.tower_width) for _ in Projection)

    def __getitem__(self, projection: Projection) -> Backbone:
        return self.cc if projection is Projection.CC else self.mlo


class Head(nn.Module):
    """Maps features to log-probabilities of shape (batch, 4, 2), where column 1 means that the finding is present."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(features, features)
        self.output_layer = nn.Linear(features, 8)

    def forward(self, features: Tensor) -> Tensor:
        """Return the log-probabilities in float32, whatever the type of `features`."""
        logits: Tensor = self.output_layer(self.fc1(features).relu())
        return torch.unflatten(logits, -1, (4, 2)).float().log_softmax(-1)


class FourViewHeads(nn.Module):
    """One head for each projection, whose input is the features of both breasts."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.cc, self.mlo = Head(2 * features), Head(2 * features)

    def get_head(self, projection: Projection) -> Head:
        """Return the head for the left and right views of `projection`."""
        return self.cc if projection is Projection.CC else self.mlo

    def forward(self, features: Mapping[View, Tensor]) -> Tensor:
        """Return log-probabilities as (batch, projections, `FOUR_VIEW_OUTPUTS`, 2), from each view's `features`."""
        cc = self.cc(torch.cat([features[View.L_CC], features[View.R_CC]], dim=-1))
        mlo = self.mlo(torch.cat([features[View.L_MLO], features[View.R_MLO]], dim=-1))
        return torch.stack([cc, mlo], dim=-3)


class OneImageHeads(nn.Module):
    """One head for each view, whose input is the features of a single image."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.lcc, self.rcc, self.lmlo, self.rmlo = (Head(features) for _ in View)

    def get_head(self, view: View) -> Head:
        """Return the head for an image of `view`."""
        return {View.L_CC: self.lcc, View.R_CC: self.rcc, View.L_MLO: self.lmlo, View.R_MLO: self.rmlo}[view]

    def forward(self, features: Tensor, view: View) -> Tensor:
        """Return log-probabilities of shape (batch, findings, 2) from the `features` of an image of `view`."""
        rows: Tensor = self.get_head(view)(features)
        return rows[..., :2, :]


class Networks(nn.Module):
    """All the networks of a bundle. `towers` and `one_image_towers` are the backbones."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        features, form = 16 * architecture.tower_width, architecture.one_image
        self.patch = PatchClassifier(architecture) if architecture.heatmaps else None
        self.towers = Backbones(architecture)
        self.heads = FourViewHeads(features)
        self.one_image_towers = Backbones(architecture) if form is OneImageForm.SEPARATE_BACKBONES else None
        self.one_image_heads = None if form is OneImageForm.NONE else OneImageHeads(features)
