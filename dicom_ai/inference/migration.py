"""Support for score tables that earlier releases wrote. Tables are converted in memory, and files are not changed."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from dicom_ai.models.preprocessing_version import (
    PREPROCESSING_VERSION_COLUMN,
    RELEASE_0_1_PREPROCESSING_VERSION,
    RELEASE_0_2_PREPROCESSING_VERSION,
)
from dicom_ai.outputs import STANDARD_COLUMNS
from dicom_ai.tables.cells import is_blank
from dicom_ai.tables.table import Table

_MIN_COLUMN_COUNT = STANDARD_COLUMNS.index("notice") + 1  # the header of release 0.1 ends there


class MigratedTable(NamedTuple):
    """A table in which every row that has a `model_hash` also has a `weights_hash` and a `preprocessing_version`."""

    table: Table
    has_settings_hash: bool  # whether any row's `model_hash` is known to cover the device settings


def migrate_tables(tables: Sequence[Table]) -> list[MigratedTable]:
    """Return `tables` with both hashes in the rows of release 0.1, whose `model_hash` covers only the weights.

    Such a row takes the model hash of the later rows with the same model name and weights, if these all agree. The rows
    from before and after an upgrade therefore have one model, and differ only in their preprocessing version, which is
    inferred for the rows of releases 0.1 and 0.2.
    """
    rows_by_table = [_read_hashes(table) for table in tables]
    later_hashes: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
    for name, weights_hash, model_hash in set().union(*rows_by_table):
        if weights_hash:
            later_hashes[name, weights_hash].add(model_hash)
    successors = {
        (name, "", weights): min(hashes) for (name, weights), hashes in later_hashes.items() if len(hashes) == 1
    }

    migrated_tables = []
    for table, rows in zip(tables, rows_by_table, strict=True):
        has_settings_hash = any(row[1] or row in successors for row in rows)
        if rows:
            table = _add_preprocessing_versions(table, rows)
        if any(model_hash and not weights_hash for _, weights_hash, model_hash in rows):
            hash_columns = {
                table.find_column("weights_hash") or "weights_hash": [row[1] or row[2] for row in rows],
                table.require_column("model_hash"): [successors.get(row, row[2]) for row in rows],
            }
            table = replace(table, columns={**table.columns, **hash_columns})
        migrated_tables.append(MigratedTable(table, has_settings_hash))
    return migrated_tables


def find_extra_columns(header: Sequence[str]) -> set[str] | None:
    """Return the non-standard columns of `header`, or None unless it starts with some release's standard columns."""
    standard_count = sum(column in STANDARD_COLUMNS for column in header)
    if standard_count < _MIN_COLUMN_COUNT or tuple(header[:standard_count]) != STANDARD_COLUMNS[:standard_count]:
        return None
    return set(header[standard_count:])


def _add_preprocessing_versions(table: Table, hash_rows: Sequence[tuple[str, str, str]]) -> Table:
    """Return `table` with its missing versions inferred from `hash_rows`. Only release 0.1 wrote no `weights_hash`."""
    column = table.find_column(PREPROCESSING_VERSION_COLUMN) or PREPROCESSING_VERSION_COLUMN
    cells = list(table.columns.get(column, [""] * len(table)))
    for index, (_, weights_hash, model_hash) in enumerate(hash_rows):
        if model_hash and is_blank(cells[index]):
            cells[index] = str(RELEASE_0_2_PREPROCESSING_VERSION if weights_hash else RELEASE_0_1_PREPROCESSING_VERSION)
    return replace(table, columns={**table.columns, column: cells})


def _read_hashes(table: Table) -> list[tuple[str, str, str]]:
    """Return each row's model, weights_hash and model_hash, or no rows if `table` has no `model_hash` column."""
    if not table.find_column("model_hash"):
        return []
    model_names, weights_hashes, model_hashes = (
        table.parse_column(column, lambda cell: "" if is_blank(cell) else cell) if column else [""] * len(table)
        for column in map(table.find_column, ("model", "weights_hash", "model_hash"))
    )
    return list(zip(model_names, weights_hashes, model_hashes, strict=True))
