"""Each test causes an alert and follows its remediation steps, running the commands exactly as they are printed."""

import time
from copy import deepcopy

import pytest
from pydicom import Dataset, uid

from scp.database.schema import Cause, Outcome, Stage
from scp.errors import PeerCause
from scp.node import Node
from scp.settings import Destination
from scp.status import alerts
from scp.status.health import HealthIssueKind
from tests.peers import run_orthanc, wait_until
from tests.scp.harness import (
    Archive,
    copy_bundle,
    create_node_settings,
    find_study_record,
    load_stub_model,
    load_with_faults,
    open_records,
    store_datasets,
    wait_until_finished,
)
from tests.scp.status_client import (
    FOR_PROCESSING_ATTRIBUTES,
    get_suggested_commands,
    open_page,
    read_text,
    run_command_line,
    submit_search,
)
from tests.scp.workflow.local_node import create_exam


@pytest.fixture
def node_factory(tiny_model, tmp_path):
    """A function that creates a node, always in the same directory, whose name needs shell quoting."""
    directory = tmp_path / "the node's directory"

    def create_node(*destinations, load=load_stub_model, **overrides):
        settings = create_node_settings(tiny_model, directory, destinations=destinations, **overrides)
        return Node(settings, load, options=["--data-dir", str(settings.data_dir)])

    return create_node


@pytest.fixture
def archive():
    with Archive() as running_archive:
        yield running_archive


def wait_for_failure(page, node, study, cause):
    """Wait until `study` fails with `cause`, open its page, and return the summary text."""
    wait_until(
        lambda: (record := find_study_record(node.records, study)).stage is Stage.FAILED and record.cause == cause
    )
    return read_text(submit_search(page, node, study[0].StudyInstanceUID), "#summary")


def assert_study_recovers(page, node, study, outcome=Outcome.SCORED):
    wait_until(
        lambda: (
            (record := find_study_record(node.records, study)).stage is Stage.DELIVERED and record.outcome is outcome
        )
    )
    open_page(page, node, f"/studies/{find_study_record(node.records, study).id}")
    assert not page.locator(".remediation").count()


def test_steps_resolve_conflicting_patients_and_for_processing_images(node_factory, archive, new_study, page):
    corrected, renamed, withdrawn, discarded, processed = (new_study() for _ in range(5))
    conflicting_images = [deepcopy(study[0]) for study in (corrected, renamed, withdrawn, discarded)]
    for conflicting_image, keyword in zip(
        conflicting_images, ("PatientID", "PatientName", "PatientID", "PatientID"), strict=True
    ):
        setattr(conflicting_image, keyword, "OTHER")
    with node_factory(archive.to_destination(), incomplete_quiet_s=1) as node:
        for conflicting_image, study in zip(
            conflicting_images, (corrected, renamed, withdrawn, discarded), strict=True
        ):
            store_datasets(node.port, [conflicting_image, *study[1:]])
        for study, difference in ((corrected, "The patient id differs"), (renamed, "the name, birth date or issuer")):
            summary = wait_for_failure(page, node, study, Cause.UNCERTAIN_PATIENT)
            assert difference in summary and "send the study again" in summary
            store_datasets(node.port, study)
            assert_study_recovers(page, node, study)
        assert read_text(submit_search(page, node, "OTHER"), "main").count("was once filed under what you typed") == 1

        assert "One id is on L-CC. If" in wait_for_failure(page, node, withdrawn, Cause.UNCERTAIN_PATIENT)
        assert "OTHER" in run_command_line(*get_suggested_commands(page, "find"))
        run_command_line(get_suggested_commands(page, "withdraw")[0])
        assert_study_recovers(page, node, withdrawn, Outcome.PARTIAL)

        wait_for_failure(page, node, discarded, Cause.UNCERTAIN_PATIENT)
        assert not get_suggested_commands(page, "retry")  # a retry would fail again
        run_command_line(*get_suggested_commands(open_page(page, node), "discard"))
        assert find_study_record(node.records, discarded).stage is Stage.IGNORED

        raw_images = deepcopy(processed)
        for image in raw_images:
            image.update(FOR_PROCESSING_ATTRIBUTES | {"SOPInstanceUID": f"{image.SOPInstanceUID}.1"})
        store_datasets(node.port, raw_images, calling="RAW_ONLY")
        wait_until_finished(node.records, raw_images)
        assert "send the For Presentation images" in read_text(open_page(page, node), "#health")
        store_datasets(node.port, processed, calling="RAW_ONLY")
        assert_study_recovers(page, node, processed)
        assert read_text(open_page(page, node), "#health") == "All is well"


def test_steps_resolve_a_permanent_rejection(node_factory, new_study, page):
    first_study, *other_studies = (new_study() for _ in range(3))
    with Archive(classes=[uid.ComprehensiveSRStorage]) as archive:
        with node_factory(archive.to_destination()) as node:
            store_datasets(node.port, first_study)
            assert "take it out of the destination's kinds" in wait_for_failure(
                page, node, first_study, PeerCause.KIND_NOT_ACCEPTED
            )
            (retry_command,) = get_suggested_commands(page, "retry")
        retried_at = time.time()
        run_command_line(retry_command)
        with open_records(node.settings.data_dir) as records:  # the wait starts at the retry, not at the first image
            assert 0 < records.get_longest_wait_s() <= time.time() - retried_at
        with node_factory(archive.to_destination(kinds=["report"])) as node:
            assert_study_recovers(page, node, first_study)

            archive.status = Dataset()
            archive.status.update({"Status": 0xA778, "ErrorComment": "Patient ID 4711 differs"})
            for study in other_studies:
                store_datasets(node.port, study)
                assert "under another patient id" in wait_for_failure(page, node, study, PeerCause.OBJECT_REFUSED)
            assert (
                "4711 differs" in run_command_line(*get_suggested_commands(page, "find"))
                and "4711 differs" not in page.content()
            )
            archive.status = 0
            assert "2 studies have failed" in read_text(open_page(page, node), "#health .alert.bad")
            run_command_line(*get_suggested_commands(page, "retry"))
            for study in other_studies:
                assert_study_recovers(page, node, study)


def test_steps_resolve_a_missing_or_removed_destination(node_factory, archive, new_study, page):
    unrouted, orphaned = new_study(), new_study()
    with node_factory(Archive().to_destination("old", senders=["KNOWN"])) as node:
        store_datasets(node.port, unrouted, calling="NEW")
        store_datasets(node.port, orphaned, calling="KNOWN")
        assert "Add the sender" in wait_for_failure(page, node, unrouted, Cause.NO_DESTINATION)
        (retry_command,) = get_suggested_commands(page, "retry")
        wait_until(lambda: find_study_record(node.records, orphaned).stage is Stage.DELIVERING)
    with node_factory(archive.to_destination(senders=["KNOWN", "NEW"])) as node:
        run_command_line(retry_command)
        assert_study_recovers(page, node, unrouted)
        wait_for_failure(page, node, orphaned, Cause.DESTINATION_GONE)
        run_command_line(*get_suggested_commands(page, "retry"))
        assert_study_recovers(page, node, orphaned)
        assert read_text(open_page(page, node), "#health") == "All is well"
        assert "old" not in read_text(page, "#destinations").split()


def test_steps_resolve_files_missing_from_the_spool(node_factory, new_study, page):
    archive, results_lost, images_lost = Archive(), new_study(), new_study()
    with node_factory(archive.to_destination()) as node:
        store_datasets(node.port, results_lost)
        wait_until(lambda: find_study_record(node.records, results_lost).stage is Stage.DELIVERING)
        spool = node.settings.data_dir / "spool"
        earlier_paths = set(spool.iterdir())
        next(path for path in earlier_paths if b"AI report" in path.read_bytes()).unlink()
        wait_for_failure(page, node, results_lost, Cause.RESULTS_MISSING)
        (retry_command,) = get_suggested_commands(page, "retry")

        store_datasets(node.port, images_lost[:3])
        (set(spool.iterdir()) - earlier_paths).pop().unlink()
        store_datasets(node.port, images_lost[3:])
        assert "send the whole study again" in wait_for_failure(page, node, images_lost, Cause.IMAGES_MISSING)
        with archive:
            run_command_line(retry_command)
            store_datasets(node.port, images_lost)
            assert_study_recovers(page, node, results_lost)
            assert_study_recovers(page, node, images_lost)


def test_steps_resolve_an_analysis_timeout(node_factory, archive, new_study, page):
    study = new_study(StudyDescription="slow")
    with node_factory(archive.to_destination(), limits={"analysis_s": 1.5, "attempts": 1}) as node:
        store_datasets(node.port, study)
        assert "a higher limits.analysis_s" in wait_for_failure(page, node, study, Cause.SET_ASIDE)
        (retry_command,) = get_suggested_commands(page, "retry")
    with node_factory(archive.to_destination()) as node:
        run_command_line(retry_command)
        assert_study_recovers(page, node, study)


def test_steps_resolve_transient_delivery_errors(node_factory, new_study, page, home, tiny_model):
    archive, study = Archive(), new_study()

    def wait_for_alert(cause):
        wait_until(lambda: any(destination.cause == cause for destination in node.records.list_destinations()))
        return read_text(open_page(page, node), "#health .alert.bad:has(b:has-text('Destination'))")

    with node_factory(Destination(name="archive", url=f"http://127.0.0.1:{archive.port}/dicom-web")) as node:
        store_datasets(node.port, study)
        assert "Start it, or correct its address" in wait_for_alert(PeerCause.UNREACHABLE)
        (check_command,) = get_suggested_commands(page, "check")
    with (
        run_orthanc(home / "orthanc") as pacs,
        node_factory(Destination(name="archive", url=f"{pacs.url}/misspelt")) as node,
    ):
        assert "Correct its address" in wait_for_alert(PeerCause.WRONG_SERVICE)
    with archive, node_factory(archive.to_destination()) as node:
        for archive.status, cause, expected_text in (
            (0x0124, "not allowed", "let this node in"),
            (0xA700, "busy", "space"),
        ):
            assert expected_text in wait_for_alert(cause)
        archive.status = 0
        address = f'ae_title = "ARCHIVE"\nhost = "127.0.0.1"\nport = {archive.port}'
        settings = home / "settings.toml"
        settings.touch(mode=0o600)
        settings.write_text(f'model = "{tiny_model}"\nlimits.free_disk_mb = 0\n[[destinations]]\nname = "a"\n{address}')
        assert "ok      destination a" in run_command_line(check_command)
        assert_study_recovers(page, node, study)


def test_steps_resolve_a_rejected_sender_and_a_full_disk(node_factory, archive, new_study, page):
    study, known_sender = new_study(), {"ae_title": "KNOWN", "address": "127.0.0.1"}
    with node_factory(archive.to_destination(), senders=[known_sender]) as node:
        store_datasets(node.port, study, calling="NEW")
        assert "NEW@127.0.0.1" in read_text(open_page(page, node, "/refusals"), "#callers")
        assert "list its AE title and address" in read_text(page, "main")
    senders = [known_sender, known_sender | {"ae_title": "NEW"}]
    with node_factory(archive.to_destination(), senders=senders, limits={"free_disk_mb": 10**12}) as node:
        store_datasets(node.port, study, calling="NEW")
        assert "lower keep_days or limits.free_disk_mb" in read_text(
            open_page(page, node), ".alert:has-text('nearly full')"
        )
        assert "have them sent again" in read_text(page, ".alert:has-text('Objects were refused')")
        assert "make room or change the limit" in read_text(open_page(page, node, "/refusals"), "main")
    with node_factory(archive.to_destination(), senders=senders) as node:
        store_datasets(node.port, study, calling="NEW")
        assert_study_recovers(page, node, study)


def test_steps_resolve_a_model_load_failure_and_its_backlog(
    node_factory, archive, tiny_model, tmp_path, page, monkeypatch
):
    monkeypatch.setattr(alerts, "BACKLOG_THRESHOLD_S", 0)
    images, bundle = create_exam(), copy_bundle(tiny_model, tmp_path, "unloadable")
    with node_factory(archive.to_destination(), load=load_with_faults, other_models=[{"model": str(bundle)}]) as node:
        store_datasets(node.port, images)
        wait_until(lambda: "Cannot load the model" in read_text(open_page(page, node), "#health") and archive.received)
        assert "take the model out of the settings" in read_text(page, ".alert:has-text('Cannot load')")
        assert "the queue drains by itself" in read_text(page, ".alert:has-text('behind')")
    with node_factory(archive.to_destination()) as node:
        assert_study_recovers(page, node, images)
        wait_until(lambda: read_text(open_page(page, node), "#health") == "All is well")


def test_collect_alerts_reports_a_scanner_that_omits_a_view(local_node):
    def get_alert_steps():
        return [alert.steps for alert in alerts.collect_alerts(local_node.records, [], [], alerts.RemediationGuide())]

    local_node.clock.now = time.time()
    studies = [create_exam() for _ in range(3)]
    local_node.process_images([image for images in studies for image in images[:3]])
    assert get_alert_steps() == [[alerts.SEND_ALL_VIEWS]]
    local_node.process_images([images[3] for images in studies])
    assert get_alert_steps() == []


def test_instructions_cover_every_cause_except_those_with_default_steps():
    assert set(alerts._HEALTH_ISSUE_INSTRUCTIONS) == set(HealthIssueKind)
    assert {*Cause, *PeerCause} - {*alerts._RETRY_INSTRUCTIONS, *alerts._DESTINATION_INSTRUCTIONS} == {
        *(Cause.IMAGES_MISSING, Cause.UNCERTAIN_PATIENT, PeerCause.UNREACHABLE)
    }
