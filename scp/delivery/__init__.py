"""Sending files to a destination by C-STORE, STOW-RS or HL7, or into a directory. Sending is idempotent."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydicom.uid import KeyObjectSelectionDocumentStorage

from scp import disk
from scp.delivery import cstore, mllp, stow
from scp.delivery.common import OutgoingFile
from scp.errors import DeliveryError, RejectedError, UnreachableError
from scp.network.associations import RESULT_CLASSES
from scp.settings import Destination


def send_files(paths: Sequence[Path], destination: Destination, calling_ae_title: str = "DICOM_AI") -> None:
    """Send the DICOM files at `paths` to `destination`. A file that it refuses does not stop the others.

    Raises:
        RejectedError: Every failure is permanent.
        DeliveryError: At least one failure is transient, so the delivery should be retried.
    """
    files = [OutgoingFile.from_path(path, destination.compress) for path in paths]
    outcomes: Iterator[DeliveryError | None]
    if destination.folder:
        outcomes = _copy_to_directory(files, destination.folder)
    elif destination.hl7:
        outcomes = mllp.send_reports(files, destination.hl7, destination.tls)
    elif destination.url:
        outcomes = stow.store_files(files, destination)
    else:
        outcomes = cstore.store_files(files, destination.peer, calling_ae_title)
    if errors := [error for error in outcomes if error]:
        raise _combine_errors(errors)


def probe_destination(destination: Destination, calling_ae_title: str) -> None:
    """Raise if `destination` is unreachable or would reject results from `calling_ae_title`. Nothing is stored."""
    if destination.folder:
        destination.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=destination.folder).close()
    elif destination.hl7:
        mllp.probe_receiver(destination.hl7, destination.tls)
    elif destination.url:
        stow.probe_server(destination)
    else:
        sop_classes = {RESULT_CLASSES[kind] for kind in destination.kinds}
        if destination.rejection_notes:
            sop_classes.add(KeyObjectSelectionDocumentStorage)
        cstore.probe_peer(destination.peer, calling_ae_title, sorted(sop_classes))


def _combine_errors(errors: Sequence[DeliveryError]) -> DeliveryError:
    """Return one error for all of `errors`, which is transient if any of them is."""
    message = "; ".join(dict.fromkeys(map(str, errors)))
    comment = "; ".join(dict.fromkeys(error.comment for error in errors if error.comment))
    if transient_errors := [error for error in errors if not isinstance(error, RejectedError)]:
        return DeliveryError(message, transient_errors[0].cause, comment=comment)
    return RejectedError(message, errors[0].cause, comment=comment)


def _copy_to_directory(files: Sequence[OutgoingFile], root: Path) -> Iterator[None]:
    for file in files:
        content = file.path.read_bytes()
        try:
            disk.write_study_file(root, file.study_uid, file.sop_uid, content)
        except OSError as error:
            raise UnreachableError(f"cannot write to {root}: {error.strerror}") from error
        yield None
