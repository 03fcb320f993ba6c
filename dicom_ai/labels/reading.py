"""The entry point through which audits, calibration and cohorts read label tables and join them to exams."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from dicom_ai.arrays import BoolArray, IndexArray
from dicom_ai.errors import DicomAiError
from dicom_ai.labels.exclusions import LinkedTable, apply_exclusion_rules
from dicom_ai.labels.findings import DETECTION_COLUMN, DetailColumns, FindingLabels, classify_detection, compute_labels
from dicom_ai.labels.matching import NO_EXAM, NO_PATIENT, ExamIds, LabelRows, StudyIdentifiers, match_label_rows
from dicom_ai.labels.options import LabelOptions
from dicom_ai.labels.parsing import COLUMN_OPTIONS, LabelTable, TextArray, find_label_columns, read_label_tables
from dicom_ai.labels.timeline import build_timeline, describe_timeline, find_short_follow_up
from dicom_ai.plurals import pluralize
from dicom_ai.tables.cells import normalize_name
from dicom_ai.tables.reading import TableSource
from dicom_ai.tables.table import Table

ANOTHER_EXAM_USED = "Another exam of this patient is used"


@dataclass(frozen=True, eq=False)
class Labels:
    """The labels of a list of exams. Every array has one element per exam, in the order of that list."""

    malignant: FindingLabels
    benign: FindingLabels  # all unknown, unless the tables distinguish benign findings from normal breasts
    is_listed: BoolArray  # at least one label row applies to the exam
    exclusions: Mapping[str, BoolArray]  # by reason, regardless of the label; an exam counts under its first reason
    follow_up_exclusions: Mapping[str, BoolArray]  # by reason; to be applied only to exams that have a label
    warnings: Sequence[str]  # without IDs, so that a shareable report can show them
    rows: LabelRows
    links: pd.DataFrame  # see `Timeline`

    @property
    def tables(self) -> list[Table]:
        """The label tables, including the columns that their terms imply."""
        return self.rows.tables

    @property
    def patient_ids(self) -> TextArray:
        """Each exam's patient ID: the study's, else the table's, else empty."""
        return self.rows.patient_ids

    @cached_property
    def unmatched_rows(self) -> pd.DataFrame:
        """The rows of `rows.frame` that refer to none of the exams."""
        frame = self.rows.frame
        can_link_by_date = frame["is_patient_level"] | frame["diagnosis_date"].notna()
        return frame[(frame["exam"] == NO_EXAM) & ~(can_link_by_date & (frame["patient"] != NO_PATIENT))]

    @property
    def linked_tables(self) -> list[LinkedTable]:
        """Each table, with the exams that its rows describe."""
        return _link_tables(self.rows, self.links)

    def get_row_exams(self, table_index: int) -> IndexArray:
        """Return the exam index, or NO_EXAM, of each row of the table at `table_index`.

        A patient-level row gets the last exam before its finding.
        """
        exam_indices = self.rows.frame["exam"].to_numpy(copy=True)
        links = self.links[~self.links["is_direct"] & ~self.links["is_from_other_exam"]]
        links = links.sort_values("days_to_diagnosis").drop_duplicates("row_id")
        exam_indices[links["row_id"]] = links["exam"]
        return exam_indices[self.rows.frame["table"] == table_index]

    def find_column(self, *names: str) -> str | None:
        """Return the column for the first of `names` that `get_values` can provide, or None."""
        if DETECTION_COLUMN in map(normalize_name, names) and any(self._detection_modes):
            return DETECTION_COLUMN
        return self._details.find_column(*names)

    def get_values(self, column: str) -> TextArray:
        """Return `column` as an (exam, slot) array, with "" where no table has a value."""
        if normalize_name(column) == DETECTION_COLUMN:
            return np.column_stack([self._detection_modes] * 3)
        return self._details.get_values(column)

    def rank_by_date(self) -> IndexArray:
        """Return each exam's chronological rank. Ties are broken by ID, so that the input order has no effect."""
        exams = pd.DataFrame({"date": self.rows.exam_dates, "id": self.rows.exams.uids + self.rows.exams.accessions})
        return np.argsort(exams.sort_values(["date", "id"], na_position="first").index)

    def find_repeat_exams(self, is_usable: BoolArray) -> dict[str, BoolArray]:
        """Return the mask, by reason, of the exams in `is_usable` that the option `one_exam_each` excludes.

        Each patient keeps the latest of her exams with the most severe finding.
        """
        if not self.rows.options.one_exam_each:
            return {}
        severity = np.where(self.malignant.anywhere, 2, self.benign.anywhere)
        exams = pd.DataFrame({"patient": self.rows.exam_patients, "severity": severity, "rank": self.rank_by_date()})
        ordered = exams[is_usable].sort_values(["severity", "rank"])
        return {ANOTHER_EXAM_USED: np.isin(exams.index, ordered.index[ordered["patient"].duplicated(keep="last")])}

    @cached_property
    def _details(self) -> DetailColumns:
        return DetailColumns(self.rows, self.links)

    @cached_property
    def _detection_modes(self) -> TextArray:
        return classify_detection(self.rows, self.links, self._details, self.malignant.anywhere)


def read_labels(
    sources: Sequence[TableSource],
    studies: Sequence[StudyIdentifiers],
    options: LabelOptions,
    score_tables: Sequence[tuple[Table, IndexArray]] = (),
) -> Labels:
    """Return the labels of `studies`.

    Args:
        sources: Label tables with one row per exam, breast, image, lesion or cancer.
        studies: The exams to label.
        options: How to interpret the tables.
        score_tables: Score tables, each with the exam index of every row. Exclusion rules can use their columns, and
            they supply the labels if `sources` is empty.
    """
    label_tables, warnings = (
        read_label_tables(sources, options) if sources else (_find_labels_in_scores(score_tables, options), [])
    )
    tables = [*(label_table.table for label_table in label_tables), *(table for table, _ in score_tables)]
    _check_column_options(tables, options)
    rows = match_label_rows(label_tables, ExamIds(studies), options)
    timeline = build_timeline(rows)
    malignant, benign, is_listed = compute_labels(rows, timeline.links)

    linked_tables = _link_tables(rows, timeline.links)
    linked_tables += [LinkedTable(table, np.arange(len(table)), exam_indices) for table, exam_indices in score_tables]
    exclusions = apply_exclusion_rules(linked_tables, len(studies), options) | timeline.exclusions
    follow_up_exclusions = {}
    if months := options.follow_up_months:
        reason = f"No cancer, but followed for under {pluralize(months, 'month')}"
        follow_up_exclusions[reason] = find_short_follow_up(rows) & ~malignant.anywhere
    warnings += [*rows.warnings, *_describe_tables(rows), *describe_timeline(rows, timeline)]
    return Labels(malignant, benign, is_listed, exclusions, follow_up_exclusions, warnings, rows, timeline.links)


def _find_labels_in_scores(score_tables: Sequence[tuple[Table, IndexArray]], options: LabelOptions) -> list[LabelTable]:
    label_tables = [
        LabelTable(table, label_columns, exam_indices)
        for table, exam_indices in score_tables
        if (label_columns := find_label_columns(table, options.label))
    ]
    if not label_tables:
        raise DicomAiError(
            f"{score_tables[0][0].name} has no column {options.label or 'of labels'}. "
            "Give a label table with `labels`, or name the column with `label`."
        )
    return label_tables


def _check_column_options(tables: Sequence[Table], options: LabelOptions) -> None:
    """Raise if a column that `options` names is in none of `tables`."""
    for name in filter(None, (getattr(options, option) for option in COLUMN_OPTIONS)):
        if not any(table.find_column(name) for table in tables):
            tables[0].require_column(name)


def _link_tables(rows: LabelRows, links: pd.DataFrame) -> list[LinkedTable]:
    links = links.loc[~links["is_from_other_exam"], ["row_id", "exam"]]
    table_indices, row_indices = (rows.frame[column].to_numpy()[links["row_id"]] for column in ("table", "row"))
    exam_indices = links["exam"].to_numpy()
    return [
        LinkedTable(table, row_indices[table_indices == index], exam_indices[table_indices == index])
        for index, table in enumerate(rows.tables)
    ]


def _describe_tables(rows: LabelRows) -> Iterator[str]:
    """Yield warnings on which label columns were used, and on what was inferred from each table's layout."""
    has_normal_option = rows.options.other_breast_normal or rows.options.unlisted_normal
    for table_index, statements in enumerate(rows.statements):
        table_rows = rows.frame[rows.frame["table"] == table_index]
        if len(rows.statements) > 1 and statements.label_columns:
            yield (
                f"{statements.table.short_name} has its labels in {' and '.join(statements.label_columns.values())}. "
                f"Rows: {len(table_rows):,}, with cancer: {table_rows['cancer'].sum():,}."
            )
        if statements.is_other_breast_normal and not has_normal_option and statements.malignant["slot"].nunique() > 1:
            yield (
                f"{statements.table.short_name} gives a side only for findings, and lists normal exams too, "
                "so the breast opposite a finding counts as normal."
            )
