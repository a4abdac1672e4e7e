"""Two training runs that do not fit one worker together, against one run alone."""

from itertools import count
from time import perf_counter

import torch
from torch import nn

import graphmill
from benchmarks import clusters
from benchmarks.findings import Figure, Findings, Target
from benchmarks.plans import Plan

WIDTH, LAYERS = 1024, 6
BUDGET = "160MiB"
"""With its gradients and AdamW's two moments, one run takes 96 MiB."""

_names = (f"run-{number}" for number in count())


class _Autoencoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.mse_loss(self.layers(x), x)


def swapping(plan: Plan) -> Findings:
    steps, model = plan.size(200, 20), _Autoencoder()
    batches = list(torch.randn(steps, 8, WIDTH))
    rates: dict[int, list[float]] = {1: [], 2: []}
    losses = set()
    with clusters.fleet(plan) as fleet:
        fleet.start_worker(plan.device, memory=BUDGET)
        for _ in range(plan.rounds):
            for runs, measured in rates.items():
                seconds, last = _train(fleet.client, model, batches, runs)
                measured.append(runs * steps / seconds)
                losses.update(last)
        evictions = fleet.workers()[0].counters.get("evictions", 0)
    if not evictions:
        raise RuntimeError(f"both runs fitted in {BUDGET}, so nothing was measured")
    if plan.device == "cpu" and len(losses) > 1:
        raise RuntimeError(f"the same steps ended in different losses: {losses}")
    alone = Figure("One run alone", "steps/s", rates[1])
    together = Figure("Two runs that do not fit together", "steps/s", rates[2])
    label = "two training runs that do not fit together, against one alone"
    sizes = (
        f"{plan.rounds} rounds of {steps} steps a run, all queued at once, on a worker with a "
        f"budget of {BUDGET}. Each run takes 96 MiB. The worker made {evictions} evictions in all."
    )
    target = Target(label, together.value / alone.value, "times", least=0.8)
    return Findings(sizes, [alone, together], [target])


def _train(
    client: graphmill.Client, model: nn.Module, batches: list[torch.Tensor], runs: int
) -> tuple[float, list[float]]:
    """The seconds that so many runs take, loading included, and the last loss of each."""
    sessions = [client.session(next(_names)) for _ in range(runs)]
    adam = {"name": "AdamW", "lr": 1e-4}
    graphs = [
        session.add_graph("train", model, example=batches[0], optimizer=adam, loss="output")
        for session in sessions
    ]
    began = perf_counter()
    queued = [graph.submit_many(batches) for graph in graphs]
    losses = [float(jobs[-1].result()["output"]) for jobs in queued]
    seconds = perf_counter() - began
    for session in sessions:
        session.delete()
    return seconds, losses
