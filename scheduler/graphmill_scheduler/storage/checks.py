"""Reading a stored blob to see whether it still has its hash. Nothing here changes anything."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import NamedTuple

from graphmill_models.errors import InvalidInput, Unavailable
from graphmill_scheduler.storage.objects import Objects
from graphmill_scheduler.storage.streams import verified
from graphmill_scheduler.tenants.blobs import Blob

PATIENCE_SECONDS = 20.0
"""How long a request waits for checks. Callers and load balancers wait for 60 s."""

_AT_ONCE = 4
_UNCLAIMED_SECONDS = 60.0


class Damage(NamedTuple):
    reason: str
    certain: bool
    """False if the blob could not be read, which may be the storage's passing fault."""


class Checker:
    def __init__(self, objects: Objects, mark: str) -> None:
        self._objects, self._mark = objects, mark
        self._running: dict[str, asyncio.Task[Damage | None]] = {}

    async def check(self, stored: Sequence[Blob]) -> list[Damage | None]:
        """What is wrong with each, for as many of the first as there is time for.

        A large blob's check may outlast a request. It goes on, and the next request joins it.
        """
        deadline = time.monotonic() + PATIENCE_SECONDS
        found: list[Damage | None] = []
        for start in range(0, len(stored), _AT_ONCE):
            checks = {blob.location: self._start(blob) for blob in stored[start : start + _AT_ONCE]}
            await asyncio.wait(checks.values(), timeout=deadline - time.monotonic())
            for location, check in list(checks.items()):
                if not check.done():
                    break
                self._forget(location, checks.pop(location))
                found.append(check.result())
            if checks:
                for location, check in checks.items():
                    check.add_done_callback(partial(self._expire, location))
                break
        return found

    async def is_marked(self) -> bool:
        """In a wrong or unmounted folder every blob would seem lost."""
        try:
            await self._objects.open(self._mark)
        except FileNotFoundError:
            return False
        except OSError as error:
            raise Unavailable(f"the scheduler cannot read its blob store: {error}") from None
        return True

    async def require_mark(self) -> None:
        if not await self.is_marked():
            raise Unavailable("the scheduler's blob store is not where it was")

    async def read(self, blob: Blob) -> AsyncIterator[bytes]:
        """Its bytes. If they are damaged, `InvalidInput` comes in place of the last piece."""
        size, chunks = await self._objects.open(blob.location)
        if size != blob.size:
            raise InvalidInput(f"{blob.location} has {size} bytes of its {blob.size}")
        try:
            async for piece in verified(chunks, blob.digest):
                yield piece
        except InvalidInput:
            raise InvalidInput(f"the bytes of {blob.location} have changed") from None

    def _start(self, blob: Blob) -> asyncio.Task[Damage | None]:
        if (check := self._running.get(blob.location)) is None:
            check = self._running[blob.location] = asyncio.create_task(self._inspect(blob))
        return check

    def _expire(self, location: str, check: asyncio.Task[Damage | None]) -> None:
        """A verdict that nobody came back for goes stale."""
        check.get_loop().call_later(_UNCLAIMED_SECONDS, self._forget, location, check)

    def _forget(self, location: str, check: asyncio.Task[Damage | None]) -> None:
        if self._running.get(location) is check:
            del self._running[location]

    async def _inspect(self, blob: Blob) -> Damage | None:
        try:
            async for _ in self.read(blob):
                pass
        except InvalidInput as error:
            return Damage(str(error), certain=True)
        except FileNotFoundError:
            return Damage(f"{blob.location} is missing", certain=True)
        except OSError as error:
            return Damage(f"{blob.location} cannot be read: {error}", certain=False)
        return None
