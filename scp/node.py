"""The running node: the listener, the analysis and delivery workers, the drift monitor and the status page."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Self

from dicom_ai.errors import DicomAiError
from scp import disk, logs
from scp.database import Database
from scp.database.connection import prepare_data_directory, translate_database_errors
from scp.database.queries import RecordReader
from scp.network.listener import Listener
from scp.network.store_handler import StoreHandler
from scp.settings import NodeSettings
from scp.status.alerts import RemediationGuide
from scp.status.health import HealthIssue, HealthIssueKind, NodeHealth
from scp.status.pages import PageRenderer
from scp.status.server import get_access_key, serve_status_pages, write_page_url
from scp.workers.delivery import DeliveryWorker
from scp.workers.drift_monitor import NodeDriftMonitor
from scp.workers.process import (
    InstalledModel,
    ModelLoaded,
    ModelLoader,
    WorkerFailure,
    describe_models,
    find_installed_models,
    load_model,
)
from scp.workers.supervisor import Supervisor, SupervisorContext
from scp.workflow import SECONDS_PER_DAY, State
from scp.workflow.outbox import Outbox
from scp.workflow.planning import validate_rules
from scp.workflow.queue import AnalysisQueue
from scp.workflow.receiving import Inbox, PacsSync
from scp.workflow.recovery import recover_state

log = logging.getLogger(__name__)

_POLL_INTERVAL_S = 0.1  # the database is the only channel between threads, and from commands such as `retry`
_MONITOR_INTERVAL_S = 1
_ERROR_BACKOFF_S = 5
_SHUTDOWN_TIMEOUT_S = 5  # for the deliveries that are running when the node stops


class Node:
    """A node that runs in the background inside a `with` block, listening on `port` and `status_port`.

    Args:
        loader: Loads a model in a worker process.
        options: The command-line options with which the commands on the status page find this node.
    """

    def __init__(
        self, settings: NodeSettings, loader: ModelLoader = load_model, *, options: Sequence[str] = ()
    ) -> None:
        self.settings = settings
        self.stop_event = threading.Event()
        self.remediation_guide = RemediationGuide(options)
        self._loader = loader
        self._delivery_workers: list[DeliveryWorker] = []
        self._fatal_error: str | None = None
        self._has_loaded_model = False
        self._threads: list[threading.Thread] = []
        self._supervisors: list[Supervisor] = []
        self._errors_by_thread: dict[str, str] = {}

    def __enter__(self) -> Self:
        settings = self.settings
        self.models = find_installed_models(settings)
        validate_rules(settings.rules, [model.name for model in self.models])
        prepare_data_directory(settings.data_dir)
        with ExitStack() as stack:
            stack.enter_context(disk.lock_directory(settings.data_dir, "node"))
            database = stack.enter_context(closing(Database(settings.data_dir, create=True)))
            self._state = State(database, settings)
            with translate_database_errors(settings.data_dir):
                database.check_integrity()
                silent_by_model = {model.name: model.silent for model in self.models}
                recover_state(self._state, silent_by_model, describe_models(self.models, settings))
            # A separate connection, so that queries do not block receiving.
            self.records = RecordReader(stack.enter_context(closing(Database(settings.data_dir))))
            self.drift_monitor = NodeDriftMonitor(self.records, self.models, settings)
            stack.callback(self._stop_threads)
            inbox = Inbox(self._state)
            store_handler = StoreHandler(
                database.spool, settings.limits, inbox.record_object, settings, inbox.record_refusal
            )
            self._listener = Listener(settings.ae_title, settings.senders, settings.tls, store_handler)
            self.port = stack.enter_context(self._listener.listen_on(settings.host, settings.port))
            pages = PageRenderer(
                settings, self.records, self.get_health, self.remediation_guide, get_access_key(settings.data_dir)
            )
            self.status_port = stack.enter_context(serve_status_pages(pages))
            write_page_url(settings.data_dir, self.status_port, pages.access_key)
            self._start_threads(inbox, store_handler)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_event.set()
        self._stack.close()

    def wait_for_stop(self, timeout_s: float | None = None) -> bool:
        """Wait up to `timeout_s` for `stop_event`, and return whether it is set.

        Raises:
            DicomAiError: The node stopped because its only model could not be loaded.
        """
        is_stopped = self.stop_event.wait(timeout_s)
        if self._fatal_error:
            raise DicomAiError(self._fatal_error)
        return is_stopped

    def wait_until_idle(self, timeout_s: float) -> None:
        """Wait until every received study has finished or failed. Raise DicomAiError after `timeout_s`."""
        deadline = time.monotonic() + timeout_s
        while not self.wait_for_stop(_POLL_INTERVAL_S) and not self._state.is_idle():
            if time.monotonic() > deadline:
                raise DicomAiError(f"The node still has work after {timeout_s:g} s.")

    def get_health(self) -> NodeHealth:
        """Return the health data that exists only in the running process."""
        store_handler = self._listener.store_handler
        errors = self._errors_by_thread.copy()
        issues = [
            HealthIssue(HealthIssueKind.ERROR, f"Trouble with {name}: {message}.") for name, message in errors.items()
        ]
        if store_handler.is_disk_full():
            issues.append(HealthIssue(HealthIssueKind.DISK_FULL, "The disk is nearly full, so new images are refused."))
        issues += filter(None, (self._get_model_issue(model.name) for model in self.models))
        return NodeHealth(
            models=self.models,
            port=self.port,
            issues=tuple(issues),
            workers_ready=sum(supervisor.is_ready for supervisor in self._supervisors),
            workers_replaced=sum(supervisor.restart_count for supervisor in self._supervisors),
            free_bytes=store_handler.get_free_bytes(),
            object_counts=dict(store_handler.outcome_counts),
            rejection_counts=dict(self._listener.rejection_counts),
            units=tuple(unit for unit in self.drift_monitor.units if unit.in_use),
            late_study_count=self.drift_monitor.late_study_count,
            recent_rejections=self._listener.recent_rejections.copy(),
            sending_since={
                worker.destination.name: since for worker in self._delivery_workers if (since := worker.sending_since)
            },
        )

    def _get_model_issue(self, model: str) -> HealthIssue | None:
        supervisors = [supervisor for supervisor in self._supervisors if model in supervisor.models]
        if any(supervisor.is_ready for supervisor in supervisors):
            return None
        load_error = next((supervisor.load_error for supervisor in supervisors if supervisor.load_error), None)
        if load_error:
            return HealthIssue(
                HealthIssueKind.MODEL_FAILED, f"Cannot load the model {model}: {load_error.rstrip('.')}."
            )
        return HealthIssue(HealthIssueKind.MODEL_LOADING, f"No worker has the model {model} loaded yet.")

    def _start_threads(self, inbox: Inbox, store_handler: StoreHandler) -> None:
        settings, queue, outbox = self.settings, AnalysisQueue(self._state), Outbox(self._state)
        self._context = SupervisorContext(
            queue=queue,
            settings=settings,
            loader=self._loader,
            stop_event=self.stop_event,
            on_load_attempt=self._handle_load_attempt,
            start_supervisor=self._start_supervisor,
            drift_monitor=self.drift_monitor,
        )
        self._start_loop("watching the units", self.drift_monitor.run_once, _MONITOR_INTERVAL_S)
        self._start_supervisor(settings.device, self.models)
        self._start_loop("recording results", queue.end_quiet_periods)
        expiry_interval_s = min(60, 1 + settings.keep_days * SECONDS_PER_DAY)
        self._start_loop("deleting images", inbox.delete_expired_files, expiry_interval_s)
        if settings.pacs:
            self._start_loop("asking the PACS", partial(PacsSync(self._state).sync_next_study, store_handler))
        for destination in settings.effective_destinations:
            worker = DeliveryWorker(outbox, destination, settings.ae_title, store_handler.directory)
            self._delivery_workers.append(worker)
            self._start_loop(f"delivery to {destination.name}", worker.run_once)

    def _start_supervisor(self, device: str, models: Sequence[InstalledModel]) -> None:
        supervisor = Supervisor(self._context, device, models)
        self._supervisors.append(supervisor)
        self._start_loop(f"analysis by worker {len(self._supervisors)}", supervisor.run_once, cleanup=supervisor.close)

    def _handle_load_attempt(self, response: ModelLoaded | WorkerFailure) -> None:
        """Start a worker for each further GPU after the first load. Counting GPUs needs torch, so a worker does it."""
        if self._has_loaded_model:
            return
        if isinstance(response, ModelLoaded):
            self._has_loaded_model = True
            for index in range(1, response.gpu_count):
                self._start_supervisor(f"cuda:{index}", self.models)
        elif len(self.models) == 1:
            self._fatal_error = f"Cannot load the model: {response.message}"
            self.stop_event.set()

    def _start_loop(
        self,
        name: str,
        step: Callable[[], bool | None],
        interval_s: float = _POLL_INTERVAL_S,
        cleanup: Callable[[], None] = lambda: None,
    ) -> None:
        """Call `step` on a thread until the node stops, waiting `interval_s` after each call that found no work."""

        def run_guarded(action: Callable[[], bool | None]) -> float:
            """Call `action`, and return the delay before the next call."""
            try:
                found_work = action()
            except Exception as error:  # such as a full disk, which must not end the thread
                self._errors_by_thread[name] = logs.describe_error(error)
                log.error("Trouble with %s: %s", name, self._errors_by_thread[name])
                return _ERROR_BACKOFF_S
            self._errors_by_thread.pop(name, None)
            return 0 if found_work else interval_s

        def run_loop() -> None:
            while not self.stop_event.wait(run_guarded(step)):
                pass
            run_guarded(cleanup)

        thread = threading.Thread(target=run_loop, name=name, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _stop_threads(self) -> None:
        self.stop_event.set()
        deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_S
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
