"""A blob's bytes on their way, in pieces, so that memory does not grow with its size."""

import asyncio
import hashlib
from collections.abc import AsyncIterable, AsyncIterator

from graphmill_models import limits
from graphmill_models.errors import InvalidInput
from graphmill_models.tensors import Digest

CHUNK_BYTES = limits.MIB
_HASHED_IN_PLACE = 128 * limits.KIB
"""Hashing more would hold up the event loop for longer than a trip to a thread does."""


async def verified(chunks: AsyncIterable[bytes], digest: Digest) -> AsyncIterator[bytes]:
    """The same bytes in large pieces, but `InvalidInput` for the last if the hash differs."""
    sha256 = hashlib.sha256()
    pieces: list[bytes] = []
    size = 0
    async for chunk in chunks:
        if size >= CHUNK_BYTES and chunk:
            piece, pieces, size = b"".join(pieces), [], 0
            await asyncio.to_thread(sha256.update, piece)
            yield piece
        pieces.append(chunk)
        size += len(chunk)
    piece = b"".join(pieces)
    if size > _HASHED_IN_PLACE:
        await asyncio.to_thread(sha256.update, piece)
    else:
        sha256.update(piece)
    if sha256.hexdigest() != digest:
        raise InvalidInput(f"expected bytes with the SHA-256 {digest}; got {sha256.hexdigest()}")
    yield piece


async def once(data: bytes) -> AsyncIterator[bytes]:
    yield data


async def joined(start: bytes, rest: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    yield start
    async for chunk in rest:
        yield chunk
