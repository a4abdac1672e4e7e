"""What a fleet of ten times the size costs the real scheduler, and the placement function."""

import asyncio
from dataclasses import astuple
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
from graphmill_models.http import exchanges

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


def scale(plan: Plan) -> Findings:
    fleets, seconds = plan.size((20, 200), (2, 20)), plan.size(3, 1)
    (small, small_cost), (large, large_cost) = (_real(plan, size, seconds) for size in fleets)
    pure, targets = _pure(plan)
    label = f"the scheduler's processor time a job with {fleets[1]} workers, against {fleets[0]}"
    growth = Target(label, large_cost / small_cost, "times", most=GROWTH / 10)
    sizes = (
        f"The scheduler: {plan.rounds} rounds of {seconds} s, with {SESSIONS_A_WORKER} sessions a "
        f"worker, each with one job of {workers.JOB_SECONDS:g} s always outstanding. `place`: "
        f"{plan.rounds} rounds of {_ticks(plan)} passes, {placement.TICK_SECONDS:g} simulated "
        f"seconds apart, with jobs of {placement.JOB_SECONDS:g} s arriving for "
        f"{placement.LOAD:.0%} of the fleet's time.\n\n"
        f"At the larger fleet's cost for a job, the scheduler fills its core at about "
        f"{1e3 / large_cost:,.0f} tasks a second, which is "
        f"{1e3 / large_cost * workers.JOB_SECONDS:,.0f} workers with tasks of this length."
    )
    return Findings(sizes, [*small, *large, *pure], [growth, *targets])


def _real(plan: Plan, size: int, seconds: float) -> tuple[list[Figure], float]:
    """Its figures, and the scheduler's milliseconds of processor time for a job."""
    job = workloads.tiny(plan).pool[0]
    model = convert(models.load("tiny"), example=torch.from_numpy(job["x"]))
    request = Submit([clusters.item(job)], wait=limits.POLL_SECONDS)
    sessions = [f"s{n}" for n in range(size * SESSIONS_A_WORKER)]
    with clusters.fleet(plan) as fleet:
        for name in sessions:
            fleet.client.session(name).add_graph("tiny", model)
        process = psutil.Process(fleet.services[-1].pid)
        drive = _drive(fleet.url, process, size, sessions, request, [seconds] * plan.rounds)
        rounds = uvloop.run(drive)
    name, possible = f"Scheduler, {size} workers", size / workers.JOB_SECONDS
    cost = Figure(
        f"{name}: its processor time for a job, with its decision and heartbeats",
        "ms",
        [1e3 * r.processor_seconds / r.jobs for r in rounds],
    )
    figures = [
        Figure(
            f"{name}, who could do {possible:,.0f} jobs/s",
            RATE,
            [r.jobs / r.seconds for r in rounds],
        ),
        cost,
        Figure(
            f"{name}: its use of a core",
            "%",
            [100 * r.processor_seconds / r.seconds for r in rounds],
        ),
        Figure(f"{name}: variables resident", "%", [100 * r.resident / r.jobs for r in rounds]),
        Figure(f"{name}: leases taken back, a round", "", [r.lost for r in rounds]),
    ]
    return figures, cost.value


async def _drive(
    url: str,
    process: psutil.Process,
    size: int,
    sessions: list[str],
    request: Submit,
    rounds: list[float],
) -> list[_Reading]:
    tally, connector = workers.Tally(), aiohttp.TCPConnector(limit=0, keepalive_timeout=2)

    def read() -> _Reading:
        return _Reading(perf_counter(), sum(process.cpu_times()[:2]), *astuple(tally))

    async def call_for_ever(session: str) -> NoReturn:
        while True:
            await scheduler.call(SUBMIT, request, session=session, graph="tiny")

    http = aiohttp.ClientSession(url, connector=connector, headers=exchanges.headers(None))
    async with http, asyncio.TaskGroup() as group:
        scheduler = workers.Scheduler(http)
        fleet = [workers.Worker(f"w{n}", scheduler, tally) for n in range(size)]
        tasks = [group.create_task(worker.run()) for worker in fleet]
        for worker in fleet:
            await worker.joined.wait()
        tasks += [group.create_task(call_for_ever(session)) for session in sessions]
        while tally.jobs < WARM_UP_JOBS * len(sessions):
            await asyncio.sleep(0.1)
        readings = []
        for seconds in rounds:
            before = read()
            await asyncio.sleep(seconds)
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
