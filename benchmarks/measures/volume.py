"""What a million jobs do to memory, and to the rate of the jobs that come after them."""

import multiprocessing
from functools import cache
from itertools import cycle, islice
from pathlib import Path
from time import perf_counter

import graphmill
from benchmarks import clusters, mapper, workloads
from benchmarks.clusters import SESSION
from benchmarks.findings import Figure, Findings, Target
from benchmarks.models import Inputs
from benchmarks.plans import Plan
from benchmarks.races import RATE, Contestant, Lap, race
from benchmarks.workloads import Workload

FLAT = 1.1
"""Memory is flat if its peak is within this factor of its peak during the first quarter."""


def memory(plan: Plan) -> Findings:
    jobs, (_, usage) = _jobs(plan), _finished_home(plan)
    figures, targets = [Figure("The whole `map`", RATE, [jobs / usage.seconds])], []
    for who, samples in {"scheduler": usage.scheduler, "client": usage.client}.items():
        early, peak = max(samples[: len(samples) // 4]) / 1e6, max(samples) / 1e6
        figures += [
            Figure(f"The {who}'s peak in the first quarter", "MB", [early]),
            Figure(f"The {who}'s peak", "MB", [peak]),
        ]
        label = f"growth of the {who}'s memory after a quarter of a {jobs:,}-job `map`"
        targets.append(Target(label, peak / early, "times", most=FLAT))
    label = f"the scheduler's memory during a {jobs:,}-job `map`"
    targets.append(Target(label, max(usage.scheduler) / 1e6, "MB", most=300))
    sizes = f"One `map` of {jobs:,} tiny jobs, with resident memory read {mapper.SAMPLES} times."
    return Findings(sizes, figures, targets)


def backlog(plan: Plan) -> Findings:
    jobs, workload, (home, _) = _jobs(plan), workloads.tiny(plan), _finished_home(plan)
    with (
        clusters.box(plan) as empty,
        clusters.box(plan) as waiting,
        clusters.box(plan, home) as finished,
    ):
        queue = waiting.client.session("backlog")
        queue.pause()
        queued = workload.add_to(queue)
        queued.submit_all(islice(cycle(workload.pool), jobs))
        boxes = {
            "an empty database": empty,
            f"{jobs:,} jobs waiting in a paused session": waiting,
            f"{jobs:,} jobs finished": finished,
        }
        contestants = {
            f"With {what}": clusters.through_map(workload.add_to(box.client.session(SESSION)))
            for what, box in boxes.items()
        }
        urgent_rates: list[float] = []
        label = f"With {jobs:,} less urgent jobs waiting in the same session, counting all that end"
        contestants[label] = _overtaking(queue, queued, workload, jobs, urgent_rates)
        base, *others = race(plan, workload, contestants)
    targets = [
        Target(f"tiny, w{f.label[1:]}, against none", f.value / base.value, "times", least=0.8)
        for f in others
    ]
    sizes = f"{plan.rounds} interleaved rounds of tiny jobs through `map`, on three databases."
    urgent = Figure("The urgent `map` alone, in those rounds", RATE, urgent_rates[-plan.rounds :])
    label = f"an urgent `map` alone, behind {jobs:,} live jobs, against an empty queue"
    targets.append(Target(label, urgent.value / base.value, "times", least=0.8))
    return Findings(sizes, [base, *others, urgent], targets)


def _overtaking(
    session: graphmill.Session,
    graph: graphmill.Graph,
    workload: Workload,
    depth: int,
    urgent_rates: list[float],
) -> Contestant:
    """Jobs of the backlog run in idle moments. They count, and so does the time to replace them."""
    urgent = clusters.through_map(graph, priority=1)

    def run(jobs: list[Inputs]) -> Lap:
        began = perf_counter()
        session.resume()
        lap = urgent(jobs)
        urgent_rates.append(len(jobs) / lap.seconds)
        session.pause()
        if drained := max(0, depth - session.info().queued):
            graph.submit_all(islice(cycle(workload.pool), drained))
        return Lap((perf_counter() - began) * len(jobs) / (len(jobs) + drained), lap.outputs)

    return run


def _jobs(plan: Plan) -> int:
    return plan.size(1_000_000, 10_000)


@cache
def _finished_home(plan: Plan) -> tuple[Path, mapper.Usage]:
    """A home in which one long `map` has run, and the memory that it took."""
    home, workload = plan.folder(), workloads.tiny(plan)
    with clusters.box(plan, home) as box, multiprocessing.get_context("spawn").Pool(1) as process:
        workload.add_to(box.client.session(SESSION))
        (scheduler,) = box.processes("graphmill_scheduler")
        where = (box.client.url, SESSION, scheduler.pid)
        return home, process.apply(
            mapper.run, (*where, workload.pool, workload.answers, _jobs(plan))
        )
