"""Tests of training steps, and of replaying them."""

import os
import signal
from typing import Any

import torch
from torch import Tensor

from graphmill.api.blocking import Graph, Session
from graphmill.selftest import models
from graphmill.selftest.bench import Bench, WrongAnswer, gap, results

_STEPS = 12
_TOLERANCE = 2e-3
_ADAM: dict[str, Any] = {"lr": 1e-3, "eps": 1e-4}
"""With the usual `eps`, a gradient that is only rounding would move its weight by a whole `lr`."""


def steps(bench: Bench) -> str:
    torch.manual_seed(0)
    model, batches, session = models.Learner(dropout=0.0), _batches(), bench.session()
    options = {"name": "AdamW", **_ADAM}
    jobs = _add(session, model, batches[0], optimizer=options, clip_norm=1.0).submit_many(batches)
    optimizer, losses = torch.optim.AdamW(model.parameters(), **_ADAM), []
    for batch in batches:
        optimizer.zero_grad()
        (loss := model(*batch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.detach())
    worst = gap("a loss", [result["output"] for result in results(jobs)], losses, _TOLERANCE)
    for name, value in _values(session).items():
        worst = max(worst, gap(repr(name), [value], [model.state_dict()[name]], _TOLERANCE))
    return f"the losses and weights of {_STEPS} steps are within {worst:.0e} of the CPU"


def replay(bench: Bench) -> str:
    """Two sessions take the same steps, and one of them loses its worker half way."""
    torch.manual_seed(0)
    model, batches = models.Learner(dropout=0.1), _batches()
    steady = bench.session(deterministic=True)
    _add(steady, model, batches[0], optimizer={"name": "AdamW"})
    bench.sessions.append(crashed := steady.fork(f"{steady.name}-crashed"))

    def train(session: Session, numbers: range) -> None:
        chosen = [batches[number] for number in numbers]
        results(session.graph("train").submit_many(chosen, seed=list(numbers)))

    train(steady, range(_STEPS))
    expected = _values(steady)
    train(crashed, range(_STEPS // 2))
    unsaved = (info := crashed.info()).unsaved
    [home] = [worker for worker in bench.client.workers() if worker.id == info.home]
    os.kill(home.pid, signal.SIGKILL)
    train(crashed, range(_STEPS // 2, _STEPS))
    if drift := crashed.info().drift:
        raise WrongAnswer(drift)
    for name, value in _values(crashed).items():
        if value.tobytes() != expected[name].tobytes():
            raise WrongAnswer(f"{name!r} has other bits after a replay than without one")
    return f"the worker was killed, and {unsaved} deterministic steps were replayed bit for bit"


def _add(session: Session, model: models.Learner, example: Any, **options: Any) -> Graph:
    """Unchecked, since that takes seconds, and the test itself compares more."""
    return session.add_graph("train", model, example=example, check=False, **options)


def _batches() -> list[tuple[Tensor, Tensor]]:
    ids = torch.randint(models.VOCABULARY, (_STEPS, 8, 24))
    return [(batch.clone(), batch[:, 0] % models.CLASSES) for batch in ids]


def _values(session: Session) -> dict[str, Any]:
    jobs = {name: session.get_variable(name, wait=False) for name in session.variables()}
    return dict(zip(jobs, results(jobs.values()), strict=True))
