"""Online backup of the data directory, and restoring from one."""

import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from dicom_ai.errors import DicomAiError
from dicom_ai.io.files import open_atomic, sync_directory
from scp import disk
from scp.database import Database
from scp.database.connection import DATABASE_FILE, SPOOL_DIRECTORY, prepare_data_directory

_MAX_SNAPSHOT_ATTEMPTS = 3


def create_backup(database: Database, output: Path) -> int:
    """Write a snapshot of `database` and its spool files to the new directory `output`, and return the file count.

    The directory appears atomically.
    """
    if output.exists() and any(output.iterdir()):
        raise DicomAiError(f"{output} is not empty. A backup needs a directory of its own.")
    temp_directory = output.absolute().with_name(f".{output.absolute().name}.partial")
    temp_spool = temp_directory / SPOOL_DIRECTORY
    shutil.rmtree(temp_directory, ignore_errors=True)
    temp_directory.mkdir(mode=0o700, parents=True)
    try:
        temp_spool.mkdir(mode=0o700)
        # The node may delete a file before it is copied. The next snapshot then no longer refers to that file.
        for _ in range(_MAX_SNAPSHOT_ATTEMPTS):
            file_names = _write_snapshot(database, temp_directory / DATABASE_FILE)
            if _copy_files(database.spool, temp_spool, file_names):
                break
        for path in temp_spool.iterdir():
            if path.name not in file_names:
                path.unlink()
        sync_directory(temp_directory)
        temp_directory.replace(output)
        sync_directory(output.absolute().parent)
    finally:
        shutil.rmtree(temp_directory, ignore_errors=True)
    return sum(1 for _ in (output / SPOOL_DIRECTORY).iterdir())


def restore_from_backup(backup: Path, data_dir: Path) -> None:
    """Copy `backup` into `data_dir`, which must have no database. Spool files that the backup lacks are kept."""
    if not (backup / DATABASE_FILE).is_file():
        raise DicomAiError(f"{backup} is no backup: it has no {DATABASE_FILE}.")
    prepare_data_directory(data_dir)
    spool = data_dir / SPOOL_DIRECTORY
    with disk.lock_directory(data_dir, "node"):
        if existing_names := sorted(path.name for path in data_dir.glob(f"{DATABASE_FILE}*")):
            raise DicomAiError(
                f"{data_dir} has a database, which is never overwritten. Move away {', '.join(existing_names)}."
            )
        with closing(Database(backup)) as database:
            database.check_integrity()
            spool.mkdir(mode=0o700, exist_ok=True)
            _copy_files(database.spool, spool, database.files.list_names())
            temp_path = spool / f".{disk.generate_spool_name()}.partial"
            _write_snapshot(database, temp_path)
        disk.commit_file(temp_path, data_dir / DATABASE_FILE)


def _write_snapshot(database: Database, path: Path) -> set[str]:
    """Copy `database` to `path`, and return the names of the spool files that the copy refers to.

    The copy is flagged, so that a node recognises it as a backup even if it is restored by hand.
    """
    path.unlink(missing_ok=True)
    path.touch(mode=0o600)
    try:
        with closing(sqlite3.connect(path)) as snapshot, snapshot:
            database.copy_to(snapshot)
            snapshot.execute("PRAGMA journal_mode = DELETE")  # a single file, which opens on read-only storage
            snapshot.execute("INSERT OR IGNORE INTO flags VALUES ('backup')")
            return {name for (name,) in snapshot.execute("SELECT name FROM files")}
    except sqlite3.Error as error:
        raise DicomAiError(f"Cannot copy {database.path} to {path.parent}: {error}.") from error


def _copy_files(source: Path, target: Path, names: set[str]) -> bool:
    """Copy the files in `names` that `target` lacks. Return False if one of them was missing from `source`."""
    for name in names:
        if not (target / name).exists():
            with (
                suppress(FileNotFoundError),
                (source / name).open("rb") as original,
                open_atomic(target / name) as copy,
            ):
                shutil.copyfileobj(original, copy, 1 << 20)
    return all((target / name).exists() for name in names)
