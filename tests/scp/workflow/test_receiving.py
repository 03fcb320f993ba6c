"""Receiving images, and deleting them when they expire."""

import pytest

from dicom_ai.errors import DicomAiError
from dicom_ai.mammogram.views import View
from scp.database.schema import Stage
from scp.network.store_handler import RefusedError
from tests.scp.workflow.driver import PERMANENT_FAILURE, TRANSIENT_FAILURE


def test_files_expire_after_keep_days_only_when_delivered(driver):
    driver.receive_views(*View)
    delivery = driver.analyse_next_study()
    for failure in (TRANSIENT_FAILURE, PERMANENT_FAILURE):
        driver.outbox.record_attempt(delivery, failure)
        driver.advance_clock(10**8)
        assert len(driver.spool_contents) == 5
    driver.operator.retry_studies(["1.2"])
    driver.outbox.record_attempt(driver.analyse_next_study())
    driver.advance_clock(7 * 86400 - 1)
    assert len(driver.spool_contents) == 5
    driver.advance_clock(1)
    assert driver.spool_contents == []
    with pytest.raises(DicomAiError, match="Send the study again"):
        driver.operator.retry_studies(["#1"])


def test_single_image_does_not_replace_result_when_other_files_expired(driver):
    driver.receive_views(*View)
    driver.outbox.record_attempt(driver.analyse_next_study())
    driver.advance_clock(10**6)
    driver.receive_views(View.L_CC, first_index=4)
    driver.advance_clock(300)
    driver.finish_job(driver.claim_job())
    assert "send the whole study again" in driver.latest_study.reason
    driver.receive_views(*View)
    assert driver.analyse_next_study("9.2")


def test_resent_study_does_not_resend_results_when_files_expired(driver):
    driver.receive_views(*View)
    driver.outbox.record_attempt(driver.analyse_next_study())
    driver.advance_clock(10**6)
    driver.receive_views(*View)
    assert (driver.analyse_next_study(), driver.latest_study.stage) == (None, Stage.DELIVERED)
    driver.operator.retry_studies(["#1"])
    assert driver.analyse_next_study()


def test_image_limit_applies_separately_to_views_and_other_objects(driver):
    driver.receive_views(*[None] * 100, *[View.L_CC] * 64)
    assert len(driver.spool_contents) == 128
    with pytest.raises(RefusedError, match="64 images"):
        driver.receive_views(View.L_CC, first_index=1000)
