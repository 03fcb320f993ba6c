"""CSV output that is safe to open in a spreadsheet."""

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path

from dicom_ai.io.files import open_atomic

_FORMULA_START = re.compile(r"\s*['=+\-@]")  # includes the apostrophe, so that readers can always strip one
_NEEDS_ESCAPE = re.compile(rf'[,"\r\n]|^(?!-[\d.]+([eE]-?\d+)?$){_FORMULA_START.pattern}')


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    """Write the `columns` of `rows` to `path` atomically. None, NaN and missing keys become empty cells."""
    with open_atomic(path) as file:
        file.write(format_csv_line(columns).encode())
        file.writelines(format_csv_line(row.get(column) for column in columns).encode() for row in rows)


def write_columns(path: Path, columns: Mapping[str, Sequence[str]]) -> None:
    """Write a large table, given as `columns` of text, to `path` atomically. Negative numbers are not escaped."""
    fields = list(map(_escape_column, columns.values()))
    with open_atomic(path) as file:
        file.write(format_csv_line(columns).encode())
        lines = map(",".join, zip(*fields, strict=True))
        while block := list(islice(lines, 10_000)):
            file.write("\n".join([*block, ""]).encode())


def format_csv_line(values: Iterable[object]) -> str:
    """Return `values` as one line of CSV.

    Text that a spreadsheet would evaluate as a formula is prefixed with an apostrophe, which `read_table` strips.
    """

    def escape_value(value: object) -> object:
        if isinstance(value, str) and _FORMULA_START.match(value):
            return f"'{value}"
        return None if isinstance(value, float) and math.isnan(value) else value

    line = io.StringIO()
    csv.writer(line).writerow(map(escape_value, values))
    return line.getvalue().removesuffix("\r\n") + "\n"


def _escape_column(cells: Sequence[str]) -> Sequence[str]:
    """Return `cells` as CSV fields. Most columns need no escaping, which one scan of their joined text detects."""
    text = "".join(cells)
    if not any(character in text for character in ",\"\r\n'=+-@"):
        return cells
    escaped = {cell: format_csv_line([cell])[:-1] for cell in set(cells) if _NEEDS_ESCAPE.search(cell)}
    return [escaped.get(cell, cell) for cell in cells] if escaped else cells
