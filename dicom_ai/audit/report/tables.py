"""An audit's results as DataFrames and CSV."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pandas as pd

from dicom_ai.arrays import IndexArray
from dicom_ai.audit.data.scores import ScoreColumn
from dicom_ai.audit.statistics.bootstrap import Estimate
from dicom_ai.audit.statistics.comparisons import CallRow, ComparisonRow, PublishedRow, ReaderRow
from dicom_ai.audit.statistics.pathways import PathwayRow
from dicom_ai.audit.statistics.results import AuditResults
from dicom_ai.audit.statistics.subgroups import AccuracyRow, AucRow, CohortRow, EqualityRow
from dicom_ai.audit.statistics.thresholds import (
    CalibrationRow,
    OperatingRow,
    ReaderTriageRow,
    Threshold,
    TriageRow,
    select_primary_threshold,
)
from dicom_ai.labels.truth import EXAM, LEFT, RIGHT
from dicom_ai.tables.writing import format_csv_line

_AUC_COLUMNS = ["score", "level", "stratum", "n", "positives", "auc", "ci_low", "ci_high"]
_TESTED_FIELDS = ("difference", "gain")  # the estimates that get a p-value column

_FALSE_NEGATIVE_LABEL, _FALSE_POSITIVE_LABEL = "miss", "false alarm"


def build_result_tables(results: AuditResults) -> dict[str, pd.DataFrame]:
    """Return the tables of `results` by file name. A table with no results has its columns and no rows."""
    details = _build_dataframe(AucRow, results.aucs)
    return {
        "auc": details[_AUC_COLUMNS],
        "auc_details": details,
        "cohort": _build_dataframe(CohortRow, results.cohort_table),
        "subgroups": _build_dataframe(AccuracyRow, results.subgroups),
        "subgroup_tests": _build_dataframe(EqualityRow, results.subgroup_tests),
        "comparisons": _build_dataframe(ComparisonRow, results.comparisons),
        "published": _build_dataframe(PublishedRow, results.published),
        "operating_points": _build_dataframe(OperatingRow, results.operating_points),
        "calibration": _build_dataframe(CalibrationRow, results.calibration),
        "readers": _build_dataframe(ReaderRow, results.readers),
        "reader_calls": _build_dataframe(CallRow, results.reader_calls),
        "triage": _build_dataframe(TriageRow, results.triage),
        "reader_triage": _build_dataframe(ReaderTriageRow, results.reader_triage),
        "pathways": _build_dataframe(PathwayRow, results.pathways),
    }


def encode_csv(table: pd.DataFrame) -> bytes:
    """Return `table` as CSV with formulas escaped for spreadsheets, which `DataFrame.to_csv` does not do."""
    rows = table.astype(object).where(table.notna(), None).itertuples(index=False)
    return "".join([format_csv_line(table.columns), *map(format_csv_line, rows)]).encode()


def _build_dataframe(row_class: type, rows: Sequence[Any]) -> pd.DataFrame:
    """Return a DataFrame with a column per field of `row_class`, and two more for each estimate's interval."""
    columns: dict[str, list[Any]] = {}
    for field in fields(row_class):
        name, cells = field.name, [getattr(row, field.name) for row in rows]
        if field.type is not Estimate:
            columns[name] = cells
            continue
        prefix = "" if name == "auc" else f"{name}_"
        columns[name] = [round(cell.value, 6) for cell in cells]
        columns[f"{prefix}ci_low"] = [round(cell.low, 6) for cell in cells]
        columns[f"{prefix}ci_high"] = [round(cell.high, 6) for cell in cells]
        if name in _TESTED_FIELDS:
            columns[f"{name}_p"] = [cell.p for cell in cells]
    return pd.DataFrame(columns)


@dataclass(frozen=True, eq=False)
class Misclassifications:
    """The indices of the studies that one score misclassifies at its threshold, the largest errors first."""

    score: ScoreColumn
    threshold: Threshold
    false_negatives: IndexArray
    false_positives: IndexArray


def find_misclassifications(results: AuditResults) -> list[Misclassifications]:
    """Return the misclassified studies of each cancer score in `results`."""
    cases, errors = results.cohort.cases[0], []
    for score in cases.scores:
        threshold = select_primary_threshold(results.cohort, cases, score, results.options)
        values, studies = score.values[cases.indices], cases.studies
        flagged = values >= threshold.value
        is_false_negative = threshold.covered & cases.positive & ~flagged
        is_false_positive = threshold.covered & ~cases.positive & flagged
        ascending = np.argsort(values, kind="stable")
        descending = ascending[::-1]
        false_negatives = studies[ascending][is_false_negative[ascending]]
        false_positives = studies[descending][is_false_positive[descending]]
        errors.append(Misclassifications(score, threshold, pd.unique(false_negatives), pd.unique(false_positives)))
    return errors


def build_exam_table(results: AuditResults) -> pd.DataFrame:
    """Return one row per study in `results`: its ids, label, exclusion reason, subgroups, scores and errors.

    The table contains ids, so it must not be shared.
    """
    cohort = results.cohort
    extra_columns = {}
    for name in dict.fromkeys(row.column for row in results.cohort_table):
        if match := cohort.find_column(name):
            extra_columns[name] = match[1][:, EXAM]
    for score in cohort.sheet.scores:
        for suffix, slot in (("_left", LEFT), ("_right", RIGHT), ("", EXAM)):
            if not np.isnan(score.values[:, slot]).all():
                extra_columns[f"{score.name}{suffix}"] = score.values[:, slot]
    for errors in find_misclassifications(results):
        error_labels = np.full(len(cohort.exams), "", object)
        error_labels[errors.false_positives], error_labels[errors.false_negatives] = (
            _FALSE_POSITIVE_LABEL,
            _FALSE_NEGATIVE_LABEL,
        )
        extra_columns[f"{errors.score.name}_error"] = error_labels
    labelled = cohort.exams.astype(dict.fromkeys(("left_cancer", "right_cancer", "cancer"), "Int8"))
    return labelled.assign(**{name: cells for name, cells in extra_columns.items() if name not in labelled})
