"""Inference-only layers, on tensors of shape (batch, rows, columns, channels).

They are derived from the trained modules, with each batch norm folded into the adjacent convolution.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional


def compute_scale_and_shift(norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """Return the factors for which `norm` in evaluation mode equals `scale * x + shift`."""
    assert norm.running_mean is not None and norm.running_var is not None
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return scale, norm.bias - scale * norm.running_mean


def fold_batch_norm(weight: Tensor, norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of one convolution that equals a convolution by `weight` followed by `norm`."""
    scale, shift = compute_scale_and_shift(norm)
    return weight * scale[:, None, None, None], shift


class Conv:
    """A convolution with an optional ReLU.

    It calls oneDNN or cuDNN directly where it can. `conv2d` would bypass oneDNN for small inputs on one thread, and
    on a GPU it would round fp32 to TF32 unless a process-wide setting were changed.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        *,
        stride: int = 1,
        padding: tuple[int, int] = (0, 0),
        relu: bool = False,
    ) -> None:
        self._weight = weight.to(dtype).contiguous(memory_format=torch.channels_last)
        self._stride, self._padding, self._relu = (stride, stride), padding, relu
        self._uses_onednn = weight.is_cpu and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
        self._uses_cudnn = weight.is_cuda and torch.version.cuda is not None
        self._bias = bias if bias is None or self._uses_onednn else bias.to(dtype)  # oneDNN takes an fp32 bias

    def __call__(self, x: Tensor) -> Tensor:
        y = self._convolve(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return y.relu_() if self._relu else y

    def _convolve(self, x: Tensor) -> Tensor:
        if self._uses_onednn:
            return torch.mkldnn_convolution(x, self._weight, self._bias, self._padding, self._stride, (1, 1), 1)
        if self._uses_cudnn:
            y = torch.cudnn_convolution(
                x, self._weight, self._padding, self._stride, (1, 1), 1, False, deterministic=False, allow_tf32=False
            )
            return y if self._bias is None else y.add_(self._bias[:, None, None])
        return functional.conv2d(x, self._weight, self._bias, self._stride, self._padding)


class PointwiseConv(Conv):
    """A 1 × 1 convolution. A stride is applied by subsampling the input, which is faster than a strided kernel."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, *, stride: int = 1, relu: bool = False
    ) -> None:
        super().__init__(weight.flatten(1)[:, :, None, None], bias, dtype, relu=relu)
        self._subsampling = stride

    def __call__(self, x: Tensor) -> Tensor:
        return super().__call__(x[:, :: self._subsampling, :: self._subsampling])


class NormReluClamp:
    """A batch norm and the following ReLU as one clamp: `relu(norm(x)) == scale * clamp(x, threshold) + shift`.

    A clamp adds no rounding error, and `fold_into_conv` moves the scale and shift into the next 1 × 1 convolution.
    """

    def __init__(self, norm: nn.BatchNorm2d, dtype: torch.dtype) -> None:
        scale, shift = (factor.double() for factor in compute_scale_and_shift(norm))
        scale = torch.where(scale.abs() < 2**-64, 2**-64, scale)
        # CPUs compare bfloat16 slowly and int16 quickly, and both comparisons agree when the threshold is positive.
        # A channel with a negative threshold is therefore negated first, by flipping its sign bit.
        self._compares_bits = dtype is torch.bfloat16
        is_negated = (-shift / scale).signbit() & self._compares_bits
        self._sign_bits = (is_negated * -(2**15)).to(torch.int16)
        self._dtype, self._scale = dtype, torch.where(is_negated, -scale, scale)
        exact_threshold = -shift / self._scale
        threshold = exact_threshold.to(dtype)

        # The expected outputs of the ReLU and of the clamp, if the batch norm's output is normally distributed.
        std = norm.weight.double().abs() + 1e-20
        z = norm.bias / std
        active_fraction = torch.special.ndtr(z)
        self._relu_mean = std * (z * active_fraction + torch.exp(-z * z / 2) / math.sqrt(2 * math.pi))
        mean_threshold = torch.lerp(threshold.double(), exact_threshold, active_fraction)
        self._clamp_mean = mean_threshold + self._relu_mean / self._scale

        minimum, maximum = (-(2**15), 2**15 - 1) if self._compares_bits else (-torch.inf, torch.inf)
        threshold = threshold.view(torch.int16) if self._compares_bits else threshold
        self._min = torch.where(self._scale > 0, threshold, minimum)
        self._max = torch.where(self._scale > 0, maximum, threshold)

    def __call__(self, x: Tensor, *, in_place: bool = False) -> Tensor:
        if self._compares_bits:
            bits = x.view(torch.int16)
            flipped = torch.bitwise_xor(bits, self._sign_bits, out=bits if in_place else None)
            return flipped.clamp_(self._min, self._max).view(x.dtype)
        return torch.clamp(x, self._min, self._max, out=x if in_place else None)

    def fold_into_conv(self, weight: Tensor, bias: Tensor | float = 0, *, relu: bool = False) -> PointwiseConv:
        """Return the convolution of the clamp's output that equals the convolution of the ReLU's output by `weight`.

        Its bias makes the two equal in expectation. That is exact in fp32. In bfloat16, it prevents the rounding of
        weights and thresholds from biasing every patch in the same direction.
        """
        exact_weight = weight.flatten(1).double()
        rounded_weight = (exact_weight * self._scale).to(self._dtype)
        offset = exact_weight @ self._relu_mean - rounded_weight.double() @ self._clamp_mean
        return PointwiseConv(rounded_weight, (offset + bias).float(), self._dtype, relu=relu)


def apply_max_pool(x: Tensor) -> Tensor:
    """Return the 3 × 3 maximum of `x` at stride 2, unpadded. `max_pool2d` is slower, as it also computes indices."""
    x = torch.maximum(x[:, :-2:2], x[:, 1:-1:2]).clamp_(min=x[:, 2::2])
    return torch.maximum(x[:, :, :-2:2], x[:, :, 1:-1:2]).clamp_(min=x[:, :, 2::2])
