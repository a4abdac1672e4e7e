"""Variable formats: the layout and dtype in which a build wants each of its variables.

The scheduler counts each variable's format changes, and a task carries its session's total.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from graphmill_models.api.protocol import Format
from graphmill_worker.graphs.fusions import Derivation
from graphmill_worker.torch_internals import pack_weight

_MEMORY_FORMATS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}


class VariableFormat(NamedTuple):
    """One of the session's variables, in one format."""

    name: str
    format: Format
    derivation: Derivation | None = None
    """If a kernel takes something that is made from it, as a weight with a norm folded in."""

    @property
    def sources(self) -> tuple[str, ...]:
        """The variables that it must follow."""
        others = self.derivation.others if self.derivation else ()
        return self.name, *(name for name in others if name is not None)

    def made_from(self, value_of: Callable[[str], torch.Tensor]) -> torch.Tensor:
        """Always a new tensor: kernels may round otherwise on memory that torch has not aligned."""
        if self.derivation is None:
            return formatted(value_of(self.name), self.format, copy=True)
        make, others, settings = self.derivation
        values = [
            None if name is None else value_of(name).detach() for name in (self.name, *others)
        ]
        return make(*values, *settings)


def exact(dtype: str) -> Format:
    return Format("contiguous", dtype)


def formatted(tensor: torch.Tensor, wanted: Format, *, copy: bool = False) -> torch.Tensor:
    dtype = getattr(torch, wanted.dtype)
    if layout := _MEMORY_FORMATS.get(wanted.layout):
        return tensor.to(dtype, copy=copy, memory_format=layout)
    rows = tensor.detach().T if wanted.layout == "packed_transposed" else tensor.detach()
    return pack_weight(rows.to(dtype).contiguous())


def unpacked(tensor: torch.Tensor, held: Format) -> torch.Tensor:
    if not tensor.is_mkldnn:
        return tensor
    return tensor.to_dense().T if held.layout == "packed_transposed" else tensor.to_dense()
