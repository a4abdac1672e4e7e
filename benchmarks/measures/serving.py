"""Embeddings of raw text, one HTTP request a text, beside servers that were made for that."""

from functools import partial
from time import perf_counter

from benchmarks import clusters, loads
from benchmarks.findings import Figure, Findings, Target
from benchmarks.models import MINILM
from benchmarks.peers import servers
from benchmarks.plans import Plan
from benchmarks.races import ROUND_SECONDS, Lap, checked, race
from benchmarks.workloads import Texts

IN_FLIGHT = 64
OURS, LOOP = "Graphmill", "`encode` of a whole round, in one process"


def serving(plan: Plan) -> Findings:
    texts = Texts(plan)
    # On a CPU, these did best among 4, 8, 16 and 32 rows at once.
    rows = {"Infinity": 16, "Mosec": 8} if plan.device == "cpu" else {"Infinity": 32, "Mosec": 64}

    def in_process(jobs: list[str]) -> Lap:
        began = perf_counter()
        vectors = texts.model.encode(jobs, batch_size=rows["Mosec"])
        return Lap(perf_counter() - began, list(vectors))

    with clusters.box(plan) as box:
        box.client.session(clusters.SESSION).add_graph("embed", f"hf:{MINILM}", compile="never")
        endpoint = loads.embeddings(f"{box.client.url}/v1/embeddings", f"{clusters.SESSION}.embed")
        ours = partial(endpoint.run, in_flight=IN_FLIGHT)
        checked(texts, ours, len(texts.pool))
        with servers.start_embedders(plan, IN_FLIGHT, rows) as peers:
            theirs = {name: peer.contestant(IN_FLIGHT) for name, peer in peers.items()}
            figures = {
                f.label: f for f in race(plan, texts, {OURS: ours, **theirs, LOOP: in_process})
            }
    figures[LOOP].reference = True
    sizes = (
        f"{plan.rounds} rounds, each of whole passes over {len(texts.pool)} sentences: as many as "
        f"fill about {ROUND_SECONDS:g} s, with {IN_FLIGHT} requests in flight."
    )
    return Findings(
        sizes, list(figures.values()), _targets(figures[OURS], [figures[n] for n in peers])
    )


def _targets(ours: Figure, peers: list[Figure]) -> list[Target]:
    if not peers:
        return []
    best = max(peers, key=lambda figure: figure.value)
    label = f"embeddings, one HTTP request a text, against the best peer ({best.label})"
    return [Target(label, ours.value / best.value, "times", least=1.3)]
