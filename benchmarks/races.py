"""Contestants take turns at one workload, so that a slow minute of the machine's hits them all."""

import sys
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple, Protocol

from benchmarks.findings import Figure, number
from benchmarks.models import Array, Inputs, join
from benchmarks.plans import Plan

IN_FLIGHT = 128
ROUND_SECONDS = 2.0
MOST_JOBS = 100_000
RATE = "jobs/s"


class Lap(NamedTuple):
    seconds: float
    outputs: list[Array]
    waits: Sequence[float] = ()
    """Each job's seconds from sending to answer, where jobs are sent singly."""


Contestant = Callable[[list[Any]], Lap]


class Workload(Protocol):
    """Jobs of any sort, as tensors or as texts, with known answers."""

    @property
    def pool(self) -> Sequence[Any]: ...

    def jobs(self, number: int) -> list[Any]: ...

    def check(self, outputs: Sequence[Array], number: int) -> None: ...


def race(plan: Plan, workload: Workload, contestants: Mapping[str, Contestant]) -> list[Figure]:
    """Each contestant's jobs a second."""
    sizes = {name: _warm_up(plan, workload, run) for name, run in contestants.items()}
    rates: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(plan.rounds):
        for name, run in contestants.items():
            rates[name].append(sizes[name] / checked(workload, run, sizes[name]).seconds)
            print(f"  {name}: {number(rates[name][-1])} {RATE}", file=sys.stderr)
    return [Figure(name, RATE, samples) for name, samples in rates.items()]


def checked(workload: Workload, run: Contestant, jobs: int) -> Lap:
    lap = run(workload.jobs(jobs))
    workload.check(lap.outputs, jobs)
    return lap


def one_by_one(call: Callable[[Inputs], Array]) -> Contestant:
    def run(jobs: list[Inputs]) -> Lap:
        outputs, waits = [], []
        for job in jobs:
            began = perf_counter()
            outputs.append(call(job))
            waits.append(perf_counter() - began)
        return Lap(sum(waits), outputs, waits)

    return run


def by_hand(inner: Contestant, rows: int) -> Contestant:
    """Sorts rows by length and joins them before the clock starts."""

    def run(jobs: list[Inputs]) -> Lap:
        order = sorted(range(len(jobs)), key=lambda at: next(iter(jobs[at].values())).shape[1])
        groups = [order[start : start + rows] for start in range(0, len(order), rows)]
        lap = inner([join([jobs[at] for at in group]) for group in groups])
        outputs: dict[int, Array] = {}
        for group, output in zip(groups, lap.outputs, strict=True):
            outputs.update(zip(group, output.reshape(len(group), -1), strict=True))
        return Lap(lap.seconds, [outputs[at] for at in range(len(jobs))])

    return run


def _warm_up(plan: Plan, workload: Workload, run: Contestant) -> int:
    """Gives the number of jobs that fills this contestant's round."""
    seconds, pool = plan.size(ROUND_SECONDS, 0.2), len(workload.pool)
    jobs = max(1, pool // 8)
    checked(workload, run, jobs)
    while (took := checked(workload, run, jobs).seconds) < seconds / 6 and jobs < MOST_JOBS / 4:
        jobs *= 4
    return pool * max(1, round(min(MOST_JOBS, jobs / took * seconds) / pool))
