"""Reading of human readers' calls and scores from the score and label tables."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np

from dicom_ai.arrays import BoolArray, Float64Array, FloatArray
from dicom_ai.audit.data.cohort import AuditCohort
from dicom_ai.audit.data.scores import fill_exam_values
from dicom_ai.audit.options import AuditOptions
from dicom_ai.errors import DicomAiError
from dicom_ai.labels.parsing import find_sided_columns
from dicom_ai.labels.truth import EXAM, LEFT, RIGHT, SLOT_BY_SIDE
from dicom_ai.tables.cells import is_blank, normalize_name, parse_boolean
from dicom_ai.tables.table import Table

_SIDE_AFFIX = re.compile(r"^(left|right)[\W_]+|[\W_]+(left|right)$", re.IGNORECASE)
_CALL_SYNONYMS = {"recall": "yes", "recalled": "yes", "abnormal": "yes", "norecall": "no", "normal": "no"}
_ARBITRATION = re.compile(r"arbit|consensus|adjudicat|(?<![a-z])arb(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Reader:
    """One reader's call or score for each study."""

    values: FloatArray  # a study array (see `Cases`)
    is_binary: bool  # binary calls do not rank cases, so they get no AUC
    threshold: float | None  # a value >= threshold is a recall; None if unknown

    @property
    def has_read(self) -> BoolArray:
        """The mask of the studies that have a value."""
        return ~np.isnan(self.values[:, EXAM])

    @property
    def recalled(self) -> BoolArray:
        """A study array that is true for recalls."""
        return self.values >= (np.inf if self.threshold is None else self.threshold)


def read_readers(cohort: AuditCohort, patterns: Sequence[str], threshold: float | None) -> dict[str, Reader]:
    """Return the readers in the columns of `cohort` that match `patterns`, in which * is a wildcard.

    A graded score >= `threshold` counts as a recall.
    """
    readers: dict[str, Float64Array] = {}
    for pattern in patterns:
        matches = [(source, name) for source in cohort.sources for name in _match_columns(source.table, pattern)]
        if not matches:
            raise DicomAiError(f"No table has a column {pattern} with a reader's calls or scores.")
        for source, name in matches:
            columns = find_sided_columns(source.table, name)
            _, flat_indices, values = source.locate_cells(
                {side: _parse_reader_column(source.table, column) for side, column in columns.items()}
            )
            max_values = readers.setdefault(name, np.full(len(cohort.sheet.studies) * len(SLOT_BY_SIDE), np.nan))
            np.fmax.at(max_values, flat_indices, values)
    return {name: _create_reader(fill_exam_values(values), threshold) for name, values in readers.items()}


def find_readers(cohort: AuditCohort, options: AuditOptions) -> tuple[dict[str, Reader], list[str]]:
    """Return the readers that `options` names in `cohort`, and a warning for each column that is skipped."""
    patterns = [*options.readers, *filter(None, (options.first_reader, options.second_reader))]
    readers, warnings = read_readers(cohort, patterns, options.reader_threshold), []
    arbitration_names = [name for name in readers if normalize_name(name) == normalize_name(options.arbitration or "")]
    for name in dict.fromkeys([*arbitration_names, *_find_arbitration_columns(readers)]):
        del readers[name]
        warnings.append(f"{name} is taken as arbitration, which sees only chosen exams, and not as a reader.")
    for name, reader in readers.items():
        if not reader.has_read.any():
            warnings.append(f"{name} has no value for any of these studies.")
        elif reader.is_binary and reader.recalled[reader.has_read, EXAM].all():
            raise DicomAiError(f"{name} holds only recalls. A blank means not read, so write no for the exams passed.")
        elif reader.is_binary and reader.threshold is None:
            warnings.append(f"{name} has two values, but no figures: say with `reader_threshold` which is a recall.")
    return readers, warnings


def _find_arbitration_columns(readers: Mapping[str, Reader]) -> list[str]:
    """Return the arbitration columns, identified by name or by having values only after two other readers' reads.

    An arbitrator sees only the hardest exams, so statistics that treat it as a reader would be misleading.
    """

    def is_third_read(name: str) -> bool:
        has_read, others = readers[name].has_read, [reader for other, reader in readers.items() if other != name]
        double_read = sum(reader.has_read.astype(int) for reader in others) == 2
        recalled = np.any([reader.recalled[:, EXAM] for reader in others], axis=0)
        recalled_by_either, recalled_by_neither = double_read & recalled, double_read & ~recalled
        return bool(
            has_read.any()
            and recalled_by_neither.any()
            and recalled_by_either[has_read].mean() >= 0.9
            and has_read[recalled_by_neither].mean() < 0.1
        )

    third_readers = filter(is_third_read, readers if len(readers) > 2 else ())
    return [*filter(_ARBITRATION.search, readers), *third_readers]


def _create_reader(values: FloatArray, threshold: float | None) -> Reader:
    # In a table with a row for each breast or lesion, an exam-level call is repeated in each row.
    left, right = values[:, LEFT], values[:, RIGHT]
    is_per_breast = ((left < right) | (left > right)).any()
    if not is_per_breast:
        values[:, [LEFT, RIGHT]] = np.nan
    distinct_values = set(np.unique(values[~np.isnan(values)]).tolist())
    if distinct_values <= {0, 1}:
        return Reader(values, True, 1)
    if len(distinct_values) == 2:  # binary calls with other codes, such as 1 and 2
        return Reader(values, True, threshold)
    return Reader(values, False, threshold)


def _match_columns(table: Table, pattern: str) -> list[str]:
    if find_sided_columns(table, pattern) and "*" not in pattern:
        return [table.find_column(pattern) or pattern]
    columns = (column for column in table.columns if fnmatchcase(column.casefold(), pattern.casefold()))
    return list(dict.fromkeys(_SIDE_AFFIX.sub("", column) for column in columns))


def _parse_reader_column(table: Table, column: str) -> Float64Array:
    first_cell = next((cell for cell in table.columns[column] if not is_blank(cell)), "")
    if first_cell[:1].isalpha():
        return np.array(
            table.parse_column(column, lambda cell: parse_boolean(_CALL_SYNONYMS.get(normalize_name(cell), cell))),
            float,
        )
    values = np.array(table.parse_numbers(column))
    if "birads" in normalize_name(column) and (values == 0).any():
        raise DicomAiError(
            f"{table.path}: in {column}, 0 is a recall, not the lowest score. Give the calls as yes or no."
        )
    return values
