"""Patches to pynetdicom that use its private API. pyproject.toml caps its version because of this module."""

import socket
import socketserver
import struct
import time
from collections.abc import Callable, Iterator
from io import BytesIO
from typing import Any, Protocol, cast

from pynetdicom import evt
from pynetdicom.association import Association
from pynetdicom.dimse import DIMSEServiceProvider
from pynetdicom.dimse_messages import C_STORE_RQ, DIMSEMessage
from pynetdicom.pdu_primitives import P_DATA
from pynetdicom.transport import RequestHandler, ThreadedAssociationServer

MAX_PDU_BYTES = 1 << 20
IDLE_TIMEOUT_S = 120  # the maximum wait for data from a peer
NEGOTIATION_TIMEOUT_S = 30  # for a complete association request or response
MIN_BYTES_PER_S = 4096  # at this rate, a 17 MB image takes over an hour

_MAX_MESSAGE_BYTES = 1 << 20  # for a command set, or for a data set other than a C-STORE request's
_MAX_PENDING_REQUESTS = 8  # asynchronous operations are not negotiated, so a conforming sender has at most one

# The layout of the A-ASSOCIATE-RQ and A-ASSOCIATE-AC PDUs (PS3.8 9.3.2 and 9.3.3).
_ASSOCIATE_PDU_TYPES = (0x01, 0x02)
_USER_INFORMATION_ITEM, _VERSION_NAME_ITEM = 0x50, 0x55
_CALLED_TITLE_OFFSET, _CALLING_TITLE_OFFSET, _RESERVED_OFFSET, _ITEMS_OFFSET = 10, 26, 42, 74


class _MessageService(DIMSEServiceProvider):
    """A DIMSE provider that never drops a response.

    pynetdicom's reactor thread polls the queue on which a requestor waits, and pausing that thread has a race
    condition. Under load it can consume and discard a response, which stalls a C-STORE or loses a C-FIND match.
    """

    def get_msg(self, block: bool = False) -> Any:
        """Return the next message. On an association that the node requested, only a call with `block` gets one."""
        return super().get_msg(block) if block or self.assoc.is_acceptor else (None, None)


def patch_association(association: Association, on_abort: Callable[[str], None] = lambda cause: None) -> None:
    """Give `association` large reads, timeouts, a PDU size limit, and tolerance for legacy association PDUs.

    `on_abort` is called with the cause if the connection is closed because the peer is too slow or sends invalid data.
    """
    association.dimse = _MessageService(association)
    _PduReader(association, on_abort).install_hooks()


class _PduReader:
    """Replaces pynetdicom's socket reader, which has no timeout within a PDU, no length limit, and reads 4 kB a call.

    A message must arrive within IDLE_TIMEOUT_S, and each received byte extends the deadline by 1 / MIN_BYTES_PER_S.
    """

    def __init__(self, association: Association, on_abort: Callable[[str], None]) -> None:
        self._association, self._on_abort = association, on_abort
        self._upper_layer = cast(Any, association.dul)
        self._connection: socket.socket = self._upper_layer.socket.socket
        self._original_read_pdu = self._upper_layer._read_pdu_data
        self._original_decode_pdu = self._upper_layer._decode_pdu
        self._deadline = time.monotonic() + NEGOTIATION_TIMEOUT_S
        self._is_negotiated = self._is_aborted = False

    def install_hooks(self) -> None:
        """Replace the upper layer's functions that receive, read and decode a PDU."""
        self._connection.settimeout(IDLE_TIMEOUT_S)
        self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._upper_layer.socket.recv = self._receive_bytes
        self._upper_layer._read_pdu_data, self._upper_layer._decode_pdu = self._read_pdu, self._decode_pdu

    def _report_abort(self, cause: str) -> None:
        """Call `on_abort` only once, although pynetdicom may read again before it closes the connection."""
        if not self._is_aborted:
            self._is_aborted = True
            self._on_abort(cause)

    def _read_pdu(self) -> None:
        is_between_messages = self._is_negotiated and self._association.dimse.message is None
        if is_between_messages:
            self._deadline = time.monotonic() + IDLE_TIMEOUT_S
        self._original_read_pdu()

    def _decode_pdu(self, pdu: bytearray) -> Any:
        try:
            decoded_pdu = self._original_decode_pdu(_normalize_associate_pdu(pdu))
        except Exception:  # the parser raises many exception types on a malformed PDU
            self._report_abort("Malformed message")
            raise
        self._is_negotiated = True
        return decoded_pdu

    def _receive_bytes(self, nr_bytes: int) -> bytearray:
        if nr_bytes > 2 * MAX_PDU_BYTES:
            self._report_abort("Malformed message")
            raise ConnectionError(f"the PDU length ({nr_bytes} bytes) exceeds the negotiated {MAX_PDU_BYTES}")
        buffer = bytearray(nr_bytes)
        offset = 0
        try:
            with memoryview(buffer) as view:
                while offset < nr_bytes and (byte_count := self._receive_before_deadline(view[offset:])):
                    offset += byte_count
        except TimeoutError:
            self._report_abort("Too slow")
            raise
        self._connection.settimeout(IDLE_TIMEOUT_S)
        del buffer[offset:]
        return buffer

    def _receive_before_deadline(self, buffer: memoryview) -> int:
        remaining_s = self._deadline - time.monotonic()
        if remaining_s <= 0:
            raise TimeoutError
        self._connection.settimeout(remaining_s)
        byte_count = self._connection.recv_into(buffer)
        self._deadline = min(self._deadline + byte_count / MIN_BYTES_PER_S, time.monotonic() + IDLE_TIMEOUT_S)
        return byte_count


def _normalize_associate_pdu(pdu: bytearray) -> bytearray:
    """Return `pdu` without the harmless deviations of legacy equipment, on which pynetdicom would abort.

    NUL-terminated AE titles are padded with spaces. The Implementation Version Name, which may be NUL-terminated or
    too long, is removed, because the node does not use it.
    """
    if pdu[0] not in _ASSOCIATE_PDU_TYPES:
        return pdu
    titles = (pdu[_CALLED_TITLE_OFFSET:_CALLING_TITLE_OFFSET], pdu[_CALLING_TITLE_OFFSET:_RESERVED_OFFSET])
    padded_titles = b"".join(title.partition(b"\0")[0].ljust(16) for title in titles)
    body = pdu[6:_CALLED_TITLE_OFFSET] + padded_titles + pdu[_RESERVED_OFFSET:_ITEMS_OFFSET]
    for item_type, value in _parse_items(pdu[_ITEMS_OFFSET:]):
        if item_type == _USER_INFORMATION_ITEM:
            value = b"".join(
                _encode_item(subitem_type, subitem_value)
                for subitem_type, subitem_value in _parse_items(value)
                if subitem_type != _VERSION_NAME_ITEM
            )
        body += _encode_item(item_type, value)
    return pdu[:2] + struct.pack(">L", len(body)) + body


def _parse_items(data: bytes | bytearray) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while offset < len(data):
        item_type, length = struct.unpack_from(">BxH", data, offset)
        yield item_type, bytes(data[offset + 4 : offset + 4 + length])
        offset += 4 + length


def _encode_item(item_type: int, value: bytes) -> bytes:
    return struct.pack(">BxH", item_type, len(value)) + value


class Sink(Protocol):
    """Consumes the bytes of one object as they arrive."""

    def write(self, data: bytes) -> None:
        """Consume the fragment `data`. This must not raise, because an exception aborts the association."""


type SinkFactory = Callable[[str, str, str], Sink]  # takes the SOP class, SOP instance and transfer syntax UIDs


class StreamingService(_MessageService):
    """A DIMSE provider that streams the data set of each C-STORE request to a sink, without buffering it in memory.

    pynetdicom's own streaming option is global, has no size limit, and drops the connection when the disk is full.
    """

    def __init__(self, association: Association, open_sink: SinkFactory) -> None:
        super().__init__(association)
        self.open_sink = open_sink
        self.pending_request_count = 0

    def pop_sink(self, event: evt.Event) -> Sink | None:
        """Mark the C-STORE request of `event` as handled, and return its sink, or None if it had no data set."""
        buffer: _DataSetBuffer = event.request.DataSet  # type: ignore[union-attr, assignment]
        self.pending_request_count -= buffer.sink is not None
        return buffer.sink

    def receive_primitive(self, primitive: P_DATA) -> None:
        """Process the message fragment `primitive`, and abort the association if it is malformed or over a limit."""
        if self.message is None:
            self.message = DIMSEMessage()
            self.message.data_set = _DataSetBuffer(self.message, self)
        assert self.message.data_set
        buffered_bytes = self.message.encoded_command_set.tell() + self.message.data_set.tell()
        pending_count = max(self.msg_queue.qsize() if self.assoc.is_acceptor else 0, self.pending_request_count)
        try:
            if buffered_bytes > _MAX_MESSAGE_BYTES or pending_count > _MAX_PENDING_REQUESTS:
                raise ValueError(f"the peer exceeded a limit ({buffered_bytes=}, {pending_count=})")
            super().receive_primitive(primitive)
        except Exception:  # the parser raises many exception types on a malformed message
            self.dul.event_queue.put("Evt19")  # PS3.8 9.2: an invalid PDU, which aborts the association


class _DataSetBuffer(BytesIO):
    """Replaces pynetdicom's data set buffer, and forwards the data of a C-STORE request to a sink."""

    def __init__(self, message: DIMSEMessage, service: StreamingService) -> None:
        self._message, self._service = message, service
        self.sink: Sink | None = None

    def write(self, data: Any) -> int:
        if not isinstance(self._message, C_STORE_RQ):
            return super().write(data)
        if self.sink is None:
            command = self._message.command_set
            contexts = {context.context_id: context for context in self._service.assoc.accepted_contexts}
            syntax = contexts[self._message.context_id].transfer_syntax[0]
            self.sink = self._service.open_sink(command.AffectedSOPClassUID, command.AffectedSOPInstanceUID, syntax)
            self._service.pending_request_count += 1
        self.sink.write(data)
        return len(data)


def cancel_request_wait(event: evt.Event) -> None:
    """Stop waiting for an association request on the connection that `event` reports as closed.

    Otherwise a connection that sends no request, such as a port check, occupies an association slot for 30 s.
    """
    if event.assoc.requestor.primitive is None:
        event.assoc.dul.to_user_queue.put(None)  # type: ignore[arg-type]


def reject_calling_ae_title(association: Association, on_rejected: Callable[[], None]) -> None:
    """Reject `association` permanently as "calling AE title not recognised" (PS3.8 9.3.4), and call `on_rejected`."""
    association.acse.send_reject(1, 1, 3)
    on_rejected()
    association.kill()


class ConnectionHandler(RequestHandler):
    """A request handler whose subclass starts the association itself."""

    def create_association(self) -> Association:
        """Return an association for this connection, without starting its thread."""
        return self._create_association()


class AssociationServer(ThreadedAssociationServer):
    """pynetdicom's server, without the housekeeping that only `AE.start_server` needs."""

    def service_actions(self) -> None:
        """Do nothing. The base class runs the garbage collector here, which pauses all threads every few seconds."""

    def shutdown(self) -> None:
        """Stop accepting connections. The base class would also deregister the server, which was never registered."""
        socketserver.BaseServer.shutdown(self)
        self.server_close()
