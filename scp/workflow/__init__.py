"""The steps that a study goes through. Each step is one transaction, so a crash leaves the study before or after it.

A function that takes a `State` runs inside its caller's transaction unless its docstring says otherwise.

A spool file is fsynced before its row is inserted, and is marked in the table `trash` before it is deleted. A complete
file that the database does not list must therefore have come from a sender, and is never deleted.
"""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from dicom_ai.io.files import sync_directory
from scp.database import Database
from scp.database.rows import FileRow
from scp.database.schema import ACTIVE_STAGES, EventKind
from scp.settings import NodeSettings

SECONDS_PER_DAY = 86400


class State:
    """The database, spool, settings and clock that all workflow steps share."""

    def __init__(self, database: Database, settings: NodeSettings) -> None:
        self.db, self.settings = database, settings
        self._pending_deletions: list[str] = []
        self._deleted_names: list[str] = []  # deleted from the spool, but still listed in `trash`

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Open a write transaction. The files passed to `trash_files` are deleted after it commits."""
        with self.db.transaction():
            pending_deletions = self._pending_deletions = []
            yield
            # Prune `trash` only in a transaction that changes it anyway, to save a disk write.
            while pending_deletions and self._deleted_names:
                self.db.files.remove_from_trash(self._deleted_names.pop())
        self.delete_files(pending_deletions)

    def trash_files(self, files: Iterable[FileRow]) -> None:
        """Unregister `files`, and delete them from the spool when the transaction commits."""
        for file in files:
            self.db.files.move_to_trash(file.name)
            self._pending_deletions.append(file.name)

    def delete_files(self, names: Sequence[str]) -> None:
        """Delete the spool files in `names`, which are already listed in `trash`. Needs no transaction."""
        for name in names:
            (self.db.spool / name).unlink(missing_ok=True)
        if names and self.db.spool.exists():
            sync_directory(self.db.spool)  # otherwise a power failure could restore a file that `trash` no longer lists
        self._deleted_names.extend(names)

    def get_time(self) -> float:
        """Return the current Unix time. Every step reads the clock through this method."""
        return time.time()

    def add_event(self, study_id: int | None, kind: EventKind, message: str) -> None:
        """Append `message`, which has no patient details, to the history of `study_id`, or to the node's if None."""
        self.db.events.insert_row(study_id, kind, message, self.get_time())

    def is_idle(self) -> bool:
        """Return whether no study is being processed and no delivery is pending. Opens its own transaction."""
        with self.transaction():
            has_active_study = bool(self.db.studies.list_in_stages(ACTIVE_STAGES, limit=1))
            return not has_active_study and not self.db.deliveries.list_pending(limit=1)
