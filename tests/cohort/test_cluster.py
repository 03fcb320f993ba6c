"""`score` and `cohort build` on a real Dask cluster of two worker processes, on loopback."""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import dask
import numpy as np
import psutil
import pytest
from distributed import LocalCluster
from safetensors.numpy import load_file

from dicom_ai.errors import DicomAiError
from dicom_ai.jobs.cluster import map_unordered
from tests.commands import run_dicom_ai
from tests.peers import wait_until


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    environment = {"DICOM_AI_HOME": str(tmp_path_factory.mktemp("workers")), "OMP_NUM_THREADS": "1"}
    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0", env=environment
    ) as local_cluster:
        yield local_cluster


def run_successfully(capsys, *arguments):
    result = run_dicom_ai(capsys, *arguments)
    assert result.code == 0, result.text


def run_and_kill_worker(capsys, cluster, has_started, *arguments):
    """Run the command, and kill a busy worker as soon as `has_started` returns true."""
    cluster.wait_for_workers(2)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(run_successfully, capsys, *arguments, "--cluster", cluster.scheduler_address)
        wait_until(lambda: has_started() or future.done())
        busy_worker = next(worker for worker in list(cluster.scheduler.workers.values()) if worker.processing)
        assert busy_worker.pid != os.getpid()
        psutil.Process(busy_worker.pid).kill()
        future.result()
    assert busy_worker.address not in cluster.scheduler.workers


def test_cluster_scores_equal_local_scores_when_worker_is_killed(capsys, cluster, site, tiny_model, tmp_path):
    command = ["score", site / "images", "--model", tiny_model, "--output"]
    run_successfully(capsys, *command, tmp_path / "local.csv")
    journal = tmp_path / "killed.csv.unfinished"
    run_and_kill_worker(
        capsys, cluster, lambda: journal.exists() and journal.stat().st_size, *command, tmp_path / "killed.csv"
    )
    run_successfully(capsys, *command, tmp_path / "shared.csv", "--cluster", cluster.scheduler_address)
    local = (tmp_path / "local.csv").read_text()
    assert local.count(",scored,") == 14
    assert (tmp_path / "shared.csv").read_text() == (tmp_path / "killed.csv").read_text() == local


def test_cluster_cohort_equals_local_cohort_when_worker_is_killed(capsys, cluster, site, tiny_model, tmp_path):
    local, shared = site / "cohort", tmp_path / "cohort"
    run_and_kill_worker(
        capsys,
        cluster,
        lambda: any(shared.glob("prepared/*/[!.]*")),
        *("cohort", "build", site / "images", "--labels", site / "cohort-labels.csv"),
        *("--model", tiny_model, "--output", shared),
    )
    for name in ("cohort.json", "exams.csv", "clients.csv", "excluded.csv"):
        assert (shared / name).read_text() == (local / name).read_text()
    files = list(local.glob("prepared/*/*"))
    assert len(files) == 14
    for file in files:
        np.testing.assert_equal(load_file(shared / file.relative_to(local)), load_file(file))

    command = ["cohort", "score", shared, "--model", tiny_model, "--output"]
    run_successfully(capsys, *command, tmp_path / "local.csv")
    run_successfully(capsys, *command, tmp_path / "shared.csv", "--cluster", cluster.scheduler_address)
    assert (tmp_path / "shared.csv").read_text() == (tmp_path / "local.csv").read_text()


def test_map_unordered_raises_when_scheduler_is_lost():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "3s"}),
        LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **options) as cluster,
    ):
        results = map_unordered(time.sleep, [0.1] * 100, cluster.scheduler_address)
        next(results)
        cluster.sync(cluster.scheduler.close)
        with pytest.raises(DicomAiError, match="was lost"):
            list(results)


def test_workers_claim_distinct_gpus_and_replacement_reuses_freed_gpu(cluster, tmp_path):
    def get_worker_device(_):
        from dicom_ai.inference.pipeline import _select_worker_device
        from dicom_ai.models.common import devices

        time.sleep(0.05)
        with patch.object(devices, "count_usable_gpus", lambda: 4), patch.object(tempfile, "tempdir", str(tmp_path)):
            return os.getpid(), _select_worker_device("auto")

    def collect_worker_devices():
        cluster.wait_for_workers(2)
        return dict(map_unordered(get_worker_device, range(20), cluster.scheduler_address))

    assert get_worker_device(0)[1] == "auto"
    device_by_pid = collect_worker_devices()
    assert sorted(device_by_pid.values()) == ["cuda:0", "cuda:1"]
    psutil.Process(killed_pid := min(device_by_pid, key=device_by_pid.get)).kill()
    wait_until(lambda: all(worker.pid != killed_pid for worker in list(cluster.scheduler.workers.values())))
    assert sorted(collect_worker_devices().values()) == ["cuda:0", "cuda:1"]
