"""Distribution of work over a Dask cluster, and of a machine's GPUs over its workers."""

import getpass
import itertools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path

from filelock import FileLock, Timeout

from dicom_ai.errors import DicomAiError, require_extra

MAX_PENDING_TASKS = 1000  # bounds the scheduler's memory for any number of items

IS_WORKER = ContextVar("IS_WORKER", default=False)  # true while a function runs on a cluster

# The locks are held until the process exits, so that a replacement worker gets the GPU of the worker that died.
_gpu_locks: list[FileLock] = []


def map_unordered[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], cluster: str | None = None
) -> Iterator[Result]:
    """Apply `function` to `items`, and yield the results in order of completion.

    `cluster` is the address of a Dask scheduler, or None to run in this process. On a cluster, `function` and `items`
    are pickled, and the scheduler reruns the tasks of a worker that dies.
    """
    if cluster is None:
        yield from map(function, items)
        return
    with require_extra("cluster"):
        from distributed import Client, KilledWorker, as_completed
        from distributed.comm.core import CommClosedError
    try:
        client = Client(cluster, set_as_default=False)
    except (OSError, ValueError) as error:
        raise DicomAiError(f"No Dask scheduler answers at {cluster}: {error}") from error
    with client:
        futures = (client.submit(_run_on_worker, function, item, pure=False) for item in items)
        pending = as_completed(itertools.islice(futures, MAX_PENDING_TASKS), loop=client.loop)
        try:
            for future in pending:
                yield future.result()
                pending.update(itertools.islice(futures, 1))
        except KilledWorker as error:
            raise DicomAiError("Dask workers crash repeatedly on one study. They may need more memory.") from error
        except Exception as error:
            # A lost connection raises different exceptions while Dask is waiting, fetching or submitting.
            if client.status == "running" and not isinstance(error, CancelledError | CommClosedError):
                raise
            raise DicomAiError(
                f"The connection to the Dask scheduler at {cluster} was lost. Run the command again to resume."
            ) from error


@cache
def claim_gpu(gpu_count: int) -> int:
    """Return the index, below `gpu_count`, of an unclaimed GPU, or of the least shared GPU if all are claimed."""
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES", "all").replace("/", "_")[:120]
    prefix = f"dicom-ai-{getpass.getuser()}-gpus-{visible_devices}"
    for index in itertools.count():
        lock = FileLock(Path(tempfile.gettempdir(), f"{prefix}-{index}.lock"), blocking=False, thread_local=False)
        with suppress(Timeout):
            lock.acquire()
            _gpu_locks.append(lock)
            break
    return index % gpu_count


def _run_on_worker[Item, Result](function: Callable[[Item], Result], item: Item) -> Result:
    IS_WORKER.set(True)
    return function(item)
