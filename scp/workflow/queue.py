"""The analysis queue: the steps from claiming a study for a worker to recording its results."""

import base64
import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import date
from typing import Any

from dicom_ai import __version__
from dicom_ai.io.files import write_atomic
from scp import disk
from scp.database.rows import AnalysisRecord, TaskRow
from scp.database.schema import Cause, EventKind, Outcome, Redo, Stage
from scp.workflow import State
from scp.workflow.messages import Failure, InputFile, Job, StudyInspection, Task, TaskResult
from scp.workflow.planning import get_contacted_destinations, plan_task, select_destinations
from scp.workflow.scheduling import list_input_images, schedule_pacs_query, start_quiet_period, update_stage
from scp.workflow.withdrawal import (
    cancel_deliveries,
    retract_analysis,
    withdraw_moved_images,
    withdraw_relabelled_images,
)

_RECENT_DAYS = 3
_MAX_CONSECUTIVE_RECENT = 9  # after this many recent exams, the longest-waiting study goes next


class AnalysisQueue:
    """The queue of analysis tasks. Each public method opens its own transaction."""

    def __init__(self, state: State) -> None:
        self._state, self._db, self._settings = state, state.db, state.settings
        self._consecutive_recent_count = 0

    def claim_job(self, models: Collection[str]) -> Job | None:
        """Return the next job for a worker that has loaded `models`, or None.

        The attempt is counted now, in case the study crashes the node.
        """
        with self._state.transaction():
            # Retired models are not excluded, because any worker can withdraw their results.
            excluded_models = [model for model in self._db.models.get_silent_flags() if model not in models]
            first_task = self._select_next_task(excluded_models)
            if first_task is None:
                return None
            study_id, attempts, max_attempts = first_task.study, first_task.attempts, self._settings.limits.attempts
            job_models = [
                task.model
                for task in self._db.tasks.list_for_study(study_id)
                if task.stage is Stage.WAITING and task.attempts == attempts and task.model not in excluded_models
            ]
            abort_reason = None
            if attempts >= max_attempts:
                abort_reason = f"set aside after {max_attempts} attempts at analysis"
                abort_reason += f" ({first_task.reason})" if first_task.reason else ""
            for model in job_models:
                if attempts > max_attempts:  # creating the "not analysed" result has failed too
                    self._fail_task(study_id, model, Failure(Cause.SET_ASIDE, f"{abort_reason}; nothing was sent"))
                else:
                    self._db.tasks.update_row(study_id, model, stage=Stage.ANALYSING, attempts=attempts + 1)
            update_stage(self._state, study_id)
            if attempts > max_attempts:
                return None
            inputs = tuple(
                InputFile(image.id, self._db.spool / image.file_name, image.file_checksum, image.round)
                for image in list_input_images(self._state, study_id)
                if image.is_file_available
            )
            visibility = self._db.models.get_visibility(study_id)
            job_models.sort(key=lambda model: (not visibility[model].shown, model))
            return Job(study_id, self._db.studies.get_row(study_id).revision, inputs, tuple(job_models), abort_reason)

    def plan_tasks(self, job: Job, inspection: StudyInspection) -> list[Task]:
        """Record the worker's `inspection` of the study of `job`, and return the tasks that the worker must run.

        Raises:
            DicomAiError: A rule's patient list cannot be read.
        """
        db, study_id = self._db, job.study_id
        with self._state.transaction():
            if not self._has_current_revision(job):
                return []
            self._record_inspection(study_id, inspection)
            if not self._has_current_revision(job):
                return []
            study = db.studies.get_row(study_id)
            attributes = replace(
                inspection.attributes,
                senders=frozenset(image.sender for image in db.images.list_current(study_id)),
                first_received_date=date.fromtimestamp(study.known_at),
            )
            tasks = []
            for model in job.models:
                plan = plan_task(self._state, job, model, replace(inspection, attributes=attributes))
                if isinstance(plan, Task):
                    tasks.append(plan)
                elif plan is None:
                    db.tasks.delete_rows(study_id, model)
                elif self._settings.pacs and study.asked_revision != study.revision:  # the PACS may have the images
                    schedule_pacs_query(self._state, study_id)
                    db.tasks.update_row(study_id, model, stage=Stage.WAITING, attempts=0)
                else:
                    self._fail_task(study_id, model, plan)
            update_stage(self._state, study_id)
            return tasks

    def is_job_current(self, job: Job) -> bool:
        """Return whether the study of `job` is unchanged since the job was claimed."""
        with self._state.transaction():
            return self._has_current_revision(job)

    def requeue_job(self, job: Job, failed_models: Collection[str] = (), reason: str | None = None) -> None:
        """Put the unfinished tasks of `job` back in the queue.

        The attempt counts only for `failed_models`, whose tasks go to the end of the queue with the error `reason`.
        """
        with self._state.transaction():
            if not self._has_current_revision(job):
                return
            tasks, now = self._db.tasks, self._state.get_time()
            for task in tasks.list_for_study(job.study_id):
                if task.stage is not Stage.ANALYSING:
                    continue
                if task.model in failed_models:
                    tasks.update_row(job.study_id, task.model, stage=Stage.WAITING, put_back_at=now, reason=reason)
                elif task.model in job.models:
                    tasks.update_row(job.study_id, task.model, stage=Stage.WAITING, attempts=task.attempts - 1)
            update_stage(self._state, job.study_id)

    def hold_result(self, job: Job, task: Task, result: TaskResult) -> None:
        """Store the `result` of `task` until the quiet period ends, unless the study of `job` has changed."""
        db = self._db
        unregistered_names = names = [disk.generate_spool_name() for _ in result.files]
        with self._state.transaction():
            for name in names:  # so that recovery deletes the files after a crash
                db.files.move_to_trash(name)
        try:
            for name, file in zip(names, result.files, strict=True):
                write_atomic(db.spool / name, file.content)
            checksums = [disk.compute_checksum(db.spool / name) for name in names]
            with self._state.transaction():
                if not self._has_current_revision(job):
                    return
                for name, checksum, file in zip(names, checksums, result.files, strict=True):
                    db.files.remove_from_trash(name)
                    kinds = json.dumps(sorted(file.kinds))
                    db.files.insert_row(name, job.study_id, checksum=checksum, model=task.model, answers=kinds)
                held = _serialize_held_result(task, result)
                db.tasks.update_row(job.study_id, task.model, stage=Stage.HELD, held=held, reason=None)
                db.studies.update_row(job.study_id, analysis_s=result.duration_s)
                update_stage(self._state, job.study_id)
            unregistered_names = []
        finally:
            self._state.delete_files(unregistered_names)

    def end_quiet_periods(self) -> None:
        """End the quiet periods that have elapsed, and record the results that were held for them."""
        db = self._db
        with self._state.transaction():
            now, max_quiet_s = self._state.get_time(), max(self._settings.quiet_s, self._settings.incomplete_quiet_s)
            for study_id in db.studies.list_due_after(now + max_quiet_s):  # the system clock was set back
                start_quiet_period(self._state, study_id)
            due_ids = db.studies.list_due_by(now)
            for study_id in due_ids:
                db.studies.update_row(study_id, quiet=True)
            held_tasks = db.tasks.list_recordable()
            for task in held_tasks:
                if failure := _record_held_result(self._state, task):
                    self._fail_task(task.study, task.model, failure)
                else:
                    db.tasks.delete_rows(task.study, task.model)
            for study_id in {*due_ids, *(task.study for task in held_tasks)}:
                update_stage(self._state, study_id)

    def _select_next_task(self, excluded_models: Sequence[str]) -> TaskRow | None:
        now = self._state.get_time()
        by_priority = self._consecutive_recent_count < _MAX_CONSECUTIVE_RECENT
        task = self._db.tasks.find_next(excluded_models, now, by_priority=by_priority)
        min_recent_priority = date.fromtimestamp(now).toordinal() - _RECENT_DAYS
        if task and by_priority and self._db.studies.get_row(task.study).priority >= min_recent_priority:
            self._consecutive_recent_count += 1
        else:
            self._consecutive_recent_count = 0
        return task

    def _record_inspection(self, study_id: int, inspection: StudyInspection) -> None:
        for image_id in inspection.damaged_ids:
            self._db.files.update_rows({"image": image_id}, damaged=True)
            self._state.add_event(study_id, EventKind.ERROR, "The file of an image is lost, or has been cut or changed")
        for image in self._db.images.list_current(study_id):
            if inspection.digests.get(image.id, image.digest) != image.digest:
                self._db.images.insert_digest(image.id, inspection.digests[image.id])
        withdraw_relabelled_images(self._state, study_id, inspection.relabelled_ids)
        withdraw_moved_images(self._state, study_id)

    def _has_current_revision(self, job: Job) -> bool:
        study = self._db.studies.find_row(job.study_id)
        return study is not None and study.revision == job.revision

    def _fail_task(self, study_id: int, model: str, failure: Failure) -> None:
        reason = failure.reason
        self._db.tasks.update_row(study_id, model, stage=Stage.FAILED, reason=reason, cause=failure.cause, held=None)
        self._state.add_event(study_id, EventKind.ERROR, f"Failed for {model}: {reason}")


def _serialize_held_result(task: Task, result: TaskResult) -> str:
    """Return the JSON of the column `tasks.held`, which has all that `_record_held_result` needs."""
    failure = task.failure or result.failure
    analysis_columns = {
        "version": task.version,
        "at": task.analysed_at,
        "outcome": result.outcome,
        "patient_id": result.row["patient_id"],
        "accession_number": result.row["accession_number"],
        "threshold": result.threshold,
        "software": __version__,
        "basis": "" if failure else task.input_hash,  # "" matches no images, so a failed study is never up to date
        "used": json.dumps(result.used_image_ids),
        "replaced": json.dumps(result.replaced_image_ids),
        "row": json.dumps(result.row),
    }
    result_columns = [
        {
            "kind": file.reference.kind,
            "answers": json.dumps(sorted(file.kinds)),
            "sop_class_uid": file.reference.sop_class_uid,
            "series_instance_uid": file.reference.series_instance_uid,
            "sop_uid": file.reference.sop_instance_uid,
        }
        for file in result.files
    ]
    return json.dumps(
        {
            "analysis": analysis_columns,
            "identity": base64.b64encode(result.identity or b"").decode(),
            "results": result_columns,
            "repeats": result.is_repeat,
            "shown": task.shown,
            "failure": failure and [failure.cause, failure.reason],
        }
    )


def _record_held_result(state: State, task: TaskRow) -> Failure | None:
    """Record the held result of `task` and queue its deliveries. Return a failure if the study needs the operator."""
    assert task.held
    held = json.loads(task.held)
    current = state.db.analyses.find_current(task.study, task.model)
    failure = Failure(Cause(held["failure"][0]), held["failure"][1]) if held["failure"] else None
    if current and held["repeats"]:
        analysis = current
        # Sending the same results twice would loop with a PACS that forwards a whole study whenever it changes.
        should_send = task.redo is not Redo.NOTHING or not current.shown
    else:
        analysis = _insert_analysis(state, task, held, current)
        should_send = True
    if should_send and held["shown"] and analysis.has_known_patient:
        failure = _enqueue_deliveries(state, analysis, held["results"], task.redo) or failure
    files = state.db.files.list_for_study(task.study)
    state.trash_files(file for file in files if file.model == task.model and not file.analysis)
    return failure


def _insert_analysis(
    state: State, task: TaskRow, held: dict[str, Any], current: AnalysisRecord | None
) -> AnalysisRecord:
    identity = base64.b64decode(held["identity"]) or None
    analysis = state.db.analyses.insert_row(task.study, task.model, identity=identity, **held["analysis"])
    if current and (reason := _get_retraction_reason(current, analysis)):
        retract_analysis(state, current, reason)
    if current:  # a withdrawal is never `current`, so its deliveries stay pending until new results are queued
        cancel_deliveries(state, task.study, task.model)
    return analysis


def _get_retraction_reason(earlier: AnalysisRecord, later: AnalysisRecord) -> str | None:
    """Return why `earlier` was wrong, or None if `later` only improves on it or it cannot have been sent."""
    if not earlier.has_known_patient:
        return None
    if later.outcome is Outcome.WITHDRAWN or not later.has_known_patient:
        return "it is no longer certain whose study this is"
    if later.patient_id != earlier.patient_id:
        return "the study is now another patient's"
    if earlier.used_image_ids and later.used_image_ids and set(earlier.used_image_ids).isdisjoint(later.used_image_ids):
        return "other images have taken the place of all that the result was made from"
    return None


def _enqueue_deliveries(
    state: State, analysis: AnalysisRecord, result_columns: list[dict[str, str]], redo: Redo
) -> Failure | None:
    db, study_id, model = state.db, analysis.study_id, analysis.model
    study = db.studies.get_row(study_id)
    destinations = select_destinations(state, study_id, model)
    if analysis.outcome is Outcome.WITHDRAWN:
        contacted_names = get_contacted_destinations(state, study_id, model)
        destinations = [destination for destination in destinations if destination.name in contacted_names]
    elif not destinations:
        return Failure(Cause.NO_DESTINATION, f"no destination takes studies from {study.sender}")
    state.trash_files(file for file in db.files.list_for_study(study_id) if file.model == model and file.analysis)
    db.files.update_rows({"study": study_id, "model": model}, analysis=analysis.id)
    recorded_uids = {result.sop_uid for result in db.analyses.list_results(analysis.id)}
    for columns in result_columns:
        if columns["sop_uid"] not in recorded_uids:
            db.analyses.insert_result(analysis.id, **columns)
    cancel_deliveries(state, study_id, model)
    for destination in destinations:
        shared_columns = {
            "model": model,
            "destination": destination.name,
            "priority": study.priority,
            "at": state.get_time(),
        }
        earlier = [row for row in db.deliveries.list_for_study(study_id, model) if row.destination == destination.name]
        is_delivered = any(row.analysis == analysis.id and row.stage == Stage.DELIVERED for row in earlier)
        if destination.rejection_notes:
            sent_ids = {row.analysis for row in earlier if row.begun}
            rejected_ids = {row.analysis for row in earlier if row.rejection}
            for superseded_id in sorted(sent_ids - rejected_ids - {analysis.id}):
                db.deliveries.insert_row(study_id, analysis=superseded_id, rejection=True, **shared_columns)
        if redo is Redo.RESEND or not is_delivered:
            db.deliveries.insert_row(study_id, analysis=analysis.id, rejection=False, **shared_columns)
    return None
