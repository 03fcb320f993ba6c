"""The worker threads on which models run.

Each worker runs torch's operators single-threaded, on one whole task at a time. That is faster than parallelising each
small operator, and results cannot depend on the number of cores. The calling thread runs no torch operator itself, so
its settings stay as they are, and OpenMP starts no threads that a forked child would wait for.
"""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch

MAX_CPU_THREADS = 16  # an exam has about this many tiles, and each thread needs memory for one
GPU_THREADS = 2  # each holds one task in GPU memory, so the count does not depend on the number of cores

# `warnings.catch_warnings` and `with torch.device(...)` save and restore process-wide state. If two such blocks
# overlapped, the second would restore the first one's state permanently, so they run while holding this lock.
global_state_lock = threading.Lock()
_pool_lock = threading.Lock()


def run_parallel[Task, Result](function: Callable[[Task], Result], tasks: Iterable[Task]) -> list[Result]:
    """Return `function` applied to each of `tasks` on the workers, in inference mode. Do not call it from a worker."""
    return list(_get_pool("cpu").map(torch.inference_mode()(function), tasks))


def run_on_worker[Result](function: Callable[[], Result]) -> Result:
    """Return the result of `function`, run on one worker without gradients. Do not call it from a worker."""
    return _get_pool("cpu").submit(torch.no_grad()(function)).result()


def run_on_device[Result](device: torch.device, function: Callable[[], Result]) -> Result:
    """Return the result of `function`, the step of a worker's task that uses `device`.

    Tasks queue for a GPU, while the other workers prepare their inputs.
    """
    if device.type == "cpu":
        return function()
    return _get_pool("gpu").submit(torch.inference_mode()(function)).result()


def _count_cpu_threads() -> int:
    return min(torch.get_num_threads(), MAX_CPU_THREADS)


def _get_pool(name: str) -> ThreadPoolExecutor:
    with _pool_lock:
        return _start_pool(name)


@cache
def _start_pool(name: str) -> ThreadPoolExecutor:
    worker_count = GPU_THREADS if name == "gpu" else _count_cpu_threads()
    barrier = threading.Barrier(worker_count)

    def limit_to_one_thread(_: int) -> int:
        default_count = torch.get_num_threads()  # a thread's first call initialises its count from the default
        barrier.wait()
        torch.set_num_threads(1)
        return default_count

    pool = ThreadPoolExecutor(worker_count, name)
    default_count, *_ = pool.map(limit_to_one_thread, range(worker_count))
    # `set_num_threads` also changes the default for new threads. A temporary thread restores that default.
    with ThreadPoolExecutor(1) as temporary_thread:
        temporary_thread.submit(torch.set_num_threads, default_count).result()
    return pool


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_pool.cache_clear)  # a child process has none of its parent's threads
    for _lock in (global_state_lock, _pool_lock):  # a child could never acquire a lock that another thread held
        os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
