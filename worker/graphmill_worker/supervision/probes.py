"""A supervisor's `/healthz` and `/readyz`, for an orchestrator.

A worker's token cannot list the workers, and a probe should not depend on the scheduler anyway.
"""

import json
import socket
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from graphmill_models.errors import InvalidInput


def serve(host: str, port: int, why_unready: Callable[[], str | None]) -> None:
    """Answers in the background, until the process ends."""

    class Probe(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            if self.path == "/healthz":
                self._reply(200, live=True)
            elif self.path != "/readyz":
                self._reply(404, error="a worker answers only /healthz and /readyz")
            elif reason := why_unready():
                self._reply(503, error=reason)
            else:
                self._reply(200, ready=True)

        def _reply(self, status: int, **body: object) -> None:
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, format: str, *args: object) -> None:
            """A probe comes every few seconds."""

    # Not `HTTPServer`, whose start waits for a reverse look-up of its own address.
    class Server(ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = daemon_threads = True

        def handle_error(self, *_: object) -> None:
            """A prober may hang up as soon as it has the status."""

    try:
        server = Server((host, port), Probe)
    except (OSError, UnicodeError) as error:
        raise InvalidInput(f"cannot answer probes on {host}, port {port}: {error}") from None
    threading.Thread(target=server.serve_forever, name="probes", daemon=True).start()
