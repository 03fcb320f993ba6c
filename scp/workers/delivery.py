"""The worker that sends results and rejection notes from the outbox to one destination."""

import logging
import tempfile
import time
from pathlib import Path

from reports.rejection import build_rejection_note
from reports.worklist import DeliveryHistory
from scp import logs
from scp.database.rows import Validity
from scp.database.schema import Cause, Outcome
from scp.delivery import mllp, send_files
from scp.errors import DeliveryError, RejectedError
from scp.settings import Destination, Hl7Receiver
from scp.workers.process import decode_identity
from scp.workflow.outbox import Delivery, DeliveryFailure, Outbox

log = logging.getLogger(__name__)


class DeliveryWorker:
    """Sends the deliveries to `destination`. One thread calls `run_once`, so a study's versions arrive in order."""

    def __init__(self, outbox: Outbox, destination: Destination, calling_ae_title: str, temp_directory: Path) -> None:
        self._outbox, self._calling_ae_title, self._temp_directory = outbox, calling_ae_title, temp_directory
        self.destination = destination
        self.sending_since: float | None = None  # the start time of the running attempt

    def run_once(self) -> bool:
        """Attempt the next due delivery. Return False if there was none."""
        delivery = self._outbox.claim_delivery(self.destination)
        if delivery is None:
            return False
        self.sending_since = time.time()
        failure = self._attempt_delivery(delivery)
        self.sending_since = None
        if failure and not failure.is_permanent and delivery.attempts == 0:
            log.warning("Study %d waits for %s: %s", delivery.study_id, self.destination.name, failure.reason)
        self._outbox.record_attempt(delivery, failure)
        return True

    def _attempt_delivery(self, delivery: Delivery) -> DeliveryFailure | None:
        try:
            if delivery.rejected_results is not None:
                self._send_rejection_note(delivery)
            elif not delivery.files:
                reason = "its kinds have changed since the results were made"
                return DeliveryFailure(reason, Cause.RESULTS_MISSING, is_permanent=True)
            elif not delivery.is_intact():
                reason = "the files of the results are lost or damaged"
                return DeliveryFailure(reason, Cause.RESULTS_MISSING, is_permanent=True)
            elif self.destination.hl7:
                self._send_to_worklist(delivery, self.destination.hl7)
            else:
                send_files(delivery.files, self.destination, self._calling_ae_title)
        except DeliveryError as error:
            is_permanent = isinstance(error, RejectedError)
            return DeliveryFailure(str(error), error.cause, is_permanent, error.comment, error.retry_after_s)
        except Exception as error:
            return DeliveryFailure(logs.describe_error(error))
        return None

    def _send_to_worklist(self, delivery: Delivery, receiver: Hl7Receiver) -> None:
        """Send the report by HL7, with the patients under which the worklist may have earlier versions."""
        active_results = [
            analysis for analysis in delivery.active_analyses if analysis.outcome is not Outcome.WITHDRAWN
        ]
        active_headers = list(map(decode_identity, active_results))
        sent_before = DeliveryHistory(active_headers, all_headers=list(map(decode_identity, delivery.sent_analyses)))
        (report,) = delivery.files
        mllp.update_worklist(report, sent_before, receiver, self.destination.tls)

    def _send_rejection_note(self, delivery: Delivery) -> None:
        """Build the note from the database alone, so that every attempt sends the same one and needs no images."""
        if not delivery.rejected_results:
            return
        header, is_withdrawn = decode_identity(delivery.analysis), delivery.analysis.validity is Validity.WITHDRAWN
        note = build_rejection_note(header, delivery.rejected_results, delivery.created_at, for_safety=is_withdrawn)
        with tempfile.NamedTemporaryFile(dir=self._temp_directory, prefix=".", suffix=".partial") as file:
            note.save_as(file, enforce_file_format=True)
            file.flush()
            send_files([Path(file.name)], self.destination, self._calling_ae_title)
