"""Jobs a second on one worker, beside the peers, a plain loop and the processor's peak."""

import sys
from collections import Counter
from collections.abc import Mapping
from time import monotonic

from msgspec.structs import replace

import graphmill
from benchmarks import clusters, models, peaks, workloads
from benchmarks.findings import Figure, Findings, Target
from benchmarks.peers import onnx_runtime, servers
from benchmarks.plans import Plan
from benchmarks.races import IN_FLIGHT, MOST_JOBS, ROUND_SECONDS, by_hand, checked, one_by_one, race
from benchmarks.workloads import Workload
from tests.services import wait_until

MAP, HTTP, LOOP = "Graphmill, map", "Graphmill, HTTP", "A plain PyTorch loop"
CELERY = "Plain Celery"

_COMPILER = "graphmill_worker.inductor"
_COMPILE_SECONDS = 900


def tiny(plan: Plan) -> Findings:
    workload = workloads.tiny(plan)
    figures, best = _compare(plan, workload)
    targets = []
    if best:
        targets = [
            _beside_best("tiny, through `map`", figures[MAP], best, 8),
            _ratio("tiny, through `map`, against plain Celery", figures[MAP], figures[CELERY], 5),
            _beside_best("tiny, one HTTP request a job", figures[HTTP], best, 0.8),
        ]
    return Findings(_sizes(plan, workload, "rows"), list(figures.values()), targets)


def text(plan: Plan) -> Findings:
    workload = workloads.text(plan)
    figures, best = _compare(plan, workload)
    targets = [_beside_best("text, through `map`", figures[MAP], best, 1.4)] if best else []
    targets.append(
        _ratio("text, through `map`, against a plain loop", figures[MAP], figures[LOOP], 0.95)
    )
    lengths = [job["input_ids"].size for job in workload.pool]
    sizes = _sizes(plan, workload, f"sentences of {min(lengths)} to {max(lengths)} tokens")
    return Findings(sizes, list(figures.values()), targets)


def image(plan: Plan) -> Findings:
    workload = workloads.image(plan)
    figures, best = _compare(plan, workload)
    targets = (
        [_beside_best("image, through `map`, compiled", figures[MAP], best, 1.15)] if best else []
    )
    if peer := figures.get(onnx_runtime.NAME):
        label = "image, through `map`, against ONNX Runtime"
        targets.append(_ratio(label, figures[MAP], peer, 1.0))
    return Findings(_sizes(plan, workload, "images"), list(figures.values()), targets)


def _compare(plan: Plan, workload: Workload) -> tuple[dict[str, Figure], Figure | None]:
    """Everyone's rate, and the best peer's."""
    example = models.join(workload.pool[:2])
    runtime = onnx_runtime.start(plan, workload.name, example, workload.batch)
    with clusters.box(plan) as box, runtime as libraries:
        graph = workload.add_to(box.client.session(clusters.SESSION))
        ours = {MAP: clusters.through_map(graph)}
        if workload.name == "tiny":
            ours[HTTP] = clusters.through_http(box.client.url, graph.name)
        # Every build, guard and compile that the workload sets off begins here.
        checked(workload, ours[MAP], len(workload.pool))
        with servers.start(plan, workload, workload.peer_batch) as peers:
            if workload.options.get("compile") == "always":
                _await_compiled(box, graph, workload)
            theirs = {name: peer.contestant(IN_FLIGHT) for name, peer in peers.items()}
            loops = libraries | {LOOP: by_hand(one_by_one(workload.eager.run), workload.batch)}
            figures = {f.label: f for f in race(plan, workload, ours | theirs | loops)}
            for name in loops:
                figures[name].reference = True
            best = max((figures[name] for name in peers), key=lambda f: f.value, default=None)
            if best:
                figures |= _batched_by_hand(plan, workload, best.label, peers)
    if workload.name != "tiny":
        figures |= {f.label: f for f in peaks.peak(plan, workload.eager.operations(workload.pool))}
    return figures, best


def _batched_by_hand(
    plan: Plan, workload: Workload, name: str, peers: Mapping[str, servers.Peer]
) -> dict[str, Figure]:
    # Where the model is the cost, the server would only spoil good batches by joining them.
    sender = peers[name].contestant(4 if workload.name == "tiny" else 1)
    (figure,) = race(plan, workload, {f"{name}, batched by hand": by_hand(sender, workload.batch)})
    return {figure.label: replace(figure, reference=True)}


def _await_compiled(box: clusters.Box, graph: graphmill.Graph, workload: Workload) -> None:
    """Returns once full batches and lone rows, which compile apart, both run compiled."""
    deadline = monotonic() + _COMPILE_SECONDS
    print("  waiting for the compiled builds", file=sys.stderr)
    while (counters := Counter(box.client.workers()[0].counters))["tier_swaps"] < 2:
        if counters["compile_failures"] or counters["tier_rejections"] or monotonic() > deadline:
            raise RuntimeError(f"the graph was not compiled: {dict(counters)}, {graph.info()}")
        wait_until(lambda: not box.processes(_COMPILER), "a compile", _COMPILE_SECONDS)
        for jobs in (workload.batch, 1):
            checked(workload, clusters.through_map(graph), jobs)


def _beside_best(what: str, ours: Figure, best: Figure, least: float) -> Target:
    return _ratio(f"{what}, against the best peer ({best.label})", ours, best, least)


def _ratio(what: str, ours: Figure, other: Figure, least: float) -> Target:
    return Target(what, ours.value / other.value, "times", least=least)


def _sizes(plan: Plan, workload: Workload, things: str) -> str:
    return (
        f"{plan.rounds} rounds, each of whole passes over {len(workload.pool)} {things}: as many "
        f"as fill about {ROUND_SECONDS:g} s, from one pass to about {MOST_JOBS:,} jobs. "
        "Graphmill and those that are given whole batches "
        f"take up to {workload.batch} rows a batch, and the peers join up to "
        f"{workload.peer_batch} requests."
    )
