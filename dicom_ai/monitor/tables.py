"""Groups the rows of score tables into a chronological stream of exams for each model, unit and software version."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from typing import NamedTuple

import numpy as np
import pandas as pd

from dicom_ai.arrays import BoolArray, Float64Array, IndexArray
from dicom_ai.errors import DicomAiError
from dicom_ai.inference.reader import (
    ALIGNED_COLUMN,
    NO_PREPROCESSING_VERSION,
    ScoreColumns,
    ScoreTable,
    read_score_tables,
    validate_preprocessing_versions,
)
from dicom_ai.labels.options import LabelOptions
from dicom_ai.labels.parsing import LabelClass, Term, find_sided_columns, parse_ids, parse_terms
from dicom_ai.labels.reading import read_labels
from dicom_ai.models.bundle import Bundle, find_bundle
from dicom_ai.models.manifest import ModelRef, OperatingPoint
from dicom_ai.monitor.exams import INPUT_SIGNALS, MAX_STREAM_COUNT, UNKNOWN_DAY, Exams
from dicom_ai.monitor.formatting import format_unit_name
from dicom_ai.tables import names
from dicom_ai.tables.cells import TRUE_VALUES
from dicom_ai.tables.reading import TableSource, read_sheets
from dicom_ai.tables.table import Table, decode_file_name, parse_dates

MIN_SORTED_PAIR_COUNT = 20  # distinct scores in random order pass this test with a probability of at most 2 in 2**20

_STREAM_COLUMNS = ["model", "unit", "software_version"]


@dataclass(frozen=True, eq=False)
class Stream:
    """The exams of one unit and one software version, scored by one model with one preprocessing version."""

    model: ModelRef
    unit: str
    software_version: str
    preprocessing_versions: tuple[int, ...]  # sorted; several if the user pooled them, and none for another program
    exams: Exams
    notices: tuple[str, ...]  # the distinct values of the `notice` column
    row_indices: IndexArray  # into the concatenation of all tables
    exam_index_by_row: IndexArray  # for each of `row_indices`, the index into `exams`


@dataclass(frozen=True, eq=False)
class ParsedTables:
    """The concatenated rows of several score tables, and the streams that they form."""

    tables: Sequence[Table]  # as they were read, without migration
    streams: Sequence[Stream]  # ordered by their first exam
    row_scores: Float64Array
    row_units: Sequence[str]
    models_with_settings: frozenset[ModelRef]  # the models whose `model_hash` is known to cover the device settings

    def find_calibration(self, model: ModelRef, bundle: Bundle | None) -> OperatingPoint | None:
        """Return the operating point of `bundle` if it applies to the rows of `model`, and otherwise None.

        If `bundle` is None, the installed bundle with the name and weights of `model` is used. Rows that do not state
        their device settings are assumed to have those of the calibration.
        """
        bundle = bundle or _find_installed_bundle(model)
        if bundle is None:
            return None
        manifest = bundle.manifest
        return manifest.get_operating_point(model) if model in self.models_with_settings else manifest.operating_point


def read_tables(
    sources: Sequence[TableSource], name: str, encoding: str, score_column: str | None = None
) -> list[Table]:
    """Return each distinct table in `sources`, decoded with `encoding`. `name` labels in-memory tables in messages.

    Sheets of a workbook that have neither `score_column` nor a default score column are skipped.
    """
    tables: list[Table] = []
    for index, source in enumerate(sources, 1):
        sheets = read_sheets(source, f"{name} {index}" if len(sources) > 1 else name, encoding).tables
        if len(sheets) > 1:
            pairs = zip(sheets, read_score_tables(sheets), strict=True)
            sheets = [sheet for sheet, table in pairs if _find_score_columns(table, score_column)] or sheets
        tables += sheets
    return list({(table.path.resolve(), table.sheet): table for table in tables}.values())


def parse_tables(
    tables: Sequence[Table],
    reference_tables: Sequence[Table] = (),
    score_column: str | None = None,
    pooled_versions: Collection[int] = (),
) -> tuple[ParsedTables, ParsedTables | None]:
    """Return the streams in `tables`, and those in `reference_tables` or None if it is empty.

    Scores come from `score_column` or from a default score column. An exam with several rows has their highest score.
    Exams are ordered by date, and within a date by row. Each preprocessing version has its own streams, unless
    `pooled_versions` is given: then those versions share their streams, and the others have none.
    """
    score_tables = read_score_tables([*tables, *reference_tables])
    validate_preprocessing_versions(score_tables, pooled_versions)
    monitored = _parse_streams(tables, score_tables[: len(tables)], score_column, pooled_versions)
    if not reference_tables:
        return monitored, None
    return monitored, _parse_streams(reference_tables, score_tables[len(tables) :], score_column, pooled_versions)


def check_not_sorted_by_score(stream: Stream) -> None:
    """Raise if the scores of `stream` are monotonic within every date. All undated exams count as one date.

    The drift test takes row order for acquisition order, so it would report a shift in a table sorted by score.
    """
    is_scored = ~np.isnan(stream.exams.scores)
    scores, days = stream.exams.scores[is_scored], stream.exams.days[is_scored]
    differences = np.diff(scores)[np.diff(days) == 0]
    is_ascending, is_descending = (differences >= 0).all(), (differences <= 0).all()  # both if the scores are constant
    if len(differences) >= MIN_SORTED_PAIR_COUNT and is_ascending != is_descending:
        raise DicomAiError(
            f"The rows of {format_unit_name(stream.unit, stream.software_version)} are sorted by score, which would "
            "look like a shift. Sort them in order of acquisition, for example by study time or accession number."
        )


def read_cancer_labels(
    labels: Sequence[TableSource], options: LabelOptions, parsed_tables: ParsedTables, stream: Stream
) -> BoolArray:
    """Return which exams of `stream` in `parsed_tables` have cancer, according to `labels` read with `options`."""
    _, first_rows = np.unique(stream.exam_index_by_row, return_index=True)
    row_indices = stream.row_indices[first_rows]
    score_tables = read_score_tables(parsed_tables.tables)
    id_columns = [
        np.concatenate([np.array(table.read_texts(*aliases), object) for table in score_tables])[row_indices]
        for aliases in (names.STUDY, names.ACCESSION, names.PATIENT)
    ]
    dates = [str(stream.exams.get_date(index) or "") for index in range(len(stream.exams))]
    return read_labels(labels, list(map(_StudyKey, *id_columns, dates, strict=True)), options).malignant.anywhere


class _StudyKey(NamedTuple):
    study_instance_uid: str
    accession_number: str
    patient_id: str
    study_date: str


def _find_installed_bundle(model: ModelRef) -> Bundle | None:
    if model.model_hash:
        with suppress(DicomAiError):
            bundle = find_bundle(model.name)
            return bundle if model.has_weights_of(bundle.manifest) else None
    return None


def _parse_streams(
    tables: Sequence[Table],
    score_tables: Sequence[ScoreTable],
    score_column: str | None,
    pooled_versions: Collection[int],
) -> ParsedTables:
    """Return the streams in `score_tables`, which are `tables` in the current format."""
    pairs = zip(score_tables, _get_default_units(tables), strict=True)
    frames = [_parse_rows(table, default_unit, score_column) for table, default_unit in pairs if len(table)]
    if not frames:
        raise DicomAiError(f"{tables[0].name} has no rows.")
    rows = pd.concat(frames, ignore_index=True)
    has_version = np.concatenate([table.match_preprocessing_versions(pooled_versions) for table in score_tables])
    is_selected = rows["is_malignancy_model"] & has_version
    if rows.loc[is_selected, "score"].isna().all():
        scope = "" if has_version.all() else " with the selected `preprocessing_version`"
        raise DicomAiError(f"No study in {tables[0].name} has a score{scope}.")

    stream_columns = _STREAM_COLUMNS if pooled_versions else [*_STREAM_COLUMNS, "preprocessing_version"]
    rows["stream"] = rows.groupby(stream_columns, sort=False).ngroup()
    if rows["stream"].max() >= MAX_STREAM_COUNT:
        raise DicomAiError(f"These tables name over {MAX_STREAM_COUNT:,} units and versions. Check the unit column.")
    rows["row_id"] = np.where(rows["exam_id"] == "", rows.index, -1)  # a row without an exam id is a separate exam
    rows["exam"] = rows.groupby(["stream", "exam_id", "row_id"], sort=False).ngroup()
    # The rows that are not selected get no stream. They stay, because aligned.csv repeats every input row.
    streams = [_create_stream(stream_rows) for _, stream_rows in rows[is_selected].groupby("stream")]
    streams.sort(key=lambda stream: stream.exams.days[0])
    models_with_settings = frozenset(
        model for table in score_tables if table.has_settings_hash for model in table.models if model.model_hash
    )
    return ParsedTables(tables, streams, rows["score"].to_numpy(float), rows["unit"].tolist(), models_with_settings)


def _get_default_units(tables: Sequence[Table]) -> list[str]:
    """Return the unit name for each table that has no unit column: its sheet or file stem, or its path if ambiguous."""
    stems = [table.sheet or table.path.stem for table in tables]
    return [
        decode_file_name(stem if stems.count(stem) == 1 else table.name)
        for stem, table in zip(stems, tables, strict=True)
    ]


def _parse_rows(score_table: ScoreTable, default_unit: str, score_column: str | None) -> pd.DataFrame:
    table, score_columns = score_table.table, _find_score_columns(score_table, score_column)
    if not score_columns:
        expected = score_column or "of scores"
        raise DicomAiError(f"{table.name} has no column {expected}. Name one with `score`. {table.column_listing}")
    days = pd.Series(_read_days(table))
    malignancy_models = set(score_table.select_malignancy_models().models)
    columns: dict[str, object] = {
        "model": score_table.models,
        "is_malignancy_model": [model in malignancy_models for model in score_table.models],
        "preprocessing_version": score_table.preprocessing_versions,
        "notice": score_table.read_texts("notice"),
        "unit": score_table.read_units(default_unit),
        "software_version": score_table.read_texts(*names.SOFTWARE_VERSION),
        "exam_id": _read_exam_ids(table, days),
        "day": days,
        "sort_day": days.where(days != UNKNOWN_DAY).ffill().bfill().fillna(UNKNOWN_DAY),  # undated: its neighbour's
        "score": score_table.read_row_scores(score_columns),
        "aligned": score_table.read_numbers(ALIGNED_COLUMN),
        **{signal: score_table.read_numbers(signal) for signal in INPUT_SIGNALS},
        "one_image": score_table.one_image_mask,
        "known_cancer": _read_known_cancers(table, list(score_columns.by_side.values())),
    }
    return pd.DataFrame(columns)


def _create_stream(rows: pd.DataFrame) -> Stream:
    model, unit, software_version = rows.iloc[0][_STREAM_COLUMNS]
    columns = ["day", "sort_day", "score", "aligned", "one_image", "known_cancer", *INPUT_SIGNALS]
    frame = rows.groupby("exam")[columns].max().sort_values("sort_day", kind="stable")
    exams = Exams(
        days=frame["day"].to_numpy(np.intp),
        is_analysed=frame["score"].notna().to_numpy(),
        is_one_image=frame["one_image"].to_numpy(bool),
        scores=frame["score"].to_numpy(float),
        aligned_scores=frame["aligned"].to_numpy(float),
        input_statistics={signal: frame[signal].to_numpy(float) for signal in INPUT_SIGNALS},
        has_known_cancer=frame["known_cancer"].to_numpy(bool),
    )
    exam_index_by_row = frame.index.get_indexer(pd.Index(rows["exam"]))
    notices = tuple(filter(None, rows["notice"].unique()))
    versions = tuple(sorted(set(rows["preprocessing_version"].tolist()) - {NO_PREPROCESSING_VERSION}))
    return Stream(model, unit, software_version, versions, exams, notices, rows.index.to_numpy(), exam_index_by_row)


def _find_score_columns(table: ScoreTable, score_column: str | None) -> ScoreColumns | None:
    """Return the columns of the score named `score_column`, or of the default score, or None if `table` lacks them."""
    return next(iter(table.find_score_columns([score_column] if score_column else [])), None)


def _read_exam_ids(table: Table, days: pd.Series[int]) -> list[str]:
    """Return an id for each row that is equal for the rows of one exam, and empty if the row is a separate exam."""
    if uid_column := table.find_column("study_instance_uid"):
        return parse_ids(table, uid_column)
    visit_column, patient_column = table.find_column(*names.STUDY, *names.ACCESSION), table.find_column(*names.PATIENT)
    if visit_column:
        pairs = zip(parse_ids(table, patient_column), parse_ids(table, visit_column), strict=True)
        return [visit and f"{patient}\t{visit}" for patient, visit in pairs]
    if table.find_column(*names.SIDE, *names.IMAGE, *names.VIEW):
        return [
            patient and f"{patient}\t{day}" for patient, day in zip(parse_ids(table, patient_column), days, strict=True)
        ]
    return [""] * len(table)


def _read_days(table: Table) -> list[int]:
    column = table.find_column(*names.DATE, "date")
    dates = parse_dates(table, column) if column else [""] * len(table)
    ordinals = {text: date.fromisoformat(text).toordinal() if text else UNKNOWN_DAY for text in set(dates)}
    return [ordinals[text] for text in dates]


def _read_known_cancers(table: Table, score_columns: Sequence[str]) -> BoolArray:
    """Return which rows have a cancer label. Labels are optional, so an unrecognised one counts as unknown."""
    terms = dict.fromkeys((*TRUE_VALUES, "cancer"), Term(LabelClass.MALIGNANT)) | {"*": Term(LabelClass.UNKNOWN)}
    has_cancer = np.zeros(len(table), bool)
    for name in names.LABEL:
        columns = set(find_sided_columns(table, name).values())
        if columns.isdisjoint(score_columns):
            for column in columns:
                has_cancer |= [term.label_class is LabelClass.MALIGNANT for term in parse_terms(table, column, terms)]
    return has_cancer
