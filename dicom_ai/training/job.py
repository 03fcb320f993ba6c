"""The input and the output of a trainer: a training job, and the weights that it produces."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from pydantic import JsonValue
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dicom_ai.cohort.members import Member, Split, hash_members
from dicom_ai.cohort.store import Cohort
from dicom_ai.jobs.progress import Progress
from dicom_ai.mammogram.views import Side
from dicom_ai.models.bundle import Bundle
from dicom_ai.models.common.devices import FP32
from dicom_ai.outputs import BENIGN
from dicom_ai.settings.options import Precision
from dicom_ai.training.recipe import Recipe
from dicom_ai.training.record import History

SPLITS = (Split.TRAIN, Split.VALIDATION)  # training never reads the test split

# Both are in the order of the fields of `ProcessTopology`.
_TORCHRUN_VARIABLES = ("RANK", "WORLD_SIZE", "GROUP_WORLD_SIZE", "LOCAL_RANK", "GROUP_RANK")
# A batch script also has SLURM_NTASKS, but only srun starts the tasks and sets the SLURM_STEP_* variables.
_SRUN_VARIABLES = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_NODES", "SLURM_LOCALID", "SLURM_NODEID")


@dataclass(frozen=True)
class ProcessTopology:
    """The 0-based ranks of this process among the processes that torchrun or Slurm's srun has started."""

    rank: int = 0
    world_size: int = 1
    node_count: int = 1
    local_rank: int = 0  # among the processes on the same node
    node_rank: int = 0

    @classmethod
    def from_environment(cls, environment: Mapping[str, str], *, is_interactive: bool = False) -> ProcessTopology:
        """Return the topology that the launcher's variables in `environment` describe, or that of a single process.

        If `is_interactive`, Slurm's variables are ignored: a command that is typed into the shell of `srun --pty`
        inherits them, but no other task runs that command.
        """
        launchers = [_TORCHRUN_VARIABLES] if is_interactive else [_TORCHRUN_VARIABLES, _SRUN_VARIABLES]
        for variables in launchers:
            if all(variable in environment for variable in variables):
                return cls(*(int(environment[variable]) for variable in variables))
        return cls()


def detect_topology() -> ProcessTopology:
    """Return the topology of the running process."""
    return ProcessTopology.from_environment(os.environ, is_interactive=os.isatty(0))


@dataclass(frozen=True, eq=False)
class TrainingJob:
    """The inputs of a training run, for one of its processes."""

    cohort: Cohort
    parent: Bundle
    name: str
    recipe: Recipe
    device: torch.device
    precision: Precision
    topology: ProcessTopology
    progress: Progress
    members: Mapping[Split, Sequence[Member]]  # for each of `SPLITS`

    @property
    def run_directory(self) -> Path:
        """The directory of the TensorBoard logs and the checkpoint."""
        return self.cohort.directory / "runs" / self.name

    @property
    def checkpoint_path(self) -> Path:
        """The path of the checkpoint, which is deleted when the model is installed."""
        return self.run_directory / "checkpoint.pt"

    @cached_property
    def run_hash(self) -> str:
        """The hash of the parent, the recipe and the exams."""
        return compute_run_hash(self.cohort, self.parent, self.recipe)

    @cached_property
    def has_benign_labels(self) -> bool:
        """Whether the train split has both a benign finding and a breast that is known to have none."""
        labels = [member.benign for member in self.members[Split.TRAIN]]
        has_negative = any(label.get_breast_label(side) is False for label in labels for side in Side)
        return has_negative and any(label.anywhere for label in labels)

    @property
    def distills_benign_score(self) -> bool:
        """Whether the parent's benign scores are the benign targets. With no target, that output would degrade."""
        return BENIGN in self.parent.manifest.output_specs and not self.has_benign_labels and not self.recipe.scratch

    @property
    def trains_benign_score(self) -> bool:
        """Whether the new model outputs a benign score."""
        return self.has_benign_labels or self.distills_benign_score

    @cached_property
    def feature_precision(self) -> Precision:
        """The precision of feature extraction: fast only if the parent passed its agreement test against fp32."""
        uses_reduced_precision = self.parent.load(self.precision, str(self.device)).arithmetic != FP32
        return Precision.FAST if uses_reduced_precision else Precision.FP32

    def get_prepared_path(self, member: Member) -> Path:
        """Return the path of the prepared file of the exam `member`."""
        return self.cohort.directory / member.prepared_file


@dataclass(frozen=True, eq=False)
class ValidationScores:
    """Scores on the validation split, of shape (exams, findings, sides), with NaN for a breast that has no image."""

    retrained: Tensor
    parent: Tensor | None  # None if the parent has no such (four-view or one-image) network


@dataclass(frozen=True, eq=False)
class TrainingResult:
    """The new weights and their validation scores, before evaluation and installation."""

    config: dict[str, JsonValue]  # the `design` field of the new manifest
    weights: bytes
    settings: Mapping[str, JsonValue]  # the hyperparameters that were used or selected
    history: History | None  # None if only the heads were fitted
    four_view: ValidationScores | None  # None for a family that scores each image independently
    one_image: ValidationScores
    card_rows: Mapping[str, str]  # rows of the model card that say which parts were retrained


def compute_run_hash(cohort: Cohort, parent: Bundle, recipe: Recipe) -> str:
    """Return the hash that identifies the training of `parent` on `cohort` with `recipe`.

    It excludes the stopping criteria and the batch size, which may change when a run is resumed. If an exam has several
    images of a view, it includes the rule for their labels, because release 0.2.0 applied a label to every image.
    """
    members = [member for split in SPLITS for member in cohort.get_split(split)]
    settings = replace(recipe, epochs=0, patience=0, batch_size=None).get_full_training_settings()
    description = f"{parent.manifest.weights_hash} {hash_members(members)} {settings}"
    if any(_has_repeated_view(cohort.directory / member.prepared_file) for member in members):
        description += " maximum over images"
    return hashlib.sha256(description.encode()).hexdigest()


def _has_repeated_view(prepared_path: Path) -> bool:
    """Return whether the exam at `prepared_path` has several images of a view. Only the file's header is read."""
    try:
        with safe_open(prepared_path, "numpy") as file:
            views = [image["view"] for image in json.loads(file.metadata()["images"])]
    except FileNotFoundError, SafetensorError:
        return False  # `read_prepared_exam` reports the file when training reads it
    return len(set(views)) < len(views)
