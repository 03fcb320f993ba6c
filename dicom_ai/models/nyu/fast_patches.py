"""An inference-only `PatchClassifier`, which computes the values that overlapping patches share only once."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dicom_ai.arrays import BoolArray, IndexArray, UInt16Array
from dicom_ai.models.common.fused import Conv, NormReluClamp, apply_max_pool, compute_scale_and_shift, fold_batch_norm
from dicom_ai.models.nyu.mosaic import CELL_PX, MosaicAxis
from dicom_ai.models.nyu.networks import DenseLayer, PatchClassifier, Transition

MAX_MOSAIC_CELLS = 350  # along one axis; a larger mosaic shares a little more work, and needs more memory
PADDING_CHANNELS = 32  # appended to each cell, since a power-of-two stride would map all cells to a few cache sets


@dataclass(frozen=True, eq=False)
class StandardisedCrop:
    """A crop and its statistics. The pixels stay 16-bit integers until a mosaic is gathered from them."""

    pixels: UInt16Array
    mean: float
    std: float


class _FastLayer:
    def __init__(self, layer: DenseLayer, dtype: torch.dtype, padding: tuple[int, int]) -> None:
        self.in_channels = layer.conv1.in_channels
        self.out_channels = self.in_channels + layer.conv2.out_channels
        self.clamp = NormReluClamp(layer.norm1, dtype)
        self.bottleneck = self.clamp.fold_into_conv(*fold_batch_norm(layer.conv1.weight, layer.norm2), relu=True)
        self.conv = Conv(layer.conv2.weight, None, dtype, padding=padding)


class _FastTransition:
    """Average pooling commutes with a 1 × 1 convolution, so it runs first and saves three quarters of the work."""

    def __init__(self, transition: Transition, dtype: torch.dtype) -> None:
        self.clamp = NormReluClamp(transition.norm, dtype)
        self.conv = self.clamp.fold_into_conv(transition.conv.weight)

    def __call__(self, x: Tensor) -> Tensor:
        return self.conv(functional.avg_pool2d(self.clamp(x).permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1))


class FastPatchClassifier:
    """A `PatchClassifier` for inference, with fused layers, whose stem and first dense block run on a mosaic."""

    def __init__(self, network: PatchClassifier, patch_size: int, dtype: torch.dtype) -> None:
        self._patch_cells, self._dtype, self.device = patch_size // CELL_PX, dtype, network.conv0.weight.device
        # The three input channels are equal, so their weights can be summed.
        weight, bias = fold_batch_norm(network.conv0.weight.sum(dim=1, keepdim=True), network.norm0)
        self._stem = Conv(weight, bias, torch.float32, stride=2)
        modules = list(network.body)
        # The first block runs on bands that include their neighbouring rows, so it needs no vertical padding.
        self._blocks = [
            [_FastLayer(cast(DenseLayer, layer), dtype, (int(index > 0), 1)) for layer in block.children()]
            for index, block in enumerate(modules[::2])
        ]
        self._transitions = [_FastTransition(cast(Transition, module), dtype) for module in modules[1::2]]
        self._scale, self._shift = compute_scale_and_shift(network.norm5)
        # The last layer runs on the CPU, where a host program's TF32 setting cannot affect it.
        self._classifier_parameters = network.classifier.weight.cpu(), network.classifier.bias.cpu()
        self._thread_state = threading.local()
        # On a CPU, a layer's input should fit the cache.
        self._band_cells = 10_000 if weight.is_cpu else 2**20
        self._batch_cells = 4096 if weight.is_cpu else 2**18

    def group_patches(self, starts: IndexArray) -> list[IndexArray]:
        """Return indices into `starts` in groups that share most work, each in the order that `__call__` requires."""
        by_phase = np.lexsort((starts, starts % CELL_PX))
        runs = [by_phase[run] for run in self._create_axis(starts[by_phase]).find_runs()]
        # Adjacent runs are grouped together, so that a group's background rows and columns can be dropped.
        order = np.concatenate(sorted(runs, key=lambda run: starts[run].mean()))
        return [order[group] for group in self._create_axis(starts[order]).split_patches(MAX_MOSAIC_CELLS)]

    def release_buffers(self) -> None:
        """Free each thread's mosaic buffer, so that the backbones can use the memory."""
        self._thread_state = threading.local()

    def __call__(self, image: StandardisedCrop, rows: IndexArray, columns: IndexArray, patch_mask: BoolArray) -> Tensor:
        """Return the logits of the patches that `patch_mask` selects among `rows` × `columns`, in row-major order."""
        axes = [self._create_axis(rows), self._create_axis(columns)]
        x = self._run_first_block(self._run_stem(image, axes), axes)

        cell_rows, cell_columns = map(MosaicAxis.locate_cells, axes, patch_mask.nonzero(), strict=True)
        cell_indices = torch.from_numpy(cell_rows[:, :, None] * x.shape[2] + cell_columns[:, None, :]).to(x.device)
        pooled_size = self._patch_cells // 2
        pooling_indices = cell_indices.view(-1, pooled_size, 2, pooled_size, 2).transpose(2, 3)
        cells = x.flatten(0, 2)

        x = self._run_in_batches(lambda batch: self._run_second_block(cells, batch), pooling_indices)
        x = self._run_in_batches(lambda batch: self._transitions[2](_run_dense_block(batch, self._blocks[2])), x)
        x = self._run_in_batches(lambda batch: _run_dense_block(batch, self._blocks[3]), x)
        features = torch.addcmul(self._shift, x.float(), self._scale).relu_().mean(dim=(1, 2))
        return functional.linear(features.cpu(), *self._classifier_parameters)

    def _run_in_batches(self, function: Callable[[Tensor], Tensor], patches: Tensor) -> Tensor:
        """Batches have a fixed number of cells, so later blocks, whose patches are smaller, take more patches."""
        batch_count = math.ceil(patches.shape[:3].numel() / self._batch_cells)
        return torch.cat([function(batch) for batch in patches.tensor_split(min(batch_count, len(patches)))])

    def _create_axis(self, starts: IndexArray) -> MosaicAxis:
        return MosaicAxis(starts, self._patch_cells, layer_count=len(self._blocks[0]))

    def _run_stem(self, image: StandardisedCrop, axes: Sequence[MosaicAxis]) -> Tensor:
        """Return the mosaic buffer of the first block, with a zero row above and below and the stem's channels set."""
        zero_rows, zero_columns = (axis.is_zero for axis in axes)
        rows, columns = (axis.compute_pixel_indices() for axis in axes)
        gathered = image.pixels.take(rows, axis=0).take(columns, axis=1).astype(np.float32)
        pixels = torch.from_numpy(gathered)[None].to(self.device).sub_(image.mean).div_(image.std)
        pixels = _zero_lines(pixels, zero_rows.repeat(CELL_PX), zero_columns.repeat(CELL_PX))
        pixels = functional.pad(pixels, (2, 3, 2, 3))
        layers = self._blocks[0]
        features = self._get_buffer((1, len(zero_rows) + 1, len(zero_columns) - 1, layers[-1].out_channels))
        features[:, 0] = features[:, -1] = 0
        stem = features[:, 1:-1, :, : layers[0].in_channels]
        for top, bottom in _split_rows(stem, self._band_cells // 2):
            x = self._stem(pixels[:, CELL_PX * top : CELL_PX * (bottom + 1) + 5, :, None])
            x = _zero_lines(x, zero_rows[top : bottom + 1].repeat(2), zero_columns.repeat(2))
            stem[:, top:bottom] = apply_max_pool(x).relu_()  # the ReLU commutes with the pooling
        _copy_shared_cells(stem, axes, depth=0)
        return features

    def _get_buffer(self, shape: tuple[int, ...]) -> Tensor:
        """Return this thread's mosaic buffer with `shape`. Mosaics are too large for the allocator to reuse."""
        buffer: Tensor | None = getattr(self._thread_state, "buffer", None)
        if buffer is None or len(buffer) < math.prod(shape):
            buffer = self._thread_state.buffer = torch.empty(math.prod(shape), dtype=self._dtype, device=self.device)
        return buffer[: math.prod(shape)].view(shape)

    def _run_first_block(self, features: Tensor, axes: Sequence[MosaicAxis]) -> Tensor:
        """Run the first dense block and its transition's clamp on the mosaic `features`, in bands of rows."""
        inner, transition = features[:, 1:-1], self._transitions[0]
        zero_rows, zero_columns = np.append(True, axes[0].is_zero), axes[1].is_zero[:-1]
        bands = _split_rows(inner, self._band_cells)
        for depth, layer in enumerate(self._blocks[0], 1):
            new_channels = inner[..., layer.in_channels : layer.out_channels]
            for top, bottom in bands:
                x = layer.bottleneck(layer.clamp(features[:, top : bottom + 2, :, : layer.in_channels]))
                new_channels[:, top:bottom] = layer.conv(_zero_lines(x, zero_rows[top : bottom + 2], zero_columns))
            _copy_shared_cells(new_channels, axes, depth)
        for top, bottom in bands:
            transition.clamp(inner[:, top:bottom], in_place=True)
        return inner

    def _run_second_block(self, cells: Tensor, pooling_indices: Tensor) -> Tensor:
        """Gather separate patches from the mosaic's `cells` and pool them in one pass, then run the second block."""
        pooled = functional.embedding_bag(pooling_indices.reshape(-1, 4), cells, mode="mean")
        x = self._transitions[0].conv(pooled.view(*pooling_indices.shape[:3], -1))
        return self._transitions[1](_run_dense_block(x, self._blocks[1]))


def _run_dense_block(x: Tensor, layers: Sequence[_FastLayer]) -> Tensor:
    """Each of `layers` writes its channels into one shared buffer, which avoids repeated concatenation."""
    features = x.new_empty((*x.shape[:3], layers[-1].out_channels + PADDING_CHANNELS))[..., :-PADDING_CHANNELS]
    features[..., : x.shape[3]] = x
    for layer in layers:
        bottleneck = layer.bottleneck(layer.clamp(features[..., : layer.in_channels]))
        features[..., layer.in_channels : layer.out_channels] = layer.conv(bottleneck)
    return features


def _split_rows(x: Tensor, band_cells: int) -> list[tuple[int, int]]:
    band_height = band_cells // x.shape[2] + 1
    return [(top, min(top + band_height, x.shape[1])) for top in range(0, x.shape[1], band_height)]


def _copy_shared_cells(x: Tensor, axes: Sequence[MosaicAxis], depth: int) -> None:
    for dimension, axis in enumerate(axes, 1):
        targets, sources = (torch.from_numpy(indices).to(x.device) for indices in axis.find_shared_cells(depth))
        x.index_copy_(dimension, targets, x.index_select(dimension, sources))


def _zero_lines(x: Tensor, rows: BoolArray, columns: BoolArray) -> Tensor:
    x[:, np.flatnonzero(rows).tolist()] = 0
    x[:, :, np.flatnonzero(columns).tolist()] = 0
    return x
