"""Rules for the rows that the migration from format 1 leaves incomplete.

Format 1 stored less than format 2, so a migrated database permanently contains:

- placeholder images, with a view but no UID, for images whose files had expired;
- images without a pixel digest;
- analyses without an input hash, whose score row has fewer columns or, for earlier versions, is empty.

The score rows that release 0.2 stored also have no preprocessing version.

This module is separate from migration.py so that commands such as `status` do not import pydicom.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from dicom_ai.models.preprocessing_version import (
    PREPROCESSING_VERSION_COLUMN,
    RELEASE_0_1_PREPROCESSING_VERSION,
    RELEASE_0_2_PREPROCESSING_VERSION,
)
from scp.database.connection import Connection, format_placeholders
from scp.database.rows import AnalysisRecord, ImageRow
from scp.database.schema import FINISHED_STAGES
from scp.database.tables import SELECT_CURRENT_IMAGES

OVERWRITTEN_OUTCOME = "overwritten by an earlier release"

_SCORE_TOLERANCE = 0.01  # relative, because the scores of two healthy patients are both near zero


def has_placeholder_uid(sop_uids: Collection[str]) -> bool:
    """Return whether `sop_uids` includes the empty UID of a placeholder, which may stand for any image."""
    return "" in sop_uids


def is_placeholder(image: ImageRow) -> bool:
    """Return whether `image` is a placeholder, whose UID is unknown."""
    return not image.sop_uid


def find_placeholders(images: Iterable[ImageRow], views: Collection[str | None] | None = None) -> list[ImageRow]:
    """Return the placeholders among `images`, restricted to `views` if that is given."""
    return [image for image in images if is_placeholder(image) and (views is None or image.view in views)]


def find_copies_without_digest(db: Connection, image: ImageRow) -> list[ImageRow]:
    """Return the images of other finished studies that have no pixel digest and the same UID as `image`."""
    return db.fetch_rows(
        ImageRow,
        f"{SELECT_CURRENT_IMAGES} JOIN studies s ON s.id = i.study WHERE sop_uid = ? AND i.study != ? "
        f"AND +s.stage IN {format_placeholders(FINISHED_STAGES)} "
        "AND NOT EXISTS (SELECT 1 FROM pixels WHERE image = i.id)",
        *(image.sop_uid, image.study, *FINISHED_STAGES),
    )


def is_migrated(analysis: AnalysisRecord) -> bool:
    """Return whether `analysis` is a finished one from format 1, whose input images are unknown."""
    return analysis.input_hash is None


def is_overwritten(analysis: AnalysisRecord) -> bool:
    """Return whether format 1 overwrote the score row of `analysis` with that of a later version."""
    return not analysis.row


def matches_migrated_row(migrated_row: Mapping[str, Any], new_row: Mapping[str, Any]) -> bool:
    """Return whether `new_row` has the patient and scores of `migrated_row`, the only evidence of the same input."""
    if any(
        migrated_row[column] != new_row[column] for column in ("patient_id", "accession_number", "status", "method")
    ):
        return False
    return all(
        _is_same_score(migrated_row[column], new_row[column]) for column in ("left_malignant", "right_malignant")
    )


def _is_same_score(old_score: float | None, new_score: float | None) -> bool:
    if old_score is None or new_score is None:
        return old_score is new_score
    return math.isclose(old_score, new_score, rel_tol=_SCORE_TOLERANCE)


def has_unit_column(row: Mapping[str, Any]) -> bool:
    """Return whether the score `row` names its mammography unit, which a migrated row does not."""
    return "unit" in row


def get_preprocessing_version(analysis: AnalysisRecord) -> int:
    """Return the preprocessing version in the score row of `analysis`, or else that of the release that stored it.

    As in a score table, only a row of release 0.1 lacks the weights hash.
    """
    is_release_0_1 = "weights_hash" not in analysis.row
    inferred_version = RELEASE_0_1_PREPROCESSING_VERSION if is_release_0_1 else RELEASE_0_2_PREPROCESSING_VERSION
    return int(analysis.row.get(PREPROCESSING_VERSION_COLUMN, inferred_version))


def get_weights_hash(row: Mapping[str, Any]) -> str:
    """Return the weights hash of the score `row`. In a migrated row, the model hash is the weights hash."""
    return str(row.get("weights_hash") or row["model_hash"])
