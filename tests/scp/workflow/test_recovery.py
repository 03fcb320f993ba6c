"""Recovery after a crash, damage to the data directory, or a restore."""

import os
import shutil
from contextlib import closing
from datetime import datetime

import pytest

from dicom_ai.mammogram.views import View
from scp.database.backup import create_backup, restore_from_backup
from scp.database.schema import Cause, Stage
from scp.workflow import SECONDS_PER_DAY
from tests.scp.workflow.local_node import LocalNode, copy_images, create_exam, score_offline, select_scores


@pytest.mark.parametrize("damage", ["lost", "cut", "no spool"])
def test_study_fails_until_resent_when_spool_files_are_damaged(local_node, damage):
    local_node.send_images(images := create_exam())
    path = min(local_node.database.spool.iterdir())
    if damage == "no spool":
        shutil.rmtree(local_node.database.spool)
    else:
        path.unlink() if damage == "lost" else os.truncate(path, path.stat().st_size - 2)
    local_node.restart_node()
    local_node.run_until_idle()
    study = local_node.get_study(images)
    assert (study.stage, study.cause, local_node.read_delivered(images)) == (Stage.FAILED, Cause.IMAGES_MISSING, [])
    assert study.reason.endswith("lost or damaged: send the whole study again")
    assert select_scores(local_node.process_images(images).scores) == score_offline(images, local_node.analyser)


def test_truncated_result_is_not_sent_and_retry_recreates_it(local_node):
    local_node.send_images(images := create_exam())
    local_node.advance_clock(300)
    steps = local_node.iter_steps()
    while not (delivery := local_node.outbox.claim_delivery(local_node.state.settings.effective_destinations[0])):
        next(steps)
        local_node.queue.end_quiet_periods()
    original_bytes = delivery.files[0].read_bytes()
    os.truncate(delivery.files[0], len(original_bytes) - 2)
    local_node.run_until_idle()
    assert (local_node.get_study(images).cause, local_node.read_delivered(images)) == (Cause.RESULTS_MISSING, [])
    local_node.operator.retry_studies([])
    local_node.run_until_idle()
    assert [path.read_bytes() for path in local_node.archive.glob("*/*.dcm")] == [original_bytes]


@pytest.mark.parametrize("database_state", ["empty", "gone", "without its WAL"])
def test_recovery_loses_no_image_when_database_is_behind_spool(tmp_path, tiny_model, database_state):
    known, delivered, waiting = create_exam(), create_exam(), create_exam()
    with closing(LocalNode(tmp_path / "node", tiny_model)) as local_node:
        local_node.process_images(known)
        local_node.database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        stale_bytes = local_node.database.path.read_bytes()
        local_node.process_images(delivered)
        local_node.send_images(waiting, sender="ROOM2")
        files = {path.name for path in local_node.database.spool.iterdir()}
    local_node.database.path.write_bytes(stale_bytes if database_state == "without its WAL" else b"")
    if database_state == "gone":
        local_node.database.path.unlink()
    with closing(LocalNode(tmp_path / "node", tiny_model)) as local_node:
        assert files <= {path.name for path in (tmp_path / "node").glob("*/*.dcm")}
        local_node.run_until_idle()
        for images in (known, delivered, waiting):
            assert select_scores(local_node.get_study(images).scores) == score_offline(images, local_node.analyser)
        assert local_node.get_study(waiting).sender == "ROOM2"
        assert local_node.list_versions(delivered) == [(101, "scored", "current")]


def test_recovery_deletes_trashed_file_when_crash_prevented_deletion(local_node, monkeypatch):
    local_node.process_images(original := create_exam())
    monkeypatch.setattr(local_node.state, "delete_files", lambda names: None)
    corrected = copy_images(original, new_uids=False, PatientID="RIGHT")
    local_node.send_images(corrected)
    local_node.restart_node()
    local_node.run_until_idle()
    assert local_node.list_versions(corrected) == [(1, "scored", "withdrawn"), (2, "scored", "current")]
    assert local_node.get_study(corrected).scores["patient_id"] == "RIGHT"


@pytest.mark.parametrize("by_hand", [False, True])
def test_versions_do_not_collide_with_lost_results_after_restore(tmp_path, tiny_model, by_hand):
    before, since, data_dir = create_exam(), create_exam(), tmp_path / "node"
    with closing(LocalNode(data_dir, tiny_model)) as local_node:
        local_node.process_images(before[:3])
        assert create_backup(local_node.database, tmp_path / "backup") == 4
        local_node.process_images(before[3:])
        local_node.process_images(since[:3])
    shutil.rmtree(data_dir)
    shutil.copytree(tmp_path / "backup", data_dir) if by_hand else restore_from_backup(tmp_path / "backup", data_dir)
    with closing(LocalNode(data_dir, tiny_model)) as local_node:
        local_node.clock.now += 3600
        assert local_node.get_study(before).stage is Stage.DELIVERED
        for images, versions in ((before, [1, 101]), (since, [101])):
            local_node.process_images(images)
            assert [version for version, *_ in local_node.list_versions(images)] == versions
            descriptions = [result.SeriesDescription for result in local_node.read_delivered(images)]
            assert len(set(descriptions)) == len(descriptions) == len(versions) + 1
        local_node.restart_node()
        local_node.process_images(new := create_exam(datetime.fromtimestamp(local_node.clock.now + SECONDS_PER_DAY)))
        assert local_node.list_versions(new) == [(1, "scored", "current")]


def test_restart_deletes_partial_files_and_keeps_held_results(driver):
    driver.receive_views(*View)
    driver.advance_clock(1)
    driver.finish_job(driver.claim_job())
    (driver.database.spool / ".cut off.dcm.partial").write_bytes(b"ima")
    driver.restart_node()
    driver.advance_clock(15)
    assert (driver.latest_study.stage, driver.spool_contents) == (Stage.DELIVERING, [b"9.1", *[b"image"] * 4])


def test_study_is_requeued_last_when_node_crashed_during_its_analysis(driver):
    for study in ("1.2", "1.3"):
        driver.receive_views(*View, study_uid=study)
        driver.advance_clock(15)
    assert driver.claim_job().study_id == 1
    driver.restart_node()
    assert [driver.claim_job().study_id, driver.claim_job().study_id] == [2, 1]
