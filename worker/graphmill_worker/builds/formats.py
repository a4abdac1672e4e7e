"""Variable formats: the layout and dtype in which a build wants each of its variables.

The scheduler counts each variable's format changes, and a task carries its session's total.
"""

from typing import NamedTuple

import torch

from graphmill_models.api.protocol import Format

_MEMORY_FORMATS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}


class VariableFormat(NamedTuple):
    """One of the session's variables, in one format."""

    name: str
    format: Format


def exact(dtype: str) -> Format:
    return Format("contiguous", dtype)


def formatted(tensor: torch.Tensor, wanted: Format, *, copy: bool = False) -> torch.Tensor:
    dtype, layout = getattr(torch, wanted.dtype), _MEMORY_FORMATS[wanted.layout]
    return tensor.to(dtype, copy=copy, memory_format=layout)
