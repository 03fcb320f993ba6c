"""An inference-only implementation of `Backbone`, which computes constant background only once.

Outside the breast, a window's rows (or columns) are identical, and so are their features. Each stage therefore runs
on an input in which such runs are shortened to the stage's receptive field. A *line index* maps each row (or
column) of the full input to the equal row (or column) of the shortened one.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import cast

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dicom_ai.arrays import IndexArray
from dicom_ai.models.common.backbone import Backbone, ResidualBlock
from dicom_ai.models.common.fused import Conv, PointwiseConv, apply_max_pool, compute_scale_and_shift, fold_batch_norm
from dicom_ai.models.common.threads import run_on_device
from dicom_ai.models.common.window_input import WindowInput

SIZE_MULTIPLE = 64  # oneDNN compiles a kernel for each input size, so sizes are rounded up to a multiple of this
_STEM_RECEPTIVE_FIELD, _STEM_STRIDE = 11, 4  # in pixels, of the stem together with its pooling


@dataclass(frozen=True, eq=False)
class FeatureMap:
    """The backbone's output for one window, in fp32 on the CPU, with repeated rows and columns stored once."""

    distinct: Tensor  # (rows, columns, features)
    rows: IndexArray  # for each row of the full map, the index of its row in `distinct`
    columns: IndexArray

    def pool_mean(self) -> Tensor:
        """Return each feature's mean over all positions."""
        row_weights, column_weights = (
            torch.from_numpy(np.bincount(indices) / len(indices)).float() for indices in (self.rows, self.columns)
        )
        return torch.einsum("r,rcf,c->f", row_weights, self.distinct, column_weights)

    def pool_max(self) -> Tensor:
        """Return each feature's maximum over all positions."""
        return self.distinct.amax(dim=(0, 1))

    def project_features(self, weights: Tensor) -> Tensor:
        """Return the dot product of `weights` with the features at each position of the full map."""
        return (self.distinct @ weights)[self.rows][:, self.columns]


class _FastBlock:
    def __init__(self, block: ResidualBlock, dtype: torch.dtype) -> None:
        self.stride, self._dtype, self._norm = block.conv1.stride[0], dtype, block.bn1
        weight, bias = fold_batch_norm(block.conv1.weight, block.bn2)
        self._conv1 = Conv(weight, bias, dtype, stride=self.stride, padding=(1, 1), relu=True)
        self._conv2 = Conv(block.conv2.weight, None, dtype, padding=(1, 1))
        self._shortcut = block.downsample and PointwiseConv(block.downsample.weight, None, dtype, stride=self.stride)

    def __call__(self, x: Tensor) -> Tensor:
        activation = self._norm(x.permute(0, 3, 1, 2)).relu_().permute(0, 2, 3, 1).to(self._dtype)
        return self._conv2(self._conv1(activation)).add_(self._shortcut(activation) if self._shortcut else x)


class FastBackbone:
    """A `Backbone` for inference, with fused layers and no repeated work on background."""

    def __init__(self, backbone: Backbone, dtype: torch.dtype) -> None:
        self._stem = Conv(backbone.first_conv.weight, None, torch.float32, stride=2)
        self._padding = int(backbone.first_conv.padding[0])
        # The background's rounding error is the same at every position, so it does not average out. It is largest in
        # the first two stages, which therefore run in float32.
        self._stages = [
            [
                _FastBlock(cast(ResidualBlock, block), dtype if index >= 2 else torch.float32)
                for block in stage.children()
            ]
            for index, stage in enumerate(backbone.layer_list)
        ]
        self._scale, self._shift = compute_scale_and_shift(backbone.final_bn)
        self._band_height = 128 if self._scale.is_cpu else 2**16  # on a CPU, the stem's output should fit the cache

    def __call__(self, window: WindowInput) -> FeatureMap:
        window, line_indices = _shorten_background(window, self._padding)
        bands: Iterable[Tensor] = _split_into_bands(window, self._band_height, self._padding)
        if not self._scale.is_cpu:
            bands = list(bands)  # computed in advance, so that the GPU does not wait for them
        return run_on_device(self._scale.device, lambda: self._run_layers(bands, line_indices))

    def _run_layers(self, bands: Iterable[Tensor], line_indices: list[IndexArray]) -> FeatureMap:
        x = torch.cat([apply_max_pool(self._stem(band.to(self._scale.device))) for band in bands], dim=1)
        for first, second in self._stages:
            radius = 1 + 3 * first.stride  # of the receptive field of the stage's four convolutions
            selected = []
            for axis, indices in enumerate(line_indices):
                output_count = (len(indices) - 1) // first.stride + 1
                retained, line_indices[axis] = _shorten_runs(indices, output_count, first.stride, radius, radius)
                selected.append(indices[retained])
            x = second(first(_gather_lines(x, *selected)))
        return FeatureMap(torch.addcmul(self._shift, x[0].float(), self._scale).relu_().cpu(), *line_indices)


def _gather_lines(x: Tensor, rows: IndexArray, columns: IndexArray) -> Tensor:
    """Return `rows` × `columns` of the single image `x` in one pass. They include every row and column of `x`."""
    if (len(rows), len(columns)) == x.shape[1:3]:
        return x
    cells = torch.from_numpy(rows[:, None] * x.shape[2] + columns).to(x.device)
    return functional.embedding(cells[None], x.flatten(0, 2))


def _shorten_background(window: WindowInput, padding: int) -> tuple[WindowInput, list[IndexArray]]:
    """Return `window` with its runs of background shortened, and the line indices of the stem's output."""
    retained_lines, line_indices, box = [], [], []
    for size, tissue in zip(window.shape, window.box, strict=True):
        first = tissue.start // SIZE_MULTIPLE * SIZE_MULTIPLE
        last = -(-tissue.stop // SIZE_MULTIPLE) * SIZE_MULTIPLE
        output_count = (size + 2 * padding - _STEM_RECEPTIVE_FIELD) // _STEM_STRIDE + 1
        retained, output_indices = _shorten_runs(
            np.arange(size).clip(first - 1, last),
            output_count,
            _STEM_STRIDE,
            before=padding,
            after=_STEM_RECEPTIVE_FIELD - 1 - padding,
        )
        start = int(np.searchsorted(retained, tissue.start))
        retained_lines.append(retained)
        line_indices.append(output_indices)
        box.append(slice(start, start + tissue.stop - tissue.start))
    rows, columns = retained_lines
    shortened = replace(window, shape=(len(rows), len(columns)), box=(box[0], box[1]))
    if window.row_factors is not None and window.column_factors is not None:
        shortened = replace(
            shortened, row_factors=window.row_factors[:, rows], column_factors=window.column_factors[columns]
        )
    return shortened, line_indices


def _split_into_bands(window: WindowInput, band_height: int, padding: int) -> Iterator[Tensor]:
    """Yield `window`, padded with zeros, in bands of rows that overlap as the stem's receptive field requires."""
    height = window.shape[0]
    for top in range(-padding, height + padding - _STEM_RECEPTIVE_FIELD + 1, band_height):
        bottom = min(top + band_height + _STEM_RECEPTIVE_FIELD - _STEM_STRIDE, height + padding)
        band = cv2.merge(list(window.to_array(slice(max(top, 0), bottom))))
        if padding:
            above, below = max(-top, 0), max(bottom - height, 0)
            band = cv2.copyMakeBorder(band, above, below, padding, padding, cv2.BORDER_CONSTANT, value=0)
        yield torch.from_numpy(band).view(1, *band.shape[:2], -1)


def _shorten_runs(
    line_indices: IndexArray, output_count: int, stride: int, before: int, after: int
) -> tuple[IndexArray, IndexArray]:
    """Return the input lines that a layer needs, and the line indices of its output.

    The layer's output i reads the inputs from `i * stride - before` to `i * stride + after`. `line_indices` is
    non-decreasing, and has equal values for identical input lines.
    """
    centres = np.arange(output_count) * stride
    first, last = centres - stride - before, centres + after
    is_constant = line_indices.take(first, mode="clip") == line_indices.take(last, mode="clip")
    is_repeat = (first >= 0) & (last < len(line_indices)) & is_constant
    dropped = centres[is_repeat, None] - np.arange(stride)
    return np.delete(np.arange(len(line_indices)), dropped.ravel()), np.cumsum(~is_repeat) - 1
