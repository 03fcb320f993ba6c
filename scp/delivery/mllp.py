"""Sending reports to a worklist as HL7 v2 messages over MLLP. Only a matching acknowledgement counts as success."""

import asyncio
import ssl
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path

import hl7
from hl7.mllp import InvalidBlockError, open_hl7_connection
from pydicom import dcmread

from dicom_ai.mammogram.headers.attributes import get_text
from reports.settings import ResultKind
from reports.sources import is_own_result
from reports.worklist import (
    DeliveryHistory,
    Message,
    Routing,
    WorklistVerdict,
    build_messages,
    drop_replaced_reports,
    encode_message,
)
from scp.delivery.common import OutgoingFile
from scp.errors import DeliveryError, PeerCause, RejectedError, UnreachableError
from scp.network.associations import CONNECT_TIMEOUT_S, RESULT_CLASSES, create_client_ssl_context
from scp.network.internals import IDLE_TIMEOUT_S
from scp.settings import Hl7Receiver, Tls

# The acknowledgement codes of the original and the enhanced mode (HL7 v2.5.1 2.9).
_SUCCESS_CODES = ("AA", "CA")
_PERMANENT_FAILURE_CODES = ("AE", "CR")
_TRANSIENT_FAILURE_CODES = ("AR", "CE")  # an internal error of the receiver
# The error codes of HL7 table 0357 that name an unsupported part of the message header.
_UNSUPPORTED_FIELDS = {"200": "message type", "201": "event code", "202": "processing id", "203": "version"}


def send_reports(
    files: Sequence[OutgoingFile], receiver: Hl7Receiver, tls: Tls | None
) -> Iterator[DeliveryError | None]:
    """Send the current dicom-ai reports among `files` to `receiver`, and yield each message's error, or None."""
    candidates = [dcmread(file.path) for file in files if file.sop_class == RESULT_CLASSES[ResultKind.REPORT]]
    reports = [report for report in candidates if is_own_result(report)]
    if not reports:
        yield RejectedError("an HL7 destination takes only dicom-ai's own reports", PeerCause.KIND_NOT_ACCEPTED)
    for report in drop_replaced_reports(reports):
        yield from (_send_message(message, receiver, tls) for message in build_messages(report))


def update_worklist(report_path: Path, sent_before: DeliveryHistory, receiver: Hl7Receiver, tls: Tls | None) -> None:
    """Send the report at `report_path` to `receiver`, correcting or withdrawing the results in `sent_before`.

    A transient error is raised at once. A permanent one is raised after the remaining messages have been sent, so that
    a rejected withdrawal does not block the new result.
    """
    first_rejection = None
    for message in build_messages(dcmread(report_path), sent_before):
        if message.content.verdict is WorklistVerdict.WITHDRAWN and not get_text(message.header, "PatientID"):
            continue  # a result without a patient id was never sent, so there is nothing to withdraw
        error = _send_message(message, receiver, tls)
        if error and not isinstance(error, RejectedError):
            raise error
        first_rejection = first_rejection or error
    if first_rejection:
        raise first_rejection


def probe_receiver(receiver: Hl7Receiver, tls: Tls | None) -> None:
    """Connect to `receiver` without sending, because HL7 has no test message that every receiver supports."""
    asyncio.run(_exchange_message(receiver, tls, None))


def _send_message(message: Message, receiver: Hl7Receiver, tls: Tls | None) -> DeliveryError | None:
    if not get_text(message.header, "PatientID"):
        return RejectedError("the study has no patient id, which an HL7 message needs")
    routing = Routing(receiver.sending_facility, receiver.receiving_application, receiver.receiving_facility)
    payload = encode_message(message, routing, datetime.now().astimezone()).encode()
    return _classify_acknowledgement(asyncio.run(_exchange_message(receiver, tls, payload)), message.control_id)


async def _exchange_message(receiver: Hl7Receiver, tls: Tls | None, payload: bytes | None) -> bytes:
    """Send `payload` on a new connection, and return the response. If `payload` is None, only connect."""
    try:
        async with asyncio.timeout(CONNECT_TIMEOUT_S):
            ssl_context = create_client_ssl_context(tls) if tls else None
            reader, writer = await open_hl7_connection(receiver.host, receiver.port, ssl=ssl_context)
    except ssl.SSLError as error:
        raise UnreachableError(f"no TLS connection to {receiver} (check the certificates)") from error
    except OSError as error:
        raise UnreachableError(f"cannot connect to {receiver}") from error
    try:
        if payload is None:
            return b""
        async with asyncio.timeout(IDLE_TIMEOUT_S):
            writer.writeblock(payload)
            await writer.drain()
            return bytes(await reader.readblock())
    except (OSError, EOFError) as error:
        raise UnreachableError(f"{receiver} did not acknowledge the message") from error
    except (InvalidBlockError, ValueError) as error:
        raise DeliveryError("its answer is not framed as MLLP", PeerCause.WRONG_SERVICE) from error
    finally:
        writer.close()


def _classify_acknowledgement(response: bytes, control_id: str) -> DeliveryError | None:
    """Return None if `response` accepts the message with `control_id`, and otherwise the error."""
    try:
        segments = filter(None, response.splitlines())  # receivers end a segment with any run of CR and LF
        acknowledgement = hl7.parse(b"\r".join(segments).decode(errors="replace"))
        code, acknowledged_id = acknowledgement["MSA.F1"], acknowledgement["MSA.F2"]
    except hl7.HL7Exception, LookupError, AssertionError:
        return DeliveryError("its answer is not an HL7 acknowledgement", PeerCause.WRONG_SERVICE)
    if code in _SUCCESS_CODES:
        if acknowledged_id == control_id:
            return None
        return DeliveryError("it acknowledged another message", PeerCause.BUSY)
    error_segments = [segment for segment in acknowledgement if str(segment[0]) == "ERR"]
    comment = " ".join(map(str, [*acknowledgement.segment("MSA")[3:4], *error_segments]))
    for error_code in (str(field).partition("^")[0] for segment in error_segments for field in segment[3:4]):
        if field_name := _UNSUPPORTED_FIELDS.get(error_code):
            message = f"it does not accept the {field_name} of an ORU^R01 in HL7 2.5.1"
            return RejectedError(message, PeerCause.KIND_NOT_ACCEPTED, comment=comment)
    if code in _PERMANENT_FAILURE_CODES:
        return RejectedError(f"it found fault with the message (acknowledgement {code})", comment=comment)
    if code in _TRANSIENT_FAILURE_CODES:
        return DeliveryError(f"it could not take the message (acknowledgement {code})", PeerCause.BUSY, comment=comment)
    return DeliveryError("its acknowledgement has no known code", PeerCause.WRONG_SERVICE, comment=comment)
