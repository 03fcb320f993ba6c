"""The user's `exclude` rules, which remove exams by a column such as implants, an earlier biopsy or symptoms."""

import operator
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dicom_ai.arrays import BoolArray, Float64Array, IndexArray
from dicom_ai.errors import DicomAiError, OptionError
from dicom_ai.labels.options import LabelOptions
from dicom_ai.labels.parsing import MAX_VALUES_IN_MESSAGE, TextArray
from dicom_ai.tables import names
from dicom_ai.tables.cells import FALSE_VALUES, TRUE_VALUES, is_blank, normalize_name, normalize_value, parse_age
from dicom_ai.tables.table import Table, parse_dates

_RULE_PATTERN = re.compile(r"(?P<column>.+?)\s*(?:(?P<symbol><=|>=|!=|==?|<|>)\s*(?P<operand>.*))?")
_ORDERING_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_ISO_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d")


@dataclass(frozen=True, eq=False)
class LinkedTable:
    """A table, and the pairs of a row and an exam that the row describes."""

    table: Table
    row_indices: IndexArray
    exam_indices: IndexArray  # parallel to `row_indices`


def apply_exclusion_rules(
    tables: Sequence[LinkedTable], exam_count: int, options: LabelOptions
) -> dict[str, BoolArray]:
    """Return a mask of exams, by reason, for each rule in `options.exclude`. One matching row in `tables` suffices."""
    id_columns = (*names.STUDY, *names.ACCESSION, *names.PATIENT, options.patient or "", options.study or "")
    mask_by_reason = {}
    for text in options.exclude:
        rule = _RULE_PATTERN.fullmatch(text.strip())
        if not rule:
            raise OptionError(f"`exclude` needs a rule, such as implants=yes or 'age<50', not '{text}'.")
        name = rule["column"]
        symbol, operand = (rule["symbol"], rule["operand"]) if rule["symbol"] else ("=", "yes")
        is_ordering = symbol in _ORDERING_OPERATORS
        is_id = normalize_name(name) in map(normalize_name, id_columns)
        if is_id or (names.is_personal_column(name) and operand and not is_ordering):
            raise OptionError(
                f"`exclude` rules are shown in the report, so they cannot use the column {name}. "
                "Mark the rows in another column."
            )
        matches = [(linked, column) for linked in tables if (column := linked.table.find_column(name))]
        if not matches:
            listing = ", ".join(dict.fromkeys(column for linked in tables for column in linked.table.columns))
            raise DicomAiError(f"No table has a column {name} for `exclude`. The columns are: {listing}.")
        if not is_ordering:
            _check_operand([(linked.table, column) for linked, column in matches], operand)
        evaluate = _evaluate_ordering if is_ordering else _evaluate_equality
        exam_mask = np.zeros(exam_count, bool)
        for linked, column in matches:
            row_mask = evaluate(linked.table, column, symbol, operand)
            exam_mask[linked.exam_indices[row_mask[linked.row_indices]]] = True
        mask_by_reason[f"Excluded: {matches[0][1]} {symbol.replace('==', '=')} {operand or 'blank'}"] = exam_mask
    return mask_by_reason


def has_exclusion_rule(column: str, options: LabelOptions) -> bool:
    """Return whether a rule in `options.exclude` refers to `column`."""
    rules = filter(None, (_RULE_PATTERN.fullmatch(text.strip()) for text in options.exclude))
    return any(normalize_name(rule["column"]) == normalize_name(column) for rule in rules)


def select_first_reasons(mask_by_reason: Mapping[str, BoolArray], exam_count: int) -> TextArray:
    """Return, for each of `exam_count` exams, the first reason in `mask_by_reason` that applies to it, or ""."""
    reasons = np.full(exam_count, "", object)
    for reason, exam_mask in mask_by_reason.items():
        reasons[exam_mask & (reasons == "")] = reason
    return reasons


def _normalize_cell(cell: str) -> str:
    """Return `cell` normalized, with all true values mapped to "yes", false values to "no" and blanks to ""."""
    value = "" if is_blank(cell.strip()) else normalize_value(unicodedata.normalize("NFKC", cell))
    if value in TRUE_VALUES:
        return "yes"
    return "no" if value in FALSE_VALUES else value


def _split_operand(operand: str) -> set[str]:
    return set(map(_normalize_cell, operand.split(",")))


def _check_operand(columns: Sequence[tuple[Table, str]], operand: str) -> None:
    """Raise if `operand` cannot occur in `columns`. A misspelled or miscoded rule would silently exclude nothing."""
    value_by_cell = {cell: _normalize_cell(cell) for table, column in columns for cell in set(table.columns[column])}
    values = set(value_by_cell.values())
    is_boolean = values <= {"yes", "no", "", "unknown"}
    missing_values = _split_operand(operand) - values - ({"yes", "no", ""} if is_boolean else {""})
    if missing_values or (operand == "yes" and not is_boolean):
        listing = ", ".join(sorted(filter(None, value_by_cell))[:MAX_VALUES_IN_MESSAGE])
        raise DicomAiError(
            f"`exclude` asks for {columns[0][1]} = {operand}, but that column holds: {listing}. Name one of those."
        )


def _evaluate_equality(table: Table, column: str, symbol: str, operand: str) -> BoolArray:
    """Return a mask of the rows that match. A blank cell is neither equal nor unequal to a non-blank value."""
    values = _split_operand(operand)
    if symbol == "!=":
        return np.array(table.parse_column(column, lambda cell: _normalize_cell(cell) not in {*values, ""}), bool)
    return np.array(table.parse_column(column, lambda cell: _normalize_cell(cell) in values), bool)


def _evaluate_ordering(table: Table, column: str, symbol: str, operand: str) -> BoolArray:
    compare = _ORDERING_OPERATORS[symbol]
    if _ISO_DATE_PATTERN.fullmatch(operand):
        return np.array([bool(date) and compare(date, operand) for date in parse_dates(table, column)], bool)
    try:
        limit = float(operand)
    except ValueError:
        raise OptionError(f"In `exclude`, {symbol} needs a number or a date as YYYY-MM-DD, not '{operand}'.") from None
    row_mask: BoolArray = compare(_parse_numeric_column(table, column), limit)
    return row_mask


def _parse_numeric_column(table: Table, column: str) -> Float64Array:
    def parse_age_cell(cell: str) -> int | None:
        age_years = parse_age(cell)
        if age_years is None and not is_blank(cell):
            raise ValueError("is not an age. Correct it, or leave it blank")
        return age_years

    is_age = normalize_name(column) in map(normalize_name, names.AGE)
    return np.array(table.parse_column(column, parse_age_cell) if is_age else table.parse_numbers(column), float)
