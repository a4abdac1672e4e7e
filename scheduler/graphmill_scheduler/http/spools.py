"""A body that waits on disk if it is large, so that a slow or numerous caller costs no memory."""

import asyncio
import os
import tempfile
import weakref
from collections.abc import AsyncIterator, Mapping

from starlette.responses import Response, StreamingResponse

from graphmill_models import limits
from graphmill_scheduler.storage.objects import storage_error

MEMORY_BYTES = 2 * limits.MIB
_BLOCK_BYTES = 256 * limits.KIB


class Spool:
    """Written from start to end, and then read. Its file has no name, and goes when it does."""

    __slots__ = ("__weakref__", "_file", "_on_disk", "_tail", "size")

    def __init__(self) -> None:
        self.size = self._on_disk = 0
        self._file: int | None = None
        self._tail = bytearray()

    async def write(self, data: bytes | memoryview) -> None:
        self.size += len(data)
        if self.size - self._on_disk <= MEMORY_BYTES:
            self._tail += data
            return
        await self._flush(data)

    async def extend(self, other: "Spool") -> None:
        async for piece in other.pieces():
            await self.write(piece)

    async def read(self, start: int = 0, stop: int | None = None) -> bytes:
        stop = self.size if stop is None else stop
        if start >= self._on_disk:
            return bytes(self._tail[start - self._on_disk : stop - self._on_disk])
        if stop > self._on_disk:
            await self._flush(b"")
        assert self._file is not None
        if stop - start < _BLOCK_BYTES:
            # It was only just written, so it is in the page cache.
            return os.pread(self._file, stop - start, start)
        return await asyncio.to_thread(os.pread, self._file, stop - start, start)

    async def pieces(
        self, start: int = 0, stop: int | None = None, size: int = _BLOCK_BYTES
    ) -> AsyncIterator[bytes]:
        stop = self.size if stop is None else stop
        for at in range(start, stop, size):
            yield await self.read(at, min(at + size, stop))

    async def response(self, headers: Mapping[str, str]) -> Response:
        if self._file is None:
            return Response(await self.read(), headers=headers)
        length = {"Content-Length": str(self.size)}
        return StreamingResponse(self.pieces(), headers={**headers, **length})

    async def _flush(self, data: bytes | memoryview) -> None:
        try:
            await asyncio.to_thread(self._append, data)
        except OSError as error:
            raise storage_error("keep a large body in its temporary folder", error) from None
        self._on_disk, self._tail = self.size, bytearray()

    def _append(self, data: bytes | memoryview) -> None:
        if self._file is None:
            with tempfile.TemporaryFile() as file:
                self._file = os.dup(file.fileno())
            weakref.finalize(self, os.close, self._file)
        with open(self._file, "wb", closefd=False) as appended:
            appended.writelines([self._tail, data])
