"""How long one job takes when it has the system to itself, and where that time goes."""

import sys
from bisect import bisect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import median
from time import monotonic

import graphmill
from benchmarks import clusters, probes, workloads
from benchmarks.findings import Figure, Findings, Target
from benchmarks.measures.throughput import CELERY, LOOP
from benchmarks.peers import servers
from benchmarks.plans import ROOT, Plan
from benchmarks.races import checked, one_by_one
from benchmarks.workloads import Workload
from graphmill_worker.supervision.pinning import pinned
from tests.services import Service, clean_environment, spare_port, wait_until

RUN = "Graphmill, run"

# Each stage ends at the next probe of that name, and the last one when `run` returns.
STAGES = [
    ("submitting", "client packs the job, HTTP, hand-over to the writer thread"),
    ("committed", "first commit: the job, its placement and its lease"),
    ("delivered", "publish, Redis, and Celery's hand-over to a pool thread"),
    ("reporting", "worker decodes, computes and packs the outputs"),
    ("accepting", "the report's HTTP, hand-over to the writer thread"),
    ("committed", "second commit: the outcome"),
    (None, "waking the long poll, the reply, client unpacks"),
]


def lone(plan: Plan) -> Findings:
    workload, jobs = workloads.tiny(plan), plan.size(300, 20)
    with clusters.box(plan) as box, servers.start(plan, workload, batch=1) as peers:
        graph = workload.add_to(box.client.session(clusters.SESSION))
        contestants = {
            RUN: one_by_one(lambda job: graph.run(job)["output"]),
            **{name: peer.contestant(1) for name, peer in peers.items()},
            LOOP: one_by_one(workload.eager.run),
        }
        times: dict[str, list[float]] = {name: [] for name in contestants}
        for _ in range(1 + plan.rounds):
            for name, run in contestants.items():
                times[name].append(1e3 * median(checked(workload, run, jobs).waits))
    figures = {name: Figure(name, "ms", ms[1:], name == LOOP) for name, ms in times.items()}
    targets = []
    if peers:
        ratio = figures[RUN].value / figures[CELERY].value
        targets = [
            Target("tiny, a lone `run`'s time, against plain Celery", ratio, "times", most=2)
        ]
    sizes = (
        f"{plan.rounds} rounds of {jobs} jobs, one after another, after one round to warm up. "
        "The peers have batching off, so that none waits for company."
    )
    return Findings(sizes, [*figures.values(), *_stages(plan, workload, jobs)], targets)


def _stages(plan: Plan, workload: Workload, jobs: int) -> list[Figure]:
    path, spans = plan.folder() / "marks", []
    with _probed(plan, path) as client:
        graph = workload.add_to(client.session(clusters.SESSION))
        for job in workload.jobs((1 + plan.rounds) * jobs):
            began = monotonic()
            graph.run(job)
            spans.append((began, monotonic()))
    marks = probes.read(path)
    split = [_split(marks, began, ended) for began, ended in spans[jobs:]]
    labels = [f"Stage {n}: {label}" for n, (_, label) in enumerate(STAGES, 1)]
    columns = [*zip(*split, strict=True), tuple(map(sum, split))]
    return [
        Figure(
            label, "µs", [1e6 * median(times[at : at + jobs]) for at in range(0, len(times), jobs)]
        )
        for label, times in zip([*labels, "All stages, with probes"], columns, strict=True)
    ]


def _split(marks: list[tuple[float, str]], began: float, ended: float) -> list[float]:
    """The seconds that the job between these two times spent in each stage."""
    passed = iter(marks[bisect(marks, (began, "")) : bisect(marks, (ended, ""))])
    ends = [next(time for time, name in passed if name == point) for point, _ in STAGES[:-1]]
    return [after - before for before, after in pairwise([began, *ends, ended])]


@contextmanager
def _probed(plan: Plan, marks: Path) -> Iterator[graphmill.Client]:
    folder, port = marks.parent, spare_port()
    url, command = f"http://127.0.0.1:{port}", [sys.executable, "-m", "benchmarks.probes", marks]
    with ExitStack() as endings:
        broker = endings.enter_context(clusters.redis(folder))
        settings = clean_environment(home=folder, cache=folder, port=port, url=url, broker=broker)
        roles = {"scheduler": [], "worker": [plan.device]}
        for role, arguments in roles.items():
            environment = pinned(plan.device, [plan.device], settings)
            options = {"env": environment, "cwd": ROOT, "process_group": 0}
            service = Service([*command, role, *arguments], folder / f"{role}.log", **options)
            endings.callback(service.start().kill)
        client = endings.enter_context(graphmill.connect(url, "", patience=60))
        wait_until(client.workers, "the worker to join")
        yield client
