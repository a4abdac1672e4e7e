"""Embeddings of raw text through `map`, beside ONNX Runtime on sorted batches."""

from time import perf_counter

import numpy as np

import graphmill
from benchmarks import clusters, models, peaks, workloads
from benchmarks.findings import Figure, Findings, Target
from benchmarks.measures.throughput import LOOP, MAP
from benchmarks.models import MINILM, Eager
from benchmarks.peers import onnx_runtime
from benchmarks.plans import Plan
from benchmarks.races import ROUND_SECONDS, Contestant, Lap, by_hand, checked, one_by_one, race
from benchmarks.workloads import Texts
from graphmill_worker.torch_internals import onednn_packs

BF16 = f"{MAP}, bf16"

_ROWS = 64
_LEAST_COSINE = 0.999


def embeddings(plan: Plan) -> Findings:
    texts, eager = Texts(plan), Eager("embeddings", plan.device)
    tokens = dict(zip(workloads.reviews(), workloads.sentences(MINILM), strict=True))
    pool = [tokens[text] for text in texts.pool]
    rows = 8 if plan.device == "cpu" else 64  # On a CPU, ONNX Runtime's best of 8, 16 and 32.

    def tokenized(inner: Contestant) -> Contestant:
        return lambda jobs: inner([tokens[text] for text in jobs])

    with (
        clusters.box(plan) as box,
        onnx_runtime.start(plan, "embeddings", models.join(pool[:2]), rows) as peer,
    ):
        ours = {MAP: _through_map(box, "exact")}
        if plan.device == "cpu" and onednn_packs("bfloat16"):
            ours[BF16] = _held_to_cosine(_through_map(box, "bf16"), texts)
        for run in ours.values():
            checked(texts, run, len(texts.pool))
        theirs = peer | {LOOP: by_hand(one_by_one(eager.run), rows)}
        raced = race(plan, texts, ours | {name: tokenized(run) for name, run in theirs.items()})
    figures = {figure.label: figure for figure in raced}
    for name in theirs:
        figures[name].reference = True
    sizes = (
        f"{plan.rounds} rounds, each of whole passes over {len(texts.pool)} sentences: as many as "
        f"fill about {ROUND_SECONDS:g} s. Graphmill takes up to {_ROWS} rows a batch, and the "
        f"others {rows}."
    )
    return Findings(sizes, raced + peaks.peak(plan, eager.operations(pool)), _targets(figures))


def _through_map(box: clusters.Box, precision: str) -> Contestant:
    session = box.client.session(precision)
    graph: graphmill.Graph = session.add_graph(
        "embed", f"hf:{MINILM}", max_batch=_ROWS, compile="never", precision=precision
    )

    def run(jobs: list[str]) -> Lap:
        began = perf_counter()
        vectors = [result["embedding"] for result in graph.map(jobs)]
        return Lap(perf_counter() - began, vectors)

    return run


def _held_to_cosine(inner: Contestant, texts: Texts) -> Contestant:
    """bf16 cannot pass float32's check. So it has its own, and then hands on the exact answers."""

    def run(jobs: list[str]) -> Lap:
        lap, expected = inner(jobs), texts.answers(len(jobs))
        got = np.stack(lap.outputs)
        cosines = (got * expected).sum(1) / np.linalg.norm(got, axis=1)
        np.testing.assert_array_less(_LEAST_COSINE, cosines)
        return lap._replace(outputs=list(expected))

    return run


def _targets(figures: dict[str, Figure]) -> list[Target]:
    ours, targets = figures[MAP].value, []
    if peer := figures.get(onnx_runtime.NAME):
        label = "embeddings, through `map`, against ONNX Runtime on sorted batches"
        targets.append(Target(label, ours / peer.value, "times", least=1.1))
    gain = figures[BF16].value / ours if BF16 in figures else None
    label = "embeddings in bf16, on a processor that has it, against float32"
    return [*targets, Target(label, gain, "times", least=1.4)]
