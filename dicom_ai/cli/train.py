"""`dicom-ai train` and `dicom-ai replicate`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dicom_ai.cli.audit import BandsOption, ByOption, CompareOption
from dicom_ai.cli.cohort import CohortArgument
from dicom_ai.cli.common import DeviceOption, console, create_progress_bar, error_console, print_table
from dicom_ai.errors import DicomAiError, require_extra
from dicom_ai.jobs.progress import NO_PROGRESS, Progress
from dicom_ai.plurals import pluralize
from dicom_ai.settings.options import DEFAULT_MODEL, Device, Precision
from dicom_ai.training.recipe import PAPER_LEARNING_RATE, Mode, Recipe

if TYPE_CHECKING:
    from dicom_ai.training.replication import Replication

app = typer.Typer()

EpochsOption = Annotated[int, typer.Option(min=1, help="The most passes over the training split.")]
PatienceOption = Annotated[int, typer.Option(min=1, help="Stop after so many epochs with no lower validation loss.")]
LearningRateOption = Annotated[
    float | None,
    typer.Option(help=f"Adam's first rate. Default: {PAPER_LEARNING_RATE}, or less for GMIC and for tiny batches."),
]
DecayOption = Annotated[
    int, typer.Option(min=1, help="Cut the rate to a tenth after so many epochs with no lower validation loss.")
]
EffectiveBatchOption = Annotated[int, typer.Option(min=1, help="Exams in each optimiser step, over all processes.")]
BatchSizeOption = Annotated[int | None, typer.Option(min=1, help="Exams in memory at once. Default: up to 6, as fit.")]
SeedOption = Annotated[int, typer.Option(min=0, max=2**32, help="Decides new weights, order and augmentation.")]
TrainingPrecisionOption = Annotated[Precision, typer.Option(help="fast is mixed precision, where that pays.")]


@app.command("train")
def retrain_model(
    cohort: CohortArgument,
    name: Annotated[str, typer.Option(help="The new model's name.")],
    parent: Annotated[
        str, typer.Option("--from", help="The parent: an installed model's name, or a bundle's folder.")
    ] = DEFAULT_MODEL,
    mode: Annotated[Mode, typer.Option(help="head refits the last layers, and needs no GPU.")] = Recipe.mode,
    scratch: Annotated[bool, typer.Option("--scratch", help="Start from random weights.")] = Recipe.scratch,
    keep_statistics: Annotated[
        bool,
        typer.Option("--keep-statistics", help="With --mode head: refit the heads alone, and keep the heatmaps."),
    ] = Recipe.keep_statistics,
    epochs: EpochsOption = Recipe.epochs,
    patience: PatienceOption = Recipe.patience,
    learning_rate: LearningRateOption = Recipe.learning_rate,
    decay_after: DecayOption = Recipe.decay_after,
    effective_batch: EffectiveBatchOption = Recipe.effective_batch,
    batch_size: BatchSizeOption = Recipe.batch_size,
    seed: SeedOption = Recipe.seed,
    precision: TrainingPrecisionOption = Precision.FAST,
    device: DeviceOption = Device.AUTO,
) -> None:
    """Retrain a model on a cohort, and install it. Run it again to resume."""
    recipe = Recipe(
        mode=mode,
        scratch=scratch,
        keep_statistics=keep_statistics,
        seed=seed,
        epochs=epochs,
        patience=patience,
        learning_rate=learning_rate,
        decay_after=decay_after,
        effective_batch=effective_batch,
        batch_size=batch_size,
    )
    with require_extra("train"):
        from dicom_ai.cohort.store import open_cohort
        from dicom_ai.models.bundle import find_bundle
        from dicom_ai.training.installation import MODEL_CARD_FILE
        from dicom_ai.training.record import Record
        from dicom_ai.training.train import train

        with _show_training_progress() as progress:
            bundle = train(open_cohort(cohort), find_bundle(parent), name, recipe, progress, device, precision)
    if bundle:
        console.print(Record.of(bundle.manifest).comparison.verdict)
        console.print(f"Installed {name}. Its model card is {bundle.directory / MODEL_CARD_FILE}")
        console.print(bundle.manifest.origin.notice)


@app.command("replicate")
def replicate_paper(
    cohort: CohortArgument,
    output: Annotated[Path, typer.Option(file_okay=False, help="The folder for the tables, figures and audits.")],
    parents: Annotated[
        list[str] | None, typer.Option("--from", help="A published model. Repeatable. Default: nyu1 and nyu2.")
    ] = None,
    name: Annotated[str, typer.Option(help="The new models are NAME-PARENT-scratch and -retrained.")] = "local",
    low_prevalence: Annotated[
        float | None,
        typer.Option(
            min=0.001,
            max=0.5,
            help="The share of patients with cancer in test set 2. Default: all the reserve is used.",
        ),
    ] = None,
    by: ByOption = None,
    bands: BandsOption = None,
    compare: CompareOption = None,
    epochs: EpochsOption = Recipe.epochs,
    patience: PatienceOption = Recipe.patience,
    learning_rate: LearningRateOption = Recipe.learning_rate,
    decay_after: DecayOption = Recipe.decay_after,
    effective_batch: EffectiveBatchOption = Recipe.effective_batch,
    batch_size: BatchSizeOption = Recipe.batch_size,
    seed: SeedOption = Recipe.seed,
    precision: TrainingPrecisionOption = Precision.FAST,
    device: DeviceOption = Device.AUTO,
) -> None:
    """Repeat the paper's experiment on a cohort.

    Compares the models as published, from scratch and retrained, as Condon et al. did. Run it again to resume.
    """
    recipe = Recipe(
        seed=seed,
        epochs=epochs,
        patience=patience,
        learning_rate=learning_rate,
        decay_after=decay_after,
        effective_batch=effective_batch,
        batch_size=batch_size,
    )
    with require_extra("train"):
        from dicom_ai.cohort.store import open_cohort
        from dicom_ai.models.bundle import find_bundle
        from dicom_ai.training.job import detect_topology
        from dicom_ai.training.paper import PAPER_FILE, check_output_directory, write_paper
        from dicom_ai.training.replication import LOW_PREVALENCE, Experiment, run_experiment

        if (process_count := detect_topology().world_size) > 1:
            raise DicomAiError(
                f"replicate runs in one process, but {process_count} were launched. Use torchrun or srun on "
                "'dicom-ai train' for each of its models, and replicate will reuse them."
            )
        check_output_directory(output)
        bundles = [find_bundle(parent) for parent in parents or ("nyu1", "nyu2")]
        subgroups = {"by": by, "bands": bands, "compare": compare}
        experiment = Experiment(
            open_cohort(cohort), bundles, name, recipe, low_prevalence, subgroups, device, precision
        )
        with _show_training_progress() as progress:
            replication = run_experiment(experiment, progress)
        write_paper(replication, output)

    for test_set in replication.audits:
        _print_aucs(replication, test_set)
    if LOW_PREVALENCE not in replication.audits:
        console.print("\nThere is no test set 2. It needs the further controls of 'cohort build --low-prevalence'.")
    console.print(f"\nThe tables and figures: {output / PAPER_FILE}")
    console.print(replication.notice)


def _print_aucs(replication: Replication, test_set: str) -> None:
    from dicom_ai.audit.report.text import format_estimate
    from dicom_ai.training.paper import TEST_SET_TITLES
    from dicom_ai.training.replication import Arm, Variant

    aucs = {
        parent: [replication.get_auc_row(test_set, Variant(parent, arm)) for arm in Arm]
        for parent in replication.parents
    }
    first_row = aucs[replication.parents[0]][0]  # every model was tested on the same exams
    exam_counts = f"{pluralize(first_row.n, 'exam')}, {first_row.positives:,} with cancer"
    caveat = ", too few to judge" if first_row.too_small else ""
    console.print(f"\n{TEST_SET_TITLES[test_set]}: AUC (95% interval) on {exam_counts}{caveat}")
    print_table(["", *Arm], ([parent, *(format_estimate(row.auc) for row in rows)] for parent, rows in aucs.items()))


class _ConsoleHandler(logging.Handler):
    """A log handler that prints through rich, so that messages do not overwrite the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        error_console.print(record.getMessage())


@contextmanager
def _show_training_progress() -> Iterator[Progress]:
    """Yield a progress bar and print the training log. In a distributed run, only rank 0 prints."""
    from dicom_ai.training.job import detect_topology

    if detect_topology().rank:
        yield NO_PROGRESS
        return
    logger, handler = logging.getLogger("dicom_ai.training"), _ConsoleHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        with create_progress_bar() as progress:
            yield progress
    finally:
        logger.removeHandler(handler)
