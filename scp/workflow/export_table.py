"""The table that the command `export` writes: its columns, its rows, and the files that it may replace."""

import csv
from collections.abc import Collection
from datetime import datetime
from pathlib import Path
from typing import Any

from dicom_ai.errors import DicomAiError
from dicom_ai.models.preprocessing_version import PREPROCESSING_VERSION_COLUMN
from scp.database import migrated_rows
from scp.database.queries import RecordReader
from scp.database.rows import AnalysisRecord

_NODE_COLUMNS = ("analysed_at", "version", "threshold", "shown", "delivered_at")
_ALL_VERSIONS_COLUMNS = ("outcome", "standing", "withdrawn_because")
_REQUIRED_COLUMNS = {"study_instance_uid", "status", "malignant", "model", "model_hash", "notice"}


def list_export_columns(records: RecordReader, *, all_versions: bool) -> list[str]:
    """Return the header: the columns of `dicom-ai score`, then the node's, then those that only `all_versions` has.

    The columns of declared outputs come from all the analyses in `records`, including replaced ones. Retiring a model
    therefore removes no column, and an earlier export can still be replaced.
    """
    from dicom_ai.outputs import STANDARD_COLUMNS  # noqa: PLC0415, because the other commands need no NumPy or pydicom

    columns = [*STANDARD_COLUMNS, *records.list_score_columns(), *_NODE_COLUMNS]
    return [*dict.fromkeys(columns), *(_ALL_VERSIONS_COLUMNS if all_versions else ())]


def build_export_row(analysis: AnalysisRecord) -> dict[str, Any]:
    """Return the score row of `analysis`, with the cells of the node's columns."""
    return analysis.row | {
        PREPROCESSING_VERSION_COLUMN: migrated_rows.get_preprocessing_version(analysis),
        "analysed_at": _format_iso_time(analysis.analysed_at),
        "version": analysis.version,
        "threshold": analysis.threshold,
        "shown": "yes" if analysis.shown else "no",
        "delivered_at": _format_iso_time(analysis.delivered_at),
        "outcome": analysis.outcome,
        "standing": analysis.validity,
        "withdrawn_because": analysis.retraction_reason,
    }


def _format_iso_time(timestamp: float | None) -> str | None:
    return datetime.fromtimestamp(timestamp).astimezone().isoformat(timespec="seconds") if timestamp else None


def check_overwrite(records: RecordReader, output: Path, export_columns: Collection[str]) -> None:
    """Raise DicomAiError if `output` has a row that `records` lacks, or a column that is not in `export_columns`.

    After a data loss, an earlier export may be the only copy of such data.
    """
    if not output.exists() or not output.stat().st_size:
        return
    format_error = DicomAiError(f"{output} exists and is not a table that this command wrote. Choose another `output`.")
    with output.open(encoding="utf-8", errors="replace", newline="") as file:
        reader = csv.DictReader(file)
        try:
            columns = set(reader.fieldnames or ())
            if not _REQUIRED_COLUMNS <= columns <= {*export_columns, *_ALL_VERSIONS_COLUMNS}:
                raise format_error
            if "standing" in columns and "standing" not in export_columns:
                raise DicomAiError(f"{output} has every version, and this table would not. Choose another `output`.")
            known_keys = {
                (study_uid, model, version_cell)
                for study_uid, model, version in records.list_versions()
                for version_cell in (str(version), None)  # the table may have no version column
            }
            unknown_count = sum(
                (row["study_instance_uid"], row["model"], row.get("version")) not in known_keys for row in reader
            )
        except csv.Error:
            raise format_error from None
    if unknown_count:
        raise DicomAiError(f"{output} has rows that the record lacks ({unknown_count:,}). Choose another `output`.")
