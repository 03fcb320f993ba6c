"""The training targets: a label for each breast and finding, which may be unknown."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dicom_ai.arrays import IndexArray
from dicom_ai.cohort.members import Member
from dicom_ai.mammogram.views import Side
from dicom_ai.models.common.findings import BENIGN, FINDINGS, MALIGNANT

SIDES = tuple(Side)  # the order of the side axis in every tensor


@dataclass(frozen=True, eq=False)
class Targets:
    """The labels of a sequence of exams."""

    breast_labels: Tensor  # (exams, findings, sides), from 0 to 1; NaN means unknown
    exam_labels: Tensor  # (exams, findings); True if the exam has the finding, even if its side is unknown

    @classmethod
    def from_members(cls, members: Sequence[Member]) -> Targets:
        """Return the labels of the cohort exams `members`."""
        by_finding = [{BENIGN: member.benign, MALIGNANT: member.malignant} for member in members]
        truths = [[exam[finding] for finding in FINDINGS] for exam in by_finding]
        breast_labels = [
            [[_to_float(truth.get_breast_label(side)) for side in SIDES] for truth in exam] for exam in truths
        ]
        return cls(torch.tensor(breast_labels), torch.tensor([[truth.anywhere for truth in exam] for exam in truths]))

    def __len__(self) -> int:
        return len(self.breast_labels)

    def __getitem__(self, exam_indices: IndexArray | slice) -> Targets:
        return Targets(self.breast_labels[exam_indices], self.exam_labels[exam_indices])

    def to_device(self, device: torch.device) -> Targets:
        """Return these targets on `device`."""
        return Targets(self.breast_labels.to(device), self.exam_labels.to(device))

    def replace_benign_labels(self, breast_labels: Tensor, exam_labels: Tensor | bool = False) -> Targets:
        """Return a copy whose benign labels are `breast_labels`, of shape (exams, sides), and `exam_labels`."""
        targets = Targets(self.breast_labels.clone(), self.exam_labels.clone())
        targets.breast_labels[:, BENIGN], targets.exam_labels[:, BENIGN] = breast_labels, exam_labels
        return targets

    def resolve_breast_labels(self, scores: Tensor) -> Tensor:
        """Return the breast labels, with each finding of unknown side assigned to the higher-scoring breast.

        `scores` has the shape of `breast_labels`, with NaN for a breast that has no image.
        """
        is_side_unknown = self.exam_labels & ~(self.breast_labels == 1).any(dim=-1)
        # Label rows about other lesions can mark both breasts negative in a positive exam. Both are then unknown.
        are_both_negative = (self.breast_labels == 0).all(dim=-1)
        labels = self.breast_labels.masked_fill((is_side_unknown & are_both_negative)[..., None], math.nan)

        is_candidate = is_side_unknown[..., None] & labels.isnan() & ~scores.isnan()
        higher_side = scores.masked_fill(~is_candidate, -math.inf).argmax(dim=-1, keepdim=True)
        is_higher = torch.zeros_like(is_candidate).scatter(-1, higher_side, True)
        return labels.masked_fill(is_candidate & is_higher, 1)


def compute_negative_log_likelihoods(log_present: Tensor, log_absent: Tensor, labels: Tensor) -> Tensor:
    """Return the loss of each of `labels` under the log-probabilities `log_present` and `log_absent`; 0 if unknown."""
    filled_labels = labels.nan_to_num()
    return -(filled_labels * log_present + (1 - filled_labels) * log_absent).where(~labels.isnan(), 0)


def sample_balanced_indices(
    members: Sequence[Member], generator: np.random.Generator, min_control_count: int = 0
) -> IndexArray:
    """Return the sorted indices of all `members` with a finding and of equally many controls.

    `generator` draws the controls, at least `min_control_count` of them if that many exist.
    """
    has_finding = np.array([member.malignant.anywhere or member.benign.anywhere for member in members])
    finding_indices, control_indices = np.flatnonzero(has_finding), np.flatnonzero(~has_finding)
    sampled_controls = generator.permutation(control_indices)[: max(len(finding_indices), min_control_count)]
    return np.sort(np.concatenate([finding_indices, sampled_controls]))


def _to_float(label: bool | None) -> float:
    return math.nan if label is None else float(label)
