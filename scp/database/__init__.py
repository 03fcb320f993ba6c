"""The node's SQLite database. This package contains all the SQL."""

from pathlib import Path

from dicom_ai.errors import DicomAiError
from scp import disk
from scp.database import schema, tables
from scp.database.connection import DATABASE_FILE, Connection, translate_database_errors


class Database(Connection):
    """A connection to the database in `data_dir`, in the current format, with an accessor for each group of tables.

    A database in an earlier format is migrated. With `create`, which requires the data directory's lock, a missing
    or empty database is initialised.
    """

    def __init__(self, data_dir: Path, *, create: bool = False) -> None:
        if not create and not (data_dir / DATABASE_FILE).exists():
            raise DicomAiError(f"No node has run in {data_dir}. Name its directory with `data_dir` or `settings`.")
        with translate_database_errors(data_dir):
            super().__init__(data_dir)
            try:
                self._initialize_schema(create)
            except BaseException:
                self.close()
                raise
        self.studies = tables.StudyTable(self)
        self.tasks = tables.TaskTable(self)
        self.files = tables.FileTable(self)
        self.images = tables.ImageTables(self)
        self.analyses = tables.AnalysisTables(self)
        self.deliveries = tables.DeliveryTables(self)
        self.models = tables.ModelTables(self)
        self.events = tables.EventTables(self)
        self.erasure = tables.ErasureStatements(self)

    def _initialize_schema(self, create: bool) -> None:
        self.execute("PRAGMA synchronous = FULL")
        self.execute("PRAGMA secure_delete = ON")
        version = self.fetch_scalar("PRAGMA user_version")
        if create:
            self.execute("PRAGMA journal_mode = WAL")  # a restored backup has another journal mode
        if version == 0 and create:
            with self.transaction():
                self.execute_script(schema.SCHEMA)
        elif version == 0:
            raise DicomAiError(f"{self.path} is empty. Start the node, or restore a backup.")
        elif version == 1:
            self._migrate_schema(has_lock=create)
        elif version != schema.VERSION:
            raise DicomAiError(f"{self.path} has format {version}, and this release reads format {schema.VERSION}.")
        self.execute("PRAGMA foreign_keys = ON")

    def _migrate_schema(self, has_lock: bool) -> None:
        from scp.database.migration import migrate_format_1  # noqa: PLC0415, because it imports pydicom

        if not has_lock and disk.is_directory_locked(self.data_dir):
            raise DicomAiError(f"A node of an earlier release is using {self.data_dir}. Stop it first.")
        with self.transaction():
            if self.fetch_scalar("PRAGMA user_version") == 1:  # another process may have migrated it meanwhile
                migrate_format_1(self)
