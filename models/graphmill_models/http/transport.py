"""Calls the scheduler over kept-alive HTTP connections, and rides out its absence.

The pool is a list of idle `http.client` connections, because urllib3's costs too much. Side by
side, a call took 170 µs of CPU here and 290 µs through urllib3, or 430 and 670 µs with 3 ms between
calls. A lone `run` makes two, the submit and the worker's report, and its target is about 3 ms.
"""

import http.client
import math
import os
import socket
import ssl
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from functools import cached_property
from typing import NamedTuple
from urllib.parse import urlsplit

from graphmill_models import limits
from graphmill_models.api import blobs
from graphmill_models.api.routes import ReplyT, RequestT, Route
from graphmill_models.errors import Busy
from graphmill_models.http import exchanges
from graphmill_models.tensors import Digest

_ASK_FIRST_BYTES = limits.MIB
"""A larger upload waits for `100 Continue`, so that a refusal costs no transfer."""

_SEND_BYTES = 4 * limits.MIB
"""A socket's timeout covers a whole `sendall`, so a large body is sent in parts."""

_Body = bytes | memoryview | None


class _Response(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytearray


class Transport:
    """Safe to share among threads, and to use after a fork.

    A request is repeated for `patience` seconds after it first fails, and then raises
    `Unavailable`. `timeout` is how long a connection may stay silent.
    """

    def __init__(
        self,
        url: str,
        token: str | None = None,
        patience: float = 60.0,
        timeout: float = exchanges.SILENCE_SECONDS,
        tenant: str | None = None,
    ) -> None:
        self.url = exchanges.check_url(url)
        self.patience = patience
        self._timeout = timeout
        self._root = urlsplit(self.url).path
        self._headers = exchanges.headers(token, tenant)
        self._idle: list[http.client.HTTPConnection] = []
        self._pid = os.getpid()
        self._bucket = exchanges.BucketAccess()

    def call(
        self, route: Route[RequestT, ReplyT], request: RequestT, /, **params: object
    ) -> ReplyT:
        method, target, body = exchanges.outgoing(route, request, params)
        return exchanges.reply(route, self._request(method, target, self._headers, body).body)

    def upload(self, data: bytes | memoryview, digest: Digest, tenant: str | None = None) -> None:
        view = memoryview(data)
        headers = self._headers | {"Content-Type": "application/octet-stream"}
        body = view.cast("B") if view.nbytes else b""
        if not self._upload_to_bucket(body, digest, tenant):
            self._request("PUT", exchanges.blob_target(digest, tenant), headers, body)

    def download(self, digest: Digest, tenant: str | None = None) -> bytearray:
        def ask(direct: bool) -> _Response:
            target = exchanges.blob_target(digest, tenant, direct)
            return self._request("GET", target, self._headers, None)

        answer = ask(direct=self._bucket.open)
        if answer.status == exchanges.REDIRECT:
            url = answer.headers.get("Location", "")
            answer = self._ask_bucket("GET", url, None) or ask(direct=False)
        return exchanges.verified(answer.body, digest)

    def close(self) -> None:
        """Closes the idle connections. A later call opens another."""
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

    def _upload_to_bucket(
        self, body: bytes | memoryview, digest: Digest, tenant: str | None
    ) -> bool:
        if not self._bucket.suits_upload(len(body)):
            return False
        ticket = self.call(blobs.BEGIN_UPLOAD, blobs.BeginUpload(len(body), tenant), digest=digest)
        if ticket.url is None:
            return False
        # END_UPLOAD follows even if this fails, because it frees the quota that was reserved.
        self._ask_bucket("PUT", ticket.url, body)
        end, state = blobs.EndUpload(ticket.upload, tenant), "checking"
        while state == "checking":
            state = self.call(blobs.END_UPLOAD, end, digest=digest).state
        return state == "stored"

    def _request(
        self, method: str, target: str, headers: Mapping[str, str], body: _Body
    ) -> _Response:
        pauses, deadline = exchanges.pauses(self.patience), math.inf
        while True:
            problem: Exception
            try:
                answer = self._ask_scheduler(method, self._root + target, headers, body)
            except ssl.SSLCertVerificationError as error:
                hint = "set GRAPHMILL_CA_FILE to trust a private authority"
                raise exchanges.unreachable(self.url, f"{error.verify_message} ({hint})") from None
            except (OSError, http.client.HTTPException) as error:
                problem = error
            else:
                if exchanges.is_answered(answer.status, target):
                    return answer
                retry_after = answer.headers.get("Retry-After")
                problem = exchanges.refusal(answer.status, answer.body, retry_after)
                if not (answer.status in exchanges.RETRIED_STATUSES or isinstance(problem, Busy)):
                    raise problem
            deadline = min(deadline, time.monotonic() + self.patience)
            pause = next(pauses, None)
            if pause is None or time.monotonic() >= deadline:
                raise exchanges.unreachable(self.url, problem)
            time.sleep(pause)

    def _ask_scheduler(
        self, method: str, target: str, headers: Mapping[str, str], body: _Body
    ) -> _Response:
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self.close()
        try:
            connection = self._idle.pop()
        except IndexError:
            pass
        else:
            # The other end may have closed it while it was idle, which is no failure.
            with suppress(ConnectionError, ssl.SSLEOFError):
                return self._ask_and_keep(connection, method, target, headers, body)
        return self._ask_and_keep(self._connect(self.url), method, target, headers, body)

    def _ask_and_keep(
        self,
        connection: http.client.HTTPConnection,
        method: str,
        target: str,
        headers: Mapping[str, str],
        body: _Body,
    ) -> _Response:
        try:
            answer = _ask(connection, method, target, headers, body)
        except BaseException:
            connection.close()
            raise
        if connection.sock is not None:
            self._idle.append(connection)
        return answer

    def _ask_bucket(self, method: str, url: str, body: _Body) -> _Response | None:
        """Uses a presigned URL, whose host must never see the token. None if that fails."""
        parts = urlsplit(exchanges.check_url(url))
        try:
            with closing(self._connect(url)) as connection:
                answer = _ask(connection, method, f"{parts.path}?{parts.query}", {}, body)
        except (OSError, http.client.HTTPException) as error:
            self._bucket.failed(url, error)
            return None
        if answer.status >= 300:
            self._bucket.failed(url, f"HTTP {answer.status}")
            return None
        return answer

    def _connect(self, url: str) -> http.client.HTTPConnection:
        parts = urlsplit(url)
        address = parts.netloc.rpartition("@")[2]
        timeout = min(self._timeout, exchanges.CONNECT_SECONDS)
        connection = (
            http.client.HTTPSConnection(address, timeout=timeout, context=self._tls)
            if parts.scheme == "https"
            else http.client.HTTPConnection(address, timeout=timeout)
        )
        connection.connect()
        connection.sock.settimeout(self._timeout)
        return connection

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return exchanges.tls_context()


def _ask(
    connection: http.client.HTTPConnection,
    method: str,
    target: str,
    headers: Mapping[str, str],
    body: _Body,
) -> _Response:
    if body is None or len(body) <= _ASK_FIRST_BYTES:
        connection.request(method, target, body, headers)
    else:
        announcement = {"Content-Length": str(len(body)), "Expect": "100-continue"}
        connection.request(method, target, None, {**headers, **announcement})
        if early := _early_answer(connection.sock):
            connection.close()
            return early
        view = memoryview(body)
        for start in range(0, len(view), _SEND_BYTES):
            connection.send(view[start : start + _SEND_BYTES])
    with connection.getresponse() as response:
        return _Response(response.status, response.headers, _read(response))


def _early_answer(sock: socket.socket) -> _Response | None:
    """The refusal that the server sends in place of `100 Continue`, if it sends one.

    Read by hand, because neither `http.client` nor urllib3 can stop at that status: they skip it,
    and wait for a final answer that the server will not give until it has the body.
    """
    timeout = sock.gettimeout()
    sock.settimeout(exchanges.CONNECT_SECONDS)
    try:
        with sock.makefile("rb") as stream:
            line = stream.readline(200)
            if not line[9:12].isdigit():
                raise http.client.RemoteDisconnected("the connection closed without an answer")
            status, headers = int(line[9:12]), http.client.parse_headers(stream)
            body = stream.read(int(headers.get("Content-Length", 0)))
            return None if status == 100 else _Response(status, headers, bytearray(body))
    except TimeoutError:
        # A proxy may ignore `Expect`, and wait for the body.
        return None
    finally:
        sock.settimeout(timeout)


def _read(response: http.client.HTTPResponse) -> bytearray:
    if response.length is None:
        return bytearray(response.read())
    body = bytearray(response.length)
    if body and response.readinto(body) < len(body):
        raise ConnectionResetError("the connection closed in the middle of an answer")
    return body
