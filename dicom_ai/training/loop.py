"""The training loop of every family, on Lightning Fabric. This module is slow to import.

The exams and the augmentation of each optimizer step depend only on the seed, the epoch and the step index. A
checkpoint therefore needs no random generator state, and a resumed run ends with bit-identical weights.
"""

import copy
import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.fabric import Fabric
from lightning.fabric.loggers.tensorboard import TensorBoardLogger
from pydantic import JsonValue
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from dicom_ai.arrays import IndexArray
from dicom_ai.cohort.members import Member, Split
from dicom_ai.errors import DicomAiError
from dicom_ai.io.files import open_atomic_buffered, write_atomic
from dicom_ai.jobs.progress import Progress
from dicom_ai.models.common.devices import MIN_WIDTH_FOR_16_BITS, has_bfloat16
from dicom_ai.settings.options import Precision
from dicom_ai.training.distributed import start_fabric
from dicom_ai.training.job import SPLITS, TrainingJob
from dicom_ai.training.loader import ExamSample, Loader, ViewGroup, WindowBatch
from dicom_ai.training.multiple_instance import plan_forward_passes
from dicom_ai.training.recipe import FROZEN_LEARNING_RATE, Recipe
from dicom_ai.training.record import History
from dicom_ai.training.targets import Targets, sample_balanced_indices
from dicom_ai.training.trainers import TrainingPlan

RUN_HASH_FILE = "run.txt"
CHECKPOINT_INTERVAL_S = 60
PAPER_BATCH_SIZE = 6
CPU_MEMORY_BUDGET_BYTES = 4.5 * 2**30  # keeps the whole process within 8 GB
MIN_BATCH_NORM_BATCH_SIZE = 3  # exams
PADDING_INDEX = -1  # selects the last exam, whose loss is then masked

log = logging.getLogger(__name__)


def select_training_dtype(device: torch.device, precision: Precision, backbone_width: int) -> torch.dtype:
    """Return a 16-bit dtype if `precision` allows it and it is faster on `device` at `backbone_width`, else float32."""
    if precision == Precision.FP32 or backbone_width < MIN_WIDTH_FOR_16_BITS:
        return torch.float32
    if has_bfloat16(device):
        return torch.bfloat16
    return torch.float16 if device.type == "cuda" else torch.float32


def select_batch_size(device: torch.device, exam_bytes: float) -> int:
    """Return the largest batch size, up to the paper's, that fits on `device` if each exam needs `exam_bytes`."""
    is_gpu = device.type == "cuda"
    budget_bytes = 0.8 * torch.cuda.get_device_properties(device).total_memory if is_gpu else CPU_MEMORY_BUDGET_BYTES
    return max(1, min(PAPER_BATCH_SIZE, int(budget_bytes / exam_bytes)))


class FullTraining:
    """The implementation of `TrainingLoop`. The constructor initialises the process group of a distributed run."""

    def __init__(self, job: TrainingJob, plan: TrainingPlan) -> None:
        _initialize_run_directory(job)
        self._job, self._plan = job, plan
        self._dtype = select_training_dtype(job.device, job.precision, plan.backbone_width)
        self._fabric = start_fabric(job.topology, job.device, self._dtype)

    def create_run(self, targets: Mapping[Split, Targets]) -> TrainingRun:
        """Return the run on `targets`, restored from its checkpoint if there is one."""
        job, plan, device = self._job, self._plan, self._fabric.device
        batch_size = job.recipe.batch_size or select_batch_size(device, plan.estimate_exam_bytes(self._dtype))
        loader = Loader(plan.geometry, plan.has_heatmaps, job.recipe.noise, device, self._dtype)
        train_set, validation_set = (
            ExamDataset(job.cohort.directory, job.members[split], targets[split]) for split in SPLITS
        )
        recipe = replace(job.recipe, batch_size=batch_size)
        return TrainingRun(self._fabric, plan, loader, train_set, validation_set, recipe, job.checkpoint_path)

    def fit(self, targets: Mapping[Split, Targets]) -> tuple[History, dict[str, JsonValue]]:
        """Train the branches in place on `targets`, and return the history and the settings that were used."""
        try:
            run = self.create_run(targets)
            run.fit(self._job.progress)
        except torch.OutOfMemoryError as error:
            raise DicomAiError(
                f"A batch of exams does not fit in the memory of {self._job.device}. "
                f"Reduce `batch_size`, which is {self._job.recipe.batch_size or 'automatic'}."
            ) from error
        return run.history, run.recipe.get_full_training_settings() | {
            "processes": self._fabric.world_size,
            "learning_rate": run.history.learning_rate[0],
            "arithmetic": str(self._dtype).removeprefix("torch."),
            "batch_norm_statistics": "frozen" if run.is_batch_norm_frozen else "updated",
        }


@dataclass(frozen=True, eq=False)
class ExamDataset:
    """The exams of one split and their labels."""

    cohort_directory: Path
    members: Sequence[Member]
    targets: Targets

    def get_sample(self, index: int, seed: int | None) -> ExamSample:
        """Return the exam at `index`, to be augmented with `seed`."""
        return ExamSample(self.cohort_directory / self.members[index].prepared_file, seed)


class TrainingRun:
    """The state of a training run in one process, restored from its checkpoint if there is one."""

    def __init__(
        self,
        fabric: Fabric,
        plan: TrainingPlan,
        loader: Loader,
        train_set: ExamDataset,
        validation_set: ExamDataset,
        recipe: Recipe,
        checkpoint_path: Path,
    ) -> None:
        self.fabric, self.loader, self.train_set, self.validation_set = fabric, loader, train_set, validation_set
        self.plan, self.recipe, self.checkpoint_path = plan, recipe, checkpoint_path
        first_step = self._split_epoch_into_steps(0)[0]
        # The batch statistics of one or two patients differ from those of the population, so features would differ
        # between training and inference. Such a run uses the stored statistics and trains only each scale and shift.
        first_batch = self._split_into_batches(self._get_rank_shard(first_step))[0]
        self.is_batch_norm_frozen = len(first_batch) < MIN_BATCH_NORM_BATCH_SIZE
        default_learning_rate = FROZEN_LEARNING_RATE if self.is_batch_norm_frozen else plan.learning_rate
        learning_rate = recipe.learning_rate or default_learning_rate

        self.model = nn.ModuleDict(plan.branches)
        self.model.to(memory_format=torch.channels_last)
        self.wrapped_branches = {name: fabric.setup_module(branch) for name, branch in plan.branches.items()}
        adam = torch.optim.Adam(self.model.parameters(), learning_rate, weight_decay=recipe.weight_decay)
        self.optimizer: Any = fabric.setup_optimizers(adam)
        self.scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
            adam, factor=0.1, patience=recipe.decay_after - 1, threshold=0, min_lr=recipe.least_learning_rate, eps=0
        )
        self.logger = TensorBoardLogger(checkpoint_path.parent, name="", version="")
        self.history, self.best_weights = History(), dict[str, Tensor]()
        self.step_losses: list[float] = []  # of the current epoch
        if checkpoint_path.exists():
            self._load_checkpoint()
        elif recipe.scratch and self.is_batch_norm_frozen:
            self._initialize_batch_norm(first_step)

    def fit(self, progress: Progress) -> None:
        """Train until the recipe stops, reporting to `progress`, and leave the best epoch's weights on the CPU."""
        history = self.history
        if self.is_batch_norm_frozen:
            log.info("Batches are small, so the batch-norm statistics are frozen.")
        if history.epoch_count or self.step_losses:
            log.info("Resuming after %d epochs and %d steps.", history.epoch_count, len(self.step_losses))
        while not history.is_finished(self.recipe):
            self.train_epoch(progress)
            self._finish_epoch(self.compute_validation_loss(progress))
            metrics = {name: values[-1] for name, values in asdict(history).items()}
            self._log_metrics({f"epoch/{name}": value for name, value in metrics.items()}, history.epoch_count)
            summary = ", ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in metrics.items())
            log.info("Epoch %d: %s", history.epoch_count, summary)
        self.logger.finalize("success")
        self.model.load_state_dict(self.best_weights)
        self.model.cpu().eval().zero_grad()
        self.model.to(memory_format=torch.contiguous_format)

    def train_epoch(self, progress: Progress) -> None:
        """Run the remaining optimizer steps of the current epoch, reporting to `progress`."""
        fabric, epoch = self.fabric, self.history.epoch_count
        steps = self._split_epoch_into_steps(epoch)
        completed_steps, remaining_steps = steps[: len(self.step_losses)], steps[len(self.step_losses) :]
        batches_by_step = [self._split_into_batches(self._get_rank_shard(step)) for step in remaining_steps]
        inputs = self._load_batches(
            [self._create_samples(batch, epoch) for batches in batches_by_step for batch in batches]
        )
        task = progress.add_task(
            f"Epoch {epoch + 1}", total=sum(map(len, steps)), completed=sum(map(len, completed_steps))
        )
        self.model.train(not self.is_batch_norm_frozen)
        last_checkpoint_time = time.monotonic()
        for step, batches in zip(remaining_steps, batches_by_step, strict=True):
            total_loss = torch.zeros((), device=fabric.device)
            for batch in batches:
                total_loss += self._accumulate_gradients(batch, next(inputs), len(step), is_last=batch is batches[-1])
                progress.advance(task, len(batch) * fabric.world_size)
            self.step_losses.append(_require_finite_loss(self._sum_over_ranks(total_loss) / len(step)))
            self.optimizer.step()
            self.optimizer.zero_grad()
            self._log_metrics({"step/train_loss": self.step_losses[-1]}, epoch * len(steps) + len(self.step_losses))
            if time.monotonic() - last_checkpoint_time >= CHECKPOINT_INTERVAL_S:
                self._save_checkpoint()
                last_checkpoint_time = time.monotonic()
        progress.remove_task(task)

    @torch.no_grad()
    def compute_validation_loss(self, progress: Progress) -> float:
        """Return the mean loss on the central windows of the same exams in every epoch, reporting to `progress`."""
        fabric, dataset = self.fabric, self.validation_set
        if fabric.world_size > 1:  # running statistics differ between ranks, and those of rank 0 are saved
            for buffer in self.model.buffers():
                torch.distributed.broadcast(buffer, src=0)
        self.model.eval()
        exam_indices = self._select_exams(dataset, np.random.default_rng(self.recipe.seed))
        batches = self._split_into_batches(exam_indices[fabric.global_rank :: fabric.world_size])
        inputs = self._load_batches([[dataset.get_sample(index, None) for index in batch] for batch in batches])
        task = progress.add_task("Validation", total=len(exam_indices))
        total_loss = torch.zeros((), device=fabric.device)
        for batch, windows in zip(batches, inputs, strict=True):
            targets = dataset.targets[batch].to_device(fabric.device)
            for branch in self.plan.branches.values():
                branch_windows = windows[branch.views]
                with fabric.autocast():
                    passes, branch_targets = plan_forward_passes(branch, branch_windows, targets)
                for forward_pass in passes:
                    branch_windows.set_images(forward_pass.image_indices)
                    with fabric.autocast():
                        outputs = branch(branch_windows.pixels)
                    losses = branch.compute_losses(outputs, branch_windows, branch_targets)
                    total_loss += losses.where(forward_pass.output_mask, 0).sum()
            progress.advance(task, len(batch) * fabric.world_size)
        progress.remove_task(task)
        return _require_finite_loss(self._sum_over_ranks(total_loss) / len(exam_indices))

    def _accumulate_gradients(
        self, batch: IndexArray, windows: dict[ViewGroup, WindowBatch], step_exam_count: int, is_last: bool
    ) -> Tensor:
        """Return the summed loss of `batch`. Gradients are synchronised only if it `is_last` in its optimizer step."""
        fabric = self.fabric
        targets = self.train_set.targets[batch].to_device(fabric.device)
        is_not_padding = torch.from_numpy(batch != PADDING_INDEX).to(fabric.device)[:, None, None]
        total_loss = torch.zeros((), device=fabric.device)
        for name, branch in self.plan.branches.items():
            branch_windows, wrapped_branch = windows[branch.views], self.wrapped_branches[name]
            with fabric.autocast():
                passes, branch_targets = plan_forward_passes(branch, branch_windows, targets)
            for forward_pass in passes:
                branch_windows.set_images(forward_pass.image_indices)
                # The number of passes differs between ranks, so only the last one may run a collective.
                with fabric.no_backward_sync(wrapped_branch, enabled=not (is_last and forward_pass is passes[-1])):
                    losses = branch.compute_losses(
                        wrapped_branch(branch_windows.pixels), branch_windows, branch_targets
                    )
                    loss = losses.where(forward_pass.output_mask & is_not_padding, 0).sum()
                    fabric.backward(loss * fabric.world_size / step_exam_count)  # DDP averages gradients over the ranks
                total_loss += loss.detach()
        return total_loss

    def _log_metrics(self, metrics: dict[str, float], step: int) -> None:
        try:
            self.logger.log_metrics(metrics, step)
        except ValueError as error:  # Lightning wraps every exception of the writer in a ValueError
            cause = "its name is not UTF-8" if isinstance(error.__cause__, UnicodeError) else error.__cause__
            raise DicomAiError(f"TensorBoard cannot write in {self.checkpoint_path.parent}: {cause}.") from error

    def _load_batches(self, batches: Sequence[Sequence[ExamSample]]) -> Iterator[dict[ViewGroup, WindowBatch]]:
        return self.loader.load_batches(batches, {branch.views for branch in self.plan.branches.values()})

    def _finish_epoch(self, validation_loss: float) -> None:
        self.history.train_loss.append(float(np.mean(self.step_losses)))
        self.history.validation_loss.append(validation_loss)
        self.history.learning_rate.append(self.optimizer.param_groups[0]["lr"])
        if self.history.best_epoch == self.history.epoch_count:
            self.best_weights = copy.deepcopy(self.model.state_dict())
        self.scheduler.step(validation_loss)
        self.step_losses = []
        self._save_checkpoint()

    def _split_epoch_into_steps(self, epoch: int) -> list[IndexArray]:
        generator = np.random.default_rng([self.recipe.seed, epoch])
        exam_indices = generator.permutation(self._select_exams(self.train_set, generator))
        return _split_evenly(exam_indices, self.recipe.effective_batch)

    def _select_exams(self, dataset: ExamDataset, generator: np.random.Generator) -> IndexArray:
        if self.plan.is_balanced:
            return sample_balanced_indices(dataset.members, generator)
        return np.arange(len(dataset.members))

    def _get_rank_shard(self, exam_indices: IndexArray) -> IndexArray:
        """Return this rank's shard of `exam_indices`, padded to equal length so that collectives do not deadlock."""
        world_size = self.fabric.world_size
        padded_indices = np.pad(exam_indices, (0, -len(exam_indices) % world_size), constant_values=PADDING_INDEX)
        return padded_indices[self.fabric.global_rank :: world_size]

    def _split_into_batches(self, exam_indices: IndexArray) -> list[IndexArray]:
        return _split_evenly(exam_indices, self.recipe.batch_size or 1)

    def _create_samples(self, exam_indices: IndexArray, epoch: int) -> list[ExamSample]:
        # `SeedSequence` rejects negative entropy, and `PADDING_INDEX` is negative.
        seeds = (np.random.SeedSequence([self.recipe.seed, epoch, abs(i)]).generate_state(1)[0] for i in exam_indices)
        return [self.train_set.get_sample(i, int(seed)) for i, seed in zip(exam_indices, seeds, strict=True)]

    def _initialize_batch_norm(self, exam_indices: IndexArray) -> None:
        """Estimate the batch-norm statistics on `exam_indices`, because randomly initialised backbones have none."""
        samples = [self._create_samples(batch, 0) for batch in self._split_into_batches(exam_indices)]
        for branch in self.plan.branches.values():
            with self.fabric.autocast():
                update_bn((batch[branch.views].pixels for batch in self._load_batches(samples)), branch)

    def _sum_over_ranks(self, value: Tensor) -> float:
        return float(self.fabric.strategy.all_reduce(value, reduce_op="sum"))

    def _get_stateful_objects(self) -> dict[str, Any]:
        """Return the objects that have a `state_dict`, by their keys in the checkpoint."""
        return {"model": self.model, "optimiser": self.optimizer, "schedule": self.scheduler}

    def _save_checkpoint(self) -> None:
        if self.fabric.is_global_zero:
            state = {key: stateful.state_dict() for key, stateful in self._get_stateful_objects().items()}
            state |= {"frozen_statistics": self.is_batch_norm_frozen}
            state |= {"history": asdict(self.history), "best": self.best_weights, "step_losses": self.step_losses}
            with open_atomic_buffered(self.checkpoint_path) as file:
                torch.save(state, file)

    def _load_checkpoint(self) -> None:
        state = torch.load(self.checkpoint_path, map_location="cpu", weights_only=True)
        if state["frozen_statistics"] != self.is_batch_norm_frozen:
            relation = "fewer than" if state["frozen_statistics"] else "at least"
            raise DicomAiError(
                f"This run began with batches of {relation} {MIN_BATCH_NORM_BATCH_SIZE} exams and must be resumed with "
                f"such batches. Change `batch_size`, which is {self.recipe.batch_size}, or delete "
                f"{self.checkpoint_path.parent} to start again."
            )
        for key, stateful in self._get_stateful_objects().items():
            stateful.load_state_dict(state[key])
        self.history = History(**state["history"])
        self.best_weights, self.step_losses = state["best"], state["step_losses"]


def _initialize_run_directory(job: TrainingJob) -> None:
    """Write the run hash of `job` to its directory. Raise if the directory has the checkpoint of a different run."""
    hash_path = job.run_directory / RUN_HASH_FILE
    if job.checkpoint_path.exists() and hash_path.read_text("ascii") != job.run_hash:
        raise DicomAiError(
            f"An unfinished run named {job.name} has a different parent, recipe or set of exams, or was started by "
            "release 0.2.0 or earlier on exams with several images of a view. "
            f"Repeat its command to resume it, choose another `name`, or delete {job.run_directory}."
        )
    write_atomic(hash_path, job.run_hash.encode(), unique_temp_name=True)


def _split_evenly(indices: IndexArray, max_size: int) -> list[IndexArray]:
    """Split `indices` into the fewest chunks of at most `max_size`, with sizes that differ by at most 1."""
    return np.array_split(indices, math.ceil(len(indices) / max_size)) if len(indices) else []


def _require_finite_loss(loss: float) -> float:
    if not math.isfinite(loss):
        raise DicomAiError(f"The loss is not finite (loss={loss}). Reduce `learning_rate` or set `precision` to fp32.")
    return loss
