"""Ordinary models that, given the right input, hog a worker's time, its memory or the store."""

from functools import cache

import numpy as np
import torch
from torch._higher_order_ops import while_loop

_ROWS = ({0: torch.export.Dim.DYNAMIC},)


def number(value):
    """The input of every model here but `echo`."""
    return np.full((1, 1), value, np.float32)


FOR_EVER = number(np.inf)


def _count(x):
    start = torch.zeros_like(x)
    return while_loop(lambda n: (n < x).any(), lambda n: (torch.minimum(n + 1, x),), (start,))[0]


class Counter(torch.nn.Module):
    def forward(self, x):
        return _count(x)


class Tally(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("total", torch.zeros(1, width))

    def forward(self, x):
        self.total.add_(x)
        return _count(x) + 0 * self.total[:, :1]


class Fountain(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.width = width

    def forward(self, x):
        return x.repeat(1, self.width)


class Ballast(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("weight", torch.zeros(1, width))

    def forward(self, x):
        return x + self.weight[:, :1]


class Echo(torch.nn.Module):
    def forward(self, x):
        return x + 1


@cache
def counter():
    """Counts up to its input in a `while_loop`, so `FOR_EVER` never ends. It may be batched."""
    return torch.export.export(Counter(), (torch.ones(2, 1),), dynamic_shapes=_ROWS)


@cache
def tally(nbytes=4):
    """A writer that adds its input to `total`, a variable of that size, and counts up to it."""
    return torch.export.export(Tally(nbytes // 4), (torch.ones(1, 1),))


@cache
def fountain(nbytes):
    """Repeats each row's one number, for an output of so many bytes. It may be batched."""
    return torch.export.export(Fountain(nbytes // 4), (torch.ones(2, 1),), dynamic_shapes=_ROWS)


@cache
def ballast(nbytes):
    """A reader that needs a variable of that size."""
    return torch.export.export(Ballast(nbytes // 4), (torch.ones(1, 1),))


@cache
def echo():
    """Adds 1 to a float32 matrix of any size, so its output is as large as its input."""
    shapes = ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},)
    return torch.export.export(Echo(), (torch.ones(2, 2),), dynamic_shapes=shapes)
