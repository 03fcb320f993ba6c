"""Read-only queries for the commands, the status page and the drift monitor."""

import json
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from dicom_ai.mammogram.views import View
from scp.database import Database, migrated_rows
from scp.database.connection import UNIT_ALARMS_FILE
from scp.database.rows import (
    AnalysisRecord,
    DeliveryRecord,
    DestinationRecord,
    Event,
    ImageRecord,
    RefusalRecord,
    SenderRecord,
    StudyGroup,
    StudyRecord,
    StudyRow,
    UnitAlarm,
    VisibilityRow,
    get_study_group,
)
from scp.database.schema import EventKind, Outcome, Stage

_STUDY_ID_PATTERN = re.compile(r"#([1-9][0-9]{0,16})")
_SELECT_STUDY_IDS_BY_IDENTIFIER = """
SELECT id FROM studies WHERE uid = ?1
UNION SELECT study FROM images WHERE sop_uid = ?1 OR patient_id = ?1 OR accession_number = ?1
UNION SELECT study FROM analyses WHERE patient_id = ?1 OR accession_number = ?1
UNION SELECT study FROM analyses WHERE id IN (SELECT analysis FROM results WHERE sop_uid = ?1)
"""
_SELECT_EVENTS = "SELECT at, kind, words AS message FROM events"


class RecordReader:
    """Read-only access to the studies, analyses, deliveries and history in `database`."""

    def __init__(self, database: Database) -> None:
        self._db = database

    def count_by_stage(self) -> dict[Stage, int]:
        """Return the number of studies in each stage."""
        rows = self._db.fetch_all("SELECT stage, count(*) FROM studies GROUP BY stage")
        return dict.fromkeys(Stage, 0) | {Stage(stage): count for stage, count in rows}

    def count_by_group(self) -> dict[StudyGroup, int]:
        """Return the number of studies in each group."""
        counts = dict.fromkeys(StudyGroup, 0)
        for stage, outcome, count in self._db.fetch_all("SELECT stage, outcome, count(*) FROM studies GROUP BY 1, 2"):
            counts[get_study_group(Stage(stage), Outcome(outcome) if outcome else None)] += count
        return counts

    def summarize_failures(self) -> list[tuple[int, StudyRecord]]:
        """Return, for each cause, the number of failed studies and the newest of them."""
        statement = "SELECT count(*), max(last_at), id FROM studies WHERE stage = ? GROUP BY cause ORDER BY 2 DESC"
        rows = self._db.fetch_all(statement, Stage.FAILED)
        return [(count, study) for count, _, study_id in rows if (study := self.get_study(study_id))]

    def get_longest_wait_s(self) -> float:
        """Return the queue's lag: the time since the quiet period of the oldest unanalysed study ended."""
        due_at = self._db.fetch_scalar(
            "SELECT min(due_at) FROM studies WHERE stage IN (?, ?) AND quiet", Stage.WAITING, Stage.ANALYSING
        )
        return max(0.0, time.time() - due_at) if due_at else 0.0

    def list_studies(
        self,
        limit: int = 50,
        stage: Stage | None = None,
        *,
        group: StudyGroup | None = None,
        sender: str | None = None,
        after: int | None = None,
    ) -> list[StudyRecord]:
        """Return the newest `limit` studies that match `stage`, `group` and `sender`, or all if `limit` is negative.

        For the next page, pass the id of the previous page's last study as `after`.
        """
        filters = {
            "stage = ?": stage,
            "sender = ?": sender,
            "(last_at, id) < (SELECT last_at, id FROM studies WHERE id = ?)": after,
        }
        filters = {condition: value for condition, value in filters.items() if value is not None}
        where = " AND ".join([*filters, _build_group_condition(group) if group else "1"])
        statement = f"SELECT * FROM studies WHERE {where} ORDER BY last_at DESC, id DESC LIMIT ?"
        return list(map(self._build_study_record, self._db.fetch_rows(StudyRow, statement, *filters.values(), limit)))

    def find_studies(self, identifier: str, limit: int = -1) -> list[StudyRecord]:
        """Return the newest `limit` studies that have, or once had, exactly this `identifier`.

        The identifier is an accession number, a patient id, the UID of a study, image or result, or a study id
        written as "#12". A plain "12" is never a study id, because an unknown accession number would then match
        another patient's study.
        """
        identifier = identifier.strip().encode(errors="replace").decode()
        if match := _STUDY_ID_PATTERN.fullmatch(identifier):
            study = self.get_study(int(match[1]))
            return [study] if study else []
        statement = f"SELECT * FROM studies WHERE id IN ({_SELECT_STUDY_IDS_BY_IDENTIFIER}) ORDER BY last_at DESC"
        rows = self._db.fetch_rows(StudyRow, f"{statement} LIMIT ?2", identifier or None, limit)
        return list(map(self._build_study_record, rows))

    def get_study(self, study_id: int) -> StudyRecord | None:
        """Return the study `study_id`, or None if it does not exist."""
        study = self._db.studies.find_row(study_id) if 0 < study_id < 2**63 else None
        return self._build_study_record(study) if study else None

    def get_study_history(self, study_id: int) -> list[Event]:
        """Return all events of the study `study_id`, oldest first."""
        events = [*self._iter_image_events(study_id), *self._iter_model_events(study_id)]
        events += self._db.fetch_rows(Event, f"{_SELECT_EVENTS} WHERE study = ? ORDER BY id", study_id)
        statement = "SELECT r.* FROM refusals r JOIN studies s ON uid = study_uid WHERE s.id = ?"
        for refusal in self._db.fetch_rows(RefusalRecord, statement, study_id):
            message = f"Refused an object from {refusal.sender}: {refusal.reason}"
            events.append(Event(refusal.at, EventKind.ERROR, message))
        return sorted(events, key=lambda event: event.at)

    def get_node_history(self, limit: int = 50) -> list[Event]:
        """Return the last `limit` events that belong to no study, such as starts and backups, newest first."""
        return self._db.fetch_rows(Event, f"{_SELECT_EVENTS} WHERE study IS NULL ORDER BY id DESC LIMIT ?", limit)

    def list_images(self, study_id: int) -> list[ImageRecord]:
        """Return the images of the study `study_id` in order of arrival, including withdrawn ones."""
        return self._db.fetch_rows(
            ImageRecord,
            "SELECT i.*, w.cause AS withdrawal_cause, "
            "EXISTS (SELECT 1 FROM files WHERE image = i.id AND NOT damaged) AS in_spool "
            "FROM images i LEFT JOIN withdrawals w ON w.image = i.id WHERE i.study = ? ORDER BY i.id",
            study_id,
        )

    def list_analyses(self, study_id: int) -> list[AnalysisRecord]:
        """Return every version of every model's analysis of the study `study_id`, oldest first."""
        return self._db.analyses.list_for_study(study_id)

    def iter_analyses(self, after: int = 0) -> Iterator[AnalysisRecord]:
        """Yield every analysis whose id is greater than `after`, in order of id."""
        while analyses := self._db.analyses.list_after(after, limit=1000):
            yield from analyses
            after = analyses[-1].id

    def list_score_columns(self) -> list[str]:
        """Return the columns that occur in the score row of any analysis, in order of first occurrence."""
        columns: dict[str, None] = {}
        last_id = 0
        while rows := self._db.fetch_all("SELECT id, row FROM analyses WHERE id > ? ORDER BY id LIMIT 1000", last_id):
            columns |= dict.fromkeys(column for row in rows for column in json.loads(row["row"]))
            last_id = rows[-1]["id"]
        return list(columns)

    def list_versions(self) -> set[tuple[str, str, int]]:
        """Return the study UID, model and version of every analysis."""
        rows = self._db.fetch_all("SELECT uid, model, version FROM analyses JOIN studies s ON s.id = study")
        return {(study_uid, model, version) for study_uid, model, version in rows}

    def find_withdrawn_results(self) -> set[tuple[int, str]]:
        """Return each pair of study id and model whose latest analysis has been withdrawn."""
        rows = self._db.fetch_all(
            "SELECT study, model FROM retractions CROSS JOIN analyses a ON a.id = analysis WHERE NOT EXISTS "
            "(SELECT 1 FROM analyses b WHERE b.study = a.study AND b.model = a.model AND b.version > a.version)"
        )
        return {(study_id, model) for study_id, model in rows}

    def list_deliveries(self, study_id: int) -> list[DeliveryRecord]:
        """Return the deliveries of the study `study_id`, oldest first."""
        return self._db.fetch_rows(
            DeliveryRecord,
            "SELECT destination, d.model, version, rejection, stage, attempts, tried_at, "
            "CASE stage WHEN ? THEN max(next_at, d.at) END AS next_at, reason, cause, comment "
            "FROM deliveries d JOIN analyses a ON a.id = analysis WHERE d.study = ? ORDER BY d.id",
            *(Stage.DELIVERING, study_id),
        )

    def list_destinations(self, names: Sequence[str] = ()) -> list[DestinationRecord]:
        """Return the destinations in `names`, and any with deliveries that is in use or has a backlog."""
        counts: dict[str, dict[str, int]] = {name: {} for name in names}
        statement = "SELECT destination, stage, count(*) FROM deliveries GROUP BY 1, 2"
        for name, stage, count in self._db.fetch_all(statement):
            counts.setdefault(name, {})[stage] = count
        in_use = {*names, *self._db.fetch_column("SELECT name FROM destinations WHERE in_use")}
        records = [self._build_destination_record(name, stage_counts) for name, stage_counts in counts.items()]
        return [record for record in records if record.name in in_use or record.waiting or record.failed]

    def list_senders(self) -> list[SenderRecord]:
        """Return the outcome counts of each sender. A study counts for the sender of its first object."""
        outcomes: dict[str, dict[Outcome | None, int]] = defaultdict(dict)
        last_times: dict[str, float] = defaultdict(float)
        for sender, outcome, count, last_at in self._db.fetch_all(
            "SELECT sender, outcome, count(*), max(last_at) FROM studies GROUP BY sender, outcome"
        ):
            outcomes[sender][Outcome(outcome) if outcome else None] = count
            last_times[sender] = max(last_times[sender], last_at)
        return [SenderRecord(sender, last_times[sender], counts) for sender, counts in outcomes.items()]

    def list_refusals(self, limit: int = 50, *, after: int | None = None) -> list[RefusalRecord]:
        """Return the newest `limit` refusals. For the next page, pass the previous page's last id as `after`."""
        statement = "SELECT * FROM refusals WHERE id < ? ORDER BY id DESC LIMIT ?"
        return self._db.fetch_rows(RefusalRecord, statement, after or 2**62, limit)

    def _iter_image_events(self, study_id: int) -> Iterator[Event]:
        for image in self._db.fetch_all(
            "SELECT i.*, w.at AS withdrawn_at, cause FROM images i LEFT JOIN withdrawals w ON w.image = i.id "
            "WHERE i.study = ? ORDER BY i.id",
            study_id,
        ):
            name = f"{image['view'] or 'object'} {image['sop_uid']}".strip()
            yield Event(image["at"], EventKind.RECEIVED, f"Received {name} from {image['sender'] or 'the spool'}")
            if image["cause"]:
                yield Event(image["withdrawn_at"], EventKind.WITHDRAWN, f"Withdrew {name}: {image['cause']}")

    def _iter_model_events(self, study_id: int) -> Iterator[Event]:
        statement = "SELECT * FROM visibility WHERE study = ? AND (released OR NOT shown)"
        for visibility in self._db.fetch_rows(VisibilityRow, statement, study_id):
            kind = EventKind.SHOWN if visibility.shown else EventKind.SILENT
            yield Event(visibility.at, kind, f"Results of {visibility.model} are {kind}: {visibility.reason}")
        for analysis in self.list_analyses(study_id):
            name = f"{analysis.model} v{analysis.version}"
            origin = f"model hash {analysis.row.get('model_hash', 'unknown')[:12]}, dicom-ai {analysis.software}"
            yield Event(analysis.analysed_at, EventKind.ANALYSED, f"{name}: {describe_outcome(analysis)} ({origin})")
            if reason := analysis.retraction_reason:
                retracted_at = self._db.fetch_scalar("SELECT at FROM retractions WHERE analysis = ?", analysis.id)
                yield Event(retracted_at, EventKind.WITHDRAWN, f"Withdrew the result {name}: {reason}")

    def _build_destination_record(self, name: str, stage_counts: dict[str, int]) -> DestinationRecord:
        health = self._db.deliveries.get_destination(name)
        next_at = self._db.fetch_scalar(
            "SELECT min(max(next_at, at)) FROM deliveries WHERE destination = ? AND stage = ?", name, Stage.DELIVERING
        )
        return DestinationRecord(
            name=name,
            waiting=stage_counts.get(Stage.DELIVERING, 0),
            delivered=stage_counts.get(Stage.DELIVERED, 0),
            failed=stage_counts.get(Stage.FAILED, 0),
            tried_at=health.tried_at,
            last_error=health.reason,
            cause=health.cause,
            delivered_at=health.delivered_at,
            failing_since=health.failing_since,
            next_at=next_at and max(next_at, health.paused_until),
        )

    def _build_study_record(self, study: StudyRow) -> StudyRecord:
        waiting_for, waiting_until = self._describe_wait(study)
        latest_by_model = {analysis.model: analysis for analysis in self.list_analyses(study.id)}
        return StudyRecord(
            id=study.id,
            uid=study.uid,
            stage=study.stage,
            outcome=study.outcome,
            reason=study.reason,
            cause=study.cause,
            sender=study.sender,
            first_at=study.first_at,
            last_at=study.last_at,
            finished_at=study.finished_at,
            waiting_for=waiting_for,
            waiting_until=waiting_until,
            analysis_s=study.analysis_s,
            analyses=tuple(sorted(latest_by_model.values(), key=lambda analysis: (not analysis.shown, analysis.model))),
        )

    def _describe_wait(self, study: StudyRow) -> tuple[str | None, float | None]:
        """Return what `study` is waiting for, and when that wait times out."""
        if study.stage not in (Stage.WAITING, Stage.HELD):
            return None, None
        if study.quiet:
            return "the PACS" if study.awaits_pacs else "a worker", None
        statement = "SELECT view FROM images JOIN files ON image = id WHERE images.study = ?"
        spooled_views = self._db.fetch_column(statement, study.id)
        missing_views = [view for view in View if view not in spooled_views]
        description = f"the view{'s' if len(missing_views) > 1 else ''} {', '.join(missing_views)}"
        return description if missing_views else "any further image", study.due_at


def load_unit_alarms(data_dir: Path) -> list[UnitAlarm]:
    """Return the alarms that the node cached in `data_dir`, or an empty list if the file is missing or corrupt."""
    try:
        return [UnitAlarm(**alarm) for alarm in json.loads((data_dir / UNIT_ALARMS_FILE).read_bytes())]
    except FileNotFoundError, ValueError, TypeError:
        return []


def describe_outcome(analysis: AnalysisRecord) -> str:
    """Return the outcome of `analysis` as text, with its reason if it has one."""
    if migrated_rows.is_overwritten(analysis):
        return migrated_rows.OVERWRITTEN_OUTCOME
    reason = analysis.row["reason"]
    if not reason:
        return analysis.outcome
    return str(reason) if analysis.outcome in (Outcome.PASSED_OVER, Outcome.WITHDRAWN) else f"not analysed: {reason}"


def format_time(timestamp: float | None) -> str:
    """Return `timestamp` in the local time zone, or an empty string if it is None or 0."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(timestamp)) if timestamp else ""


def _build_group_condition(group: StudyGroup) -> str:
    """Return an SQL condition that selects the studies in `group`. It interpolates only enum values."""
    stages = [stage for stage in Stage if any(get_study_group(stage, outcome) is group for outcome in Outcome)]
    outcomes = [outcome for outcome in Outcome if get_study_group(stages[0], outcome) is group]
    condition = f"stage IN ({', '.join(repr(stage.value) for stage in stages)})"
    return f"{condition} AND outcome = {outcomes[0].value!r}" if len(outcomes) == 1 else condition
