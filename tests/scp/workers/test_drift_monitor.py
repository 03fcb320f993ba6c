"""Two phantom units of one make and model, through a running node with the phantom model."""

import logging
import random
import re
import time
from contextlib import closing

import dicom_ai
from dicom_ai.analyser.analysis import SHIFTED_NOTE
from dicom_ai.phantom import Vendor, make_study
from scp.database import Database
from scp.database.connection import prepare_data_directory
from scp.node import Node
from scp.workers.drift_monitor import NodeDriftMonitor
from scp.workers.process import find_installed_models
from tests.peers import wait_until
from tests.scp.harness import (
    Archive,
    add_finished_study,
    create_node_settings,
    request_page,
    run_command,
    store_datasets,
    wait_until_finished,
)
from tests.scp.status_client import get_keyed_path
from tests.scp.workflow.local_node import LocalNode, create_exam


def create_study(station, seed, vendor=Vendor.WINDOW, **attributes):
    """Return a study from `station` whose header names the same device for every `vendor`."""
    datasets = make_study(seed, vendor=vendor, findings=[]).datasets
    for dataset in datasets:
        dataset.update({"Manufacturer": "Phantom Window", "StationName": station, "SoftwareVersions": "1.0"})
        dataset.update(attributes)
    return datasets


def add_history(data_dir):
    """Record 1,100 earlier exams for each unit, sampled from 12 score rows, since sending them would take minutes."""
    rows = dicom_ai.score([image for seed in range(12) for image in create_study("", seed)], "phantom")
    generator = random.Random(0)
    prepare_data_directory(data_dir)
    with closing(Database(data_dir, create=True)) as database, database.transaction():
        for unit in ("ROOM1", "ROOM2") * 1100:
            add_finished_study(database, time.time() - 3600, generator.choice(rows) | {"unit": unit})


def get_statuses(node):
    return {unit.name: unit.verdict.status for unit in node.get_health().units}


def test_drift_monitor_flags_only_unit_whose_processing_changed(tmp_path, caplog):
    caplog.set_level(logging.INFO, "scp")
    add_history(tmp_path / "node")
    with Archive() as archive:
        settings = create_node_settings("phantom", tmp_path, destinations=[archive.to_destination(kinds=["report"])])

        def request_report(node, study):
            store_datasets(node.port, study)
            wait_until_finished(node.records, study)
            (report,) = archive.get_study_results(study)
            return report

        def has_shift_warning(report):
            return any(element.value == SHIFTED_NOTE for element in report.iterall())

        with Node(settings) as node:
            changed = [create_study("ROOM2", seed, Vendor.SHIFTED) for seed in range(100, 142)]
            first = request_report(node, changed[0])
            assert not has_shift_warning(first)
            assert set(get_statuses(node).values()) == {"steady"}
            for study in changed[1:]:
                store_datasets(node.port, study)
            node.wait_until_idle(300)
            wait_until(lambda: len(node.get_health().units[1].verdict.exams) == 1100 + len(changed))
            assert get_statuses(node) == {"ROOM1, software 1.0": "steady", "ROOM2, software 1.0": "shifted"}
            assert "Unit 'ROOM2, software 1.0', by phantom. Shifted" in caplog.text
            _, page = request_page(node.status_port, get_keyed_path(node))
            headline, units = page.partition("<h2>Studies")[0], page.partition('id="units"')[2]
            assert "ROOM2, software 1.0 has shifted" in headline and "ROOM1" not in headline
            assert re.findall(r"(ROOM\d).*\n.*>(Shifted|Steady)", units) == [("ROOM2", "Shifted"), ("ROOM1", "Steady")]
            status = ["status", "--data-dir", settings.data_dir]
            assert "ROOM1" not in wait_until(
                lambda: "ROOM2, software 1.0 has shifted" in (output := run_command(*status)) and output
            )
            assert "more fine detail or noise" in units  # detecting this needs more exams than the alarm does
            gauges = re.findall(r'unit_shifted{.*unit="(\w+)"} (.*)', request_page(node.status_port, "/metrics")[1])
            assert gauges == [("ROOM1", "0.0"), ("ROOM2", "1.0")]
            assert request_page(node.status_port, "/healthz")[0] == 200
            assert "first from a new" not in caplog.text
            assert not has_shift_warning(request_report(node, create_study("ROOM1", 200)))

            # A retry reproduces the result from before the alarm, and creates no new version.
            assert "queue: 1" in run_command("retry", first.StudyInstanceUID, "--data-dir", settings.data_dir)
            wait_until(lambda: len(archive.get_study_results(changed[0])) == 2)
            assert archive.get_study_results(changed[0])[1] == first

            store_datasets(node.port, create_study("ROOM3", 201, StudyDate="20190101"))
            store_datasets(node.port, create_study("ROOM1", 202, SoftwareVersions="2.0"))
            store_datasets(node.port, create_study("VAN", 203))
            node.wait_until_idle(300)
            wait_until(lambda: len(get_statuses(node)) == 4 and node.get_health().late_study_count == 1)
            assert "first from a new unit: 'VAN, software 1.0'" in caplog.text
            assert "first from a new software version: 'ROOM1, software 2.0'" in caplog.text
            assert "ROOM3" not in caplog.text
            before_restart = get_statuses(node)

        with Node(settings) as node:
            assert has_shift_warning(request_report(node, create_study("ROOM2", 204, Vendor.SHIFTED)))
            assert get_statuses(node) == before_restart


def test_drift_monitor_drops_silent_result_when_it_is_withdrawn(tmp_path, tiny_model, request):
    local_node = LocalNode(tmp_path / "node", tiny_model)
    request.addfinalizer(local_node.close)
    local_node.restart_node({"tiny": True}, data_dir=local_node.database.data_dir)
    monitor = NodeDriftMonitor(
        local_node.records, find_installed_models(local_node.state.settings), local_node.state.settings
    )

    def count_exams():
        local_node.run_until_idle()
        monitor.run_once()
        return [len(unit.verdict.exams) for unit in monitor.units]

    local_node.send_images(create_exam() + create_exam())
    assert count_exams() == [2]
    local_node.operator.withdraw_objects(["#1"])
    assert count_exams() == [1]
