"""Withdrawing images from a study, and retracting the analyses that were computed from them.

An image's pixels belong to one study: the one under which they arrived last, as when an archive merges patients.
"""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import permutations

from dicom_ai.mammogram.view_selection import find_plausible_corrections
from dicom_ai.mammogram.views import View
from scp.database import migrated_rows
from scp.database.rows import AnalysisRecord, ImageRow
from scp.database.schema import EventKind, WithdrawalCause
from scp.workflow import State
from scp.workflow.scheduling import enqueue_study, get_patient_ids, set_visibility

log = logging.getLogger(__name__)


def withdraw_images(state: State, study_id: int, images: Iterable[ImageRow], cause: WithdrawalCause) -> None:
    """Withdraw `images` from the study `study_id` for `cause`, and retract every current analysis that used one."""
    db = state.db
    withdrawn = {image.id: image for image in images}
    if cause is not WithdrawalCause.DISCARDED:
        # A placeholder is assumed to be the same image as a later one with its view.
        views = {image.view for image in withdrawn.values()}
        withdrawn |= {
            image.id: image for image in migrated_rows.find_placeholders(db.images.list_current(study_id), views)
        }
    for image in withdrawn.values():
        db.images.insert_withdrawal(study_id, image.sop_uid, image.id, cause, state.get_time())
    state.trash_files(file for file in db.files.list_for_study(study_id) if file.image in withdrawn)
    for analysis in db.analyses.list_for_study(study_id):
        if analysis.is_current and not withdrawn.keys().isdisjoint(analysis.used_image_ids):
            retract_analysis(state, analysis, f"the result was made from an image that has left the study ({cause})")
    if orphans := _find_orphaned_images(state, study_id, withdrawn.values(), cause):
        withdraw_images(state, study_id, orphans, WithdrawalCause.OTHER_PATIENT)


def _find_orphaned_images(
    state: State, study_id: int, withdrawn: Iterable[ImageRow], cause: WithdrawalCause
) -> list[ImageRow]:
    """Return the remaining objects of patients whose views were all withdrawn, which would block the analysis.

    These are dose reports or raw data and, after a correction, also sets of views that had already been replaced.
    """
    remaining_images = state.db.images.list_current(study_id)
    active_images = [image for image in remaining_images if image.decisive]
    if cause is WithdrawalCause.CORRECTED:
        analyses = state.db.analyses.list_for_study(study_id)
        replaced_ids = {image_id for analysis in analyses for image_id in analysis.replaced_image_ids}
        first_used_id = next((min(ids) for analysis in reversed(analyses) if (ids := analysis.used_image_ids)), 0)
        replaced_ids |= {
            image.id for image in remaining_images if image.id < first_used_id
        }  # replaced after they expired
        active_images = [image for image in active_images if image.view and image.id not in replaced_ids]
    former_patients = get_patient_ids(image for image in withdrawn if image.view) - get_patient_ids(active_images)
    return [image for image in remaining_images if image.patient_id in former_patients]


def retract_analysis(state: State, analysis: AnalysisRecord, reason: str) -> None:
    """Mark `analysis` as withdrawn for `reason`, and cancel its outstanding deliveries."""
    state.db.analyses.insert_retraction(analysis.id, reason, state.get_time())
    cancel_deliveries(state, analysis.study_id, analysis.model)
    log.warning("Study %d: the result %s v%d is withdrawn", analysis.study_id, analysis.model, analysis.version)


def cancel_deliveries(state: State, study_id: int, model: str) -> None:
    """Cancel the pending and failed deliveries of `model` for the study `study_id`, except rejection notes."""
    deliveries = state.db.deliveries.list_for_study(study_id, model)
    state.db.deliveries.cancel_undelivered(delivery for delivery in deliveries if not delivery.rejection)


def withdraw_relabelled_images(state: State, study_id: int, relabelled_ids: Collection[int]) -> None:
    """Withdraw the images in `relabelled_ids`, and images without a file whose pixels arrived under a newer label."""
    images = state.db.images.list_current(study_id)
    views = {image.id: View(image.view) for image in images if image.view}
    pairs = [
        (new.id, old.id)
        for new, old in permutations((image for image in images if image.view and image.digest), 2)
        if new.digest == old.digest
        and new.round > old.round
        and (new.view, new.patient_id) != (old.view, old.patient_id)
    ]
    corrected_ids = find_plausible_corrections(pairs, views)
    outdated_images = [
        image
        for image in images
        if image.id in relabelled_ids or (image.id in corrected_ids and not image.is_file_available)
    ]
    if not outdated_images:
        return
    withdraw_images(state, study_id, outdated_images, WithdrawalCause.CORRECTED)
    read_ids = {image.id for image in images if image.view and image.is_file_available}
    remaining_ids = {image.id for image in state.db.images.list_current(study_id)}
    if read_ids - remaining_ids - set(relabelled_ids):  # an earlier set that the worker read was also withdrawn
        enqueue_study(state, study_id, changed=False, immediately=state.db.studies.get_row(study_id).quiet)


def withdraw_moved_images(state: State, study_id: int) -> None:
    """Withdraw the older copy of each image that `study_id` shares with another study. Needs the recorded digests."""
    db = state.db
    moves: dict[tuple[int, int], set[int]] = defaultdict(set)
    for image in db.images.list_current(study_id):
        if not image.digest:
            continue
        for copy in db.images.find_copies(image) + migrated_rows.find_copies_without_digest(db, image):
            older, newer = (image, copy) if image.id < copy.id else (copy, image)
            moves[older.study, newer.study].add(older.id)
    for (source_id, target_id), image_ids in moves.items():
        state.add_event(source_id, EventKind.WITHDRAWN, f"Images moved to study {target_id}: {len(image_ids)}")
        state.add_event(target_id, EventKind.RECEIVED, f"Images moved here from study {source_id}: {len(image_ids)}")
        # It is the same exam, so the move must not turn it into a prior or end its silence.
        known_at = min(db.studies.get_row(source_id).known_at, db.studies.get_row(target_id).known_at)
        db.studies.update_row(target_id, known_at=known_at)
        _inherit_silence(state, source_id, target_id)
        if moved_images := [image for image in db.images.list_current(source_id) if image.id in image_ids]:
            withdraw_images(state, source_id, moved_images, WithdrawalCause.MOVED)
            enqueue_study(state, source_id, changed=True, immediately=True)


def _inherit_silence(state: State, source_id: int, target_id: int) -> None:
    """Make the target study silent for each model that was silent in the source, unless it is released or sent."""
    source_visibility = state.db.models.get_visibility(source_id)
    is_any_silent = not all(row.shown for row in source_visibility.values())
    sent_models = {analysis.model for analysis in state.db.analyses.list_for_study(target_id) if analysis.shown}
    for model, row in state.db.models.get_visibility(target_id).items():
        # A model that was never assigned the source study may be a silent one under a new name.
        was_silent = (not source_visibility[model].shown) if model in source_visibility else is_any_silent
        must_stay_shown = row.released or model in sent_models
        if was_silent and row.shown and not must_stay_shown:
            set_visibility(state, target_id, model, shown=False, reason=f"its images were silent in study {source_id}")
