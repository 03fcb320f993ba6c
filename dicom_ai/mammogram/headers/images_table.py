"""The images table, which accompanies a research export and gives the side and view of each file."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from pydicom import Dataset

from dicom_ai.errors import DicomAiError, UnusableImageError
from dicom_ai.mammogram.headers.attributes import get_text, normalize_term
from dicom_ai.mammogram.headers.eligibility import (
    build_nonstandard_view_error,
    get_declared_projection,
    get_declared_side,
    parse_side,
    parse_view,
)
from dicom_ai.mammogram.headers.parsing import translate_parse_errors
from dicom_ai.mammogram.views import Side
from dicom_ai.tables import names
from dicom_ai.tables.cells import is_blank, normalize_name, parse_age, parse_boolean
from dicom_ai.tables.reading import read_table
from dicom_ai.tables.table import Table, parse_dates

type _PathParts = tuple[str, ...]

# Roboflow, from which many public collections are exported, renames 1.png to 1_png.rf.<hash>.jpg.
_RASTER_SUFFIX = re.compile(r"(_[a-z]{3,4}\.rf\.[0-9a-f]{32})?\.(png|jpe?g|pgm)$", re.IGNORECASE)
_PIXEL_SPACING_COLUMNS = ("pixel_spacing_mm", "pixel_spacing", "imager_pixel_spacing")
_POLARITY_COLUMNS = ("polarity", "photometric_interpretation")
_IS_INVERTED_BY_POLARITY = {"monochrome1": True, "inverted": True, "monochrome2": False, "normal": False}
_MIN_PITCH_MM, _MAX_PITCH_MM = 0.01, 5


@dataclass(frozen=True)
class ImageRow:
    """The table's values for one file. An empty field means that the value is unknown."""

    side: Side | None = None
    view: str = ""
    patient_id: str = ""
    study_id: str = ""
    age_years: int | None = None
    implant: bool = False

    def matches_per_image_id(self, image_id: str) -> bool:
        """Return whether `image_id` is this row's patient id followed by a view, as in Mass-Test_P_00016_LEFT_CC.

        CBIS-DDSM uses such a PatientID to store each image as a separate patient and study.
        """
        pattern = rf"(.*_)?{re.escape(self.patient_id)}_(LEFT|RIGHT)_(CC|MLO)(\.dcm)?"
        return bool(self.patient_id and re.fullmatch(pattern, image_id))


@dataclass(frozen=True)
class RasterRow(ImageRow):
    """The table's values for a PNG, JPEG or PGM file, including those that only a DICOM header would provide.

    Cohorts hash the `repr` of a row, so a new field in `ImageRow` would invalidate their prepared files.
    """

    study_date: str = ""  # YYYYMMDD
    pitch_mm: tuple[float, float] | None = None  # row spacing and column spacing
    inverted: bool | None = None  # whether air is white


def has_raster_suffix(path: Path) -> bool:
    """Return whether `path` is named as a PNG, JPEG or PGM file."""
    return _RASTER_SUFFIX.search(path.name) is not None


def match_rows(path: Path, patient_ids: Mapping[Path, str], raster_files: Sequence[Path] = ()) -> dict[Path, ImageRow]:
    """Return the row of each file that is listed in the table at `path`. A raster file gets a `RasterRow`.

    A row matches a file by a suffix of its path. The patient id disambiguates files with the same name.

    Args:
        path: The images table.
        patient_ids: Every DICOM file, with the PatientID in its header or "".
        raster_files: Every raster file. One that matches the row of a DICOM file is a preview, and is omitted.
    """
    table = read_table(path)
    matcher = _RowMatcher(table, path.parent)
    dicom_indices = {file: matcher.match_dicom_file(file, patient_id) for file, patient_id in patient_ids.items()}
    matches = matcher.assign_rows(dicom_indices, matcher.rows)
    raster_indices = matcher.match_raster_files(raster_files, set(chain.from_iterable(dicom_indices.values())))
    if raster_indices:  # otherwise the raster columns are not parsed, so that their cells cannot raise
        matches |= matcher.assign_rows(raster_indices, _read_raster_rows(table, matcher.rows))
    if not matches and (example := next(chain(patient_ids, raster_files), None)):
        raise DicomAiError(f"{path}: column {matcher.column} matches none of the files, such as {example}.")
    return matches


class _RowMatcher:
    """An index of a table's rows by the file that they name."""

    def __init__(self, table: Table, table_directory: Path) -> None:
        self._table = table
        self.column = table.require_column(*names.FILE, *names.IMAGE)
        self.rows = _read_rows(table)
        self._patient_ids = {row.patient_id for row in self.rows} - {""}
        self._indices_by_name: defaultdict[_PathParts, defaultdict[str, list[int]]] = defaultdict(
            lambda: defaultdict(list)
        )
        self._indices_by_joined_ids: defaultdict[_PathParts, list[int]] = defaultdict(list)
        for index, (cell, row) in enumerate(zip(table.columns[self.column], self.rows, strict=True)):
            name = _strip_decimal_zero(cell).replace("\\", "/")
            parts = _split_path(table_directory / name if name.startswith("..") else name)
            self._indices_by_name[parts][row.patient_id].append(index)
            if row.patient_id and len(parts) == 1:  # PNG exports of RSNA's images are named <patient>_<image>
                self._indices_by_joined_ids[(_normalize_file_name(f"{row.patient_id}_{parts[0]}"),)].append(index)

    def match_dicom_file(self, file: Path, patient_id: str) -> list[int]:
        """Return the indices of the rows that match `file`, whose header has `patient_id`."""
        name = self._find_name(_split_path(file.absolute()))
        return self._get_indices(name, patient_id, file.absolute().parent.name)

    def match_raster_files(self, files: Sequence[Path], dicom_indices: Set[int]) -> dict[Path, list[int]]:
        """Return the row indices of each listed file in `files`, unless one of them is in `dicom_indices`."""
        matches: dict[Path, list[int]] = {}
        file_by_rejected_index: dict[int, Path] = {}
        for file in files:
            full_path = file.absolute()
            stem_parts = _split_path(_RASTER_SUFFIX.sub("", str(full_path)))
            name = max(self._find_name(_split_path(full_path)), self._find_name(stem_parts), key=len)
            # The directory is evidence of the patient only if the row does not name it: it may be a class label.
            indices = self._get_indices(name, full_path.parent.name if len(name) == 1 else "")
            if name and not indices:
                file_by_rejected_index[self._get_indices(name)[0]] = file
            indices = indices or self._indices_by_joined_ids.get(stem_parts[-1:], [])
            if indices and dicom_indices.isdisjoint(indices):
                matches[file] = indices
        if unmatched := file_by_rejected_index.keys() - dicom_indices - set(chain.from_iterable(matches.values())):
            raise DicomAiError(
                f"{self._table.describe_row(min(unmatched))} matches {file_by_rejected_index[min(unmatched)]}, whose "
                f"directory has another patient's id. Give enough of the path in {self.column} to identify the file."
            )
        return matches

    def assign_rows(self, indices_by_file: Mapping[Path, list[int]], rows: Sequence[ImageRow]) -> dict[Path, ImageRow]:
        """Return the entry of `rows` for each matched file in `indices_by_file`. Raise if a match is ambiguous."""
        table, file_by_index = self._table, dict[int, Path]()
        for file, indices in indices_by_file.items():
            if conflicts := [index for index in indices if rows[index] != rows[indices[0]]]:
                raise DicomAiError(
                    f"{table.describe_row(indices[0])} and row {table.row_numbers[conflicts[0]]} differ, and both "
                    f"match {file}. Give each file one row, with enough of its path in {self.column} to identify it."
                )
            if indices and file_by_index.setdefault(indices[0], file) != file:
                raise DicomAiError(
                    f"{table.describe_row(indices[0])} matches both {file_by_index[indices[0]]} and {file}. "
                    f"Give enough of the path in {self.column} to identify one file."
                )
        return {file: rows[index] for index, file in file_by_index.items()}

    def _find_name(self, parts: _PathParts) -> _PathParts:
        """Return the longest suffix of `parts` that a row names, or () if there is none."""
        suffixes = (parts[start:] for start in range(len(parts)))
        return next((suffix for suffix in suffixes if suffix in self._indices_by_name), ())

    def _get_indices(self, name: _PathParts, *patient_ids: str) -> list[int]:
        """Return the rows with `name`. If the table has one of `patient_ids`, other patients' rows are omitted."""
        indices_by_patient = self._indices_by_name[name] if name else dict[str, list[int]]()
        if patient_id := next(filter(self._patient_ids.__contains__, patient_ids), None):
            return indices_by_patient.get(patient_id, []) + indices_by_patient.get("", [])
        return list(chain.from_iterable(indices_by_patient.values()))


def complete_header(header: Dataset, row: ImageRow) -> None:
    """Set the attributes that `header` lacks from `row`.

    Raises:
        UnusableImageError: If `header` and `row` disagree on the side or the view.
    """
    row_values = {
        "PatientID": row.patient_id,
        "PatientAge": f"{row.age_years:03}Y" if row.age_years else "",
        "ImageLaterality": str(row.side or ""),
    }
    side = get_declared_side(header)
    with translate_parse_errors():
        if row.matches_per_image_id(get_text(header, "PatientID")):
            header.PatientID = header.PatientName = ""
        for keyword, value in row_values.items():
            if value and not get_text(header, keyword):
                setattr(header, keyword, value)
    if row.implant:
        header.BreastImplantPresent = "YES"
    if side and row.side not in (None, side):
        raise UnusableImageError("the table and the header name different sides")
    if row.view:
        projection = parse_view(row.view).projection
        if projection is None:
            raise build_nonstandard_view_error(row.view)
        if get_declared_projection(header) not in (None, projection):
            raise UnusableImageError("the table and the header name different views")
        header.ViewPosition = str(projection)


def parse_pixel_spacing(cell: str) -> tuple[float, float] | None:
    """Return the row spacing and the column spacing in `cell`, which has one or two numbers, or None if it is blank.

    Raises:
        ValueError: For `Table.parse_column`, if `cell` is not a plausible spacing in millimetres.
    """
    if is_blank(cell):
        return None
    text = cell if "." in cell else cell.replace(",", ".")  # a decimal comma
    with suppress(ValueError):
        values = [float(value) for value in re.findall(r"[^\s\\,;'\[\]()]+", text)]
        if len(values) in (1, 2) and all(_MIN_PITCH_MM <= value <= _MAX_PITCH_MM for value in values):
            return values[0], values[-1]
    raise ValueError(f"is not a pixel spacing. Write one or two numbers from {_MIN_PITCH_MM} to {_MAX_PITCH_MM}, in mm")


def parse_polarity(cell: str) -> bool | None:
    """Return whether the polarity in `cell` is inverted, with white air, or None if `cell` is blank.

    Raises:
        ValueError: For `Table.parse_column`, if `cell` is not a polarity.
    """
    if not is_blank(cell) and normalize_name(cell) not in _IS_INVERTED_BY_POLARITY:
        raise ValueError("is not a polarity. Write MONOCHROME2 if air is black, or MONOCHROME1 if air is white")
    return _IS_INVERTED_BY_POLARITY.get(normalize_name(cell))


def _split_path(path: Path | str) -> _PathParts:
    """Return the case-folded parts of `path` without a DICOM suffix. Other suffixes remain, as names may be UIDs."""
    name = re.sub(r"\.(dcm|dicom|ima)$", "", _normalize_file_name(os.path.normpath(path)))
    return Path(name).parts if name != "." else ()


def _normalize_file_name(name: str) -> str:
    """Return `name` case-folded and in NFC. macOS decomposes the accents in file names, unlike a table's editor."""
    return unicodedata.normalize("NFC", name.casefold())


def _read_rows(table: Table) -> list[ImageRow]:
    def get_cells(*column_names: str) -> list[str]:
        column = table.find_column(*column_names)
        if column is None:
            return [""] * len(table)
        return ["" if is_blank(cell) else _strip_decimal_zero(cell) for cell in table.columns[column]]

    views = table.parse_column(
        table.require_column(*names.VIEW), lambda cell: "" if is_blank(cell) else normalize_term(cell)
    )
    side_column, implant_column = table.find_column(*names.SIDE), table.find_column(*names.IMPLANT)
    sides: list[Side | None] = table.parse_column(side_column, _parse_side_cell) if side_column else [None] * len(table)
    for index, view in enumerate(views):
        view_side = parse_view(view).side
        if view_side and sides[index] not in (None, view_side):
            raise DicomAiError(f"{table.describe_row(index)} names both the left and the right side.")
        sides[index] = sides[index] or view_side
    ages = map(parse_age, get_cells(*names.AGE))
    implants = map(bool, table.parse_column(implant_column, parse_boolean)) if implant_column else [False] * len(table)
    patients, studies = get_cells(*names.PATIENT), get_cells(*names.STUDY, *names.ACCESSION)
    return [
        ImageRow(side=side, view=view, patient_id=patient, study_id=study, age_years=age, implant=implant)
        for side, view, patient, study, age, implant in zip(
            sides, views, patients, studies, ages, implants, strict=True
        )
    ]


def _read_raster_rows(table: Table, rows: Sequence[ImageRow]) -> list[RasterRow]:
    """Return `rows` with the values of the columns of `table` that apply only to raster files."""
    date_column = table.find_column(*names.DATE)
    spacing_column, polarity_column = table.find_column(*_PIXEL_SPACING_COLUMNS), table.find_column(*_POLARITY_COLUMNS)
    dates = parse_dates(table, date_column) if date_column else [""] * len(table)
    pitches = table.parse_column(spacing_column, parse_pixel_spacing) if spacing_column else [None] * len(table)
    polarities = table.parse_column(polarity_column, parse_polarity) if polarity_column else [None] * len(table)
    return [
        RasterRow(**vars(row), study_date=study_date.replace("-", ""), pitch_mm=pitch_mm, inverted=inverted)
        for row, study_date, pitch_mm, inverted in zip(rows, dates, pitches, polarities, strict=True)
    ]


def _strip_decimal_zero(cell: str) -> str:
    """Return `cell` without a trailing ".0". pandas writes 7 as 7.0 in a column that has a missing value."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", cell)


def _parse_side_cell(cell: str) -> Side | None:
    side = parse_side(normalize_term(cell))
    if side is None and not is_blank(cell):
        raise ValueError("is not a side. Write L or R")
    return side
