"""Stratification of the cohort by the values of a column, as in Condon et al."""

import math
import re
import unicodedata
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd

from dicom_ai.arrays import BoolArray, IndexArray
from dicom_ai.audit.data.cohort import AuditCohort, Cases
from dicom_ai.audit.options import AuditOptions
from dicom_ai.errors import DicomAiError, OptionError
from dicom_ai.labels.findings import TIE_SEPARATOR
from dicom_ai.labels.options import LabelOptions
from dicom_ai.labels.parsing import TextArray
from dicom_ai.plurals import pluralize
from dicom_ai.tables import names
from dicom_ai.tables.cells import normalize_name, parse_age
from dicom_ai.tables.names import is_mostly_dates, is_personal_column

_MAX_STRATA = 100
ALL = "all"

_LESION_COLUMNS = (*names.LESION_ATTRIBUTES, names.DETECTION)
_EXAM_COLUMNS = (
    names.AGE,
    ("manufacturer", "vendor"),
    ("device", "machine_id"),
    ("unit",),
    ("software_version",),
    ("synthetic_2d",),
    ("density", "breast_density"),
    ("method",),
)

type BandAssigner = Callable[[str], str | None]  # returns a cell's band; None if it is not a number, such as "50-59"

_NUMBER_PATTERN = re.compile(r"(-?\d+(?:[.,]\d+)?(?:e[+-]?\d+)?) ?(?:mm)?", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Column:
    """A column that defines strata. A case can have several values, such as both a mass and calcifications."""

    name: str
    values: Sequence[str]
    is_lesion_attribute: bool  # if true, normal breasts have no value
    cell_codes: IndexArray  # a study array of indices into the distinct cell texts
    membership: BoolArray  # shape (value, distinct cell text)

    def find_members(self, cases: Cases) -> dict[str, BoolArray]:
        """Return, for each value, the mask of the `cases` that have it."""
        codes = self.cell_codes[cases.indices]
        return {value: has_value[codes] for value, has_value in zip(self.values, self.membership, strict=True)}

    def find_recorded_cases(self, cases: Cases) -> BoolArray:
        """Return the mask of the `cases` that have any value."""
        return np.asarray(self.membership.any(axis=0))[self.cell_codes[cases.indices]]


@dataclass(frozen=True, eq=False)
class Stratum:
    """The cases with one `value` of `column`, or all cases if `column` is None."""

    column: Column | None = None
    value: str = ""

    @property
    def name(self) -> str:
        """The name in the CSV files, such as "finding=mass", or ALL for the whole cohort."""
        return f"{self.column.name}={self.value}" if self.column else ALL

    def find_members(self, cases: Cases) -> BoolArray:
        """Return the mask of the `cases` in this stratum."""
        return self.column.find_members(cases)[self.value] if self.column else np.ones_like(cases.positive)


@dataclass(frozen=True, eq=False)
class Contrast:
    """The cancers of one stratum against the non-cancers of another."""

    cancers: Stratum
    non_cancers: Stratum

    @property
    def name(self) -> str:
        """The name in the syntax of the `compare` option."""
        return f"{self.cancers.name} vs {self.non_cancers.name}"


class Strata:
    """The standard columns of Condon et al. that the tables have, and the columns and contrasts in `options`."""

    def __init__(self, cohort: AuditCohort, options: AuditOptions, label_options: LabelOptions) -> None:
        self._cohort = cohort
        self._id_columns = {normalize_name(name) for name in (label_options.patient, label_options.study) if name}
        edges_by_column = dict(map(_parse_bands, options.bands))
        self._edges = {normalize_name(name): edges for name, edges in edges_by_column.items()}
        self._columns: dict[str, Column] = {}
        self.warnings: list[str] = []
        for aliases in (*_EXAM_COLUMNS, *_LESION_COLUMNS):
            if match := cohort.find_column(*aliases):
                self._add_standard_column(self._encode_column(*match))
        for name in (*options.by, *edges_by_column):
            self._columns[normalize_name(name)] = self._load_requested_column(name)
        contrasts = [*self._build_calcification_contrasts(), *map(self._parse_contrast, options.compare)]
        self.contrasts = list({contrast.name: contrast for contrast in contrasts}.values())

    @property
    def columns(self) -> list[Column]:
        """The columns that define strata, in the order of the report."""
        return list(self._columns.values())

    def _add_standard_column(self, column: Column) -> None:
        if len(column.values) > _MAX_STRATA:
            self.warnings.append(f"{column.name} gives no subgroups, as it has {len(column.values):,} values.")
        elif column.values:
            self._columns[normalize_name(column.name)] = column

    def _build_calcification_contrasts(self) -> list[Contrast]:
        """Return contrasts of malignant against benign calcifications, as in the paper, if there are benign ones."""
        cases = self._cohort.cases[0]
        return [
            Contrast(Stratum(column, value), Stratum(column, value))
            for column in self.columns
            if _is_alias(column.name, names.FINDING)
            for value, members in column.find_members(cases).items()
            if re.fullmatch(r"(micro)?calc[a-z]*", normalize_name(value)) and (members & ~cases.positive).any()
        ]

    def _load_requested_column(self, name: str) -> Column:
        """Return the column `name`. Its values appear in the report, so raise if they could identify a patient."""
        privacy_error = DicomAiError(f"{name} identifies patients, so the report cannot have a stratum for each.")
        if is_personal_column(name) or normalize_name(name) in self._id_columns:
            raise privacy_error
        if normalize_name(name) in self._columns:
            return self._columns[normalize_name(name)]
        if not (match := self._cohort.find_column(name)):
            columns = dict.fromkeys(column for source in self._cohort.sources for column in source.table.columns)
            raise DicomAiError(f"No table has a column {name}. The columns are: {', '.join(columns)}.")
        column, cases = self._encode_column(*match), self._cohort.cases[0]
        if not column.values:
            self.warnings.append(f"{column.name} gives no subgroups, as no analysed study has a value.")
        if is_mostly_dates(column.values):
            raise privacy_error
        # A registry may list only the cancers, so count only the patients who have a value.
        patient_count = len(np.unique(cases.patients[column.find_recorded_cases(cases)]))
        max_value_count = min(_MAX_STRATA, max(patient_count // 2, 2))
        if len(column.values) > max_value_count:
            raise DicomAiError(
                f"{name} has {len(column.values):,} values among {pluralize(patient_count, 'patient')}, which could "
                f"identify them. Group them into {max_value_count} strata or fewer; for numbers, use `bands`."
            )
        return column

    def _parse_contrast(self, text: str) -> Contrast:
        if len(parts := text.split(" vs ")) != 2:
            raise OptionError(f"`compare` '{text}' must read 'COLUMN=VALUE vs COLUMN=VALUE'; either side may be 'all'.")
        return Contrast(*map(self._parse_stratum, parts))

    def _parse_stratum(self, text: str) -> Stratum:
        if text.strip() == ALL:
            return Stratum()
        name, _, value = map(str.strip, text.partition("="))
        column = self._load_requested_column(name)
        for candidate in column.values:
            if _normalize_value(candidate) == _normalize_value(value):
                return Stratum(column, candidate)
        raise DicomAiError(f"{column.name} has no value '{value}'. Its values are: {', '.join(column.values)}.")

    def _encode_column(self, name: str, cells: TextArray) -> Column:
        analysed = np.zeros(len(cells), bool)
        for cases in self._cohort.cancer_cases:
            analysed[cases.studies] = True
        codes, distinct_cells = pd.factorize(np.where(analysed[:, None], cells, "").ravel())
        band_names, assign_band = self._select_bands(name, list(distinct_cells))
        parts = [[band] if (band := assign_band(cell)) else cell.split(TIE_SEPARATOR) for cell in distinct_cells]
        observed_values = {part for cell_parts in parts for part in cell_parts if part.strip()}
        display_values: dict[str, str] = {}  # the first spelling of each normalised value
        for part in (
            *(band for band in band_names if band in observed_values),
            *sorted(observed_values, key=_get_natural_sort_key),
        ):
            display_values.setdefault(_normalize_value(part), " ".join(unicodedata.normalize("NFC", part).split()))
        is_lesion_attribute = any(_is_alias(name, aliases) for aliases in _LESION_COLUMNS)
        return Column(
            name,
            list(display_values.values()),
            is_lesion_attribute,
            codes.reshape(cells.shape),
            _build_membership_matrix(display_values, parts),
        )

    def _select_bands(self, name: str, cells: Sequence[str]) -> tuple[list[str], BandAssigner]:
        """Return the user's bands for the column `name`, or else the paper's bands for ages and sizes."""
        if _is_alias(name, names.AGE):
            return _create_bands(self._edges.get(normalize_name(name), [50]), _parse_age_years)
        if normalize_name(name) in self._edges:
            return _create_bands(self._edges[normalize_name(name)], _parse_largest_number)
        # With no unit in its name, a column whose values never exceed 15 may be in centimetres.
        is_millimetres = normalize_name(name).endswith("mm") or any(_parse_largest_number(cell) > 15 for cell in cells)
        if _is_alias(name, names.SIZE) and is_millimetres:
            return _create_lesion_size_bands()
        return [], lambda _: None


def _build_membership_matrix(spellings: Mapping[str, str], parts: Sequence[Sequence[str]]) -> BoolArray:
    """Return which distinct cells contain each value. Values beyond _MAX_STRATA share the last row."""
    row_indices = {spelling: min(row, _MAX_STRATA) for row, spelling in enumerate(spellings)}
    membership = np.zeros((min(len(spellings), _MAX_STRATA + 1), len(parts)), bool)
    for cell_index, cell_parts in enumerate(parts):
        membership[[row_indices[_normalize_value(part)] for part in cell_parts if part.strip()], cell_index] = True
    return membership


def _normalize_value(value: str) -> str:
    """Return `value` with its letter case, whitespace and Unicode form normalised."""
    return " ".join(unicodedata.normalize("NFKC", value).casefold().split())


def _get_natural_sort_key(text: str) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", text.casefold())] + [text]


def _is_alias(name: str, aliases: Sequence[str]) -> bool:
    return normalize_name(name) in map(normalize_name, aliases)


def _parse_bands(text: str) -> tuple[str, list[float]]:
    """Return the column name and the band edges in `text`, such as 'age=50,60,70'."""
    column, _, edge_text = text.rpartition("=")
    edges = [_parse_largest_number(edge.strip()) for edge in edge_text.split(",")]
    if not column.strip() or any(map(math.isnan, edges)) or sorted(set(edges)) != edges:
        raise OptionError(f"`bands` '{text}' must name a column and rising edges, as in age=50,60,70.")
    return column.strip(), edges


def _create_bands(edges: Sequence[float], parse_value: Callable[[str], float]) -> tuple[list[str], BandAssigner]:
    """Return the band names for `edges`, and a function that assigns a cell to a band using `parse_value`.

    A value on an edge belongs to the band above it.
    """
    inner_bands = (f"{low:g} to under {high:g}" for low, high in pairwise(edges))
    bands = [f"under {edges[0]:g}", *inner_bands, f"{edges[-1]:g} or over"]
    return bands, lambda cell: None if math.isnan(value := parse_value(cell)) else bands[bisect_right(edges, value)]


def _create_lesion_size_bands() -> tuple[list[str], BandAssigner]:
    """Return the lesion size bands of Condon et al. and their assigner. A lesion of exactly 15 mm counts as small."""
    bands = ["up to 15 mm", "over 15 mm"]
    return bands, lambda cell: None if math.isnan(size_mm := _parse_largest_number(cell)) else bands[size_mm > 15]


def _parse_largest_number(cell: str) -> float:
    """Return the number in `cell`, or the largest of several lesions' numbers. NaN if it contains anything else."""
    matches = [_NUMBER_PATTERN.fullmatch(part) for part in unicodedata.normalize("NFKC", cell).split(TIE_SEPARATOR)]
    numbers = [float(match[1].replace(",", ".")) for match in matches if match]
    return max(numbers) if len(numbers) == len(matches) else math.nan


def _parse_age_years(cell: str) -> float:
    """Return the age in `cell` in years, or NaN if it contains none."""
    return parse_age(cell) or math.nan
