"""Which session's next task goes to which worker.

Tenants take turns by their weighted device time. Within a tenant, the most urgent session goes
first, and equally urgent ones take turns. A task goes where it is expected to start soonest.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from graphmill_scheduler.policy import slices
from graphmill_scheduler.policy.slices import Claim

KeyT = TypeVar("KeyT")

SLOTS = 2
LOAD_SECONDS = 0.05
LOAD_BYTES_PER_SECOND = 500e6

STUCK_SECONDS = 2.5
"""No task is put behind another that will outlast a rival worker's queue by this much."""


class Demand(Struct, frozen=True, omit_defaults=True):
    """What a session could lease now."""

    session: int
    tenant: str
    priority: int = 0
    served: int = 0
    tasks: int = 1
    seconds: float = 1.0
    """Expected of each task."""
    device: str = "any"
    memory: int = 0
    home: str | None = None
    """The only worker that may serve it."""
    near: str | None = None
    """The worker that ran what it follows in a chain or a stream."""
    alone: bool = False
    """Its jobs are under suspicion, and need a worker to themselves."""
    confined: bool = False
    """Its tenant is."""

    @property
    def pool(self) -> str:
        """Names the workers that could serve it, if they have the memory."""
        return self.home or (f"{self.tenant}/{self.device}" if self.confined else self.device)

    @property
    def claim(self) -> Claim:
        return Claim(self.session, self.tenant, self.priority, self.memory)


def may_serve(dedicated_to: str | None, tenant: str, confined: bool) -> bool:
    """A dedicated worker serves its own tenant, and a shared one any that is not confined."""
    return dedicated_to == tenant if dedicated_to else not confined


class Hardware(Struct, frozen=True):
    device: str
    arch: str
    memory: int
    dedicated_to: str | None = None

    @property
    def devices(self) -> tuple[str, ...]:
        """The values of a session's `device` that allow it."""
        return ("any", self.device.partition(":")[0], self.arch)

    @property
    def pools(self) -> list[str]:
        own = [f"{self.dedicated_to}/{device}" for device in self.devices if self.dedicated_to]
        return [*self.devices, *own]

    def matches(self, device: str) -> bool:
        return device in self.devices

    def fits(self, demand: Demand) -> bool:
        allowed = may_serve(self.dedicated_to, demand.tenant, demand.confined)
        return allowed and self.matches(demand.device) and demand.memory <= self.memory


class WorkerLoad(Struct):
    """A worker that takes tasks, and how busy it is."""

    worker: str
    hardware: Hardware
    tasks: int = 0
    free_in: float = 0.0
    """Seconds until it is expected to have finished them."""
    claims: tuple[Claim, ...] = ()
    """Of the large sessions that are using it, or are next to."""

    def admits(self, demand: Demand) -> bool:
        return not self.claims or slices.admits(self.claims, demand.claim, self.hardware.memory)


class Share(Struct, frozen=True):
    used: float
    weight: float
    debt: float = 0.0
    """Its last task killed a worker. So its next waits for others' turns, and runs alone."""
    served: int = 0
    """Orders tenants by when they last had a lease, or killed a worker."""


class Snapshot(Struct, frozen=True):
    demands: Sequence[Demand]
    loads: Sequence[WorkerLoad]
    shares: Mapping[str, Share]
    residents: Mapping[int, Collection[str]]
    """The workers that hold each session's variables."""


class Assignment(Struct, frozen=True):
    demand: Demand
    worker: str


def place(snapshot: Snapshot) -> list[Assignment]:
    fleet = _Fleet(snapshot)
    queues: dict[str, list[tuple[int, int, int, int, Demand]]] = defaultdict(list)
    for d in snapshot.demands:
        if snapshot.shares[d.tenant].debt:
            d = replace(d, alone=True, tasks=1)
        queues[d.tenant].append((-d.priority, 0, d.served, d.session, d))
    for queue in queues.values():
        heapq.heapify(queue)
    waiting = {name: snapshot.shares[name] for name in queues}
    turns = sorted((_turn(share, waiting.values()), name) for name, share in waiting.items())

    assignments = []
    while turns and fleet.room:
        used, tenant = heapq.heappop(turns)
        queue = queues[tenant]
        urgency, given, served, session, demand = heapq.heappop(queue)
        if worker := fleet.assign(demand, remaining=demand.tasks - given):
            assignments.append(Assignment(demand, worker))
            used += demand.seconds / snapshot.shares[tenant].weight
            if given + 1 < demand.tasks:
                heapq.heappush(queue, (urgency, given + 1, served, session, demand))
        if queue:
            heapq.heappush(turns, (used, tenant))
    return assignments


def _turn(share: Share, waiting: Collection[Share]) -> float:
    """However much a killer is owed, those who have waited through its restart go before it."""
    if not share.debt:
        return share.used
    held_up = (other for other in waiting if other.served < share.served)
    behind = (math.nextafter(other.used + other.debt, math.inf) for other in held_up)
    return max([share.used + share.debt, *behind])


def load_seconds(demand: Demand) -> float:
    return LOAD_SECONDS + demand.memory / LOAD_BYTES_PER_SECOND


class _Fleet:
    """The workers as their slots fill. Each kind of hardware has a heap of those with room."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._loads = {load.worker: replace(load) for load in snapshot.loads}
        self._residents = snapshot.residents
        self._warm: dict[int, list[tuple[float, int, str]]] = {}
        self._open: dict[Hardware, list[tuple[float, int, str]]] = defaultdict(list)
        self._soonest_full: dict[Hardware, float] = {}
        self._soonest_warm_full: dict[int, float] = {}
        for load in self._loads.values():
            self._file(load)
        self.room = sum(max(0, SLOTS - load.tasks) for load in self._loads.values())

    def assign(self, demand: Demand, remaining: int) -> str | None:
        """Gives the demand a slot, or None if it should wait."""
        if (best := self._choose(demand, remaining)) is None:
            return None
        load = best if best.admits(demand) else self._outside_slices(demand)
        # One that must wait claims its room too, or later arrivals could keep it out for ever.
        _claim_room(load or best, demand)
        if load is None:
            return None
        # A suspect waits for an empty worker, and keeps others from refilling it meanwhile.
        granted = not (demand.alone and load.tasks)
        taken = SLOTS - load.tasks if demand.alone else 1
        self.room -= taken
        load.tasks += taken
        load.free_in += demand.seconds
        self._file(load)
        self._file_warm(demand.session, load)
        return load.worker if granted else None

    def _choose(self, demand: Demand, remaining: int) -> WorkerLoad | None:
        if demand.home is not None:
            home = self._loads.get(demand.home)
            return home if home and home.tasks < SLOTS else None
        loading = load_seconds(demand)
        pools = [hardware for hardware in self._open if hardware.fits(demand)]
        soonest = filter(None, (self._first(self._open[hardware]) for hardware in pools))
        options = [(load.free_in + loading, load) for load in soonest]
        if warm := self._first_warm(demand):
            options.append((warm.free_in, warm))
        near = self._loads.get(demand.near or "")
        if near and near.tasks < SLOTS and near.hardware.fits(demand):
            options.append((near.free_in - LOAD_SECONDS, near))
        if not options:
            return None
        start, load = min(options, key=lambda option: option[0])

        never = float("inf")
        any_full = min((self._soonest_full.get(h, never) for h in pools), default=never)
        rival = min(self._soonest_warm_full.get(demand.session, never), any_full + loading)
        backlog = (remaining - 1) * demand.seconds
        stuck = load.tasks and rival + STUCK_SECONDS < load.free_in
        return None if stuck or rival + backlog < start else load

    def _outside_slices(self, demand: Demand) -> WorkerLoad | None:
        if demand.home is not None:
            return None
        free = (load for load in self._loads.values() if load.tasks < SLOTS)
        open_to_it = (load for load in free if load.hardware.fits(demand) and load.admits(demand))
        return min(open_to_it, key=lambda load: load.free_in, default=None)

    def _first_warm(self, demand: Demand) -> WorkerLoad | None:
        if demand.session not in self._warm:
            self._warm[demand.session] = []
            for worker in self._residents.get(demand.session, ()):
                if (load := self._loads.get(worker)) and load.hardware.fits(demand):
                    self._file_warm(demand.session, load)
        heap = self._warm[demand.session]
        while heap and self._loads[heap[0][2]].tasks != heap[0][1]:
            self._file_warm(demand.session, self._loads[heapq.heappop(heap)[2]])
        return self._first(heap)

    def _first(self, heap: list[tuple[float, int, str]]) -> WorkerLoad | None:
        while heap and self._loads[heap[0][2]].tasks != heap[0][1]:
            heapq.heappop(heap)
        return self._loads[heap[0][2]] if heap else None

    def _file(self, load: WorkerLoad) -> None:
        _file_in(self._open[load.hardware], self._soonest_full, load.hardware, load)

    def _file_warm(self, session: int, load: WorkerLoad) -> None:
        _file_in(self._warm.setdefault(session, []), self._soonest_warm_full, session, load)


def _claim_room(load: WorkerLoad, demand: Demand) -> None:
    is_new = all(claim.session != demand.session for claim in load.claims)
    if is_new and not slices.is_small(demand.claim, load.hardware.memory):
        load.claims += (demand.claim,)


def _file_in(
    heap: list[tuple[float, int, str]], soonest_full: dict[KeyT, float], key: KeyT, load: WorkerLoad
) -> None:
    """An entry names the worker's task count, so it is known to be stale once that changes."""
    if load.tasks < SLOTS:
        heapq.heappush(heap, (load.free_in, load.tasks, load.worker))
    else:
        soonest_full[key] = min(load.free_in, soonest_full.get(key, load.free_in))
