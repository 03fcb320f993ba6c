"""Matching of the rows of label tables to exams and patients by their IDs."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Protocol

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from dicom_ai.arrays import BoolArray, DateArray, IndexArray
from dicom_ai.errors import DicomAiError
from dicom_ai.labels.options import LabelOptions
from dicom_ai.labels.parsing import (
    LabelTable,
    Statements,
    TextArray,
    load_custom_terms,
    parse_ids,
    parse_statements,
    resolve_column_options,
    select_column,
)
from dicom_ai.tables import names
from dicom_ai.tables.cells import is_blank, normalize_id, normalize_name
from dicom_ai.tables.table import Table, is_date_like, parse_dates

NO_EXAM = -1
NO_PATIENT = -1

# Databases use the years 1900 and 9999 as placeholders for missing dates.
_MIN_DATE, _MAX_DATE = np.datetime64("1901-01-01"), np.datetime64("2200-01-01")
_UNRELATED_DATE_PATTERN = re.compile(r"birth|born|dob|death|died|follow|censor", re.IGNORECASE)


class StudyIdentifiers(Protocol):
    """The attributes by which a table can refer to a study. An unknown attribute is ""."""

    @property
    def study_instance_uid(self) -> str:
        """The study's UID, or any other study ID that a score table uses."""

    @property
    def accession_number(self) -> str:
        """The accession number, including leading zeros."""

    @property
    def patient_id(self) -> str:
        """The patient ID, including leading zeros."""

    @property
    def study_date(self) -> str:
        """The year, month and day, optionally separated by dashes or dots."""


class ExamIds:
    """The IDs of the exams to be labelled, as arrays."""

    def __init__(self, studies: Sequence[StudyIdentifiers]) -> None:
        self._studies = studies
        self.uids = np.array([study.study_instance_uid for study in studies], object)
        self.accessions = np.array([study.accession_number for study in studies], object)
        self.patients = np.array([study.patient_id for study in studies], object)

    def __len__(self) -> int:
        return len(self._studies)

    @cached_property
    def dates(self) -> TextArray:
        """The study dates as YYYY-MM-DD. They are read lazily, so that an ambiguous date fails only if it is needed."""
        texts = pd.Series([study.study_date.replace("-", "").replace(".", "") for study in self._studies], dtype=object)
        dates = pd.to_datetime(texts, format="%Y%m%d", errors="coerce").to_numpy("datetime64[D]")
        return np.where(np.isnat(dates), "", dates.astype(str)).astype(object)


@dataclass(frozen=True, eq=False)
class LabelRows:
    """The rows of all label tables, concatenated in `frame`. A row's index in `frame` is its `row_id`.

    Columns of `frame`:
        table, row: The index of the table, and of the row in that table.
        exam: The index of the exam that the row refers to, or NO_EXAM.
        id, patient_id: The ID by which the row was matched, and its patient ID, as the table spells them.
        patient: The patient's code in `exam_patients`, or NO_PATIENT if she has none of the exams.
        is_patient_level: The row refers to no exam, and is linked to exams by its diagnosis date.
        cancer, benign: Whether the row reports such a finding.
        diagnosis_date: The date of that finding, or NaT.
    """

    frame: pd.DataFrame
    statements: Sequence[Statements]  # per table
    exams: ExamIds
    patient_ids: TextArray  # per exam: the study's patient ID, else the table's, else ""
    exam_patients: IndexArray  # per exam: a code for the patient, which is unique if the exam has no patient ID
    options: LabelOptions
    warnings: Sequence[str]

    @property
    def tables(self) -> list[Table]:
        """The tables, in the order of their indices."""
        return [statements.table for statements in self.statements]

    def describe_row(self, row_id: int) -> str:
        """Return the file, sheet and row number of `row_id`, for an error message."""
        return self.tables[int(self.frame["table"].iloc[row_id])].describe_row(self.frame["row"].iloc[row_id])

    def parse_dates(self, default_names: Sequence[str], requested_name: str | None = None) -> DateArray:
        """Return each row's date, or NaT, from its table's column `requested_name` or one of `default_names`."""
        columns = [(table, table.find_column(*filter(None, [requested_name]), *default_names)) for table in self.tables]
        return np.concatenate([_parse_date_column(table, column) for table, column in columns])

    @cached_property
    def row_exam_dates(self) -> DateArray:
        """The exam date that each row states."""
        return self.parse_dates(names.DATE, self.options.exam_date)

    @cached_property
    def exam_dates(self) -> DateArray:
        """Each exam's date. A table's date takes precedence, because de-identification may shift the images' dates."""
        dates = _to_date_array(self.exams.dates)
        has_date = (self.frame["exam"] != NO_EXAM).to_numpy() & ~np.isnat(self.row_exam_dates)
        earliest = pd.Series(self.row_exam_dates[has_date]).groupby(self.frame["exam"].to_numpy()[has_date]).min()
        dates[earliest.index] = earliest.to_numpy()
        return dates


def match_label_rows(label_tables: Sequence[LabelTable], exams: ExamIds, options: LabelOptions) -> LabelRows:
    """Parse `label_tables`, and return their rows, each matched to one of `exams` and to a patient where possible."""
    custom_terms = load_custom_terms(options)
    all_statements, frames, warnings = [], [], []
    for table_index, label_table in enumerate(label_tables):
        table_options = resolve_column_options(options, label_table.table)
        statements = parse_statements(label_table, table_options, custom_terms)
        frame, table_warnings = _build_row_frame(label_table, statements, exams, table_options)
        all_statements.append(statements)
        frames.append(frame.assign(table=table_index))
        warnings += table_warnings
    frame = pd.concat(frames, ignore_index=True)
    patient_ids = _fill_patient_ids(frame, exams)
    exam_patients, frame["patient"] = _encode_patients(frame, patient_ids)
    return LabelRows(frame, all_statements, exams, patient_ids, exam_patients, options, warnings)


def to_mask(indices: ArrayLike, length: int) -> BoolArray:
    """Return a mask of `length` elements that is true at `indices`."""
    return np.isin(np.arange(length), indices)


def map_distinct(convert: Callable[[str], str], texts: TextArray) -> TextArray:
    """Return the result of `convert` for each of `texts`. It is called once per distinct text."""
    codes, distinct_texts = pd.factorize(texts)
    converted: TextArray = np.array([convert(text) for text in distinct_texts], object)[codes]
    return converted


@dataclass(frozen=True, eq=False)
class _TableMatches:
    """The result of matching one table. Each array has an element per row."""

    exam_indices: IndexArray  # NO_EXAM for an unmatched row
    has_only_patient_id: BoolArray  # the row has neither an exam ID nor an exam date
    ids: TextArray  # the ID by which the row was matched, or ""


@dataclass(frozen=True, eq=False)
class _JoinKey:
    """An ID column of a table, and the exams' IDs of the same kind."""

    table: Table
    column: str
    table_ids: TextArray
    exam_ids: TextArray
    is_uid: bool

    def has_matches(self) -> bool:
        """Return whether any row's ID equals an exam's ID, exactly or after normalization."""
        table_ids, exam_ids = set(self.table_ids) - {""}, set(self.exam_ids)
        if not table_ids.isdisjoint(exam_ids):
            return True
        return not set(map(self._normalize_id, table_ids)).isdisjoint(map(self._normalize_id, exam_ids))

    def format_examples(self) -> str:
        """Return a sentence that shows one ID of the table and one of the exams."""
        table_id, exam_id = (next(filter(None, ids), "") for ids in (self.table_ids, self.exam_ids))
        return f"Its ids are like '{table_id}', and the studies' like '{exam_id}'."

    def describe_cell(self, row: int) -> str:
        """Return the location, column and ID of `row`, for an error message."""
        return f"{self.table.describe_row(row)}: {self.column} '{self.table_ids[row]}'"

    def reject_near_matches(self, is_unmatched: BoolArray) -> None:
        """Raise if a row in `is_unmatched` matches only after normalization. Its exam would silently lose its label."""
        unknown_ids = set(self.table_ids[is_unmatched]).difference(self.exam_ids, [""])
        if not unknown_ids:
            return
        exam_id_by_normalized = {self._normalize_id(exam_id): exam_id for exam_id in set(self.exam_ids) - {""}}
        for row in np.flatnonzero(is_unmatched).tolist():
            table_id = self.table_ids[row]
            if table_id in unknown_ids and (near_match := exam_id_by_normalized.get(self._normalize_id(table_id))):
                raise DicomAiError(
                    f"{self.describe_cell(row)} matches no study, but '{near_match}' does. "
                    "If a spreadsheet has changed the ids, format the column as text and export it again."
                )

    def _normalize_id(self, identifier: str) -> str:
        """Remove differences that come from typing and from spreadsheets. The dots of a UID are significant."""
        normalized = normalize_id(unicodedata.normalize("NFKC", identifier))
        return normalized if self.is_uid else normalize_id(normalize_name(normalized))


def _build_row_frame(
    label_table: LabelTable, statements: Statements, exams: ExamIds, options: LabelOptions
) -> tuple[pd.DataFrame, list[str]]:
    """Return one table's part of `LabelRows.frame`, and the warnings about that table."""
    table = label_table.table
    is_cancer = statements.find_positive_rows(statements.malignant)
    is_benign = statements.find_positive_rows(statements.benign)
    diagnosis_dates = _parse_diagnosis_dates(table, options, is_cancer | is_benign)
    has_diagnosis_dates = not np.isnat(diagnosis_dates).all()
    # A row with a diagnosis date, or one that only describes a patient, can apply to several of her exams.
    allow_patient_level = has_diagnosis_dates or not label_table.label_columns
    if label_table.exam_indices is None:
        matches = _match_table(table, exams, options, allow_patient_level)
    else:
        matches = _TableMatches(label_table.exam_indices, np.zeros(len(table), bool), np.full(len(table), "", object))
    is_unmatched = matches.exam_indices == NO_EXAM

    cancer_rows_without_id = np.flatnonzero(is_cancer & is_unmatched & (matches.ids == "")).tolist()
    if cancer_rows_without_id:
        raise DicomAiError(
            f"{table.describe_row(cancer_rows_without_id[0])} has a cancer, but no id that the studies have. "
            "Fill it in, or remove the row."
        )
    warnings: list[str] = []
    if not has_diagnosis_dates and not options.ignore_diagnosis_dates:
        warnings += _check_unused_dates(table, options, is_cancer, matches, exams)
    patient_ids = parse_ids(table, select_column(table, options.patient, names.PATIENT))
    columns = {
        "row": np.arange(len(table)),
        "exam": matches.exam_indices,
        "patient_id": pd.Series(patient_ids, dtype=object),
        "id": pd.Series(matches.ids, dtype=object),
        "is_patient_level": matches.has_only_patient_id & is_unmatched & allow_patient_level,
        "cancer": is_cancer,
        "benign": is_benign,
        "diagnosis_date": diagnosis_dates,
    }
    return pd.DataFrame(columns), warnings


def _match_table(table: Table, exams: ExamIds, options: LabelOptions, allow_patient_level: bool) -> _TableMatches:
    """Match each row by the first ID that it has: study UID, accession number or patient ID.

    With `allow_patient_level`, a row that has only a patient ID stays unmatched, and is linked later by date.
    """
    patient_column = select_column(table, options.patient, names.PATIENT)
    patient_ids = np.array(parse_ids(table, patient_column), object)
    keys = _find_join_keys(table, exams, options, patient_column)
    exam_indices = np.full(len(table), NO_EXAM)
    has_only_patient_id, ids = np.zeros(len(table), bool), np.full(len(table), "", object)
    for key in keys:
        rows = np.flatnonzero((key.table_ids != "") & (ids == ""))
        ids[rows] = key.table_ids[rows]
        if not len(rows):
            continue
        if key.column != patient_column:
            exam_indices[rows] = _match_by_exam_id(key, rows, patient_ids, exams)
            continue
        date_column = select_column(table, options.exam_date, names.DATE)
        dates = np.array(parse_dates(table, date_column) if date_column else [""] * len(table), object)
        has_only_patient_id[rows] = dates[rows] == ""
        if allow_patient_level:
            rows = rows[dates[rows] != ""]
        exam_indices[rows] = _match_by_patient_id(key, rows, dates, exams)

    for key in keys:
        key.reject_near_matches(exam_indices == NO_EXAM)
    can_link_by_date = allow_patient_level and any(key.column == patient_column and key.has_matches() for key in keys)
    if len(table) and (exam_indices == NO_EXAM).all() and not can_link_by_date:
        raise DicomAiError(
            f"No row of {table.name} matches a study by {' or '.join(key.column for key in keys)}. "
            f"{keys[0].format_examples()} If the table is about other exams, omit it."
        )
    return _TableMatches(exam_indices, has_only_patient_id, ids)


def _find_join_keys(table: Table, exams: ExamIds, options: LabelOptions, patient_column: str | None) -> list[_JoinKey]:
    keys = [
        _JoinKey(table, column, np.array(parse_ids(table, column), object), exam_ids, is_uid=exam_ids is exams.uids)
        for column, exam_ids in (
            (select_column(table, options.study, names.STUDY), exams.uids),
            (table.find_column(*names.ACCESSION), exams.accessions),
            (patient_column, exams.patients),
        )
        if column and any(exam_ids)
    ]
    if not keys:
        raise DicomAiError(
            f"{table.name} has no study UID, accession number or patient id in common with the studies. "
            f"Name the column with `study` or `patient`. {table.column_listing}"
        )
    # A column called "study" may contain site-specific numbers that match nothing. It must not mask a usable column.
    return [key for key in keys if key.has_matches()] or keys[:1]


def _match_by_exam_id(key: _JoinKey, rows: IndexArray, patient_ids: TextArray, exams: ExamIds) -> IndexArray:
    """Return the exam of each of `rows`. The patient ID disambiguates a shared exam ID, such as a visit number."""
    exam_patient_ids = map_distinct(normalize_id, exams.patients)
    exam_indices = _look_up_exams(key, rows, map_distinct(normalize_id, patient_ids[rows]), exam_patient_ids)
    if (exam_indices == NO_EXAM).any():
        patient_counts = pd.Series(exam_patient_ids).groupby(key.exam_ids).nunique()
        unmatched_rows = rows[exam_indices == NO_EXAM]
        wrong_patient_rows = unmatched_rows[patient_counts.reindex(key.table_ids[unmatched_rows]).to_numpy() == 1]
        if len(wrong_patient_rows):
            row = wrong_patient_rows[0]
            raise DicomAiError(
                f"{key.describe_cell(row)} is a study of another patient than '{patient_ids[row]}'. "
                "Correct the row or, if the table has its own patient numbers, rename that column."
            )
    return exam_indices


def _match_by_patient_id(key: _JoinKey, rows: IndexArray, dates: TextArray, exams: ExamIds) -> IndexArray:
    """Return the exam of each of `rows`. The date disambiguates a patient's exams."""
    exam_dates = exams.dates if any(dates[rows]) else np.full(len(exams), "", object)
    exam_indices = _look_up_exams(key, rows, dates[rows], exam_dates)
    visits = pd.DataFrame({"exam": exam_indices, "date": dates[rows]}, index=rows)
    visits = visits[(visits["exam"] != NO_EXAM) & (visits["date"] != "")].drop_duplicates()
    conflicting_rows = visits.index[visits["exam"].duplicated()]
    if len(conflicting_rows):
        raise DicomAiError(
            f"{key.table.describe_row(conflicting_rows[0])}: this patient has rows for several dates, and her study "
            "has no date. Add a study_instance_uid or accession_number column."
        )
    return exam_indices


def _look_up_exams(key: _JoinKey, rows: IndexArray, row_subkeys: TextArray, exam_subkeys: TextArray) -> IndexArray:
    """Return the unique exam with each row's ID and secondary key. An empty secondary key matches any other."""
    exams = pd.DataFrame({"id": key.exam_ids, "subkey": exam_subkeys, "exam": np.arange(len(key.exam_ids))})
    queries = pd.DataFrame({"id": key.table_ids[rows], "subkey": row_subkeys})
    exam_indices = np.full(len(rows), NO_EXAM)
    for is_applicable, candidates, columns in (
        (row_subkeys == "", exams, ["id"]),
        (row_subkeys != "", exams, ["id", "subkey"]),
        (row_subkeys != "", exams[exam_subkeys == ""], ["id"]),
    ):
        is_pending = is_applicable & (exam_indices == NO_EXAM)
        if not is_pending.any():
            continue
        groups = candidates.groupby(columns, sort=False)["exam"].agg(["first", "size"]).reset_index()
        matches = queries[is_pending].merge(groups, how="left", on=columns)
        is_ambiguous = (matches["size"] > 1).to_numpy()
        if is_ambiguous.any():
            row, match_count = rows[is_pending][is_ambiguous][0], matches["size"][is_ambiguous].iloc[0]
            raise DicomAiError(
                f"{key.describe_cell(row)} fits {match_count:.0f} studies. Add a column that distinguishes them: "
                "study_instance_uid, accession_number, study_date or diagnosis_date."
            )
        exam_indices[is_pending] = matches["first"].fillna(NO_EXAM)
    return exam_indices


def _to_date_array(iso_dates: Sequence[str] | TextArray) -> DateArray:
    dates = np.array(iso_dates, "datetime64[D]").astype("datetime64[s]")
    dates[(dates < _MIN_DATE) | (dates > _MAX_DATE)] = np.datetime64("NaT", "s")
    return dates


def _parse_date_column(table: Table, column: str | None) -> DateArray:
    return _to_date_array(parse_dates(table, column)) if column else np.full(len(table), "NaT", "datetime64[s]")


def _parse_diagnosis_dates(table: Table, options: LabelOptions, has_finding: BoolArray) -> DateArray:
    """Return the diagnosis dates of the rows in `has_finding`. Other rows get NaT, and their cells are not parsed."""
    dates = _parse_date_column(table, None)
    column = select_column(table, options.diagnosis_date, names.DIAGNOSIS_DATE)
    if column and not options.ignore_diagnosis_dates:
        dates[has_finding] = _parse_date_column(table.select_rows(np.flatnonzero(has_finding).tolist()), column)
    return dates


def _check_unused_dates(
    table: Table, options: LabelOptions, is_cancer: BoolArray, matches: _TableMatches, exams: ExamIds
) -> Iterator[str]:
    """Yield a warning for each unrecognized date column in the cancer rows, or raise if it could select the exam."""
    exam_date_column = select_column(table, options.exam_date, names.DATE)
    for column, cells in table.columns.items():
        if column == exam_date_column or _UNRELATED_DATE_PATTERN.search(column):
            continue
        cancer_cells = (cells[row] for row in np.flatnonzero(is_cancer).tolist() if not is_blank(cells[row]))
        sample = list(islice(cancer_cells, 20))
        if not sample or not all(map(is_date_like, sample)):
            continue
        if matches.has_only_patient_id[is_cancer].any() and any(exams.dates):
            raise DicomAiError(
                f"{table.name} names patients but not their exams, and its column {column} holds dates. Say what they "
                "are with `diagnosis_date` or `exam_date`, or ignore them with `ignore_diagnosis_dates`."
            )
        yield f"The dates in column {column} of {table.short_name} were not used (see `diagnosis_date`)."


def _fill_patient_ids(frame: pd.DataFrame, exams: ExamIds) -> TextArray:
    """Return each exam's patient ID, taken from its rows in `frame` if the study has none."""
    patient_ids = exams.patients.copy()
    rows = frame[(frame["exam"] != NO_EXAM) & (frame["patient_id"] != "")]
    rows = rows[patient_ids[rows["exam"]] == ""].sort_values("patient_id")
    patient_ids[rows["exam"]] = rows["patient_id"].to_numpy()
    return patient_ids


def _encode_patients(frame: pd.DataFrame, patient_ids: TextArray) -> tuple[IndexArray, IndexArray]:
    """Return an integer patient code for each exam, and for each row of `frame`."""
    exam_codes, distinct_ids = pd.factorize(map_distinct(normalize_id, patient_ids))
    anonymous_exams = np.flatnonzero(patient_ids == "")
    exam_codes[anonymous_exams] = len(distinct_ids) + anonymous_exams

    row_exams, row_patient_ids = frame["exam"].to_numpy(), frame["patient_id"].to_numpy()
    is_matched = row_exams != NO_EXAM
    row_codes = np.full(len(frame), NO_PATIENT)
    row_codes[is_matched] = exam_codes[row_exams[is_matched]]
    needs_lookup = ~is_matched & (row_patient_ids != "")
    normalized_ids = map_distinct(normalize_id, row_patient_ids[needs_lookup])
    row_codes[needs_lookup] = pd.Index(distinct_ids).get_indexer(pd.Index(normalized_ids))
    return exam_codes, row_codes
