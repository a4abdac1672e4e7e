"""The models of a chaos run, their inputs, and what plain PyTorch makes of them."""

import os
import tempfile
from dataclasses import replace
from functools import cache, partial
from unittest import mock

import numpy as np
import torch
from torch import nn

from graphmill import hf
from tests.generators import original, save_generator

WORDS, FEATURES, CLASSES, ROWS = 1000, 12, 3, 8
OPTIMIZER = {"name": "AdamW", "lr": 0.01}


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(WORDS, 32)
        self.head = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 8))

    def forward(self, ids):
        return self.head(self.table(ids).mean(1))


class Learner(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(FEATURES, 32),
            nn.BatchNorm1d(32),
            nn.ReLU(),
            nn.Dropout(0.3),
            nn.Linear(32, CLASSES),
        )

    def forward(self, x, y):
        return nn.functional.cross_entropy(self.net(x), y)


class Accumulator(nn.Module):
    """Its weight, its input, its output and its new value are four blobs."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.rand(20_000))

    def forward(self, x):
        return -self.total.add_(x)


def fresh(kind):
    torch.manual_seed(0)
    return kind()


def words(rng, rows=1, bad=False):
    """A bad one has the right shape, so only a worker can find the fault, inside a batch."""
    ids = rng.integers(WORDS, size=(rows, 6))
    ids[0, 0] += WORDS * bad
    return (ids,)


def examples(rng, bad=False):
    """A bad one fails in the loss, after BatchNorm has updated its statistics."""
    x = rng.standard_normal((ROWS, FEATURES), np.float32)
    return x, x[:, :CLASSES].argmax(1) + CLASSES * bad


def tensors(inputs):
    return tuple(map(torch.from_numpy, inputs))


@cache
def scorer_program():
    example = tensors(words(np.random.default_rng(0), rows=2))
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    return torch.export.export(fresh(Scorer).eval(), example, dynamic_shapes=shapes)


@cache
def learner_program(training):
    example = tensors(examples(np.random.default_rng(0)))
    return torch.export.export(fresh(Learner).train(training), example)


@cache
def accumulator_program():
    return torch.export.export(fresh(Accumulator), (torch.zeros(20_000),))


@cache
def accumulation():
    """The values of one step of it."""
    model = fresh(Accumulator)
    weight, x = model.total.clone(), torch.rand(20_000)
    values = {"weight": weight, "input": x, "output": model(x), "variable": model.total}
    return {name: value.numpy() for name, value in values.items()}


@cache
def talker():
    """Its export, and transformers' model and tokenizer."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, GRAPHMILL_CACHE=folder),
    ):
        saved = save_generator(f"{folder}/model")
        model = hf.load(saved)
        weights = {name: bytes(read()) for name, read in model.converted.weights.items()}
        in_memory = {name: partial(memoryview, data) for name, data in weights.items()}
        return replace(model, converted=replace(model.converted, weights=in_memory)), *original(
            saved
        )


def prompt(rng, bad=False):
    """Many begin alike. A bad one is too long, which only a worker can tell."""
    return (
        "Dear all, as you know: " * rng.integers(3) + str(rng.integers(10**6)) + "x" * 300 * bad,
    )


def add_learner(session):
    """Gives the graph that trains, and the graph that evaluates on the same variables."""
    return (
        session.add_graph("train", learner_program(True), optimizer=OPTIMIZER, loss="output"),
        session.add_graph("evaluate", learner_program(False), compile="never"),
    )


def weights_of(session):
    names = fresh(Learner).state_dict()
    reads = {name: session.get_variable(name, wait=False) for name in names}
    return {name: job.result() for name, job in reads.items()}


class PlainLoop:
    """The training loop that a session of `add_learner` must equal."""

    def __init__(self):
        self._model = fresh(Learner)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=OPTIMIZER["lr"])

    def step(self, inputs, seed):
        torch.default_generator.manual_seed(seed)
        loss = self._model.train()(*tensors(inputs))
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach().numpy()

    def evaluate(self, inputs):
        with torch.no_grad():
            return self._model.eval()(*tensors(inputs)).numpy()

    def differing(self, weights):
        """The names of the parameters and buffers that are not bit-equal to these."""
        return [
            name
            for name, value in self._model.state_dict().items()
            if name not in weights or weights[name].tobytes() != value.numpy().tobytes()
        ]
