"""What a fleet of ten times the size costs the real scheduler, and the placement function."""

import asyncio
import resource
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple
from itertools import chain
from statistics import median
from time import perf_counter
from typing import NamedTuple, NoReturn

import aiohttp
import psutil
import torch
import uvloop

from benchmarks import clusters, models, workloads
from benchmarks.findings import Figure, Findings, Target
from benchmarks.plans import Plan
from benchmarks.races import RATE
from benchmarks.simulations import placement, workers
from graphmill.convert import convert
from graphmill_models import limits
from graphmill_models.api.jobs import SUBMIT, Submit
from graphmill_models.errors import Busy
from graphmill_models.http import exchanges
from tests.services import Postgres

GROWTH = 12
"""What "about ten times the work" allows."""

SESSIONS_A_WORKER = 2
WARM_UP_JOBS = 5
"""For each session, before the first round."""


class _Reading(NamedTuple):
    seconds: float
    processor_seconds: float
    jobs: int
    resident: int
    lost: int


class _Fleet(NamedTuple):
    size: int
    job_seconds: float
    round_seconds: float
    database: str = "SQLite"

    def __str__(self) -> str:
        return f"{self.size:,} workers with {self.job_seconds:g} s tasks, on {self.database}"


class _Found(NamedTuple):
    busy: Figure
    resident: Figure
    cost: Figure
    core: Figure
    lost: Figure


def scale(plan: Plan) -> Findings:
    fleets = plan.size(
        (_Fleet(20, 0.2, 3), _Fleet(200, 0.2, 3), _Fleet(1000, 2, 8, "PostgreSQL")),
        (_Fleet(2, 0.2, 1), _Fleet(20, 0.2, 1)),
    )
    small, large, *_ = found = [_real(plan, fleet) for fleet in fleets]
    pure, pure_targets = _pure(plan)
    label = f"the scheduler's time a job with {fleets[1].size} workers, against {fleets[0].size}"
    shares = [large.busy, large.resident, *(largest.busy for largest in found[2:])]
    targets = [
        *(Target(share.label, share.value, "%", least=90) for share in shares),
        Target(label, large.cost.value / small.cost.value, "times", most=GROWTH / 10),
    ]
    lengths = " or ".join(dict.fromkeys(f"{fleet.round_seconds:g}" for fleet in fleets))
    sizes = (
        f"The scheduler: {plan.rounds} rounds of {lengths} s, with {SESSIONS_A_WORKER} sessions a "
        f"worker, each with one job always outstanding. `place`: "
        f"{plan.rounds} rounds of {_ticks(plan)} passes, {placement.TICK_SECONDS:g} simulated "
        f"seconds apart, with jobs of {placement.JOB_SECONDS:g} s arriving for "
        f"{placement.LOAD:.0%} of the fleet's time."
    )
    return Findings(sizes, [*chain(*found), *pure], [*targets, *pure_targets])


def _real(plan: Plan, simulated: _Fleet) -> _Found:
    job = workloads.tiny(plan).pool[0]
    model = convert(models.load("tiny"), example=torch.from_numpy(job["x"]))
    request = Submit([clusters.item(job)], wait=limits.POLL_SECONDS)
    sessions = [f"s{n}" for n in range(simulated.size * SESSIONS_A_WORKER)]
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with _database(simulated) as url, clusters.fleet(plan, database=url) as fleet:
        first = fleet.client.session(sessions[0])
        first.add_graph("tiny", model)
        for name in sessions[1:]:
            first.fork(name)
        process = psutil.Process(fleet.services[-1].pid)
        rounds = uvloop.run(_drive(fleet.url, process, simulated, sessions, request, plan.rounds))

    def figure(what: str, unit: str, of: Callable[[_Reading], float]) -> Figure:
        return Figure(f"{simulated}: {what}", unit, list(map(of, rounds)))

    possible = simulated.size / simulated.job_seconds
    return _Found(
        figure("busy", "%", lambda r: 100 * r.jobs / r.seconds / possible),
        figure("variables resident", "%", lambda r: 100 * r.resident / r.jobs),
        figure("the scheduler's time a job", "ms", lambda r: 1e3 * r.processor_seconds / r.jobs),
        figure("its use of a core", "%", lambda r: 100 * r.processor_seconds / r.seconds),
        figure("leases taken back, a round", "", lambda r: r.lost),
    )


@contextmanager
def _database(simulated: _Fleet) -> Iterator[str | None]:
    if simulated.database == "SQLite":
        yield None
        return
    server = Postgres(syncs=True)
    try:
        yield server.start().create_database()
    finally:
        server.remove()


async def _drive(
    url: str,
    process: psutil.Process,
    simulated: _Fleet,
    sessions: list[str],
    request: Submit,
    rounds: int,
) -> list[_Reading]:
    tally, connector = workers.Tally(), aiohttp.TCPConnector(limit=0, keepalive_timeout=2)

    def read() -> _Reading:
        return _Reading(perf_counter(), sum(process.cpu_times()[:2]), *astuple(tally))

    async def call_for_ever(session: str) -> NoReturn:
        while True:
            with suppress(Busy):  # As the client does, it repeats the request.
                await scheduler.call(SUBMIT, request, session=session, graph="tiny")

    http = aiohttp.ClientSession(url, connector=connector, headers=exchanges.headers(None))
    async with http, asyncio.TaskGroup() as group:
        scheduler = workers.Scheduler(http)
        fleet = [
            workers.Worker(f"w{n}", scheduler, tally, simulated.job_seconds)
            for n in range(simulated.size)
        ]
        tasks = [group.create_task(worker.run()) for worker in fleet]
        for worker in fleet:
            await worker.joined.wait()
        tasks += [group.create_task(call_for_ever(session)) for session in sessions]
        while tally.jobs < WARM_UP_JOBS * len(sessions):
            await asyncio.sleep(0.1)
        readings = []
        for _ in range(rounds):
            before = read()
            await asyncio.sleep(simulated.round_seconds)
            readings.append(_Reading._make(b - a for a, b in zip(before, read(), strict=True)))
        for task in tasks:
            task.cancel()
    return readings


def _pure(plan: Plan) -> tuple[list[Figure], list[Target]]:
    fleets, ticks = plan.size((100, 1000), (10, 100)), _ticks(plan)
    simulations = {size: placement.Simulation(size, 10 * size) for size in fleets}
    for simulation in simulations.values():
        simulation.run(4 * ticks)
    rounds = [
        {
            size: (simulation.run(ticks), simulation.rush())
            for size, simulation in simulations.items()
        }
        for _ in range(plan.rounds)
    ]
    figures = []
    for size in fleets:
        name = f"`place`, {size:,} workers and {10 * size:,} sessions"
        steady, rushes = zip(*(tallies[size] for tallies in rounds), strict=True)
        figures += [
            Figure(name, RATE, [t.decisions / t.seconds for t in steady]),
            Figure(f"{name}: a decision", "µs", [1e6 * t.seconds / t.decisions for t in steady]),
            Figure(
                f"{name}: variables resident", "%", [100 * t.resident / t.decisions for t in steady]
            ),
            Figure(f"{name}: one pass with all waiting", "ms", [1e3 * t.seconds for t in rushes]),
        ]
    small, large = fleets
    growth = median(tallies[large][0].seconds / tallies[small][0].seconds for tallies in rounds)
    label = f"`place`'s time for ten times the jobs on {large:,} workers, against {small:,}"
    return figures, [Target(label, growth, "times", most=GROWTH)]


def _ticks(plan: Plan) -> int:
    return plan.size(100, 10)
