"""Moving blobs in and out of storage, in step with the database's record of them."""

import asyncio
import hashlib
import logging
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress

from graphmill_models import limits, tensors
from graphmill_models.errors import Conflict, InvalidInput, NotFound, Unavailable
from graphmill_models.tensors import Digest, Tensor, Tensors
from graphmill_scheduler.db.effects import Effects
from graphmill_scheduler.pipeline.commits import Commits
from graphmill_scheduler.storage.objects import CHUNK_BYTES, Objects
from graphmill_scheduler.tenants import blobs

log = logging.getLogger(__name__)


def mark(fleet: str) -> str:
    """The location of the empty object that ties the storage to one database."""
    return f"fleet-{fleet}"


class Blobs:
    def __init__(self, commits: Commits, objects: Objects, fleet: str) -> None:
        self._commits, self._objects = commits, objects
        self._mark = mark(fleet)
        self._deletions: set[asyncio.Task[None]] = set()

    async def claim(self) -> None:
        """Marks the storage as this database's.

        In a wrong or unmounted folder every blob would seem lost, and be forgotten for good.
        """
        # In this order: another scheduler marks the storage before it takes any blob.
        used = await self._commits.read(blobs.any_stored)
        if await self._is_marked():
            return
        if used:
            raise Conflict(
                f"the database's blobs are not in {self._objects}. Set GRAPHMILL_BLOBS to where "
                "they are, the same for every scheduler. If they are lost for good, create the "
                f"empty file {self._mark} there"
            )
        try:
            with suppress(FileExistsError):
                await self._objects.write(self._mark, once(b""))
        except OSError as error:
            raise Unavailable(f"cannot write to {self._objects}: {error}") from None

    def on_commit(self, effects: Effects) -> None:
        if effects.garbage:
            task = asyncio.create_task(self._delete(effects.garbage))
            self._deletions.add(task)
            task.add_done_callback(self._deletions.discard)

    async def close(self) -> None:
        await asyncio.gather(*self._deletions)

    async def upload(
        self,
        tenant: str,
        digest: Digest,
        size: int,
        chunks: AsyncIterable[bytes],
        metered: bool = True,
    ) -> None:
        """Nothing is asked of `chunks` until the tenant's quota has room for them."""

        async def write(location: str) -> None:
            await self._objects.write(location, verified(chunks, digest))

        await self.keep(tenant, digest, size, write, metered)

    async def keep(
        self,
        tenant: str,
        digest: Digest,
        size: int,
        write: Callable[[str], Awaitable[None]],
        metered: bool,
    ) -> None:
        """Makes a blob of what `write` leaves at a new location. It must check what it leaves."""
        location = await self._commits.write(blobs.reserve, tenant, digest, size, metered)
        try:
            await write(location)
        except BaseException as error:
            # The object goes first: on a full disk, the database needs the room to forget it.
            await self._delete([location])
            with suppress(Unavailable):
                await self._commits.write(blobs.discard, location)
            if isinstance(error, OSError):
                raise _unavailable("store", error) from None
            raise
        if not await self._commits.write(blobs.confirm, location):
            raise Unavailable(f"the upload of {digest} took over an hour, and was given up")

    async def download(self, tenant: str, digest: Digest) -> tuple[int, AsyncIterator[bytes]]:
        """Its size and its bytes, which the receiver checks against the hash."""
        stored = await self._commits.read(blobs.locate, tenant, digest)
        async with self._reading(stored) as chunks:
            return stored.size, chunks

    async def load(self, tenant: str, digest: Digest, limit: int) -> bytes:
        """A whole blob, checked."""
        stored = await self._commits.read(blobs.locate, tenant, digest)
        if stored.size > limit:
            raise InvalidInput(
                f"expected a blob of at most {limits.size_text(limit)}; "
                f"{digest} has {limits.size_text(stored.size)}"
            )
        async with self._reading(stored) as chunks:
            return b"".join([chunk async for chunk in verified(chunks, digest)])

    async def verify(self, tenant: str, digest: Digest) -> None:
        """Forgets a blob if it is really damaged here, and not only on its way to a worker."""
        with suppress(NotFound, Unavailable):
            stored = await self._commits.read(blobs.locate, tenant, digest)
            async with self._reading(stored) as chunks:
                async for _ in verified(chunks, digest):
                    pass

    async def stow(self, tenant: str, tensor: Tensor, always: bool = False) -> Tensor:
        """The tensor as a job holds it: in a blob, unless it is small."""
        data = tensor.data
        if data is None or not (always or len(data) > limits.INLINE_BYTES):
            return tensor
        digest = await asyncio.to_thread(tensors.digest, data)
        if await self._commits.write(blobs.offer, tenant, [digest]):
            await self.upload(tenant, digest, len(data), once(data))
        return Tensor(tensor.dtype, tensor.shape, blob=digest)

    async def inline(self, tenant: str, held: Tensors, room: int) -> Tensors:
        """The tensors with their data, as far as `room` bytes of blobs go."""
        loaded = dict(held)
        for name, tensor in held.items():
            if tensor.blob and tensor.nbytes <= room:
                room -= tensor.nbytes
                data = await self.load(tenant, tensor.blob, tensor.nbytes)
                loaded[name] = Tensor(tensor.dtype, tensor.shape, data)
        return loaded

    @asynccontextmanager
    async def _reading(self, stored: blobs.Blob) -> AsyncIterator[AsyncIterator[bytes]]:
        """A blob that proves missing or damaged is forgotten, so that uploading it mends it."""
        try:
            size, chunks = await self._objects.open(stored.location)
            if size != stored.size:
                raise InvalidInput(f"expected {stored.size} bytes; got {size}")
            yield chunks
        except (FileNotFoundError, InvalidInput) as error:
            if not await self._is_marked():
                raise Unavailable("the scheduler's blob store is not where it was") from None
            log.warning("the blob %s is damaged: %s", stored.digest, error)
            await self._commits.write(blobs.discard, stored.location)
            raise NotFound(f"the blob {stored.digest} was damaged; upload it again") from None
        except OSError as error:
            raise _unavailable("read", error) from None

    async def _is_marked(self) -> bool:
        try:
            await self._objects.open(self._mark)
        except FileNotFoundError:
            return False
        except OSError as error:
            raise _unavailable("read", error) from None
        return True

    async def _delete(self, locations: Iterable[str]) -> None:
        try:
            await self._objects.delete(locations)
        except OSError as error:
            log.warning("cannot delete a blob that is no longer needed: %s", error)


async def verified(chunks: AsyncIterable[bytes], digest: Digest) -> AsyncIterator[bytes]:
    """The same bytes in large pieces, and then `InvalidInput` if they have another hash."""
    sha256 = hashlib.sha256()
    pieces: list[bytes] = []
    size = 0
    async for chunk in chunks:
        pieces.append(chunk)
        if (size := size + len(chunk)) >= CHUNK_BYTES:
            piece, pieces, size = b"".join(pieces), [], 0
            await asyncio.to_thread(sha256.update, piece)
            yield piece
    sha256.update(piece := b"".join(pieces))
    if sha256.hexdigest() != digest:
        raise InvalidInput(f"expected bytes with the SHA-256 {digest}; got {sha256.hexdigest()}")
    yield piece


async def once(data: bytes) -> AsyncIterator[bytes]:
    yield data


def _unavailable(action: str, error: OSError) -> Unavailable:
    log.warning("cannot %s a blob: %s", action, error)
    return Unavailable(f"the scheduler cannot {action} the blob: {error.strerror or error}")
