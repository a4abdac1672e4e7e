"""HTTP requests, replies and retries as plain data, with no I/O: what every transport shares."""

import logging
import os
import random
import ssl
import time
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode, urlsplit

import msgspec

from graphmill_models import limits, tensors
from graphmill_models.api import blobs
from graphmill_models.api.routes import CLIENT_HEADER, MSGPACK, ReplyT, RequestT, Route
from graphmill_models.errors import (
    Busy,
    Error,
    Failure,
    InvalidInput,
    NotFound,
    Overloaded,
    StorageFull,
    Unauthorized,
    Unavailable,
)
from graphmill_models.ids import check_name
from graphmill_models.logs import redact
from graphmill_models.patterns import in_words
from graphmill_models.tensors import Digest

RETRIED_STATUSES = frozenset({408, 502, 503, 504})
REDIRECT = 307
CONNECT_SECONDS = 5.0
SILENCE_SECONDS = limits.POLL_SECONDS + 30
"""A connection that says nothing for this long is taken for dead, and the request repeated."""

_AVOID_BUCKET_SECONDS = 60.0

log = logging.getLogger("graphmill")


class Outgoing(NamedTuple):
    method: str
    target: str
    """The path and query, below the scheduler's URL."""
    body: bytes | None


class BucketAccess:
    """Whether to move large blobs directly to and from the bucket.

    A firewall may hide the bucket from this box. So after one failure, blobs go through the
    scheduler for a minute, and do not each wait for a timeout.
    """

    def __init__(self) -> None:
        self._closed_until = 0.0

    @property
    def open(self) -> bool:
        return time.monotonic() >= self._closed_until

    def suits_upload(self, size: int) -> bool:
        return limits.DIRECT_BYTES < size <= limits.DIRECT_UPLOAD_BYTES and self.open

    def failed(self, url: str, problem: object) -> None:
        self._closed_until = time.monotonic() + _AVOID_BUCKET_SECONDS
        # The query holds the signature, which must stay out of logs.
        parts = urlsplit(url)
        reason = str(problem).replace(parts.query, "")
        log.warning(
            "cannot use the bucket at %s (%s); going by the scheduler", parts.netloc, reason
        )


def check_url(url: str) -> str:
    """The scheduler's URL, in the form that targets are appended to."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not all("!" <= character <= "~" for character in url):
        raise InvalidInput(f"a scheduler's URL looks like http://HOST:8470; got {redact(url)!r}")
    return url.rstrip("/")


def headers(token: str | None, tenant: str | None = None) -> dict[str, str]:
    """The headers of every call. Blobs replace the `Content-Type`."""
    common = {"Accept": MSGPACK, "Content-Type": MSGPACK, CLIENT_HEADER: "2"}
    if tenant is None:
        tenant = os.environ.get("GRAPHMILL_TENANT") or None
    if tenant is not None:
        common["Graphmill-Tenant"] = check_name("tenant", tenant)
    if not token:
        return common
    if not (token.isascii() and token.isprintable()):
        raise InvalidInput("a token holds only printable ASCII characters")
    return common | {"Authorization": f"Bearer {token}"}


def tls_context() -> ssl.SSLContext:
    """Trusts the authority in `GRAPHMILL_CA_FILE` besides the system's."""
    context = ssl.create_default_context()
    if ca_file := os.environ.get("GRAPHMILL_CA_FILE"):
        try:
            context.load_verify_locations(ca_file)
        except OSError as error:
            raise InvalidInput(
                f"GRAPHMILL_CA_FILE must name a PEM certificate; got {ca_file!r}: {error}"
            ) from None
    return context


def outgoing(
    route: Route[RequestT, Any], request: RequestT, params: Mapping[str, object]
) -> Outgoing:
    path = route.path.format_map({name: quote(str(part), safe="") for name, part in params.items()})
    if route.method != "GET":
        return Outgoing(route.method, path, msgspec.msgpack.encode(request))
    query = urlencode(
        [
            (name, str(item).lower() if isinstance(item, bool) else item)
            for name, value in msgspec.to_builtins(request).items()
            for item in (value if isinstance(value, list | tuple) else [value])
            if item is not None
        ]
    )
    return Outgoing("GET", f"{path}?{query}" if query else path, None)


def blob_target(digest: Digest, tenant: str | None, direct: bool = False) -> str:
    path = blobs.PATH.format(digest=quote(digest, safe=""))
    query = ({"tenant": tenant} if tenant else {}) | ({"direct": "true"} if direct else {})
    return f"{path}?{urlencode(query)}" if query else path


def is_answered(status: int, target: str) -> bool:
    """Success, or the redirect to a bucket that `direct=true` asked for."""
    return status < 300 or (status == REDIRECT and target.endswith("direct=true"))


def reply(route: Route[Any, ReplyT], body: bytes | bytearray) -> ReplyT:
    """The body of an answer whose status was 2xx."""
    try:
        parsed: ReplyT = _decoder(route).decode(body)
    except msgspec.DecodeError as error:
        raise Error(
            f"the answer to {route.method} {route.path} is not what a Graphmill scheduler "
            f"of this version sends: {in_words(error)}"
        ) from None
    return parsed


def refusal(status: int, body: bytes | bytearray, retry_after: str | None = None) -> Error:
    """The error that any other status stands for, whether the scheduler or a proxy sent it."""
    try:
        error = msgspec.msgpack.decode(body, type=Failure).exception()
    except (msgspec.DecodeError, UnicodeDecodeError):
        kind = {401: Unauthorized, 429: Overloaded}.get(status, Error)
        error = kind(f"HTTP {status}: {body[:200].decode(errors='replace')}")
    if status == Busy.http_status and isinstance(error, Unavailable):
        return Busy(str(error))
    if isinstance(error, Overloaded) and retry_after and retry_after.isdecimal():
        error.retry_after = float(retry_after)
    return error


def verified(data: bytearray, digest: Digest) -> bytearray:
    if (found := tensors.digest(memoryview(data))) != digest:
        raise NotFound(f"the blob {digest} is damaged: its bytes have the hash {found}")
    return data


def pauses(patience: float) -> Iterator[float]:
    """The waits between attempts, for `patience` seconds in all.

    A caller also stops once that long has passed since its first failure. Jitter keeps a fleet
    from returning to a restarted scheduler all at once.
    """
    ceiling = 0.02
    while patience > 0:
        pause = min(patience, ceiling * _jitter.uniform(0.5, 1))
        yield pause
        patience -= pause
        ceiling = min(ceiling * 2, 1.0)


def busy_pause() -> float:
    return _jitter.uniform(0.5, 1.5)


def unreachable(url: str, problem: object) -> Unavailable:
    if isinstance(problem, Busy | StorageFull):
        return problem
    return Unavailable(f"the scheduler at {redact(url)} is unavailable: {problem}")


# Not the global generator, which a user's program may have seeded.
_jitter = random.Random()


@cache
def _decoder(route: Route[Any, Any]) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(route.reply)
