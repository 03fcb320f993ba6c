"""Retrieving studies from a PACS with C-GET or C-MOVE. Every failure of the PACS raises DicomAiError."""

import errno
import shutil
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from ipaddress import ip_network
from pathlib import Path

from pydicom import Dataset
from pynetdicom import build_context
from pynetdicom.presentation import PresentationContext

from dicom_ai.errors import DicomAiError
from dicom_ai.io.files import sync_directory
from scp import disk
from scp.errors import PeerCause, UnreachableError
from scp.network.associations import (
    GET_CLASSES,
    MAX_CONTEXTS,
    STUDY_ROOT_GET,
    STUDY_ROOT_MOVE,
    VIEW_CLASSES,
    VIEW_SYNTAXES,
)
from scp.network.listener import Listener
from scp.network.query import (
    REJECTION_NOTE_MODALITIES,
    VIEW_MODALITIES,
    build_identifier,
    connect_to_pacs,
    query_series,
)
from scp.network.store_handler import ReceivedObject, RefusedError, StoreHandler, StoreStatus
from scp.settings import NodeSettings, Pacs, Sender, is_loopback

_RETRIEVE_TIMEOUT_S = 900  # the archive may have to restore a series from tape
_SUCCESS, _MOVE_DESTINATION_UNKNOWN, _SUBOPERATION_WARNING = 0x0000, 0xA801, 0xB000


def retrieve_study(pacs: Pacs, study_uid: str, store_handler: StoreHandler, senders: Sequence[Sender] = ()) -> None:
    """Retrieve the views and rejection notes of `study_uid` from `pacs`, and pass them to `store_handler`.

    With C-MOVE, objects are accepted from `senders` as well as from `pacs`.
    """
    with _listen_for_move(pacs, store_handler, senders):
        _request_study(pacs, study_uid, store_handler)


class StudyDownloader:
    """Retrieves studies one at a time, each into a subdirectory of `output_directory` that appears atomically."""

    def __init__(self, pacs: Pacs, settings: NodeSettings, output_directory: Path) -> None:
        self._pacs, self._senders, self._output_directory = pacs, settings.senders, output_directory
        self._staging_directory = output_directory / ".partial"  # hidden, so that `dicom-ai score` skips it
        self._store_handler = StoreHandler(self._staging_directory, settings.limits, self._stage_object, settings)
        self._expected_study_uid = ""
        self._relevant_paths: set[Path] = set()  # the current study's views, rejection notes and implant images

    @contextmanager
    def open_session(self) -> Iterator[None]:
        """Lock the output directory, delete incomplete downloads, and listen if the PACS is set up for C-MOVE."""
        self._output_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with ExitStack() as stack:
            stack.enter_context(disk.lock_directory(self._output_directory, "pull"))
            shutil.rmtree(self._staging_directory, ignore_errors=True)
            self._staging_directory.mkdir(mode=0o700)
            stack.callback(shutil.rmtree, self._staging_directory, ignore_errors=True)
            stack.enter_context(_listen_for_move(self._pacs, self._store_handler, self._senders))
            yield

    def get_study_directory(self, study_uid: str) -> Path:
        """Return the directory for `study_uid`, which exists only after a complete download."""
        return self._output_directory / disk.to_safe_name(study_uid)

    def download_study(self, study_uid: str, on_retrieved: Callable[[list[Path]], None]) -> None:
        """Retrieve `study_uid`, and call `on_retrieved` with the files that affect its result.

        The study's directory appears only after `on_retrieved` returns, so a rerun after a failure repeats both steps.
        """
        if not disk.is_valid_uid(study_uid):
            raise DicomAiError("its Study Instance UID is malformed")
        staged_study = self._staging_directory / study_uid
        staged_study.mkdir(mode=0o700)
        self._expected_study_uid, self._relevant_paths = study_uid, set()
        try:
            _request_study(self._pacs, study_uid, self._store_handler)
            on_retrieved(sorted(self._relevant_paths))
            sync_directory(staged_study)
            staged_study.rename(self.get_study_directory(study_uid))
        except DicomAiError as error:
            if self._store_handler.is_disk_full():  # a local error, which would also fail every later study
                reason = f"its disk has under {self._store_handler.limits.free_disk_mb} MB free (limits.free_disk_mb)"
                raise OSError(errno.ENOSPC, reason, str(self._output_directory)) from error
            raise
        finally:
            self._expected_study_uid = ""
            shutil.rmtree(staged_study, ignore_errors=True)

    def _stage_object(self, received: ReceivedObject) -> bool:
        if received.study_uid != self._expected_study_uid:
            raise RefusedError(StoreStatus.CANNOT_UNDERSTAND, "this study was not asked for")
        suffix = "dcm" if received.view or received.rejected_uids else "header.dcm"
        path = received.path.replace(self._staging_directory / received.study_uid / f"{received.sop_uid}.{suffix}")
        if received.affects_result or received.rejected_uids:
            self._relevant_paths.add(path)
        return True


@contextmanager
def _listen_for_move(pacs: Pacs, store_handler: StoreHandler, senders: Sequence[Sender]) -> Iterator[None]:
    """Run a storage SCP on `pacs.move_port`. If that is unset, C-GET is used, which needs no listener."""
    if not pacs.move_port:
        yield
        return
    allowed_senders = [*_resolve_senders(pacs), *senders]  # some archives call under a different AE title
    listener = Listener(pacs.own_ae_title, allowed_senders, pacs.tls, store_handler)
    with listener.listen_on("127.0.0.1" if is_loopback(pacs.host) else "", pacs.move_port):
        yield


def _resolve_senders(pacs: Pacs) -> list[Sender]:
    """Return a sender for each IP address of `pacs.host`."""
    try:
        address_infos = socket.getaddrinfo(pacs.host, None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        raise DicomAiError(f"The host name of {pacs} is not known.") from error
    return [Sender(ae_title=pacs.ae_title, address=ip_network(address[0])) for *_, address in address_infos]


def _request_study(pacs: Pacs, study_uid: str, store_handler: StoreHandler) -> None:
    """Send a C-GET or C-MOVE request for each relevant series. `_listen_for_move` must be active."""
    service_class = STUDY_ROOT_MOVE if pacs.move_port else STUDY_ROOT_GET
    contexts = [build_context(service_class), *([] if pacs.move_port else _build_storage_contexts())]
    with connect_to_pacs(pacs, contexts) as association, store_handler.handle_association(association):
        association.dimse_timeout = association.network_timeout = _RETRIEVE_TIMEOUT_S
        if not (series_uids := query_series(association, study_uid, VIEW_MODALITIES)):
            raise DicomAiError("the PACS lists no series in it that could hold a mammogram")
        # An archive that ignores rejection notes still sends the rejected images, so the notes are retrieved too.
        series_uids += query_series(association, study_uid, REJECTION_NOTE_MODALITIES)
        for series_uid in series_uids:
            identifier = build_identifier("SERIES", {"StudyInstanceUID": study_uid, "SeriesInstanceUID": series_uid})
            previous_counts = store_handler.outcome_counts.copy()
            if pacs.move_port:
                *_, (status, _) = association.send_c_move(identifier, pacs.own_ae_title, service_class)
            else:
                *_, (status, _) = association.send_c_get(identifier, service_class)
            _check_final_status(pacs, status, received_count=(store_handler.outcome_counts - previous_counts).total())


def _check_final_status(pacs: Pacs, status: Dataset, received_count: int) -> None:
    """Raise unless `status` (PS3.4 C.4.2.1.5 and C.4.3.1.4) and `received_count` show that every object arrived."""
    ae_title = pacs.own_ae_title
    if "Status" not in status:
        raise DicomAiError("the PACS broke off the retrieval")
    if status.Status == _MOVE_DESTINATION_UNKNOWN:
        raise UnreachableError(f"the PACS does not know {ae_title} as a destination", PeerCause.NOT_ALLOWED)
    # B000 covers both failed sub-operations and those that only ended with a warning.
    has_only_warnings = status.Status == _SUBOPERATION_WARNING and status.get("NumberOfFailedSuboperations") == 0
    if status.Status != _SUCCESS and not has_only_warnings:
        is_move_misrouted = pacs.move_port and not received_count
        hint = f"; check that it sends {ae_title} to port {pacs.move_port}" if is_move_misrouted else ""
        raise DicomAiError(f"the PACS could not send every image (status {status.Status:04X}){hint}")
    if received_count < max(1, status.get("NumberOfCompletedSuboperations") or 0):
        raise DicomAiError(f"the PACS reports success, but the images did not all come to {ae_title} here")


def _build_storage_contexts() -> list[PresentationContext]:
    """Return one context for each class and syntax, so that the PACS can send a view without transcoding it."""
    view_contexts = [build_context(sop_class, syntax) for sop_class in VIEW_CLASSES for syntax in VIEW_SYNTAXES]
    other_classes = [sop_class for sop_class in GET_CLASSES if sop_class not in VIEW_CLASSES]
    remaining_count = MAX_CONTEXTS - len(view_contexts) - 2  # C-FIND and C-GET use one context each
    other_syntaxes = VIEW_SYNTAXES[: remaining_count // len(other_classes)]
    other_contexts = [build_context(sop_class, syntax) for sop_class in other_classes for syntax in other_syntaxes]
    return view_contexts + other_contexts
