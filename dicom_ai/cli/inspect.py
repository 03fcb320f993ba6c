"""`dicom-ai inspect`: show how each image is read, without running a model."""

import os
from collections import Counter
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dicom_ai.cli.common import ImagesOption, PathsArgument, SettingsOption, console
from dicom_ai.errors import DicomAiError

if TYPE_CHECKING:
    from dicom_ai.analyser.contact_sheet import Framer
    from dicom_ai.mammogram.exam import Exam

STUDIES_PER_SHEET = 12

app = typer.Typer()


@app.command("inspect")
def inspect_files(
    paths: PathsArgument,
    output: Annotated[
        Path | None, typer.Option("--output", help="Draw what the model would see, in this PNG file or folder.")
    ] = None,
    model: Annotated[
        str | None, typer.Option("--model", help="Take the sizes from this model. Default: NYU's sizes.")
    ] = None,
    tensors: Annotated[
        Path | None,
        typer.Option("--tensors", help="Save each image's exact ONNX input as a .npy file in this directory."),
    ] = None,
    images: ImagesOption = None,
    settings: SettingsOption = None,
) -> None:
    """List each image, what is done to it, and whether it is used. Run this first on a new scanner."""
    from dicom_ai.analyser.contact_sheet import Framer, render_sheet, render_strip
    from dicom_ai.io.files import open_atomic
    from dicom_ai.mammogram.find import find_studies
    from dicom_ai.mammogram.summary import describe_exam
    from dicom_ai.settings.reading import load_settings

    sheet_path = output and _resolve_sheet_path(output)
    framer = Framer(model, load_settings(settings))
    studies = find_studies(paths, images)
    if input_description := framer.describe_input():
        console.print(f"Model input: {input_description}", end="\n\n")

    used_count = excluded_count = 0
    for page_number, page_studies in enumerate(batched(enumerate(studies, 1), STUDIES_PER_SHEET, strict=False), 1):
        strips = []
        for study_number, study in page_studies:
            exam, framings = framer.frame(study)
            directory = Path(os.path.commonpath([file.absolute().parent for file in study.files]))
            console.print("\n".join(describe_exam(exam, directory)), end="\n\n")
            if tensors:
                _save_input_tensors(framer, exam, tensors, study_number)
            used_count += len(exam.images)
            excluded_count += len(exam.left_out)
            if sheet_path:
                strips.append(render_strip(exam, framings))
        if sheet_path:
            path = sheet_path if page_number == 1 else sheet_path.with_stem(f"{sheet_path.stem}-{page_number}")
            with open_atomic(path) as file:
                render_sheet(strips).save(file, "PNG", compress_level=1)
            console.print(f"Wrote {path}")
    console.print(f"Studies: {len(studies)}. Images used: {used_count}. Left out: {excluded_count}.")


def _save_input_tensors(framer: Framer, exam: Exam, output_directory: Path, study_number: int) -> None:
    """Write the network input of each image of `exam` to `output_directory`, and print the source of each file."""
    import numpy as np

    from dicom_ai.io.files import open_atomic_buffered
    from dicom_ai.mammogram.summary import replace_unprintable

    image_counts: Counter[str] = Counter()
    for image, tensor in zip(exam.images, framer.build_input_tensors(exam), strict=True):
        image_counts[image.view] += 1
        path = output_directory / f"{study_number:04}_{image.view}_{image_counts[image.view]}.npy"
        with open_atomic_buffered(path) as file:
            np.save(file, tensor)
        console.print(replace_unprintable(f"Wrote {path} from {image.path}"))
    console.print()


def _resolve_sheet_path(output: Path) -> Path:
    """Return the path of the first contact sheet. `output` is a PNG file or a directory."""
    if output.is_dir() or not output.suffix:
        return output / "contact-sheet.png"
    if output.suffix.lower() != ".png":
        raise DicomAiError(f"`output` takes a .png file or a directory, not {output}.")
    return output
