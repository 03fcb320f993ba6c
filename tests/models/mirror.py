"""An HTTP server for a repository's files, on loopback."""

import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer


@dataclass(frozen=True)
class Response:
    status: int
    body: bytes
    headers: dict = field(default_factory=dict)


def _read_file(path):
    return Response(200, path.read_bytes()) if path.is_file() else Response(404, b"")


@contextmanager
def serve_mirror(directory, tls=None):
    """Yield a server that logs `requested_paths`, and sends a path's queued `responses` before the file itself."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requested_paths.append(path := self.path.removeprefix("/"))
            queued = server.responses.get(path)
            response = queued.pop(0) if queued else _read_file(directory / path)
            self.send_response(response.status)
            for name, value in ({"Content-Length": str(len(response.body))} | response.headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(response.body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.requested_paths, server.responses = [], {}
        server.address = f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
