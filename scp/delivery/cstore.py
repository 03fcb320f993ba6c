"""Sending files by C-STORE."""

from collections.abc import Iterator, Sequence

from pynetdicom import build_context

from scp.delivery.common import OutgoingFile, classify_store_status
from scp.errors import DeliveryError, PeerCause, RejectedError, UnreachableError
from scp.network.associations import (
    MAX_CONTEXTS,
    UNCOMPRESSED_SYNTAXES,
    VERIFICATION,
    format_class_names,
    open_association,
)
from scp.settings import Peer


def store_files(files: Sequence[OutgoingFile], peer: Peer, calling_ae_title: str) -> Iterator[DeliveryError | None]:
    """Send `files` to `peer`, and yield for each file its error, or None if it was stored."""
    # Each context proposes a single transfer syntax, so that the node chooses among those that the peer accepts.
    proposed_pairs = dict.fromkeys((file.sop_class, syntax) for file in files for syntax in file.syntaxes)
    if len(proposed_pairs) > MAX_CONTEXTS:
        yield from store_files(files[: len(files) // 2], peer, calling_ae_title)
        yield from store_files(files[len(files) // 2 :], peer, calling_ae_title)
        return
    with open_association(peer, calling_ae_title, [build_context(*pair) for pair in proposed_pairs]) as association:
        accepted_pairs = {
            (context.abstract_syntax, context.transfer_syntax[0]) for context in association.accepted_contexts
        }
        for file in files:
            syntax = next((syntax for syntax in file.syntaxes if (file.sop_class, syntax) in accepted_pairs), None)
            if syntax is None:
                message = f"it does not accept {file.sop_class.name} in {file.syntaxes[-1].name}"
                yield RejectedError(message, PeerCause.KIND_NOT_ACCEPTED)
                continue
            dataset = file.read_dataset(syntax)
            response = association.send_c_store(dataset) if association.is_established else None
            if not response:
                raise UnreachableError(f"{peer} broke off the transfer, or did not answer")
            yield classify_store_status(response.Status, file.sop_class, str(response.get("ErrorComment") or ""))


def probe_peer(peer: Peer, calling_ae_title: str, sop_classes: Sequence[str]) -> None:
    """Raise unless `peer` accepts an association from `calling_ae_title` with all of `sop_classes`."""
    contexts = [build_context(sop_class, list(UNCOMPRESSED_SYNTAXES)) for sop_class in (VERIFICATION, *sop_classes)]
    with open_association(peer, calling_ae_title, contexts) as association:
        rejected_contexts = [
            context for context in association.rejected_contexts if context.abstract_syntax != VERIFICATION
        ]
        if rejected_contexts:
            message = f"{peer} does not accept {format_class_names(rejected_contexts)}"
            raise RejectedError(message, PeerCause.KIND_NOT_ACCEPTED)
