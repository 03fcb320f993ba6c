"""The training record in a retrained bundle's manifest. It contains aggregate statistics and no patient data."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from pydantic import JsonValue, TypeAdapter

from dicom_ai.audit.data.cohort import MIN_PATIENTS
from dicom_ai.cohort.members import SplitCounts
from dicom_ai.models.manifest import Manifest
from dicom_ai.training.recipe import Recipe

CHANCE_AUC = 0.5


@dataclass
class History:
    """The losses and the learning rate of each completed epoch."""

    train_loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    learning_rate: list[float] = field(default_factory=list)

    @property
    def epoch_count(self) -> int:
        """The number of completed epochs."""
        return len(self.validation_loss)

    @property
    def best_epoch(self) -> int:
        """The 1-based epoch with the lowest validation loss, or 0 if no epoch is complete."""
        return 1 + int(np.argmin(self.validation_loss)) if self.epoch_count else 0

    def is_finished(self, recipe: Recipe) -> bool:
        """Return whether the epoch limit or the early stopping criterion of `recipe` is reached."""
        return self.epoch_count >= recipe.epochs or self.epoch_count - self.best_epoch >= recipe.patience

    def is_complete_run(self, recipe: Recipe) -> bool:
        """Return whether `recipe` stops after the last epoch of this history and after no earlier one."""
        prefixes = (History(validation_loss=self.validation_loss[:length]) for length in range(self.epoch_count))
        return self.is_finished(recipe) and not any(prefix.is_finished(recipe) for prefix in prefixes)


@dataclass(frozen=True)
class Interval:
    """An estimate with its 95% confidence interval."""

    value: float
    low: float
    high: float

    def __format__(self, sign: str) -> str:
        return f"{self.value:{sign}.3f} ({self.low:{sign}.3f} to {self.high:{sign}.3f})"


@dataclass(frozen=True)
class Comparison:
    """The exam-level cancer AUC of the retrained model and of its parent, on the validation split."""

    cases: int  # patient count of the smaller class (with or without cancer)
    retrained: Interval
    parent: Interval | None = None  # None if the parent has no such (four-view or one-image) network
    gain: Interval | None = None

    @property
    def is_significant_gain(self) -> bool:
        """Whether the gain is statistically significant and based on enough patients.

        The retrained AUC must also exceed 0.5, because any model gains on a parent whose AUC is below 0.5 by chance.
        """
        is_gain_positive = self.gain is not None and self.gain.low > 0
        return is_gain_positive and self.retrained.low > CHANCE_AUC and self.cases >= MIN_PATIENTS

    @property
    def verdict(self) -> str:
        """The comparison as a sentence."""
        if self.gain is None or self.parent is None:
            return f"Validation AUC is {self.retrained}."
        change = f"validation AUC went from {self.parent.value:.3f} to {self.retrained.value:.3f}, by {self.gain:+}"
        if self.is_significant_gain:
            return f"Retraining helped: {change}."
        if self.gain.value > 0:
            caveat = (
                "which could be chance" if self.cases >= MIN_PATIENTS else "but there are too few patients to judge"
            )
            return f"Retraining did not clearly help: {change}, {caveat}."
        return f"Retraining did not help: {change}."


@dataclass(frozen=True)
class Record:
    """The settings, data and validation results of a training run, stored in the manifest's `training` field."""

    release: str  # the version of dicom-ai
    run: str  # hash of the parent, the recipe, and the exams with their labels
    settings: Mapping[str, JsonValue]
    reading: Mapping[str, JsonValue]  # the device settings with which the cohort was prepared
    data: Mapping[str, SplitCounts]  # by split
    devices: Mapping[str, int]  # training exam count by device
    benign_labelled: bool  # whether the train split had both positive and negative benign labels
    validation_clients_parent_saw: int  # number of validation patients on which the parent was trained or tuned
    four_view: Comparison | None  # None for a model that scores each image independently
    one_image: Comparison
    history: History | None  # None if only the heads were fitted

    @property
    def comparison(self) -> Comparison:
        """The comparison for the network that scores a complete exam."""
        return self.four_view or self.one_image

    @classmethod
    def of(cls, manifest: Manifest) -> Record:
        """Return the record in `manifest`, which must belong to a retrained model."""
        return TypeAdapter(cls).validate_python(manifest.training)
