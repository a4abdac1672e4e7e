"""How long a bystander's tiny job takes, while another tenant does its worst on the same worker."""

import json
import re
import secrets
import time
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from benchmarks import bystanders, clusters
from benchmarks.bystanders import Bystander
from benchmarks.findings import Figure, Findings, Target, number
from benchmarks.plans import Plan
from tests.chaos import hogs, neighbours
from tests.system import gated

QUIET_MEDIANS = 20


class _Round(NamedTuple):
    """In milliseconds."""

    quiet: float
    p99: float
    task: float
    restarts: int

    @property
    def allowed(self) -> float:
        return QUIET_MEDIANS * self.quiet + self.task


def isolation(plan: Plan) -> Findings:
    gates, absent = plan.folder(), "cuda" if plan.device == "cpu" else "cpu"
    with clusters.fleet(plan, token=secrets.token_hex()) as fleet:
        scheduler, variables = fleet.services[-1], gated.environment(gates)
        settings = {"memory": neighbours.BUDGET, "log_format": "json"}
        box = fleet.start_worker(plan.device, variables=variables, **settings)
        session = fleet.client.session(bystanders.SESSION, compile="never")
        session.add_graph(bystanders.GRAPH, hogs.echo())
        neighbour = neighbours.Neighbour(fleet.client, [scheduler], gates, not plan.quick, absent)
        with closing(Bystander(fleet.url, fleet.token)) as bystander:
            rounds = {way: _round(bystander, neighbour, way, box) for way in neighbours.WAYS}
        peak = _peak_megabytes(scheduler.pid)

    figures = [Figure("The quiet median", "ms", [r.quiet for r in rounds.values()])]
    for way, this in rounds.items():
        label = f"p99 beside {way} (allowed: {number(this.allowed)} ms)"
        figures.append(Figure(label, "ms", [this.p99]))
    worst = max(rounds, key=lambda way: rounds[way].p99 / rounds[way].allowed)
    share, restarts = (
        rounds[worst].p99 / rounds[worst].allowed,
        [r.restarts for r in rounds.values()],
    )
    label = f"a bystander's p99, against {QUIET_MEDIANS} quiet medians and a task, at its worst"
    targets = [
        Target(label, share, "times", most=1),
        Target("restarts that one job of a bystander waits through", max(restarts), "", most=1),
        Target("the scheduler's memory meanwhile", peak, "MB", most=500),
    ]
    sizes = f"One round of each, on one worker. The worst against its allowance was {worst}."
    return Findings(sizes, figures, targets)


def _round(bystander: Bystander, neighbour: Any, way: str, box: Any) -> _Round:
    with bystander.working() as quiet:
        time.sleep(1)
    with neighbour.prepared(way) as harm:
        began = time.time()
        with bystander.working() as waits:
            task = harm() or 0.0
        for job in neighbour.client.jobs():
            if (info := job.snapshot).started_at and info.ended_at and info.started_at > began:
                task = max(task, info.ended_at - info.started_at)
    order = _incarnations(box)
    restarts = [
        order.index(this.worker) - order.index(last.worker) for last, this in pairwise(waits)
    ]
    steady = [wait.seconds for wait, count in zip(waits[1:], restarts, strict=True) if not count]
    # A short disturbance has few samples, and then this is the slowest of them.
    p99 = float(np.percentile(steady, 99, method="higher"))
    usual = median(wait.seconds for wait in quiet)
    return _Round(1000 * usual, 1000 * p99, 1000 * task, max(restarts))


def _incarnations(box: Any) -> list[str]:
    records = (json.loads(line) for line in box.output().splitlines() if line.startswith("{"))
    return [record["worker"] for record in records if record["message"].startswith("ready on")]


def _peak_megabytes(pid: int) -> float:
    [kilobytes] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kilobytes) * 1024 / 1e6
