"""Runs the workflow steps one at a time on a fake clock, with a few bytes in place of each image and result."""

from datetime import date
from types import SimpleNamespace

from reports.settings import ResultKind, ResultReference
from scp import disk
from scp.database import Database
from scp.database.queries import RecordReader
from scp.database.schema import Outcome
from scp.network.store_handler import ReceivedObject
from scp.settings import Destination, NodeSettings
from scp.workflow import State
from scp.workflow.commands import OperatorCommands
from scp.workflow.messages import ResultFile, StudyInspection, TaskResult
from scp.workflow.outbox import DeliveryFailure, Outbox
from scp.workflow.queue import AnalysisQueue
from scp.workflow.receiving import Inbox, PacsSync
from scp.workflow.recovery import recover_state

PACS = Destination(name="pacs", ae_title="PACS", host="127.0.0.1", port=104)
TRANSIENT_FAILURE, PERMANENT_FAILURE = DeliveryFailure("down"), DeliveryFailure("refused", is_permanent=True)


class WorkflowDriver:
    def __init__(self, data_dir, **overrides):
        self.clock, self.database = SimpleNamespace(now=1.8e9), Database(data_dir, create=True)
        self.records = RecordReader(self.database)
        self.restart_node(**overrides)

    def close(self):
        self.database.close()

    def restart_node(self, models=None, **overrides):
        """Simulate a restart with the settings in `overrides`. `models` says whether each model is silent."""
        self.models = models or {"tiny": False}
        self.state = State(
            self.database, NodeSettings(**{"destinations": [PACS], "limits": {"attempts": 2}} | overrides)
        )
        self.state.get_time = lambda: self.clock.now
        recover_state(self.state, self.models)
        self.inbox, self.queue = Inbox(self.state), AnalysisQueue(self.state)
        self.pacs_sync = PacsSync(self.state)
        self.outbox, self.operator = Outbox(self.state), OperatorCommands(self.state)

    @property
    def today(self):
        return date.fromtimestamp(self.clock.now)

    def receive_views(self, *views, content=b"image", first_index=0, study_uid="1.2", **fields):
        for index, view in enumerate(views, first_index):
            path = self.database.spool / disk.generate_spool_name()
            path.write_bytes(content)
            fields = {"header_hash": content.decode(), "patient_id": "P"} | fields
            arrival = ReceivedObject(
                path, study_uid, f"{study_uid}.{index}", "SCANNER", view, True, disk.compute_checksum(path), **fields
            )
            if not self.inbox.record_object(arrival):
                path.unlink()

    def advance_clock(self, seconds):
        self.clock.now += seconds
        self.queue.end_quiet_periods()
        self.inbox.delete_expired_files()

    def claim_job(self):
        return self.queue.claim_job(self.models)

    def finish_job(self, job, uid="9.1", **fields):
        """Complete `job` as a worker would, with one result file whose UID and content are `uid`."""
        for task in self.queue.plan_tasks(job, StudyInspection()):
            reference = ResultReference(ResultKind.REPORT, task.version, "9", "9", uid)
            files = (ResultFile(reference, frozenset({ResultKind.REPORT}), uid.encode()),) if uid and task.kinds else ()
            row = {"patient_id": "P" if uid else "", "accession_number": "", "reason": task.refusal or "", "uid": uid}
            is_repeat = bool(task.current_analysis) and task.current_analysis.row == row
            used_image_ids = () if task.refusal or not uid else tuple(file.image_id for file in job.inputs)
            outcome = task.outcome or Outcome.SCORED
            self.queue.hold_result(
                job, task, TaskResult(outcome, row, files, used_image_ids=used_image_ids, is_repeat=is_repeat, **fields)
            )

    def claim_delivery(self):
        return self.outbox.claim_delivery(PACS)

    def analyse_next_study(self, uid="9.1"):
        """Analyse the next study, end its quiet period, and return the next delivery."""
        self.advance_clock(1)
        if job := self.claim_job():
            self.finish_job(job, uid)
        self.advance_clock(15)
        return self.claim_delivery()

    @property
    def latest_study(self):
        return self.records.list_studies()[0]

    @property
    def spool_contents(self):
        return sorted(path.read_bytes() for path in self.database.spool.iterdir())
