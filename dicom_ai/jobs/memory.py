"""Tuning of the allocator and the garbage collector. It is process-wide, so library code never applies it."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from malloc.h


def keep_freed_memory() -> None:
    """Configure glibc's allocator to keep freed memory. Call this before importing torch or starting threads.

    By default glibc returns the pages of each large tensor to the kernel, and the resulting page faults cost as much
    as the computation. All threads also share one arena, so that each stage reuses the memory of the previous one.
    """
    if Path("/sys/kernel/mm/transparent_hugepage").is_dir():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then uses huge pages, for fewer page faults
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_M_MMAP_THRESHOLD, 32 << 20), (_M_ARENA_MAX, 1), (_M_TRIM_THRESHOLD, 512 << 20)):
            ctypes.CDLL(None).mallopt(option, value)


@contextmanager
def suspend_garbage_collection() -> Iterator[None]:
    """Disable garbage collection in the block, and exempt all objects that exist at its end from later collections.

    Use this around imports of large libraries, whose objects live as long as the process.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def dask_setup(worker: object) -> None:
    """Tune the allocator of a Dask `worker`. Dask calls this hook for `--preload dicom_ai.jobs.memory`."""
    keep_freed_memory()
