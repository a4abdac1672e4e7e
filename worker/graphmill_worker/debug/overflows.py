"""Tells a NaN or an infinity that is a fault from the infinities that masks are made of."""

from collections.abc import Sequence
from typing import Any

import torch

from graphmill_models.graph import operators
from graphmill_worker.data.floats import finite, is_inexact, widened

_MIXING = operators.CONVOLUTIONS | {
    f"aten.{name}"
    for name in ("bilinear", "bmm", "einsum", "embedding", "linear", "matmul", "mm", "mv")
}
"""No mask passes through these, so an infinity that leaves one came from weights or data."""

_ADDING_FIRST = frozenset({"aten.addbmm", "aten.addmm", "aten.baddbmm"})
"""These add their first operand, which may be a mask, to a product of the others."""


def find_fault(operator: str, arguments: Sequence[Any], output: torch.Tensor) -> str | None:
    """What is wrong with one output of a node. `arguments` are flat, and as they were before it."""
    if is_finite(output):
        return None
    values = widened(output)
    if values.isnan().any():
        return "a NaN"
    if (values.isinf() & ~_intended(operators.family(operator), arguments, output)).any():
        return "an infinity"
    return None


def is_finite(tensor: torch.Tensor) -> bool:
    return not is_inexact(tensor) or bool(finite(tensor).all())


def _intended(family: str, arguments: Sequence[Any], output: torch.Tensor) -> torch.Tensor:
    """Where the output may be infinite, in a shape that broadcasts to its own."""
    intended = torch.zeros((), dtype=torch.bool, device=output.device)
    if family in _MIXING:
        return intended
    if family in _ADDING_FIRST:
        arguments = arguments[:1]
    # Where places correspond, a mask does not hide an overflow beside it.
    by_place = family in operators.ELEMENTWISE or family in _ADDING_FIRST
    for argument in arguments:
        if isinstance(argument, float) and abs(argument) >= torch.finfo(output.dtype).max:
            return ~intended
        if isinstance(argument, torch.Tensor) and is_inexact(argument):
            masked = _masked(argument).to(output.device)
            intended = intended | (masked if by_place else masked.any())
    return intended


def _masked(tensor: torch.Tensor) -> torch.Tensor:
    """The lowest finite value is a mask too. Adding to it, or casting it down, gives `-inf`."""
    values = widened(tensor)
    return values.isinf() | (values.real <= torch.finfo(tensor.dtype).min / 2)
