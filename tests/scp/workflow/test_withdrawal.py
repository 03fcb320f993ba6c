"""Corrections that an archive makes to a study after it has sent it."""

import os
import random
import sqlite3
from datetime import datetime, timedelta

import pytest
from pydicom import uid

from dicom_ai.mammogram.headers.eligibility import read_rejection
from scp.database.schema import Cause, Stage
from scp.network.associations import RESULT_CLASSES
from scp.workflow import SECONDS_PER_DAY
from tests.mammogram.images import make_rejection_note, save_dataset
from tests.reports.analyses import join_text_values
from tests.reports.validators import find_errors, find_template_errors
from tests.scp.harness import Archive
from tests.scp.workflow.local_node import (
    copy_images,
    create_exam,
    retake_exam,
    score_offline,
    select_scores,
    swap_sides,
)

LATER_THAT_DAY, DAYS_LATER = datetime(2024, 1, 15, 10), datetime(2024, 1, 19, 9)
SEED_COUNT = int(os.environ.get("DICOM_AI_CORRECTION_SEEDS", 6))


def add_private_tag(images):
    """Return copies of `images` with the same UIDs and different bytes, as an archive forwards them."""
    copies = copy_images(images, new_uids=False)
    for image in copies:
        image.private_block(0x0029, "An archive", create=True).add_new(1, "LO", uid.generate_uid())
    return copies


def create_implant_displaced_view(image):
    return copy_images([image], ViewPosition="CCID")


def create_dose_report(images):
    return copy_images(images[:1], SOPClassUID=uid.XRayRadiationDoseSRStorage, Modality="SR")


@pytest.mark.parametrize("title", ["113001", "113037", "113038"])
def test_rejection_note_gives_same_result_before_and_after_its_image(local_node, title):
    early, late = create_exam(), create_exam()
    local_node.process_images([make_rejection_note(early[0], title=title)])
    local_node.send_images(late)
    local_node.process_images(early)
    local_node.process_images([make_rejection_note(late[0], title=title)])
    for images in (early, late):
        assert select_scores(local_node.process_images(add_private_tag(images)).scores) == score_offline(
            images[1:], local_node.analyser
        )
    assert local_node.list_versions(early) == [(1, "partial", "current")]
    assert local_node.list_versions(late) == [(1, "scored", "withdrawn"), (2, "partial", "current")]


@pytest.mark.parametrize("days", [0, 30])
def test_rejecting_whole_study_sends_withdrawal_even_when_files_expired(local_node, tmp_path, days):
    images = create_exam(PatientName="Müller^Änne", SpecificCharacterSet="ISO_IR 100")
    local_node.process_images(images)
    local_node.advance_clock(days * SECONDS_PER_DAY)
    study = local_node.process_images([make_rejection_note(*images, title="113038")])
    assert (study.stage, study.outcome, study.scores) == (Stage.DELIVERED, "withdrawn", {})
    (first, withdrawal), (note,) = local_node.read_delivered(images), local_node.read_delivered(images, "KO")
    (predecessor,) = withdrawal.PredecessorDocumentsSequence[0].ReferencedSeriesSequence[0].ReferencedSOPSequence
    assert predecessor.ReferencedSOPInstanceUID == first.SOPInstanceUID
    assert withdrawal.SeriesDescription == "AI report v2: result WITHDRAWN, tiny (research only)"
    assert "Withdrawn: the result was made from an image that has left the study" in join_text_values(withdrawal)
    assert {(dataset.PatientID, str(dataset.PatientName)) for dataset in (withdrawal, note)} == {
        (images[0].PatientID, "Müller^Änne")
    }
    assert (read_rejection(note).code, read_rejection(note).instance_uids) == ("113037", {first.SOPInstanceUID})
    assert (
        find_errors("dciodvfy", save_dataset(note, tmp_path / "note.dcm"))
        == find_errors("dsrdump", tmp_path / "note.dcm")
        == []
    )


def test_withdrawal_sends_nothing_when_result_was_never_sent(local_node):
    local_node.send_images(images := create_exam())
    local_node.advance_clock(300)
    steps = local_node.iter_steps()
    while not local_node.get_study(images).analyses:
        next(steps)
        local_node.queue.end_quiet_periods()
    study = local_node.process_images([make_rejection_note(*images)])
    assert (study.stage, study.outcome, local_node.archive.exists()) == (Stage.RECORDED, "withdrawn", False)


def test_replaced_set_is_reused_only_when_whole_replacement_is_rejected(local_node):
    first = create_exam()
    second = retake_exam(first, LATER_THAT_DAY)
    local_node.process_images(first)
    local_node.process_images(second)
    assert local_node.list_versions(first) == [(1, "scored", "withdrawn"), (2, "scored", "current")]
    assert select_scores(local_node.process_images([make_rejection_note(second[0])]).scores) == score_offline(
        second[1:], local_node.analyser
    )
    assert select_scores(local_node.process_images([make_rejection_note(*second[1:])]).scores) == score_offline(
        first, local_node.analyser
    )


def test_patient_correction_succeeds_when_study_has_replaced_sets(local_node):
    local_node.process_images(first := create_exam())
    local_node.advance_clock(30 * SECONDS_PER_DAY)
    local_node.process_images(retake_exam(first, LATER_THAT_DAY))
    local_node.process_images(last := retake_exam(first, DAYS_LATER))
    corrected = copy_images(last, PatientID="RIGHT")
    assert select_scores(local_node.process_images(corrected).scores) == score_offline(corrected, local_node.analyser)


@pytest.mark.parametrize("days", [0, 30])
@pytest.mark.parametrize("new_uids", [False, True])
def test_patient_correction_withdraws_result_and_rescores_study(local_node, new_uids, days):
    original = create_exam()
    local_node.process_images([*original, *create_dose_report(original)])
    local_node.advance_clock(days * SECONDS_PER_DAY)
    corrected = copy_images(original, new_uids, PatientID="RIGHT", PatientName="Right^Patient")
    assert select_scores(local_node.process_images(corrected).scores) == score_offline(corrected, local_node.analyser)
    assert local_node.list_versions(corrected) == [(1, "scored", "withdrawn"), (2, "scored", "current")]
    assert [result.PatientID for result in local_node.read_delivered(corrected)] == [original[0].PatientID, "RIGHT"]


def test_old_label_stays_withdrawn_when_resent_or_new_label_is_rejected(local_node):
    local_node.process_images(original := create_exam())
    local_node.process_images(corrected := swap_sides(original))
    assert select_scores(local_node.process_images(original + add_private_tag(corrected)).scores) == score_offline(
        corrected, local_node.analyser
    )
    assert local_node.list_versions(corrected) == [(1, "scored", "withdrawn"), (2, "scored", "current")]
    assert select_scores(local_node.process_images([make_rejection_note(corrected[0])]).scores) == score_offline(
        corrected[1:], local_node.analyser
    )


@pytest.mark.parametrize("days", [0, 30])
@pytest.mark.parametrize("last_index", [0, 1], ids=["original last", "copy last"])
def test_image_copied_over_other_side_is_used_for_neither_side(local_node, last_index, days):
    images = create_exam()
    images[1].PixelData = images[0].PixelData
    local_node.process_images([images[1 - last_index], *images[2:]])
    local_node.advance_clock(days * SECONDS_PER_DAY)
    study = local_node.process_images([images[last_index]])
    if days:
        assert study.cause == Cause.IMAGES_MISSING
        study = local_node.process_images(images)
    assert select_scores(study.scores) == score_offline(images[2:], local_node.analyser)


def test_rejecting_copy_over_other_side_restores_original(local_node):
    images = create_exam()
    images[1].PixelData = images[0].PixelData
    local_node.process_images(images)
    study = local_node.process_images([make_rejection_note(images[1])])
    assert select_scores(study.scores) == score_offline([images[0], *images[2:]], local_node.analyser)


def test_tiles_from_later_visit_are_added_to_whole_views(local_node):
    local_node.process_images(images := create_exam())
    tiles = copy_images(retake_exam(images, DAYS_LATER)[::2], PartialView="YES")
    assert len(local_node.process_images(tiles).analyses[0].used_image_ids) == 6


def test_failed_study_recovers_when_misfiled_image_moves_to_its_own_study(local_node):
    images, other_images = create_exam(), create_exam()
    local_node.process_images(images)
    mixed_study = local_node.process_images(copy_images(other_images[:1], StudyInstanceUID=images[0].StudyInstanceUID))
    assert (mixed_study.stage, mixed_study.cause, mixed_study.scores) == (Stage.FAILED, Cause.UNCERTAIN_PATIENT, {})
    local_node.process_images(other_images)
    assert [select_scores(local_node.get_study(study_images).scores) for study_images in (images, other_images)] == [
        score_offline(study_images, local_node.analyser) for study_images in (images, other_images)
    ]
    assert [outcome for _, outcome, _ in local_node.list_versions(images)] == ["scored", "withdrawn", "scored"]


def test_anonymous_copy_does_not_withdraw_original_images(local_node):
    local_node.process_images(images := create_exam())
    local_node.process_images(
        copy_images(images, StudyInstanceUID="2.25.7", PatientID="X", PatientIdentityRemoved="YES")
    )
    assert local_node.list_versions(images) == [(1, "scored", "current")]


def test_rejection_note_lists_results_in_sending_order(local_node):
    with Archive({*RESULT_CLASSES.values(), uid.KeyObjectSelectionDocumentStorage}) as pacs:
        local_node.restart_node(
            destinations=[pacs.to_destination(kinds=["summary", "report", "cad"], rejection_notes=True)]
        )
        for images in (
            create_exam(),
            create_exam(),
            create_exam(),
        ):  # UIDs are hashes, so one study could pass by chance
            local_node.process_images(images)
            sent = [result.SOPInstanceUID for result in pacs.get_study_results(images)]
            local_node.process_images([make_rejection_note(*images)])
            (note,) = [result for result in pacs.get_study_results(images) if result.Modality == "KO"]
            series = note.CurrentRequestedProcedureEvidenceSequence[0].ReferencedSeriesSequence
            assert [item.ReferencedSOPSequence[0].ReferencedSOPInstanceUID for item in series] == sent


def test_repeated_view_is_used_when_it_arrives_days_later(local_node, tmp_path):
    images = create_exam()
    repeat = retake_exam(images, DAYS_LATER)[:1]
    local_node.process_images(images)
    local_node.advance_clock(4 * SECONDS_PER_DAY)
    assert select_scores(local_node.process_images(repeat).scores) == score_offline(
        repeat + images[1:], local_node.analyser
    )
    (note,) = local_node.read_delivered(images, "KO")
    assert read_rejection(note).code == "113001"
    path = save_dataset(note, tmp_path / "note.dcm")
    assert find_errors("dciodvfy", path) == find_errors("dsrdump", path) == find_template_errors(path, 2010) == []


def test_repeated_view_keeps_result_until_resend_when_files_expired(local_node):
    images = create_exam()
    repeat = retake_exam(images, DAYS_LATER)[:1]
    before = local_node.process_images(images).scores
    local_node.advance_clock(30 * SECONDS_PER_DAY)
    study = local_node.process_images(repeat)
    assert (study.stage, study.cause, study.scores) == (Stage.FAILED, Cause.IMAGES_MISSING, before)
    assert select_scores(local_node.process_images(images).scores) == score_offline(
        repeat + images[1:], local_node.analyser
    )


@pytest.mark.parametrize("days", [0, 30])
def test_late_implant_displaced_view_removes_score(local_node, days):
    images = create_exam()
    late = create_implant_displaced_view(images[0])
    local_node.process_images(images)
    local_node.advance_clock(days * SECONDS_PER_DAY)
    assert local_node.process_images(late).scores.get("malignant") is None
    assert len(local_node.read_delivered(images)) == 2
    assert select_scores(local_node.process_images(images).scores) == score_offline(images + late, local_node.analyser)
    assert "implants" in local_node.get_study(images).reason


@pytest.mark.parametrize("select_resent", [list, add_private_tag, lambda images: add_private_tag(images[:2])])
def test_resent_study_sends_nothing_when_files_expired_and_settings_changed(local_node, select_resent):
    first = local_node.process_images(images := create_exam())
    local_node.advance_clock(30 * SECONDS_PER_DAY)
    assert not local_node.spool_contents
    local_node.restart_node({"tiny": False, "newer": False}, results={"first_series_number": 5})
    study = local_node.process_images(select_resent(images))
    assert (study.stage, study.analyses, len(local_node.read_delivered(images))) == (Stage.DELIVERED, first.analyses, 1)


def test_failed_pacs_query_does_not_block_analysis_and_later_response_applies(local_node):
    local_node.restart_node(pacs={"ae_title": "PACS", "host": "127.0.0.1", "port": 104})
    images = create_exam()
    local_node.send_images([*retake_exam(images, datetime(2024, 1, 15, 8, 59))[:1], *images], sender="PACS")
    local_node.advance_clock(15)
    assert (local_node.claim_job(), local_node.latest_study.waiting_for) == (None, "the PACS")
    local_node.pacs_sync.record_response(local_node.pacs_sync.find_next_study(), set(), 5, "cannot connect")
    list(local_node.iter_steps())
    assert (local_node.latest_study.stage, len(local_node.latest_study.analyses[0].used_image_ids)) == (
        Stage.DELIVERED,
        5,
    )
    assert local_node.pacs_sync.find_next_study() is None
    local_node.advance_clock(300)
    local_node.pacs_sync.record_response(
        local_node.pacs_sync.find_next_study(), {image.SOPInstanceUID for image in images}, 5, None
    )
    local_node.run_until_idle()
    assert select_scores(local_node.latest_study.scores) == score_offline(images, local_node.analyser)
    assert local_node.pacs_sync.find_next_study() is None


def test_append_only_tables_reject_updates_and_deletes(local_node):
    local_node.process_images(create_exam())
    for statement in ("UPDATE analyses SET row = '{}'", "DELETE FROM results", "UPDATE images SET view = NULL"):
        with pytest.raises(sqlite3.IntegrityError, match="only added to"):
            local_node.database.execute(statement)


class SimulatedPacs:
    """The images that a PACS has for each study, and users' actions on them. Each action sends what a PACS would."""

    def __init__(self, local_node, rng):
        self.local_node, self.rng, self.studies, self.replaced = local_node, rng, {}, set()
        self.acquired_at = datetime(2024, 1, 15, 9)

    def _store_study(self, study_uid, images, sent):
        self.studies[study_uid] = images
        self.local_node.send_images(self.rng.sample(sent, len(sent)))

    def _advance_date(self):
        self.acquired_at += timedelta(days=1)
        return self.acquired_at

    def add_study(self, _):
        images = create_exam(self._advance_date())
        count = self.rng.choice([2, 4, 4])
        self._store_study(images[0].StudyInstanceUID, images, images[:count])
        if self.rng.random() < 0.5:
            self.local_node.run_until_idle()
        self.local_node.send_images(images[count:] + create_dose_report(images))

    def resend_images(self, study_uid):
        images = self.studies[study_uid]
        self._store_study(study_uid, images, self.rng.choice([list, add_private_tag])(images)[: self.rng.randint(1, 5)])

    def add_acquisition_session(self, study_uid):
        images = retake_exam(self.studies[study_uid], self._advance_date())
        if self._has_no_implant_view(study_uid):
            self._store_study(study_uid, images, images)
            self.replaced.add(study_uid)
            self.resend_failed_studies()

    def repeat_view(self, study_uid):
        repeat = self.rng.choice(retake_exam(self.studies[study_uid], self._advance_date()))
        if study_uid not in self.replaced:
            self._store_study(study_uid, [*self.studies[study_uid], repeat], [repeat])

    def swap_sides(self, study_uid):
        if self._has_no_implant_view(study_uid):
            self._apply_correction(study_uid, swap_sides(self.studies[study_uid]))

    def correct_patient(self, study_uid):
        patient = {"PatientID": f"NEW{self.rng.random()}", "PatientName": f"New^{self.rng.random()}"}
        if self._has_no_implant_view(study_uid):
            self._apply_correction(study_uid, copy_images(self.studies[study_uid], self.rng.random() < 0.5, **patient))

    def _apply_correction(self, study_uid, images):
        self.local_node.run_until_idle()  # only a quiet period between the two labels shows which is newer
        self._store_study(study_uid, images, images)
        self.local_node.run_until_idle()

    def _has_no_implant_view(self, study_uid):
        """The node stores no pixels of an implant view, so without a PACS it cannot recognise a corrected copy."""
        return all(image.ViewPosition != "CCID" for image in self.studies[study_uid])

    def move_study(self, study_uid):
        if study_uid not in self.replaced and self._has_no_implant_view(study_uid):
            new = {"StudyInstanceUID": uid.generate_uid(), "PatientID": f"MERGED{self.rng.random()}"}
            images = copy_images(self.studies[study_uid], self.rng.random() < 0.5, **new)
            self.studies[study_uid] = []
            self._store_study(new["StudyInstanceUID"], images, images)
            self.local_node.run_until_idle()

    def reject_images(self, study_uid):
        images = self.studies[study_uid]
        count = min(self.rng.choice([1, 1, 9]), len(images) - (study_uid in self.replaced))
        if rejected := self.rng.sample(images, count):
            remaining = [image for image in images if not any(image is other for other in rejected)]
            self._store_study(study_uid, remaining, [make_rejection_note(*rejected), *rejected[:1]])

    def reject_before_arrival(self, study_uid):
        repeat = retake_exam(self.studies[study_uid], self._advance_date())[0]
        self.local_node.send_images([make_rejection_note(repeat, title="113001"), repeat])

    def add_implant_view(self, study_uid):
        late = create_implant_displaced_view(retake_exam(self.studies[study_uid], self.acquired_at)[0])
        self._store_study(study_uid, self.studies[study_uid] + late, late)

    def crash_node(self, _):
        self.local_node.advance_clock(self.rng.choice([1, 300]))
        for _ in zip(range(self.rng.randrange(6)), self.local_node.iter_steps(), strict=False):
            pass
        self.local_node.restart_node(limits={"attempts": 99})

    def wait_until_idle(self, _):
        self.local_node.run_until_idle()

    def expire_images(self, _):
        self.resend_failed_studies()
        self.local_node.advance_clock(30 * SECONDS_PER_DAY)

    def resend_failed_studies(self):
        """Resend the studies that failed because their images were missing."""
        self.local_node.run_until_idle()
        for study_uid in self.local_node.records.list_studies(stage=Stage.FAILED):
            assert study_uid.cause == Cause.IMAGES_MISSING, study_uid.reason
            self.local_node.send_images(add_private_tag(self.studies[study_uid.uid]))
        self.local_node.run_until_idle()

    def run_random_action(self):
        actions = [self.add_study, self.resend_images, self.add_acquisition_session, self.repeat_view, self.swap_sides]
        actions += [
            self.correct_patient,
            self.move_study,
            self.reject_images,
            self.reject_images,
            self.reject_before_arrival,
        ]
        actions += [self.add_implant_view, self.crash_node, self.crash_node, self.wait_until_idle, self.expire_images]
        active_uids = [study_uid for study_uid, images in self.studies.items() if images]
        action = self.rng.choice(actions) if active_uids else self.add_study
        action(active_uids and self.rng.choice(active_uids))
        return action.__name__


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_last_result_equals_offline_score_after_random_corrections(local_node, seed):
    archive = SimulatedPacs(local_node, random.Random(seed))
    action_names = [archive.run_random_action() for _ in range(14)]
    archive.resend_failed_studies()
    for study_uid, images in archive.studies.items():
        (study,) = local_node.records.find_studies(study_uid)
        assert study.stage is not Stage.FAILED, f"{action_names}: {study.reason}"
        assert (select_scores(study.scores) if study.scores else None) == (
            score_offline(images, local_node.analyser) if images else None
        ), str(action_names)
        results = {path.stem for path in (local_node.archive / study_uid).glob("*.dcm")}
        if results or images:  # rejection notes must cover every version but the last
            study_images = copy_images(create_exam()[:1], StudyInstanceUID=study_uid)
            rejected = {
                old
                for note in local_node.read_delivered(study_images, "KO")
                for old in read_rejection(note).instance_uids
            }
            (active_result,) = [
                result for result in local_node.read_delivered(study_images) if result.SOPInstanceUID not in rejected
            ]
            (last,) = study.analyses
            assert local_node.database.fetch_column("SELECT sop_uid FROM results WHERE analysis = ?", last.id) == [
                active_result.SOPInstanceUID
            ]
