"""Pooling of the rows of score tables into studies, with one study array (see `cohort.Cases`) per score."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from dicom_ai.arrays import FloatArray, IndexArray
from dicom_ai.errors import DicomAiError
from dicom_ai.inference.reader import ALIGNED_COLUMN, ScoreTable
from dicom_ai.labels.options import LabelOptions
from dicom_ai.labels.parsing import (
    TextArray,
    find_sided_columns,
    parse_ids,
    parse_slots,
    parse_texts,
    resolve_column_options,
    select_column,
)
from dicom_ai.labels.truth import EXAM, LEFT, RIGHT, SLOT_BY_SIDE, FindingKind
from dicom_ai.mammogram.views import Side
from dicom_ai.models.manifest import ModelRef
from dicom_ai.outputs import OutputSpec
from dicom_ai.tables import names
from dicom_ai.tables.table import Table, decode_file_name, parse_dates

IMAGE_COLUMNS = (*names.IMAGE, *names.VIEW)  # a table with one of these has a row for each image

type ScoreOwner = ModelRef | int  # the model or, for another program's scores, the index of the table
type PooledScores = dict[tuple[ScoreOwner, str, FindingKind], FloatArray]  # by owner, score name and finding


class ScoredStudy(NamedTuple):
    """A study, with the ids from its first row in the score tables."""

    study_instance_uid: str
    accession_number: str
    patient_id: str
    ids: RowIds
    row: int

    @property
    def study_date(self) -> str:
        """The date, parsed lazily so that ambiguous dates fail only a join that needs them."""
        return self.ids.dates[self.row]


class RowIds:
    """The ids that identify the study of each row of a table."""

    def __init__(self, table: Table, options: LabelOptions) -> None:
        self.table = table
        self.uids = parse_ids(table, select_column(table, options.study, names.STUDY))
        self.accessions = parse_ids(table, table.find_column(*names.ACCESSION))
        self.patients = parse_ids(table, select_column(table, options.patient, names.PATIENT))
        self.date_column = select_column(table, options.exam_date, names.DATE)
        self.side_or_image_column = select_column(table, options.side, (*names.SIDE, *IMAGE_COLUMNS))

    @cached_property
    def dates(self) -> list[str]:
        """Each row's date as YYYY-MM-DD, or "" if it has none."""
        return parse_dates(self.table, self.date_column) if self.date_column else [""] * len(self.table)


def identify_studies(tables: Sequence[RowIds]) -> tuple[list[ScoredStudy], list[IndexArray]]:
    """Return the studies in `tables`, and for each table the study index of each row.

    A study is identified by its patient and by the most specific other id that every table has.
    """

    def is_in_every_table(id_kind: str) -> bool:
        return all(any(getattr(ids, id_kind)) for ids in tables)

    study_id_kind = next(filter(is_in_every_table, ("uids", "accessions", "dates")), None)
    kinds = ["patients"] if is_in_every_table("patients") else []
    if study_id_kind:
        kinds.append(study_id_kind)
    rows_are_exams = len(tables) == 1 and not study_id_kind and not tables[0].side_or_image_column
    if not kinds and not rows_are_exams:
        raise DicomAiError(
            f"No column says which rows of {' and '.join(ids.table.name for ids in tables)} belong together. "
            f"Name one with `patient` or `study`. {tables[0].table.column_listing}"
        )
    ends = np.cumsum([len(ids.table) for ids in tables])
    first_rows = np.arange(ends[-1])  # for each row of all the tables, the first row of its study
    if not rows_are_exams:
        keys = pd.DataFrame(
            {kind: [value for ids in tables for value in getattr(ids, kind)] for kind in kinds}, dtype=object
        )
        first_row_of_key = pd.Series(first_rows).groupby([keys[kind] for kind in kinds], sort=False).transform("first")
        first_rows = np.where((keys != "").any(axis=1), first_row_of_key, first_rows)
    study_first_rows, study_of_row = np.unique(first_rows, return_inverse=True)
    studies = [
        ScoredStudy(ids.uids[row], ids.accessions[row], ids.patients[row], ids, row)
        for ids, start, end in zip(tables, [0, *ends], ends, strict=False)
        for row in (study_first_rows[(start <= study_first_rows) & (study_first_rows < end)] - start).tolist()
    ]
    return studies, np.split(study_of_row, ends[:-1])


@dataclass(frozen=True, eq=False)
class ScoreColumn:
    """One score of one model, as a study array."""

    name: str  # in the CSV files: the column name, prefixed with the model or file if there are several
    title: str  # in the report and the summary
    finding: FindingKind
    model: ModelRef | None  # None for another program's scores
    values: FloatArray
    aligned: bool = False  # whether these are the model's exam scores after each unit's alignment


class Source:
    """A table whose rows have been matched to studies; -1 marks a row that has none."""

    def __init__(self, table: Table, study_of_row: IndexArray, options: LabelOptions) -> None:
        self.table, self.study_of_row = table, study_of_row
        self._side_column = select_column(table, resolve_column_options(options, table).side, names.SIDE)

    def locate_cells(self, columns: Mapping[Side | None, FloatArray]) -> tuple[IndexArray, IndexArray, FloatArray]:
        """Return the row, the index into a flattened study array, and the value of each number in `columns`."""
        is_side_in_rows = list(columns) == [None]  # otherwise the side is in the column names
        matches = []
        for side, values in columns.items():
            has_number = ~np.isnan(values) & (self.study_of_row >= 0)
            if is_side_in_rows:
                rows, slots = np.nonzero(parse_slots(self.table, self._side_column) & has_number[:, None])
            else:
                rows = np.flatnonzero(has_number)
                slots = np.full(len(rows), SLOT_BY_SIDE[side])
            matches.append((rows, self.study_of_row[rows] * len(SLOT_BY_SIDE) + slots, values[rows]))
        rows, flat_indices, numbers = map(np.concatenate, zip(*matches, strict=True))
        return rows, flat_indices, numbers


class ScoreSource(Source):
    """A score table whose rows have been matched to studies.

    Its `table` omits the score columns, because names such as `malignant` would be mistaken for labels.
    """

    def __init__(
        self, score_table: ScoreTable, score_columns: Collection[str], study_of_row: IndexArray, options: LabelOptions
    ) -> None:
        table = score_table.table
        other_columns = {name: cells for name, cells in table.columns.items() if name not in score_columns}
        super().__init__(replace(table, columns=other_columns), study_of_row, options)
        self.score_table = score_table


@dataclass(frozen=True, eq=False)
class ScoreSheet:
    """The studies of all score tables, and their scores."""

    studies: Sequence[ScoredStudy]
    scores: Sequence[ScoreColumn]
    sources: Sequence[ScoreSource]

    def read_study_values(self, source: Source, column: str) -> TextArray:
        """Return each study's first non-empty value in `column` of `source`."""
        cells = parse_texts(source.table, column)
        rows = np.flatnonzero(cells != "")[::-1]
        values = np.full(len(self.studies), "", object)
        values[source.study_of_row[rows]] = cells[rows]
        return values

    def read_native_columns(self, name: str) -> Iterator[TextArray]:
        """Yield the column `name`, by study, of each table that `dicom-ai score` wrote."""
        for source in self.sources:
            if source.score_table.is_native and (column := source.table.find_column(name)):
                yield self.read_study_values(source, column)


def fill_exam_values(values: FloatArray) -> FloatArray:
    """Return `values` as a study array, with each missing exam value set to the maximum of its breasts' values."""
    values = values.reshape(-1, len(SLOT_BY_SIDE))
    is_missing = np.isnan(values[:, EXAM])
    breast_maxima = np.fmax(values[:, LEFT], values[:, RIGHT])
    values[is_missing, EXAM] = breast_maxima[is_missing]
    return values


def pool_scores(
    score_tables: Sequence[ScoreTable],
    score_names: Sequence[str],
    output_specs: Collection[OutputSpec],
    options: LabelOptions,
) -> ScoreSheet:
    """Return the studies and scores in `score_tables`, from the columns `score_names` or else the default ones.

    Rows with a model hash are pooled by model across the tables. Any other table counts as a separate model. Raises
    DicomAiError if one of `score_names` is a column of `output_specs`, the outputs that the models declare.
    """
    for name in score_names:
        if not any(find_sided_columns(score_table.table, name) for score_table in score_tables):
            score_tables[0].table.require_column(name)
    score_tables = [score_table for score_table in score_tables if len(score_table)] or score_tables
    tables = [score_table.table for score_table in score_tables]
    studies, studies_of_rows = identify_studies(
        [RowIds(table, resolve_column_options(options, table)) for table in tables]
    )
    pooled: PooledScores = {}
    sources = []
    for table_index, (score_table, study_of_row) in enumerate(zip(score_tables, studies_of_rows, strict=True)):
        table = score_table.table
        scores = score_table.find_score_columns(score_names, options.label, output_specs)
        if not scores:
            raise DicomAiError(f"{table.name} has no column of scores. Name one with `score`. {table.column_listing}")
        score_columns = {column for score in scores for column in score.by_side.values()}
        source = ScoreSource(score_table, score_columns, study_of_row, options)
        sources.append(source)
        row_owners = [model if model.model_hash else table_index for model in score_table.models]
        owner_indices: dict[ScoreOwner, int] = {}
        owner_of_row = np.array([owner_indices.setdefault(owner, len(owner_indices)) for owner in row_owners])
        for name, finding, by_side in scores:
            numbers = {side: np.array(table.parse_numbers(column)) for side, column in by_side.items()}
            rows, flat_indices, values = source.locate_cells(numbers)
            for owner, owner_index in owner_indices.items():
                if (is_owner_row := owner_of_row[rows] == owner_index).any():
                    target = pooled.setdefault(
                        (owner, name, finding), np.full(len(studies) * len(SLOT_BY_SIDE), np.nan)
                    )
                    _insert_scores(target, table, rows[is_owner_row], flat_indices[is_owner_row], values[is_owner_row])
    if not any(finding == "malignant" for _, _, finding in pooled):
        raise DicomAiError(f"No study in {tables[0].name} has a score for cancer.")
    return ScoreSheet(studies, list(_build_score_columns(pooled, tables)), sources)


def _insert_scores(
    target: FloatArray, table: Table, rows: IndexArray, flat_indices: IndexArray, values: FloatArray
) -> None:
    """Write `values` to `target`. The images of a breast are averaged, and any other duplicates must be equal."""
    if table.find_column(*IMAGE_COLUMNS):
        means = np.bincount(flat_indices, values)[flat_indices] / np.bincount(flat_indices)[flat_indices]
        values = np.where(flat_indices % len(SLOT_BY_SIDE) == EXAM, values, means)
    is_unset = np.isnan(target[flat_indices])
    # NumPy keeps the last value assigned to an index, so reversing keeps the first row's value.
    target[flat_indices[is_unset][::-1]] = values[is_unset][::-1]
    if len(conflicting_rows := rows[target[flat_indices] != values]):
        raise DicomAiError(
            f"{table.describe_row(int(conflicting_rows.min()))} gives a second, different score for an exam or breast. "
            "Remove one or, if they are about different visits or breasts, name the column with `study` or `side`."
        )


def _build_owner_prefixes(owners: Sequence[ScoreOwner], tables: Sequence[Table]) -> dict[ScoreOwner, str]:
    """Return a unique name for each of `owners`: its model, sheet or file name, unless another owner shares that."""
    short_names = [
        owner.name if isinstance(owner, ModelRef) else tables[owner].sheet or decode_file_name(tables[owner].path.stem)
        for owner in owners
    ]
    unique_names = [
        f"{owner.name} {owner.model_hash[:8]}" if isinstance(owner, ModelRef) else f"file {owner + 1}"
        for owner in owners
    ]
    return {
        owner: short_name if short_names.count(short_name) == 1 else unique_name
        for owner, short_name, unique_name in zip(owners, short_names, unique_names, strict=True)
    }


def _build_score_columns(pooled: PooledScores, tables: Sequence[Table]) -> Iterator[ScoreColumn]:
    """Yield each score in `pooled`. If there are several owners, each name is prefixed with its owner."""
    prefixes = _build_owner_prefixes(list(dict.fromkeys(owner for owner, _, _ in pooled)), tables)
    for (owner, column, finding), values in pooled.items():
        prefix = prefixes[owner]
        name = f"{prefix}:{column}" if len(prefixes) > 1 else column
        model = owner if isinstance(owner, ModelRef) else None
        values = fill_exam_values(values)
        raw_column = next(other_column for other_owner, other_column, _ in pooled if other_owner == owner)
        if column == ALIGNED_COLUMN and raw_column != ALIGNED_COLUMN:
            raw = pooled[owner, raw_column, finding]
            # An exam from a unit that has no alignment keeps its raw score, as it does in the node.
            values[:, EXAM] = np.where(np.isnan(values[:, EXAM]), fill_exam_values(raw)[:, EXAM], values[:, EXAM])
            yield ScoreColumn(name, f"{prefix}, aligned" if model else name, finding, model, values, aligned=True)
        else:
            yield ScoreColumn(name, prefix if model and column == finding else name, finding, model, values)
