"""Reading score tables, written by dicom-ai or by another program. The audit and the monitor both use this module."""

import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from dicom_ai.analyser.analysis import VerdictStatus
from dicom_ai.arrays import BoolArray, Float64Array
from dicom_ai.errors import DicomAiError, OptionError
from dicom_ai.inference.migration import migrate_tables
from dicom_ai.labels.parsing import find_sided_columns
from dicom_ai.mammogram.views import Side
from dicom_ai.models.alignment import get_unit_name
from dicom_ai.models.bundle import find_bundle
from dicom_ai.models.manifest import ModelRef
from dicom_ai.models.method import Method
from dicom_ai.models.preprocessing_version import PREPROCESSING_VERSION_COLUMN, format_preprocessing_versions
from dicom_ai.outputs import OutputSpec
from dicom_ai.tables import names
from dicom_ai.tables.cells import is_blank, normalize_name
from dicom_ai.tables.table import Table

ALIGNED_COLUMN = "aligned"  # the exam's malignant score on the site's scale
NO_PREPROCESSING_VERSION = 0  # of a row from another program


class ScoreColumns(NamedTuple):
    """The columns of a table that hold one score."""

    name: str
    finding: Literal["malignant", "benign"]
    by_side: dict[Side | None, str]  # None is the key of the column that names no side


@dataclass(frozen=True, eq=False)
class ScoreTable:
    """A table of scores in the current format. Create it with `read_score_tables`."""

    table: Table
    has_settings_hash: bool  # whether its model hashes are known to cover the device settings

    def __len__(self) -> int:
        return len(self.table)

    @property
    def is_native(self) -> bool:
        """Whether dicom-ai wrote this table."""
        return self.table.find_column("model_hash") is not None

    @cached_property
    def models(self) -> list[ModelRef]:
        """Each row's model. A row from another program has empty hashes, and may have an empty name."""
        keys = list(zip(*map(self.read_texts, ("model", "model_hash", "weights_hash")), strict=True))
        models = {key: ModelRef(*key) for key in set(keys)}
        return [models[key] for key in keys]

    @cached_property
    def preprocessing_versions(self) -> list[int]:
        """Each row's preprocessing version, or `NO_PREPROCESSING_VERSION` for a row from another program."""
        column = self.table.find_column(PREPROCESSING_VERSION_COLUMN) if self.is_native else None
        return self.table.parse_column(column, _parse_version) if column else [NO_PREPROCESSING_VERSION] * len(self)

    @cached_property
    def one_image_mask(self) -> BoolArray:
        """Which rows a four-view model scored with its one-image network, which has its own scale."""
        return np.array([method == Method.ONE_IMAGE for method in self.read_texts("method")], bool)

    def select_rows(self, row_indices: Sequence[int]) -> ScoreTable:
        """Return a table with only the rows at `row_indices`."""
        return replace(self, table=self.table.select_rows(row_indices))

    def match_preprocessing_versions(self, versions: Collection[int]) -> BoolArray:
        """Return the mask of the rows that have one of `versions` or no version. Empty `versions` matches every row."""
        return np.isin(self.preprocessing_versions, [NO_PREPROCESSING_VERSION, *versions]) | (not versions)

    def select_malignancy_models(self) -> ScoreTable:
        """Return the table without the rows of models that analysed exams but never gave a malignant score.

        Those rows have no score, and would otherwise count as exams that a cancer model failed to analyse.
        """
        verdicts = self.read_texts("verdict")
        if not self.is_native or VerdictStatus.NOT_ASSESSED not in verdicts:
            return self
        rows = list(zip(self.models, verdicts, self.read_texts("malignant"), strict=True))
        excluded_models = {model for model, verdict, _ in rows if verdict == VerdictStatus.NOT_ASSESSED}
        excluded_models -= {model for model, _, malignant in rows if malignant}
        return self.select_rows([index for index, model in enumerate(self.models) if model not in excluded_models])

    def find_score_columns(
        self, score_names: Sequence[str] = (), label: str | None = None, output_specs: Iterable[OutputSpec] = ()
    ) -> list[ScoreColumns]:
        """Return the columns of each score in this table, followed by its benign and aligned scores, or an empty list.

        Args:
            score_names: The scores that the user named, which may be columns that the user added to a native table. By
                default, the first conventional name that the table has is used. A native table prefers `malignant`.
            label: The column of labels, which is never the default score.
            output_specs: The outputs of any models in the table that are not installed.

        Raises:
            DicomAiError: A name refers to a model's output other than its malignant and benign scores.
        """
        default_names = ("malignant", *names.SCORE) if self.is_native else names.SCORE
        candidates = (name for name in default_names if normalize_name(name) != normalize_name(label or ""))
        selected_names = score_names or next(
            ([name] for name in candidates if find_sided_columns(self.table, name)), []
        )
        columns = {name: by_side for name in selected_names if (by_side := find_sided_columns(self.table, name))}
        output_columns = self._list_output_columns(output_specs) if score_names and self.is_native else set()
        for name, by_side in columns.items():
            if not output_columns.isdisjoint(map(normalize_name, by_side.values())):
                raise DicomAiError(
                    f"`score` is '{name}', but in {self.table.name} that is a model's output. Of a model's outputs, "
                    "only its malignant columns are scores for cancer."
                )
        if "malignant" in columns:
            columns["benign"] = find_sided_columns(self.table, "benign")
        if columns and (not score_names or "malignant" in columns):
            columns[ALIGNED_COLUMN] = find_sided_columns(self.table, ALIGNED_COLUMN)
        return [
            ScoreColumns(name, "benign" if name == "benign" else "malignant", by_side)
            for name, by_side in columns.items()
            if by_side
        ]

    def read_row_scores(self, columns: ScoreColumns) -> Float64Array:
        """Return each row's score from `columns`: the column without a side if it exists, or else the higher side."""
        selected_columns = [columns.by_side[None]] if None in columns.by_side else columns.by_side.values()
        return np.asarray(np.fmax.reduce([self.table.parse_numbers(column) for column in selected_columns]), np.float64)

    def read_units(self, default_unit: str) -> list[str]:
        """Return the name of each row's unit, or `default_unit` for all rows if the table has no column of units."""
        if not self.table.find_column(*names.UNIT):
            return [default_unit] * len(self)
        return list(map(get_unit_name, self.read_texts(*names.UNIT), self.read_texts("device"), strict=True))

    def read_texts(self, *column_names: str) -> list[str]:
        """Return the first of `column_names` that exists, with "" for blank cells, or all "" if none exists."""
        column = self.table.find_column(*column_names)
        return (
            self.table.parse_column(column, lambda cell: "" if is_blank(cell) else cell) if column else [""] * len(self)
        )

    def read_numbers(self, column_name: str) -> Float64Array:
        """Return the column `column_name`, with NaN for blank cells, or all NaN if it does not exist."""
        column = self.table.find_column(column_name)
        return np.array(self.table.parse_numbers(column)) if column else np.full(len(self), np.nan)

    def _list_output_columns(self, output_specs: Iterable[OutputSpec]) -> set[str]:
        """Return the normalized non-standard columns of `output_specs` and of this table's installed models."""
        specs = list(output_specs)
        for name in {model.name for model in self.models if model.model_hash}:
            with suppress(DicomAiError):
                specs += find_bundle(name).manifest.output_specs
        return {normalize_name(column) for spec in specs for column in spec.columns}


def read_score_tables(tables: Iterable[Table]) -> list[ScoreTable]:
    """Return `tables` as score tables. Pass all tables of a run together, so that their models are matched."""
    return [ScoreTable(table, has_settings_hash) for table, has_settings_hash in migrate_tables(list(tables))]


def validate_preprocessing_versions(tables: Sequence[ScoreTable], versions: Collection[int]) -> None:
    """Raise OptionError unless each of `versions`, which the user selected, occurs in `tables`."""
    available = {version for table in tables for version in table.preprocessing_versions} - {NO_PREPROCESSING_VERSION}
    for version in versions:
        if version not in available:
            description = format_preprocessing_versions(available) if available else "no preprocessing version"
            raise OptionError(f"`preprocessing_version` is {version!r}, but these scores have {description}.")


def _parse_version(cell: str) -> int:
    if is_blank(cell):
        return NO_PREPROCESSING_VERSION
    # pandas writes 3.0 in an integer column that has empty cells.
    if not (match := re.fullmatch(r"([1-9][0-9]{0,3})(?:[.,]0*)?", cell)):
        raise ValueError("is not an integer from 1 to 9999")
    return int(match[1])
