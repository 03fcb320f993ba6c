"""Retrains a parent model on a cohort, evaluates the result and installs it. The test split is never read."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch

from dicom_ai.cohort.store import Cohort
from dicom_ai.errors import DicomAiError
from dicom_ai.jobs.progress import NO_PROGRESS, Progress
from dicom_ai.models.bundle import Bundle, check_name_available
from dicom_ai.models.common.devices import select_device
from dicom_ai.outputs import MALIGNANT, OutputSpec, validate_output_specs
from dicom_ai.settings.options import Device, Precision
from dicom_ai.training.evaluation import evaluate_result
from dicom_ai.training.installation import find_removed_outputs, install_result
from dicom_ai.training.job import SPLITS, TrainingJob, TrainingResult, detect_topology
from dicom_ai.training.recipe import Mode, Recipe
from dicom_ai.training.trainers import MultiOutputTrainer, Trainer, find_trainer

log = logging.getLogger(__name__)


def train(
    cohort: Cohort,
    parent: Bundle,
    name: str,
    recipe: Recipe,
    progress: Progress = NO_PROGRESS,
    device: str = Device.AUTO,
    precision: Precision = Precision.FAST,
) -> Bundle | None:
    """Retrain `parent` on `cohort` with `recipe`, or resume that run, and install the new model as `name`.

    Args:
        progress: Receives the progress of each stage.
        device: `auto`, `cpu`, `cuda`, or one GPU such as `cuda:1`.
        precision: `fast` allows mixed precision. `fp32` selects IEEE float32, so it disables TF32 during the run.

    Returns:
        The installed bundle, or None in every process of a distributed run except rank 0.
    """
    check_name_available(name)
    check_can_retrain(cohort, parent)
    topology, torch_device = detect_topology(), select_device(device)
    is_distributed = topology.world_size > 1
    if is_distributed and recipe.mode is Mode.HEAD:
        raise DicomAiError(
            f"`mode` head runs in one process, but {topology.world_size} were started. "
            "Start it without torchrun or srun."
        )
    if is_distributed and torch_device.type == Device.CUDA:
        torch_device = torch.device(torch_device.type, topology.local_rank)
    members = {split: cohort.require_both_classes(split) for split in SPLITS}
    job = TrainingJob(cohort, parent, name, recipe, torch_device, precision, topology, progress, members)
    trainer = find_trainer(parent.manifest.family)
    additional_outputs = _select_additional_outputs(trainer, job)

    with _disable_tf32() if precision == Precision.FP32 else nullcontext():
        result = _run_trainer(trainer, job)
    if is_distributed:
        torch.distributed.destroy_process_group()
    if topology.rank != 0:
        return None
    bundle = install_result(job, result, evaluate_result(job, result), additional_outputs)
    if recipe.mode is Mode.FULL:  # in head mode, a checkpoint with this name belongs to another, unfinished run
        job.checkpoint_path.unlink(missing_ok=True)
    return bundle


def check_can_retrain(cohort: Cohort, parent: Bundle) -> None:
    """Raise `DicomAiError` unless a trainer supports `parent` and its outputs, and `cohort` was prepared for it."""
    manifest = parent.manifest
    trainer = find_trainer(manifest.family)
    additional_names = ", ".join(spec.name for spec in manifest.output_specs if not spec.is_standard)
    if MALIGNANT not in manifest.output_specs:
        raise DicomAiError(
            f"The model {manifest.name} cannot be retrained, because training uses cancer labels and the model has no "
            f"malignant score (its outputs: {additional_names})."
        )
    if additional_names and not isinstance(trainer, MultiOutputTrainer):
        raise DicomAiError(
            f"The model {manifest.name} cannot be retrained, because it declares additional outputs "
            f"({additional_names}) and the trainer of the family '{manifest.family}' does not implement "
            "select_additional_outputs."
        )
    cohort.check_compatibility(parent)


def _select_additional_outputs(trainer: Trainer, job: TrainingJob) -> list[OutputSpec]:
    """Return the validated additional outputs of the new model, and warn of the parent's outputs that it lacks."""
    specs = trainer.select_additional_outputs(job) if isinstance(trainer, MultiOutputTrainer) else ()
    additional_outputs = [spec for spec in specs if not spec.is_standard]  # the labels determine the standard outputs
    parent = job.parent.manifest
    try:
        validate_output_specs(additional_outputs)
    except ValueError as error:
        raise DicomAiError(f"The trainer of the family '{parent.family}' selected invalid outputs: {error}.") from error
    if removed_names := find_removed_outputs(parent, additional_outputs):
        log.warning("The model %s will lack these outputs of %s: %s.", job.name, parent.name, ", ".join(removed_names))
    return additional_outputs


def _run_trainer(trainer: Trainer, job: TrainingJob) -> TrainingResult:
    if job.recipe.mode is Mode.HEAD:
        return trainer.refit_heads(job)
    from dicom_ai.training.loop import FullTraining  # noqa: PLC0415, as Lightning is an extra and slow to import

    return trainer.train_full(job, partial(FullTraining, job))


@contextmanager
def _disable_tf32() -> Iterator[None]:
    """Run float32 convolutions and matrix products on a GPU in IEEE precision, and restore the settings on exit.

    The legacy `allow_tf32` and `cudnn.flags` cannot be used: they raise once a host program has set `fp32_precision`.
    """
    convolution, matmul = torch.backends.cudnn.conv, torch.backends.cuda.matmul  # type: ignore[attr-defined]
    previous_precisions = convolution.fp32_precision, matmul.fp32_precision
    convolution.fp32_precision = matmul.fp32_precision = "ieee"
    try:
        yield
    finally:
        convolution.fp32_precision, matmul.fp32_precision = previous_precisions
