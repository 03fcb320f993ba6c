"""Conversion of cohort format 1 to format 2, in memory, as each file is read.

Each function detects format 1 from the content, not from `format_version`. A rebuild writes `cohort.json` first and
never rewrites a prepared exam, so a directory can contain files of both formats. Format 1 also has no reserve split
and no withdrawals, which needs no conversion.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dicom_ai.models.preprocessing_version import (
    PREPROCESSING_VERSION_COLUMN,
    RELEASE_0_1_PREPROCESSING_VERSION,
    RELEASE_0_2_PREPROCESSING_VERSION,
)
from dicom_ai.tables.table import Table

_FORMAT_1_UNWINDOWED_MANUFACTURERS = ("hologic", "lorad", "siemens")  # implicit in every cohort of format 1


def migrate_settings(content: dict[str, Any]) -> dict[str, Any]:
    """Return the `content` of `cohort.json` in format 2. Invalid content is left for validation to reject."""
    content = dict(content)
    if content.get("format_version") == 1:
        content["format_version"] = 2
    if isinstance(content.get("input"), dict):
        content["input"] = {"unwindowed_makers": _FORMAT_1_UNWINDOWED_MANUFACTURERS} | content["input"]
    return content


def migrate_exclusions(table: Table) -> Table:
    """Return the `table` of excluded studies in format 2. Format 1 has no column `cancer`, so it becomes unknown."""
    return replace(table, columns={"cancer": [""] * len(table), **table.columns})


def migrate_prepared_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `metadata` of a prepared exam with the key `is_unit_known` and with a preprocessing version.

    Release 0.1 recorded neither the unit nor the version, and release 0.2 recorded only the unit.
    """
    is_unit_known = "unit" in metadata["facts"]
    inferred_version = RELEASE_0_2_PREPROCESSING_VERSION if is_unit_known else RELEASE_0_1_PREPROCESSING_VERSION
    attributes = {PREPROCESSING_VERSION_COLUMN: str(inferred_version), **metadata["facts"]}
    return {**metadata, "facts": attributes, "is_unit_known": is_unit_known}
