"""The thread pool that processes an exam's images in parallel.

The pool lives as long as the process. A thread that has used OpenCV acquires an OpenCV lock while it exits, after
Python has joined it. A child process that is forked at that moment would deadlock on that lock.
"""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import cv2

_MAX_THREADS = 4


def map_images[Image, Result](function: Callable[[Image], Result], images: Iterable[Image]) -> list[Result]:
    """Return the result of `function` for each of `images`, computed on the thread pool.

    Threads suffice, because the decoders, NumPy, OpenCV, hashlib and ONNX Runtime all release the GIL.
    """
    return list(_get_thread_pool().map(function, images))


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(_MAX_THREADS, cv2.getNumberOfCPUs()), "images")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_thread_pool.cache_clear)  # a forked child inherits no threads
