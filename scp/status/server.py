"""The read-only HTTP server for the status pages, /healthz and /metrics. This module has no heavy imports.

The server listens on loopback, which every user of the machine can reach, and the pages reveal who had an exam and
when. The pages therefore require an access key in their URL, which is stored in the data directory, where only the
node's user can read it. /healthz and /metrics require no key.
"""

import logging
import re
import secrets
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl

from prometheus_client import CONTENT_TYPE_LATEST

from dicom_ai.errors import DicomAiError
from dicom_ai.io.files import write_atomic
from scp import logs
from scp.database.rows import StudyGroup

if TYPE_CHECKING:
    from scp.status.pages import PageRenderer

log = logging.getLogger(__name__)

_URL_FILE_NAME = "status_page.url"
_URL_PATTERN = re.compile(r"http://127\.0\.0\.1:[0-9]+/(?P<key>[0-9a-f]{32})/")
# Checking the Host header defeats DNS rebinding. Any port is allowed, because the page is often opened through an SSH
# tunnel.
_ALLOWED_HOST_PATTERN = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
}
_PLAIN_TEXT = "text/plain; charset=utf-8"
_MAX_FORM_BYTES = 4096


def read_page_url(data_dir: Path) -> str | None:
    """Return the status page's URL as stored in `data_dir`, or None if the file is missing or invalid."""
    try:
        url = (data_dir / _URL_FILE_NAME).read_text(errors="replace").strip()
    except FileNotFoundError:
        return None
    return url if _URL_PATTERN.fullmatch(url) else None


def get_access_key(data_dir: Path) -> str:
    """Return the access key stored in `data_dir`, so that bookmarks survive a restart, or else a new random key."""
    match = _URL_PATTERN.fullmatch(read_page_url(data_dir) or "")
    return match["key"] if match else secrets.token_hex(16)


def write_page_url(data_dir: Path, port: int, access_key: str) -> None:
    """Store the URL for `port` and `access_key` in `data_dir`.

    An unchanged URL is not rewritten, so that the node can start on a full disk.
    """
    url = f"http://127.0.0.1:{port}/{access_key}/"
    if url != read_page_url(data_dir):
        write_atomic(data_dir / _URL_FILE_NAME, f"{url}\n".encode())


@contextmanager
def serve_status_pages(renderer: PageRenderer) -> Iterator[int]:
    """Serve the pages of `renderer` in a background thread, and yield the bound port."""
    try:
        server = _StatusServer(renderer)
    except OSError as error:
        raise DicomAiError(
            f"Cannot serve the status page on port {renderer.settings.status_port}: {error.strerror}. "
            "Choose another with status_port in the settings, or `status_port`."
        ) from error
    with server:
        threading.Thread(target=server.serve_forever, args=[0.1], name="status page", daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@dataclass(frozen=True)
class _Response:
    body: str
    status: HTTPStatus = HTTPStatus.OK
    content_type: str = "text/html; charset=utf-8"
    location: str | None = None


class _StatusServer(ThreadingHTTPServer):
    def __init__(self, renderer: PageRenderer) -> None:
        self.renderer = renderer
        super().__init__(("127.0.0.1", renderer.settings.status_port), _RequestHandler)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Log the current exception without its message, which may quote `request`."""
        if (error := sys.exception()) and not isinstance(error, ConnectionError):
            log.error("Status page error: %s", logs.describe_error(error))


class _RequestHandler(BaseHTTPRequestHandler):
    server: _StatusServer
    timeout = 10

    def do_GET(self) -> None:
        self._handle_request(self._route_get)

    def do_POST(self) -> None:
        self._handle_request(self._route_post)

    def log_message(self, format: str, *args: Any) -> None:
        """Discard `format` and `args`, because a request contains the access key and may contain a patient id."""

    def _route_get(self) -> _Response:
        renderer, (path, _, query) = self.server.renderer, self.path.partition("?")
        match path.strip("/").split("/"):
            case ["metrics"]:
                return _Response(renderer.render_metrics(), content_type=CONTENT_TYPE_LATEST)
            case ["healthz"]:
                return _build_health_response(renderer)
            case [access_key, *segments] if _is_access_key_valid(renderer, access_key):
                return _build_page_response(renderer, segments, dict(parse_qsl(query)))
        return _build_forbidden_response(renderer)

    def _route_post(self) -> _Response:
        content_length = _parse_integer(self.headers.get("Content-Length"))
        if content_length is None or content_length > _MAX_FORM_BYTES:
            message = f"A search needs a Content-Length of at most {_MAX_FORM_BYTES}.\n"
            return _Response(message, HTTPStatus.BAD_REQUEST, _PLAIN_TEXT)
        form = dict(parse_qsl(self.rfile.read(content_length).decode(errors="replace")))
        renderer, (access_key, *segments) = self.server.renderer, self.path.strip("/").split("/")
        if not _is_access_key_valid(renderer, access_key):
            return _build_forbidden_response(renderer)
        if segments != ["search"]:
            return _Response("The page is read-only.\n", HTTPStatus.METHOD_NOT_ALLOWED, _PLAIN_TEXT)
        page_or_study = renderer.search_studies(form.get("name", ""))
        if isinstance(page_or_study, str):
            return _Response(page_or_study)
        return _Response("", HTTPStatus.SEE_OTHER, location=f"/{renderer.access_key}/studies/{page_or_study.id}")

    def _handle_request(self, route_request: Callable[[], _Response]) -> None:
        try:
            if _ALLOWED_HOST_PATTERN.fullmatch(self.headers.get("Host", "")):
                response = route_request()
            else:
                response = _Response("Ask for localhost.\n", HTTPStatus.MISDIRECTED_REQUEST, _PLAIN_TEXT)
        except Exception as error:  # such as a corrupt database, which is when an operator most needs a response
            log.error("Status page error: %s", cause := logs.describe_error(error))
            message = f"This page cannot be shown: {cause}.\n"
            response = _Response(message, HTTPStatus.INTERNAL_SERVER_ERROR, _PLAIN_TEXT)
        body = response.body.encode(errors="replace")
        self.send_response(response.status)
        headers = {
            "Content-Type": response.content_type,
            "Content-Length": str(len(body)),
            "Location": response.location,
        }
        for name, value in (_SECURITY_HEADERS | headers).items():
            if value:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


def _is_access_key_valid(renderer: PageRenderer, access_key: str) -> bool:
    return secrets.compare_digest(access_key.encode(errors="replace"), renderer.access_key.encode())


def _build_forbidden_response(renderer: PageRenderer) -> _Response:
    command = renderer.guide.status_command
    message = f"This page opens only from its link. To see that, run as the node's user: {command}\n"
    return _Response(message, HTTPStatus.FORBIDDEN, _PLAIN_TEXT)


def _build_health_response(renderer: PageRenderer) -> _Response:
    messages = [issue.message for issue in renderer.get_health().issues]
    status = HTTPStatus.SERVICE_UNAVAILABLE if messages else HTTPStatus.OK
    return _Response("".join(f"{line}\n" for line in messages or ["ok"]), status, _PLAIN_TEXT)


def _build_page_response(renderer: PageRenderer, segments: list[str], query: dict[str, str]) -> _Response:
    after = _parse_integer(query.get("after"))
    match segments:
        case []:
            return _Response(renderer.render_overview())
        case ["studies"]:
            group = next((group for group in StudyGroup if group == query.get("show")), None)
            return _Response(renderer.render_study_list(group, query.get("sender"), after))
        case ["studies", text] if (study_id := _parse_integer(text)) and (
            study := renderer.records.get_study(study_id)
        ):
            return _Response(renderer.render_study(study))
        case ["refusals"]:
            return _Response(renderer.render_refusals(after))
        case ["search"]:
            return _Response("", HTTPStatus.SEE_OTHER, location=f"/{renderer.access_key}/")
    return _Response(renderer.render_not_found(), HTTPStatus.NOT_FOUND)


def _parse_integer(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch(r"[0-9]{1,15}", text) else None
