"""The jobs that every contestant is given, one row each, and PyTorch's answers to them."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count, cycle, islice
from typing import Any

import numpy as np
import torch

import graphmill
from benchmarks import models
from benchmarks.models import Array, Eager, Inputs
from benchmarks.plans import ROOT, Plan
from graphmill_models import limits

_stamps = count(1)


@dataclass
class Workload:
    name: str
    device: str
    pool: list[Inputs]
    """A round is a whole number of passes over these."""
    batch: int
    """The most rows in a batch: for Graphmill, the plain loop and a client that batches by hand."""
    peer_batch: int
    """The most requests that a peer joins, in the order of their arrival."""
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.eager = Eager(self.name, self.device)
        self.answers = np.concatenate([self.eager.run(job) for job in self.pool])

    def jobs(self, number: int) -> list[Inputs]:
        return [_unseen(job) for job in islice(cycle(self.pool), number)]

    def check(self, outputs: Sequence[Array], number: int) -> None:
        """The outputs must be the answers to `jobs(number)`."""
        expected = np.resize(self.answers, (number, self.answers.shape[1]))
        # A GPU convolves in TF32 by default, so there a batch's size moves the third digit.
        tolerance = 1e-3 if self.device == "cpu" else 3e-2
        got = np.concatenate(outputs).reshape(expected.shape)
        np.testing.assert_allclose(got, expected, tolerance, tolerance, equal_nan=False)

    def add_to(self, session: graphmill.Session) -> graphmill.Graph:
        example = {name: torch.from_numpy(a) for name, a in models.join(self.pool[:2]).items()}
        module = models.load(self.name)
        return session.add_graph(
            self.name, module, example=example, max_batch=self.batch, **self.options
        )


class Texts:
    """Raw sentences, and the vectors that sentence-transformers gives each by itself."""

    def __init__(self, plan: Plan) -> None:
        from sentence_transformers import SentenceTransformer

        self.pool = reviews()[: plan.size(128, 8)]
        self.model = SentenceTransformer(models.MINILM, device=plan.device)
        self._answers = np.asarray(self.model.encode(self.pool, batch_size=1))

    def jobs(self, number: int) -> list[str]:
        return list(islice(cycle(self.pool), number))

    def answers(self, number: int) -> Array:
        return np.resize(self._answers, (number, self._answers.shape[1]))

    def check(self, outputs: Sequence[Array], number: int) -> None:
        """So tightly that no contestant can have lowered the precision."""
        np.testing.assert_allclose(
            np.stack(outputs), self.answers(number), 0, 1e-5, equal_nan=False
        )


def tiny(plan: Plan) -> Workload:
    rows = np.random.default_rng(0).standard_normal((512, 1, 256), np.float32)
    return Workload("tiny", plan.device, [{"x": row} for row in rows], batch=256, peer_batch=64)


def text(plan: Plan) -> Workload:
    # A compile that began by itself would take a core from whichever contestant had the turn.
    options = {"pad": {"input_ids": 0, "attention_mask": 0}, "compile": "never"}
    batches = (16, 4) if plan.device == "cpu" else (64, 64)
    return Workload("text", plan.device, sentences()[: plan.size(128, 8)], *batches, options)


def image(plan: Plan) -> Workload:
    shape = (plan.size(16, 4), 1, 3, 224, 224)
    pool = [{"pixel_values": p} for p in np.random.default_rng(0).standard_normal(shape, "float32")]
    for job in pool:
        job["pixel_values"].flat[0] = 0
    batches = (4, 4) if plan.device == "cpu" else (32, 32)
    return Workload("image", plan.device, pool, *batches, {"compile": "always"})


def reviews() -> list[str]:
    with open(ROOT / "examples/reviews.csv", newline="", encoding="utf-8") as file:
        return [row["text"] for row in csv.DictReader(file)]


def sentences(model: str = models.DISTILBERT) -> list[Inputs]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    encoded = [tokenizer(text, return_tensors="np") for text in reviews()]
    return [{name: tokens[name] for name in ("input_ids", "attention_mask")} for tokens in encoded]


def _unseen(job: Inputs) -> Inputs:
    """Graphmill uploads a large tensor once, so each gets a mark too faint to move its answer."""
    if all(array.nbytes <= limits.INLINE_BYTES for array in job.values()):
        return job
    marked = {name: array.copy() for name, array in job.items()}
    for array in marked.values():
        array.flat[0] = next(_stamps) * 1e-12
    return marked
