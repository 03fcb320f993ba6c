"""Reading of CSV files, xlsx workbooks and DataFrames into tables, tolerating the layouts that spreadsheets produce.

The node's receiving process imports this module, so it imports pandas only where a caller may have passed a DataFrame.
"""

import csv
import math
import os
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dicom_ai.errors import DicomAiError, OptionError, require_extra
from dicom_ai.tables.cells import format_cell, is_blank, normalize_name
from dicom_ai.tables.table import Table, format_table_name

if TYPE_CHECKING:
    import pandas as pd

MAX_BYTES = 512 * 2**20  # of a file, and of a workbook's uncompressed content
MAX_CELLS = 50_000_000

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_DELIMITERS = ",;\t|"
_SAMPLE_ROW_COUNT = 50  # the rows from which the delimiter and the header are detected
_BLOCK_ROW_COUNT = 500  # small enough to stay in the CPU cache while the block is transposed
_TOTAL_PATTERN = re.compile(r"(grand )?totals?:?", re.IGNORECASE)
_UNIT_PATTERN = re.compile(r"\(\D+\)|\[\D+\]|years?|yrs?|[cm]m|%", re.IGNORECASE)
# Captures the column, first row and last row. Large sheets need openpyxl's streaming mode, which omits merged ranges.
_MERGED_RANGE_PATTERN = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]{1,3})(\d+):[A-Z]{1,3}(\d+)""")

type TableSource = str | os.PathLike[str] | pd.DataFrame | Table
type _NumberedRow = tuple[int, list[str]]  # the row number that an editor or a spreadsheet displays, and the cells


@dataclass(frozen=True)
class Sheets:
    """The tables of one file or DataFrame."""

    tables: Sequence[Table]  # never empty
    visible_titles: Sequence[str] = ()  # of a workbook's visible sheets, including those that were not read
    hidden_titles: Sequence[str] = ()


def read_table(path: Path) -> Table:
    """Return the UTF-8 CSV file, or the first visible sheet of the workbook, at `path`.

    Title rows, unit rows, totals and empty rows are skipped.
    """
    first_table, *other_tables = read_sheets(path).tables
    header = set(map(normalize_name, first_table.columns))
    for table in other_tables:
        if len(header.intersection(map(normalize_name, table.columns))) >= min(2, len(header)):
            raise DicomAiError(
                f"{path}: the sheets '{first_table.sheet}' and '{table.sheet}' have the same columns. "
                "Put the whole table on the first, and remove the other."
            )
    return first_table


def read_sheets(
    source: TableSource, name: str = "table", encoding: str | None = None, sheet_titles: Sequence[str] = ()
) -> Sheets:
    """Return all tables in `source`.

    Args:
        source: The path of a CSV file or a workbook, a DataFrame, or a table that has been read already.
        name: The name of a DataFrame in error messages.
        encoding: The encoding of a CSV file. None means UTF-8, and that the command has no `encoding` option.
        sheet_titles: The sheets to read. If a workbook has none of them, all its visible sheets are read.
    """
    if isinstance(source, Table):
        return Sheets([source])
    if not isinstance(source, str | os.PathLike):
        return Sheets([_convert_frame(source, name)])
    path = Path(source)
    _check_size(path, path.stat().st_size)
    if path.suffix.lower() in _WORKBOOK_SUFFIXES:
        return _read_workbook(path, sheet_titles)
    return Sheets(_drop_empty_tables(path, [_build_table(path, "", _read_csv_rows(path, encoding))]))


def to_list(argument: Any) -> list[Any]:
    """Return `argument`, which is None, one item or an iterable, as a list. A string or a DataFrame is one item."""
    import pandas as pd  # noqa: PLC0415, see the module docstring

    if argument is None:
        return []
    is_single = isinstance(argument, str | pd.DataFrame) or not isinstance(argument, Iterable)
    return [argument] if is_single else list(argument)


def to_table_sources(argument: Any) -> list[TableSource]:
    """Return `argument`, which is None, one table or several, as a list. The rows of `dicom_ai.score` are one table."""
    import pandas as pd  # noqa: PLC0415, see the module docstring

    if isinstance(argument, pd.Series | Mapping):
        raise OptionError(f"A table is a DataFrame or a file's path, not a {type(argument).__name__}.")
    items = to_list(argument)
    is_row_list = bool(items) and all(isinstance(item, Mapping) for item in items)
    return [pd.DataFrame(items)] if is_row_list else items


def _check_size(path: Path, size_bytes: int) -> None:
    if size_bytes > MAX_BYTES:
        raise DicomAiError(f"{path} holds over {MAX_BYTES // 2**20} MB. Remove the columns that are not needed.")


def _check_header(header: Sequence[str], location: str) -> None:
    if duplicates := [name for name, count in Counter(header).items() if name and count > 1]:
        raise DicomAiError(f"{location}: the header has '{duplicates[0]}' twice. Rename one.")


def _drop_empty_tables(path: Path, tables: Sequence[Table | None]) -> list[Table]:
    non_empty_tables = [table for table in tables if table is not None]
    if not non_empty_tables:
        raise DicomAiError(f"{path} is empty.")
    return non_empty_tables


def _convert_frame(frame: pd.DataFrame, name: str) -> Table:
    """Return `frame` as a table whose rows are numbered from 0. A named index becomes a column."""
    frame = frame.reset_index([level for level in frame.index.names if level and level not in frame.columns])
    header = [str(column).strip() for column in frame.columns]
    _check_header(header, name)
    columns = {column: _format_series(frame.iloc[:, index]) for index, column in enumerate(header)}
    return Table(Path(name), columns, range(len(frame)))


def _format_series(series: pd.Series[Any]) -> list[str]:
    dtype = getattr(series.dtype, "numpy_dtype", series.dtype)  # nullable and Arrow dtypes have `numpy_dtype`
    if dtype == "float32":
        # Convert through the decimal digits: a direct cast would turn 0.7 into 0.69999999, below a threshold of 0.7.
        digits = series.to_numpy("float32", na_value=math.nan).astype(str)
        values = digits.astype(float).tolist()
    else:
        values = series.astype(object).tolist()
    is_missing = series.isna().tolist()
    return ["" if missing else format_cell(value) for value, missing in zip(values, is_missing, strict=True)]


def _build_table(path: Path, sheet: str, rows: Iterable[_NumberedRow]) -> Table | None:
    """Return the table in `rows`, or None if all of them are empty."""
    table_name = format_table_name(path, sheet)
    non_empty_rows = ((row_number, cells) for row_number, cells in rows if any(cells))
    sample = list(islice(non_empty_rows, _SAMPLE_ROW_COUNT))
    if not sample:
        return None
    header_index = _find_header_index([cells for _, cells in sample])
    header_row_number, header = sample[header_index]
    _check_header(header, f"{table_name}, row {header_row_number}")
    sample_body = sample[header_index + 1 :]
    if sample_body and _is_unit_row(sample_body[0][1]):
        sample_body = sample_body[1:]

    row_numbers: list[int] = []
    column_blocks: list[list[tuple[str, ...]]] = []
    pending_rows: list[list[str]] = []
    for row_number, cells in chain(sample_body, non_empty_rows):
        if any(cells[len(header) :]):
            raise DicomAiError(
                f"{table_name}, row {row_number} has more cells than the header in row {header_row_number}. "
                "Name every column, and quote each value that contains the delimiter."
            )
        if len(row_numbers) * len(header) > MAX_CELLS:
            raise DicomAiError(f"{table_name} has over {MAX_CELLS:,} cells. Remove the columns that are not needed.")
        # Concatenated files repeat the header.
        if cells != header and not _TOTAL_PATTERN.fullmatch(next(filter(None, cells))):
            row_numbers.append(row_number)
            pending_rows.append(cells)
        if len(pending_rows) == _BLOCK_ROW_COUNT:
            column_blocks.append(_transpose_rows(pending_rows, len(header)))
            pending_rows = []
    column_blocks.append(_transpose_rows(pending_rows, len(header)))
    columns = {
        name: list(chain.from_iterable(block[index] for block in column_blocks))
        for index, name in enumerate(header)
        if name
    }
    return Table(path, columns, row_numbers, sheet)


def _find_header_index(rows: Sequence[Sequence[str]]) -> int:
    """Return the index of the first row that spans the table's width and is mostly filled, unlike a title row."""
    widths = [max(position for position, cell in enumerate(row, 1) if cell) for row in rows]
    width_counts = Counter(width for width in widths if width > 1) or Counter(widths)
    table_width = max(width_counts, key=lambda width: (width_counts[width], width))
    used_column_count = sum(any(row[index] for row in rows if index < len(row)) for index in range(table_width))
    for index, row in enumerate(rows):
        if widths[index] >= table_width and 2 * sum(map(bool, row)) > used_column_count:
            return index
    return 0


def _is_unit_row(cells: Sequence[str]) -> bool:
    return all(is_blank(cell) or _UNIT_PATTERN.fullmatch(cell) for cell in cells)


def _transpose_rows(rows: Sequence[Sequence[str]], width: int) -> list[tuple[str, ...]]:
    """Return `rows` as at least `width` columns, padded with "". Equal cells share one string, to save memory."""
    interned: dict[str, str] = {}
    columns = [tuple(map(interned.setdefault, cells, cells, strict=True)) for cells in zip_longest(*rows, fillvalue="")]
    return columns + [("",) * len(rows)] * (width - len(columns))


def _read_csv_rows(path: Path, encoding: str | None) -> Iterator[_NumberedRow]:
    row_number = 1
    try:
        with path.open(encoding=encoding or "utf-8", newline="") as file:
            sample = [line.removeprefix("\ufeff") for line in islice(file, _SAMPLE_ROW_COUNT)]
            delimiter = max(_DELIMITERS, key=lambda candidate: _score_delimiter(sample, candidate))
            reader = csv.reader(chain(sample, file), delimiter=delimiter, skipinitialspace=True, strict=True)
            for cells in reader:
                text = "".join(cells)
                yield row_number, list(map(_unescape_cell if "'" in text or "=" in text else str.strip, cells))
                row_number = reader.line_num + 1
    except UnicodeError:
        hint = ", or give its `encoding`, such as cp1252 or utf-16" if encoding else ""
        raise DicomAiError(
            f"{path} is not {(encoding or 'utf-8').upper()} text. Save it as 'CSV UTF-8' or as .xlsx{hint}."
        ) from None
    except LookupError:
        raise OptionError(f"'{encoding}' is not an `encoding`. Try cp1252, latin-1 or utf-16.") from None
    except csv.Error as error:
        raise DicomAiError(f"{path}, row {row_number} is not valid CSV ({error}). Look for a stray quote.") from None


def _score_delimiter(lines: Sequence[str], delimiter: str) -> tuple[int, int]:
    """Return the largest number of `lines` that `delimiter` splits into equally many cells, and that cell count."""
    width_counts = Counter(len(cells) for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    return max(((row_count, width) for width, row_count in width_counts.items() if width > 1), default=(0, 0))


def _unescape_cell(cell: str) -> str:
    """Strip `cell`, and remove the two escapes that mark a spreadsheet cell as text: '007 and ="007"."""
    return re.sub(r"""^'|^="([^"]*)"$""", r"\1", cell).strip() if cell.startswith(("'", "=")) else cell.strip()


def _read_workbook(path: Path, sheet_titles: Sequence[str]) -> Sheets:
    with require_extra("audit"):
        from openpyxl.reader.excel import ExcelReader  # noqa: PLC0415, an optional dependency

    with _convert_workbook_errors(path), path.open("rb") as file:
        with zipfile.ZipFile(file) as archive:
            _check_size(path, sum(member.file_size for member in archive.infolist()))
        reader = ExcelReader(file, read_only=True, data_only=True)
        reader.read()
        member_by_title = {sheet.name: relation.target for sheet, relation in reader.parser.find_sheets()}
        sheets = reader.wb.worksheets
        visible_sheets = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
        requested_sheets = [sheet for sheet in sheets if sheet.title.casefold() in map(str.casefold, sheet_titles)]
        tables = []
        for sheet in requested_sheets or visible_sheets:
            rows = _read_sheet_rows(sheet, reader.archive, member_by_title[sheet.title])
            tables.append(_build_table(path, sheet.title if len(sheets) > 1 else "", rows))
    hidden_titles = [sheet.title for sheet in sheets if sheet not in visible_sheets]
    return Sheets(_drop_empty_tables(path, tables), [sheet.title for sheet in visible_sheets], hidden_titles)


@contextmanager
def _convert_workbook_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, KeyError, IndexError, SyntaxError, ValueError) as error:
        raise DicomAiError(f"{path} is not a readable workbook. Save it as .xlsx with no password.") from error


def _read_sheet_rows(sheet: Any, archive: zipfile.ZipFile, member: str) -> Iterator[_NumberedRow]:
    """Yield the rows of `sheet`. The value of a vertically merged cell is repeated in each row that it spans."""
    from openpyxl.utils import column_index_from_string  # noqa: PLC0415, an optional dependency

    merges_by_first_row = defaultdict(list)
    for letters, first_row, last_row in _MERGED_RANGE_PATTERN.findall(archive.read(member)):
        merges_by_first_row[int(first_row)].append((column_index_from_string(letters.decode()) - 1, int(last_row)))

    sheet.reset_dimensions()  # some programs declare incorrect dimensions
    active_merges: dict[int, tuple[str, int]] = {}  # the value and the last row number, by column index
    for row_number, row in enumerate(sheet.iter_rows(), 1):
        cells = [_format_workbook_cell(cell) for cell in row]
        for column_index, (text, last_row) in active_merges.items():
            if row_number <= last_row and any(cells):
                cells += [""] * (column_index + 1 - len(cells))
                cells[column_index] = text
        for column_index, last_row in merges_by_first_row.pop(row_number, ()):
            if column_index < len(cells):
                active_merges[column_index] = cells[column_index], last_row
        yield row_number, cells


def _format_workbook_cell(cell: Any) -> str:
    text = format_cell(cell.value)
    if cell.data_type == "n" and text.isdigit() and set(cell.number_format) == {"0"}:  # displayed with leading zeros
        return text.zfill(len(cell.number_format))
    return text
