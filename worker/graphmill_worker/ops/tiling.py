"""Splits a single op whose tensors exceed the memory budget into pieces that fit.

Inputs and outputs stay on the host. Only one tile's share of them is on the device at a time.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from graphmill_models.graph import operators

Region = tuple[slice, ...]


@dataclass(frozen=True)
class Tile:
    """One call of the operator on parts of its arguments, which gives a part of its outputs."""

    arguments: Mapping[str, Any]
    """Those that differ from the whole call's, under their names in the operator's schema."""
    region: Region
    """Where the result goes in each output."""
    partial: bool = False
    """Whether it is one term of a sum. All the terms of a region come one after another."""


Tiler = Callable[[Mapping[str, Any], Sequence[torch.Tensor], int], Iterator[Tile]]
"""Takes the arguments by name, the outputs to be filled, and the bytes that a tile may use."""


def elementwise(
    arguments: Mapping[str, Any], outputs: Sequence[torch.Tensor], budget: int
) -> Iterator[Tile]:
    # A tensor without axes stays whole, because it takes part in type promotion as a number does.
    tensors = {k: v for k, v in arguments.items() if isinstance(v, torch.Tensor) and v.dim()}
    shape = outputs[0].shape
    element = sum(tensor.element_size() for tensor in (*tensors.values(), *outputs))
    for region in _regions(shape, _fit(shape, lambda block: math.prod(block) * element, budget)):
        yield Tile({name: _part(tensor, region) for name, tensor in tensors.items()}, region)


def matmul(
    arguments: Mapping[str, Any], outputs: Sequence[torch.Tensor], budget: int
) -> Iterator[Tile]:
    """For any ranks that `torch.matmul` takes. It splits batches, rows, columns and the sum."""
    (left_name, left), (right_name, right) = list(arguments.items())[:2]
    output = outputs[0]
    has_rows, has_columns = left.dim() > 1, right.dim() > 1
    batch = output.shape[: output.dim() - has_rows - has_columns]
    rows, columns = left.shape[-2] if has_rows else 1, right.shape[-1] if has_columns else 1
    shape = (*batch, rows, columns, left.shape[-1])

    def cost(block: Sequence[int]) -> int:
        *batches, m, n, k = block
        return math.prod(batches) * (m * k + k * n + m * n) * output.element_size()

    # Each term of a split sum is rounded, which 16 bits would show: there, split it last.
    whole_sum = output.element_size() <= 2 and cost((1, 1, shape[-1])) <= budget
    block = _fit(shape, cost, budget, len(shape) - whole_sum)
    for *batches, m, n, k in _regions(shape, block):
        row, column = [m] * has_rows, [n] * has_columns
        parts = {
            left_name: _part(left, (*batches, *row, k)),
            right_name: _part(right, (*batches, k, *column)),
        }
        yield Tile(parts, (*batches, *row, *column), partial=block[-1] < shape[-1])


def _fit(
    shape: Sequence[int], cost: Callable[[Sequence[int]], int], budget: int, axes: int | None = None
) -> list[int]:
    """Halves the longest of the first `axes` axes until a block fits, or is one element."""
    block = [max(size, 1) for size in shape]
    while cost(block) > budget and (longest := max(block[:axes], default=1)) > 1:
        block[block.index(longest)] = (longest + 1) // 2
    return block


def _regions(shape: Sequence[int], block: Sequence[int]) -> Iterator[Region]:
    spans = [
        [slice(start, start + step) for start in range(0, max(size, 1), step)]
        for size, step in zip(shape, block, strict=True)
    ]
    return itertools.product(*spans)


def _part(tensor: torch.Tensor, region: Region) -> torch.Tensor:
    """What a tensor that is broadcast gives to a region."""
    spans = zip(tensor.shape, region[len(region) - tensor.dim() :], strict=True)
    return tensor[tuple(slice(None) if size == 1 else span for size, span in spans)]


TILERS: Mapping[str, Tiler] = dict.fromkeys(operators.ELEMENTWISE, elementwise) | dict.fromkeys(
    ("aten.bmm", "aten.dot", "aten.linalg_matmul", "aten.matmul", "aten.mm", "aten.mv"), matmul
)
