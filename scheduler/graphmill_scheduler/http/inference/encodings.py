"""gzip and deflate, for requests and for responses."""

import asyncio
import re
import zlib

from graphmill_models import limits
from graphmill_models.errors import InvalidInput
from graphmill_scheduler.http.exchanges import HttpError, too_large

_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_FASTEST = 1
_WORTH_COMPRESSING = limits.KIB


def decompressed(body: bytes, encoding: str) -> bytes:
    """The limit on a request's size holds for what it expands to."""
    encoding = encoding.lower()
    if encoding in ("", "identity"):
        return body
    if encoding not in _WINDOW_BITS:
        raise HttpError(415, f"Content-Encoding is gzip or deflate; got {encoding!r}")
    stream = zlib.decompressobj(_WINDOW_BITS[encoding])
    try:
        body = stream.decompress(body, limits.REQUEST_BYTES + 1)
    except zlib.error as error:
        raise InvalidInput(f"the body is not valid {encoding}: {error}") from None
    if len(body) > limits.REQUEST_BYTES:
        raise too_large("a decompressed request", limits.REQUEST_BYTES)
    if not stream.eof:
        raise InvalidInput(f"the body is not valid {encoding}: it ends too early")
    return body


async def compressed(body: bytes, accepted: str) -> tuple[bytes, dict[str, str]]:
    """The body in the first encoding that the caller accepts, with the header that says so."""
    if len(body) >= _WORTH_COMPRESSING:
        for offer in accepted.lower().replace(" ", "").split(","):
            encoding, _, quality = offer.partition(";")
            if encoding in _WINDOW_BITS and not re.fullmatch(r"q=0(\.0*)?", quality):
                body = await asyncio.to_thread(
                    zlib.compress, body, _FASTEST, _WINDOW_BITS[encoding]
                )
                return body, {"Content-Encoding": encoding}
    return body, {}
