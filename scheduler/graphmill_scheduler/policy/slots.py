"""Which worker gets a task: the one where it should end soonest, within its tenant's cap.

That counts the tasks ahead of it, loading its variables, and its graph's speed on that device.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from graphmill_scheduler.policy import slices
from graphmill_scheduler.policy.caps import Cap
from graphmill_scheduler.policy.demands import SLOTS, Demand, Hardware, Snapshot, WorkerLoad

LOAD_SECONDS = 0.25
"""What a cold start counts for besides its bytes. It builds the graph, and may evict another."""
NEAR_SECONDS = 0.05
LOAD_BYTES_PER_SECOND = 500e6

STUCK_SECONDS = 2.5
"""No task is put behind another that will outlast a rival worker's queue by this much."""

FAR_FASTER, PAYBACK_TASKS = 2, 100
"""A move to a device so many times as fast pays for its loading over so many tasks.

If the next task alone had to pay, a session would stay for ever where it happened to begin.
"""


def load_seconds(demand: Demand) -> float:
    return LOAD_SECONDS + demand.memory / LOAD_BYTES_PER_SECOND


def is_worth_moving(demand: Demand, origin: str, to: str) -> bool:
    """From one kind of device to another, if both are free."""
    before, after = demand.seconds_on(origin), demand.seconds_on(to)
    return after * FAR_FASTER < before and (before - after) * PAYBACK_TASKS > load_seconds(demand)


def least_stay(demand: Demand) -> float:
    """The worker that a session saves itself for may go to another. So it tries only so often."""
    return 20 * load_seconds(demand)


class _Line:
    """Workers with equal hardware, in the order in which they will be free."""

    def __init__(self) -> None:
        self._with_room: list[tuple[float, int, int, str, WorkerLoad]] = []
        self._full: WorkerLoad | None = None

    def add(self, load: WorkerLoad) -> None:
        if load.tasks < SLOTS:
            entry = (load.free_in, load.tasks, load.sessions, load.worker, load)
            heapq.heappush(self._with_room, entry)
        elif self._full is None or load.free_in < self._full.free_in:
            self._full = load

    def firsts(self) -> Iterator[WorkerLoad]:
        """The first with a free slot, and the first without."""
        heap = self._with_room
        while heap and heap[0][1] != heap[0][-1].tasks:  # It has been given a task since.
            self.add(heapq.heappop(heap)[-1])
        return filter(None, (heap[0][-1] if heap else None, self._full))


def _lines(loads: Iterable[WorkerLoad]) -> dict[Hardware, _Line]:
    lines: dict[Hardware, _Line] = defaultdict(_Line)
    for load in loads:
        lines[load.hardware].add(load)
    return lines


class _Warm:
    """The workers that have one session's variables, or have just been given a task of it."""

    def __init__(self, loads: list[WorkerLoad]) -> None:
        self.workers, self.lines = {load.worker for load in loads}, _lines(loads)

    def add(self, load: WorkerLoad) -> None:
        if load.worker not in self.workers:
            self.workers.add(load.worker)
            self.lines[load.hardware].add(load)


class Slots:
    """The workers as their slots fill, through one round of placement."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._loads = {load.worker: replace(load) for load in snapshot.loads}
        self._residents, self._now = snapshot.residents, snapshot.now
        self._caps = {
            tenant: Cap(share.max_devices, snapshot.held.get(tenant, ()))
            for tenant, share in snapshot.shares.items()
            if share.max_devices
        }
        self._dedicated: dict[str | None, list[WorkerLoad]] = defaultdict(list)
        for load in self._loads.values():
            if load.hardware.dedicated_to:
                self._dedicated[load.hardware.dedicated_to].append(load)
        self._all = _lines(self._loads.values())
        self._warm: dict[int, _Warm] = {}
        """Only of sessions with tasks left. Keeping thousands would set off the collector."""
        self.room = sum(max(0, SLOTS - load.tasks) for load in self._loads.values())

    def assign(self, demand: Demand, remaining: int) -> str | None:
        """Gives the demand a slot, or None if it should wait."""
        cap, warm = self._caps.get(demand.tenant), self._take_warm(demand.session)
        allowed = self._within_cap(demand) if cap and cap.is_reached else None
        loads = self._candidates(demand, warm) if allowed is None else allowed
        if (best := self._choose(demand, remaining, loads, warm.workers)) is None:
            if cap and self._needs_another_worker(demand):
                cap.keep_one_for(demand.pool)
            return None
        load = best if best.admits(demand) else self._outside_slices(demand, allowed)
        # One that must wait claims its room too, or later arrivals could keep it out for ever.
        _claim_room(load or best, demand)
        if load is None:
            return None
        if cap and not load.hardware.dedicated_to:
            cap.take(load.worker)
        # A suspect waits for an empty worker, and keeps others from refilling it meanwhile.
        granted = not (demand.alone and load.tasks)
        taken = SLOTS - load.tasks if demand.alone else 1
        self.room -= taken
        load.tasks += taken
        load.free_in += demand.seconds
        if remaining > 1:
            warm.add(load)
            self._warm[demand.session] = warm
        return load.worker if granted else None

    def is_at_cap(self, tenant: str) -> bool:
        """Whether its cap leaves it no free slot."""
        cap = self._caps.get(tenant)
        return bool(cap and cap.is_reached) and all(w.tasks >= SLOTS for w in self._own(tenant))

    def _own(self, tenant: str) -> list[WorkerLoad]:
        """The workers that a tenant with a cap can use without adding to its devices."""
        return [self._loads[w] for w in self._caps[tenant].workers] + self._dedicated[tenant]

    def _within_cap(self, demand: Demand) -> list[WorkerLoad]:
        return [load for load in self._own(demand.tenant) if load.suits(demand)]

    def _needs_another_worker(self, demand: Demand) -> bool:
        """One that no worker suits is left out, as it would keep a device idle for nothing."""
        kinds = (hardware.fits(demand) for hardware in self._all)
        exists = demand.home in self._loads if demand.home else any(kinds)
        return exists and not self._within_cap(demand)

    def _choose(
        self, demand: Demand, remaining: int, loads: list[WorkerLoad], holders: set[str]
    ) -> WorkerLoad | None:
        """A worker with no free slot is a rival: it may be better to wait for that."""
        if not (free := [load for load in loads if load.tasks < SLOTS]):
            return None
        costs = _costs(demand, loads, holders)

        def end(load: WorkerLoad) -> float:
            loading, running = costs[load.hardware]
            if load.worker == demand.near:
                return load.free_in - NEAR_SECONDS + running
            return load.free_in + (0.0 if load.worker in holders else loading) + running

        best, quickest = min(free, key=end), min([running for _, running in costs.values()])
        rival = min([end(load) for load in loads if load.tasks >= SLOTS], default=math.inf)
        if best.tasks and rival - quickest + STUCK_SECONDS < best.free_in:
            return None
        # More urgent sessions may keep a faster device for ever, so the wait for one is bounded.
        waited = min(max(0.0, self._now - demand.since), costs[best.hardware][1] - quickest)
        return None if rival + (remaining - 1) * quickest < end(best) - waited else best

    def _candidates(self, demand: Demand, warm: _Warm) -> list[WorkerLoad]:
        """No other worker could be better than all of these."""
        if demand.home is not None:
            return [home] if (home := self._loads.get(demand.home)) else []
        lines = (*self._all.items(), *warm.lines.items())
        loads = [w for hardware, line in lines if hardware.fits(demand) for w in line.firsts()]
        near = self._loads.get(demand.near or "")
        return [*loads, near] if near and near.tasks < SLOTS and near.suits(demand) else loads

    def _take_warm(self, session: int) -> _Warm:
        if warm := self._warm.pop(session, None):
            return warm
        return _Warm(list(filter(None, map(self._loads.get, self._residents.get(session, ())))))

    def _outside_slices(
        self, demand: Demand, allowed: list[WorkerLoad] | None
    ) -> WorkerLoad | None:
        if demand.home is not None:
            return None
        free = (load for load in allowed or self._loads.values() if load.tasks < SLOTS)
        open_to_it = (load for load in free if load.hardware.fits(demand) and load.admits(demand))
        return min(open_to_it, key=lambda load: load.free_in, default=None)


def _costs(
    demand: Demand, loads: list[WorkerLoad], holders: set[str]
) -> dict[Hardware, tuple[float, float]]:
    """The seconds that loading counts for on each, and those that the task runs for."""
    loading, offered = load_seconds(demand), {load.hardware for load in loads}
    if len(offered) == 1:
        return {offered.pop(): (loading, demand.seconds)}
    warm = {load.hardware.kind for load in loads if load.worker in holders}

    def costs(kind: str) -> tuple[float, float]:
        moves = warm and all(is_worth_moving(demand, origin, kind) for origin in warm)
        return loading / PAYBACK_TASKS if moves else loading, demand.seconds_on(kind)

    return {hardware: costs(hardware.kind) for hardware in offered}


def _claim_room(load: WorkerLoad, demand: Demand) -> None:
    is_new = all(claim.session != demand.session for claim in load.claims)
    if is_new and not slices.is_small(demand.claim, load.hardware.memory):
        load.claims += (demand.claim,)
