"""`dicom-ai monitor`."""

from pathlib import Path
from typing import Annotated

import typer

from dicom_ai import RESEARCH_ONLY
from dicom_ai.cli.audit import PreprocessingVersionOption
from dicom_ai.cli.common import console
from dicom_ai.plurals import pluralize

app = typer.Typer()

UNLABELLED_SCORES_HELP = "Score tables, CSV or xlsx. They need no labels."


@app.command("monitor")
def monitor_scores(
    tables: Annotated[
        list[Path], typer.Argument(metavar="SCORES", exists=True, dir_okay=False, help=UNLABELLED_SCORES_HELP)
    ],
    output: Annotated[Path, typer.Option(file_okay=False, help="The folder for the report and tables.")],
    reference: Annotated[
        Path | None,
        typer.Option(
            metavar="SCORES",
            exists=True,
            dir_okay=False,
            help="Scores as they should be. Default: the model's calibration, or else each unit's first exams.",
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Judge only this model, given by its name or its bundle's folder."),
    ] = None,
    score: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column of scores.")] = None,
    threshold: Annotated[
        float | None,
        typer.Option(help="Scores from this up are flagged. Default: the model's, or else the reference's top tenth."),
    ] = None,
    encoding: Annotated[str, typer.Option(help="Of CSV files, such as cp1252.")] = "utf-8",
    preprocessing_version: PreprocessingVersionOption = None,
) -> None:
    """Find the units whose scores have shifted, with no labels."""
    from dicom_ai.monitor.formatting import format_details, format_headline
    from dicom_ai.monitor.run import REPORT_FILE, format_title, run_monitor

    monitoring = run_monitor(
        tables,
        output,
        reference=reference,
        model=model,
        score=score,
        threshold=threshold,
        encoding=encoding,
        preprocessing_version=preprocessing_version,
    )
    for result in monitoring.results:
        console.print(f"{format_title(result, monitoring)}: {pluralize(len(result.verdict.exams), 'exam')}")
        for sentence in (format_headline(result.verdict), *format_details(result.verdict), *result.alignment_errors):
            console.print(f"  {sentence}")
    console.print(f"Report: {output / REPORT_FILE}")
    for notice in monitoring.notices:
        console.print(notice)
    if not any(RESEARCH_ONLY in notice for notice in monitoring.notices):
        console.print(RESEARCH_ONLY)
