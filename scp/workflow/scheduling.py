"""Scheduling a study: its tasks and their input, each model's visibility, its quiet period, priority and stage."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import date

from dicom_ai.mammogram.views import View
from scp.database.queries import describe_outcome
from scp.database.rows import AnalysisRecord, DeliveryRow, ImageRow, StudyRow, TaskRow, VisibilityRow
from scp.database.schema import ACTIVE_STAGES, UNRECORDED_STAGES, Outcome, Redo, Stage
from scp.workflow import State
from scp.workflow.messages import StudyInspection

log = logging.getLogger(__name__)

_EARLY_START_S = 0.5  # the delay after the fourth view, so that a fifth in the same burst does not waste an analysis


def enqueue_study(
    state: State, study_id: int, *, changed: bool, redo: Redo = Redo.NOTHING, immediately: bool = False
) -> None:
    """Create tasks for the study `study_id`, and invalidate any job that is running for it.

    Args:
        changed: Whether the study's images have changed.
        redo: What a model repeats if it has already analysed the same images.
        immediately: Skip the quiet period instead of restarting it.
    """
    db = state.db
    images = db.images.list_current(study_id)
    if changed and has_mammogram(images):
        _assign_visibility(state, study_id)
    # Held results belong to neither an image nor a recorded analysis.
    state.trash_files(file for file in db.files.list_for_study(study_id) if not file.image and not file.analysis)
    _replace_tasks(state, study_id, redo)
    study = db.studies.get_row(study_id)
    priority = _compute_priority(state, study, changed)
    db.studies.update_row(study_id, revision=study.revision + 1, discarded=None, priority=priority)
    if immediately:
        db.studies.update_row(study_id, quiet=True, start_at=state.get_time(), due_at=state.get_time())
    else:
        start_quiet_period(state, study_id)
    if study.awaits_pacs or (changed and state.settings.pacs):
        schedule_pacs_query(state, study_id, enabled=_is_pacs_query_needed(state, study_id, images))
    update_stage(state, study_id)


def _replace_tasks(state: State, study_id: int, redo: Redo) -> None:
    """Create a task for each assigned model that the node runs, or that is retired but may have sent results."""
    db = state.db
    models = {*db.models.get_silent_flags(), *(analysis.model for analysis in db.analyses.list_for_study(study_id))}
    previous_redo = {task.model: task.redo for task in db.tasks.list_for_study(study_id)}
    db.tasks.delete_rows(study_id)
    for model in db.models.get_visibility(study_id).keys() & models:
        db.tasks.insert_row(study_id, model, redo=max(redo, previous_redo.get(model, Redo.NOTHING)))


def start_quiet_period(state: State, study_id: int) -> None:
    """Restart the quiet period of the study `study_id`.

    The period is longer if a view is missing, unless the study once had that view and a PACS can supply it.
    """
    settings, now = state.settings, state.get_time()
    views = {image.view for image in state.db.images.list_current(study_id) if image.is_file_available or settings.pacs}
    is_complete = views >= set(View)
    quiet_s = settings.quiet_s if is_complete else settings.incomplete_quiet_s
    start_delay_s = min(quiet_s, _EARLY_START_S) if is_complete else quiet_s
    state.db.studies.update_row(study_id, quiet=False, start_at=now + start_delay_s, due_at=now + quiet_s)


def schedule_pacs_query(state: State, study_id: int, *, enabled: bool = True) -> None:
    """Query the PACS for `study_id` between its quiet period and its analysis, or cancel that if not `enabled`."""
    state.db.studies.update_row(study_id, awaits_pacs=enabled, look_up_at=0 if enabled else None)


def _is_pacs_query_needed(state: State, study_id: int, images: Sequence[ImageRow]) -> bool:
    has_repeated_or_missing_view = Counter(image.view for image in images if image.view) != dict.fromkeys(View, 1)
    has_several_patients = len(get_patient_ids(images)) > 1
    return has_mammogram(images) and (
        has_repeated_or_missing_view or has_several_patients or bool(find_missing_images(state, study_id))
    )


def _compute_priority(state: State, study: StudyRow, changed: bool) -> int:
    """Return the exam date as an ordinal. A correction of sent results is urgent, so it gets today's date."""
    if state.settings.order == "arrival":
        return 0
    if not changed and study.stage in UNRECORDED_STAGES:
        return study.priority
    today = date.fromtimestamp(state.get_time())
    is_correction = changed and state.db.deliveries.list_for_study(study.id)
    if is_correction or not study.study_date:
        return today.toordinal()
    return min(today, date.fromisoformat(study.study_date)).toordinal()


def set_visibility(
    state: State, study_id: int, model: str, *, shown: bool, reason: str, released: bool = False
) -> None:
    """Record that the results of `model` for the study `study_id` are `shown` or silent, and the `reason`."""
    state.db.models.insert_visibility(study_id, VisibilityRow(model, state.get_time(), shown, released, reason))


def _assign_visibility(state: State, study_id: int) -> None:
    """Assign the study to each of the node's models that does not have it yet, as shown or silent."""
    db = state.db
    visibility = db.models.get_visibility(study_id)
    for model, silent in db.models.get_silent_flags().items():
        if model in visibility:
            continue
        if silent:
            shown, reason = False, "the model was silent when the study came"
        elif not all(row.shown for row in visibility.values()):  # the model may be a silent one under a new name
            shown, reason = False, "the study came before it, and is silent"
        elif db.models.was_silent_on(model, db.studies.get_row(study_id).study_date):
            shown, reason = False, "the exam dates from the model's silent phase"
        else:
            shown, reason = True, "the model was shown when the study came"
        set_visibility(state, study_id, model, shown=shown, reason=reason)


def has_mammogram(images: Iterable[ImageRow]) -> bool:
    """Return whether any of `images` is a mammography object, usable or not."""
    return any(image.mammography for image in images)


def get_patient_ids(images: Iterable[ImageRow]) -> set[str]:
    """Return the non-empty patient ids of `images`."""
    return {image.patient_id for image in images} - {""}


def list_input_images(state: State, study_id: int) -> list[ImageRow]:
    """Return the current images of the study `study_id` from which the reader selects the views.

    If a replacement set has lost some of its views, the set that it replaced is excluded. The reader would otherwise
    fill the gap from that set, which may be another patient's. The earlier set returns only if the whole replacement
    set is withdrawn.
    """
    images = state.db.images.list_current(study_id)
    current_ids = {image.id for image in images}
    excluded_ids: set[int] = set()
    for analysis in state.db.analyses.list_for_study(study_id):
        remaining_ids = current_ids.intersection(analysis.used_image_ids)
        if 0 < len(remaining_ids) < len(analysis.used_image_ids):
            excluded_ids.update(analysis.replaced_image_ids)
    return [image for image in images if image.id not in excluded_ids]


def find_missing_images(state: State, study_id: int, inspection: StudyInspection | None = None) -> list[ImageRow]:
    """Return the images that an analysis of the study `study_id` needs, and whose files are deleted or damaged.

    Without a worker's `inspection`, images that have not been analysed yet are not known to be whole views.
    """
    analyses = state.db.analyses.list_for_study(study_id)
    replaced_ids = {
        image_id for analysis in analyses if analysis.is_current for image_id in analysis.replaced_image_ids
    }
    images = [image for image in list_input_images(state, study_id) if image.id not in replaced_ids]
    views = [image for image in images if image.view]
    return [
        image
        for image in images
        if image.decisive
        and not image.is_file_available
        and (image.damaged or not _is_superseded(image, views, analyses, inspection or StudyInspection()))
    ]


def _is_superseded(
    expired: ImageRow, views: Sequence[ImageRow], analyses: Sequence[AnalysisRecord], inspection: StudyInspection
) -> bool:
    """Return whether other `views` are known to stand in for the image `expired`, whose file has been deleted.

    Its coverage can no longer be compared with theirs, so only a copy of it or a separate exam can replace it.
    """
    available_views = [view for view in views if view.is_file_available]
    if not expired.view:  # the image shows an implant, which disqualifies the views that arrived with it
        return bool(available_views) and all(view.id > expired.id for view in available_views)

    # Images that were analysed together with `expired` complement it, even if they arrived after it.
    input_sets = [analysis.used_image_ids for analysis in analyses]
    last_id = max((max(ids) for ids in input_sets if expired.id in ids), default=expired.id)
    later_analyses = [analysis for analysis in analyses if min(analysis.used_image_ids, default=0) > last_id]
    later_whole_views = [view for view in available_views if view.id > last_id and view.id in inspection.whole_view_ids]

    if expired.digest:
        has_copy = any((view.view, view.digest) == (expired.view, expired.digest) for view in available_views)
    else:  # a migrated or unreadable image has no digest, so a whole view is assumed to be its copy
        used_ids = {image_id for analysis in later_analyses for image_id in analysis.used_image_ids}
        copies = later_whole_views + [view for view in available_views if view.id in used_ids]
        has_copy = any(view.view == expired.view for view in copies)
    # Synthetic 2D images may have been computed from the same exam.
    is_new_exam = {view.view for view in later_whole_views if view.id not in inspection.synthetic_ids} == set(View)
    has_scored_later_exam = any(
        analysis.outcome is Outcome.SCORED and any(view.id in analysis.used_image_ids for view in views)
        for analysis in later_analyses
    )
    return has_copy or is_new_exam or has_scored_later_exam


def update_stage(state: State, study_id: int) -> None:
    """Recompute the stage, outcome and reason of the study `study_id` from its tasks, deliveries and analyses."""
    db = state.db
    study = db.studies.get_row(study_id)
    tasks, deliveries = db.tasks.list_for_study(study_id), db.deliveries.list_for_study(study_id)
    latest_analyses = list({analysis.model: analysis for analysis in db.analyses.list_for_study(study_id)}.values())
    stage = _compute_stage(study, tasks, deliveries, latest_analyses)
    undelivered = [delivery for delivery in deliveries if delivery.stage in (Stage.DELIVERING, Stage.FAILED)]
    errors = [_format_task_error(state, task) for task in tasks if task.reason]
    errors += [f"{delivery.destination}: {delivery.reason}" for delivery in undelivered if delivery.reason]
    outcome, outcome_reason = _compute_outcome(latest_analyses)
    if stage is Stage.IGNORED:
        outcome_reason = f"discarded ({study.discarded})" if study.discarded else "it holds no mammogram"
    elif stage not in (Stage.DELIVERING, Stage.DELIVERED, Stage.RECORDED):
        outcome_reason = None
    reason = "; ".join(dict.fromkeys(errors)) or outcome_reason
    causes = [task.cause for task in tasks if task.stage is Stage.FAILED]
    causes += [delivery.cause for delivery in undelivered if delivery.stage == Stage.FAILED]
    finished_at = _compute_finish_time(study, stage, state.get_time())
    db.studies.update_row(
        study_id, stage=stage, outcome=outcome, reason=reason, cause=next(iter(causes), None), finished_at=finished_at
    )
    if stage is Stage.FAILED and (study.stage, study.reason) != (stage, reason):
        log.error("Study %d failed: %s", study_id, reason)
    elif stage in (Stage.DELIVERED, Stage.RECORDED) and study.stage is not stage:
        log.info("Study %d %s", study_id, stage)


def _compute_stage(
    study: StudyRow,
    tasks: Sequence[TaskRow],
    deliveries: Sequence[DeliveryRow],
    latest_analyses: Sequence[AnalysisRecord],
) -> Stage:
    task_stages, delivery_stages = {task.stage for task in tasks}, {delivery.stage for delivery in deliveries}
    for stage in (Stage.ANALYSING, Stage.WAITING, Stage.HELD):
        if stage in task_stages:
            return stage
    if study.awaits_pacs or not study.quiet:
        return Stage.WAITING
    if Stage.FAILED in task_stages | delivery_stages:
        return Stage.FAILED
    if Stage.DELIVERING in delivery_stages:
        return Stage.DELIVERING
    if study.discarded or not latest_analyses:
        return Stage.IGNORED
    # A delivered withdrawal by one model must not make another model's silent score count as delivered.
    analyses = [analysis for analysis in latest_analyses if analysis.is_current_result] or latest_analyses
    return Stage.DELIVERED if any(analysis.delivered_at for analysis in analyses) else Stage.RECORDED


def _compute_finish_time(study: StudyRow, new_stage: Stage, now: float) -> float | None:
    """Return the time from which `keep_days` is counted, or None while the study is active."""
    if new_stage in ACTIVE_STAGES:
        return None
    has_recovered = study.stage is Stage.FAILED and new_stage is not Stage.FAILED
    return now if has_recovered or not study.finished_at else study.finished_at


def _compute_outcome(latest_analyses: Sequence[AnalysisRecord]) -> tuple[Outcome | None, str | None]:
    """Return the first outcome, in the order of `Outcome`, that any model produced, and its reason if it has one."""
    reasons: dict[Outcome, str | None] = {}
    for analysis in latest_analyses:
        if analysis.retraction_reason:
            reasons[Outcome.WITHDRAWN] = f"withdrawn: {analysis.retraction_reason}"
        else:
            reasons[analysis.outcome] = describe_outcome(analysis) if analysis.row.get("reason") else None
    outcome = next((outcome for outcome in Outcome if outcome in reasons), None)
    return outcome, reasons[outcome] if outcome else None


def _format_task_error(state: State, task: TaskRow) -> str:
    is_model_specific = len(state.db.models.get_silent_flags()) > 1 and task.attempts > 1
    return f"{task.model}: {task.reason}" if is_model_specific else str(task.reason)
