"""Logging without patient details. Log messages identify a study by its database id."""

import logging
import sqlite3
import traceback
import warnings
from pathlib import Path

from dicom_ai.errors import DicomAiError


def silence_library_logs() -> None:
    """Disable the logs and warnings of the DICOM libraries, because they quote invalid attribute values."""
    for library in ("pydicom", "pynetdicom", "highdicom"):
        logging.getLogger(library).setLevel(logging.CRITICAL + 1)
        warnings.filterwarnings("ignore", module=library)


def configure_logging() -> None:
    """Write the node's log to standard error, and disable the logs of the DICOM libraries."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("scp").setLevel(logging.INFO)
    silence_library_logs()


def describe_error(error: BaseException) -> str:
    """Return a description of `error` that contains no patient details.

    The message of an unexpected exception may quote a header, so only its type and last stack frames are returned.
    """
    if isinstance(error, DicomAiError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    if isinstance(error, sqlite3.OperationalError) or type(error) is sqlite3.DatabaseError:  # such as corruption
        return str(error)
    locations = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in traceback.extract_tb(error.__traceback__)]
    return f"{type(error).__name__} at {' > '.join(locations[-3:])}"
