"""The application's files on disk: the home directory, and writes that are atomic, durable and private by default."""

import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import platformdirs

_PRIVATE_PERMISSIONS = 0o600
_SHAREABLE_PERMISSIONS = 0o666  # before the umask is applied
_TEMP_SUFFIX = ".partial"


def get_home_directory() -> Path:
    """Return the directory of model bundles and default settings: `DICOM_AI_HOME`, or the user's data directory."""
    return Path(os.environ.get("DICOM_AI_HOME") or platformdirs.user_data_path("dicom-ai", appauthor=False))


@contextmanager
def open_atomic(path: Path, *, unique_temp_name: bool = False, shareable: bool = False) -> Iterator[BinaryIO]:
    """Open a hidden temporary file for writing. On success, fsync it and rename it to `path`.

    Args:
        path: The destination. If it exists, it keeps its permissions.
        unique_temp_name: Set this for concurrent writers. By default the temporary name is fixed, so that the next
            attempt replaces a file that a crash left behind.
        shareable: Set this if the file contains no patient IDs. By default only the owner can read a new file.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temp_path = path.with_name(f".{uuid.uuid4().hex if unique_temp_name else path.name}{_TEMP_SUFFIX}")
    try:
        with attach_path_to_errors(path):
            temp_path.unlink(missing_ok=True)
            with open_with_permissions(temp_path, "xb", shareable=shareable) as file:
                with suppress(FileNotFoundError):
                    temp_path.chmod(stat.S_IMODE(path.stat().st_mode))
                yield file
                file.flush()
                os.fsync(file.fileno())
            temp_path.replace(path)
    finally:
        temp_path.unlink(missing_ok=True)
    sync_directory(path.parent)


def write_atomic(path: Path, content: bytes, *, unique_temp_name: bool = False, shareable: bool = False) -> None:
    """Write `content` to `path` atomically. See `open_atomic` for `unique_temp_name` and `shareable`."""
    with open_atomic(path, unique_temp_name=unique_temp_name, shareable=shareable) as file:
        file.write(content)


@contextmanager
def open_atomic_buffered(path: Path, *, unique_temp_name: bool = False) -> Iterator[BinaryIO]:
    """Yield an in-memory buffer, and on success write its content to `path` atomically.

    Use this with torch's and NumPy's serializers, which replace disk errors with uninformative ones. See
    `open_atomic` for `unique_temp_name`.
    """
    buffer = BytesIO()
    yield buffer
    write_atomic(path, buffer.getvalue(), unique_temp_name=unique_temp_name)


def open_with_permissions(path: Path, mode: str, *, shareable: bool = False) -> BinaryIO:
    """Open `path` in the binary `mode`. Only the owner can read a newly created file, unless it is `shareable`."""
    permissions = _SHAREABLE_PERMISSIONS if shareable else _PRIVATE_PERMISSIONS
    file: BinaryIO = open(path, mode, opener=lambda name, flags: os.open(name, flags, permissions))  # type: ignore[assignment]  # noqa: SIM115
    return file


@contextmanager
def attach_path_to_errors(path: Path) -> Iterator[None]:
    """Set `path` as the file name of an `OSError` that names no file (a full disk) or names a temporary file."""
    try:
        yield
    except OSError as error:
        if error.strerror and (error.filename is None or str(error.filename).endswith(_TEMP_SUFFIX)):
            error.filename, error.filename2 = str(path), None
        raise


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory` to disk, so that a rename in it survives a power failure."""
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
