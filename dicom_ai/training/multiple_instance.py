"""Multiple-instance learning: a breast's label applies to the maximum over a view's images, as its score does.

A cancer may be visible in only one tile or repeat of a view. The gradient of a maximum is that of its largest element,
so only the image with the highest score for an output is trained on the label of that output.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import product

import torch
from torch import Tensor

from dicom_ai.mammogram.views import View
from dicom_ai.models.common.findings import FINDINGS
from dicom_ai.training.loader import WindowBatch
from dicom_ai.training.targets import SIDES, Targets
from dicom_ai.training.trainers import Branch


@dataclass(frozen=True, eq=False)
class ForwardPass:
    """A choice of one image for each view in a batch, and the outputs for which that choice is the maximum."""

    output_mask: Tensor  # (exams, findings, sides); True if the loss of the output counts in this pass
    image_indices: dict[int, int] = field(default_factory=dict)  # by window index, into `WindowBatch.alternatives`


def argmax_by_group(scores: Tensor, group_indices: Tensor, group_count: int) -> Tensor:
    """Return the row index of the maximum of `scores` in each of `group_count` groups, as (groups, ...).

    `scores` has the shape (rows, ...), and `group_indices` has the group of each row. Every group must have a row. In a
    tie, the first row is selected.
    """
    scores = scores.detach().nan_to_num(math.inf)  # NaN counts as the maximum, as in `torch.argmax`
    column_shape, result_shape = (-1, *[1] * (scores.ndim - 1)), (group_count, *scores.shape[1:])
    groups = group_indices.view(column_shape).expand_as(scores)
    maxima = scores.new_empty(result_shape).scatter_reduce(0, groups, scores, "amax", include_self=False)
    row_indices = torch.arange(len(scores)).view(column_shape).where(scores == maxima[group_indices], len(scores))
    return groups.new_empty(result_shape).scatter_reduce(0, groups, row_indices, "amin", include_self=False)


def plan_forward_passes(branch: Branch, windows: WindowBatch, targets: Targets) -> tuple[list[ForwardPass], Targets]:
    """Return the passes of `branch` over `windows` that together give each output its highest-scoring images.

    Every pass has one window for each view, so its memory does not depend on the number of images. Each output counts
    in exactly one pass, and a batch with one image for each view needs one pass.

    Also return `targets`, in which an exam with several images of a view has its findings of unknown side resolved.
    The two breasts of such an exam may count in different passes, so no single pass can compare them.
    """
    masks = targets.breast_labels.new_ones(targets.breast_labels.shape, dtype=torch.bool)
    passes, breast_labels = [ForwardPass(masks)], targets.breast_labels.clone()
    for exam_index, window_indices in _group_windows_to_select(windows).items():
        images = {view: windows.iterate_images(window_index) for view, window_index in window_indices.items()}
        selected_indices, scores = _select_images(branch, images)
        breast_labels[exam_index] = targets[exam_index : exam_index + 1].resolve_breast_labels(
            scores[None].to(breast_labels)
        )[0]

        outputs_by_choice: dict[tuple[int, ...], list[tuple[int, int]]] = defaultdict(list)
        for output in product(range(len(FINDINGS)), range(len(SIDES))):
            outputs_by_choice[tuple(int(selected_indices[view][output]) for view in window_indices)].append(output)
        passes[0].output_mask[exam_index] = False
        passes += [ForwardPass(torch.zeros_like(masks)) for _ in range(len(outputs_by_choice) - len(passes))]
        for forward_pass, (choice, outputs) in zip(passes, outputs_by_choice.items(), strict=False):
            forward_pass.image_indices.update(zip(window_indices.values(), choice, strict=True))
            for finding, side_index in outputs:
                forward_pass.output_mask[exam_index, finding, side_index] = True
    return passes, Targets(breast_labels, targets.exam_labels)


def _group_windows_to_select(windows: WindowBatch) -> dict[int, dict[View, int]]:
    """Return the window index of each view, by exam index, for the exams that have several images of a view."""
    if not windows.alternatives:
        return {}  # without reading `exam_indices`, which would synchronise a GPU
    exam_indices = windows.exam_indices.tolist()
    indices_by_exam: dict[int, dict[View, int]] = {exam_indices[index]: {} for index in windows.alternatives}
    for window_index, (exam_index, view) in enumerate(zip(exam_indices, windows.views, strict=True)):
        if exam_index in indices_by_exam:
            indices_by_exam[exam_index][view] = window_index
    return indices_by_exam


@torch.no_grad()
def _select_images(branch: Branch, images: Mapping[View, Iterable[Tensor]]) -> tuple[Mapping[View, Tensor], Tensor]:
    """Call `branch.select_images` in evaluation mode, which leaves the batch-norm statistics unchanged."""
    was_training = branch.training
    try:
        return branch.eval().select_images(images)
    finally:
        branch.train(was_training)
