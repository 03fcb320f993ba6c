"""An in-memory table of text cells, with lookup of its columns and parsing of their numbers and dates."""

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from dicom_ai.errors import DicomAiError
from dicom_ai.tables.cells import is_blank, normalize_name

_NUMBER_PATTERN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e\+?\d{1,2}|e-\d{1,3})?", re.IGNORECASE)
_AMBIGUOUS_COMMA_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")  # a decimal comma or a thousands separator
_UNAMBIGUOUS_DATE_FORMATS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_AMBIGUOUS_DATE_FORMATS = ("%d %m %Y", "%m %d %Y")
_TIME_SUFFIX_PATTERN = re.compile(r"[T ]\d\d?:.*")
_COMPACT_DATE_PATTERN = re.compile(r"^(\d{4})(\d\d)(\d\d)([.,]0)?$")


@dataclass(frozen=True, eq=False)
class Table:
    """A table whose cells are all stripped strings, so that IDs keep their leading zeros."""

    path: Path  # for a DataFrame, the name to show in messages
    columns: Mapping[str, Sequence[str]]  # by header name
    row_numbers: Sequence[int]  # as an editor or a spreadsheet displays them
    sheet: str = ""  # the sheet's title, if the workbook has several sheets

    def __len__(self) -> int:
        return len(self.row_numbers)

    @property
    def name(self) -> str:
        """The file path and sheet title, for error messages."""
        return format_table_name(self.path, self.sheet)

    @property
    def short_name(self) -> str:
        """The file name and sheet title without the directory, for reports."""
        return format_table_name(decode_file_name(self.path.name), self.sheet)

    @property
    def column_listing(self) -> str:
        """A sentence that lists the columns, for an error message about a missing column."""
        return f"Its columns are: {', '.join(self.columns)}."

    def describe_row(self, row_index: int) -> str:
        """Return the file, sheet and row number of `row_index`, for an error message."""
        return f"{self.name}, row {self.row_numbers[row_index]}"

    def select_rows(self, row_indices: Sequence[int]) -> Table:
        """Return a table that contains only the rows at `row_indices`."""
        columns = {name: [cells[index] for index in row_indices] for name, cells in self.columns.items()}
        return replace(self, columns=columns, row_numbers=[self.row_numbers[index] for index in row_indices])

    def find_column(self, *names: str) -> str | None:
        """Return the column for the first of `names` that exists, ignoring case, spaces and punctuation, or None."""
        for name in names:
            if name in self.columns:
                return name
            matches = [column for column in self.columns if normalize_name(column) == normalize_name(name)]
            if len(matches) > 1:
                raise DicomAiError(f"{self.name}: columns {' and '.join(matches)} could both be {name}. Rename one.")
            if matches:
                return matches[0]
        return None

    def require_column(self, *names: str) -> str:
        """Return the column that `find_column` finds for `names`. Raise a `DicomAiError` if there is none."""
        column = self.find_column(*names)
        if column is None:
            raise DicomAiError(f"{self.name} has no column {' or '.join(names)}. {self.column_listing}")
        return column

    def parse_column[Value](self, column: str, parse_cell: Callable[[str], Value]) -> list[Value]:
        """Return the result of `parse_cell` for each cell of `column`. It is called once per distinct cell.

        Raises:
            DicomAiError: `parse_cell` raised a `ValueError`. Its message is appended to the row, column and value,
                so it must continue that sentence, as in "is not a side".
        """
        cells = self.columns[column]
        values: dict[str, Value] = {}
        for cell in dict.fromkeys(cells):
            try:
                values[cell] = parse_cell(cell)
            except ValueError as error:
                raise DicomAiError(f"{self.describe_row(cells.index(cell))}: {column} '{cell}' {error}.") from None
        return [values[cell] for cell in cells]

    def parse_numbers(self, column: str) -> list[float]:
        """Return `column` as floats, with NaN for blanks. Decimal commas and percentages are accepted."""
        cells = self.columns[column]
        if re.fullmatch(r"[0-9.]*", "".join(cells)):  # a fast path for machine-written columns, five times as fast
            with suppress(ValueError):
                return [float(cell or "nan") for cell in cells]
        has_decimal_commas = any("," in cell and not _AMBIGUOUS_COMMA_PATTERN.fullmatch(cell) for cell in set(cells))

        def parse_number(cell: str) -> float:
            if is_blank(cell):
                return math.nan
            digits = cell.removesuffix("%").rstrip().replace("−", "-")
            if not _NUMBER_PATTERN.fullmatch(digits):
                raise ValueError("is not a number")
            if "," in digits and not has_decimal_commas:
                raise ValueError("could have a decimal comma or a thousands separator. Write it with neither")
            return float(digits.replace(",", ".")) / (100 if cell.endswith("%") else 1)

        return self.parse_column(column, parse_number)


def parse_dates(table: Table, column: str) -> list[str]:
    """Return the `column` of `table` as YYYY-MM-DD strings, with "" for blanks.

    The order of day and month is inferred from the whole column. A date that stays ambiguous raises a `DicomAiError`.
    """
    date_text_by_cell = {cell: _TIME_SUFFIX_PATTERN.sub("", cell) for cell in set(table.columns[column])}
    candidates_by_text = {text: _parse_date_candidates(text) for text in set(date_text_by_cell.values())}
    order_dependent = [dates for dates in candidates_by_text.values() if dates.keys() & _AMBIGUOUS_DATE_FORMATS]
    valid_formats = {*_UNAMBIGUOUS_DATE_FORMATS, *set(_AMBIGUOUS_DATE_FORMATS).intersection(*order_dependent)}

    def parse_date(cell: str) -> str:
        if is_blank(cell):
            return ""
        candidates = candidates_by_text[date_text_by_cell[cell]]
        dates = {date for date_format, date in candidates.items() if date_format in valid_formats}
        if len(dates) != 1:
            message = "could have the day or the month first" if candidates else "is not a date with a full year"
            raise ValueError(f"{message}. Write dates as YYYY-MM-DD")
        return dates.pop()

    return table.parse_column(column, parse_date)


def is_date_like(cell: str) -> bool:
    """Return whether `cell` could be a date, including a date with a two-digit year."""
    text = _TIME_SUFFIX_PATTERN.sub("", cell)
    return bool(_parse_date_candidates(text) or re.fullmatch(r"\d\d?([-/.])(\d\d?|[A-Za-z]{3})\1\d\d", text))


def decode_file_name(file_name: str) -> str:
    """Return `file_name` with bytes that are not UTF-8 replaced, so that a report can contain it."""
    return os.fsencode(file_name).decode(errors="replace")


def format_table_name(file: Path | str, sheet: str) -> str:
    """Return the name of `file`, followed by the title `sheet` unless that is empty."""
    return f"{file}, sheet '{sheet}'" if sheet else str(file)


def _parse_date_candidates(text: str) -> dict[str, str]:
    """Return the ISO date for each format that can parse `text`."""
    tokens = " ".join(re.findall(r"\d+|[^\W\d]+", _COMPACT_DATE_PATTERN.sub(r"\1 \2 \3", text)))
    date_by_format = {}
    for date_format in (*_UNAMBIGUOUS_DATE_FORMATS, *_AMBIGUOUS_DATE_FORMATS):
        with suppress(ValueError):
            date_by_format[date_format] = datetime.strptime(tokens, date_format).date().isoformat()
            if date_format in _UNAMBIGUOUS_DATE_FORMATS:
                break
    return date_by_format
