"""A user's program, in three parts that may each be run by another version of Graphmill.

It uses only what the first release documents, and imports nothing from the tests.
`begin` does some work, `leave` submits more and does not wait, and `collect` gathers it all.
"""

import os
import pickle
import sys
import traceback
from contextlib import suppress
from functools import cache

import numpy as np
import torch
from torch import nn

import graphmill

ADAMW = {"name": "AdamW", "lr": 0.01}
SAVED, UNSAVED, ALL = 4, 7, 10
"""The steps that a checkpoint covers, that have succeeded, and that were submitted."""
TEXTS = ["good film", "The film was bad, in Paris."]
LARGE = 20_000
"""So many rows make a tensor a blob."""


class Classifier(nn.Module):
    """It has buffers and randomness, so a replay must restore more than weights."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.25), nn.Linear(8, 3)
        )

    def forward(self, x, labels):
        return {"loss": nn.functional.cross_entropy(self.layers(x), labels)}


class Affine(nn.Module):
    """Its rows cannot round otherwise in a batch."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor([0.1, -1.7]))

    def forward(self, x):
        return x * self.scale + 0.3


def batch(step):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(6, 4, generator=generator), torch.randint(3, (6,), generator=generator)


def rows(seed, count=1):
    return np.random.default_rng(seed).standard_normal((count, 2), np.float32)


@cache
def affine_export():
    shapes = ({0: torch.export.Dim("rows", max=LARGE)},)
    return torch.export.export(Affine(), (torch.ones(2, 2),), dynamic_shapes=shapes)


def _train(session, steps):
    return session.graph("train").submit_many(map(batch, steps), seed=list(steps))


def _interrupted(items):
    yield from items
    raise InterruptedError


def begin(client, name, model):
    """Gives the ids of jobs that have ended, by what they are."""
    serving = client.session(name)
    graph = serving.add_graph("affine", affine_export(), max_batch=LARGE, compile="never")
    jobs = {
        "small": graph.submit(rows(0), tags=["first"]),
        "large": graph.submit(rows(1, LARGE)),
        "keyed": graph.submit(rows(2), key="done"),
        "failed": serving.submit_op("mm", rows(3), rows(3)),
    }
    list(graph.submit_all(map(rows, range(5)), name="done", meta={"by": "me"}).results())
    if model:
        texts = serving.add_graph("texts", f"hf:{model}", compile="never")
        jobs["text"] = texts.submit(texts.encode(TEXTS[0]))
    for job in jobs.values():
        job.wait()

    training = client.session(f"{name}-training")
    training.add_graph("train", Classifier(), example=batch(0), optimizer=ADAMW, summary="loss")
    _train(training, range(SAVED))
    training.checkpoint("saved")
    training.fork(f"{name}-fork", checkpoint="saved")
    _train(training, range(SAVED, UNSAVED))[-1].result()
    assert training.info().unsaved == UNSAVED - SAVED
    return {what: job.id for what, job in jobs.items()}


def leave(client, name, ids):
    """Gives `ids` with those of the new jobs."""
    serving = client.session(name)
    graph = serving.graph("affine")
    jobs = {"waiting": graph.submit(rows(4, LARGE))}
    jobs["keyed later"] = graph.submit(rows(5), key="due")
    jobs["chained"] = graph.submit(jobs["waiting"].output())
    jobs["chained to a result"] = graph.submit(client.job(ids["large"]).output())
    with serving.stream() as stream:
        first = serving.submit_op("neg", rows(6), stream=stream)
        jobs["streamed"] = serving.submit_op("mul", first.output(), 3, stream=stream)
    if "text" in ids:
        texts = serving.graph("texts")
        jobs["text later"] = texts.submit(texts.encode(TEXTS[1]))
    graph.submit_all(map(rows, range(10, 15)), name="waiting")
    with suppress(InterruptedError):
        graph.submit_all(_interrupted(map(rows, range(20, 23))), name="interrupted")

    paused = client.session(f"{name}-paused")
    paused.pause()
    graph = paused.add_graph("affine", affine_export(), compile="never")
    jobs["before a write"] = graph.submit(rows(7))
    paused.set_variable("scale", np.ones(2, np.float32), wait=False)
    jobs["after a write"], jobs["cancelled"] = graph.submit(rows(7)), graph.submit(rows(8))
    jobs["cancelled"].cancel()

    training = client.session(f"{name}-training")
    _train(training, range(UNSAVED, ALL))
    training.checkpoint("last", wait=False)
    _train(client.session(f"{name}-fork"), [100, 101])
    return ids | {what: job.id for what, job in jobs.items()}


def collect(client, name, ids):
    """Gives every answer and trained weight, as plain values."""
    serving, paused = client.session(name), client.session(f"{name}-paused")
    graph = serving.graph("affine")
    jobs = {what: client.job(id) for what, id in ids.items()}
    assert jobs["before a write"].status() == "queued"
    paused.resume()
    assert jobs.pop("failed").status() == "failed"
    assert jobs["cancelled"].status() == "cancelled"
    jobs["retried"] = jobs.pop("cancelled").retry()
    assert graph.submit(rows(2), key="done").id == ids["keyed"]
    assert graph.submit(rows(5), key="due").id == ids["keyed later"]
    assert [job.id for job in client.jobs(session=name, tags=["first"])] == [ids["small"]]
    assert serving.group("done").meta == {"by": "me"}
    assert serving.group("interrupted").progress().submitted > 0
    graph.submit_all(map(rows, range(20, 25)), name="interrupted")

    found = {}
    for what in jobs.keys() & {"text", "text later"}:
        result = jobs.pop(what).result()
        found[what] = result["logits"]
        found[f"label of {what}"] = serving.graph("texts").decode(result)["label"]
    found |= {what: job.result()["output"] for what, job in jobs.items()}
    for group in ("done", "waiting", "interrupted"):
        found[f"group {group}"] = [result["output"] for result in serving.group(group).results()]
    found["mapped"] = [result["output"] for result in graph.map(map(rows, range(3)))]
    found["run"] = graph.run(rows(9))["output"]

    training, fork = client.session(f"{name}-training"), client.session(f"{name}-fork")
    found["trained"], found["forked"] = _variables(training), _variables(fork)
    found["losses"] = [step["loss"].item() for step in training.graph("train").summaries().values()]
    assert training.info().drift is None
    # A step after a restore shows that the optimiser's state came back too.
    for checkpoint in ("saved", "last"):
        training.restore(checkpoint)
        _train(training, [200])
        found[f"restored to {checkpoint}"] = _variables(training)
    return found


def _variables(session):
    return {name: session.get_variable(name) for name in session.variables()}


def _serve_calls():
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while True:
        function, url, token, arguments = pickle.load(sys.stdin.buffer)
        try:
            with graphmill.connect(url, token) as client:
                reply = None, globals()[function](client, *arguments)
        except Exception:
            reply = traceback.format_exc(), None
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    _serve_calls()
