"""The operator's commands."""

import pytest

from dicom_ai.errors import DicomAiError
from dicom_ai.mammogram.views import View
from scp.database.schema import Cause, Stage
from scp.workflow import SECONDS_PER_DAY
from scp.workflow.commands import resolve_studies
from scp.workflow.messages import Failure
from tests.scp.workflow.driver import PERMANENT_FAILURE
from tests.scp.workflow.local_node import create_exam


def test_discard_accepts_only_failed_studies(driver):
    driver.receive_views(*View)
    delivery = driver.analyse_next_study()
    with pytest.raises(DicomAiError, match="is delivering"):
        driver.operator.discard_studies(["#1"])
    driver.outbox.record_attempt(delivery, PERMANENT_FAILURE)
    driver.operator.discard_studies(["#1"])
    assert (driver.latest_study.stage, driver.latest_study.reason, driver.spool_contents) == (
        Stage.IGNORED,
        "discarded (pacs: refused)",
        [],
    )


def test_discarded_study_without_result_is_analysed_when_resent_with_fewer_views(driver):
    driver.receive_views(*View)
    driver.advance_clock(1)
    driver.finish_job(driver.claim_job(), None, failure=Failure(Cause.UNCERTAIN_PATIENT, "two patients"))
    driver.advance_clock(15)
    driver.operator.discard_studies(["#1"])
    driver.receive_views(View.L_CC, View.L_MLO)
    driver.advance_clock(300)
    assert driver.analyse_next_study()


def test_release_skips_study_when_its_files_expired(local_node):
    local_node.restart_node({"tiny": True})
    local_node.process_images(images := create_exam())
    local_node.advance_clock(30 * SECONDS_PER_DAY)
    assert local_node.operator.release_studies(resolve_studies(local_node.records, images[0].PatientID), "tiny") == (
        0,
        1,
    )
    assert local_node.process_images(images).stage is Stage.RECORDED
    assert local_node.operator.release_studies(local_node.operator.find_silent_studies("tiny"), "tiny") == (1, 0)
    local_node.run_until_idle()
    assert len(local_node.read_delivered(images)) == 1


@pytest.mark.parametrize("command_name", ["retry_studies", "discard_studies"])
def test_command_rejects_study_id_without_hash_sign(driver, command_name):
    driver.receive_views(*View)
    driver.outbox.record_attempt(driver.analyse_next_study(), PERMANENT_FAILURE)
    with pytest.raises(DicomAiError, match=r"has no study 1\. .* as '#12'"):
        getattr(driver.operator, command_name)(["1"])
    assert driver.latest_study.stage is Stage.FAILED
