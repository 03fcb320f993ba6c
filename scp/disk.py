"""File system operations of the node: safe file names, durable writes and directory locks."""

import hashlib
import os
import re
import stat
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from dicom_ai.errors import DicomAiError
from dicom_ai.io.files import sync_directory, write_atomic


def is_valid_uid(text: str) -> bool:
    """Return whether `text` is a UID (PS3.5 9.1). Leading zeros are tolerated, because some scanners write them."""
    return len(text) <= 64 and re.fullmatch(r"[0-9]+(\.[0-9]+)*", text) is not None


def to_safe_name(uid: str) -> str:
    """Return a file name for `uid`: the UID itself if it is valid, and otherwise its SHA-256 hash."""
    return uid if is_valid_uid(uid) else hashlib.sha256(uid.encode()).hexdigest()


def generate_spool_name() -> str:
    """Return a random name for a spool file, so that the name reveals nothing about the patient."""
    return f"{uuid.uuid4().hex}.dcm"


def is_spool_name(name: str) -> bool:
    """Return whether `name` comes from `generate_spool_name`, either as it is or as a temporary file's name."""
    return re.fullmatch(r"\.?[0-9a-f]{32}\.dcm(\.partial)?", name) is not None


def compute_checksum(path: Path) -> str:
    """Return "size:CRC-32" for the file at `path`, or an empty string if the file does not exist."""
    size = crc = 0
    try:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                size, crc = size + len(block), zlib.crc32(block, crc)
    except FileNotFoundError:
        return ""
    return f"{size}:{crc:08x}"


def commit_file(temp_path: Path, path: Path) -> None:
    """Fsync the file at `temp_path`, rename it to `path`, and fsync the directory."""
    with temp_path.open("rb+") as file:
        os.fsync(file.fileno())
    temp_path.replace(path)
    sync_directory(path.parent)


@contextmanager
def lock_directory(directory: Path, owner: str) -> Iterator[None]:
    """Hold an exclusive lock on `directory`. The operating system releases it even if the process is killed.

    Raises:
        DicomAiError: Another process holds the lock. The message calls that process an `owner`, such as "node".
    """
    lock = _create_lock(directory)
    try:
        lock.acquire(timeout=1)  # `is_directory_locked` holds the lock briefly
    except Timeout:
        raise DicomAiError(f"Another {owner} is using {directory}. Stop it, or choose another directory.") from None
    try:
        yield
    finally:
        lock.release()


def is_directory_locked(directory: Path) -> bool:
    """Return whether a process has locked `directory` with `lock_directory`."""
    try:
        with _create_lock(directory).acquire(timeout=0):
            return False
    except Timeout:
        return True


def _create_lock(directory: Path) -> BaseFileLock:
    return FileLock(directory / ".lock", thread_local=False, mode=0o600)


def write_study_file(root: Path, study_uid: str, sop_uid: str, content: bytes, prefix: str = "") -> None:
    """Write `content` atomically to `root`/`study_uid`/`prefix``sop_uid`.dcm.

    The file is readable by its owner only, and a missing `root` is created with mode 700. If `root` is readable by its
    group and closed to other users, it already protects its contents, so the group may read the file too.
    """
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    root_mode = root.stat().st_mode
    is_group_shared = bool(root_mode & stat.S_IRGRP) and not root_mode & stat.S_IRWXO
    study_directory = root / to_safe_name(study_uid)
    study_directory.mkdir(mode=0o777 if is_group_shared else 0o700, exist_ok=True)
    write_atomic(study_directory / f"{prefix}{to_safe_name(sop_uid)}.dcm", content, shareable=is_group_shared)
    sync_directory(root)
