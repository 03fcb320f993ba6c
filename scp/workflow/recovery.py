"""Start-up recovery: resuming the last run's work, and reconciling the database with the spool."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from datetime import date
from enum import Enum, auto
from pathlib import Path

from dicom_ai import __version__
from dicom_ai.errors import UnusableImageError
from dicom_ai.io.files import sync_directory
from dicom_ai.mammogram.headers.attributes import get_text
from dicom_ai.mammogram.headers.parsing import read_header
from reports.sources import is_own_result
from scp import disk
from scp.database.connection import UNCLAIMED_DIRECTORY
from scp.database.schema import UNRECORDED_STAGES, VERSIONS_PER_LOSS, Cause, EventKind, Stage
from scp.network.store_handler import ReceivedObject, RefusedError, parse_received_object
from scp.workflow import State
from scp.workflow.receiving import Inbox
from scp.workflow.scheduling import enqueue_study, has_mammogram, start_quiet_period, update_stage

log = logging.getLogger(__name__)


class _NonImage(Enum):
    """The kinds of unregistered spool file that cannot be ingested."""

    OWN_RESULT = auto()
    UNREADABLE = auto()


def recover_state(state: State, silent_by_model: Mapping[str, bool], model_description: str = "") -> None:
    """Bring `state` to a consistent starting point, however the last run ended. Opens its own transactions.

    Args:
        silent_by_model: Whether each of the node's models is silent, by name.
        model_description: The text that names the models in the node's history.
    """
    db = state.db
    db.spool.mkdir(mode=0o700, exist_ok=True)
    sync_directory(db.data_dir)
    with state.transaction():
        is_database_new = db.events.is_database_new()
        message = f"Started dicom-ai {__version__} with {model_description or ', '.join(silent_by_model)}"
        state.add_event(None, EventKind.STARTED, message)
        db.models.set_silent_flags(silent_by_model, date.fromtimestamp(state.get_time()).isoformat())
        _resume_studies(state, silent_by_model)
        _resume_deliveries(state)
        trash_names = db.files.list_trash()
    state.delete_files([*trash_names, *(path.name for path in db.spool.glob(".*.partial"))])
    registered_names = db.files.list_names()
    unregistered_paths = [path for path in db.spool.iterdir() if path.name not in registered_names and path.is_file()]
    arrivals = {path: _read_arrival(state, path) for path in sorted(unregistered_paths, key=_get_mtime_ns)}
    # A crash can leave an unacknowledged image, but never an unregistered result or an image older than the database.
    has_lost_data = (is_database_new and bool(arrivals)) or _NonImage.OWN_RESULT in arrivals.values()
    with state.transaction():
        if db.events.pop_backup_flag() or has_lost_data:
            _record_data_loss(state)
    _ingest_files(state, arrivals)


def _resume_studies(state: State, silent_by_model: Mapping[str, bool]) -> None:
    db = state.db
    # A task that was running may have crashed the node, so it goes to the end of the queue.
    db.tasks.requeue_running(state.get_time())
    if not state.settings.pacs:
        db.studies.cancel_pacs_queries()
    shown_models = {model for model, silent in silent_by_model.items() if not silent}
    for study in db.studies.list_in_stages(UNRECORDED_STAGES):
        new_models = silent_by_model.keys() - db.models.get_visibility(study.id).keys()
        has_new_model = bool(new_models) and has_mammogram(db.images.list_current(study.id))
        # Held results that were created to be shown must not be sent if their model has become silent.
        held_models = {task.model for task in db.tasks.list_for_study(study.id) if task.stage is Stage.HELD}
        if has_new_model or not shown_models.issuperset(held_models):
            enqueue_study(state, study.id, changed=True, immediately=study.quiet)
            db.studies.update_row(study.id, start_at=study.start_at, due_at=study.due_at)
        if not study.quiet:  # nothing could arrive while the node was down, so downtime does not count as quiet
            start_quiet_period(state, study.id)
        if study.stage is not Stage.WAITING or study.awaits_pacs:
            update_stage(state, study.id)


def _resume_deliveries(state: State) -> None:
    deliveries, names = state.db.deliveries, [destination.name for destination in state.settings.effective_destinations]
    deliveries.set_destinations_in_use(names)
    for delivery in deliveries.list_pending(excluded_destinations=names):
        reason = "it is no longer in the settings"
        deliveries.update_row(delivery.id, stage=Stage.FAILED, cause=Cause.DESTINATION_GONE, reason=reason)
        update_stage(state, delivery.study)


def _record_data_loss(state: State) -> None:
    """Raise the first version number of later results above any that the node may have sent and has no record of."""
    first_version = max((loss.first_version for loss in state.db.events.list_losses()), default=1) + VERSIONS_PER_LOSS
    state.db.events.insert_loss(first_version, state.get_time())
    message = f"The record is a backup, or is behind the spool. Results for exams up to today start at v{first_version}"
    state.add_event(None, EventKind.NODE, message)
    log.warning(message)


def _get_mtime_ns(path: Path) -> int:
    return path.stat().st_mtime_ns


def _read_arrival(state: State, path: Path) -> ReceivedObject | _NonImage:
    try:
        header = read_header(path)
        if is_own_result(header):
            return _NonImage.OWN_RESULT
        arrival = parse_received_object(
            path, header, get_text(header.file_meta, "SendingApplicationEntityTitle"), state.settings
        )
    except UnusableImageError:
        return _NonImage.UNREADABLE
    return replace(arrival, checksum=disk.compute_checksum(path))


def _ingest_files(state: State, arrivals: Mapping[Path, ReceivedObject | _NonImage]) -> None:
    """Record `arrivals`, which are sorted by modification time. A gap over `quiet_s` in a study starts a new round."""
    inbox, last_mtimes_ns = Inbox(state), dict[str, int]()
    for path, arrival in arrivals.items():
        if not isinstance(arrival, ReceivedObject):
            _move_to_unclaimed(state, path)
            continue
        mtime_ns = _get_mtime_ns(path)
        gap_s = (mtime_ns - last_mtimes_ns.get(arrival.study_uid, mtime_ns)) / 1e9
        last_mtimes_ns[arrival.study_uid] = mtime_ns
        if gap_s > state.settings.quiet_s:
            state.db.studies.increment_round(arrival.study_uid)
        try:
            if not inbox.record_object(arrival):  # a duplicate, or a withdrawn image
                path.unlink()
        except RefusedError:
            _move_to_unclaimed(state, path)
    if arrivals:
        image_count = sum(isinstance(arrival, ReceivedObject) for arrival in arrivals.values())
        log.warning(
            "Spool files that were not in the database: %d, of which %d were ingested", len(arrivals), image_count
        )


def _move_to_unclaimed(state: State, path: Path) -> None:
    directory = state.db.data_dir / UNCLAIMED_DIRECTORY
    directory.mkdir(mode=0o700, exist_ok=True)
    path.replace(directory / path.name)
