"""The steps that change a study's images: receiving objects, synchronising with the PACS, and expiring files."""

import logging
import sqlite3
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from dicom_ai.errors import DicomAiError
from scp import disk, logs
from scp.database import migrated_rows
from scp.database.rows import ImageRow, StudyRow
from scp.database.schema import EventKind, WithdrawalCause
from scp.network.query import query_image_uids
from scp.network.retrieve import retrieve_study
from scp.network.store_handler import ReceivedObject, RefusedError, StoreHandler, StoreStatus
from scp.workflow import SECONDS_PER_DAY, State
from scp.workflow.scheduling import (
    enqueue_study,
    find_missing_images,
    get_patient_ids,
    has_mammogram,
    schedule_pacs_query,
    update_stage,
)
from scp.workflow.withdrawal import withdraw_images

log = logging.getLogger(__name__)


class Inbox:
    """Records received objects. Each public method opens its own transaction."""

    def __init__(self, state: State) -> None:
        self._state, self._db, self._settings = state, state.db, state.settings

    def record_object(self, arrival: ReceivedObject, *, fetched: bool = False) -> bool:
        """Record `arrival`, which the node may have `fetched` itself. Return False if its file is not needed."""
        with self._state.transaction():
            study = self._db.studies.get_or_create(arrival.study_uid, arrival.sender, self._state.get_time())
            images = self._db.images.list_current(study.id)
            existing = next((image for image in images if image.sop_uid == arrival.sop_uid), None)
            if existing and existing.label == arrival.header_hash:
                return self._record_duplicate(study, existing, arrival)
            if not existing and self._is_still_withdrawn(study.id, arrival, fetched):
                return False
            if not existing and not self._check_image_limit(images, arrival):
                return False
            self._record_new_image(study, images, existing, arrival)
        return True

    def record_refusal(self, sender: str, refusal: RefusedError) -> None:
        """Record the `refusal` of an object from `sender`. Database errors are ignored, since the disk may be full."""
        with suppress(sqlite3.Error), self._state.transaction():
            now = self._state.get_time()
            self._db.events.insert_refusal(sender, refusal.status, str(refusal), refusal.study_uid, now)

    def delete_expired_files(self) -> None:
        """Delete the files of the studies that finished `keep_days` ago.

        A study that is being resent keeps its files for at least `incomplete_quiet_s`, so that it can arrive in full.
        """
        now, keep_s = self._state.get_time(), self._settings.keep_days * SECONDS_PER_DAY
        resent_by = now - max(keep_s, self._settings.incomplete_quiet_s)
        with self._state.transaction():
            for study_id in self._db.studies.list_expired(now - keep_s, resent_by):
                self._state.trash_files(self._db.files.list_for_study(study_id))
                self._state.add_event(study_id, EventKind.EXPIRED, "Deleted the node's copy of its images and results")

    def _is_still_withdrawn(self, study_id: int, arrival: ReceivedObject, fetched: bool) -> bool:
        """Return whether `arrival` was withdrawn earlier and must not rejoin the study.

        An archive may move an image back, store it again, or correct one that the operator has withdrawn. A copy that
        the node fetched itself is no evidence of a move or a correction.
        """
        withdrawals = [
            withdrawal
            for withdrawal in self._db.images.list_withdrawals(study_id)
            if withdrawal.sop_uid == arrival.sop_uid and withdrawal.label is not None
        ]
        causes = {withdrawal.cause for withdrawal in withdrawals}
        same_label_causes = {withdrawal.cause for withdrawal in withdrawals if withdrawal.label == arrival.header_hash}
        if WithdrawalCause.REJECTED in causes or WithdrawalCause.OPERATOR in same_label_causes:
            return True
        return fetched and not same_label_causes.isdisjoint({WithdrawalCause.MOVED, WithdrawalCause.CORRECTED})

    def _check_image_limit(self, images: Sequence[ImageRow], arrival: ReceivedObject) -> bool:
        """Return whether to store `arrival`. `images_per_study` applies separately to views and to other objects.

        Over the limit, a view raises RefusedError, and another object is stored only if it can change the result.
        """
        limit = self._settings.limits.images_per_study
        same_category = [image for image in images if image.file_name and bool(image.view) == bool(arrival.view)]
        if len(same_category) < limit:
            return True
        if arrival.view:
            reason = f"the study has {limit} images, which is the limit"
            raise RefusedError(StoreStatus.OUT_OF_RESOURCES, reason, arrival.study_uid)
        rejects_an_image = any(image.sop_uid in arrival.rejected_uids for image in images)
        is_first_implant = arrival.has_implant and not any(image.decisive for image in same_category)
        return rejects_an_image or is_first_implant

    def _record_duplicate(self, study: StudyRow, image: ImageRow, arrival: ReceivedObject) -> bool:
        """Record another copy of `image`. If its bytes differ, a worker must check whether its pixels do."""
        db = self._db
        has_same_bytes = arrival.checksum == (image.file_checksum or image.checksum)
        if (
            has_same_bytes
            and image.is_file_available
            and disk.compute_checksum(db.spool / image.file_name) == arrival.checksum
        ):
            return False
        self._state.trash_files(file for file in db.files.list_for_study(study.id) if file.image == image.id)
        db.files.insert_row(arrival.path.name, study.id, image=image.id, checksum=arrival.checksum)
        db.studies.update_row(study.id, resent_at=0 if image.file_name else self._state.get_time())
        message = f"Received {image.view or 'object'} {image.sop_uid} again, from {arrival.sender}"
        self._state.add_event(study.id, EventKind.RECEIVED, message)
        is_unfinished = study.discarded or db.tasks.list_for_study(study.id)
        if is_unfinished or (image.decisive and not has_same_bytes):
            enqueue_study(self._state, study.id, changed=False)
        return True

    def _record_new_image(
        self, study: StudyRow, earlier_images: Sequence[ImageRow], replaced: ImageRow | None, arrival: ReceivedObject
    ) -> None:
        """Record `arrival` as a new image. `replaced` is the current image with the same UID and another label."""
        db, now = self._db, self._state.get_time()
        current_round = study.round + 1 if study.quiet else study.round  # a quiet period ends a round
        image_id = db.images.insert_row(
            study.id,
            at=now,
            round=db.images.get_first_round(study.id, arrival.sop_uid) or current_round,
            sender=arrival.sender,
            sop_uid=arrival.sop_uid,
            patient_id=arrival.patient_id,
            accession_number=arrival.accession_number,
            view=arrival.view,
            mammography=arrival.is_mammography,
            decisive=arrival.affects_result,
            label=arrival.header_hash,
            checksum=arrival.checksum,
        )
        db.files.insert_row(arrival.path.name, study.id, image=image_id, checksum=arrival.checksum)
        if replaced:
            withdraw_images(self._state, study.id, [replaced], WithdrawalCause.CORRECTED)
        rejected_uids = self._apply_rejections(study.id, arrival)
        is_late = bool(earlier_images) and study.quiet
        if is_late and arrival.sop_uid in rejected_uids and not replaced:  # its rejection note arrived first
            return
        if not is_late or rejected_uids or _can_change_result(arrival, replaced, earlier_images):
            sets_date = bool(arrival.view) or not study.study_date  # a view's date overrides a dose report's
            study_date = arrival.study_date if sets_date else study.study_date
            db.studies.update_row(study.id, last_at=now, round=current_round, study_date=study_date)
            enqueue_study(self._state, study.id, changed=True)
        elif arrival.is_mammography and self._settings.pacs:  # it may be a view that was relabelled as non-standard
            db.studies.update_row(study.id, look_up_at=0)

    def _apply_rejections(self, study_id: int, arrival: ReceivedObject) -> set[str]:
        """Withdraw the images that any rejection note names, before or after they arrive, and return their UIDs."""
        db, cause = self._db, WithdrawalCause.REJECTED
        rejected_uids = {row.sop_uid for row in db.images.list_withdrawals(study_id) if row.cause is cause}
        images = db.images.list_current(study_id)
        absent_uids = arrival.rejected_uids - {image.sop_uid for image in images}
        for sop_uid in absent_uids - rejected_uids:
            db.images.insert_withdrawal(study_id, sop_uid, None, cause, self._state.get_time())
        rejected_uids |= arrival.rejected_uids
        rejected_images = [image for image in images if image.sop_uid in rejected_uids]
        if any(not db.images.has_uid(sop_uid) and not db.analyses.has_result_uid(sop_uid) for sop_uid in absent_uids):
            rejected_images += migrated_rows.find_placeholders(images)  # an unknown UID may belong to any of them
        if rejected_images:
            withdraw_images(self._state, study_id, rejected_images, cause)
        return {image.sop_uid for image in rejected_images}


def _can_change_result(arrival: ReceivedObject, replaced: ImageRow | None, earlier_images: Sequence[ImageRow]) -> bool:
    """Return whether `arrival` can change the result. The same patient's dose report or tomosynthesis cannot."""
    replaces_decisive = replaced is not None and replaced.decisive
    has_other_patient = bool(arrival.patient_id) and get_patient_ids(earlier_images) != {arrival.patient_id}
    is_first_mammogram = arrival.is_mammography and not has_mammogram(earlier_images)
    return arrival.affects_result or replaces_decisive or has_other_patient or is_first_mammogram


class PacsSync:
    """Queries the PACS for a study's images, fetches the missing ones, and withdraws those that the PACS deleted."""

    def __init__(self, state: State) -> None:
        self._state, self._db, self._settings = state, state.db, state.settings

    def schedule_studies(self, study_uids: Collection[str], sender: str) -> int:
        """Schedule a query for each of `study_uids`, and return how many were new. New ones get this `sender`."""
        studies = self._db.studies
        with self._state.transaction():
            initial_count = studies.count_rows()
            for study_uid in study_uids:
                study = studies.get_or_create(study_uid, sender, self._state.get_time())
                if self._db.images.list_uids(study.id):
                    studies.update_row(study.id, look_up_at=0)
                else:
                    schedule_pacs_query(self._state, study.id)
                    update_stage(self._state, study.id)
            return studies.count_rows() - initial_count

    def sync_next_study(self, store_handler: StoreHandler) -> bool:
        """Run the next due query, and fetch missing images through `store_handler`. Return False if none was due."""
        pacs, study = self._settings.pacs, self.find_next_study()
        if study is None or pacs is None:
            return False

        def record_fetched_object(arrival: ReceivedObject) -> bool:
            return arrival.study_uid == study.uid and Inbox(self._state).record_object(arrival, fetched=True)

        max_image_id = self._db.images.get_max_id()
        pacs_uids: set[str] = set()
        error_message = None
        try:
            pacs_uids = query_image_uids(pacs, study.uid)
            if self._is_fetch_needed(study.id, pacs_uids):
                fetch_handler = replace(store_handler, on_received=record_fetched_object, outcome_counts=Counter())
                retrieve_study(pacs, study.uid, fetch_handler, self._settings.senders)
        except (DicomAiError, OSError) as error:
            error_message = logs.describe_error(error)
        self.record_response(study, pacs_uids, max_image_id, error_message)
        return True

    def find_next_study(self) -> StudyRow | None:
        """Return the study to query next, or None.

        A query that is scheduled more than `retry_s` ahead counts as due, because the system clock was set back.
        """
        now = self._state.get_time()
        return self._db.studies.find_next_pacs_query(now, now + self._settings.limits.retry_s)

    def record_response(
        self, study: StudyRow, pacs_uids: Collection[str], max_image_id: int, error_message: str | None
    ) -> None:
        """Apply the result of a query for `study` in one transaction.

        Args:
            pacs_uids: The SOP Instance UIDs that the PACS listed.
            max_image_id: The highest image id when the query began. The response says nothing about later images.
            error_message: Why the query or the fetch failed, in which case it is retried later.
        """
        state = self._state
        with state.transaction():
            if self._db.studies.find_row(study.id) is None:  # erased during the query
                return
            images = self._db.images.list_current(study.id)
            if error_message is None:
                state.add_event(study.id, EventKind.PACS, f"Asked the PACS, which holds {len(pacs_uids)} of its images")
            elif study.look_up_at == 0:  # the first attempt
                state.add_event(study.id, EventKind.ERROR, f"Trouble in asking the PACS: {error_message}")
                log.warning("Study %d: the PACS query failed: %s", study.id, error_message)

            is_stale = any(image.id > max_image_id and image.sop_uid not in pacs_uids for image in images)
            if error_message:
                self._schedule_retry(study, has_images=bool(images), pacs_lists_images=bool(pacs_uids))
            elif not is_stale:
                self._mark_queried(study.id, awaits_pacs=False, retry_at=None)

            has_listing = bool(pacs_uids) or not error_message  # only the fetch may have failed
            queried_images = [image for image in images if image.id <= max_image_id]
            deleted_images = [image for image in queried_images if self._is_deleted_in_pacs(image, images, pacs_uids)]
            if has_listing and deleted_images:
                withdraw_images(state, study.id, deleted_images, WithdrawalCause.NOT_IN_PACS)
                enqueue_study(state, study.id, changed=True, immediately=self._db.studies.get_row(study.id).quiet)
            update_stage(state, study.id)

    def _is_fetch_needed(self, study_id: int, pacs_uids: Collection[str]) -> bool:
        """Return whether `pacs_uids` includes an image that was never received, or one whose file is needed again."""
        known_uids = self._db.images.list_uids(study_id)
        if not self._db.tasks.list_for_study(study_id):
            return not migrated_rows.has_placeholder_uid(known_uids) and not known_uids.issuperset(pacs_uids)
        missing_uids = {image.sop_uid for image in find_missing_images(self._state, study_id)}
        return any(sop_uid not in known_uids or sop_uid in missing_uids for sop_uid in pacs_uids)

    def _schedule_retry(self, study: StudyRow, *, has_images: bool, pacs_lists_images: bool) -> None:
        """Let `study` proceed with the images it has, if any. A failing fetch for such a study is retried for a day."""
        now = self._state.get_time()
        has_timed_out = has_images and pacs_lists_images and now - study.first_at > SECONDS_PER_DAY
        retry_at = None if has_timed_out else now + self._settings.limits.retry_s
        self._mark_queried(study.id, awaits_pacs=not has_images, retry_at=retry_at)

    def _mark_queried(self, study_id: int, *, awaits_pacs: bool, retry_at: float | None) -> None:
        revision = self._db.studies.get_row(study_id).revision
        self._db.studies.update_row(study_id, awaits_pacs=awaits_pacs, look_up_at=retry_at, asked_revision=revision)

    def _is_deleted_in_pacs(self, image: ImageRow, images: Sequence[ImageRow], pacs_uids: Collection[str]) -> bool:
        """Return whether the PACS has deleted `image`, as opposed to not having received it from the scanner yet."""
        if not image.mammography or migrated_rows.is_placeholder(image) or image.sop_uid in pacs_uids:
            return False
        if not pacs_uids:  # the PACS may not have the study yet, unless it has moved part of it to another study
            return any(row.cause is WithdrawalCause.MOVED for row in self._db.images.list_withdrawals(image.study))
        assert self._settings.pacs
        came_from_pacs = image.sender == self._settings.pacs.ae_title
        later_in_pacs = [later for later in images if later.sop_uid in pacs_uids and later.id > image.id]
        is_view_replaced = bool(image.view) and any(later.view == image.view for later in later_in_pacs)
        is_patient_replaced = any(later.patient_id != image.patient_id for later in later_in_pacs)
        return came_from_pacs or is_view_replaced or is_patient_replaced
