"""The SQLite connection, and the layout of the data directory that contains the database.

Python uses the system's SQLite, so all SQL must work in 3.26, the version in Red Hat Enterprise Linux 8.
In a condition, a unary plus before a column, as in `+stage`, stops SQLite from using that column's index.
"""

import functools
import sqlite3
import threading
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import contextmanager
from enum import Enum
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_type_hints

from dicom_ai.errors import DicomAiError
from scp import disk

DATABASE_FILE = "state.sqlite"
SPOOL_DIRECTORY = "spool"  # images and results, under random file names that the database maps to studies
UNCLAIMED_DIRECTORY = "unclaimed"  # spool files that were not in the database and could not be ingested
# A cache through which `status` sees the drift monitor's alarms, since computing them needs the node's models and
# every analysis. It is derived from the database, so it needs no backup and no migration.
UNIT_ALARMS_FILE = "unit_alarms.json"


def prepare_data_directory(data_dir: Path) -> None:
    """Create `data_dir` with mode 0700. Raise DicomAiError, and change nothing, if it contains unrelated files."""
    data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    names = {path.name for path in data_dir.iterdir()} - {"lost+found", ".lock"}
    if names and DATABASE_FILE not in names and not _is_spool_directory(data_dir / SPOOL_DIRECTORY):
        raise DicomAiError(
            f"{data_dir} is not empty and has no {DATABASE_FILE}. The node needs a directory of its own."
        )
    data_dir.chmod(0o700)


def _is_spool_directory(directory: Path) -> bool:
    return directory.is_dir() and all(disk.is_spool_name(path.name) for path in directory.iterdir())


@contextmanager
def translate_database_errors(data_dir: Path) -> Iterator[None]:
    """Re-raise SQLite errors as a DicomAiError that names the database file in `data_dir` and suggests a fix."""
    try:
        yield
    except sqlite3.Error as error:
        message = f"Cannot use {data_dir / DATABASE_FILE}: {error}."
        error_name = getattr(error, "sqlite_errorname", "")
        if error_name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")) or str(error) == "unsupported file format":
            raise _create_corruption_error(message) from error
        if error_name.startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN")):
            message += " Check that its disk has free space and is writable."
        raise DicomAiError(message) from error


def _create_corruption_error(message: str) -> DicomAiError:
    return DicomAiError(
        f"{message} Move it away, with {DATABASE_FILE}-wal and {DATABASE_FILE}-shm if they exist, and restore a "
        "backup. Without a backup, the node creates a new database and ingests the images that it still has."
    )


class Connection:
    """A thread-safe connection to the database file in `data_dir`. A commit is on disk when it returns."""

    def __init__(self, data_dir: Path) -> None:
        self.data_dir, self.spool, self.path = data_dir, data_dir / SPOOL_DIRECTORY, data_dir / DATABASE_FILE
        if not self.path.exists():
            self.path.touch(mode=0o600)  # SQLite gives the write-ahead log the same mode
        self._lock = threading.RLock()
        self._connection = sqlite3.connect(self.path, timeout=30, isolation_level=None, check_same_thread=False)
        self._connection.row_factory = sqlite3.Row

    def check_integrity(self) -> None:
        """Read every page and raise DicomAiError on corruption, so that it is not first found during a study."""
        if (report := self.fetch_scalar("PRAGMA quick_check(1)")) != "ok":
            raise _create_corruption_error(f"{self.path} is damaged ({report.splitlines()[-1]}).")

    def fetch_all(self, statement: str, *parameters: Any) -> list[sqlite3.Row]:
        """Return all rows of `statement`, run with `parameters`."""
        with self._lock:
            return self._connection.execute(statement, parameters).fetchall()

    def fetch_column(self, statement: str, *parameters: Any) -> list[Any]:
        """Return the first column of all rows of `statement`."""
        return [row[0] for row in self.fetch_all(statement, *parameters)]

    def fetch_scalar(self, statement: str, *parameters: Any) -> Any:
        """Return the first column of the first row of `statement`, or None if there is no row."""
        return next(iter(self.fetch_column(statement, *parameters)), None)

    def fetch_rows[T](self, row_type: type[T], statement: str, *parameters: Any) -> list[T]:
        """Return the rows of `statement` as instances of the dataclass `row_type`, whose fields name columns."""
        converters = _get_field_converters(row_type)  # type: ignore[arg-type]
        return [
            row_type(**{name: None if row[name] is None else convert(row[name]) for name, convert in converters})
            for row in self.fetch_all(statement, *parameters)
        ]

    def fetch_one[T](self, row_type: type[T], statement: str, *parameters: Any) -> T | None:
        """Return the first row of `statement` as a `row_type`, or None if there is no row."""
        return next(iter(self.fetch_rows(row_type, statement, *parameters)), None)

    def has_rows(self, statement: str, *parameters: Any) -> bool:
        """Return whether `statement` selects any row."""
        return bool(self.fetch_all(statement, *parameters))

    def execute(self, statement: str, *parameters: Any) -> None:
        """Run `statement` with `parameters`."""
        self.fetch_all(statement, *parameters)

    def insert_row(self, table: str, **columns: Any) -> int:
        """Insert a row with the values in `columns` into `table`, and return its id."""
        statement = f"INSERT INTO {table} ({', '.join(columns)}) VALUES {format_placeholders(columns)}"
        with self._lock:
            return self._connection.execute(statement, tuple(columns.values())).lastrowid or 0

    def update_rows(self, table: str, where: Mapping[str, Any], **columns: Any) -> None:
        """Set `columns` in the rows of `table` that have the values in `where`."""
        assignments = ", ".join(f"{column} = ?" for column in columns)
        conditions = " AND ".join(f"{column} = ?" for column in where)
        self.execute(f"UPDATE {table} SET {assignments} WHERE {conditions}", *columns.values(), *where.values())

    def execute_script(self, script: str) -> None:
        """Run the statements of `script` inside the open transaction, which `executescript` would commit."""
        statement = ""
        for line in script.splitlines(keepends=True):
            statement += line
            if sqlite3.complete_statement(statement):
                self.execute(statement)
                statement = ""

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Open a write transaction, which is rolled back on an exception."""
        with self._lock, self._connection:
            self.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def read_transaction(self) -> Iterator[None]:
        """Open a transaction that reads one consistent snapshot and does not block other connections' writes."""
        with self._lock, self._connection:
            self.execute("BEGIN DEFERRED")
            yield

    def copy_to(self, target: sqlite3.Connection) -> None:
        """Copy a consistent snapshot of the whole database into `target`."""
        with self._lock:
            self._connection.backup(target)

    def close(self) -> None:
        """Wait for the running statement, and close the connection."""
        with self._lock:
            self._connection.close()


@functools.cache
def _get_field_converters(row_type: type) -> list[tuple[str, Callable[[Any], Any]]]:
    """Return each field's name and converter. SQLite returns booleans and enums as plain integers and strings."""
    converters: list[tuple[str, Callable[[Any], Any]]] = []
    for name, hint in get_type_hints(row_type).items():
        field_type = get_args(hint)[0] if isinstance(hint, UnionType) else hint
        converters.append((name, field_type if issubclass(field_type, bool | Enum) else lambda value: value))
    return converters


def format_placeholders(values: Sized) -> str:
    """Return a parenthesised list with one `?` for each of `values`."""
    return f"({', '.join('?' * len(values))})"
