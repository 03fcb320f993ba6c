"""Exceptions whose messages are shown to the user."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from dicom_ai import __version__


class DicomAiError(Exception):
    """An error that the user can correct. Commands print the message without a traceback and exit with status 1."""


class OptionError(DicomAiError):
    """An option value that is invalid for any input. Commands exit with status 2, as for other usage errors."""


class UnusableImageError(DicomAiError):
    """An image cannot be used as model input. The message is the reason, and contains no patient details."""


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert a failed import in the block to a `DicomAiError` that gives the command to install `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        # This interpreter already has dicom-ai, so pip downloads only the extra's dependencies.
        command = shlex.join([sys.executable, "-m", "pip", "install", f"dicom-ai[{extra}]=={__version__}"])
        raise DicomAiError(f"This needs the '{extra}' extra ({error.name} is not installed). Run: {command}") from error
