"""Sending files by DICOMweb STOW-RS (PS3.18 10.5)."""

import json
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from io import BytesIO
from typing import Any
from xml.etree import ElementTree

import requests
from pydicom.uid import UID

from dicom_ai.io.http import create_session, describe_html_page, format_http_status, get_retry_delay_s
from scp.delivery.common import PROCESSING_FAILURE, OutgoingFile, classify_failure_status
from scp.errors import DeliveryError, PeerCause, RejectedError, UnreachableError
from scp.network.associations import CONNECT_TIMEOUT_S, UNCOMPRESSED_SYNTAXES
from scp.network.internals import IDLE_TIMEOUT_S
from scp.settings import Destination

_SUCCESS_STATUSES = (200, 201, 204)
_PARTIAL_SUCCESS_STATUS = 202  # either a warning or a failure; the body lists the objects that were stored
_OBJECT_ERROR_STATUSES = (400, 409, 413, 415, 422)  # any other error concerns the server or the authorisation
_MAX_RESPONSE_BYTES = 1 << 20

_FAILED_SOP_SEQUENCE, _OTHER_FAILURES_SEQUENCE, _REFERENCED_SOP_SEQUENCE = "00081198", "0008119A", "00081199"
_SOP_INSTANCE_UID, _FAILURE_REASON, _ERROR_COMMENT = "00081155", "00081197", "00000902"

type _Attributes = dict[str, list[Any]]  # values by tag; the values of a sequence are _Attributes


@dataclass(frozen=True)
class _StoreResponse:
    """The parsed response body (PS3.18 10.5.3) for a request with one object."""

    stored_uids: tuple[str, ...] = ()
    failure_reason: int | None = None
    comment: str = ""


def store_files(files: Sequence[OutgoingFile], destination: Destination) -> Iterator[DeliveryError | None]:
    """Send each of `files` to `destination` in a separate request, and yield its error, or None if it was stored."""
    with _create_session(destination) as session:
        for file in files:
            preferred_syntax = file.syntaxes[0]
            error = _post_file(session, destination, file, preferred_syntax)
            # STOW-RS has no negotiation, and servers report an unsupported syntax in different ways. After any error,
            # a file that was compressed for sending is therefore retried uncompressed.
            if error and preferred_syntax not in UNCOMPRESSED_SYNTAXES and UNCOMPRESSED_SYNTAXES[0] in file.syntaxes:
                error = _post_file(session, destination, file, UNCOMPRESSED_SYNTAXES[0])
            yield error


def probe_server(destination: Destination) -> None:
    """Test `destination` by searching for a nonexistent study. A store-only server may respond with 405 or 501."""
    with _create_session(destination) as session:
        status, body = _send_request(session, destination, "GET", params={"StudyInstanceUID": "2.25.0"})
    if status not in (200, 204, 405, 501) or (status == 200 and describe_html_page(body)):
        raise _classify_server_error(status, body)


def _post_file(
    session: requests.Session, destination: Destination, file: OutgoingFile, syntax: UID
) -> DeliveryError | None:
    content = BytesIO()
    file.read_dataset(syntax).save_as(content, enforce_file_format=True)
    boundary = uuid.uuid4().hex
    part = f"--{boundary}\r\nContent-Type: application/dicom\r\n\r\n".encode() + content.getvalue()
    headers = {"Content-Type": f'multipart/related; type="application/dicom"; boundary={boundary}'}
    data = part + f"\r\n--{boundary}--\r\n".encode()
    status, body = _send_request(session, destination, "POST", headers=headers, data=data)
    response = _parse_response(body)
    if response and response.failure_reason:
        return classify_failure_status(response.failure_reason, file.sop_class, response.comment)
    if response and (
        status in _SUCCESS_STATUSES or (status == _PARTIAL_SUCCESS_STATUS and file.sop_uid in response.stored_uids)
    ):
        return None
    if status in _OBJECT_ERROR_STATUSES:
        comment = "" if response or describe_html_page(body) else body.decode(errors="replace")
        return RejectedError(f"it refused {file.sop_class.name} ({_describe_response(status, body)})", comment=comment)
    return _classify_server_error(status, body)


def _classify_server_error(status: int, body: bytes) -> DeliveryError:
    if status in (408, _PARTIAL_SUCCESS_STATUS) or (status >= 500 and status != 501):
        cause, description = PeerCause.BUSY, "it did not store the object"
    elif status == 401:
        cause, description = PeerCause.NOT_ALLOWED, "it does not accept the password or token"
    elif status == 403 and not describe_html_page(body):
        cause, description = PeerCause.NOT_ALLOWED, "it does not allow this user to store"
    else:
        cause, description = PeerCause.WRONG_SERVICE, "its answer is not that of a DICOMweb service"
    return DeliveryError(f"{description} ({_describe_response(status, body)})", cause)


def _describe_response(status: int, body: bytes) -> str:
    page_description = describe_html_page(body)
    return f"{format_http_status(status)}, with {page_description}" if page_description else format_http_status(status)


def _create_session(destination: Destination) -> requests.Session:
    tls = destination.tls
    if tls and tls.trusted:
        session = requests.Session()
        session.verify = str(tls.trusted)  # replaces the system's CA store
    else:
        session = create_session()
    if tls and tls.certificate:
        session.cert = (str(tls.certificate), str(tls.key or tls.certificate))
    session.trust_env = False  # images go only to the configured address, never through a proxy or a redirect
    session.headers["Accept"] = "application/dicom+json"
    if destination.user and destination.password:
        credentials = (destination.user.encode(), destination.password.read_value().encode())
        session.auth = credentials  # type: ignore[assignment]
    if destination.token:
        session.headers["Authorization"] = f"Bearer {destination.token.read_value()}".encode()
    return session


def _send_request(
    session: requests.Session, destination: Destination, method: str, **options: Any
) -> tuple[int, bytes]:
    """Return the HTTP status and body. A connection error or a Retry-After raises, so that no more requests follow."""
    try:
        with session.request(
            method,
            f"{destination.url}/studies",
            timeout=(CONNECT_TIMEOUT_S, IDLE_TIMEOUT_S),
            allow_redirects=False,
            stream=True,
            **options,
        ) as response:
            if (retry_after_s := get_retry_delay_s(response)) is not None:
                message = f"it asks for a pause of {retry_after_s:.0f} s ({format_http_status(response.status_code)})"
                raise DeliveryError(message, PeerCause.BUSY, retry_after_s=retry_after_s)
            body = b""
            for chunk in response.iter_content(1 << 16):
                if len(body := body + chunk) > _MAX_RESPONSE_BYTES:
                    break
            return response.status_code, body
    except requests.exceptions.SSLError as error:
        raise UnreachableError(f"no TLS connection to {destination.url} (check the certificates)") from error
    except requests.RequestException as error:
        raise UnreachableError(f"no answer from {destination.url} ({type(error).__name__})") from error


def _parse_response(body: bytes) -> _StoreResponse | None:
    """Parse `body` as DICOM JSON or native XML, or return None if it is neither. An empty body is an empty data set."""
    body = body.removeprefix(b"\xef\xbb\xbf").strip()
    try:
        attributes = _parse_xml(body) if body.startswith(b"<") else _parse_json(body or b"{}")
        stored_items = attributes.get(_REFERENCED_SOP_SEQUENCE, ())
        stored_uids = tuple(uid for item in stored_items for uid in item.get(_SOP_INSTANCE_UID, ()))
        failures = [*attributes.get(_FAILED_SOP_SEQUENCE, ()), *attributes.get(_OTHER_FAILURES_SEQUENCE, ())]
        if not failures:
            return _StoreResponse(stored_uids)
        reason, *_ = failures[0].get(_FAILURE_REASON) or [PROCESSING_FAILURE]
        return _StoreResponse(stored_uids, int(reason) or PROCESSING_FAILURE, "; ".join(_collect_comments(attributes)))
    except ValueError, TypeError, AttributeError, OverflowError, RecursionError, ElementTree.ParseError:
        return None


def _parse_json(body: bytes) -> _Attributes:
    def parse_item(item: dict[str, Any]) -> _Attributes:
        return {tag.upper(): list(map(parse_value, element.get("Value") or ())) for tag, element in item.items()}

    def parse_value(value: Any) -> Any:
        return parse_item(value) if isinstance(value, dict) and "Alphabetic" not in value else value

    match json.loads(body):
        case [dataset] | dataset:  # some servers wrap the data set in a list
            return parse_item(dataset)


def _parse_xml(body: bytes) -> _Attributes:
    def parse_item(item: ElementTree.Element) -> _Attributes:
        return {element.get("tag", "").upper(): list(map(parse_value, element)) for element in item}

    def parse_value(value: ElementTree.Element) -> Any:
        return parse_item(value) if value.tag.endswith("Item") else (value.text or "").strip()

    if b"<!ENTITY" in body or not (root := ElementTree.fromstring(body)).tag.endswith("NativeDicomModel"):
        raise ValueError("body is not a NativeDicomModel document")
    return parse_item(root)


def _collect_comments(attributes: _Attributes) -> list[str]:
    """Return the Error Comments at any depth, because Azure nests them in a sequence within the failed item."""
    comments = [str(comment) for comment in attributes.get(_ERROR_COMMENT, ())]
    for values in attributes.values():
        comments += [comment for item in values if isinstance(item, dict) for comment in _collect_comments(item)]
    return comments
