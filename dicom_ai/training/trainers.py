"""The protocol through which a model family is retrained, and the lookup of its implementation by family name.

Another package registers a `Trainer` in the entry-point group `dicom_ai.trainers`, under the name of its family. The
family must be a `TrainableFamily`, so that a cohort can be prepared for it. If its models declare outputs other than
the malignant and benign scores, the trainer must be a `MultiOutputTrainer`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Protocol, runtime_checkable

import torch
from pydantic import JsonValue
from torch import Tensor, nn

from dicom_ai.cohort.members import Split
from dicom_ai.errors import DicomAiError
from dicom_ai.mammogram.views import View
from dicom_ai.models.common.config import CropGeometry
from dicom_ai.outputs import OutputSpec
from dicom_ai.training.job import TrainingJob, TrainingResult
from dicom_ai.training.loader import ViewGroup, WindowBatch
from dicom_ai.training.record import History
from dicom_ai.training.targets import Targets

ENTRY_POINT_GROUP = "dicom_ai.trainers"
_BUILT_IN_ENTRY_POINTS = {
    "nyu": EntryPoint("nyu", "dicom_ai.training.nyu.trainer:TRAINER", ENTRY_POINT_GROUP),
    "gmic": EntryPoint("gmic", "dicom_ai.training.gmic:TRAINER", ENTRY_POINT_GROUP),
}


class Branch(nn.Module, ABC):
    """A subnetwork that shares its parameters with the model, and whose loss is independent of the other branches.

    The loop runs the branches one after another, so that only the activations of one are in memory. `forward` receives
    `WindowBatch.pixels`, which has one image for each view of each exam.
    """

    views: ViewGroup  # the input views; those of two branches must be either equal or disjoint

    @abstractmethod
    def compute_losses(self, outputs: Any, windows: WindowBatch, targets: Targets) -> Tensor:
        """Return the losses for `targets` as (exams, findings, sides), from the `outputs` of `forward` on `windows`."""

    @abstractmethod
    def select_images(self, images: Mapping[View, Iterable[Tensor]]) -> tuple[Mapping[View, Tensor], Tensor]:
        """Select the images that give each output its highest score, for an exam with several images of a view.

        The loop calls this in evaluation mode and without gradients, and trains each output on its selected images.

        Args:
            images: For each view that the exam has, its images. Each is a batch of one window, loaded on demand.

        Returns:
            The index of the selected image of each view, and the resulting scores, with NaN for a breast that has no
            image. Every tensor has the shape (findings, sides).
        """


@dataclass(frozen=True, eq=False)
class TrainingPlan:
    """The networks, the input format and the default hyperparameters that the training loop needs."""

    branches: Mapping[str, Branch]
    geometry: CropGeometry
    has_heatmaps: bool  # whether the input has the two heatmap channels of the patch classifier
    backbone_width: int  # channels of the first stage, which determine whether mixed precision is faster
    estimate_exam_bytes: Callable[[torch.dtype], float]  # the memory that each exam of a batch needs
    learning_rate: float  # used unless the recipe sets one
    is_balanced: bool = False  # whether each epoch samples only as many controls as there are exams with a finding


class TrainingLoop(Protocol):
    """The training loop for one `TrainingPlan`."""

    def fit(self, targets: Mapping[Split, Targets]) -> tuple[History, dict[str, JsonValue]]:
        """Train the branches in place on `targets`, and return the history and the settings that were used."""


type LoopFactory = Callable[[TrainingPlan], TrainingLoop]


class Trainer(Protocol):
    """Retrains the models of one family."""

    def train_full(self, job: TrainingJob, create_loop: LoopFactory) -> TrainingResult:
        """Train the whole model of `job` with the loop that `create_loop` returns, and return the new weights.

        Every process of a distributed run calls this method. `create_loop` initialises the process group, so it must be
        called before `load_features`, which distributes its work over that group.
        """

    def refit_heads(self, job: TrainingJob) -> TrainingResult:
        """Fit only the last layers of the model of `job`, in a single process, and return the new weights."""


@runtime_checkable
class MultiOutputTrainer(Trainer, Protocol):
    """A trainer for models with additional outputs: those other than the malignant and benign scores."""

    def select_additional_outputs(self, job: TrainingJob) -> Sequence[OutputSpec]:
        """Return the additional outputs of the model that `job` will produce. This is called before training.

        Omit an output of the parent that training invalidates, such as an untrained head on a retrained backbone. The
        family's model must then not return that output, because the new manifest does not declare it.
        """


def find_trainer(family_name: str) -> Trainer:
    """Import and return the trainer of the family `family_name`.

    Raises:
        DicomAiError: If no installed package registers such a trainer, or it cannot be imported.
    """
    plugins = {entry_point.name: entry_point for entry_point in entry_points(group=ENTRY_POINT_GROUP)}
    registered = plugins | _BUILT_IN_ENTRY_POINTS  # a plugin cannot replace a built-in trainer
    entry_point = registered.get(family_name)
    if entry_point is None:
        raise DicomAiError(
            f"Models of the family '{family_name}' cannot be retrained, because no installed package registers a "
            f"trainer for it in the entry-point group {ENTRY_POINT_GROUP} (families with a trainer: "
            f"{', '.join(sorted(registered))}). They can still be audited and calibrated."
        )
    try:
        trainer: Trainer = entry_point.load()
    except (ImportError, AttributeError) as error:
        raise DicomAiError(
            f"The trainer of the family '{family_name}' cannot be loaded from {entry_point.value}: {error}"
        ) from error
    return trainer
