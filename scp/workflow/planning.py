"""Planning each model's task for a study: whether to analyse, skip or withdraw, and whether the results are shown."""

import functools
import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path

from dicom_ai.errors import DicomAiError
from dicom_ai.tables import names
from dicom_ai.tables.cells import is_blank, normalize_id
from dicom_ai.tables.reading import read_sheets
from reports.settings import ResultKind
from scp.database.rows import AnalysisRecord, ImageRow, Validity
from scp.database.schema import Cause, Outcome, Redo
from scp.settings import Destination, Rule, RuleAction
from scp.workflow import State
from scp.workflow.messages import Failure, Job, StudyAttributes, StudyInspection, Task
from scp.workflow.scheduling import find_missing_images, get_patient_ids, has_mammogram, set_visibility
from scp.workflow.withdrawal import retract_analysis


def plan_task(state: State, job: Job, model: str, inspection: StudyInspection) -> Task | Failure | None:
    """Return the task of `model` for the study of `job`, given the worker's `inspection` of it.

    Return None if the recorded analysis is up to date. Return a failure if images are missing and no result has to
    be withdrawn.
    """
    db, study_id = state.db, job.study_id
    images = db.images.list_current(study_id)
    current = db.analyses.find_current(study_id, model)
    input_hash = _compute_input_hash(images)

    if not has_mammogram(images):
        return _retract_and_plan_withdrawal(state, study_id, model, "all of the study's images are withdrawn")
    if model not in db.models.get_silent_flags():
        return _plan_for_retired_model(state, study_id, model, current, images)

    rule = find_matching_rule(state.settings.rules, model, inspection.attributes)
    shown = _resolve_visibility(state, study_id, model, rule)
    redo = next(task.redo for task in db.tasks.list_for_study(study_id) if task.model == model)
    needs_first_delivery = current and shown and not current.shown and current.outcome is not Outcome.PASSED_OVER
    is_up_to_date = current and current.input_hash == input_hash
    if is_up_to_date and redo is Redo.NOTHING and not needs_first_delivery:
        return None

    task = replace(_create_task(state, study_id, model, shown), input_hash=input_hash, redo=redo)
    if current:
        current_uids = frozenset(result.sop_uid for result in db.analyses.list_results(current.id))
        task = replace(task, current_analysis=current, current_uids=current_uids)
    if rule and rule.action is RuleAction.PASS_OVER:
        reason = f'passed over by the rule "{rule.name}"'
        if current and current.outcome is not Outcome.PASSED_OVER:
            retract_analysis(state, current, f"the study is now {reason}")
        skip_task = replace(task, shown=False, kinds=(), refusal=reason, outcome=Outcome.PASSED_OVER)
        return _plan_withdrawal(state, study_id, model) or skip_task
    if missing_images := find_missing_images(state, study_id, inspection):
        failure = Failure(Cause.IMAGES_MISSING, _describe_missing_images(missing_images))
        if current and _is_contradicted(current, images):
            retract_analysis(state, current, "images that came later contradict it")
        withdrawal = _plan_withdrawal(state, study_id, model)
        can_query_pacs = state.settings.pacs and db.studies.get_row(study_id).asked_revision != job.revision
        return replace(withdrawal, failure=failure) if withdrawal and not can_query_pacs else failure
    if job.abort_reason:
        return replace(task, refusal=job.abort_reason, failure=Failure(Cause.SET_ASIDE, job.abort_reason))
    return task


def _plan_for_retired_model(
    state: State, study_id: int, model: str, current: AnalysisRecord | None, images: Sequence[ImageRow]
) -> Task | None:
    """Withdraw an outdated result of a model that the node no longer runs, since that model cannot correct it."""
    if current is None:
        return _plan_withdrawal(state, study_id, model)
    if current.input_hash:
        is_outdated = current.input_hash != _compute_input_hash(images)
    else:
        is_outdated = _is_contradicted(current, images)
    if not is_outdated:
        return None
    reason = "the study has changed, and the node no longer runs the model"
    return _retract_and_plan_withdrawal(state, study_id, model, reason)


def _compute_input_hash(images: Sequence[ImageRow]) -> str:
    """Return a hash of everything in `images` that can change a result. It does not depend on their encoding."""
    decisive_images = sorted((image.sop_uid, image.label, image.digest or "") for image in images if image.decisive)
    return hashlib.sha256(ascii((decisive_images, sorted(get_patient_ids(images)))).encode()).hexdigest()


def _resolve_visibility(state: State, study_id: int, model: str, rule: Rule | None) -> bool:
    """Return whether the results are shown, after silencing them if the model's setting or `rule` requires it.

    A study with a sent result stays shown, because that result must be corrected.
    """
    visibility = state.db.models.get_visibility(study_id)[model]
    if not visibility.shown:
        return False
    if visibility.released or get_contacted_destinations(state, study_id, model):
        return True
    if state.db.models.get_silent_flags()[model]:
        set_visibility(state, study_id, model, shown=False, reason="the model was silent when the study was analysed")
        return False
    if rule and rule.action is RuleAction.SILENT:
        set_visibility(state, study_id, model, shown=False, reason=f'the rule "{rule.name}" fits the study')
        return False
    return True


def get_contacted_destinations(state: State, study_id: int, model: str) -> set[str]:
    """Return the names of the destinations that may have received a result of `model` for the study `study_id`."""
    return {delivery.destination for delivery in state.db.deliveries.list_for_study(study_id, model) if delivery.begun}


def select_destinations(state: State, study_id: int, model: str) -> list[Destination]:
    """Return the destinations that accept the senders of `study_id`, or have a result of `model` to be corrected."""
    senders = state.db.images.list_senders(study_id)
    contacted_names = get_contacted_destinations(state, study_id, model)
    return [
        destination
        for destination in state.settings.effective_destinations
        if not destination.senders or senders & set(destination.senders) or destination.name in contacted_names
    ]


def _create_task(state: State, study_id: int, model: str, shown: bool) -> Task:
    analyses = state.db.analyses.list_for_study(study_id, model)
    destinations = select_destinations(state, study_id, model) if shown else []
    last_version = max((analysis.version for analysis in analyses), default=0)
    return Task(
        model=model,
        version=max(last_version + 1, _get_min_version(state, study_id)),
        # Later versions get later times, even if the system clock was set back.
        analysed_at=max([state.get_time(), *(analysis.analysed_at + 1 for analysis in analyses)]),
        input_hash="",
        shown=shown,
        kinds=tuple(kind for kind in ResultKind if any(kind in destination.kinds for destination in destinations)),
        sent_results=tuple(result.reference for result in state.db.analyses.list_sent_results(study_id, model)),
        analysis_to_withdraw=_find_analysis_to_withdraw(state, study_id, model),
    )


def _get_min_version(state: State, study_id: int) -> int:
    """Return the lowest safe version number. An exam from before a data loss may have had results that were lost."""
    study_date = state.db.studies.get_row(study_id).study_date
    later_losses = [
        loss for loss in state.db.events.list_losses() if study_date <= date.fromtimestamp(loss.at).isoformat()
    ]
    return max((loss.first_version for loss in later_losses), default=1)


def _find_analysis_to_withdraw(state: State, study_id: int, model: str) -> AnalysisRecord | None:
    """Return the last analysis that a destination may have received, unless a withdrawal has followed it."""
    deliveries = state.db.deliveries.list_for_study(study_id)
    sent_ids = {delivery.analysis for delivery in deliveries if delivery.begun and not delivery.rejection}
    for analysis in reversed(state.db.analyses.list_for_study(study_id, model)):
        is_withdrawal = analysis.outcome is Outcome.WITHDRAWN
        if is_withdrawal and analysis.validity is Validity.CURRENT:  # the withdrawal is delivered or pending
            return None
        if analysis.id in sent_ids and analysis.has_known_patient:
            is_delivered_withdrawal = is_withdrawal and analysis.delivered_at is not None
            return None if is_delivered_withdrawal else analysis
    return None


def _retract_and_plan_withdrawal(state: State, study_id: int, model: str, reason: str) -> Task | None:
    if current := state.db.analyses.find_current(study_id, model):
        retract_analysis(state, current, reason)
    return _plan_withdrawal(state, study_id, model)


def _plan_withdrawal(state: State, study_id: int, model: str) -> Task | None:
    """Return a task that sends a withdrawal, if the last analysis is retracted and a destination may have a result."""
    analyses = state.db.analyses.list_for_study(study_id, model)
    if not analyses or not analyses[-1].retraction_reason or not _find_analysis_to_withdraw(state, study_id, model):
        return None
    task = _create_task(state, study_id, model, shown=True)
    return replace(task, refusal=f"withdrawn: {analyses[-1].retraction_reason}", outcome=Outcome.WITHDRAWN)


def _is_contradicted(analysis: AnalysisRecord, images: Sequence[ImageRow]) -> bool:
    """Return whether an image that arrived after the input of `analysis` has another patient or shows an implant."""
    last_used_id = max(analysis.used_image_ids, default=0)
    later_images = [image for image in images if image.is_file_available and image.id > last_used_id]
    has_other_patient = any(image.patient_id not in ("", analysis.patient_id) for image in later_images)
    has_implant = any(image.decisive and not image.view for image in later_images)
    return has_other_patient or (has_implant and bool(analysis.used_image_ids))


def _describe_missing_images(missing_images: Sequence[ImageRow]) -> str:
    if damaged_count := sum(image.damaged for image in missing_images):
        return f"the files of {damaged_count} of its images are lost or damaged: send the whole study again"
    return "its earlier images have been deleted: send the whole study again"


def find_matching_rule(rules: Sequence[Rule], model: str, study: StudyAttributes) -> Rule | None:
    """Return the first of `rules` that applies to `model` and matches `study`, or None.

    Raises:
        DicomAiError: A rule's patient list cannot be read, so the first match is unknown.
    """
    model_rules = (rule for rule in rules if not rule.models or model in rule.models)
    return next((rule for rule in model_rules if _matches_rule(rule, study)), None)


def validate_rules(rules: Sequence[Rule], models: Sequence[str]) -> None:
    """Raise DicomAiError if one of `rules` names a model that is not in `models`, or an unreadable patient list."""
    for rule in rules:
        if unknown_models := set(rule.models) - set(models):
            raise DicomAiError(
                f'The rule "{rule.name}" names the model {min(unknown_models)}, which the node does not run.'
            )
        if rule.patients:
            _load_patient_ids(rule.patients)


def _matches_rule(rule: Rule, study: StudyAttributes) -> bool:
    age, received_date = study.age_years, study.first_received_date
    days_old = (received_date - study.study_date).days if received_date and study.study_date else None
    return (
        (not rule.senders or not study.senders.isdisjoint(rule.senders))
        and (not rule.stations or any(_matches_wildcard(rule.stations, station) for station in study.stations))
        and (not rule.descriptions or _matches_wildcard(rule.descriptions, study.description))
        and (rule.older_than_days is None or (days_old is not None and days_old > rule.older_than_days))
        and (rule.age_under is None or (age is not None and age < rule.age_under))
        and (rule.age_over is None or (age is not None and age > rule.age_over))
        and (rule.sex is None or study.sex == rule.sex)
        and (rule.patients is None or normalize_id(study.patient_id) in _load_patient_ids(rule.patients))
    )


def _matches_wildcard(patterns: Sequence[str], value: str) -> bool:
    expressions = (".*".join(map(re.escape, pattern.strip().split("*"))) for pattern in patterns)
    return bool(value) and any(re.fullmatch(expression, value, re.IGNORECASE) for expression in expressions)


def _load_patient_ids(path: Path) -> frozenset[str]:
    """Return the normalised ids in the list or table at `path`, from all sheets. They are cached until it changes."""
    try:
        status = path.stat()
        return _read_patient_ids(path, status.st_mtime_ns, status.st_size)
    except OSError as error:
        raise DicomAiError(f"cannot read the list of patients {path}: {error.strerror}") from error
    except DicomAiError as error:  # its message may quote a row, and so a patient's details
        raise DicomAiError(f"{path} is neither a list of patient ids nor a table with a column patient_id") from error


@functools.lru_cache(maxsize=16)
def _read_patient_ids(path: Path, _modified_ns: int, size: int) -> frozenset[str]:
    if size < 8 and not path.read_bytes().strip():  # an empty list is valid
        return frozenset()
    patient_ids: list[str] = []
    for table in read_sheets(path).tables:
        first_column, *other_columns = table.columns
        if other_columns or table.find_column(*names.PATIENT):
            patient_ids += table.columns[table.require_column(*names.PATIENT)]
        else:  # a list with no header, so its first line may be an id too
            patient_ids += [first_column, *table.columns[first_column]]
    return frozenset(normalize_id(patient_id) for patient_id in patient_ids if not is_blank(patient_id))
