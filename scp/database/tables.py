"""The statements that the workflow runs, in one accessor class for each group of tables.

No method opens a transaction. Keyword arguments named `columns` are the column names of schema.py.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from scp.database.connection import Connection, format_placeholders
from scp.database.rows import (
    AnalysisRecord,
    DeliveryRow,
    DestinationRow,
    FileRow,
    ImageRow,
    LossRow,
    ResultRow,
    StudyRow,
    TaskRow,
    VisibilityRow,
    WithdrawalRow,
)
from scp.database.schema import (
    CANCELLED,
    FINISHED_STAGES,
    UNRECORDED_STAGES,
    EventKind,
    Stage,
    WithdrawalCause,
)

SELECT_CURRENT_IMAGES = """
SELECT i.*, ifnull(f.name, '') AS file_name, ifnull(f.checksum, '') AS file_checksum, ifnull(f.damaged, 0) AS damaged,
    (SELECT digest FROM pixels WHERE image = i.id ORDER BY rowid DESC LIMIT 1) AS digest
FROM current_images i LEFT JOIN files f ON f.image = i.id
"""
_SELECT_ANALYSES = """
SELECT a.*, r.reason AS retraction_reason,
    EXISTS (SELECT 1 FROM analyses b WHERE b.study = a.study AND b.model = a.model AND b.version > a.version)
        AS has_later_version,
    EXISTS (SELECT 1 FROM deliveries d WHERE d.analysis = a.id) AS shown,
    (SELECT min(tried_at) FROM deliveries d WHERE d.analysis = a.id AND +stage = 'delivered' AND NOT rejection)
        AS delivered_at
FROM analyses a LEFT JOIN retractions r ON r.analysis = a.id
"""
_SELECT_RESULTS = "SELECT r.*, version FROM analyses a JOIN results r ON analysis = a.id"


@dataclass(frozen=True)
class _Accessor:
    _db: Connection


class StudyTable(_Accessor):
    """The table `studies`."""

    def find_row(self, study_id: int) -> StudyRow | None:
        """Return the study `study_id`, or None if it does not exist."""
        return self._db.fetch_one(StudyRow, "SELECT * FROM studies WHERE id = ?", study_id)

    def get_row(self, study_id: int) -> StudyRow:
        """Return the study `study_id`, which must exist."""
        (study,) = self._db.fetch_rows(StudyRow, "SELECT * FROM studies WHERE id = ?", study_id)
        return study

    def get_or_create(self, study_uid: str, sender: str, now: float) -> StudyRow:
        """Return the study `study_uid`. If it is new, insert it as received from `sender` at `now`."""
        if study := self._db.fetch_one(StudyRow, "SELECT * FROM studies WHERE uid = ?", study_uid):
            return study
        times = dict.fromkeys(("first_at", "known_at", "last_at", "due_at"), now)
        return self.get_row(self._db.insert_row("studies", uid=study_uid, sender=sender, stage=Stage.WAITING, **times))

    def update_row(self, study_id: int, **columns: Any) -> None:
        """Set `columns` of the study `study_id`."""
        self._db.update_rows("studies", {"id": study_id}, **columns)

    def count_rows(self) -> int:
        """Return the number of studies."""
        return int(self._db.fetch_scalar("SELECT count(*) FROM studies"))

    def list_in_stages(self, stages: Collection[Stage], limit: int = -1) -> list[StudyRow]:
        """Return the studies that are in one of `stages`, at most `limit` unless that is negative."""
        statement = f"SELECT * FROM studies WHERE stage IN {format_placeholders(stages)} LIMIT ?"
        return self._db.fetch_rows(StudyRow, statement, *stages, limit)

    def list_due_by(self, time: float) -> list[int]:
        """Return the ids of the studies whose running quiet period ends at or before `time`."""
        return self._db.fetch_column("SELECT id FROM studies WHERE NOT quiet AND due_at <= ?", time)

    def list_due_after(self, time: float) -> list[int]:
        """Return the ids of the studies whose running quiet period ends after `time`."""
        return self._db.fetch_column("SELECT id FROM studies WHERE NOT quiet AND due_at > ?", time)

    def list_expired(self, finished_by: float, resent_by: float) -> list[int]:
        """Return the ids of the studies with files that finished by `finished_by` and were resent by `resent_by`."""
        return self._db.fetch_column(
            "SELECT DISTINCT study FROM files CROSS JOIN studies ON id = study "
            f"WHERE stage IN {format_placeholders(FINISHED_STAGES)} AND finished_at <= ? AND resent_at <= ?",
            *(*FINISHED_STAGES, finished_by, resent_by),
        )

    def get_last_arrival_time(self, before: float) -> float | None:
        """Return the latest `last_at` that is earlier than `before`, or None."""
        time: float | None = self._db.fetch_scalar("SELECT max(last_at) FROM studies WHERE last_at < ?", before)
        return time

    def increment_round(self, study_uid: str) -> None:
        """Start the next arrival round of the study `study_uid`."""
        self._db.execute("UPDATE studies SET round = round + 1 WHERE uid = ?", study_uid)

    def find_next_pacs_query(self, now: float, max_time: float) -> StudyRow | None:
        """Return the most urgent study whose PACS query is due by `now`, or is scheduled later than `max_time`."""
        return self._db.fetch_one(
            StudyRow,
            "SELECT * FROM studies INDEXED BY studies_to_look_up WHERE look_up_at IS NOT NULL AND quiet "
            "AND (look_up_at <= ? OR look_up_at > ?) ORDER BY awaits_pacs DESC, priority DESC, look_up_at, id LIMIT 1",
            *(now, max_time),
        )

    def reset_pacs_query_delays(self) -> None:
        """Make every scheduled PACS query due immediately."""
        self._db.execute("UPDATE studies SET look_up_at = 0 WHERE look_up_at IS NOT NULL")

    def cancel_pacs_queries(self) -> None:
        """Cancel every scheduled PACS query."""
        self._db.execute("UPDATE studies SET awaits_pacs = 0, look_up_at = NULL WHERE look_up_at IS NOT NULL")


class TaskTable(_Accessor):
    """The table `tasks`."""

    def list_for_study(self, study_id: int) -> list[TaskRow]:
        """Return the unfinished and failed tasks of the study `study_id`."""
        return self._db.fetch_rows(TaskRow, "SELECT * FROM tasks WHERE study = ? ORDER BY model", study_id)

    def list_recordable(self) -> list[TaskRow]:
        """Return the held tasks of the studies whose quiet period has ended."""
        statement = "SELECT t.* FROM tasks t CROSS JOIN studies s ON s.id = study WHERE t.stage = ? AND quiet"
        return self._db.fetch_rows(TaskRow, statement, Stage.HELD)

    def find_next(self, excluded_models: Collection[str], now: float, *, by_priority: bool) -> TaskRow | None:
        """Return the longest-waiting task that can start at `now`, other than those of `excluded_models`.

        With `by_priority`, the study's priority and then the number of attempts count before the waiting time.
        """
        return self._db.fetch_one(
            TaskRow,
            "SELECT t.* FROM tasks t CROSS JOIN studies s ON s.id = study WHERE t.stage = ? "
            f"AND model NOT IN {format_placeholders(excluded_models)} AND (quiet OR start_at <= ?) AND NOT awaits_pacs "
            f"ORDER BY {'priority DESC, attempts, ' if by_priority else ''}max(start_at, put_back_at) LIMIT 1",
            *(Stage.WAITING, *excluded_models, now),
        )

    def insert_row(self, study_id: int, model: str, **columns: Any) -> None:
        """Insert a waiting task of `model` for the study `study_id`."""
        self._db.insert_row("tasks", study=study_id, model=model, stage=Stage.WAITING, **columns)

    def update_row(self, study_id: int, model: str, **columns: Any) -> None:
        """Set `columns` of the task of `model` for the study `study_id`."""
        self._db.update_rows("tasks", {"study": study_id, "model": model}, **columns)

    def delete_rows(self, study_id: int, model: str | None = None) -> None:
        """Delete the task of `model` for the study `study_id`, or all of the study's tasks."""
        self._db.execute("DELETE FROM tasks WHERE study = ?1 AND (?2 IS NULL OR model = ?2)", study_id, model)

    def requeue_running(self, now: float) -> None:
        """Put every running task back in the queue as of `now`."""
        self._db.update_rows("tasks", {"stage": Stage.ANALYSING}, stage=Stage.WAITING, put_back_at=now)


class FileTable(_Accessor):
    """The table `files`, which lists the spool, and the table `trash`."""

    def list_for_study(self, study_id: int) -> list[FileRow]:
        """Return the image and result files of the study `study_id`, in order of insertion."""
        return self._db.fetch_rows(FileRow, "SELECT * FROM files WHERE study = ? ORDER BY rowid", study_id)

    def list_names(self) -> set[str]:
        """Return the names of all files."""
        return set(self._db.fetch_column("SELECT name FROM files"))

    def insert_row(self, name: str, study_id: int, **columns: Any) -> None:
        """Register the spool file `name` for the study `study_id`."""
        self._db.insert_row("files", name=name, study=study_id, **columns)

    def update_rows(self, where: Mapping[str, Any], **columns: Any) -> None:
        """Set `columns` of the files that have the values in `where`."""
        self._db.update_rows("files", where, **columns)

    def move_to_trash(self, name: str) -> None:
        """Unregister the file `name`, if it is registered, and mark it for deletion."""
        self._db.execute("DELETE FROM files WHERE name = ?", name)
        self._db.execute("INSERT OR IGNORE INTO trash VALUES (?)", name)

    def remove_from_trash(self, name: str) -> None:
        """Remove the deletion mark of the file `name`."""
        self._db.execute("DELETE FROM trash WHERE name = ?", name)

    def list_trash(self) -> list[str]:
        """Return the names of the files that are marked for deletion."""
        return self._db.fetch_column("SELECT name FROM trash")


class ImageTables(_Accessor):
    """The tables `images`, `pixels` and `withdrawals`. An image is current unless it has been withdrawn."""

    def list_current(self, study_id: int) -> list[ImageRow]:
        """Return the current images of the study `study_id` in order of arrival, with or without a file."""
        return self._db.fetch_rows(ImageRow, f"{SELECT_CURRENT_IMAGES} WHERE i.study = ? ORDER BY i.id", study_id)

    def find_by_uid(self, sop_uid: str) -> list[ImageRow]:
        """Return the current images with `sop_uid` in all studies."""
        return self._db.fetch_rows(ImageRow, f"{SELECT_CURRENT_IMAGES} WHERE i.sop_uid = ?", sop_uid or None)

    def find_copies(self, image: ImageRow) -> list[ImageRow]:
        """Return the current images in other studies that have, or have had, the pixel digest of `image`."""
        condition = "i.id IN (SELECT image FROM pixels WHERE digest = ?) AND i.study != ?"
        return self._db.fetch_rows(ImageRow, f"{SELECT_CURRENT_IMAGES} WHERE {condition}", image.digest, image.study)

    def has_uid(self, sop_uid: str) -> bool:
        """Return whether an image with `sop_uid` has ever been received."""
        return self._db.has_rows("SELECT 1 FROM images WHERE sop_uid = ?", sop_uid)

    def list_uids(self, study_id: int) -> set[str]:
        """Return the UIDs of all images that the study `study_id` has ever had."""
        return set(self._db.fetch_column("SELECT sop_uid FROM images WHERE study = ?", study_id))

    def list_senders(self, study_id: int) -> set[str]:
        """Return the senders of all images that the study `study_id` has ever had."""
        return set(self._db.fetch_column("SELECT sender FROM images WHERE study = ?", study_id))

    def get_first_round(self, study_id: int, sop_uid: str) -> int | None:
        """Return the round in which the study `study_id` first received `sop_uid`, or None."""
        statement = "SELECT min(round) FROM images WHERE study = ? AND sop_uid = ?"
        first_round: int | None = self._db.fetch_scalar(statement, study_id, sop_uid)
        return first_round

    def get_max_id(self) -> int:
        """Return the id of the image that any study received last, or 0."""
        return int(self._db.fetch_scalar("SELECT max(id) FROM images") or 0)

    def insert_row(self, study_id: int, **columns: Any) -> int:
        """Insert an image of the study `study_id`, and return its id."""
        return self._db.insert_row("images", study=study_id, **columns)

    def insert_digest(self, image_id: int, digest: str) -> None:
        """Record `digest` as the pixel digest of the image `image_id`."""
        self._db.insert_row("pixels", image=image_id, digest=digest)

    def insert_withdrawal(
        self, study_id: int, sop_uid: str, image_id: int | None, cause: WithdrawalCause, now: float
    ) -> None:
        """Withdraw `sop_uid` from the study `study_id`. `image_id` is None if the image has not arrived."""
        self._db.insert_row("withdrawals", study=study_id, sop_uid=sop_uid, image=image_id, at=now, cause=cause)

    def list_withdrawals(self, study_id: int) -> list[WithdrawalRow]:
        """Return the withdrawals from the study `study_id`."""
        statement = "SELECT w.*, label FROM withdrawals w LEFT JOIN images i ON i.id = image WHERE w.study = ?"
        return self._db.fetch_rows(WithdrawalRow, statement, study_id)


class AnalysisTables(_Accessor):
    """The tables `analyses`, `retractions` and `results`."""

    def list_for_study(self, study_id: int, model: str | None = None) -> list[AnalysisRecord]:
        """Return the analyses of the study `study_id` by `model` or by all models, oldest first."""
        return self._select_records("a.study = ?1 AND (?2 IS NULL OR model = ?2) ORDER BY a.id", study_id, model)

    def list_after(self, analysis_id: int, limit: int) -> list[AnalysisRecord]:
        """Return the first `limit` analyses whose id is greater than `analysis_id`."""
        return self._select_records("a.id > ? ORDER BY a.id LIMIT ?", analysis_id, limit)

    def find_current(self, study_id: int, model: str) -> AnalysisRecord | None:
        """Return the current analysis of the study `study_id` by `model`, or None."""
        return next((analysis for analysis in self.list_for_study(study_id, model) if analysis.is_current), None)

    def insert_row(self, study_id: int, model: str, **columns: Any) -> AnalysisRecord:
        """Insert an analysis of the study `study_id` by `model`, and return it."""
        analysis_id = self._db.insert_row("analyses", study=study_id, model=model, **columns)
        return self._select_records("a.id = ?", analysis_id)[0]

    def insert_retraction(self, analysis_id: int, reason: str, now: float) -> None:
        """Mark the analysis `analysis_id` as withdrawn for `reason`, unless it already is."""
        self._db.execute("INSERT OR IGNORE INTO retractions VALUES (?, ?, ?)", analysis_id, now, reason)

    def insert_result(self, analysis_id: int, **columns: Any) -> None:
        """Record a result object of the analysis `analysis_id`."""
        self._db.insert_row("results", analysis=analysis_id, **columns)

    def list_results(self, analysis_id: int) -> list[ResultRow]:
        """Return the result objects of the analysis `analysis_id`, in the order in which they are sent."""
        return self._db.fetch_rows(ResultRow, f"{_SELECT_RESULTS} WHERE analysis = ? ORDER BY r.rowid", analysis_id)

    def list_sent_results(self, study_id: int, model: str) -> list[ResultRow]:
        """Return the result objects of `model` for `study_id`, except those whose deliveries have not begun."""
        return self._db.fetch_rows(
            ResultRow,
            f"{_SELECT_RESULTS} WHERE study = ? AND model = ? "
            "AND (SELECT ifnull(max(begun), 1) FROM deliveries d WHERE d.analysis = a.id)",
            *(study_id, model),
        )

    def has_result_uid(self, sop_uid: str) -> bool:
        """Return whether `sop_uid` is the UID of a result object."""
        return self._db.has_rows("SELECT 1 FROM results WHERE sop_uid = ?", sop_uid)

    def _select_records(self, condition: str, *parameters: Any) -> list[AnalysisRecord]:
        rows = self._db.fetch_all(f"{_SELECT_ANALYSES} WHERE {condition}", *parameters)
        return list(map(AnalysisRecord.from_row, rows))


class DeliveryTables(_Accessor):
    """The tables `deliveries` and `destinations`."""

    def find_row(self, delivery_id: int) -> DeliveryRow | None:
        """Return the delivery `delivery_id`, or None if it does not exist."""
        return self._db.fetch_one(DeliveryRow, "SELECT * FROM deliveries WHERE id = ?", delivery_id)

    def list_for_study(self, study_id: int, model: str | None = None) -> list[DeliveryRow]:
        """Return the deliveries of the study `study_id` for `model` or for all models, oldest first."""
        statement = "SELECT * FROM deliveries WHERE study = ?1 AND (?2 IS NULL OR model = ?2) ORDER BY id"
        return self._db.fetch_rows(DeliveryRow, statement, study_id, model)

    def list_pending(self, excluded_destinations: Collection[str] = (), limit: int = -1) -> list[DeliveryRow]:
        """Return the pending deliveries except to `excluded_destinations`, at most `limit` unless that is negative."""
        excluded = format_placeholders(excluded_destinations)
        statement = f"SELECT * FROM deliveries WHERE stage = ? AND destination NOT IN {excluded} LIMIT ?"
        return self._db.fetch_rows(DeliveryRow, statement, Stage.DELIVERING, *excluded_destinations, limit)

    def find_next(self, destination: str, now: float) -> DeliveryRow | None:
        """Return the most urgent delivery to `destination` that is due at `now`.

        Results are skipped while their model has an unrecorded task for the study, because the change may correct
        the patient or a laterality. A last attempt later than `now` means that the system clock was set back.
        """
        return self._db.fetch_one(
            DeliveryRow,
            "SELECT * FROM deliveries d WHERE destination = ? AND stage = ? AND (next_at <= ? OR tried_at > ?) "
            "AND NOT EXISTS (SELECT 1 FROM tasks t WHERE t.study = d.study AND t.model = d.model "
            "AND t.stage IN (?, ?, ?) AND NOT rejection) ORDER BY priority DESC, next_at LIMIT 1",
            *(destination, Stage.DELIVERING, now, now, *UNRECORDED_STAGES),
        )

    def insert_row(self, study_id: int, **columns: Any) -> None:
        """Insert a pending delivery for the study `study_id`."""
        self._db.insert_row("deliveries", study=study_id, stage=Stage.DELIVERING, **columns)

    def update_row(self, delivery_id: int, **columns: Any) -> None:
        """Set `columns` of the delivery `delivery_id`."""
        self._db.update_rows("deliveries", {"id": delivery_id}, **columns)

    def cancel_undelivered(self, deliveries: Iterable[DeliveryRow]) -> None:
        """Cancel those of `deliveries` that are pending or have failed."""
        for delivery in deliveries:
            if delivery.stage in (Stage.DELIVERING, Stage.FAILED):
                self.update_row(delivery.id, stage=CANCELLED)

    def requeue_failed(self, study_id: int) -> None:
        """Requeue the failed deliveries of the study `study_id`, but cancel those to a removed destination."""
        self._db.execute(
            "UPDATE deliveries SET stage = CASE WHEN destination IN (SELECT name FROM destinations "
            "WHERE in_use) THEN ? ELSE ? END WHERE study = ? AND +stage = ?",
            *(Stage.DELIVERING, CANCELLED, study_id, Stage.FAILED),
        )

    def reset_backoff(self) -> None:
        """Make every pending delivery due immediately, and unpause every destination."""
        self._db.update_rows("deliveries", {"stage": Stage.DELIVERING}, next_at=0)
        self._db.execute("UPDATE destinations SET paused_until = 0")

    def get_destination(self, name: str) -> DestinationRow:
        """Return the health of the destination `name`."""
        return self._db.fetch_one(DestinationRow, "SELECT * FROM destinations WHERE name = ?", name) or DestinationRow()

    def update_destination(self, name: str, **columns: Any) -> None:
        """Set `columns` of the destination `name`."""
        self._db.update_rows("destinations", {"name": name}, **columns)

    def set_destinations_in_use(self, names: Iterable[str]) -> None:
        """Mark the destinations in `names`, and no others, as in use."""
        self._db.execute("UPDATE destinations SET in_use = 0")
        for name in names:
            self._db.execute(
                "INSERT INTO destinations (name) VALUES (?) ON CONFLICT (name) DO UPDATE SET in_use = 1", name
            )


class ModelTables(_Accessor):
    """The tables `models`, `silent_phases` and `visibility`."""

    def get_silent_flags(self) -> dict[str, bool]:
        """Return whether each of the node's models is silent, by name and in the order of the settings."""
        rows = self._db.fetch_all("SELECT name, silent FROM models ORDER BY position")
        return {name: bool(silent) for name, silent in rows}

    def set_silent_flags(self, silent_by_model: Mapping[str, bool], today: str) -> None:
        """Replace the node's models with `silent_by_model`, and start or end their silent phases on `today`."""
        db = self._db
        db.execute("DELETE FROM models")
        for position, (name, silent) in enumerate(silent_by_model.items()):
            db.insert_row("models", name=name, position=position, silent=silent)
            if not silent:
                db.execute("UPDATE silent_phases SET end_day = ? WHERE model = ? AND end_day IS NULL", today, name)
            elif not db.has_rows("SELECT 1 FROM silent_phases WHERE model = ? AND end_day IS NULL", name):
                db.insert_row("silent_phases", model=name, first_day=today)

    def was_silent_on(self, model: str, day: str) -> bool:
        """Return whether the ISO date `day` is in a silent phase of `model` that has ended."""
        statement = "SELECT 1 FROM silent_phases WHERE model = ?1 AND first_day <= ?2 AND ?2 < end_day"
        return self._db.has_rows(statement, model, day)

    def get_visibility(self, study_id: int) -> dict[str, VisibilityRow]:
        """Return the current visibility for each model to which the study `study_id` has been assigned."""
        rows = self._db.fetch_rows(VisibilityRow, "SELECT * FROM visibility WHERE study = ? ORDER BY id", study_id)
        return {row.model: row for row in rows}

    def insert_visibility(self, study_id: int, visibility: VisibilityRow) -> None:
        """Make `visibility` current for its model and the study `study_id`."""
        self._db.insert_row("visibility", study=study_id, **vars(visibility))

    def list_ever_silent_studies(self) -> list[int]:
        """Return the ids of the studies that are, or have been, silent for any model."""
        return self._db.fetch_column("SELECT DISTINCT study FROM visibility WHERE NOT shown ORDER BY study")


class EventTables(_Accessor):
    """The tables `events`, `refusals` and `losses`, and the flag that marks a backup."""

    def insert_row(self, study_id: int | None, kind: EventKind, message: str, now: float) -> None:
        """Append `message` to the history of the study `study_id`, or to the node's history if that is None."""
        self._db.insert_row("events", study=study_id, at=now, kind=kind, words=message)

    def is_database_new(self) -> bool:
        """Return whether the database has no event and no study."""
        return not self._db.has_rows("SELECT 1 FROM events UNION ALL SELECT 1 FROM studies LIMIT 1")

    def get_last_start_time(self) -> float:
        """Return the time at which the node last started, or 0."""
        statement = "SELECT max(at) FROM events WHERE study IS NULL AND kind = ?"
        return float(self._db.fetch_scalar(statement, EventKind.STARTED) or 0)

    def insert_refusal(self, sender: str, status: int, reason: str, study_uid: str, now: float) -> None:
        """Record a refusal, unless one with the same `sender`, `reason` and `study_uid` is under a minute old."""
        if not self._db.has_rows(
            "SELECT 1 FROM (SELECT * FROM refusals ORDER BY id DESC LIMIT 100) "
            "WHERE sender = ? AND reason = ? AND study_uid = ? AND at BETWEEN ? AND ?",
            *(sender, reason, study_uid, now - 60, now),
        ):
            self._db.insert_row("refusals", at=now, status=status, sender=sender, reason=reason, study_uid=study_uid)

    def list_losses(self) -> list[LossRow]:
        """Return all recorded data losses."""
        return self._db.fetch_rows(LossRow, "SELECT * FROM losses")

    def insert_loss(self, first_version: int, now: float) -> None:
        """Record a data loss, after which results for exams up to `now` start at `first_version`."""
        self._db.insert_row("losses", at=now, first_version=first_version)

    def pop_backup_flag(self) -> bool:
        """Return whether the database is marked as a backup, and remove the mark."""
        is_backup = self._db.has_rows("SELECT 1 FROM flags WHERE name = 'backup'")
        self._db.execute("DELETE FROM flags WHERE name = 'backup'")
        return is_backup


class ErasureStatements(_Accessor):
    """The statements that find a patient's rows and delete them. The caller deletes the files first."""

    def find_patient_studies(self, patient_id: str) -> list[int]:
        """Return the ids of the studies that have ever had an image or analysis with `patient_id`."""
        return self._db.fetch_column(
            "SELECT study FROM images WHERE patient_id = ?1 UNION SELECT study FROM analyses WHERE patient_id = ?1",
            patient_id,
        )

    def list_patient_ids(self, study_id: int) -> list[str]:
        """Return the patient ids of all images and analyses that the study `study_id` has ever had."""
        return self._db.fetch_column(
            "SELECT patient_id FROM images WHERE study = ?1 UNION SELECT patient_id FROM analyses WHERE study = ?1",
            study_id,
        )

    def list_unmoved_digests(self, study_ids: Collection[int]) -> set[str]:
        """Return the pixel digests of all images of `study_ids`, except images that moved to another study."""
        statement = (
            "SELECT digest FROM pixels JOIN images i ON i.id = pixels.image LEFT JOIN withdrawals w ON w.image = i.id "
            f"WHERE i.study IN {format_placeholders(study_ids)} AND cause IS NOT ?"
        )
        return set(self._db.fetch_column(statement, *study_ids, WithdrawalCause.MOVED))

    def find_move_sources(self, digests: Collection[str]) -> set[int]:
        """Return the ids of the studies from which an image with one of `digests` has moved."""
        statement = (
            "SELECT study FROM pixels JOIN withdrawals USING (image) "
            f"WHERE digest IN {format_placeholders(digests)} AND cause = ?"
        )
        return set(self._db.fetch_column(statement, *digests, WithdrawalCause.MOVED))

    def list_view_digests(self, study_id: int) -> set[str | None]:
        """Return the pixel digests of all views that the study `study_id` has had, with None for an unread view."""
        statement = "SELECT digest FROM images LEFT JOIN pixels ON image = id WHERE study = ? AND view IS NOT NULL"
        return set(self._db.fetch_column(statement, study_id))

    def list_patient_files(self, study_id: int, patient_id: str) -> list[FileRow]:
        """Return the result files for `patient_id` in the study `study_id`, and the files that may name the patient.

        A rejection note is recorded with no patient id, but its file contains one.
        """
        return self._db.fetch_rows(
            FileRow,
            "SELECT * FROM files WHERE analysis IN (SELECT id FROM analyses WHERE study = ?1 AND patient_id = ?2) "
            "OR image IN (SELECT id FROM images WHERE study = ?1 AND patient_id = '' AND NOT mammography)",
            *(study_id, patient_id),
        )

    @contextmanager
    def allow_deletion(self) -> Iterator[None]:
        """Let the open transaction delete from the append-only tables."""
        self._db.insert_row("flags", name="erasing")
        yield
        self._db.execute("DELETE FROM flags WHERE name = 'erasing'")

    def delete_study(self, study: StudyRow) -> None:
        """Delete `study` and every row that refers to it."""
        self._db.execute("DELETE FROM withdrawals WHERE study = ?", study.id)
        self._delete_analyses_and_images("study = ?", study.id)
        self._db.execute("DELETE FROM refusals WHERE study_uid = ?", study.uid)
        for table in ("tasks", "visibility", "events"):
            self._db.execute(f"DELETE FROM {table} WHERE study = ?", study.id)
        self._db.execute("DELETE FROM studies WHERE id = ?", study.id)

    def delete_patient_rows(self, study_id: int, patient_id: str) -> None:
        """Delete the analyses and images with `patient_id` from the study `study_id`."""
        self._delete_analyses_and_images("study = ? AND patient_id = ?", study_id, patient_id)

    def purge_deleted_data(self) -> bool:
        """Remove deleted data from the free pages and the write-ahead log. Return False if a reader blocks the latter.

        `secure_delete` is not enough, because the file may have free pages that were written without it.
        """
        self._db.execute("VACUUM")
        return not self._db.fetch_scalar("PRAGMA wal_checkpoint(TRUNCATE)")

    def _delete_analyses_and_images(self, condition: str, *parameters: Any) -> None:
        for parent, column, children in (
            ("analyses", "analysis", ("deliveries", "results", "retractions")),
            ("images", "image", ("pixels", "withdrawals")),
        ):
            for child in children:
                statement = f"DELETE FROM {child} WHERE {column} IN (SELECT id FROM {parent} WHERE {condition})"
                self._db.execute(statement, *parameters)
            self._db.execute(f"DELETE FROM {parent} WHERE {condition}", *parameters)
