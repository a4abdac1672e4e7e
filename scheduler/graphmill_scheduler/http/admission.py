"""What each tenant's requests may take of this process: turns, memory and the interpreter.

A request waits for what it needs, and tenants take turns. Workers wait only for each other, so no
tenant can hold up a heartbeat or a report.
"""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Literal, TypeVar, TypeVarTuple

from graphmill_models import limits
from graphmill_models.errors import Busy

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

Lane = Literal["messages", "blobs"]
TURNS: dict[Lane, int] = {"messages": 256, "blobs": 32}
"""How many of a tenant's requests are served at once. A long poll that sleeps is not one."""
QUEUE_SECONDS = 20.0

OPEN_BYTES = 128 * limits.MIB
"""What a tenant's open requests may hold, whether they are queued, served or asleep."""
_REQUEST_BYTES = 16 * limits.KIB
_AWAITED_JOB_BYTES = 256

SHARED_BYTES = 96 * limits.MIB
"""For decoded messages. A tenant gets half. What does not fit goes one request at a time."""

_TRIFLE_BYTES = 2 * limits.KIB
_WORK_SECONDS, _REST_SECONDS = 0.002, 0.001


class _Memory:
    def __init__(self) -> None:
        self.taken = 0
        self.overflow = asyncio.Lock()


class _Pace:
    """Runs conversions piece by piece on the event loop, with rests between.

    A thread would be worse. It shares the GIL, and the loop and the writer would wait for that
    after each of their system calls and statements.
    """

    def __init__(self) -> None:
        self._lock, self._worked = asyncio.Lock(), 0.0

    async def run(self, piece: Callable[[*Arguments], T], *args: *Arguments) -> T:
        async with self._lock:
            if self._worked > _WORK_SECONDS:
                await asyncio.sleep(max(_REST_SECONDS, self._worked / 4))
                self._worked = 0.0
            start = time.perf_counter()
            try:
                return piece(*args)
            finally:
                self._worked += time.perf_counter() - start


class _Share:
    """One tenant's. Only one of its requests queues for what all share, so tenants alternate."""

    def __init__(self, memory: _Memory, pace: _Pace) -> None:
        self.memory, self.pace = memory, pace
        self.turns = {lane: asyncio.Semaphore(count) for lane, count in TURNS.items()}
        self.for_overflow, self.for_pace = asyncio.Lock(), asyncio.Lock()
        self.open_bytes = self.taken = 0


class Admission:
    def __init__(self) -> None:
        self._memory, self._pace = _Memory(), _Pace()
        self._workers = _Share(_Memory(), self._pace)
        self._tenants: dict[str, _Share] = {}

    def of_worker(self) -> "Claim":
        return Claim(self._workers)

    async def of_tenant(self, tenant: str, lane: Lane, buffered: int) -> "Claim":
        """Waits for a turn. `buffered` is how much of the request's body may be held in memory."""
        if (share := self._tenants.get(tenant)) is None:
            share = self._tenants[tenant] = _Share(self._memory, self._pace)
        if share.open_bytes >= OPEN_BYTES:
            raise Busy(f"the tenant {tenant!r} has too many requests open; repeat this one shortly")
        claim, turns = Claim(share), share.turns[lane]
        claim.hold(_REQUEST_BYTES + buffered)
        try:
            if turns.locked():
                await asyncio.wait_for(turns.acquire(), QUEUE_SECONDS)
            else:
                await turns.acquire()
        except BaseException as error:
            claim.close()
            if isinstance(error, TimeoutError):
                raise Busy(
                    f"the tenant {tenant!r} has {TURNS[lane]} requests for {lane} under way; "
                    "repeat this one shortly"
                ) from None
            raise
        claim.turns = turns
        return claim


class Claim:
    """What one request holds."""

    __slots__ = ("_held", "_overflow", "_share", "_taken", "turns")

    def __init__(self, share: _Share) -> None:
        self._share, self._held, self._taken = share, 0, 0
        self._overflow: ExitStack | None = None
        self.turns: asyncio.Semaphore | None = None

    async def convert(self, size: float, piece: Callable[[*Arguments], T], *args: *Arguments) -> T:
        """Runs a short piece of parsing or rendering, over about `size` bytes."""
        if size <= _TRIFLE_BYTES:
            return piece(*args)
        async with self._share.for_pace:
            return await self._share.pace.run(piece, *args)

    async def pace(self, piece: Callable[[*Arguments], T], *args: *Arguments) -> T:
        """Likewise, for one of many pieces, which add up however small each is."""
        return await self.convert(math.inf, piece, *args)

    async def take(self, size: int) -> None:
        """Waits until the request may use so much more memory."""
        share, memory = self._share, self._share.memory
        if self._overflow:
            return
        if memory.taken + size <= SHARED_BYTES and share.taken + size <= SHARED_BYTES // 2:
            self._add(size)
            return
        # Whoever holds these waits for no memory again, so this cannot deadlock.
        with ExitStack() as locks:
            for lock in (share.for_overflow, memory.overflow):
                await lock.acquire()
                locks.callback(lock.release)
            self._overflow = locks.pop_all()

    def give_back(self) -> None:
        """All that was taken."""
        self._add(-self._taken)
        if self._overflow:
            self._overflow.close()
            self._overflow = None

    def hold(self, size: int) -> None:
        self._share.open_bytes += size - self._held
        self._held = size

    def rest(self, jobs: int = 0, kept: int = 0) -> None:
        """From here on the request only waits, for so many jobs, with `kept` bytes of its body."""
        self.give_back()
        self.hold(_REQUEST_BYTES + jobs * _AWAITED_JOB_BYTES + kept)
        if self.turns:
            self.turns.release()
            self.turns = None

    def close(self) -> None:
        self.rest()
        self.hold(0)

    def _add(self, size: int) -> None:
        self._taken += size
        self._share.taken += size
        self._share.memory.taken += size
