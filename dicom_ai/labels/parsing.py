"""Parsing of label tables: which tables and columns contain labels, and what each row states.

A table that could contain a cancer is never skipped silently.
"""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dicom_ai.arrays import BoolArray, Float64Array, IndexArray
from dicom_ai.errors import DicomAiError, OptionError
from dicom_ai.labels.options import LabelOptions
from dicom_ai.labels.truth import BREASTS, EXAM, SLOT_BY_SIDE
from dicom_ai.mammogram.views import Side
from dicom_ai.tables import names
from dicom_ai.tables.cells import FALSE_VALUES, TRUE_VALUES, is_blank, normalize_name, normalize_value, parse_boolean
from dicom_ai.tables.reading import TableSource, read_sheets
from dicom_ai.tables.table import Table, decode_file_name

type TextArray = NDArray[Any]  # of str objects
type SidedColumns = dict[Side | None, str]  # column names by side; None is the column without a side
type TermMap = Mapping[str, Term]  # by normalized value, in which * is a wildcard

COLUMN_OPTIONS = ("patient", "side", "study", "exam_date", "diagnosis_date")
MAX_VALUES_IN_MESSAGE = 10

_ROUNDED_ID_PATTERN = re.compile(r"\d([.,]\d+)?[eE]\+\d+")
_SIDES_BY_VALUE: dict[str, tuple[Side, ...]] = {
    **dict.fromkeys(("l", "lt", "left", "leftbreast"), (Side.LEFT,)),
    **dict.fromkeys(("r", "rt", "right", "rightbreast"), (Side.RIGHT,)),
    **dict.fromkeys(("b", "both", "bilateral"), tuple(Side)),
    **dict.fromkeys(("none", "unknown"), ()),
}


class LabelClass(StrEnum):
    """The class that a label assigns to a breast, a lesion or an exam."""

    MALIGNANT = "malignant"
    BENIGN = "benign"  # a benign finding
    NORMAL = "normal"  # no finding
    NEGATIVE = "negative"  # no cancer; benign findings are unknown
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Term:
    """The meaning of one value of a label column."""

    label_class: LabelClass
    details: Mapping[str, str] = field(default_factory=dict)  # implied values of other columns, such as the subtype


_BASE_TERMS = {"": Term(LabelClass.UNKNOWN)} | {str(label_class): Term(label_class) for label_class in LabelClass}
_DEFAULT_TERMS = {
    **dict.fromkeys((*TRUE_VALUES, "cancer"), Term(LabelClass.MALIGNANT)),
    **dict.fromkeys((*FALSE_VALUES, "nocancer", "noncancer", "nonmalignant"), Term(LabelClass.NEGATIVE)),
    "benignwithoutcallback": Term(LabelClass.BENIGN),
    "intervalcancer": Term(LabelClass.MALIGNANT, {"detection": "interval"}),
    "screendetectedcancer": Term(LabelClass.MALIGNANT, {"detection": "screen-detected"}),
}
_EMBED_TERMS = {  # path_severity, as the README of github.com/Emory-HITI/EMBED_Open_Data defines it
    "0": Term(LabelClass.MALIGNANT, {"subtype": "invasive"}),
    "1": Term(LabelClass.MALIGNANT, {"subtype": "in situ"}),
    **dict.fromkeys(("2", "3", "4"), Term(LabelClass.BENIGN)),  # high-risk, borderline and benign lesions
    **dict.fromkeys(("5", "6"), Term(LabelClass.NEGATIVE)),  # normal tissue, and non-breast cancer
    "": Term(LabelClass.NORMAL),  # no biopsy
}


@dataclass(frozen=True, eq=False)
class LabelTable:
    """A table and its label columns."""

    table: Table
    label_columns: SidedColumns  # empty if the table only describes exams
    exam_indices: IndexArray | None = None  # each row's exam, which is known in advance for a score table


@dataclass(frozen=True, eq=False)
class Statements:
    """The parsed labels of one table, before its rows are matched to exams.

    Each DataFrame has one statement for each `row` and `slot` that a cell refers to. `present` is 1, 0 or NaN. If
    `is_lesion_level` is true, a negative statement does not contradict a positive one about another lesion.
    """

    table: Table  # including the columns that its terms imply
    label_columns: SidedColumns
    malignant: pd.DataFrame
    benign_from_column: pd.DataFrame | None  # from a column of benign findings or of biopsies
    benign_from_terms: pd.DataFrame  # from the label column; informative only if some table has a benign term
    is_other_breast_normal: bool  # each row is a whole exam, and its side only locates the finding

    @property
    def benign(self) -> pd.DataFrame:
        """The statements about benign findings, from a dedicated column if the table has one."""
        return self.benign_from_terms if self.benign_from_column is None else self.benign_from_column

    @property
    def has_benign_labels(self) -> bool:
        """Whether the table distinguishes benign findings from normal breasts."""
        return self.benign_from_column is not None or bool(self.find_positive_rows(self.benign_from_terms).any())

    def find_positive_rows(self, statements: pd.DataFrame) -> BoolArray:
        """Return a mask of the table rows for which one of `statements` is positive."""
        is_positive = np.zeros(len(self.table), bool)
        is_positive[statements.loc[statements["present"] == 1, "row"]] = True
        return is_positive


# Columns


def resolve_column_options(options: LabelOptions, table: Table) -> LabelOptions:
    """Return `options` with each column option resolved in `table`, or reset to None if `table` lacks the column."""
    columns: dict[str, Any] = {
        option: table.find_column(name) for option in COLUMN_OPTIONS if (name := getattr(options, option))
    }
    return replace(options, **columns)


def select_column(table: Table, requested_name: str | None, default_names: Sequence[str]) -> str | None:
    """Return the column `requested_name`, which must exist in `table`, or else the first of `default_names`, if any."""
    return table.require_column(requested_name) if requested_name else table.find_column(*default_names)


def find_sided_columns(table: Table, name: str) -> SidedColumns:
    """Return the columns of `table` that are called `name`, `left_<name>` or `right_<name>`, by side."""
    columns: dict[Side | None, str | None] = {None: table.find_column(name)}
    for side in Side:
        side_name = side.name.lower()
        columns[side] = table.find_column(f"{side_name}_{name}", f"{name}_{side_name}")
    return {side: column for side, column in columns.items() if column}


def find_label_columns(table: Table, requested_name: str | None) -> SidedColumns:
    """Return the cancer label columns of `table`, under `requested_name` or a default name. There may be none."""
    candidate_names = [requested_name] if requested_name else names.LABEL
    matches = [columns for name in candidate_names if (columns := find_sided_columns(table, name))]
    if len(matches) > 1:
        candidates = " and ".join(next(iter(columns.values())) for columns in matches)
        raise DicomAiError(f"{table.name}: {candidates} could each be the label. Choose one with `label`.")
    return matches[0] if matches else {}


def parse_texts(table: Table, column: str) -> TextArray:
    """Return the `column` of `table`, with every missing-value marker replaced by ""."""
    return np.array(table.parse_column(column, lambda cell: "" if is_blank(cell) else cell), object)


def parse_ids(table: Table, column: str | None) -> list[str]:
    """Return the IDs in the `column` of `table`. An ID is "" if its cell is blank or `column` is None."""

    def parse_id(cell: str) -> str:
        if "+" in cell and _ROUNDED_ID_PATTERN.fullmatch(cell):
            raise ValueError("is an id that a spreadsheet has rounded. Export the column again, as text")
        return "" if is_blank(cell) else cell

    return table.parse_column(column, parse_id) if column else [""] * len(table)


def parse_slots(table: Table, column: str | None) -> BoolArray:
    """Return a (row, slot) mask from the side `column` of `table`. A row without a side refers to the whole exam."""

    def parse_sides(cell: str) -> tuple[Side, ...]:
        if is_blank(cell):
            return ()
        if normalize_value(cell) not in _SIDES_BY_VALUE:
            raise ValueError("is not a side. Write left, right or both")
        return _SIDES_BY_VALUE[normalize_value(cell)]

    row_sides = table.parse_column(column, parse_sides) if column else [()] * len(table)
    slots = np.zeros((len(table), len(SLOT_BY_SIDE)), bool)
    for side in Side:
        slots[:, SLOT_BY_SIDE[side]] = [side in sides for sides in row_sides]
    slots[:, EXAM] = ~slots[:, BREASTS].any(axis=1)
    return slots


# Tables


def read_label_tables(sources: Sequence[TableSource], options: LabelOptions) -> tuple[list[LabelTable], list[str]]:
    """Return the tables in `sources` that label or describe exams, and a warning for each skipped sheet."""
    tables, warnings = _read_sources(sources, options)
    for name in options.details:
        if not any(_is_details_table(table, [name]) for table in tables):
            table_names = ", ".join(table.sheet or table.path.name for table in tables)
            raise DicomAiError(f"`details` '{name}' is none of the label tables, which are: {table_names}.")
    if options.label and not any(find_sided_columns(table, options.label) for table in tables):
        tables[0].require_column(options.label)

    label_tables = []
    for table in tables:
        label_name = options.label if options.label and find_sided_columns(table, options.label) else None
        if _is_details_table(table, options.details):
            label_tables.append(LabelTable(table, {}))
        elif label_columns := find_label_columns(table, label_name):
            label_tables.append(LabelTable(table, label_columns))
        elif table.sheet and not _has_id_column(table, options):
            warnings.append(f"{table.short_name} has no known column of ids or labels, and was not used.")
        else:
            hint = "Name one with `label`."
            if len(tables) > 1:
                hint += " If it contains no outcomes, declare it with `details`, or omit it (see `sheet`)."
            raise DicomAiError(f"{table.name} has no column of labels. {hint} {table.column_listing}")
    if not any(label_table.label_columns for label_table in label_tables):
        table = tables[0]
        raise DicomAiError(f"{table.name} has no column of labels. Name one with `label`. {table.column_listing}")
    return label_tables, warnings


def _read_sources(sources: Sequence[TableSource], options: LabelOptions) -> tuple[list[Table], list[str]]:
    """Return the sheets in `options.sheet`, or else all visible ones, and a warning for each skipped hidden sheet."""
    tables: list[Table] = []
    all_titles: list[str] = []
    warnings = []
    for position, source in enumerate(sources, 1):
        name = f"labels {position}" if len(sources) > 1 else "labels"
        sheets = read_sheets(source, name, options.encoding, options.sheet)
        tables += sheets.tables
        titles = [*sheets.visible_titles, *sheets.hidden_titles]
        all_titles += titles
        if not _has_common_name(options.sheet, titles):
            file_name = decode_file_name(sheets.tables[0].path.name)
            warnings += [
                f"The hidden sheet '{title}' of {file_name} was not read (see `sheet`)."
                for title in sheets.hidden_titles
            ]
    for name in options.sheet:
        if not _has_common_name([name], all_titles):
            listing = ", ".join(all_titles) or "none"
            raise DicomAiError(f"The labels have no sheet '{name}'. Their sheets are: {listing}.")
    return tables, warnings


def _has_common_name(requested_names: Sequence[str], titles: Sequence[str]) -> bool:
    return not {name.casefold() for name in requested_names}.isdisjoint(title.casefold() for title in titles)


def _is_details_table(table: Table, details: Sequence[str]) -> bool:
    return _has_common_name(details, [table.sheet, table.path.name, str(table.path)])


def _has_id_column(table: Table, options: LabelOptions) -> bool:
    options = resolve_column_options(options, table)
    return bool(options.patient or options.study or table.find_column(*names.STUDY, *names.ACCESSION, *names.PATIENT))


# Terms


def load_custom_terms(options: LabelOptions) -> TermMap:
    """Return the terms that the user defines in `options.label_values` and in the file `options.terms`."""
    terms: dict[str, Term] = {}
    for value, term in (*_parse_label_values(options), *_read_terms_file(options)):
        if terms.setdefault(_normalize_term(value), term).label_class is not term.label_class:
            raise DicomAiError(f"The label '{value}' is given two meanings, by `label_value` or `terms`.")
    return terms


def parse_terms(table: Table, column: str, custom_terms: TermMap) -> list[Term]:
    """Return the term for each cell in the `column` of `table`.

    `custom_terms` replace the default terms instead of extending them, because sites use 0 and 1 in opposite senses.
    """
    known_terms = dict(_BASE_TERMS)
    if _is_embed_column(table, column):
        known_terms |= _EMBED_TERMS
    elif not custom_terms:
        known_terms |= _DEFAULT_TERMS
    known_terms |= custom_terms
    wildcard_terms = {
        re.compile(".*".join(map(re.escape, value.split("*")))): term
        for value, term in custom_terms.items()
        if "*" in value and value != "*"
    }

    def match_terms(cell: str) -> list[Term]:
        value = _normalize_term(cell)
        if is_blank(cell) and value not in known_terms:  # a site may define "-" or "n/a" as a term
            value = ""
        if value in known_terms:
            return [known_terms[value]]
        matches = [term for pattern, term in wildcard_terms.items() if pattern.fullmatch(value)]
        return matches or ([custom_terms["*"]] if "*" in custom_terms else [])

    matches_by_cell = {cell: match_terms(cell) for cell in dict.fromkeys(table.columns[column])}

    def parse_term(cell: str) -> Term:
        matches = matches_by_cell[cell]
        if not matches:
            others = [f"'{other}'" for other, terms in matches_by_cell.items() if not terms and other != cell]
            listing = ", ".join(others[:MAX_VALUES_IN_MESSAGE])
            if len(others) > MAX_VALUES_IN_MESSAGE:
                listing += " and more"
            raise ValueError(
                f"is not a known label{f', nor is {listing}' if others else ''}. Correct it, or define every value: "
                "in a table of `terms`, or with `label_value`, as in 0,1=malignant"
            )
        if len({term.label_class for term in matches}) > 1:
            raise ValueError("matches terms with different meanings. Define it without a wildcard")
        return matches[0]

    return table.parse_column(column, parse_term)


def _is_embed_column(table: Table, label_column: str) -> bool:
    """Return whether `label_column` is that of EMBED's clinical table, which has a row per finding of every exam."""
    return normalize_name(label_column) == "pathseverity" and table.find_column("acc_anon") is not None


def _normalize_term(value: str) -> str:
    return normalize_value(unicodedata.normalize("NFKC", value))


def _parse_label_values(options: LabelOptions) -> Iterator[tuple[str, Term]]:
    for rule in options.label_values:
        value_list, separator, class_name = rule.rpartition("=")
        if not separator or normalize_name(class_name) not in LabelClass:
            class_names = ", ".join(LabelClass)
            raise OptionError(f"`label_value` '{rule}' must be VALUE,...=MEANING, with one of: {class_names}.")
        # An empty list defines the blank cell, but a stray comma does not.
        values = [value for value in value_list.split(",") if value.strip()] or [""]
        yield from ((value, Term(LabelClass(normalize_name(class_name)))) for value in values)


def _read_terms_file(options: LabelOptions) -> Iterator[tuple[str, Term]]:
    def parse_class(cell: str) -> LabelClass:
        if normalize_name(cell) not in LabelClass:
            raise ValueError(f"is not one of: {', '.join(LabelClass)}")
        return LabelClass(normalize_name(cell))

    if options.terms is None:
        return
    for table in read_sheets(options.terms, "terms", options.encoding).tables:
        value_column, class_column = table.require_column("term", "code", "value"), table.require_column("meaning")
        details = {name: cells for name, cells in table.columns.items() if name not in (value_column, class_column)}
        for row, label_class in enumerate(table.parse_column(class_column, parse_class)):
            if value := table.columns[value_column][row]:
                yield value, Term(label_class, {name: cells[row] for name, cells in details.items()})


# Statements


def parse_statements(label_table: LabelTable, options: LabelOptions, custom_terms: TermMap) -> Statements:
    """Return the statements of `label_table`. In a table without label columns, every row states "unknown"."""
    table, label_columns = label_table.table, label_table.label_columns
    row_slots = _parse_row_slots(table, options)
    has_lesion_ids = table.find_column(*names.LESION) is not None
    terms_by_side = {side: parse_terms(table, column, custom_terms) for side, column in label_columns.items()}
    code_by_class = {label_class: code for code, label_class in enumerate(LabelClass)}
    codes_by_side = {
        side: np.array([code_by_class[term.label_class] for term in terms], int)
        for side, terms in terms_by_side.items()
    } or {None: np.full(len(table), code_by_class[LabelClass.UNKNOWN])}

    def encode_labels(positive: LabelClass, *negatives: LabelClass) -> dict[Side | None, Float64Array]:
        values = {positive: 1} | dict.fromkeys(negatives, 0)
        lookup = np.array([values.get(label_class, np.nan) for label_class in LabelClass])
        return {side: lookup[codes] for side, codes in codes_by_side.items()}

    cancer_labels = encode_labels(LabelClass.MALIGNANT, LabelClass.BENIGN, LabelClass.NORMAL, LabelClass.NEGATIVE)
    benign_labels = encode_labels(LabelClass.BENIGN, LabelClass.NORMAL, LabelClass.MALIGNANT)
    malignant = _build_statements(cancer_labels, row_slots)
    benign_from_terms = _build_statements(benign_labels, row_slots).assign(is_lesion_level=True)
    is_benign = benign_from_terms["present"] == 1
    malignant["is_lesion_level"] = has_lesion_ids | is_benign  # a benign lesion does not rule out another's cancer

    benign_from_column = None
    if label_columns and (benign_columns := find_sided_columns(table, "benign")):
        flags = {
            side: np.array(table.parse_column(column, parse_boolean), float) for side, column in benign_columns.items()
        }
        benign_from_column = _build_statements(flags, row_slots).assign(is_lesion_level=has_lesion_ids)
    elif None in label_columns and not is_benign.any() and (biopsy := _parse_biopsies(table)) is not None:
        # As in RSNA's table, a biopsy without cancer is a benign finding. Without a cancer label, it is unknown.
        cancer = cancer_labels[None]
        flags = {None: np.select([cancer == 1, cancer == 0], [0, biopsy], default=np.nan)}
        benign_from_column = _build_statements(flags, row_slots).assign(is_lesion_level=True)

    normal_slots = set(malignant.loc[(malignant["present"] == 0) & ~is_benign, "slot"])
    is_other_breast_normal = list(label_columns) == [None] and (
        normal_slots == {EXAM} or _is_embed_column(table, label_columns[None])
    )
    table = _add_term_details(table, list(terms_by_side.values()))
    return Statements(table, label_columns, malignant, benign_from_column, benign_from_terms, is_other_breast_normal)


def _parse_row_slots(table: Table, options: LabelOptions) -> BoolArray:
    """Return each row's slots. A lesion's side overrides the row's side, as when both breasts were recalled."""
    slots = parse_slots(table, select_column(table, options.side, names.SIDE))
    if not options.side and (lesion_side_column := table.find_column(*names.LESION_SIDE)):
        lesion_slots = parse_slots(table, lesion_side_column)
        has_lesion_side = ~lesion_slots[:, EXAM]
        slots[has_lesion_side] = lesion_slots[has_lesion_side]
    return slots


def _build_statements(labels_by_side: Mapping[Side | None, Float64Array], row_slots: BoolArray) -> pd.DataFrame:
    """Return a statement per cell and slot. `row_slots` apply only if the single label column has no side."""
    if list(labels_by_side) == [None]:
        rows, slots = np.nonzero(row_slots)
        return pd.DataFrame({"row": rows, "slot": slots, "present": labels_by_side[None][rows]})
    frames = [
        pd.DataFrame({"row": np.arange(len(labels)), "slot": SLOT_BY_SIDE[side], "present": labels})
        for side, labels in labels_by_side.items()
    ]
    return pd.concat(frames, ignore_index=True)


def _parse_biopsies(table: Table) -> Float64Array | None:
    """Return 1, 0 or NaN for each row, or None if `table` has no boolean biopsy column."""
    column = table.find_column("biopsy")
    if column is None:
        return None
    try:
        flags = {cell: parse_boolean(cell) for cell in set(table.columns[column])}
    except ValueError:  # the column contains other data, such as the needle type
        return None
    return np.array([flags[cell] for cell in table.columns[column]], float)


def _add_term_details(table: Table, term_columns: Sequence[Sequence[Term]]) -> Table:
    """Return `table` with the terms' details filled into its empty cells, or added as new columns."""
    columns = dict(table.columns)
    for terms in term_columns:
        for name in dict.fromkeys(name for term in terms for name in term.details):
            column = table.find_column(name) or name
            cells = columns.get(column, [""] * len(table))
            columns[column] = [cell or term.details.get(name, "") for cell, term in zip(cells, terms, strict=True)]
    return replace(table, columns=columns)
