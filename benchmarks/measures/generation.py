"""Greedy generation through the whole queue, beside engines that keep nothing."""

import csv
import json
import random
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from time import perf_counter
from typing import Any, NamedTuple

import graphmill
from benchmarks import clusters
from benchmarks.findings import Figure, Findings, Target, number
from benchmarks.peers.environments import install
from benchmarks.plans import ROOT, Plan
from graphmill import hf
from tests.services import wait_until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OURS, RATE = "Graphmill", "tokens/s"
BATCHING = {"transformers, continuous batching": "continuous", "CTranslate2": "ctranslate2"}
PREFIX_TOKENS = 500
HELD = 40
"""The most jobs that a worker holds of a graph: 32 that run, and a quarter more that wait."""


class Ask(NamedTuple):
    text: str
    tokens: list[int]
    most: int


Generator = Callable[[list[Ask]], list[list[int]]]


class Prompts:
    """Runs of words from the examples. No two begin alike, so no cache has seen any."""

    def __init__(self) -> None:
        with (ROOT / "examples/reviews.csv").open(encoding="utf-8") as file:
            self._words = " ".join(row["text"] for row in csv.DictReader(file)).split()
        codec: Any = hf.open_codec(hf.load(MODEL).codec)
        self._tokenizer, self._random, self._count = codec.tokenizer, random.Random(0), 0

    def text(self, tokens: int) -> str:
        self._count += 1
        start = self._random.randrange(len(self._words) - tokens)
        words = f"{self._count}. " + " ".join(self._words[start : start + tokens])
        return str(self._tokenizer.decode(self._tokenizer.encode(words).ids[:tokens]))

    def ask(self, text: str, most: int) -> Ask:
        return Ask(text, self._tokenizer.encode(text).ids, most)

    def uneven(self, count: int) -> list[Ask]:
        between = self._random.randint
        return [self.ask(self.text(between(14, 176)), between(8, 96)) for _ in range(count)]


def generation(plan: Plan) -> Findings:
    prompts, many, few, questions = Prompts(), plan.size(64, 4), plan.size(4, 1), plan.size(32, 4)
    with clusters.box(plan) as box, ExitStack() as stack:
        graph = box.client.session(clusters.SESSION).add_graph("model", f"hf:{MODEL}")

        def ours(asks: list[Ask]) -> list[list[int]]:
            jobs = [graph.submit(ask.text, params={"max_tokens": ask.most}) for ask in asks]
            return [job.result()["tokens"] for job in jobs]

        names = BATCHING | ({"llama.cpp": "llama_cpp"} if shutil.which("llama-server") else {})
        names = {} if plan.only_graphmill else names | {"`generate`": "one_by_one"}
        peers = {label: stack.enter_context(_peer(plan, name)) for label, name in names.items()}
        everyone = {OURS: ours, **peers}
        for generate in everyone.values():
            generate(prompts.uneven(2))
        batching = {label: run for label, run in everyone.items() if label != "`generate`"}
        together = _race(plan, batching, lambda: prompts.uneven(many), "32 at once")
        lone = {
            label: _one_by_one(run) for label, run in everyone.items() if "batching" not in label
        }
        alone = _race(plan, lone, lambda: prompts.uneven(few), "one sequence")
        sharing = _sharing(plan, prompts, ours, questions)
        count = plan.size(1000, 60)
        redone = _redone_after_a_kill(box, graph, prompts, count)

    ratio = sharing[0].value / sharing[1].value
    targets = [
        Target("questions behind one prefix, against no sharing", ratio, "times", least=3),
        Target(
            "jobs begun again after a worker's kill, against those in flight", redone, "", most=HELD
        ),
    ]
    if peers:
        best = max(BATCHING, key=lambda label: together[label].value)
        for label, figures, peer, least in (
            (f"32 at once, against the better peer ({best})", together, best, 2),
            ("one sequence, against `generate`", alone, "`generate`", 1.3),
        )[::-1]:
            ratio = figures[OURS].value / figures[peer].value
            targets.insert(0, Target(f"generation, {label}", ratio, "times", least=least))
    sizes = (
        f"Rounds: {plan.rounds}, each of {many} new prompts at once, {few} one by one, and "
        f"{questions} questions with and without a common prefix. The killed run has {count:,}."
    )
    return Findings(sizes, [*together.values(), *alone.values(), *sharing], targets)


def _race(
    plan: Plan, contestants: Mapping[str, Generator], make: Callable[[], list[Ask]], what: str
) -> dict[str, Figure]:
    rates: dict[str, list[float]] = {label: [] for label in contestants}
    for _ in range(plan.rounds):
        asks, answers = make(), {}
        for label, generate in contestants.items():
            began = perf_counter()
            answers[label] = generate(asks)
            rates[label].append(sum(map(len, answers[label])) / (perf_counter() - began))
            equal = sum(a == b for a, b in zip(answers[label], answers[OURS], strict=True))
            print(f"  {label}: {number(rates[label][-1])} {RATE}, {equal} equal", file=sys.stderr)
            # Another engine's rounding may break a near tie otherwise.
            assert equal >= (len(asks) if label == "`generate`" else 0.75 * len(asks)), label
    return {label: Figure(f"{label}, {what}", RATE, rates[label]) for label in rates}


def _one_by_one(generate: Generator) -> Generator:
    return lambda asks: [generate([ask])[0] for ask in asks]


def _sharing(plan: Plan, prompts: Prompts, generate: Generator, count: int) -> list[Figure]:
    """Nothing turns sharing off, so without it each question has a prefix of its own."""
    rates: dict[str, list[float]] = {"one prefix": [], "a prefix each": []}
    for _ in range(plan.rounds):
        own = [prompts.text(PREFIX_TOKENS) for _ in range(count + 1)]
        for label, prefixes in zip(rates, (own[:1] * count, own[1:]), strict=True):
            asks = [prompts.ask(f"{prefix}\n{prompts.text(16)}", 16) for prefix in prefixes]
            began = perf_counter()
            generate(asks)
            rates[label].append(count / (perf_counter() - began))
    return [Figure(f"{OURS}, questions behind {label}", "jobs/s", rates[label]) for label in rates]


def _redone_after_a_kill(
    box: clusters.Box, graph: graphmill.Graph, prompts: Prompts, count: int
) -> int:
    texts = [prompts.text(8 + at % 8) for at in range(count)]
    group = graph.submit_all(texts, params={"max_tokens": 8}, tags="killed")
    wait_until(lambda: group.progress().succeeded >= count // 3, timeout=600)
    [worker] = box.client.workers()
    [process] = [p for p in box.processes("graphmill_worker.process") if p.pid == worker.pid]
    process.kill()
    assert len(list(group.results())) == count
    jobs = box.client.jobs(tags=["killed"], limit=count)
    assert len(jobs) == count
    return sum(job.snapshot is None or job.snapshot.attempts > 1 for job in jobs)


@contextmanager
def _peer(plan: Plan, name: str) -> Iterator[Generator]:
    environment = install("generators")
    program = ["-m", "benchmarks.peers.serving.with_generators", name, MODEL, plan.folder()]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = list(map(str, [environment.python, *program, plan.device]))
    with subprocess.Popen(command, env=environment.variables(), **pipes) as process:

        def generate(asks: list[Ask]) -> list[list[int]]:
            assert process.stdout
            print(json.dumps([ask[1:] for ask in asks]), file=process.stdin, flush=True)
            return list(json.loads(process.stdout.readline()))

        yield generate
