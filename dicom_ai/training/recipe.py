"""The options of a training run. The defaults are those of Condon et al.

The commands import this module to show the defaults in `--help`, so it must not import heavy libraries.
"""

from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any

from dicom_ai.errors import DicomAiError

PAPER_LEARNING_RATE = 7.6e-4
FROZEN_LEARNING_RATE = 1e-5  # frozen batch norms do not renormalise activations, so the paper's rate diverges


class Mode(StrEnum):
    """The weights that a run trains."""

    FULL = "full"  # backbones and heads
    HEAD = "head"  # heads, on cached features; also batch-norm statistics and the heatmap offset, if that raises AUC


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of a training run. The field names are stored in manifests and are part of the run hash."""

    mode: Mode = Mode.FULL
    scratch: bool = False  # start from random weights; NYU2's patch classifier is always the parent's
    seed: int = 0
    epochs: int = 100  # maximum number of epochs
    patience: int = 6  # early stopping: epochs without a lower validation loss
    learning_rate: float | None = None  # None selects the family's default, or `FROZEN_LEARNING_RATE`
    decay_after: int = 2  # epochs without a lower validation loss, after which the learning rate is divided by 10
    effective_batch: int = 36  # exams per optimizer step, summed over all processes
    batch_size: int | None = None  # exams per forward pass; None selects the largest size up to 6 that fits in memory
    least_learning_rate: float = 1e-12  # lower limit of the learning rate schedule
    weight_decay: float = 4e-5
    noise: float = 0.01  # standard deviation of the Gaussian noise that is added to every input channel
    keep_statistics: bool = False  # in head mode, do not re-estimate batch-norm statistics on the site's images

    def get_full_training_settings(self) -> dict[str, Any]:
        """Return the fields that full training uses, by name."""
        return {name: value for name, value in asdict(self).items() if name != "keep_statistics"}

    @property
    def initial_weights_description(self) -> str:
        """The model card's description of the initial weights."""
        return "random weights" if self.scratch else "the parent's weights"

    def __post_init__(self) -> None:
        if self.scratch and self.mode is Mode.HEAD:
            raise DicomAiError("`mode` head keeps the parent's backbones, so it cannot start from `scratch`.")
        if self.keep_statistics and self.mode is not Mode.HEAD:
            raise DicomAiError(f"`keep_statistics` requires `mode` head, but `mode` is {self.mode}.")
        if self.learning_rate is not None and not 0 < self.learning_rate <= 1:
            raise DicomAiError(f"`learning_rate` must be greater than 0 and at most 1, but is {self.learning_rate}.")
