"""The placement function alone, driving a fleet on a simulated clock."""

import random
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from itertools import accumulate
from time import process_time

from benchmarks.simulations.residency import Residency
from graphmill_scheduler.policy import placement, slots
from graphmill_scheduler.policy.demands import (
    Assignment,
    Demand,
    Hardware,
    Share,
    Snapshot,
    WorkerLoad,
)

TICK_SECONDS, JOB_SECONDS = 0.1, 0.5
LOAD = 0.7
"""The share of the fleet's time that the jobs need, without loading."""
SESSIONS_A_TENANT = 100
MODEL_BYTES = 250_000_000

_HARDWARE = Hardware("cuda", "sm_90", 80 * 2**30)


@dataclass
class Tally:
    seconds: float = 0.0
    """Processor time inside `place`."""
    decisions: int = 0
    resident: int = 0


@dataclass
class _Worker:
    ends: deque[float] = field(default_factory=deque)
    residency: Residency = field(default_factory=Residency)


class Simulation:
    """Each job is a task. The n-th most popular session gets jobs in proportion to 1/n."""

    def __init__(self, workers: int, sessions: int) -> None:
        self._workers = {f"w{n}": _Worker() for n in range(workers)}
        self._popularity = list(accumulate(1 / rank for rank in range(1, sessions + 1)))
        self._tenants = [f"t{n % (sessions // SESSIONS_A_TENANT)}" for n in range(sessions)]
        self._random = random.Random(0)
        self._waiting: Counter[int] = Counter()
        self._used = dict.fromkeys(self._tenants, 0.0)
        self._now = 0.0

    def run(self, ticks: int) -> Tally:
        tally, sessions = Tally(), range(len(self._tenants))
        arrivals = round(len(self._workers) * LOAD * TICK_SECONDS / JOB_SECONDS)
        for _ in range(ticks):
            self._now += TICK_SECONDS
            self._waiting.update(
                self._random.choices(sessions, cum_weights=self._popularity, k=arrivals)
            )
            for assignment in _timed(self._snapshot(), tally):
                tally.resident += self._start(assignment.demand, self._workers[assignment.worker])
            self._waiting = +self._waiting
        return tally

    def rush(self) -> Tally:
        """One pass at its largest: every session has a job, and every worker is idle."""
        tally = Tally()
        demands = [self._demand(session, 1) for session in range(len(self._tenants))]
        loads = [WorkerLoad(name, _HARDWARE) for name in self._workers]
        calm = self._snapshot()
        _timed(Snapshot(demands, loads, calm.shares, calm.residents), tally)
        return tally

    def _snapshot(self) -> Snapshot:
        loads, residents = [], defaultdict(list)
        for name, worker in self._workers.items():
            while worker.ends and worker.ends[0] <= self._now:
                worker.ends.popleft()
            free_in = worker.ends[-1] - self._now if worker.ends else 0.0
            loads.append(WorkerLoad(name, _HARDWARE, len(worker.ends), free_in))
            for session in worker.residency.sessions:
                residents[session].append(name)
        demands = [self._demand(session, jobs) for session, jobs in self._waiting.items()]
        shares = {tenant: Share(used, 1.0) for tenant, used in self._used.items()}
        return Snapshot(demands, loads, shares, residents)

    def _demand(self, session: int, jobs: int) -> Demand:
        tenant = self._tenants[session]
        return Demand(session, tenant, tasks=jobs, seconds=JOB_SECONDS, memory=MODEL_BYTES)

    def _start(self, demand: Demand, worker: _Worker) -> bool:
        resident = worker.residency.use(demand.session)
        seconds = JOB_SECONDS + (0 if resident else slots.load_seconds(demand))
        worker.ends.append((worker.ends[-1] if worker.ends else self._now) + seconds)
        self._waiting[demand.session] -= 1
        self._used[demand.tenant] += seconds
        return resident


def _timed(snapshot: Snapshot, tally: Tally) -> list[Assignment]:
    began = process_time()
    assignments = placement.place(snapshot)
    tally.seconds += process_time() - began
    tally.decisions += len(assignments)
    return assignments
