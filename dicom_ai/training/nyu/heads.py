"""The loss of NYU's heads, and the fitting of the four-view or one-image heads to features from frozen backbones."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from dicom_ai.mammogram.views import Projection, View
from dicom_ai.models.common.findings import FINDINGS, FOUR_VIEW_OUTPUTS
from dicom_ai.models.nyu.networks import FourViewHeads, Head, OneImageHeads
from dicom_ai.training.head_fitting import compute_mean_and_scale, fit_regularized, fold_input_transform
from dicom_ai.training.multiple_instance import argmax_by_group
from dicom_ai.training.targets import SIDES, Targets, compute_negative_log_likelihoods

ABSENT, PRESENT = 0, 1  # the class indices of each output
CHUNK_SIZE = 2048  # pairs of a left and a right image per forward pass

_OUTPUT_INDICES = [[FOUR_VIEW_OUTPUTS.index((finding, side)) for side in SIDES] for finding in FINDINGS]

type Heads = FourViewHeads | OneImageHeads
type Features = Mapping[View, ViewFeatures]


@dataclass(frozen=True, eq=False)
class ViewFeatures:
    """The backbone features of every image of one view in some exams, ordered by exam."""

    values: Tensor  # (images, rounds, features)
    image_counts: Tensor  # for each exam, at least 1

    @classmethod
    def from_single_images(cls, values: Tensor) -> ViewFeatures:
        """Return the features of exams that have one image each. `values` has the shape (exams, rounds, features)."""
        return cls(values, torch.ones(len(values), dtype=torch.int64))


@dataclass(frozen=True, eq=False)
class LabelledExams:
    """The features of some exams and their labels."""

    features: Features
    targets: Targets


def group_by_finding_and_side(outputs: Tensor) -> Tensor:
    """Return the `outputs` of a four-view head, of shape (..., 4, 2), in the shape (..., findings, sides, 2)."""
    return outputs[..., _OUTPUT_INDICES, :]


def compute_projection_losses(log_probabilities: Tensor, targets: Targets) -> Tensor:
    """Return the negative log-likelihoods of `targets` as (exams, findings, sides). Condon et al. minimise their sum.

    `log_probabilities` has the outputs for one projection, in the shape (exams, findings, sides, 2).
    """
    log_present, log_absent = log_probabilities[..., PRESENT], log_probabilities[..., ABSENT]
    labels = targets.resolve_breast_labels(log_present.detach())
    return compute_negative_log_likelihoods(log_present, log_absent, labels)


def select_image_pairs(head: Head, left: ViewFeatures, right: ViewFeatures) -> tuple[Tensor, Tensor, Tensor]:
    """Select, for each exam and each output of the four-view `head`, the highest pair of `left` and `right` images.

    Returns:
        The log-probabilities of the selected pairs as (exams, rounds, findings, sides, 2), and the indices of their
        left and right images as (exams, findings, sides).
    """
    pair_counts = left.image_counts * right.image_counts
    exam_indices = torch.repeat_interleave(pair_counts)
    offsets = torch.arange(len(exam_indices)) - _compute_start_indices(pair_counts)[exam_indices]
    right_counts = right.image_counts[exam_indices]
    left_indices = _compute_start_indices(left.image_counts)[exam_indices] + offsets // right_counts
    right_indices = _compute_start_indices(right.image_counts)[exam_indices] + offsets % right_counts
    outputs = head(torch.cat([left.values[left_indices], right.values[right_indices]], dim=-1))
    log_probabilities, pair_indices = _select_maxima(group_by_finding_and_side(outputs).cpu(), pair_counts)
    return log_probabilities, left_indices[pair_indices], right_indices[pair_indices]


@torch.no_grad()
def compute_breast_scores(heads: Heads, features: Features) -> Tensor:
    """Return the scores of `heads` for `features`, of shape (exams, findings, sides).

    As in inference, each output takes its highest images, and is averaged over the projections and the rounds.
    """
    scores = []
    for _, chunk in _split_into_chunks(features):
        by_projection = [_apply_heads(heads, chunk, projection)[..., PRESENT].exp() for projection in Projection]
        by_round = torch.stack(by_projection).mean(dim=0)
        scores.append(by_round.mean(dim=1))
    return torch.cat(scores)


def fit_heads(heads: Heads, train_set: LabelledExams, validation_set: LabelledExams) -> float:
    """Refit `heads` in place to `train_set`, and return the penalty that gave the lowest loss on `validation_set`."""
    means, scales = {}, {}
    for projection in Projection:  # the two views of a projection share a backbone, and therefore their statistics
        pooled_features = torch.cat([train_set.features[view].values.flatten(0, 1) for view in _get_views(projection)])
        statistics = compute_mean_and_scale(pooled_features)
        for view in _get_views(projection):
            means[view], scales[view] = statistics

    def standardize_features(dataset: LabelledExams) -> LabelledExams:
        features = {
            view: replace(images, values=(images.values - means[view]) / scales[view])
            for view, images in dataset.features.items()
        }
        return LabelledExams(features, dataset.targets)

    statistics_by_head = {
        head: (torch.cat([means[view] for view in views]), torch.cat([scales[view] for view in views]))
        for head, views in _get_views_by_head(heads).items()
    }
    for head, (mean, scale) in statistics_by_head.items():
        fold_input_transform(head.fc1, mean, scale)
    penalty = fit_regularized(
        heads,
        unpenalized=[head.output_layer.bias for head in statistics_by_head],
        train_loss=partial(_compute_loss_terms, heads, standardize_features(train_set)),
        validation_loss=partial(_compute_loss_terms, heads, standardize_features(validation_set)),
    )
    for head, (mean, scale) in statistics_by_head.items():
        fold_input_transform(head.fc1, -mean / scale, 1 / scale)
    return penalty


def _apply_heads(heads: Heads, features: Features, projection: Projection) -> Tensor:
    """Return the log-probabilities of each output's highest images of `projection`.

    The shape is (exams, rounds, findings, sides, 2).
    """
    views = _get_views(projection)
    if isinstance(heads, FourViewHeads):
        return select_image_pairs(heads.get_head(projection), *(features[view] for view in views))[0]
    by_side = [_select_maxima(heads(features[view].values, view), features[view].image_counts)[0] for view in views]
    return torch.stack(by_side, dim=-2)


def _select_maxima(log_probabilities: Tensor, row_counts: Tensor) -> tuple[Tensor, Tensor]:
    """Return the row of `log_probabilities` with the highest mean probability, and its index, by exam and output.

    `log_probabilities` has the shape (rows, rounds, ..., 2), and `row_counts` has the number of rows of each exam.
    """
    scores = log_probabilities.detach()[..., PRESENT].exp().mean(dim=1)
    row_indices = argmax_by_group(scores, torch.repeat_interleave(row_counts), len(row_counts))
    return log_probabilities.take_along_dim(row_indices[:, None, ..., None], dim=0), row_indices


def _compute_start_indices(counts: Tensor) -> Tensor:
    return counts.cumsum(dim=0) - counts


def _compute_loss_terms(heads: Heads, dataset: LabelledExams) -> Iterator[Tensor]:
    """Yield the summands of the mean loss over exams and rounds, one for each chunk and projection."""
    for exam_slice, chunk in _split_into_chunks(dataset.features):
        for projection in Projection:
            by_round = _apply_heads(heads, chunk, projection).unbind(dim=1)
            losses = [
                compute_projection_losses(outputs, dataset.targets[exam_slice]).sum(dim=(1, 2)) for outputs in by_round
            ]
            yield torch.stack(losses).mean(dim=0).sum() / len(dataset.targets)


def _split_into_chunks(features: Features) -> Iterator[tuple[slice, Features]]:
    """Yield runs of whole exams from `features`, each with about `CHUNK_SIZE` pairs of images."""
    counts = torch.stack([torch.stack([features[view].image_counts for view in _get_views(p)]) for p in Projection])
    chunk_indices = _compute_start_indices(counts.prod(dim=1).amax(dim=0)) // CHUNK_SIZE
    start = 0
    for exam_count in torch.unique(chunk_indices, return_counts=True)[1].tolist():
        exam_slice = slice(start, start + exam_count)
        yield exam_slice, {view: _slice_exams(images, exam_slice) for view, images in features.items()}
        start += exam_count


def _slice_exams(images: ViewFeatures, exam_slice: slice) -> ViewFeatures:
    start, stop = (int(images.image_counts[:index].sum()) for index in (exam_slice.start, exam_slice.stop))
    return ViewFeatures(images.values[start:stop], images.image_counts[exam_slice])


def _get_views(projection: Projection) -> list[View]:
    return [View.from_parts(side, projection) for side in SIDES]


def _get_views_by_head(heads: Heads) -> dict[Head, list[View]]:
    if isinstance(heads, FourViewHeads):
        return {heads.get_head(projection): _get_views(projection) for projection in Projection}
    return {heads.get_head(view): [view] for view in View}
