"""Moving blobs in and out of storage, in step with the database's record of them.

A stored blob can rot, so the record alone never turns good bytes away. Whoever offers or uploads a
blob has the stored copy checked first. One that proves damaged is forgotten, and so taken again.
"""

import asyncio
import logging
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import suppress
from operator import attrgetter

from graphmill_models import limits, tensors
from graphmill_models.api.blobs import Missing
from graphmill_models.errors import Conflict, InvalidInput, NotFound, Unavailable
from graphmill_models.tensors import Digest, Tensor, Tensors
from graphmill_scheduler.db.effects import Effects
from graphmill_scheduler.pipeline.commits import Commits
from graphmill_scheduler.storage.checks import Checker
from graphmill_scheduler.storage.objects import Objects, storage_error
from graphmill_scheduler.storage.streams import joined, once, verified
from graphmill_scheduler.tenants import blobs

log = logging.getLogger(__name__)


def mark(fleet: str) -> str:
    """The location of the empty object that ties the storage to one database."""
    return f"fleet-{fleet}"


class Blobs:
    def __init__(self, commits: Commits, objects: Objects, fleet: str) -> None:
        self._commits, self._objects = commits, objects
        self._mark = mark(fleet)
        self.checker = Checker(objects, self._mark)
        self._deletions: set[asyncio.Task[None]] = set()

    async def claim(self) -> None:
        """Marks the storage as this database's.

        In a wrong or unmounted folder every blob would seem lost, and be forgotten for good.
        """
        # In this order: another scheduler marks the storage before it takes any blob.
        used = await self._commits.read(blobs.any_stored)
        if await self.checker.is_marked():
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

    async def offer(self, tenant: str, digests: list[Digest]) -> Missing:
        """Says which to upload, and keeps the others from being collected for an hour."""
        absent = await self._commits.write(blobs.offer, tenant, digests)
        held = await self.check(tenant, list(set(digests) - set(absent)))
        return Missing(sorted(absent + held.digests), held.unchecked)

    async def check(self, tenant: str, digests: list[Digest]) -> Missing:
        """Says which are not proved sound, and forgets those that are proved damaged."""
        stored = await self._commits.read(blobs.find, tenant, digests) if digests else []
        stored.sort(key=attrgetter("digest"))
        sound, checked = await self._find_sound(stored)
        unchecked = [blob.digest for blob in stored[checked:]]
        return Missing(sorted(set(digests) - sound), unchecked)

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
        stored = await self._commits.read(blobs.find, tenant, [digest])
        sound, _ = await self._find_sound(stored)
        doubted = stored[0].location if stored and not sound else None
        location = await self._commits.write(blobs.reserve, tenant, digest, size, metered)
        try:
            await write(location)
        except BaseException as error:
            # The object goes first: on a full disk, the database needs the room to forget it.
            await self._delete([location])
            with suppress(Unavailable):
                await self._commits.write(blobs.discard, location)
            if isinstance(error, OSError):
                raise storage_error("store the blob", error) from None
            raise
        if not await self._commits.write(blobs.confirm, location, doubted):
            raise Unavailable(f"the upload of {digest} took over an hour, and was given up")

    async def download(self, tenant: str, digest: Digest) -> tuple[int, AsyncIterator[bytes]]:
        """Its size and its bytes. Damage raises at once in a small one, and else at the end."""
        stored = await self._commits.read(blobs.locate, tenant, digest)
        pieces = self._read(stored)
        return stored.size, joined(await anext(pieces), pieces)

    async def load(self, tenant: str, digest: Digest, limit: int) -> bytes:
        """A whole blob, checked."""
        stored = await self._commits.read(blobs.locate, tenant, digest)
        if stored.size > limit:
            raise InvalidInput(
                f"expected a blob of at most {limits.size_text(limit)}; "
                f"{digest} has {limits.size_text(stored.size)}"
            )
        return b"".join([piece async for piece in self._read(stored)])

    async def store(
        self, tenant: str, digest: Digest, size: int, chunks: AsyncIterable[bytes]
    ) -> None:
        """Uploads it, unless it is there already."""
        if (await self.offer(tenant, [digest])).digests:
            await self.upload(tenant, digest, size, chunks)

    async def stow(self, tenant: str, tensor: Tensor, always: bool = False) -> Tensor:
        """The tensor as a job holds it: in a blob, unless it is small."""
        data = tensor.data
        if data is None or not (always or len(data) > limits.INLINE_BYTES):
            return tensor
        digest = await asyncio.to_thread(tensors.digest, data)
        await self.store(tenant, digest, len(data), once(data))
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

    async def _find_sound(self, stored: list[blobs.Blob]) -> tuple[set[Digest], int]:
        """The sound ones, and how many of the first there was time to check."""
        found, sound = await self.checker.check(stored), set()
        for blob, damage in zip(stored, found, strict=False):
            if damage is None:
                sound.add(blob.digest)
            elif damage.certain:
                await self._forget(blob, damage.reason)
        return sound, len(found)

    async def _read(self, stored: blobs.Blob) -> AsyncIterator[bytes]:
        try:
            async for piece in self.checker.read(stored):
                yield piece
        except (FileNotFoundError, InvalidInput) as error:
            await self._forget(stored, str(error))
            if await self._commits.read(blobs.find, stored.tenant, [stored.digest]):
                raise Unavailable(f"the blob {stored.digest} has just been replaced") from None
            raise NotFound(f"the blob {stored.digest} was damaged; upload it again") from None
        except OSError as error:
            raise storage_error("read the blob", error) from None

    async def _forget(self, stored: blobs.Blob, reason: str) -> None:
        await self.checker.require_mark()
        log.warning("the blob %s is damaged: %s", stored.digest, reason)
        await self._commits.write(blobs.discard, stored.location)

    async def _delete(self, locations: Iterable[str]) -> None:
        try:
            await self._objects.delete(locations)
        except OSError as error:
            log.warning("cannot delete a blob that is no longer needed: %s", error)
