"""The storage SCP, which authorises senders and negotiates their presentation contexts."""

import logging
import socket
import ssl
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pydicom.uid import UID
from pynetdicom import build_context, evt
from pynetdicom.pdu_primitives import SOPClassCommonExtendedNegotiation
from pynetdicom.service_class import StorageServiceClass

from dicom_ai.errors import DicomAiError
from scp.network import internals
from scp.network.associations import (
    CONNECT_TIMEOUT_S,
    VERIFICATION,
    create_application_entity,
    create_server_ssl_context,
    is_storage_class,
    select_acceptable_syntaxes,
)
from scp.network.store_handler import StoreHandler
from scp.settings import Sender, Tls

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RejectedConnection:
    """A connection or association that the listener rejected or aborted."""

    timestamp: float
    caller: str
    cause: str


@dataclass(frozen=True)
class Listener:
    """Accepts associations from `senders`, and passes their objects to `store_handler`."""

    ae_title: str
    senders: Sequence[Sender]  # if empty, every caller that can reach the port is accepted
    tls: Tls | None
    store_handler: StoreHandler
    rejection_counts: Counter[str] = field(default_factory=Counter)  # by cause
    recent_rejections: deque[RejectedConnection] = field(default_factory=lambda: deque(maxlen=50))  # newest first

    @contextmanager
    def listen_on(self, host: str, port: int) -> Iterator[int]:
        """Serve on `host` and `port` in a background thread, and yield the bound port."""
        entity = create_application_entity(self.ae_title)
        entity.maximum_associations = self.store_handler.limits.associations
        entity.require_called_aet = True
        try:
            server = entity.make_server(
                (host, port),
                contexts=[build_context(VERIFICATION)],
                evt_handlers=[
                    (evt.EVT_REQUESTED, self._handle_request),
                    (evt.EVT_SOP_COMMON, _assign_storage_service),
                    (evt.EVT_REJECTED, self._handle_rejection),
                    (evt.EVT_CONN_CLOSE, internals.cancel_request_wait),
                ],
                server_class=_StorageServer,
                request_handler=_StorageConnectionHandler,
                listener=self,
            )
        except OSError as error:
            raise DicomAiError(f"Cannot listen on {host} port {port}: {error.strerror}.") from error
        threading.Thread(target=server.serve_forever, args=[0.1], name="listener", daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()

    def record_rejection(self, caller: str, cause: str) -> None:
        """Count and log that the connection of `caller` was rejected or aborted because of `cause`."""
        self.recent_rejections.appendleft(RejectedConnection(time.time(), caller, cause))
        self.rejection_counts[cause] += 1
        count = self.rejection_counts[cause]
        is_power_of_two = count.bit_count() == 1
        if count <= 100 or is_power_of_two:  # rate limit, so that a connection flood cannot fill the log
            log.warning("Rejected a connection from %s: %s", caller, cause)

    def _handle_request(self, event: evt.Event) -> None:
        association = event.assoc
        request = association.requestor.primitive
        assert request
        if self.senders and not any(
            sender.ae_title == request.calling_ae_title and sender.matches_address(association.requestor.address)
            for sender in self.senders
        ):
            internals.reject_calling_ae_title(association, on_rejected=partial(self._handle_rejection, event))
            return
        # The supported contexts are built from the proposed ones. This accepts private SOP classes, and avoids copying
        # a long list of contexts for each association.
        proposed_syntaxes: dict[UID, list[UID]] = {}
        for context in request.presentation_context_definition_list:
            if context.abstract_syntax and is_storage_class(context.abstract_syntax):
                proposed_syntaxes.setdefault(context.abstract_syntax, []).extend(context.transfer_syntax)
        association.acceptor.supported_contexts += [
            build_context(sop_class, list(select_acceptable_syntaxes(sop_class, syntaxes)) or None)
            for sop_class, syntaxes in proposed_syntaxes.items()
        ]

    def _handle_rejection(self, event: evt.Event) -> None:
        request, response = event.assoc.requestor.primitive, event.assoc.acceptor.primitive
        assert request and response
        caller = f"{request.calling_ae_title}@{event.assoc.requestor.address}, calling {request.called_ae_title}"
        self.record_rejection(caller, response.reason_str)


def _assign_storage_service(event: evt.Event) -> dict[UID, SOPClassCommonExtendedNegotiation]:
    """Map every supported SOP class to the Storage service. pynetdicom aborts on an object of an unknown class."""
    items = {}
    for context in event.assoc.acceptor.supported_contexts:
        if context.abstract_syntax and context.abstract_syntax != VERIFICATION:
            item = items[context.abstract_syntax] = SOPClassCommonExtendedNegotiation()
            item.sop_class_uid, item.service_class_uid = context.abstract_syntax, UID(StorageServiceClass.uid)
    return items


class _StorageConnectionHandler(internals.ConnectionHandler):
    server: _StorageServer

    def handle(self) -> None:
        listener, association = self.server.listener, self.create_association()
        internals.patch_association(association, on_abort=partial(listener.record_rejection, self.client_address[0]))
        with listener.store_handler.handle_association(association):
            association.start()
            association.join()


class _StorageServer(internals.AssociationServer):
    request_queue_size = 128
    daemon_threads = True

    def __init__(self, *args: Any, listener: Listener, **kwargs: Any) -> None:
        self.listener = listener
        # Separate from the base class's `ssl_context`, which would make the handshake on the listening thread.
        self._handshake_context = create_server_ssl_context(listener.tls) if listener.tls else None
        self._connections: dict[threading.Thread, socket.socket] = {}
        # There are more slots than associations, so that callers over the limit receive a transient rejection.
        self._connection_slots = threading.Semaphore(2 * listener.store_handler.limits.associations + 8)
        super().__init__(*args, **kwargs)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """Return whether to accept a connection from `client_address`. No data from an unlisted address is parsed."""
        address, senders = client_address[0], self.listener.senders
        if senders and not any(sender.matches_address(address) for sender in senders):
            self.listener.record_rejection(address, "Address not among the senders")
        elif not self._connection_slots.acquire(blocking=False):
            self.listener.record_rejection(address, "Too many connections")
        else:
            return True
        return False

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        """Serve the socket `request`. The TLS handshake runs here, so that a stalled one cannot block the listener."""
        try:
            request.settimeout(CONNECT_TIMEOUT_S)
            if self._handshake_context:
                request = self._handshake_context.wrap_socket(request, server_side=True)
            self._connections[threading.current_thread()] = request
            self.finish_request(request, client_address)
        except OSError as error:
            cause = error.reason if isinstance(error, ssl.SSLError) else type(error).__name__
            self.listener.record_rejection(client_address[0], f"Handshake failed ({cause})")
        finally:
            self._connections.pop(threading.current_thread(), None)
            self._connection_slots.release()
            request.close()

    def shutdown(self) -> None:
        """Abort the transfers in progress. They have not been acknowledged, so the senders still have the objects."""
        super().shutdown()
        for thread, connection in self._connections.copy().items():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            thread.join(CONNECT_TIMEOUT_S)
