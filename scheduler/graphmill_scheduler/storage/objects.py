"""Where blobs' bytes are kept. The database says which locations exist, and whose they are."""

import asyncio
import errno
import logging
import os
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from pathlib import Path
from typing import BinaryIO, Literal, Protocol, runtime_checkable

from graphmill_models.errors import InvalidInput, StorageFull, Unavailable
from graphmill_models.logs import redact
from graphmill_scheduler.storage.streams import CHUNK_BYTES

log = logging.getLogger(__name__)

_NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}


class Objects(Protocol):
    """A location is written once. Any failure is an `OSError`, and `str` names the storage."""

    async def write(self, location: str, chunks: AsyncIterable[bytes]) -> None:
        """Durable once it returns. After a failure, the caller deletes the location."""

    async def open(self, location: str) -> tuple[int, AsyncIterator[bytes]]:
        """Its size and its bytes. Raises `FileNotFoundError` if nothing is there."""

    async def delete(self, locations: Iterable[str]) -> None:
        """Passes over those that do not exist."""


@runtime_checkable
class Signing(Objects, Protocol):
    """Storage that clients and workers can use themselves, one location at a time."""

    async def sign(self, method: Literal["GET", "PUT"], location: str, seconds: float) -> str:
        """A URL that lets whoever holds it make that request, any number of times."""

    async def sign_upload(self, location: str, size: int, seconds: float) -> str | None:
        """A URL for a PUT of exactly that size. None if the storage cannot be held to it."""

    async def size(self, location: str) -> int: ...

    async def copy(self, source: str, location: str) -> None:
        """Within the storage. Durable once it returns."""


def storage_error(action: str, error: OSError) -> Unavailable:
    log.warning("cannot %s: %s", action, error)
    kind = StorageFull if error.errno in _NO_ROOM else Unavailable
    return kind(f"the scheduler cannot {action}: {error.strerror or error}")


def open_objects(url: str) -> Objects:
    if folder := folder_of(url):
        return Folder(folder)
    try:
        from graphmill_scheduler.storage.buckets import Bucket
    except ModuleNotFoundError:
        raise InvalidInput("blobs in S3 need Graphmill's extra `s3`") from None
    return Bucket(url)


def folder_of(url: str) -> Path | None:
    """None for a bucket."""
    if url.startswith("s3://"):
        return None
    if "://" in url.removeprefix("file://"):
        raise InvalidInput(f"blobs are kept in a folder or s3://BUCKET/PREFIX; got {redact(url)!r}")
    return Path(url.removeprefix("file://")).expanduser()


class Folder:
    """One file a location. Nothing names it until it is whole, so it is written in place."""

    def __init__(self, root: Path) -> None:
        self._root = root
        root.mkdir(mode=0o700, parents=True, exist_ok=True)

    def __str__(self) -> str:
        return str(self._root)

    async def write(self, location: str, chunks: AsyncIterable[bytes]) -> None:
        path = self._root / location
        with await asyncio.to_thread(_create, path) as file:
            async for chunk in chunks:
                await asyncio.to_thread(file.write, chunk)
            await asyncio.to_thread(_sync, file, path.parent)

    async def open(self, location: str) -> tuple[int, AsyncIterator[bytes]]:
        path = self._root / location
        return (await asyncio.to_thread(path.stat)).st_size, _chunks(path)

    async def delete(self, locations: Iterable[str]) -> None:
        await asyncio.to_thread(_unlink, [self._root / location for location in locations])


def _create(path: Path) -> BinaryIO:
    _make_folder(path.parent)
    return path.open("xb")


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)


def _sync(file: BinaryIO, folder: Path) -> None:
    file.flush()
    os.fsync(file.fileno())
    _sync_folder(folder)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


async def _chunks(path: Path) -> AsyncIterator[bytes]:
    with await asyncio.to_thread(path.open, "rb") as file:
        while chunk := await asyncio.to_thread(file.read, CHUNK_BYTES):
            yield chunk


def _unlink(paths: Iterable[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
