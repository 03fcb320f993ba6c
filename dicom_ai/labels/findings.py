"""Aggregation of the rows that are linked to an exam into its labels, its other columns and its detection mode.

A label is never guessed, and a missing label is not a negative.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from dicom_ai.arrays import BoolArray, Float64Array, IndexArray
from dicom_ai.errors import DicomAiError
from dicom_ai.labels.exclusions import has_exclusion_rule
from dicom_ai.labels.matching import NO_PATIENT, LabelRows, map_distinct, to_mask
from dicom_ai.labels.parsing import Statements, TextArray, parse_texts
from dicom_ai.labels.truth import BREASTS, EXAM, LEFT, RIGHT, FindingKind, GroundTruth
from dicom_ai.plurals import pluralize
from dicom_ai.tables import names
from dicom_ai.tables.cells import FALSE_VALUES, TRUE_VALUES, normalize_name, normalize_value
from dicom_ai.tables.table import Table

TIE_SEPARATOR = " + "  # joins the values of rows that have the same rank

DETECTION_COLUMN = "detection"
SCREEN_DETECTED, INTERVAL, LATER_EXAM = "screen-detected", "interval", "later exam"
MAX_WORK_UP_DAYS = 183  # a later diagnosis is not attributed to the screening exam

_DETECTION_MODE_BY_NAME = {
    **dict.fromkeys(("screen", "screening", "screendetected", "screendetectedcancer", "sd", "sdc"), SCREEN_DETECTED),
    **dict.fromkeys(("interval", "intervalcancer", "ic"), INTERVAL),
}
_ANSWER_BY_FLAG = {
    **dict.fromkeys((*TRUE_VALUES, "recall", "recalled"), "yes"),
    **dict.fromkeys((*FALSE_VALUES, "norecall"), "no"),
}
_LESION_COLUMNS = {normalize_name(name) for aliases in (*names.LESION_ATTRIBUTES, names.DETECTION) for name in aliases}
_IN_SITU_PATTERN = re.compile(r"insitu|dcis|noninvasive")
_INVASIVE_PATTERN = re.compile(r"(?<!non)invasive|infiltrating|^i[dl]c")
_NUMBER_PATTERN = re.compile(r"\d+([.,]\d+)?")


# Labels


@dataclass(frozen=True, eq=False)
class FindingLabels:
    """The labels of all exams for one kind of finding."""

    breasts: Float64Array  # (exam, side): 1, 0, or NaN for unknown
    anywhere: BoolArray  # per exam: it is known to have the finding, even if its side is unknown

    def to_slot_array(self, is_imaged: BoolArray) -> Float64Array:
        """Return the labels as an (exam, slot) array. An exam is 0 only if all its breasts in `is_imaged` are 0."""
        is_negative = ((self.breasts == 0) | ~is_imaged).all(axis=1)
        return np.column_stack([self.breasts, np.select([self.anywhere, is_negative], [1, 0], default=np.nan)])

    def to_ground_truths(self) -> list[GroundTruth]:
        """Return the labels as one `GroundTruth` per exam."""

        def to_boolean(label: float) -> bool | None:
            return None if math.isnan(label) else label == 1

        exams = zip(self.breasts.tolist(), self.anywhere.tolist(), strict=True)
        return [GroundTruth(to_boolean(left), to_boolean(right), anywhere) for (left, right), anywhere in exams]


def compute_labels(rows: LabelRows, links: pd.DataFrame) -> tuple[FindingLabels, FindingLabels, BoolArray]:
    """Return the malignant labels, the benign labels, and a mask of the exams that `links` join to one of `rows`."""
    _reject_unlabelled_interval_cancers(rows)
    options, exam_count = rows.options, len(rows.exams)
    labelled = {index: statements for index, statements in enumerate(rows.statements) if statements.label_columns}
    cancer_statements = _link_statements(rows, links, {index: table.malignant for index, table in labelled.items()})
    is_listed = to_mask(cancer_statements["exam"], exam_count)
    is_assumed_normal = _find_assumed_normal(rows, cancer_statements)
    malignant = _aggregate_statements(rows, cancer_statements, "malignant", is_assumed_normal)

    if any(statements.has_benign_labels for statements in labelled.values()):
        benign_statements = _link_statements(rows, links, {index: table.benign for index, table in labelled.items()})
        benign = _aggregate_statements(rows, benign_statements, "benign", is_assumed_normal)
    else:
        benign = FindingLabels(np.full((exam_count, 2), np.nan), np.zeros(exam_count, bool))

    if options.unlisted_normal and not options.unlisted_exams_normal:
        has_negative_row = to_mask(cancer_statements.loc[cancer_statements["present"] == 0, "exam"], exam_count)
        is_listed_normal = has_negative_row & ~malignant.anywhere & ~benign.anywhere
        _reject_filtered_table(int(is_listed_normal.sum()), int((~is_listed).sum()))
    return malignant, benign, is_listed


def _link_statements(rows: LabelRows, links: pd.DataFrame, frames: dict[int, pd.DataFrame]) -> pd.DataFrame:
    """Return the statements in `frames`, which are keyed by table index, joined to their `links`."""
    row_id_offsets = np.cumsum([0, *map(len, rows.tables)])
    parts = [frame.assign(row_id=frame["row"] + row_id_offsets[index], table=index) for index, frame in frames.items()]
    statements = pd.concat(parts, ignore_index=True).merge(links, on="row_id")
    # Only positive statements carry over from the row of another exam.
    return statements[~statements["is_from_other_exam"] | (statements["present"] == 1)]


def _find_assumed_normal(rows: LabelRows, cancer_statements: pd.DataFrame) -> BoolArray:
    """Return a mask of the exams in which an unmentioned breast is normal, by the table's layout or by an option."""
    options, exam_count = rows.options, len(rows.exams)
    is_implied = np.array([table.is_other_breast_normal for table in rows.statements])[cancer_statements["table"]]
    is_assumed = to_mask(cancer_statements.loc[is_implied, "exam"], exam_count)
    if options.other_breast_normal or options.unlisted_normal:
        is_assumed |= to_mask(cancer_statements["exam"], exam_count)
    if options.unlisted_exams_normal or options.unlisted_normal:
        is_assumed |= ~to_mask(cancer_statements.loc[cancer_statements["in_window"], "exam"], exam_count)
    return is_assumed


def _aggregate_statements(
    rows: LabelRows, statements: pd.DataFrame, finding: FindingKind, is_assumed_normal: BoolArray
) -> FindingLabels:
    """Label a breast positive if any statement is positive, and negative only if that is stated or assumed."""

    def to_slot_mask(statement_mask: pd.Series[bool]) -> BoolArray:
        mask = np.zeros((len(rows.exams), 3), bool)
        mask[statements.loc[statement_mask, "exam"], statements.loc[statement_mask, "slot"]] = True
        return mask

    def to_breast_mask(statement_mask: pd.Series[bool]) -> BoolArray:
        mask = to_slot_mask(statement_mask)
        return mask[:, BREASTS] | mask[:, [EXAM]]  # a statement about the exam applies to both breasts

    is_positive = (statements["present"] == 1) & statements["in_window"]
    is_unknown = statements["present"].isna()
    is_negative = ~is_positive & ~is_unknown  # includes findings outside the outcome window
    # An explicit negative covers a whole breast or exam, not only one lesion.
    is_explicit_negative = (statements["present"] == 0) & ~statements["is_lesion_level"]
    _reject_contradictions(rows, statements[is_positive], statements[is_explicit_negative], finding)

    positive_slots = to_slot_mask(is_positive)
    positive_breasts, anywhere = positive_slots[:, BREASTS], positive_slots.any(axis=1)

    has_lesion_ids = np.array([table.find_column(*names.LESION) is not None for table in rows.tables])
    has_unlabelled_lesion = to_breast_mask(is_unknown & has_lesion_ids[statements["table"]])
    stated_negative = to_breast_mask(is_negative) & ~has_unlabelled_lesion
    assumed_negative = is_assumed_normal[:, None] & ~to_breast_mask(is_negative | is_unknown)
    negative_breasts = stated_negative | assumed_negative

    # A finding without a side may be in either breast, unless exactly one breast is explicitly negative.
    is_side_unknown = anywhere & ~positive_breasts.any(axis=1)
    is_explicitly_negative = to_slot_mask(is_explicit_negative)[:, BREASTS]
    is_other_breast_explicitly_negative = is_explicitly_negative[:, ::-1]
    negative_breasts[is_side_unknown] = (is_explicitly_negative & ~is_other_breast_explicitly_negative)[is_side_unknown]
    return FindingLabels(np.select([positive_breasts, negative_breasts], [1, 0], default=np.nan), anywhere)


def _reject_unlabelled_interval_cancers(rows: LabelRows) -> None:
    """Raise if `interval_cancer` marks a patient without a cancer label, as when labels cover only screen detection."""
    frame = rows.frame
    has_no_cancer = ~frame["patient"].isin([NO_PATIENT, *frame.loc[frame["cancer"], "patient"]])
    for table_index, table in enumerate(rows.tables):
        column = table.find_column("interval_cancer")
        if column and not has_exclusion_rule(column, rows.options):
            is_interval_cancer = np.array(table.parse_column(column, _is_true), bool)
            is_unlabelled = is_interval_cancer & has_no_cancer[frame["table"] == table_index].to_numpy()
            if row_indices := np.flatnonzero(is_unlabelled).tolist():
                raise DicomAiError(
                    f"{table.describe_row(row_indices[0])}: {column} says yes, but no label gives this patient a "
                    f"cancer. Mark interval cancers in the label column too, or omit them with `exclude` {column}."
                )


def _reject_filtered_table(listed_normal_count: int, unlisted_count: int) -> None:
    """Raise if the table lists most normal exams. Its missing exams were then probably filtered out, not normal."""
    if listed_normal_count > unlisted_count > 0:
        raise DicomAiError(
            f"`unlisted_normal` is for a table of findings alone, but this one lists {listed_normal_count:,} exams "
            f"with no finding. So the {pluralize(unlisted_count, 'exam')} that it lacks may have been filtered out, "
            "including cancers. Use `other_breast_normal` instead, and `exclude` in place of filtering. "
            "If those exams are normal, add `unlisted_exams_normal`."
        )


def _reject_contradictions(
    rows: LabelRows, positives: pd.DataFrame, negatives: pd.DataFrame, finding: FindingKind
) -> None:
    """Raise if one of `negatives` contradicts one of `positives`."""
    columns = ["exam", "slot", "table", "row_id"]
    positives = positives.assign(has_date=positives["days_to_diagnosis"].notna())[[*columns, "has_date", "is_direct"]]
    negatives = negatives.loc[negatives["exam"].isin(positives["exam"]), columns].drop_duplicates(columns[:3])
    pairs = positives.merge(negatives, on="exam", suffixes=("", "_negative"))
    # A dated finding from another table or exam is an interval cancer after a normal screen, not a contradiction.
    is_external = ~pairs["is_direct"] | (pairs["table"] != pairs["table_negative"])
    pairs = pairs[~(pairs["has_date"] & is_external)]

    # A positive for the exam is contradicted only by a negative for the exam, or by a negative for each breast.
    negates_exam, negates_slot = pairs["slot_negative"] == EXAM, pairs["slot_negative"] == pairs["slot"]
    negates_both_breasts = pairs.groupby(["exam", "row_id"])["slot_negative"].transform("nunique") > 1
    contradictions = pairs[negates_exam | negates_slot | ((pairs["slot"] == EXAM) & negates_both_breasts)]
    if len(contradictions):
        pair = contradictions.iloc[0]
        negative_location = rows.describe_row(pair["row_id_negative"]).removeprefix(
            f"{rows.tables[pair['table']].name}, "
        )
        raise DicomAiError(
            f"{rows.describe_row(pair['row_id'])} says that there is a {finding} finding, and {negative_location} that "
            "there is none. Correct one. If they are about different breasts or visits, name the column with `side` "
            "or `study`; for lesions, add lesion_id; for a cancer that was found later, add diagnosis_date."
        )


def _is_true(cell: str) -> bool:
    return normalize_value(cell) in TRUE_VALUES


# Other columns


class DetailColumns:
    """The label tables' other columns, reduced to one value per exam and slot. The dominant lesion takes precedence."""

    def __init__(self, rows: LabelRows, links: pd.DataFrame) -> None:
        self._rows = rows
        statements = _link_statements(rows, links, dict(enumerate(table.malignant for table in rows.statements)))
        row_ids = statements["row_id"].to_numpy()
        is_cancer = (statements["present"] == 1) & statements["in_window"]
        is_benign = rows.frame["benign"].to_numpy()[row_ids] & statements["in_window"]
        self._statements = statements[["row_id", "table", "exam", "slot", "is_from_other_exam", "in_window"]].assign(
            is_finding=is_cancer | is_benign,
            rank=_rank_lesions(rows, row_ids, is_cancer.to_numpy(), is_benign.to_numpy()),
        )

    def find_column(self, *column_names: str) -> str | None:
        """Return the column for the first of `column_names` that any table has, or None."""
        columns = (table.find_column(name) for name in column_names for table in self._rows.tables)
        return next(filter(None, columns), None)

    def get_values(self, column: str, *, exclude_other_exams: bool = False) -> TextArray:
        """Return `column` as an (exam, slot) array. `exclude_other_exams` ignores rows that refer to a later exam."""
        table_columns = [table.find_column(column) for table in self._rows.tables]
        cells = [
            parse_texts(table, name) if name else np.full(len(table), "", object)
            for table, name in zip(self._rows.tables, table_columns, strict=True)
        ]
        codes, texts = pd.factorize(np.concatenate([np.array([""], object), *cells]))  # code 0 is the blank
        table_indices = [index for index, name in enumerate(table_columns) if name]
        statements = self._statements[self._statements["table"].isin(table_indices)]
        statements = statements.assign(code=codes[1:][statements["row_id"]])
        if exclude_other_exams:
            statements = statements[~statements["is_from_other_exam"]]
        select = _select_lesion_rows if normalize_name(column) in _LESION_COLUMNS else _select_exam_rows
        slot_statements = [statements[statements["slot"].isin((side, EXAM))] for side in (LEFT, RIGHT)] + [statements]
        return np.column_stack([self._merge_values(select(subset), texts) for subset in slot_statements])

    def _merge_values(self, statements: pd.DataFrame, texts: TextArray) -> TextArray:
        """Return one value per exam. Tied rows are combined by OR in a boolean column, and concatenated otherwise."""
        distinct = statements.loc[statements["code"] != 0, ["exam", "code"]].drop_duplicates()
        values = np.full(len(self._rows.exams), "", object)
        values[distinct["exam"]] = texts[distinct["code"]]
        ties = distinct[distinct["exam"].duplicated(keep=False)]
        if len(ties) and all(normalize_value(text) in (*TRUE_VALUES, *FALSE_VALUES) for text in texts[1:]):
            true_ties = ties[np.array([_is_true(text) for text in texts])[ties["code"]]]
            values[true_ties["exam"]] = texts[true_ties["code"]]
        elif len(ties):
            tied_texts = pd.Series(texts[ties["code"]], ties["exam"], dtype=object).sort_values()
            joined = (tied_texts + TIE_SEPARATOR).groupby(level=0).sum().str.removesuffix(TIE_SEPARATOR)
            values[joined.index] = joined.to_numpy()
        return values


def _is_exam_maximum(statements: pd.DataFrame, values: pd.Series[int]) -> pd.Series[bool]:
    return values == values.groupby(statements["exam"]).transform("max")


def _select_lesion_rows(statements: pd.DataFrame) -> pd.DataFrame:
    """Select the dominant lesion's rows. A blank there stays blank: it is not filled from another lesion."""
    statements = statements[statements["in_window"]]
    return statements[_is_exam_maximum(statements, statements["rank"])]


def _select_exam_rows(statements: pd.DataFrame) -> pd.DataFrame:
    """Select the rows for an exam-level column, such as the clinic: prefer the exam's rows, then the highest rank."""
    statements = statements[_is_exam_maximum(statements, statements["rank"]) | ~statements["is_finding"]]
    statements = statements[statements["code"] != 0]
    if statements["is_from_other_exam"].any():
        statements = statements[_is_exam_maximum(statements, (~statements["is_from_other_exam"]).astype(int))]
    return statements[_is_exam_maximum(statements, statements["rank"])]


def _rank_lesions(rows: LabelRows, row_ids: IndexArray, is_cancer: BoolArray, is_benign: BoolArray) -> IndexArray:
    """Rank `row_ids` by malignancy, then the table's dominant flag, invasiveness and size. No finding has rank 0."""

    def parse_rows(parse: Callable[[Statements], Float64Array]) -> Float64Array:
        return np.concatenate([parse(statements) for statements in rows.statements])[row_ids]

    lesion_criteria = map(parse_rows, (_parse_dominance, _parse_invasiveness, _parse_size))
    criteria = np.column_stack([is_cancer, is_benign & ~is_cancer, *lesion_criteria])
    is_finding = is_cancer | is_benign
    ranks = np.zeros(len(row_ids), int)
    ranks[is_finding] = 1 + np.unique(criteria[is_finding], axis=0, return_inverse=True)[1].ravel()
    return ranks


def _parse_optional_column(table: Table, column: str | None, parse_cell: Callable[[str], float]) -> Float64Array:
    return np.array(table.parse_column(column, parse_cell), float) if column else np.zeros(len(table))


def _parse_dominance(statements: Statements) -> Float64Array:
    return _parse_optional_column(statements.table, statements.table.find_column(*names.DOMINANT), _is_true)


def _parse_invasiveness(statements: Statements) -> Float64Array:
    """Return 1 for invasive, -1 for in situ and 0 for unknown, from the first column that states it."""

    def parse_description(cell: str) -> int:
        if _INVASIVE_PATTERN.search(normalize_name(cell)):
            return 1
        return -1 if _IN_SITU_PATTERN.search(normalize_name(cell)) else 0

    def parse_flag(cell: str) -> int:
        if _is_true(cell):
            return 1
        return -1 if normalize_value(cell) in FALSE_VALUES else parse_description(cell)

    table = statements.table
    values = _parse_optional_column(table, table.find_column(*names.INVASIVE), parse_flag)
    for column in (table.find_column(*names.SUBTYPE), *statements.label_columns.values()):
        values = np.where(values == 0, _parse_optional_column(table, column, parse_description), values)
    return values


def _parse_size(statements: Statements) -> Float64Array:
    def parse_largest_number(cell: str) -> float:
        return max((float(match[0].replace(",", ".")) for match in _NUMBER_PATTERN.finditer(cell)), default=0)

    return _parse_optional_column(statements.table, statements.table.find_column(*names.SIZE), parse_largest_number)


# Detection mode


def classify_detection(
    rows: LabelRows, links: pd.DataFrame, details: DetailColumns, has_cancer: BoolArray
) -> TextArray:
    """Return the detection mode of each exam in `has_cancer`, and "" for the other exams.

    The mode comes from the first source that has one: an explicit column, the recall column, or the dates in `links`.
    """
    cancer_links = links[links["in_window"] & rows.frame["cancer"].to_numpy()[links["row_id"]]]
    exam_indices = range(len(has_cancer))
    link_days = cancer_links["days_to_diagnosis"]
    exam_days = link_days.groupby(cancer_links["exam"]).min().reindex(exam_indices).to_numpy()
    is_last_exam = link_days.isna() | (link_days == link_days.groupby(cancer_links["row_id"]).transform("min"))
    # A missed cancer is an interval cancer, unless the patient was screened again before the diagnosis.
    mode_if_missed = np.where(np.isin(exam_indices, cancer_links["exam"][is_last_exam]), INTERVAL, LATER_EXAM)
    is_late = exam_days > MAX_WORK_UP_DAYS

    def get_cells(column_names: Sequence[str], exclude_other_exams: bool = False) -> TextArray:
        if column := details.find_column(*column_names):
            return details.get_values(column, exclude_other_exams=exclude_other_exams)[:, EXAM]
        return np.full(len(has_cancer), "", object)

    def map_flags(flags: TextArray, if_true: TextArray | str, if_false: TextArray | str) -> TextArray:
        answers = map_distinct(lambda cell: _ANSWER_BY_FLAG.get(normalize_value(cell), ""), flags)
        return np.where(answers == "yes", if_true, np.where(answers == "no", if_false, ""))

    mode_if_recalled = np.where(is_late, mode_if_missed, SCREEN_DETECTED)
    candidates = [
        map_distinct(lambda cell: _DETECTION_MODE_BY_NAME.get(normalize_name(cell), cell), get_cells(names.DETECTION)),
        map_flags(get_cells(_get_interval_cancer_names(rows)), INTERVAL, SCREEN_DETECTED),
        map_flags(get_cells(names.SCREEN_DETECTED), SCREEN_DETECTED, INTERVAL),
        map_flags(get_cells(names.RECALL, exclude_other_exams=True), mode_if_recalled, mode_if_missed),
    ]
    modes = np.full(len(has_cancer), "", object)
    for candidate in candidates:
        modes = np.where(modes == "", candidate, modes)
    modes[(modes == SCREEN_DETECTED) & is_late] = LATER_EXAM
    if (max_days := rows.options.screen_detected_days) is not None:
        modes_from_dates = np.where(exam_days <= max_days, SCREEN_DETECTED, mode_if_missed)
        modes = np.where((modes == "") & ~np.isnan(exam_days), modes_from_dates, modes)
    return np.where(has_cancer, modes, "")


def _get_interval_cancer_names(rows: LabelRows) -> tuple[str, ...]:
    """Return the names of the interval cancer flag, without "interval" if that column has years between screens."""
    cells = {
        cell for table in rows.tables if (column := table.find_column("interval")) for cell in table.columns[column]
    }
    has_durations = any(cell[:1].isdigit() and normalize_value(cell) not in ("0", "1") for cell in cells)
    return tuple(name for name in names.INTERVAL_CANCER if name != "interval" or not has_durations)
