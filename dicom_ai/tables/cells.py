"""Normalization and parsing of single cells: names, coded values, booleans, IDs and ages."""

import re
import unicodedata
from datetime import datetime, time

TRUE_VALUES = ("1", "yes", "y", "true", "t", "positive", "pos")
FALSE_VALUES = ("0", "no", "n", "false", "f", "negative", "neg")
MAX_AGE_YEARS = 119

_SPREADSHEET_ERRORS = ("#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!")
_BLANK_VALUES = frozenset({"", "-", "na", "n/a", "<na>", "nan", "nat", "null", *_SPREADSHEET_ERRORS})
_AGE_PATTERN = re.compile(r"(?P<operator>>=?|≥)? ?(?P<value>\d{1,5}([.,]\d+)?(e\+0?\d)?) ?(?P<unit>[a-z]*) ?\+?")
_UNITS_PER_YEAR = {**dict.fromkeys(("", "y", "yo", "yr", "yrs", "year", "years"), 1), "m": 12, "w": 52, "d": 365}


def normalize_name(name: str) -> str:
    """Return `name` in lower case, without spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name).casefold()


def normalize_value(cell: str) -> str:
    """Return the coded value `cell` in lower case, without word separators or a trailing ".0".

    Signs and question marks are significant: "-1" and "cancer?" differ from "1" and "cancer".
    """
    return re.sub(r"(?<=\d)[.,]0+$|(?<=[^\W\d])[\s_-]+", "", cell.strip().casefold())


def normalize_id(identifier: str) -> str:
    """Return `identifier` without the parts that spreadsheets alter: letter case, leading zeros and a trailing ".0"."""
    text = identifier.strip().casefold()
    if text.endswith(".0") and text[:-2].isdigit():
        text = text[:-2]
    return text.lstrip("0") or text[:1]


def is_blank(cell: str) -> bool:
    """Return whether `cell` is empty or is a missing-value marker of R, pandas, SQL or a spreadsheet."""
    return cell.casefold() in _BLANK_VALUES


def parse_boolean(cell: str) -> bool | None:
    """Return `cell` as a boolean, or None if it is blank. Raise a `ValueError` for `Table.parse_column` otherwise."""
    if is_blank(cell):
        return None
    if normalize_value(cell) not in (*TRUE_VALUES, *FALSE_VALUES):
        raise ValueError("is neither yes nor no. Write 1 or 0")
    return normalize_value(cell) in TRUE_VALUES


def parse_age(text: str) -> int | None:
    """Return the completed years in `text`, such as "61", "61.5", "061Y", "90+" or ">89".

    Return None for any other text, such as "0", "999" or "50-59".
    """
    match = _AGE_PATTERN.fullmatch(unicodedata.normalize("NFKC", text).strip().casefold())
    if not match or match["unit"] not in _UNITS_PER_YEAR:
        return None
    years = int(float(match["value"].replace(",", ".")) / _UNITS_PER_YEAR[match["unit"]])
    if match["operator"] == ">":
        years += 1
    return years if 0 < years <= MAX_AGE_YEARS else None


def format_cell(value: object) -> str:
    """Return `value`, from a workbook or a DataFrame, as the text that a CSV file would contain."""
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    elif isinstance(value, float) and value.is_integer() and abs(value) < 1e15:  # larger floats have lost digits
        value = int(value)
    return "" if value is None else str(value).strip()
