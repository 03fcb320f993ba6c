"""The analysis queue and the outbox, one step at a time on a fake clock."""

from datetime import date, timedelta

import pytest

from dicom_ai.mammogram.views import View
from scp.database.schema import Stage
from scp.workflow import SECONDS_PER_DAY
from scp.workflow.outbox import DeliveryFailure
from tests.scp.workflow.driver import PACS, TRANSIENT_FAILURE


def test_analysis_starts_at_four_views_but_delivery_waits_for_quiet_period(driver):
    driver.receive_views(*View)
    driver.advance_clock(1)
    driver.finish_job(driver.claim_job())
    driver.advance_clock(13)
    assert (driver.latest_study.stage, driver.claim_delivery()) == (Stage.HELD, None)
    driver.advance_clock(1)
    assert [path.read_bytes() for path in driver.claim_delivery().files] == [b"9.1"]


@pytest.mark.parametrize("held", [False, True])
def test_early_result_is_discarded_when_another_image_arrives(driver, held):
    driver.receive_views(*View)
    driver.advance_clock(1)
    job = driver.claim_job()
    if held:
        driver.finish_job(job)
    driver.receive_views(View.L_CC, first_index=4)
    if not held:
        driver.finish_job(job)
    driver.advance_clock(60)
    assert (driver.claim_delivery(), driver.spool_contents) == (None, [b"image"] * 5)
    next_job = driver.claim_job()
    assert (len(next_job.inputs), driver.records.list_analyses(1)) == (5, [])


def test_incomplete_study_waits_longer_and_downtime_does_not_count(driver):
    driver.receive_views(View.L_CC, View.R_CC, View.L_MLO, View.L_MLO)
    driver.advance_clock(299)
    assert driver.claim_job() is None
    driver.clock.now += 3600
    driver.restart_node()
    assert driver.claim_job() is None
    driver.advance_clock(300)
    assert len(driver.claim_job().inputs) == 4


def test_attempt_limit_counts_node_crashes_but_not_clean_stops(driver):
    driver.receive_views(*View)
    for _ in range(5):
        driver.advance_clock(1)
        driver.queue.requeue_job(driver.claim_job())
    reasons = []
    while job := driver.claim_job():
        reasons.append(job.abort_reason)
        driver.restart_node()
        driver.advance_clock(1)
    assert reasons == [None, None, "set aside after 2 attempts at analysis"]
    driver.advance_clock(15)
    assert driver.latest_study.stage is Stage.FAILED and "nothing was sent" in driver.latest_study.reason
    assert driver.operator.retry_studies([]) == 1
    assert driver.analyse_next_study()


def test_delivery_backoff_grows_and_survives_restart(driver):
    driver.receive_views(*View)
    delivery, delays_s = driver.analyse_next_study(), []
    for _ in range(11):
        driver.outbox.record_attempt(delivery, TRANSIENT_FAILURE)
        driver.restart_node()
        start_time = driver.clock.now
        while not (delivery := driver.claim_delivery()):
            driver.clock.now += 1
        delays_s.append(driver.clock.now - start_time)
    assert delays_s == [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]


def test_delivery_of_old_version_does_not_complete_new_version(driver):
    driver.receive_views(*View)
    old_delivery = driver.analyse_next_study()
    driver.receive_views(View.L_CC, first_index=4)
    driver.analyse_next_study("9.2")
    driver.outbox.record_attempt(old_delivery)
    assert driver.latest_study.stage is Stage.DELIVERING
    assert [path.read_bytes() for path in driver.claim_delivery().files] == [b"9.2"]


def test_study_fails_when_it_has_no_destination(driver):
    driver.receive_views(*View)
    driver.analyse_next_study()
    driver.restart_node(destinations=[PACS.model_copy(update={"name": "renamed", "senders": ("OTHER",)})])
    assert (driver.latest_study.stage, driver.latest_study.reason) == (
        Stage.FAILED,
        "pacs: it is no longer in the settings",
    )
    driver.operator.retry_studies([])
    driver.analyse_next_study()
    assert (driver.latest_study.stage, driver.latest_study.reason) == (
        Stage.FAILED,
        "no destination takes studies from SCANNER",
    )


def test_pending_results_are_not_sent_when_image_is_corrected(driver):
    driver.receive_views(*View)
    driver.outbox.record_attempt(driver.analyse_next_study(), TRANSIENT_FAILURE)
    driver.receive_views(View.L_CC, content=b"of another patient")
    driver.advance_clock(10)
    assert driver.claim_delivery() is None
    assert [path.read_bytes() for path in driver.analyse_next_study("9.2").files] == [b"9.2"]


def test_delivery_is_due_when_clock_is_set_back(driver):
    driver.receive_views(*View)
    driver.advance_clock(-3600)
    driver.outbox.record_attempt(driver.analyse_next_study(), DeliveryFailure("down", retry_after_s=60))
    driver.advance_clock(-3600)
    assert driver.claim_delivery()


def test_recent_exams_overtake_large_backlog_without_starving_it(driver):
    driver.database.execute("PRAGMA synchronous = OFF")
    for index in range(5000):
        driver.receive_views(
            View.L_CC, study_uid=f"3.{index}", study_date=f"{date(2020, 1, 1) + timedelta(index % 999)}"
        )
    driver.advance_clock(3600)
    driver.restart_node()
    for index in range(10):
        driver.receive_views(*View, study_uid=f"4.{index}", study_date=f"{driver.today}")
        driver.advance_clock(1)
    claimed_uids = [driver.records.get_study(driver.claim_job().study_id).uid for _ in range(12)]
    assert claimed_uids == [*(f"4.{index}" for index in range(9)), "3.0", "4.9", "3.998"]


def test_longest_wait_survives_restart_and_is_reset_by_retry(driver, monkeypatch):
    monkeypatch.setattr("scp.database.queries.time.time", lambda: driver.clock.now)
    driver.receive_views(*View)
    driver.advance_clock(1015)
    driver.restart_node()
    assert driver.records.get_longest_wait_s() == 1000
    driver.outbox.record_attempt(driver.analyse_next_study())
    driver.advance_clock(SECONDS_PER_DAY)
    driver.operator.retry_studies(["#1"])
    assert driver.records.get_longest_wait_s() == 0
