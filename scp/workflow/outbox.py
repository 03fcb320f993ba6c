"""The delivery queue: claiming the next delivery to a destination, and recording each attempt."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from reports.settings import ResultReference
from scp import disk
from scp.database.rows import AnalysisRecord, DeliveryRow
from scp.database.schema import CANCELLED, EventKind, Stage
from scp.settings import Destination
from scp.workflow import State
from scp.workflow.scheduling import update_stage


@dataclass(frozen=True)
class Delivery:
    """One version of one model's results, or their rejection note, for one destination."""

    id: int
    study_id: int
    attempts: int
    created_at: float
    analysis: AnalysisRecord
    sent_analyses: tuple[AnalysisRecord, ...]  # every earlier version that the destination may have received
    active_analyses: tuple[AnalysisRecord, ...]  # those of them that the destination may still treat as current
    files: tuple[Path, ...]  # of the kinds that the destination is configured for
    checksums: tuple[str, ...]
    rejected_results: tuple[ResultReference, ...] | None = None  # set only for a rejection note

    def is_intact(self) -> bool:
        """Return whether the files still have their checksums."""
        return tuple(map(disk.compute_checksum, self.files)) == self.checksums


@dataclass(frozen=True)
class DeliveryFailure:
    """The reason why a delivery attempt failed."""

    reason: str  # contains no patient details
    cause: str | None = None
    is_permanent: bool = False
    comment: str = ""  # the destination's own message
    retry_after_s: float = 0  # the delay that the destination requested


class Outbox:
    """The queue of deliveries. Each public method is one transaction."""

    def __init__(self, state: State) -> None:
        self._state, self._db, self._settings = state, state.db, state.settings

    def claim_delivery(self, destination: Destination) -> Delivery | None:
        """Return the next due delivery to `destination` and mark it as begun, or return None."""
        deliveries = self._db.deliveries
        with self._state.transaction():
            now, health = self._state.get_time(), deliveries.get_destination(destination.name)
            if health.tried_at and health.tried_at <= now < health.paused_until:
                return None
            row = deliveries.find_next(destination.name, now)
            if row is None:
                return None
            if not row.begun:
                deliveries.update_row(row.id, begun=True)
            return self._load_delivery(row, destination)

    def record_attempt(self, delivery: Delivery, failure: DeliveryFailure | None = None) -> None:
        """Record an attempt at `delivery`. After a transient `failure`, it is retried with exponential backoff."""
        with self._state.transaction():
            row = self._db.deliveries.find_row(delivery.id)
            if row is None:  # the patient was erased during the attempt
                return
            now = self._state.get_time()
            backoff_s = min(self._settings.limits.retry_s, 2 ** min(row.attempts, 30))
            reason, cause, comment = (failure.reason, failure.cause, failure.comment) if failure else (None, None, None)
            self._db.deliveries.update_row(
                row.id,
                stage=self._compute_next_stage(row, failure),
                attempts=row.attempts + 1,
                tried_at=now,
                next_at=now + backoff_s,
                reason=reason,
                cause=cause,
                comment=comment,
            )
            self._update_health(row.destination, failure, now)
            name = f"{delivery.analysis.model} v{delivery.analysis.version}"
            subject = f"the note that rejects {name}" if row.rejection else name
            if failure is None:
                self._state.add_event(row.study, EventKind.DELIVERED, f"Delivered {subject} to {row.destination}")
            elif reason != row.reason:
                message = f"Could not deliver {subject} to {row.destination}: {reason}"
                self._state.add_event(row.study, EventKind.ERROR, message)
            update_stage(self._state, row.study)

    def _compute_next_stage(self, row: DeliveryRow, failure: DeliveryFailure | None) -> str:
        if failure is None:
            return Stage.DELIVERED
        if not failure.is_permanent or row.stage == CANCELLED:
            return row.stage
        were_results_delivered = any(
            (other.analysis, other.destination, other.stage) == (row.analysis, row.destination, Stage.DELIVERED)
            for other in self._db.deliveries.list_for_study(row.study)
        )
        # An archive may refuse a rejection note for objects that it never received.
        return CANCELLED if row.rejection and not were_results_delivered else Stage.FAILED

    def _update_health(self, name: str, failure: DeliveryFailure | None, now: float) -> None:
        deliveries = self._db.deliveries
        if failure is None:
            deliveries.update_destination(
                name, tried_at=now, delivered_at=now, failing_since=None, reason=None, cause=None
            )
        else:
            deliveries.update_destination(
                name,
                tried_at=now,
                failing_since=deliveries.get_destination(name).failing_since or now,
                paused_until=now + failure.retry_after_s,
                reason=failure.reason,
                cause=failure.cause,
            )

    def _load_delivery(self, row: DeliveryRow, destination: Destination) -> Delivery:
        def is_requested(kinds_json: str | None) -> bool:
            return not set(json.loads(kinds_json or "[]")).isdisjoint(destination.kinds)

        db = self._db
        analyses = {analysis.id: analysis for analysis in db.analyses.list_for_study(row.study, row.model)}
        files, rejected_results = [], None
        if row.rejection:
            # Keep the order of sending: dcm4chee rejects a note's objects in turn, and stops at one that it lacks.
            results = db.analyses.list_results(row.analysis)
            rejected_results = tuple(result.reference for result in results if is_requested(result.answers))
        else:
            study_files = db.files.list_for_study(row.study)
            files = [file for file in study_files if file.analysis == row.analysis and is_requested(file.answers)]
        earlier_deliveries = [
            other
            for other in db.deliveries.list_for_study(row.study, row.model)
            if other.destination == row.destination
            and other.analysis < row.analysis
            and other.begun
            and not other.rejection
        ]
        return Delivery(
            id=row.id,
            study_id=row.study,
            attempts=row.attempts,
            created_at=row.at,
            analysis=analyses[row.analysis],
            sent_analyses=tuple(analyses[delivery.analysis] for delivery in earlier_deliveries),
            active_analyses=tuple(analyses[analysis_id] for analysis_id in _list_active_ids(earlier_deliveries)),
            files=tuple(db.spool / file.name for file in files),
            checksums=tuple(file.checksum for file in files),
            rejected_results=rejected_results,
        )


def _list_active_ids(deliveries: Sequence[DeliveryRow]) -> list[int]:
    """Return the analysis ids of the last successful one of `deliveries` and of all later ones."""
    analysis_ids: list[int] = []
    for delivery in deliveries:
        if delivery.stage == Stage.DELIVERED:
            analysis_ids.clear()
        analysis_ids.append(delivery.analysis)
    return list(dict.fromkeys(analysis_ids))
