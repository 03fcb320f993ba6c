"""`dicom-ai phantom`: synthetic studies, and the demonstration model that is trained on them."""

from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from dicom_ai.cli.common import console, create_progress_bar
from dicom_ai.errors import require_extra
from dicom_ai.phantom.spec import PHANTOM_INPUT_SPEC, TRAINED_VENDORS, Vendor
from dicom_ai.plurals import pluralize

app = typer.Typer(help="Make synthetic studies, and the demonstration model.", no_args_is_help=True)

OutputOption = Annotated[Path, typer.Option("--output", file_okay=False, help="The folder to write.")]


@app.command("samples")
def write_sample_studies(output: OutputOption) -> None:
    """Write the three sample studies."""
    from dicom_ai.phantom.cohort import draw_samples

    for name, study in draw_samples().items():
        study.save(output / name)
        console.print(str(output / name))


@app.command("cohort")
def write_phantom_studies(
    output: OutputOption,
    exams: Annotated[int, typer.Option(min=1, max=1_000_000, help="One for each patient.")] = 300,
    vendor: Annotated[
        list[Vendor] | None,
        typer.Option(help="Repeat it for several. Default: all but 'shifted', which the model has never seen."),
    ] = None,
    rows: Annotated[
        int, typer.Option(min=PHANTOM_INPUT_SPEC.min_rows, max=8192, help="Of each image. NYU's models want 3328.")
    ] = PHANTOM_INPUT_SPEC.working_rows,
    seed: Annotated[int, typer.Option(min=0, max=999, help="Cohorts with different seeds share no patient.")] = 1,
) -> None:
    """Write a folder of studies, and its label table."""
    from dicom_ai.phantom.cohort import IMAGES_DIRECTORY, LABELS_FILE, draw_studies, write_cohort

    studies = islice(draw_studies(seed, vendor or TRAINED_VENDORS, [rows]), exams)
    with create_progress_bar() as progress:
        write_cohort(output, progress.track(studies, total=exams, description="Drawing studies"))
    subject = pluralize(exams, "study is", "studies are")
    console.print(f"{subject} in {output / IMAGES_DIRECTORY}, and the labels in {output / LABELS_FILE}.")


@app.command("train")
def train_phantom_model(
    output: OutputOption,
    exams: Annotated[int, typer.Option(min=30, help="How many phantoms to draw.")] = 300,
    epochs: Annotated[int, typer.Option(min=1, help="The most passes over them.")] = 20,
    keep_patch_classifier: Annotated[
        bool, typer.Option("--keep-patch-classifier", help="Take that of the phantom model, and train only the rest.")
    ] = False,
) -> None:
    """Train the demonstration model, and write its bundle."""
    with require_extra("train"):
        from dicom_ai.training.phantom import train_phantom_bundle
        from dicom_ai.training.record import Record

        with create_progress_bar() as progress:
            bundle = train_phantom_bundle(output, exams, epochs, progress, keep_patch_classifier=keep_patch_classifier)
    console.print(f"Validation AUC is {Record.of(bundle.manifest).comparison.retrained}. The bundle is in {output}.")
