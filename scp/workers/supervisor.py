"""The supervisor of a worker process, which sends it jobs and restarts it after a crash or a timeout.

A model that fails to load or crashes its worker is moved to a separate worker, so that it blocks no other model.
"""

import logging
import multiprocessing
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from dicom_ai.errors import DicomAiError
from scp import logs
from scp.database.schema import Outcome
from scp.settings import NodeSettings
from scp.workers.drift_monitor import NodeDriftMonitor
from scp.workers.process import InstalledModel, ModelLoaded, ModelLoader, WorkerFailure, run_worker
from scp.workflow.messages import Job, StudyInspection, Task, TaskResult
from scp.workflow.queue import AnalysisQueue

log = logging.getLogger(__name__)

_MIN_LOAD_TIMEOUT_S = 600


@dataclass(frozen=True)
class SupervisorContext:
    """The objects that all of a node's supervisors share."""

    queue: AnalysisQueue
    settings: NodeSettings
    loader: ModelLoader
    stop_event: threading.Event
    on_load_attempt: Callable[[ModelLoaded | WorkerFailure], None]
    start_supervisor: Callable[[str, Sequence[InstalledModel]], None]  # takes a device and its models
    drift_monitor: NodeDriftMonitor


class Supervisor:
    """Supervises one worker process that runs `models` on `device`. One thread calls `run_once` in a loop."""

    def __init__(self, context: SupervisorContext, device: str, models: Sequence[InstalledModel]) -> None:
        self._context, self._queue, self._limits = context, context.queue, context.settings.limits
        self._worker: tuple[BaseProcess, Connection] | None = None
        self._job: Job | None = None
        self._pending_result: tuple[Task, TaskResult] | None = None  # of the current job, not yet stored
        self._failed_start_count = 0
        self.device = device
        self.models = {model.name: model for model in models}
        self.is_ready = False
        self.load_error: str | None = None
        self.restart_count = 0

    def run_once(self) -> bool:
        """Start the worker or run one job. Return False if there was nothing to do."""
        self._store_pending_result()
        self._requeue_job()
        if self._worker is None:
            self._start_worker()
        elif not self._worker[0].is_alive():
            self._discard_worker("the worker ended while idle")
        elif job := self._queue.claim_job(self.models):
            self._job = job
            self._run_job(job)
        else:
            return False
        return True

    def close(self) -> None:
        """Kill the worker and requeue its job."""
        self._kill_worker()
        self._requeue_job()

    def _store_pending_result(self) -> None:
        """Store the last result. On a full disk it stays in memory, so no analysis is repeated or started."""
        if self._job and self._pending_result:
            task, result = self._pending_result
            try:
                self._queue.hold_result(self._job, task, result)
            except OSError, sqlite3.OperationalError:
                raise
            except Exception as error:  # a permanent error, which must not block the other studies
                self._requeue_job([task.model], logs.describe_error(error))
            self._pending_result = None

    def _requeue_job(self, failed_models: Sequence[str] = (), reason: str | None = None) -> None:
        if self._job:
            self._queue.requeue_job(self._job, failed_models, reason)
            self._job = None

    def _start_worker(self) -> None:
        # A forked process would inherit threads, sockets and the data directory's lock.
        spawn_context = multiprocessing.get_context("spawn")
        parent_pipe, child_pipe = spawn_context.Pipe()
        arguments = (child_pipe, self._context.settings, list(self.models.values()), self.device, self._context.loader)
        process = spawn_context.Process(target=run_worker, args=arguments, name="worker", daemon=True)
        with child_pipe:
            process.start()
        self._worker = process, parent_pipe
        for model in self.models:
            response = self._call_worker(None, max(_MIN_LOAD_TIMEOUT_S, self._limits.analysis_s))
            if isinstance(response, ModelLoaded | WorkerFailure):
                self._context.on_load_attempt(response)
            if not isinstance(response, ModelLoaded):
                self._handle_load_error(model, _get_error_message(response))
                return
        log.info("A worker is ready (%s; device %s, process %d)", ", ".join(self.models), self.device, process.pid)
        self.is_ready, self.load_error, self._failed_start_count = True, None, 0

    def _handle_load_error(self, model: str, message: str) -> None:
        if self._context.stop_event.is_set():
            return
        self._discard_worker(f"cannot load the model {model}: {message}")
        if not self._isolate_model(model):
            self.load_error = message
            self._context.stop_event.wait(min(60, 2**self._failed_start_count - 1))
            self._failed_start_count += 1

    def _run_job(self, job: Job) -> None:
        inspection = self._call_worker(job, self._limits.analysis_s)
        if not isinstance(inspection, StudyInspection):
            self._handle_job_error(job, job.models, _get_error_message(inspection))
            return
        try:
            tasks = self._queue.plan_tasks(job, inspection)
        except DicomAiError, OSError, sqlite3.OperationalError:  # errors of the node, which the study did not cause
            raise
        except Exception as error:
            self._handle_job_error(job, job.models, logs.describe_error(error))
            return
        for task in tasks:
            if not (self._job and self._queue.is_job_current(job)):
                break
            task = replace(task, shifted_units=self._context.drift_monitor.get_shifted_units(task.model))
            result = self._call_worker(task, self._limits.analysis_s)
            if not isinstance(result, TaskResult):
                self._handle_job_error(job, [task.model], _get_error_message(result))
                self._isolate_model(task.model)
                return
            if result.outcome is Outcome.PASSED_OVER:
                log.info("Study %d passed over for %s by a rule", job.study_id, task.model)
            else:
                log.info("Study %d analysed by %s in %.1f s", job.study_id, task.model, result.duration_s)
            self._pending_result = task, result
            self._store_pending_result()
        self._job = None
        with suppress(OSError):
            assert self._worker
            self._worker[1].send(None)

    def _handle_job_error(self, job: Job, failed_models: Sequence[str], message: str) -> None:
        if not self._context.stop_event.is_set():
            self._discard_worker(f"study {job.study_id}: {message}")
            self._requeue_job(failed_models, message)

    def _isolate_model(self, model: str) -> bool:
        """Move `model` to a new supervisor if it shares this worker, and return whether it was moved."""
        if len(self.models) == 1 or model not in self.models or self._context.stop_event.is_set():
            return False
        log.warning("The model %s now has a worker of its own, until the node is restarted", model)
        isolated_model = self.models[model]
        self.models = {name: installed for name, installed in self.models.items() if name != model}
        self._context.start_supervisor(self.device, [isolated_model])
        return True

    def _call_worker(self, request: Job | Task | None, timeout_s: float) -> object:
        """Send `request`, if any, and return the worker's next message, or a string that says why there is none."""
        assert self._worker
        process, pipe = self._worker
        # Killing the process also interrupts a `recv` that is blocked in the middle of a message.
        kill_timer = threading.Timer(timeout_s, process.kill)
        kill_timer.daemon = True
        start_time = time.monotonic()
        kill_timer.start()
        try:
            if request:
                pipe.send(request)
            while not pipe.poll(0.1):
                if self._context.stop_event.is_set():
                    return "the node is stopping"
            return pipe.recv()
        except EOFError, OSError:
            process.join(1)
            if time.monotonic() - start_time >= timeout_s:
                return f"the worker took over {timeout_s:g} s"
            return f"the worker ended with code {process.exitcode}"
        finally:
            kill_timer.cancel()

    def _discard_worker(self, reason: str) -> None:
        """Kill the worker, so that the next `run_once` starts another."""
        log.warning("Replacing the worker: %s", reason)
        self.restart_count += 1
        self._kill_worker()

    def _kill_worker(self) -> None:
        self.is_ready = False
        if self._worker:
            process, pipe = self._worker
            process.kill()
            process.join(10)
            pipe.close()
            self._worker = None


def _get_error_message(response: object) -> str:
    return response.message if isinstance(response, WorkerFailure) else str(response)
