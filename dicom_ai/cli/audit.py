"""`dicom-ai audit`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dicom_ai.audit.options import DEFAULT_PREVALENCE, DEFAULT_RESAMPLES, DEFAULT_REVIEW_COUNT, DEFAULT_TARGET
from dicom_ai.cli.common import (
    ImagesOption,
    LabelsOption,
    SettingsOption,
    add_label_options,
    console,
    create_progress_bar,
    print_table,
    replace_keywords_with_flags,
)
from dicom_ai.errors import require_extra
from dicom_ai.jobs.memory import suspend_garbage_collection
from dicom_ai.labels.options import LabelOptions

if TYPE_CHECKING:
    from dicom_ai.audit.statistics.results import AuditResults

app = typer.Typer()

ScoresArgument = Annotated[
    list[Path], typer.Argument(metavar="SCORES", exists=True, dir_okay=False, help="Score tables, CSV or xlsx.")
]
ByOption = Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="Add subgroups. Repeatable.")]
BandsOption = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMN=EDGES", help="Subgroups from numbers, as in age=50,60,70. Repeatable."),
]
CompareOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="'A=X vs B=Y'", help="The cancers of one subgroup against the non-cancers of another. Repeatable."
    ),
]
PrevalenceOption = Annotated[float, typer.Option("--prevalence", help="The share of screening exams that have cancer.")]
ExcludeSeenOption = Annotated[
    bool, typer.Option("--exclude-seen", help="Leave out the patients that shaped the model, instead of refusing.")
]
PreprocessingVersionOption = Annotated[
    list[int] | None,
    typer.Option(metavar="N", help="Use only the scores with this preprocessing version. Repeat it to pool versions."),
]


@app.command("audit")
@add_label_options
def audit_scores(
    label_options: LabelOptions,
    tables: ScoresArgument,
    output: Annotated[Path, typer.Option(file_okay=False, help="The folder for the report and tables.")],
    labels: LabelsOption = None,
    score: Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="A column of scores. Repeatable.")] = None,
    by: ByOption = None,
    bands: BandsOption = None,
    compare: CompareOption = None,
    reader: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="A reader's calls or scores; * matches anything. Repeatable."),
    ] = None,
    reader_threshold: Annotated[float | None, typer.Option(help="A reader's score from this up is a recall.")] = None,
    first_reader: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="With --second-reader: simulate reading with the model.")
    ] = None,
    second_reader: Annotated[str | None, typer.Option(metavar="COLUMN", help="The second reader's calls.")] = None,
    arbitration: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The decision of arbitration, where it took place.")
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(help="Test this threshold, also in subgroups and with readers. Default: the model's."),
    ] = None,
    sensitivity: Annotated[float, typer.Option(help="Report the specificity at this sensitivity.")] = DEFAULT_TARGET,
    specificity: Annotated[float, typer.Option(help="Report the sensitivity at this specificity.")] = DEFAULT_TARGET,
    prevalence: PrevalenceOption = DEFAULT_PREVALENCE,
    model: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Audit only this model, given by its name or its bundle's folder. Repeatable."
        ),
    ] = None,
    preprocessing_version: PreprocessingVersionOption = None,
    exclude_seen: ExcludeSeenOption = False,
    review: Annotated[
        Path | None, typer.Option(file_okay=False, help="A private folder for the joined exams and the worst errors.")
    ] = None,
    review_images: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", exists=True, help="The DICOM files, for the review's pictures. Repeatable."),
    ] = None,
    review_count: Annotated[
        int, typer.Option(help="Review this many misses, and as many false alarms.")
    ] = DEFAULT_REVIEW_COUNT,
    settings: SettingsOption = None,
    images: ImagesOption = None,
    resamples: Annotated[
        int, typer.Option(min=100, max=100_000, help="How often patients are resampled.")
    ] = DEFAULT_RESAMPLES,
    seed: Annotated[int, typer.Option(min=0, help="The seed of the resamples.")] = 0,
) -> None:
    """Measure a model's AUC on your own labels, and write a report."""
    with require_extra("audit"), suspend_garbage_collection():
        from dicom_ai.audit.report.output import REPORT_FILE, REVIEW_PAGE_FILE
        from dicom_ai.audit.run import run_audit

    with create_progress_bar() as progress:
        audit = run_audit(
            tables,
            output,
            labels=labels,
            progress=progress,
            score=score,
            model=model,
            preprocessing_version=preprocessing_version,
            by=by,
            bands=bands,
            compare=compare,
            reader=reader,
            reader_threshold=reader_threshold,
            first_reader=first_reader,
            second_reader=second_reader,
            arbitration=arbitration,
            threshold=threshold,
            sensitivity=sensitivity,
            specificity=specificity,
            prevalence=prevalence,
            exclude_seen=exclude_seen,
            review=review,
            review_images=review_images,
            review_count=review_count,
            settings=settings,
            images=images,
            resamples=resamples,
            seed=seed,
            **asdict(label_options),
        )
    _print_exclusions_and_aucs(audit.results)
    console.print(replace_keywords_with_flags(audit.summary))
    console.print(f"Report: {output / REPORT_FILE}")
    if review:
        console.print(f"Review, which holds patients' ids: {review / REVIEW_PAGE_FILE}")


def _print_exclusions_and_aucs(results: AuditResults) -> None:
    from dicom_ai.audit.report.text import format_estimate

    flow = results.cohort.flow
    for count in (*flow.not_scored, *flow.left_out):
        console.print(f"Left out {count.studies:,} ({count.cancers:,} known to have cancer): {count.reason}")
    rows = []
    for row in results.overall_aucs:
        auc = format_estimate(row.auc) + (" (too few)" if row.too_small else "")
        rows.append((results.titles[row.score], row.finding, row.level, f"{row.n:,}", f"{row.positives:,}", auc))
    print_table(("score", "finding", "by", "n", "positives", "AUC (95% interval)"), rows)
