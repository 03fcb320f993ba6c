"""HTTP sessions and responses."""

import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import requests

from dicom_ai.io.http import (
    DEFAULT_RETRY_DELAY_S,
    MAX_RETRY_DELAY_S,
    create_session,
    describe_html_page,
    get_retry_delay_s,
)
from tests.peers import find_program


def test_create_session_trusts_system_certificate_store(tmp_path, monkeypatch):
    command = "req -x509 -newkey rsa:2048 -nodes -subj /CN=own -keyout key -out pem -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([find_program("openssl"), *command.split()], cwd=tmp_path, check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(tmp_path / "pem", tmp_path / "key")

    def get_status(host):
        with create_session() as session:
            session.trust_env = False
            return session.get(f"https://{host}:{server.server_port}").status_code

    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        with pytest.raises(requests.exceptions.SSLError):
            get_status("127.0.0.1")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "pem"))  # OpenSSL's store, which requests ignores by default
        assert get_status("127.0.0.1") == 501
        with pytest.raises(requests.exceptions.SSLError):
            get_status("localhost")
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "headers", "expected"),
    [
        (429, {"Retry-After": " 7"}, 7),
        (429, {}, DEFAULT_RETRY_DELAY_S),
        (429, {"Retry-After": "soon"}, DEFAULT_RETRY_DELAY_S),
        (429, {"Retry-After": "9" * 400}, MAX_RETRY_DELAY_S),
        (503, {"Retry-After": "Fri, 01 Jan 1999 00:02:00 GMT", "Date": "Fri, 01 Jan 1999 00:00:00 GMT"}, 120),
        (503, {"Retry-After": "Fri Jan  1 00:02:00 1999"}, 0),
        (503, {}, None),
        (200, {"Retry-After": "7"}, None),
    ],
)
def test_get_retry_delay_follows_status_and_retry_after_header(status, headers, expected):
    response = requests.Response()
    response.status_code = status
    response.headers.update(headers)
    assert get_retry_delay_s(response) == expected


def test_describe_html_page_quotes_title_and_ignores_other_data():
    page = b'\xef\xbb\xbf\r\n<!-- filter --><HTML><head><TITLE lang="en">\n Access\x07 denied &amp; logged</TITLE>'
    assert '"Access denied & logged"' in describe_html_page(page)
    assert "proxy" in describe_html_page(b"<!DOCTYPE html><p>No")
    for data in (b"", b"\x80\x02<html>", b'{"a": "<html>"}', b'<?xml version="1.0"?><NativeDicomModel/>'):
        assert describe_html_page(data) is None
