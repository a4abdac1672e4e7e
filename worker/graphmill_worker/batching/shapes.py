"""The shapes of a graph's outputs for given inputs, found without computing anything.

A signature is true of sizes from 2 up. At a size of 1, `squeeze()` drops one axis more, so a job
of one row gets a scalar where the signature says `[rows]`, or fails in a later layer. Batches are
joined and divided in the signature's shapes, and each job then gets the shapes that it has alone.
"""

from collections.abc import Sequence
from functools import cached_property

import torch

from graphmill_models.graph import operators
from graphmill_models.graph.graphs import Graph
from graphmill_models.tensors import Shape
from graphmill_worker.graphs.modules import build_module, release_module

Shapes = tuple[Shape, ...]
"""One for each input, or for each output."""

_SQUEEZES = ("aten.squeeze", "aten.squeeze_", "aten.squeeze_copy")
_REMEMBERED = 4096
_META = torch.device("meta")


class OutputShapes:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._signature = graph, graph.signature
        self.squeezes = any(operators.family(node.op) in _SQUEEZES for node in graph.body.walk())
        self._derived: dict[Shapes, Shapes] = {}
        self._at_ones: dict[tuple[bool, ...], Shapes | None] = {}

    def declared(self, inputs: Shapes) -> Shapes:
        """As the signature has them, with the rows on axis 0."""
        if (outright := self._read_off(inputs)) is not None:
            return outright
        if inputs not in self._derived:
            if len(self._derived) >= _REMEMBERED:
                self._derived.clear()
            self._derived[inputs] = self._run_hollow(inputs)
        return self._derived[inputs]

    def can_share(self, inputs: Shapes) -> bool:
        """Whether such inputs give the declared outputs, or those without some axes of size 1."""
        return self._like(inputs) is not None

    def can_pad(self, inputs: Shapes) -> bool:
        """Not where a derived size is 1 and is squeezed away, since padding would bring it back."""
        if not self.squeezes or not self._runs_hollow:
            return True
        try:
            return self._has_declared_ranks(self.declared(inputs))
        except Exception:
            return False

    def squeezed(self, inputs: Shapes) -> Shapes | None:
        """What such inputs give alone, if that is not what is declared."""
        if not (like := self._like(inputs)):
            return None
        return tuple(map(_resized, like, self.declared(inputs)))

    def keep_apart(self, inputs: Shapes) -> None:
        """For sizes of 1 that turn out to fail: a run without values skips some checks."""
        self._at_ones[self._ones(inputs)] = None

    def _ones(self, inputs: Shapes) -> tuple[bool, ...]:
        return tuple(
            size == 1 and isinstance(name, str)
            for port, shape in zip(self._signature.inputs, inputs, strict=True)
            for name, size in zip(port.shape, shape, strict=True)
        )

    def _like(self, inputs: Shapes) -> Shapes | None:
        """The outputs of some inputs that have their 1s in the same places.

        Empty if those are as declared, and None if they cannot be made so.
        """
        if not self.squeezes:
            return ()
        ones = self._ones(inputs)
        if any(ones) and ones not in self._at_ones:
            self._at_ones[ones] = self._try(inputs)
        return self._at_ones.get(ones, ())

    def _try(self, inputs: Shapes) -> Shapes | None:
        try:
            found = self._run_hollow(inputs)
        except Exception:
            # Some graphs never run without values. Then only the guard can tell.
            return None if self._runs_hollow else ()
        if (declared := self._read_off(inputs)) is None:
            return () if self._has_declared_ranks(found) else None
        if found == declared:
            return ()
        return (
            found if list(map(_without_ones, found)) == list(map(_without_ones, declared)) else None
        )

    def _has_declared_ranks(self, outputs: Shapes) -> bool:
        return list(map(len, outputs)) == [len(port.shape) for port in self._signature.outputs]

    def _read_off(self, inputs: Shapes) -> Shapes | None:
        """None if some size is derived, which the signature gives only as text."""
        known: dict[int | str, int] = {}
        for port, shape in zip(self._signature.inputs, inputs, strict=True):
            known.update(zip(port.shape, shape, strict=True))
        outputs = self._signature.outputs
        if any(isinstance(n, str) and n not in known for port in outputs for n in port.shape):
            return None
        return tuple(tuple(known[n] if isinstance(n, str) else n for n in p.shape) for p in outputs)

    @cached_property
    def _runs_hollow(self) -> bool:
        try:
            self._run_hollow(tuple(spec.shape for spec in self._signature.example().values()))
        except Exception:
            return False
        return True

    @cached_property
    def _hollow_module(self) -> torch.fx.GraphModule:
        module = build_module(self._graph, _META)
        release_module(module)
        return module

    def _run_hollow(self, inputs: Shapes) -> Shapes:
        specs = [(variable.shape, variable.dtype) for variable in self._graph.variables]
        specs += [(shape, p.dtype) for shape, p in zip(inputs, self._signature.inputs, strict=True)]
        hollow = [torch.empty(shape, dtype=getattr(torch, t), device=_META) for shape, t in specs]
        return shapes_of(self._hollow_module(*hollow))


def shapes_of(tensors: Sequence[torch.Tensor]) -> Shapes:
    return tuple(tuple(tensor.shape) for tensor in tensors)


def reshaped(tensors: Sequence[torch.Tensor], shapes: Shapes | None) -> list[torch.Tensor]:
    return list(map(torch.reshape, tensors, shapes) if shapes else tensors)


def _without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _resized(like: Shape, declared: Shape) -> Shape:
    sizes = iter(_without_ones(declared))
    return tuple(1 if size == 1 else next(sizes) for size in like)
