"""The ResNet-22 backbone, which runs on a whole window. Its layers have the names used in NYU's checkpoints."""

from torch import Tensor, nn
from torch.nn import functional


class Shortcut(nn.Conv2d):
    """A strided 1 × 1 convolution, computed as subsampling followed by an unstrided convolution.

    With a stride and fewer than 16 channels, oneDNN's backward pass writes past the end of its buffer.
    """

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__(in_channels, out_channels, 1, bias=False)
        self._subsampling = stride

    def forward(self, x: Tensor) -> Tensor:
        """Return the convolution of `x`, which has shape (batch, channels, rows, columns)."""
        return super().forward(x[:, :, :: self._subsampling, :: self._subsampling])


class ResidualBlock(nn.Module):
    """A pre-activation residual block. The first block of a stage has a convolution in its shortcut."""

    def __init__(self, in_channels: int, out_channels: int, stride: int, is_first: bool) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(in_channels)
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False)
        self.downsample = Shortcut(in_channels, out_channels, stride) if is_first else None

    def forward(self, x: Tensor) -> Tensor:
        """Return the block's output. An identity shortcut takes `x`, and a convolution takes its activation."""
        activation = self.bn1(x).relu_()
        residual: Tensor = self.conv2(self.bn2(self.conv1(activation)).relu_())
        return residual.add_(x if self.downsample is None else self.downsample(activation))


class Backbone(nn.Module):
    """ResNet-22, which maps windows of shape (batch, channels, rows, columns) to one feature vector each."""

    def __init__(self, channels: int, width: int, padding: int = 0) -> None:
        super().__init__()
        widths = [width * 2**stage for stage in range(5)]
        self.first_conv = nn.Conv2d(channels, widths[0], 7, stride=2, padding=padding, bias=False)
        self.layer_list = nn.Sequential(
            *(
                nn.Sequential(
                    ResidualBlock(in_channels, out_channels, stride, is_first=True),
                    ResidualBlock(out_channels, out_channels, 1, is_first=False),
                )
                for in_channels, out_channels, stride in zip(
                    [widths[0], *widths[:-1]], widths, [1, 2, 2, 2, 2], strict=True
                )
            )
        )
        self.final_bn = nn.BatchNorm2d(widths[-1])

    def compute_feature_maps(self, windows: Tensor) -> Tensor:
        """Return the features of `windows` as (batch, features, rows, columns), at a stride of `BACKBONE_STRIDE_PX`."""
        x = self.layer_list(functional.max_pool2d(self.first_conv(windows), 3, stride=2))
        feature_maps: Tensor = self.final_bn(x).relu()
        return feature_maps

    def forward(self, windows: Tensor) -> Tensor:
        """Return the mean of each feature map of `windows`."""
        return self.compute_feature_maps(windows).mean(dim=(2, 3))
