"""The worker threads, and the settings of the program that hosts a model."""

import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
from torch.utils import _device

from dicom_ai.models.common import threads
from dicom_ai.models.common.checkpoints import load_module, serialize_weights

# Scores from two threads at once while a third records every value that the process-wide settings take.
HOST_PROGRAM = """
from concurrent.futures import ThreadPoolExecutor, wait

import threadpoolctl
import torch

import dicom_ai
from dicom_ai.phantom import make_study

torch.backends.fp32_precision = "ieee"
torch.backends.cudnn.conv.fp32_precision = "tf32"
torch.set_num_threads(3)
blas = threadpoolctl.ThreadpoolController().select(user_api="blas")
blas.limit(limits=2)


def read_settings():
    with ThreadPoolExecutor(1) as new_thread:
        default_thread_count = new_thread.submit(torch.get_num_threads).result()
    precisions = torch.backends.fp32_precision, torch.backends.cudnn.conv.fp32_precision
    return torch.get_num_threads(), default_thread_count, precisions, tuple(lib["num_threads"] for lib in blas.info())


observed = {read_settings()}
datasets = make_study(0).datasets
(expected,) = dicom_ai.score(datasets, "phantom", device="cpu")
with ThreadPoolExecutor(2) as pool:
    futures = [pool.submit(dicom_ai.score, datasets, "phantom", device="cpu") for _ in range(4)]
    while wait(futures, timeout=0.01).not_done:
        observed.add(read_settings())
assert len(observed | {read_settings()}) == 1, observed
assert expected["status"] == "scored" and all(future.result() == [expected] for future in futures)
"""


def test_scoring_never_changes_the_host_programs_settings():
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    subprocess.run([sys.executable, "-c", HOST_PROGRAM], check=True, env=environment)


def test_workers_are_single_threaded():
    assert threads.run_parallel(lambda _: torch.get_num_threads(), range(8)) == [1] * 8


def test_gpu_task_count_does_not_depend_on_the_core_count(monkeypatch):
    monkeypatch.setattr(threads, "_start_pool", cache(threads._start_pool.__wrapped__))
    monkeypatch.setattr(threads, "_count_cpu_threads", lambda: 16)

    def run_task(_):
        time.sleep(0.01)
        return threading.get_ident(), threads.run_on_device(torch.device("cuda"), threading.get_ident)

    cpu_threads, gpu_threads = map(set, zip(*threads.run_parallel(run_task, range(64)), strict=True))
    assert len(gpu_threads) <= threads.GPU_THREADS < len(cpu_threads)


def test_overlapping_loads_restore_torchs_current_device():
    weights = serialize_weights(torch.nn.Linear(1, 1))
    first_started = threading.Event()

    def create_module(delay_s):
        first_started.set()
        time.sleep(delay_s)
        return torch.nn.Linear(1, 1)

    with ThreadPoolExecutor(1) as pool:
        first_load = pool.submit(load_module, lambda: create_module(0.2), weights)
        assert first_started.wait(timeout=60)
        load_module(lambda: create_module(0.4), weights)
        first_load.result()
    assert _device.CURRENT_DEVICE is None


def run_worker_task():
    with threads.global_state_lock:
        return threads.run_on_worker(torch.get_num_threads)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("lock_name", ["_pool_lock", "global_state_lock"])
def test_forked_child_runs_tasks_when_another_thread_held_a_lock(lock_name):
    lock = getattr(threads, lock_name)
    lock.acquire()
    threading.Timer(0.5, lock.release).start()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(run_worker_task).get(timeout=60) == 1
