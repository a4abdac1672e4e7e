"""The operator `graphmill.attention`. A step of generation says what it does, while it runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from graphmill_models.errors import InvalidGraph
from graphmill_models.graph.operators import ATTENTION
from graphmill_models.graph.steps import ATTENTION_SCHEMA

Kernel = Callable[..., torch.Tensor]

_kernel: ContextVar[Kernel | None] = ContextVar("attention", default=None)


@contextmanager
def attending_with(kernel: Kernel) -> Iterator[None]:
    token = _kernel.set(kernel)
    try:
        yield
    finally:
        _kernel.reset(token)


def _attend(*arguments: Any) -> torch.Tensor:
    if (kernel := _kernel.get()) is None:
        raise InvalidGraph(f"{ATTENTION} runs only in the graph of an hf: model that generates")
    return kernel(*arguments)


def register() -> None:
    name = ATTENTION.replace(".", "::")
    if not hasattr(torch.ops.graphmill, "attention"):  # A client in this process defines it too.
        torch.library.define(name, ATTENTION_SCHEMA)
    torch.library.impl(name, ("cpu", "cuda"), _attend)
