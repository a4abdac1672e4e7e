"""gzip and deflate, for requests and for responses."""

import asyncio
import re
import zlib

from graphmill_models import limits
from graphmill_models.errors import InvalidInput
from graphmill_scheduler.http.admission import Claim
from graphmill_scheduler.http.exchanges import HttpError, too_large
from graphmill_scheduler.http.spools import Spool

_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_FASTEST = 1
_PIECE_BYTES = 256 * limits.KIB
_WORTH_COMPRESSING = limits.KIB


async def decompressed(claim: Claim, body: Spool, encoding: str) -> Spool:
    """The limit on a request's size holds for what it expands to."""
    encoding = encoding.lower()
    if encoding in ("", "identity"):
        return body
    if encoding not in _WINDOW_BITS:
        raise HttpError(415, f"Content-Encoding is gzip or deflate; got {encoding!r}")
    stream, plain = zlib.decompressobj(_WINDOW_BITS[encoding]), Spool()
    try:
        async for piece in body.pieces():
            while not stream.eof and (
                expanded := await claim.pace(stream.decompress, piece, _PIECE_BYTES)
            ):
                if plain.size + len(expanded) > limits.REQUEST_BYTES:
                    raise too_large("a decompressed request", limits.REQUEST_BYTES)
                await plain.write(expanded)
                piece = stream.unconsumed_tail
    except zlib.error as error:
        raise InvalidInput(f"the body is not valid {encoding}: {error}") from None
    if not stream.eof:
        raise InvalidInput(f"the body is not valid {encoding}: it ends too early")
    return plain


async def compressed(body: Spool, accepted: str) -> tuple[Spool, dict[str, str]]:
    """The body in the first encoding that the caller accepts, with the header that says so."""
    if body.size >= _WORTH_COMPRESSING:
        for offer in accepted.lower().replace(" ", "").split(","):
            encoding, _, quality = offer.partition(";")
            if encoding in _WINDOW_BITS and not re.fullmatch(r"q=0(\.0*)?", quality):
                stream, smaller = zlib.compressobj(_FASTEST, wbits=_WINDOW_BITS[encoding]), Spool()
                async for piece in body.pieces():
                    # zlib lets go of the GIL.
                    await smaller.write(await asyncio.to_thread(stream.compress, piece))
                await smaller.write(stream.flush())
                return smaller, {"Content-Encoding": encoding}
    return body, {}
