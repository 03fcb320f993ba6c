"""Handling C-STORE requests: each object is streamed to a file, validated, and then either fsynced or refused."""

import errno
import hashlib
import logging
import shutil
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path
from typing import BinaryIO, cast

from pydicom import Dataset
from pydicom.filereader import read_partial
from pydicom.uid import UID, DeflatedExplicitVRLittleEndian
from pynetdicom import evt
from pynetdicom.association import Association
from pynetdicom.dsutils import create_file_meta, encode_file_meta

from dicom_ai.errors import UnusableImageError
from dicom_ai.io.files import open_with_permissions
from dicom_ai.mammogram.headers.attributes import get_date, get_term, get_text
from dicom_ai.mammogram.headers.eligibility import classify_view, has_implant, read_rejection
from dicom_ai.mammogram.headers.parsing import END_OF_HEADER, read_header, translate_parse_errors
from dicom_ai.mammogram.views import View
from dicom_ai.settings.reading import ReadingSettings
from reports.sources import is_own_result
from scp import disk, logs
from scp.network.associations import VIEW_CLASSES
from scp.network.internals import StreamingService
from scp.settings import Limits

log = logging.getLogger(__name__)

# The attributes that can change a result, and that an archive may correct without changing the SOP Instance UID.
# Attributes that an archive adds, or changes by transcoding, are excluded. The hashes are stored in the database, so
# changing this list changes the stored format.
_HASHED_KEYWORDS = (
    *("PatientID", "IssuerOfPatientID", "PatientName", "PatientBirthDate", "PatientSex", "PatientAge"),
    *("AccessionNumber", "StudyDate", "SeriesInstanceUID", "AcquisitionDateTime", "AcquisitionDate", "AcquisitionTime"),
    *("PatientOrientation", "Rows", "Columns", "PixelSpacing", "ImagerPixelSpacing"),
    *("PhotometricInterpretation", "PresentationLUTShape", "RescaleSlope", "RescaleIntercept"),
    *("WindowCenter", "WindowWidth", "VOILUTFunction"),
)


class StoreStatus(IntEnum):
    """The statuses of the node's C-STORE responses (PS3.4 B.2.3)."""

    SUCCESS = 0x0000
    OUT_OF_RESOURCES = 0xA700
    CANNOT_UNDERSTAND = 0xC000


class RefusedError(Exception):
    """An object is refused with `status`. `reason` goes to the sender and the log, so it has no patient details."""

    def __init__(self, status: StoreStatus, reason: str, study_uid: str = "") -> None:
        super().__init__(reason)
        self.status, self.study_uid = status, study_uid


@dataclass(frozen=True)
class ReceivedObject:
    """The file of a received DICOM object, and the attributes that the database stores for it."""

    path: Path
    study_uid: str
    sop_uid: str
    sender: str
    view: View | None  # None for an object that the model cannot use, whose file contains only the header
    is_mammography: bool
    checksum: str = ""  # of the file
    header_hash: str = ""  # of the patient, view and presentation attributes; transcoding does not change it
    patient_id: str = ""
    accession_number: str = ""
    study_date: str = ""  # ISO 8601
    has_implant: bool = False
    rejected_uids: frozenset[str] = frozenset()  # for a rejection note, the SOP Instance UIDs that it rejects

    @property
    def affects_result(self) -> bool:
        """Whether the object can change the result of a study of the same patient."""
        return bool(self.view) or self.has_implant


def parse_received_object(
    path: Path, header: Dataset, sender: str, reading_settings: ReadingSettings | None
) -> ReceivedObject:
    """Return the description, without a checksum, of the object with `header` that `sender` stored at `path`.

    Raises:
        UnusableImageError: The Study or SOP Instance UID is missing or malformed.
    """
    study_uid, sop_uid = get_text(header, "StudyInstanceUID"), get_text(header, "SOPInstanceUID")
    if not (disk.is_valid_uid(study_uid) and disk.is_valid_uid(sop_uid)):
        raise UnusableImageError("the Study or SOP Instance UID is missing or malformed")
    view: View | None = None
    with suppress(UnusableImageError):
        view = classify_view(header, reading_settings)
    is_view_class = get_text(header, "SOPClassUID") in VIEW_CLASSES
    is_breast_radiograph = is_view_class and "BREAST" in get_term(header, "BodyPartExamined")
    is_mammography = bool(view) or get_term(header, "Modality") == "MG" or is_breast_radiograph
    is_implant, rejection, study_date = has_implant(header), read_rejection(header), get_date(header, "StudyDate")
    hashed_values = [str(view), is_implant, *(get_text(header, keyword) for keyword in _HASHED_KEYWORDS)]
    return ReceivedObject(
        path=path,
        study_uid=study_uid,
        sop_uid=sop_uid,
        sender=sender,
        view=view,
        is_mammography=is_mammography,
        header_hash=hashlib.sha256(ascii(hashed_values).encode()).hexdigest()[:32],
        # A rejection note copies the patient id of the objects that it rejects, which may be the wrong patient's.
        patient_id="" if rejection else get_text(header, "PatientID"),
        accession_number=get_text(header, "AccessionNumber"),
        study_date=study_date.isoformat() if study_date else "",
        has_implant=is_implant,
        rejected_uids=rejection.instance_uids if rejection else frozenset(),
    )


@dataclass(frozen=True)
class StoreHandler:
    """Writes objects to `directory` and passes each to `on_received`, which returns whether it keeps the file."""

    directory: Path
    limits: Limits
    on_received: Callable[[ReceivedObject], bool]
    reading_settings: ReadingSettings | None = None  # may admit synthetic 2D images, whose pixels are then stored
    on_refusal: Callable[[str, RefusedError], None] = lambda sender, refusal: None
    outcome_counts: Counter[str] = field(default_factory=Counter)

    def get_free_bytes(self) -> int:
        """Return the free space on the disk of `directory`."""
        self.directory.mkdir(mode=0o700, exist_ok=True)  # an operator may have deleted it to free space
        return shutil.disk_usage(self.directory).free

    def is_disk_full(self) -> bool:
        """Return whether the free space is below `limits.free_disk_mb`, which is reserved for results."""
        return self.get_free_bytes() < self.limits.free_disk_mb << 20

    @contextmanager
    def handle_association(self, association: Association) -> Iterator[None]:
        """Handle the C-STORE requests of `association`. The files of interrupted transfers are deleted on exit."""
        pending_sinks: set[_FileSink] = set()

        def open_sink(sop_class: str, sop_uid: str, syntax: str) -> _FileSink:
            sink = _FileSink(self, sop_class, sop_uid, syntax, sender=association.remote["ae_title"])
            pending_sinks.add(sink)
            return sink

        def handle_store(event: evt.Event) -> Dataset:
            sink = cast(_FileSink | None, service.pop_sink(event)) or _FileSink(self, "", "", "", "")
            pending_sinks.discard(sink)
            return self._handle_request(sink, sender=event.assoc.remote["ae_title"])

        association.dimse = service = StreamingService(association, open_sink)
        association.bind(evt.EVT_C_STORE, handle_store)
        try:
            yield
        finally:
            for sink in list(pending_sinks):
                sink.close()
                sink.path.unlink(missing_ok=True)

    def _handle_request(self, sink: _FileSink, sender: str) -> Dataset:
        """Store or refuse the object in `sink`, and return the status data set of the response."""
        response = Dataset()
        response.Status = StoreStatus.SUCCESS.value
        is_stored = False
        try:
            is_stored = self._store_object(sink, sender)
            self.outcome_counts["kept" if is_stored else "passed over"] += 1
        except RefusedError as refusal:
            log.warning("Refused an object from %s: %s", sender, refusal)
            self.outcome_counts["refused"] += 1
            self.on_refusal(sender, refusal)
            response.Status = refusal.status.value
            response.ErrorComment = str(refusal).encode("ascii", "replace").decode().replace("\\", "/")[:64]
        finally:
            if not is_stored:
                sink.path.unlink(missing_ok=True)
        return response

    def _store_object(self, sink: _FileSink, sender: str) -> bool:
        sink.close()
        try:
            if sink.error:
                raise sink.error
            received_object = self._validate_object(sink, sender)
            if received_object is None:
                return False
            path = self.directory / disk.generate_spool_name()
            temp_path, sink.path = sink.path, path
            disk.commit_file(temp_path, path)
            return self.on_received(replace(received_object, path=path, checksum=disk.compute_checksum(path)))
        except (OSError, sqlite3.Error) as error:
            raise RefusedError(
                StoreStatus.OUT_OF_RESOURCES, f"cannot write to the disk: {logs.describe_error(error)}"
            ) from error

    def _validate_object(self, sink: _FileSink, sender: str) -> ReceivedObject | None:
        """Return the object in `sink`, or None if it is to be acknowledged and discarded."""
        try:
            header = read_header(sink.path)
            received_object = parse_received_object(sink.path, header, sender, self.reading_settings)
        except UnusableImageError as error:
            if sink.sop_class in VIEW_CLASSES or not sink.byte_count:
                raise RefusedError(StoreStatus.CANNOT_UNDERSTAND, str(error)) from error
            return None  # it cannot be a view, and a failure status could abort the rest of the study
        if is_own_result(header):
            return None
        if received_object.view and sink.byte_count > sink.max_bytes:
            reason = f"the image is over the limit of {self.limits.object_mb} MB"
            raise RefusedError(StoreStatus.OUT_OF_RESOURCES, reason, received_object.study_uid)
        if not received_object.view and header.file_meta.TransferSyntaxUID != DeflatedExplicitVRLittleEndian:
            _truncate_pixel_data(sink.path)
        return received_object


def _truncate_pixel_data(path: Path) -> None:
    """Truncate the file at `path` after its header, which is enough to report why the object was excluded."""
    with path.open("rb+") as file, translate_parse_errors():
        read_partial(file, lambda tag, _vr, _length: tag >= END_OF_HEADER, defer_size=1024)
        file.truncate()


class _FileSink:
    """Writes one object to a temporary file, up to the size limit. A write error is stored in `error`."""

    def __init__(self, handler: StoreHandler, sop_class: str, sop_uid: str, syntax: str, sender: str) -> None:
        self._handler, self._sop_uid, self._syntax, self._sender = handler, sop_uid, syntax, sender
        self._file: BinaryIO | None = None
        self.path = handler.directory / f".{disk.generate_spool_name()}.partial"
        self.max_bytes = handler.limits.object_mb << 20
        self.byte_count = 0
        self.sop_class = sop_class
        self.error: OSError | None = None

    def write(self, data: bytes) -> None:
        if self.error is None and self.byte_count <= self.max_bytes:
            try:
                (self._file or self._open_file()).write(data)
            except OSError as error:
                self.error = error
        self.byte_count += len(data)

    def _open_file(self) -> BinaryIO:
        if self._handler.is_disk_full():
            raise OSError(errno.ENOSPC, "it is nearly full")
        file_meta = create_file_meta(
            sop_class_uid=UID(self.sop_class), sop_instance_uid=UID(self._sop_uid), transfer_syntax=UID(self._syntax)
        )
        file_meta.SendingApplicationEntityTitle = self._sender  # needed to rebuild the database from the spool
        self._file = open_with_permissions(self.path, "xb")
        self._file.write(bytes(128) + b"DICM" + encode_file_meta(file_meta))
        return self._file

    def close(self) -> None:
        if self._file:
            try:
                self._file.close()
            except OSError as error:
                self.error = error
