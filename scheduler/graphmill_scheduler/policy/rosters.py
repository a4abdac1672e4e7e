"""The active workers, filed so that placement need look only at those that could matter.

A commit places a few tasks. Each can only go to its session's home, to a worker that is near or
warm, or to one of those that will be free soonest. So a commit's cost follows the number of tasks
that it places, and not the size of the fleet.
"""

import math
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from heapq import nsmallest

from msgspec import Struct

from graphmill_scheduler.policy import slices
from graphmill_scheduler.policy.demands import (
    SLOTS,
    Demand,
    Hardware,
    Share,
    Snapshot,
    WorkerLoad,
)
from graphmill_scheduler.policy.slices import Slice

SPARE = 8
"""So many more candidates of each sort than there are tasks, since some will not suit."""


class Lease(Struct, frozen=True):
    session: int
    alone: bool
    due: float
    """When it would end, if it had the device to itself."""
    tenant: str


class Member(Struct, frozen=True):
    worker: str
    hardware: Hardware
    leases: Sequence[Lease] = ()
    residents: frozenset[int] = frozenset()
    slices: Sequence[Slice] = ()
    delay: float = 0.0
    """It counts as this much busier than its leases make it."""

    @property
    def taken(self) -> int:
        return min(SLOTS, sum(SLOTS if lease.alone else 1 for lease in self.leases))

    @property
    def sessions(self) -> frozenset[int]:
        return self.residents.union(lease.session for lease in self.leases)

    @property
    def tenants(self) -> set[str]:
        """Those whose cap it counts against."""
        return set() if self.hardware.dedicated_to else {lease.tenant for lease in self.leases}

    @property
    def rank(self) -> tuple[int, float]:
        """A busy one is filed by when it is due, and an idle one by how much it holds."""
        if self.leases:
            return self.taken, max(lease.due for lease in self.leases) + self.delay
        return 0, math.inf if self.delay else len(self.residents)

    def load(self, now: float) -> WorkerLoad:
        """A task that is overdue is expected to take as long again as it is overdue."""
        free_in = self.delay + sum(abs(lease.due - now) for lease in self.leases)
        running = [lease.session for lease in self.leases]
        claims = tuple(slices.claims(self.slices, running, now))
        return WorkerLoad(
            self.worker, self.hardware, self.taken, free_in, claims, len(self.residents)
        )


Shelf = tuple[Hardware, int, bool]
"""Workers of one kind, with so many slots taken, and either with slices or without."""


class Roster:
    def __init__(self) -> None:
        self.members: dict[str, Member] = {}
        self.capped: set[str] = set()
        """The tenants that had a cap when they were last in a snapshot."""
        self._shelves: dict[Shelf, list[tuple[float, str]]] = defaultdict(list)
        self._holders: dict[int, set[str]] = defaultdict(set)
        self._held: dict[str, set[str]] = defaultdict(set)
        self._ranks: dict[str, tuple[int, float]] = {}

    def put(self, worker: str, member: Member | None) -> None:
        """With None, it is no longer active."""
        before, after = frozenset[int](), member.sessions if member else frozenset[int]()
        if old := self.members.pop(worker, None):
            before, (taken, due) = old.sessions, self._ranks.pop(worker)
            filed = self._shelves[shelf := (old.hardware, taken, bool(old.slices))]
            del filed[bisect_left(filed, (due, worker))]
            if not filed:
                del self._shelves[shelf]
            for tenant in old.tenants:
                self._held[tenant].remove(worker)
        if member:
            taken, due = self._ranks[worker] = member.rank
            insort(self._shelves[member.hardware, taken, bool(member.slices)], (due, worker))
            self.members[worker] = member
            for tenant in member.tenants:
                self._held[tenant].add(worker)
        for session in after - before:
            self._holders[session].add(worker)
        for session in before - after:
            self._holders[session].remove(worker)
            if not self._holders[session]:
                del self._holders[session]

    def kinds(self) -> set[Hardware]:
        return {hardware for hardware, _, _ in self._shelves}

    def kinds_with_room(self) -> set[Hardware]:
        return {hardware for hardware, taken, _ in self._shelves if taken < SLOTS}

    def idle_kinds(self) -> set[Hardware]:
        return {hardware for hardware, taken, _ in self._shelves if not taken}

    def with_room(self, worker: str) -> Hardware | None:
        member = self.members.get(worker)
        return member.hardware if member and member.taken < SLOTS else None

    def is_at_cap(self, tenant: str, max_devices: int | None) -> bool:
        """Whether no shared worker can take its tasks, so that its sessions need not be read."""
        held = self._held[tenant]
        return len(held) >= (max_devices or math.inf) and not any(map(self.with_room, held))

    def snapshot(
        self, demands: Sequence[Demand], shares: Mapping[str, Share], now: float
    ) -> Snapshot:
        residents = {demand.session: self._warmest(demand) for demand in demands}
        chosen = {worker for warm in residents.values() for worker in warm}
        chosen.update(w for d in demands for w in (d.home, d.near) if w and w in self.members)
        chosen.update(self._soonest(sum(demand.tasks for demand in demands), now))
        held = {name: frozenset(self._held[name]) for name, s in shares.items() if s.max_devices}
        chosen.update(*held.values())
        self.capped = self.capped.difference(shares).union(held)
        loads = [self.members[worker].load(now) for worker in sorted(chosen)]
        return Snapshot(demands, loads, shares, residents, held, now)

    def _warmest(self, demand: Demand) -> list[str]:
        holders = self._holders.get(demand.session, ())
        return nsmallest(demand.tasks + SPARE, holders, key=self._ranks.__getitem__)

    def _soonest(self, tasks: int, now: float) -> Iterator[str]:
        """The idle, and those whose tasks are due nearest to now. A full one is only a rival."""
        for (_, taken, _), filed in self._shelves.items():
            count = SPARE + (tasks if taken < SLOTS else 0)
            middle = bisect_left(filed, (now, "")) if taken else 0
            yield from (worker for _, worker in filed[max(0, middle - count) : middle + count])
