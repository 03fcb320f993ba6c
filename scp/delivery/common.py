"""What the transports have in common: the file to send, and the status codes of C-STORE and STOW-RS."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydicom import Dataset, dcmread
from pydicom.uid import UID, ImplicitVRLittleEndian

from dicom_ai.errors import UnusableImageError
from dicom_ai.mammogram.headers.parsing import read_header, restore_stored_bytes
from reports.compress import LOSSLESS_SYNTAXES, compress_image
from reports.sources import is_own_result
from scp.errors import DeliveryError, PeerCause, RejectedError
from scp.network.associations import UNCOMPRESSED_SYNTAXES

# C-STORE statuses (PS3.4 B.2.3, PS3.7 C) and STOW-RS failure reasons (PS3.18 I.2).
PROCESSING_FAILURE = 0x0110

_SUCCESS_STATUSES = (0x0000, 0x0001, 0x0107, 0x0116)
# Result UIDs are hashes of the content, so a duplicate counts as stored. Azure reports a duplicate as B00E. dcm4chee
# returns A770 and A774 for a rejection note that it has already applied.
_DUPLICATE_STATUSES = (0x0111, 0xB00E, 0xA770, 0xA774)

_TRANSIENT_FAILURES = {
    PROCESSING_FAILURE: (PeerCause.BUSY, "processing failure"),
    0x0124: (PeerCause.NOT_ALLOWED, "not authorised"),
    0x0213: (PeerCause.BUSY, "resource limitation"),
    0xA77A: (PeerCause.BUSY, "the study is being deleted there"),  # dcm4chee
    0xB00F: (PeerCause.BUSY, "an earlier try at storing it has not ended"),  # Azure
}
_PERMANENT_FAILURES = {
    0x0117: (PeerCause.OBJECT_REFUSED, "invalid SOP instance"),
    0x0122: (PeerCause.KIND_NOT_ACCEPTED, "SOP class not supported"),
    0xC122: (PeerCause.KIND_NOT_ACCEPTED, "transfer syntax not supported"),
    # dcm4chee reports these permanent failures in the range that the standard reserves for "out of resources".
    0xA771: (PeerCause.OBJECT_REFUSED, "the object has been rejected there"),
    0xA772: (PeerCause.OBJECT_REFUSED, "it does not hold the object to reject"),
    0xA773: (PeerCause.OBJECT_REFUSED, "the object to reject is of another class"),
    0xA775: (PeerCause.OBJECT_REFUSED, "this rejection is not allowed"),
    0xA776: (PeerCause.OBJECT_REFUSED, "the study's retention period has not ended"),
    0xA777: (PeerCause.OBJECT_REFUSED, "the patient id is missing"),
    0xA778: (PeerCause.OBJECT_REFUSED, "it holds this study under another patient id"),
    0xA779: (PeerCause.OBJECT_REFUSED, "it holds other details for this patient"),
    0xA77B: (PeerCause.OBJECT_REFUSED, "it holds this object in another study or series"),
}


@dataclass(frozen=True)
class OutgoingFile:
    """A DICOM file to send, of which only the header has been read."""

    path: Path
    study_uid: str
    sop_uid: str
    sop_class: UID
    syntaxes: tuple[UID, ...]  # the transfer syntaxes to propose, in order of preference

    @classmethod
    def from_path(cls, path: Path, compress: bool) -> Self:
        """Return the outgoing file for `path`. With `compress`, a result image prefers the lossless syntaxes.

        Raises:
            RejectedError: The header is unreadable, or lacks a required UID.
        """
        try:
            header = read_header(path)
        except UnusableImageError as error:
            raise RejectedError(f"{path.name}: {error}") from error
        uids = [header.get(keyword) for keyword in ("StudyInstanceUID", "SOPInstanceUID", "SOPClassUID")]
        if not all(isinstance(uid, str) and 0 < len(uid) <= 64 for uid in uids):
            raise RejectedError(f"{path.name} lacks a Study Instance, SOP Instance or SOP Class UID")
        stored_syntax = header.file_meta.get("TransferSyntaxUID", ImplicitVRLittleEndian)
        # Images from other software are never compressed or decompressed.
        is_result_image = is_own_result(header) and "Rows" in header
        syntaxes: tuple[UID, ...]
        if stored_syntax not in UNCOMPRESSED_SYNTAXES:
            syntaxes = (stored_syntax,)
        elif compress and is_result_image:
            syntaxes = (*LOSSLESS_SYNTAXES, *UNCOMPRESSED_SYNTAXES)
        else:
            syntaxes = (stored_syntax, *UNCOMPRESSED_SYNTAXES)
        return cls(path, header.StudyInstanceUID, header.SOPInstanceUID, header.SOPClassUID, syntaxes)

    def read_dataset(self, syntax: UID) -> Dataset:
        """Return the data set, compressed if `syntax` requires it. pynetdicom converts among uncompressed syntaxes."""
        dataset = dcmread(self.path, force=True)
        if is_own_result(dataset):
            restore_stored_bytes(dataset)
        stored_syntax = dataset.file_meta.setdefault("TransferSyntaxUID", ImplicitVRLittleEndian).value
        return compress_image(dataset, syntax) if syntax != stored_syntax and syntax in LOSSLESS_SYNTAXES else dataset


def classify_store_status(status: int, sop_class: UID, comment: str = "") -> DeliveryError | None:
    """Return the error for the C-STORE `status` of a `sop_class` object, or None if the object was stored.

    Every Bxxx status is a warning, which means that the object was stored. `comment` is the peer's Error Comment.
    """
    if status in _SUCCESS_STATUSES or 0xB000 <= status <= 0xBFFF:
        return None
    return classify_failure_status(status, sop_class, comment)


def classify_failure_status(status: int, sop_class: UID, comment: str = "") -> DeliveryError | None:
    """Return the error for the failure `status` of a `sop_class` object, or None if the peer already has the object."""
    if status in _DUPLICATE_STATUSES:
        return None
    if status in _TRANSIENT_FAILURES or (0xA700 <= status <= 0xA7FF and status not in _PERMANENT_FAILURES):
        cause, description = _TRANSIENT_FAILURES.get(status, (PeerCause.BUSY, "out of resources"))
        message = f"it could not store {sop_class.name} for now (status {status:04X}: {description})"
        return DeliveryError(message, cause, comment=comment)
    cause, description = _PERMANENT_FAILURES.get(status, (PeerCause.OBJECT_REFUSED, _describe_status_range(status)))
    return RejectedError(f"it refused {sop_class.name} (status {status:04X}: {description})", cause, comment=comment)


def _describe_status_range(status: int) -> str:
    if 0xA900 <= status <= 0xA9FF:
        return "the data set does not match its SOP class"
    return "cannot understand" if 0xC000 <= status <= 0xCFFF else "a status of its own"
