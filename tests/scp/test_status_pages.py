"""The status pages, used in a real browser as an administrator uses them."""

import logging
import os
import re
import socket
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from pynetdicom import build_context

from dicom_ai.analyser.analysis import VerdictStatus
from scp.database import Database
from scp.database.queries import RecordReader, format_time
from scp.database.rows import StudyGroup
from scp.network.associations import VERIFICATION
from scp.node import Node
from scp.settings import Destination
from scp.status import summaries
from tests.inference.tissue_model import install_tissue_model
from tests.peers import find_free_port, run_orthanc, wait_until
from tests.scp.harness import (
    Archive,
    add_finished_study,
    create_node_settings,
    create_stub_node,
    find_study_record,
    request_association,
    request_page,
    store_datasets,
    wait_until_finished,
)
from tests.scp.status_client import (
    FOR_PROCESSING_ATTRIBUTES,
    get_keyed_path,
    open_page,
    read_text,
    run_command_line,
    scrape_metrics,
    submit_search,
)

MARKUP = "<img src=x>"
PAST_STUDY_COUNT = 120


def add_past_studies(data_dir):
    """Insert twenty weeks of delivered studies from one scanner into the database in `data_dir`."""
    with closing(Database(data_dir)) as database, database.transaction():
        for index in range(PAST_STUDY_COUNT):
            weeks_ago = index % 20
            scores = {"device": "Older scanner", "malignant": 0.1}
            add_finished_study(database, time.time() - weeks_ago * 7 * 86400 - 60, scores, destination="copies")


@pytest.fixture(scope="module")
def scenario(tiny_model, tmp_path_factory, new_study):
    """A node with several kinds of failure, and the studies that were sent to it."""
    directory = tmp_path_factory.mktemp("page")
    destinations = [
        Destination(name="copies", folder=directory / "copies"),
        Archive().to_destination("down", senders=["B"]),
    ]
    limits = {"retry_s": 300, "object_mb": 1}
    with create_stub_node(
        tiny_model, directory, destinations=destinations, limits=limits, incomplete_quiet_s=2
    ) as node:
        add_past_studies(node.settings.data_dir)
        state = SimpleNamespace(
            node=node,
            delivered=new_study(ManufacturerModelName=MARKUP, PatientID="PHANTOM-TWICE"),
            implants=new_study(BreastImplantPresent="YES", PatientID="PHANTOM-TWICE"),
            partial=new_study()[:3],
            mixed=new_study(),
            raw=new_study(**FOR_PROCESSING_ATTRIBUTES),
            stuck=new_study(),
        )
        state.mixed[0].PatientID = "PHANTOM-OTHER"
        store_datasets(node.port, state.delivered + state.implants + state.partial + state.mixed, calling=MARKUP)
        store_datasets(node.port, state.raw, calling="RAW_ONLY")
        store_datasets(node.port, state.stuck, calling="B")
        store_datasets(node.port, new_study(PixelData=bytes(2 << 20))[:1], calling="LARGE")
        request_association(node.port, [build_context(VERIFICATION)], called="MISSPELT")
        for study in (state.delivered, state.implants, state.partial, state.mixed, state.raw):
            wait_until_finished(node.records, study)
        wait_until(lambda: find_study_record(node.records, state.stuck).reason)
        yield state


def test_search_explains_why_a_study_has_no_result(scenario, page):
    expected_phrases = {
        "implants": ("Not analysed", "Breast implants"),
        "partial": ("Only partly analysed", "fewer than the four views"),
        "raw": ("No usable image", "send the For Presentation images"),
        "mixed": ("Failed", "The patient id differs"),
        "stuck": ("Not yet delivered", "down: cannot connect to ARCHIVE"),
    }
    for name, phrases in expected_phrases.items():
        summary = read_text(
            submit_search(page, scenario.node, f" {getattr(scenario, name)[1].AccessionNumber} "), "#summary"
        )
        assert all(phrase in summary for phrase in phrases), summary
        assert page.locator("#summary .good").count() == 0
        assert ("L-CC, L-MLO, R-CC 20" in read_text(page, "#results")) == (name == "partial")
    assert re.search(r"Received L-CC .* from B .* Delivered \S+ v1 to copies", read_text(page, "#history"))
    assert "Scored and delivered" in read_text(
        submit_search(page, scenario.node, scenario.delivered[0].StudyInstanceUID), "#summary .good"
    )
    submit_search(page, scenario.node, "A100")  # a study that is too old to be on the first page
    assert "Study #100:" in read_text(page, "h1")
    for unknown_identifier in ("100", "A10%", "a100", "' OR 1 --"):
        assert read_text(submit_search(page, scenario.node, unknown_identifier), "h1") == "The node has no such study"


def test_search_keeps_the_patient_id_out_of_urls_pages_and_logs(scenario, page, caplog, capfd, monkeypatch):
    caplog.set_level(logging.DEBUG)
    assert submit_search(page, scenario.node, "PHANTOM-TWICE").locator("#studies a").count() == 2
    assert "PHANTOM-" not in page.url + page.content()

    def raise_value_error(self, name, *_, **__):
        raise ValueError(name)

    monkeypatch.setattr(RecordReader, "find_studies", raise_value_error)
    assert "cannot be shown" in submit_search(page, scenario.node, "PHANTOM-TWICE").content()
    assert (
        request_page(scenario.node.status_port, get_keyed_path(scenario.node, "/PHANTOM-TWICE?name=PHANTOM-TWICE"))[0]
        == 404
    )
    assert "Status page error" in caplog.text
    assert "PHANTOM-" not in caplog.text + "".join(capfd.readouterr()) + page.content()


def test_study_list_shows_each_study_once_with_paging_and_filters(scenario, page):
    study_labels = open_page(page, scenario.node, "/studies").locator("#studies a").all_inner_texts()
    while page.locator("[rel=next]").count():
        with page.expect_navigation():
            page.click("[rel=next]")
        study_labels += page.locator("#studies a").all_inner_texts()
    assert len(study_labels) == len(set(study_labels)) == PAST_STUDY_COUNT + 6
    open_page(page, scenario.node)
    with page.expect_navigation():
        page.get_by_role("link", name="1 not analysed").click()
    assert page.locator("#studies a").count() == 1 and "Breast implants" in read_text(page, "#studies")
    page.select_option("[name=show]", "delivered")
    page.select_option("[name=sender]", MARKUP)
    with page.expect_navigation():
        page.get_by_role("button", name="Show").click()
    assert page.locator("#studies a").all_inner_texts() == [
        f"#{find_study_record(scenario.node.records, scenario.delivered).id}"
    ]
    records = scenario.node.records
    assert {group: len(records.list_studies(-1, group=group)) for group in StudyGroup} == records.count_by_group()


def test_page_status_and_metrics_count_only_full_scores_as_delivered(scenario, page):
    counts = {"delivering": 1, "delivered": 121, "partial": 1, "not analysed": 1, "no usable image": 1, "failed": 1}
    count_labels = [f"{count} {group}" for group, count in counts.items()]
    assert read_text(open_page(page, scenario.node), "#counts") == " ".join(count_labels)
    assert read_text(page, "#counts .good") == "121 delivered"
    health = read_text(page, "#health")
    assert read_text(page, "h1.bad") == "4 things need attention"
    assert re.search(r"RAW_ONLY \(.*\) sends no usable image", health) and "1 study has failed" in health

    status = run_command_line(f"dicom-ai-scp status --data-dir {scenario.node.settings.data_dir}")
    assert ", ".join(count_labels) in status and "sends no usable image" in status and "Down since" in status
    assert re.search(r"study +last image +delivered +from +result", status)

    metrics = scrape_metrics(scenario.node)
    assert {key[1]: value for key, value in metrics.items() if key[0] == "studies" and value} == counts
    assert (metrics["troubles", "bad"], metrics["troubles", "warning"], metrics["workers_ready",]) == (2, 2, 1)
    assert metrics["deliveries_waiting", "down"] == metrics["destination_trouble", "down"] == 1
    assert metrics["destination_down_seconds", "down"] > metrics["destination_down_seconds", "copies"] == 0
    assert metrics["sender_studies", "no usable image", "RAW_ONLY"] == metrics["objects_total", "refused"] == 1


def test_refusals_page_shows_cause_sender_and_time(scenario, page):
    (refusal,) = scenario.node.records.list_refusals()
    open_page(page, scenario.node).locator(".alert", has_text="refused").get_by_role("link").click()
    assert f"{format_time(refusal.at)} LARGE The image is over the limit of 1 MB" in read_text(page, "#refusals")
    assert "SCANNER@127.0.0.1, calling MISSPELT Called AE title not recognised" in read_text(page, "#callers")


@pytest.mark.parametrize("width", [390, 1280])
def test_every_page_fits_the_viewport_escapes_markup_and_omits_patient_details(scenario, page, width):
    """If DICOM_AI_SCREENSHOTS names a directory, a screenshot of each page is saved there."""
    node, requested_urls, console_messages = scenario.node, [], []
    page.set_viewport_size({"width": width, "height": 844})
    page.on("request", lambda request: requested_urls.append(request.url))
    page.on("console", lambda message: console_messages.append(message.text))
    studies = {
        name: find_study_record(node.records, getattr(scenario, name)).id for name in ("mixed", "stuck", "delivered")
    }
    paths = {"overview": "/", "studies": "/studies?after=5", "refusals": "/refusals"}
    paths |= {name: f"/studies/{study_id}" for name, study_id in studies.items()}
    for name, path in (paths | {"found": "PHANTOM-TWICE", "not-found": "404"}).items():
        open_page(page, node, path) if name in paths else submit_search(page, node, path)
        if directory := os.environ.get("DICOM_AI_SCREENSHOTS"):
            page.screenshot(path=Path(directory, f"{name}-{width}.png"), full_page=True)
        assert page.evaluate("document.documentElement.scrollWidth") <= width, name
        assert page.locator("img, script").count() == 0
        links = page.eval_on_selector_all(
            "a, form", "elements => elements.map(element => element.href ?? element.action)"
        )
        assert all(get_keyed_path(node) in link for link in links), name
        assert not any(
            detail in page.content() for detail in ("Phantom^", "PHANTOM-", scenario.stuck[0].AccessionNumber)
        )
        assert "Research use only" in read_text(page, "footer") and summaries.format_time_zone() in read_text(
            page, "footer"
        )
    assert not console_messages and all(
        url.startswith(f"http://127.0.0.1:{node.status_port}/") for url in requested_urls
    )


def test_overview_shows_studies_above_units(scenario, page):
    open_page(page, scenario.node)
    assert page.locator("#studies").bounding_box()["y"] < page.locator("#units").bounding_box()["y"]
    assert format_time(find_study_record(scenario.node.records, scenario.delivered).finished_at) in read_text(
        page, "#studies"
    )
    assert MARKUP in read_text(page, "#studies") and MARKUP in read_text(page, "#units")
    assert "unverified weights" in read_text(page, "#node")


def test_server_answers_healthz_and_rejects_unknown_paths_and_hosts(scenario):
    port = scenario.node.status_port
    assert request_page(port, "/healthz", host="localhost:8000") == (200, "ok\n")
    for path in ("/state.sqlite", "/studies/9999", "/studies/" + "9" * 30, "/studies/%C2%B2"):
        assert request_page(port, get_keyed_path(scenario.node, path))[0] == 404
    assert request_page(port, get_keyed_path(scenario.node, "/studies?show=x&sender=%FF%00&after=-1"))[0] == 200
    for host in ("rebound.example.org", "localhost.example.org", "127.0.0.1.example.org:80"):
        assert request_page(port, "/", host) == (421, "Ask for localhost.\n")


def test_server_returns_the_same_403_when_the_access_key_is_wrong(scenario):
    port, key = scenario.node.status_port, get_keyed_path(scenario.node).strip("/")
    paths = ("/", "/studies", "/studies/1", "/refusals", "/x", f"/{key[:-1]}/", f"/%C2%B2/{key}/", "/metrics/studies")
    responses = {request_page(port, path) for path in paths}
    responses |= {
        request_page(port, path, form=f"name={name}") for path in ("/search", "/0/search") for name in ("A100", "A0")
    }
    ((status, body),) = responses
    assert status == 403 and "dicom-ai-scp status" in body
    assert key not in body + request_page(port, "/metrics")[1]


def test_status_prints_the_same_url_until_its_file_is_deleted(tiny_model, tmp_path, caplog):
    def get_printed_key():
        with create_stub_node(tiny_model, tmp_path) as node:
            output = run_command_line(f"dicom-ai-scp status --data-dir {node.settings.data_dir}")
            key = re.search(rf"Status page: http://127.0.0.1:{node.status_port}/(\w+)/\n", output)[1]
            assert request_page(node.status_port, f"/{key}/")[0] == 200
        return key

    caplog.set_level(logging.DEBUG)
    first_key, url_path = get_printed_key(), tmp_path / "node" / "status_page.url"
    assert get_printed_key() == first_key and url_path.stat().st_mode & 0o077 == 0
    url_path.unlink()
    assert get_printed_key() != first_key and first_key not in caplog.text


def test_pages_show_a_waiting_study_and_a_pacs_outage(tiny_model, tmp_path, new_study, page):
    port, earlier_study, outage_study = find_free_port(), new_study(), new_study()
    pacs = Destination(name="pacs", ae_title="PACS", host="127.0.0.1", port=port)
    with create_stub_node(tiny_model, tmp_path, destinations=[pacs], limits={"retry_s": 4}) as node:
        with run_orthanc(tmp_path / "orthanc", DicomPort=port):
            store_datasets(node.port, earlier_study)
            wait_until_finished(node.records, earlier_study)
            assert read_text(open_page(page, node), "#health .good") == "All is well"

        store_datasets(node.port, outage_study[:3])
        waiting_record = find_study_record(node.records, outage_study)
        summary = read_text(submit_search(page, node, outage_study[0].AccessionNumber), "#summary")
        assert f"It waits for the view R-MLO until {format_time(waiting_record.waiting_until)}" in summary

        store_datasets(node.port, outage_study[3:])
        since = wait_until(lambda: node.records.list_destinations()[0].failing_since)
        wait_until(lambda: "The next try is at" in read_text(open_page(page, node), "#health"))
        assert f"Destination pacs: Down since {format_time(since)}" in read_text(page, "#health .alert.bad")
        assert "1 result waits, and nothing is lost" in read_text(page, "#destinations")

        with run_orthanc(tmp_path / "orthanc", DicomPort=port) as restarted_pacs:
            wait_until_finished(node.records, outage_study)
            assert len(restarted_pacs.request_json("/studies")) == 2
        assert read_text(open_page(page, node), "#health") == "All is well"


def test_page_status_and_find_say_not_assessed_when_the_model_has_no_malignant_score(
    tmp_path, new_study, page, monkeypatch
):
    bundle, study = install_tissue_model(monkeypatch, tmp_path / "weights"), new_study()
    notice = "Malignancy was not assessed. This does not mean that the study is normal."
    with Node(create_node_settings(bundle.directory, tmp_path)) as node:
        store_datasets(node.port, study)
        wait_until_finished(node.records, study)
        assert notice in read_text(open_page(page, node), "#studies")
        summary = read_text(open_page(page, node, "/studies/1"), "#summary")
        assert summary == f"Study #1: Delivered, with no malignant score {notice}"
        assert not page.locator(".good").count()
        assert "Malignancy was not assessed" in read_text(page, "#results")
    status = run_command_line(f"dicom-ai-scp status --data-dir {node.settings.data_dir}")
    assert notice in status and "Scored and delivered" not in status
    assert "not assessed" in run_command_line(f"dicom-ai-scp find '#1' --data-dir {node.settings.data_dir}")


@pytest.mark.parametrize(
    ("malignant", "is_shown", "expected_title"),
    [
        (0.2, True, "Scored and delivered"),
        (0.2, False, "Delivered, with no malignant score"),
        (None, True, "Delivered, with no malignant score"),
    ],
)
def test_summarize_study_says_scored_only_when_a_shown_model_has_a_malignant_score(
    local_node, malignant, is_shown, expected_title
):
    with local_node.database.transaction():
        add_finished_study(local_node.database, time.time(), {"verdict": VerdictStatus.NOT_ASSESSED, "malignant": None})
    (study,) = local_node.records.list_studies()
    first_analysis = replace(study.analyses[0], shown=True)
    second_analysis = replace(first_analysis, model="second", shown=is_shown, row={"malignant": malignant})
    assert summaries.summarize_study(replace(study, analyses=(first_analysis, second_analysis))).title == expected_title


def test_overview_alerts_when_a_destination_hangs(tiny_model, tmp_path, new_study, page, monkeypatch):
    monkeypatch.setattr(summaries, "STALL_THRESHOLD_S", 0.5)
    archive, first_study = Archive(), new_study()
    with create_stub_node(tiny_model, tmp_path, destinations=[archive.to_destination()]) as node:
        with archive:
            store_datasets(node.port, first_study)
            wait_until_finished(node.records, first_study)
        with socket.create_server(("127.0.0.1", archive.port)):  # accepts the connection and never responds
            store_datasets(node.port, new_study())
            wait_until(lambda: "Not answering since" in read_text(open_page(page, node), "#destinations"), timeout_s=25)
            assert read_text(page, "h1.bad") == "1 thing needs attention"
            assert scrape_metrics(node)["destination_trouble", "archive"] == 1
