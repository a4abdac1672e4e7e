"""Tests of graphs that write nothing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import graphmill
from graphmill.api.blocking import Graph
from graphmill.selftest import models
from graphmill.selftest.bench import Bench, Inconclusive, WrongAnswer, comes_true, gap, results

TOLERANCES = {"exact": 1e-4, "bf16": 3e-2, "fp16": 4e-3}
"""The first is too tight for TF32, so it also shows that float32 is exact."""

RECORDING_RELEASES = ("2.13", "2.14")
"""Of torch. On any other, a worker records no CUDA graph."""

_HEARTBEAT_SECONDS = 10.0
"""Long enough for a worker's counters to arrive."""


def images(bench: Bench) -> str:
    torch.manual_seed(0)
    model, batches = models.image_classifier(), [torch.randn(n, 3, 32, 32) for n in [1, 2, 3] * 8]
    graph = bench.session().add_graph("images", model, example=batches[1], max_batch=16)
    worst = _compare("a convolutional network", graph, model, batches)
    return f"a convolutional network is within {worst:.0e} of the CPU"


def uneven_text(bench: Bench) -> str:
    torch.manual_seed(0)
    model, session = models.TextEncoder().eval(), bench.session(max_batch=8, pad={"ids": 0})
    texts = [torch.randint(1, models.VOCABULARY, (1, length)) for length in range(2, 200, 5)]
    session.add_graph("text", model, example=texts[1].repeat(2, 1))
    found = []
    for precision, tolerance in TOLERANCES.items():
        graph = session.copy_graph("text", precision, precision=precision)
        worst = _compare(f"attention at precision={precision!r}", graph, model, texts, tolerance)
        found.append(f"{worst:.0e} ({precision})")
    return f"attention over {len(texts)} lengths is within {', '.join(found)} of the CPU"


def large_tensors(bench: Bench) -> str:
    """More than all of a worker's pinned buffers hold, and no whole number of them."""
    torch.manual_seed(0)
    model, x = models.Negation(), torch.randn(9_000_001)
    graph = bench.session().add_graph("negate", model, example=x[:8].clone())
    _compare("a large tensor", graph, model, [x], tolerance=0)
    return f"{x.nbytes >> 20} MiB went to the device and came back bit for bit"


def operators_of_the_cpu(bench: Bench) -> str:
    torch.manual_seed(0)
    model, session = models.OperatorsOfTheCpu(), bench.session()
    x, cuts = torch.randn(8, 8), torch.tensor([2, 5])
    graph = session.add_graph("operators", torch.export.export(model, (x,)))
    splitting = session.submit_op("tensor_split", x, cuts)
    solving = session.submit_op("linalg_lstsq", x[:, :3], x[:, 3:], driver="gelsd")
    got, parts, solved = results([graph.submit(x), splitting, solving])
    for name, expected in model(x).items():
        gap(name, [got[name]], [expected], TOLERANCES["exact"])
    gap("tensor_split", parts.values(), x.tensor_split(cuts), 0)
    gap(
        "lstsq",
        solved.values(),
        torch.linalg.lstsq(x[:, :3], x[:, 3:], driver="gelsd"),
        TOLERANCES["exact"],
    )
    return f"{', '.join(got)}, tensor_split and lstsq give the CPU's answers"


def repeated_shapes(bench: Bench) -> str:
    torch.manual_seed(0)
    model, session = models.many_small_layers(), bench.session(compile="auto")
    graph = session.add_graph("small", model, example=torch.randn(4, 32))
    worst = _compare("a repeated batch", graph, model, torch.randn(30, 4, 32).unbind())
    # A CUDA graph that went on reading the old weight would be wrong from here on.
    session.set_variable("0.weight", model.get_parameter("0.weight").detach().neg_())
    worst = max(worst, _compare("a new weight", graph, model, torch.randn(30, 4, 32).unbind()))
    answers = f"60 batches of one shape are within {worst:.0e} of the CPU"
    if bench.device == "cpu":
        return f"a CPU records none, and {answers}"
    if (release := ".".join(torch.__version__.split(".")[:2])) not in RECORDING_RELEASES:
        remedy = f"It costs only speed. Install torch {' or '.join(RECORDING_RELEASES)}."
        raise Inconclusive(f"none is recorded on torch {release}, though {answers}", remedy)
    if not comes_true(lambda: bench.counter("cuda_graph_swaps"), _HEARTBEAT_SECONDS):
        remedy = "It costs only speed. The log in the report says why."
        raise Inconclusive(f"none was kept, though {answers}", remedy)
    return f"they replay, and {answers}"


def bad_index(bench: Bench) -> str:
    """On a GPU this fails an assertion in a kernel, and the worker must start again."""
    torch.manual_seed(0)
    model, good, bad = nn.Embedding(4, 8), torch.tensor([1, 2]), torch.tensor([1, 99])
    graph = bench.session().add_graph("lookup", model, example=good)
    first, guilty, last = graph.submit_many([good, bad, good])
    try:
        results([guilty])
    except graphmill.JobFailed as failure:
        if "worker died" in str(failure):
            raise WrongAnswer(f"an index out of range was not recognised: {failure}") from None
    else:
        raise WrongAnswer("an index out of range gave an answer")
    gap("a neighbour's answer", _outputs([first, last]), [model(good).detach()] * 2, 0)
    return "an index out of range fails its own job, and no other"


def _compare(
    what: str,
    graph: Graph,
    model: nn.Module,
    inputs: Sequence[Tensor],
    tolerance: float = TOLERANCES["exact"],
) -> float:
    jobs = graph.submit_many(inputs)
    with torch.no_grad():
        return gap(what, _outputs(jobs), map(model, inputs), tolerance)


def _outputs(jobs: Sequence[graphmill.Job]) -> list[Any]:
    return [result["output"] for result in results(jobs)]
