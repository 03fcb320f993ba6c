"""Errors in the communication with a peer. This module has no heavy imports."""

from enum import StrEnum

from dicom_ai.errors import DicomAiError

_MAX_COMMENT_LENGTH = 300


class PeerCause(StrEnum):
    """The cause of a peer error, which selects the remediation steps. The values are stored in the database."""

    UNREACHABLE = "unreachable"
    NOT_ALLOWED = "not allowed"
    BUSY = "busy"
    WRONG_SERVICE = "wrong service"
    KIND_NOT_ACCEPTED = "kind not accepted"
    OBJECT_REFUSED = "object refused"


class DeliveryError(DicomAiError):
    """A transient error: the delivery is retried, after at least `retry_after_s` seconds.

    `message` contains no patient details. `comment` is the peer's error text, which may contain them, so it must not
    appear in logs or on the status page.
    """

    def __init__(self, message: str, cause: PeerCause, *, comment: str = "", retry_after_s: float = 0) -> None:
        super().__init__(message)
        self.cause = cause
        self.comment = "".join(filter(str.isprintable, " ".join(comment.split())))[:_MAX_COMMENT_LENGTH]
        self.retry_after_s = retry_after_s

    def format_with_comment(self) -> str:
        """Return the message followed by the peer's comment, for terminal output only."""
        return f'{self}. It said: "{self.comment}"' if self.comment else str(self)


class RejectedError(DeliveryError):
    """A permanent error: the destination rejects an object, and a retry would not help."""

    def __init__(self, message: str, cause: PeerCause = PeerCause.OBJECT_REFUSED, *, comment: str = "") -> None:
        super().__init__(message, cause, comment=comment)


class UnreachableError(DeliveryError):
    """The connection to the peer could not be established, or was lost."""

    def __init__(self, message: str, cause: PeerCause = PeerCause.UNREACHABLE) -> None:
        super().__init__(message, cause)
