"""Association negotiation: SOP classes, transfer syntaxes, TLS, and requesting an association.

A test compares the conformance statement with the constants in this module.
"""

import socket
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pydicom import uid
from pynetdicom import AE, evt
from pynetdicom.association import Association
from pynetdicom.presentation import PresentationContext

from dicom_ai.errors import DicomAiError
from dicom_ai.mammogram.pixels.decoding import TRANSFER_SYNTAXES
from reports.settings import ResultKind
from scp.errors import PeerCause, RejectedError, UnreachableError
from scp.network.internals import IDLE_TIMEOUT_S, MAX_PDU_BYTES, patch_association
from scp.settings import Peer, Tls

CONNECT_TIMEOUT_S = 10
MAX_CONTEXTS = 128  # per association (PS3.8 9.3.2.2)

VERIFICATION = "1.2.840.10008.1.1"
STUDY_ROOT_FIND = "1.2.840.10008.5.1.4.1.2.2.1"
STUDY_ROOT_MOVE = "1.2.840.10008.5.1.4.1.2.2.2"
STUDY_ROOT_GET = "1.2.840.10008.5.1.4.1.2.2.3"

# The SOP classes that may contain a view for the model. They are accepted only in a syntax that can be decoded.
# Every other storage class, private ones included, is accepted in any syntax, and only its header is stored.
VIEW_CLASSES = (
    uid.DigitalMammographyXRayImageStorageForPresentation,
    uid.ComputedRadiographyImageStorage,
    uid.DigitalXRayImageStorageForPresentation,
)
VIEW_SYNTAXES = tuple(TRANSFER_SYNTAXES)

# C-GET can only retrieve the classes that were proposed: those that occur in mammography series, and rejection notes.
GET_CLASSES = (
    *VIEW_CLASSES,
    uid.DigitalMammographyXRayImageStorageForProcessing,
    uid.DigitalXRayImageStorageForProcessing,
    uid.SecondaryCaptureImageStorage,
    uid.BreastTomosynthesisImageStorage,
    uid.BreastProjectionXRayImageStorageForPresentation,
    uid.BreastProjectionXRayImageStorageForProcessing,
    uid.KeyObjectSelectionDocumentStorage,
)

RESULT_CLASSES = {
    ResultKind.OVERLAY: uid.SecondaryCaptureImageStorage,
    ResultKind.SUMMARY: uid.SecondaryCaptureImageStorage,
    ResultKind.REPORT: uid.ComprehensiveSRStorage,
    ResultKind.CAD: uid.MammographyCADSRStorage,
    ResultKind.PRESENTATION_STATE: uid.GrayscaleSoftcopyPresentationStateStorage,
    ResultKind.HEATMAPS: uid.SecondaryCaptureImageStorage,
}

# Proposed for every uncompressed object. For result images, the lossless compressed syntaxes are proposed first.
UNCOMPRESSED_SYNTAXES = (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian)

_LOSSY_SYNTAXES = {uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLSNearLossless, uid.JPEG2000, uid.HTJ2K}
_REJECTED_TRANSIENT = 2  # PS3.8 9.3.4


def is_storage_class(sop_class: uid.UID) -> bool:
    """Return whether `sop_class` is a storage class. An unknown class is private or new, and is assumed to be one."""
    return not sop_class.keyword or ("Storage" in sop_class.keyword and "Commitment" not in sop_class.keyword)


def select_acceptable_syntaxes(sop_class: str, proposed_syntaxes: Sequence[uid.UID]) -> list[uid.UID]:
    """Return the `proposed_syntaxes` that the node accepts for `sop_class`, best first.

    The sender's order is preserved, except that syntaxes that allow loss come after the lossless ones, so that the
    node never causes a sender to compress a view lossily.
    """
    syntaxes = [syntax for syntax in proposed_syntaxes if syntax in VIEW_SYNTAXES or sop_class not in VIEW_CLASSES]
    return sorted(syntaxes, key=lambda syntax: (syntax not in VIEW_SYNTAXES, syntax in _LOSSY_SYNTAXES))


def format_class_names(contexts: Sequence[PresentationContext]) -> str:
    """Return the distinct SOP class names of `contexts`, separated by commas."""
    return ", ".join(dict.fromkeys(context.abstract_syntax.name for context in contexts if context.abstract_syntax))


def create_server_ssl_context(tls: Tls) -> ssl.SSLContext:
    """Return a server context (TLS 1.2 or later) that requires a client certificate signed by `tls.trusted`."""
    context = _create_ssl_context(ssl.Purpose.CLIENT_AUTH, tls)
    context.verify_mode = ssl.CERT_REQUIRED
    return context


def create_client_ssl_context(tls: Tls) -> ssl.SSLContext:
    """Return a client context (TLS 1.2 or later) for `tls` that verifies the server's certificate and host name."""
    return _create_ssl_context(ssl.Purpose.SERVER_AUTH, tls)


def _create_ssl_context(purpose: ssl.Purpose, tls: Tls) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(purpose, cafile=tls.trusted)
        if tls.certificate:
            context.load_cert_chain(tls.certificate, tls.key, password="")  # a service cannot prompt for a password
    except OSError as error:
        paths = ", ".join(str(path) for path in (tls.certificate, tls.key, tls.trusted) if path)
        raise DicomAiError(
            f"Cannot use the TLS files {paths}: {error}. They must be PEM files, and the key must have no password."
        ) from error
    return context


def create_application_entity(ae_title: str) -> AE:
    """Return an application entity named `ae_title`, with the node's timeouts and maximum PDU size."""
    entity = AE(ae_title)
    entity.maximum_pdu_size = MAX_PDU_BYTES
    entity.connection_timeout = CONNECT_TIMEOUT_S
    entity.network_timeout = entity.dimse_timeout = IDLE_TIMEOUT_S
    return entity


@contextmanager
def open_association(
    peer: Peer, calling_ae_title: str, contexts: Sequence[PresentationContext], **options: Any
) -> Iterator[Association]:
    """Yield an association with `peer` that proposes `contexts`. It is released on exit, or aborted on an exception.

    Raises:
        UnreachableError: The connection failed, or `peer` rejected `calling_ae_title`.
        RejectedError: `peer` accepted none of `contexts`.
    """
    is_connected = False

    def handle_connection_open(event: evt.Event) -> None:
        nonlocal is_connected
        patch_association(event.assoc)
        is_connected = True

    try:
        association = create_application_entity(calling_ae_title).associate(
            peer.host,
            peer.port,
            list(contexts),
            peer.ae_title,
            max_pdu=MAX_PDU_BYTES,
            tls_args=(create_client_ssl_context(peer.tls), peer.host) if peer.tls else None,
            evt_handlers=[(evt.EVT_CONN_OPEN, handle_connection_open)],
            **options,
        )
    except socket.gaierror as error:
        raise UnreachableError(f"the host name of {peer} is not known") from error
    if association.is_rejected and (response := association.acceptor.primitive):
        cause = PeerCause.BUSY if response.result == _REJECTED_TRANSIENT else PeerCause.NOT_ALLOWED
        raise UnreachableError(f"{peer} rejected {calling_ae_title}: {response.reason_str}", cause)
    if association.rejected_contexts and not association.accepted_contexts:
        class_names = format_class_names(association.rejected_contexts)
        raise RejectedError(f"{peer} accepts none of {class_names}", PeerCause.KIND_NOT_ACCEPTED)
    if not association.is_established:
        hint = " (check the certificates and the host name in them)" if peer.tls else ""
        if is_connected:
            raise UnreachableError(f"{peer} gave no answer, and may not allow this address{hint}")
        raise UnreachableError(f"cannot connect to {peer}{hint}")
    try:
        yield association
    except BaseException:
        association.abort()
        raise
    association.release()
