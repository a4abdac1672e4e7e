"""uvicorn, set up for many small requests."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import msgspec
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from graphmill_models import limits
from graphmill_models.errors import InvalidInput, Unauthorized
from graphmill_models.settings import SchedulerSettings, is_loopback

KEEP_ALIVE_SECONDS = 75
SHUTDOWN_SECONDS = 3
"""How long uploads and downloads have to finish. Their callers repeat the ones that do not."""

HEAD_BYTES = limits.MIB
UNREAD_SECONDS = 60
"""How long a caller may leave a reply unread."""

_NOT_HTTP = InvalidInput(
    "expected an HTTP/1.1 request, with a URL of at most 64 KiB and headers of at most "
    + limits.size_text(HEAD_BYTES)
)


class Server(uvicorn.Server):
    def __init__(self, settings: SchedulerSettings, app: ASGIApp) -> None:
        config = uvicorn.Config(
            app,
            http=_Connection,
            ws="none",
            interface="asgi3",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
        )
        try:
            config.load()
        except OSError as error:
            raise InvalidInput(
                "GRAPHMILL_TLS_CERT and GRAPHMILL_TLS_KEY must name a PEM certificate and its "
                f"key; got {settings.tls_cert} and {settings.tls_key}: {error}"
            ) from None
        super().__init__(config)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own handlers would raise the signal again, before the last commit is done."""
        yield


def listen(host: str, port: int, loopback_only: bool) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        if loopback_only and not is_loopback(str(address[0])):
            raise Unauthorized(
                f"with no token, a scheduler serves only loopback; got the host {host!r}. "
                "Set GRAPHMILL_TOKEN to a long random secret"
            )
        listener = socket.create_server(address, family=family)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            # Connections inherit it, and it covers a peer that is there but takes no bytes.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNREAD_SECONDS * 1000)
        return listener
    except (OSError, UnicodeError) as error:
        raise InvalidInput(f"cannot listen on {host}, port {port}: {error}") from None


class _WholeReplies:
    """A transport that sends a reply's head with its body. Alone, it wakes the caller in vain."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._loop = transport, asyncio.get_running_loop()
        self._head = b""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        head, self._head = self._head, b""
        if head:
            self._transport.writelines((head, data))
        elif data[:12] == b"HTTP/1.1 200":
            self._head = data
            self._loop.call_soon(self._send_head)  # A stream's body may be long in coming.
        else:
            self._transport.write(data)

    def close(self) -> None:
        self._send_head()
        self._transport.close()

    def _send_head(self) -> None:
        if self._head and not self._transport.is_closing():
            self.write(b"")


class _Connection(HttpToolsProtocol):
    """Limits what a caller can hold with no token.

    The parser would buffer headers and trailers without end, and uvicorn would keep for ever a
    connection that falls silent anywhere but right after a response. uvicorn's other parser, h11,
    does limit headers, but takes 87 µs a request where this takes 18.
    """

    _head_bytes = 0
    """Received since the last end of a head or piece of a body."""
    _closes_at: float | None = None
    """Unless a request's head is complete by then. Bytes that trickle in do not put it off."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(cast(asyncio.Transport, _WholeReplies(transport)))
        self._close_if_silent()

    def data_received(self, data: bytes) -> None:
        if self._head_bytes > HEAD_BYTES:
            self.send_400_response("")
            return
        self._head_bytes += len(data)
        super().data_received(data)
        if self.cycle is None or self.cycle.response_complete:
            self._close_if_silent()

    def on_headers_complete(self) -> None:
        self._head_bytes, self._closes_at = 0, None
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def _close_if_silent(self) -> None:
        self._closes_at = self._closes_at or self.loop.time() + self.timeout_keep_alive
        self.timeout_keep_alive_task = self.loop.call_at(
            self._closes_at, self.timeout_keep_alive_handler
        )

    def send_400_response(self, msg: str) -> None:
        body = msgspec.json.encode(_NOT_HTTP.failure())
        self.transport.write(
            b"HTTP/1.1 400 Bad Request\r\nContent-Type: application/json\r\n"
            b"Content-Length: %d\r\nConnection: close\r\n\r\n%b" % (len(body), body)
        )
        self.transport.close()
