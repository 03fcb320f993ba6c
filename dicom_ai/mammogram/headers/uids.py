"""Deterministic UIDs: the same input always gives the same UID.

Users have stored the UIDs of every function here, so no function's output may change.
"""

from uuid import NAMESPACE_OID, uuid5

from pydicom.uid import UID, generate_uid


def derive_study_uid(*parts: object) -> UID:
    """Return a UID derived from `parts`, for a study that has none. Cohorts and score tables store it."""
    return generate_uid(entropy_srcs=[ascii(tuple(map(str, parts)))])


def derive_result_uid(*parts: object) -> UID:
    """Return a UID derived from `parts`, for a result or an entity in it, such as a device. Archives store it."""
    return derive_uid_from_name(repr(("dicom-ai", *map(str, parts))))


def derive_uid_from_name(name: str) -> UID:
    """Return the UID of the version 5 UUID of `name` (PS3.5 B.2)."""
    return UID(f"2.25.{uuid5(NAMESPACE_OID, name).int}")
