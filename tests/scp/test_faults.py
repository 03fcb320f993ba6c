"""Guaranteed delivery under SIGKILL and archive outages. DICOM_AI_FULL_FAULTS=SEED runs the long version."""

import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from threading import Event

import psutil

from dicom_ai.phantom import make_study
from scp.database.schema import Stage
from tests.peers import find_free_port, wait_until
from tests.scp.harness import Archive, open_records, request_page, start_node_process, store_datasets

SEED = os.environ.get("DICOM_AI_FULL_FAULTS")
STUDY_COUNT, KILL_COUNT = (200, 50) if SEED else (16, 4)
SENDER_COUNT = 8


def test_node_delivers_every_acknowledged_study_under_one_set_of_uids(tiny_model, tmp_path):
    rng, port, status_port = random.Random(SEED or "short"), find_free_port(), find_free_port()
    archive, stop_event = Archive(), Event()
    (tmp_path / "settings.toml").write_text(
        f'model = "{tiny_model}"\nport = {port}\nstatus_port = {status_port}\ndata_dir = "node"\nquiet_s = 1\n'
        "[limits]\nfree_disk_mb = 0\nretry_s = 1\n"
        f'[[destinations]]\nname = "archive"\nae_title = "ARCHIVE"\nhost = "127.0.0.1"\nport = {archive.port}\n'
    )

    def start_node():
        return start_node_process(tmp_path / "log", "--settings", tmp_path / "settings.toml")

    def send_study(index, images):
        """Send `images` as a scanner does, which never resends an image that was acknowledged."""
        while images and not stop_event.is_set():
            batch = images[: 1 if index % 2 else 4]
            statuses = store_datasets(port, batch, calling=f"SCANNER{index % SENDER_COUNT}")
            unacknowledged = [image for image, status in zip(batch, statuses, strict=True) if status != 0]
            images = unacknowledged + images[len(batch) :]
            time.sleep(0 if statuses[-1] == 0 else 0.3)

    def list_workers():
        return list(filter(is_worker, psutil.Process(node.pid).children()))

    studies = [list(make_study(seed).datasets) for seed in range(STUDY_COUNT)]
    node, futures, kill_counts = start_node(), [], Counter()
    try:
        with (
            ThreadPoolExecutor(SENDER_COUNT) as senders,
            ExitStack() as cleanup,
            open_records(tmp_path / "node") as records,
        ):
            cleanup.callback(stop_event.set)
            archive_stack = cleanup.enter_context(ExitStack())
            for kill_index in range(KILL_COUNT):
                if kill_index % 2 == 0:
                    wait_until(lambda: request_page(status_port, "/healthz")[0] == 200)
                    for index in range(len(futures), STUDY_COUNT * (kill_index + 2) // KILL_COUNT):
                        futures.append(senders.submit(send_study, index, studies[index]))
                if kill_index % 4 == 1:
                    archive_stack.enter_context(archive)
                elif kill_index % 4 == 0:
                    archive_stack.close()
                time.sleep(rng.uniform(0, rng.choice([0.5, 3, 6 if SEED else 3])))
                kill_counts.update(stage for stage, count in records.count_by_stage().items() if count)
                kill_counts["receiving"] += not all(future.done() for future in futures)
                if rng.random() < 0.5:
                    kill_counts["node"] += 1
                    orphans = list_workers()
                    node.kill()
                    node.wait()
                    node = start_node()
                    wait_until(lambda orphans=orphans: not any(map(is_running, orphans)))
                else:
                    kill_counts["worker"] += 1
                    wait_until(list_workers)[0].kill()
            for future in futures:
                future.result(timeout=300)
            wait_until(
                lambda: sum(map(records.count_by_stage().get, (Stage.DELIVERED, Stage.FAILED))) == STUDY_COUNT, 1500
            )
            assert [record.reason for record in records.list_studies(stage=Stage.FAILED)] == []
    finally:
        node.kill()
        node.wait()

    print(f"{len(archive.received)} objects delivered; kills by target and by work under way: {dict(kill_counts)}")
    assert kill_counts["node"] and kill_counts["worker"]
    for study in studies:
        results = archive.get_study_results(study)
        by_uid = {result.SOPInstanceUID: result for result in results}
        assert sorted(result.Modality for result in by_uid.values()) == ["OT"] * 5 + ["SR"]
        assert all(result == by_uid[result.SOPInstanceUID] for result in results)
        assert {result.PatientID for result in results} == {study[0].PatientID}


def is_worker(process):
    with suppress(psutil.NoSuchProcess):  # raised for a process that was just killed
        return "spawn_main" in " ".join(process.cmdline())
    return False


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
