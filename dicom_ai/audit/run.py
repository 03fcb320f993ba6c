"""The audit's entry point, `run_audit`, and the `Audit` that it returns."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import Field, dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from dicom_ai import RESEARCH_ONLY
from dicom_ai.audit.data.cohort import load_cohort
from dicom_ai.audit.options import AuditOptions, ReviewOptions
from dicom_ai.audit.report.figures import Chart, draw_charts
from dicom_ai.audit.report.output import (
    FIGURES_DIRECTORY,
    RECORD_FILE,
    REPORT_FILE,
    SUMMARY_FILE,
    build_record,
    render_report,
    replace_audit,
    validate_review_directory,
)
from dicom_ai.audit.report.tables import build_exam_table, build_result_tables, encode_csv
from dicom_ai.audit.report.text import summarise_results
from dicom_ai.audit.statistics.results import AuditResults, compute_results
from dicom_ai.errors import OptionError
from dicom_ai.jobs.progress import NO_PROGRESS, Progress
from dicom_ai.labels.options import LabelOptions
from dicom_ai.tables.reading import TableSource, to_list, to_table_sources


@dataclass(frozen=True, eq=False, repr=False)
class Audit:
    """The result of `run_audit`. Tables and figures are built on first access."""

    results: AuditResults
    record: Mapping[str, Any]  # the inputs, options, versions and flow of studies
    input_files: Sequence[Path]

    @cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        """Every table by the name of its CSV file, such as "auc", "comparisons" and "subgroups"."""
        return build_result_tables(self.results)

    @property
    def auc(self) -> pd.DataFrame:
        """The AUC of each score, level and stratum, with its 95% interval."""
        return self.tables["auc"]

    @property
    def figures(self) -> dict[str, Figure]:
        """Every figure by the name of its files, such as "roc_malignant_exam"."""
        return {name: chart.figure for name, chart in self._charts.items()}

    @property
    def points(self) -> dict[str, pd.DataFrame]:
        """The data points of each figure, by the figure's name."""
        return {name: chart.points for name, chart in self._charts.items()}

    @cached_property
    def exams(self) -> pd.DataFrame:
        """One row per study with its ids, label, scores and errors. It must not leave the site."""
        return build_exam_table(self.results)

    @property
    def summary(self) -> str:
        """The findings as text, one per line."""
        cohort = self.results.cohort
        notices = [f"Model: {notice}." for notice in cohort.notices]
        if cohort.may_have_placeholder_model:
            notices.append("These figures say nothing about clinical accuracy.")
        warnings = (*cohort.flow.list_warnings(), *self.results.warnings)
        return "\n".join([*map(str, summarise_results(self.results)), *warnings, *notices, RESEARCH_ONLY])

    def render_files(self) -> dict[str, bytes]:
        """Return the report, tables and figures by their paths in the output directory. None contains a patient id."""
        files = {
            REPORT_FILE: render_report(self.results, self.record, self._charts).encode(),
            SUMMARY_FILE: f"{self.summary}\n".encode(),
        }
        files |= {f"{name}.csv": encode_csv(table) for name, table in self.tables.items() if len(table)}
        for name, chart in self._charts.items():
            files |= {
                f"{FIGURES_DIRECTORY}/{name}.{extension}": content
                for extension, content in chart.render_files().items()
            }
        record = json.dumps({**self.record, "files": list(files)}, indent=1, default=str)
        return {RECORD_FILE: f"{record}\n".encode()} | files

    def write(self, folder: str | os.PathLike[str]) -> None:
        """Write the report, tables and figures to the directory `folder`, replacing any previous audit there."""
        replace_audit(Path(folder), self.render_files(), self.input_files)

    def __repr__(self) -> str:
        return self.summary

    @cached_property
    def _charts(self) -> dict[str, Chart]:
        return draw_charts(self.results)


def run_audit(
    scores: TableSource | Sequence[TableSource],
    output: str | os.PathLike[str] | None = None,
    *,
    labels: TableSource | Sequence[TableSource] | None = None,
    progress: Progress = NO_PROGRESS,
    **options: Any,
) -> Audit:
    """Measure how well `scores` detect the cancers in a site's `labels`, and return the audit.

    Args:
        scores: A DataFrame, the path of a CSV file or workbook, a list of those, or the rows from `dicom_ai.score`.
        output: The directory for the report. If it is None, no report is written.
        labels: Tables in the same forms as `scores`. If it is None, the labels are read from the score tables.
        progress: Receives progress updates.
        **options: Any other option of `dicom-ai audit`, as in `by="clinic"`, `reader=["first", "second"]` or
            `unlisted_normal=True`.

    Raises:
        DicomAiError: If the tables or the options are invalid.
    """
    if output is not None and (not isinstance(output, str | os.PathLike) or Path(output).is_file()):
        raise OptionError(
            "`output` must be a directory for the report, not a file or a table. Give a table of labels as `labels`."
        )
    score_tables, label_tables = to_table_sources(scores), to_table_sources(labels)
    if not score_tables:
        raise OptionError("There is nothing to audit: the list of score tables is empty.")
    audit_options, label_options, review_options = _parse_options(options)
    input_files = [Path(table) for table in (*score_tables, *label_tables) if isinstance(table, str | os.PathLike)]
    if review_options.review is not None:
        validate_review_directory(
            Path(review_options.review), Path(output) if output is not None else None, input_files
        )
    cohort = load_cohort(score_tables, label_tables, audit_options, label_options)
    results = compute_results(cohort, audit_options, label_options, progress)
    audit = Audit(results, build_record(results, score_tables, label_tables), input_files)
    if output is not None:
        audit.write(output)
    if review_options.review is not None:
        from dicom_ai.audit.report.review import write_review  # noqa: PLC0415, as it imports the image readers

        write_review(results, audit.exams, Path(review_options.review), review_options, progress)
    return audit


def _parse_options(keywords: Mapping[str, Any]) -> tuple[AuditOptions, LabelOptions, ReviewOptions]:
    """Convert `keywords` to option objects. A repeatable option takes one value or several; None means the default."""
    fields_by_keyword = (
        _map_keywords_to_fields(AuditOptions)
        | _map_keywords_to_fields(LabelOptions)
        | _map_keywords_to_fields(ReviewOptions)
    )
    if unknown_keywords := [keyword for keyword in keywords if keyword not in fields_by_keyword]:
        raise OptionError(
            f"The audit has no option {unknown_keywords[0]}. It has: {', '.join(sorted(fields_by_keyword))}."
        )
    values_by_field = {fields_by_keyword[keyword]: value for keyword, value in keywords.items() if value is not None}

    def collect_arguments(options_class: type) -> dict[str, Any]:
        return {
            field.name: _convert_option_value(field, values_by_field[field])
            for field in fields(options_class)
            if field in values_by_field
        }

    return (
        AuditOptions(**collect_arguments(AuditOptions)),
        LabelOptions(**collect_arguments(LabelOptions)),
        ReviewOptions(**collect_arguments(ReviewOptions)),
    )


def _map_keywords_to_fields(options_class: type) -> dict[str, Field[Any]]:
    """Return the fields of `options_class` by keyword. A repeatable option is also accepted in the CLI's singular."""
    singular = {field.name.removesuffix("s"): field for field in fields(options_class) if field.default == ()}
    return singular | {field.name: field for field in fields(options_class)}


def _convert_option_value(field: Field[Any], value: Any) -> Any:
    if field.default == ():
        return tuple(os.fspath(item) if isinstance(item, os.PathLike) else item for item in to_list(value))
    return value
