"""HTTP from a hospital network, with its private certificate authority, filtering proxy and rate limits."""

import html
import re
import ssl
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Any

import requests
import truststore
from requests.adapters import HTTPAdapter

DEFAULT_RETRY_DELAY_S = 10.0
MAX_RETRY_DELAY_S = 3600.0  # an incorrect header or clock must not block requests for days

_HTML_START = re.compile(rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?<(!doctype html|!--|html|head|body|meta|script)", re.I)
_HTML_TITLE = re.compile(rb"<title[^>]{0,200}>([^<]*)", re.I)


class _SystemTrustStoreAdapter(HTTPAdapter):
    def init_poolmanager(self, *args: Any, **kwargs: Any) -> None:
        super().init_poolmanager(*args, ssl_context=_create_ssl_context(), **kwargs)

    def proxy_manager_for(self, proxy: str, **kwargs: Any) -> Any:
        return super().proxy_manager_for(proxy, ssl_context=_create_ssl_context(), **kwargs)


def create_session() -> requests.Session:
    """Return a session that trusts the system's certificate store, where a hospital installs its private authority.

    requests adds its bundled public authorities, so a machine without a store can still reach public servers.
    """
    session = requests.Session()
    session.mount("https://", _SystemTrustStoreAdapter())
    return session


def get_retry_delay_s(response: requests.Response) -> float | None:
    """Return the delay that `response` requests before a retry (RFC 6585 4, RFC 9110 10.2.3), or None."""
    if response.status_code not in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE):
        return None
    retry_after = response.headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]*)?", retry_after):
        return min(float(retry_after), MAX_RETRY_DELAY_S)
    if retry_time := _parse_http_date(retry_after):
        server_time = _parse_http_date(response.headers.get("Date", "")) or datetime.now(UTC)
        return min(max((retry_time - server_time).total_seconds(), 0), MAX_RETRY_DELAY_S)
    return DEFAULT_RETRY_DELAY_S if response.status_code == HTTPStatus.TOO_MANY_REQUESTS else None


def describe_html_page(body: bytes) -> str | None:
    """Return a description for an error message if `body` is an HTML page instead of data, and None otherwise."""
    prefix = body[: 1 << 16]
    if not _HTML_START.match(prefix):
        return None
    match = _HTML_TITLE.search(prefix)
    title = " ".join(html.unescape(match[1].decode(errors="replace")).split()) if match else ""
    title = "".join(filter(str.isprintable, title))[:80]
    description = f'a web page ("{title}")' if title else "a web page"
    return f"{description}, such as a proxy's block page or a login page"


def format_http_status(status_code: int) -> str:
    """Return `status_code` with its reason phrase, such as "HTTP 403 Forbidden"."""
    phrase = HTTPStatus(status_code).phrase if status_code in HTTPStatus else ""
    return f"HTTP {status_code} {phrase}".strip()


def _create_ssl_context() -> ssl.SSLContext:
    return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def _parse_http_date(text: str) -> datetime | None:
    try:
        timestamp = parsedate_to_datetime(text)
    except ValueError, OverflowError:
        return None
    return timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)
