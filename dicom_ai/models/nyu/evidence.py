"""Attributing a score to positions in the image.

The backbone ends in a mean over positions, and a head is linear once its set of active ReLUs is fixed. A logit is
therefore exactly a constant plus one term for each position of each view in the head's input. These terms are the
*evidence*.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from dicom_ai.arrays import Float32Array, Float64Array
from dicom_ai.mammogram.image import Mammogram
from dicom_ai.models.common.config import BACKBONE_STRIDE_PX
from dicom_ai.models.common.crop import Crop
from dicom_ai.models.common.fast_backbone import FeatureMap
from dicom_ai.models.common.maps import compute_cell_size_px, compute_interpolation_weights, multiply_matrices
from dicom_ai.models.common.windows import Window
from dicom_ai.models.nyu.networks import Head
from dicom_ai.models.prediction import ImageMap

_FIRST_CENTRE_PX = 5.5  # the unpadded stem's first output reads pixels 0 to 10, and later layers keep that centre


@dataclass(frozen=True, eq=False)
class LogitTerms:
    """The terms that sum to one logit."""

    constant: float
    positions: Sequence[Float32Array]  # (rows, columns) for each view in the head's input


@dataclass(frozen=True, eq=False)
class WindowEvidence:
    """The contribution of each position of one window to the malignant logit of its own breast."""

    window: Window
    positions: Float32Array


def decompose_logit(head: Head, output_index: int, feature_maps: Sequence[FeatureMap]) -> LogitTerms:
    """Return the terms of the logit at `output_index` of `head`, whose input is the pooled `feature_maps` in order."""
    is_active = head.fc1(torch.cat([feature_map.pool_mean() for feature_map in feature_maps])) > 0
    # The softmax over this pair of outputs is the sigmoid of their difference.
    absent, present = 2 * output_index, 2 * output_index + 1
    output_layer = head.output_layer
    hidden_weights = (output_layer.weight[present] - output_layer.weight[absent]) * is_active
    constant = hidden_weights @ head.fc1.bias + output_layer.bias[present] - output_layer.bias[absent]
    feature_weights = (hidden_weights @ head.fc1.weight).chunk(len(feature_maps))
    projections = map(FeatureMap.project_features, feature_maps, feature_weights, strict=True)
    return LogitTerms(float(constant), [(projection / projection.numel()).numpy() for projection in projections])


def compute_evidence_map(image: Mammogram, crop: Crop, rounds: Sequence[WindowEvidence]) -> ImageMap:
    """Return the mean of the evidence of `rounds`, which are windows on `crop`, as a map of `image`.

    The map's cells sum to the mean total evidence, less any that lies outside the image. With no rounds, it is 0.
    """

    def sample_values(rows: Float64Array, columns: Float64Array) -> Float32Array:
        total = np.zeros((len(rows), len(columns)), np.float32)
        for evidence in rounds:
            box, (height, width) = evidence.window.to_working_box(crop), evidence.window.shape
            row_count, column_count = evidence.positions.shape
            row_weights = _compute_cell_weights(rows, row_count, (box.top, box.bottom), height)
            column_weights = _compute_cell_weights(columns, column_count, (box.left, box.right), width)
            total += multiply_matrices(row_weights, evidence.positions, column_weights.T)
        return total / np.float32(max(len(rounds), 1))

    return ImageMap.sampled(image, sample_values, compute_cell_size_px(image))


def _compute_cell_weights(
    cells: Float64Array, position_count: int, window: tuple[float, float], input_px: int
) -> Float32Array:
    """Return the fraction of each backbone position that goes to each of `cells` on one axis, as (cells, positions)."""
    start, end = window
    scale = (end - start) / input_px
    centres = start + (_FIRST_CENTRE_PX + BACKBONE_STRIDE_PX * np.arange(position_count)) * scale
    cell_px = 2 * cells[0]
    window_cells = (np.arange(start // cell_px, end // cell_px + 1) + 0.5) * cell_px  # those outside the image too
    totals = compute_interpolation_weights(window_cells, centres, start, end).sum(axis=0)
    return np.asarray(compute_interpolation_weights(cells, centres, start, end) / totals, np.float32)
