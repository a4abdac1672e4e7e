"""What a graph takes and gives, and the check that a job's inputs pass before it is accepted."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from textwrap import shorten

from msgspec import Struct
from msgspec.structs import replace

from graphmill_models.errors import InvalidGraph, InvalidInput
from graphmill_models.graph.expressions import Expression, evaluate, names, text
from graphmill_models.tensors import ITEM_BYTES, TensorSpec

UNKNOWN_SIZE = "?"
"""An output's size that depends on the values of the inputs."""

_REMEMBERED_SHAPES = 4096


class Port(Struct, frozen=True):
    """An input or an output. A dynamic size is text, such as `x.shape[0]` or `x.shape[0] + 1`."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"

    @property
    def is_number(self) -> bool:
        """Whether it is one floating-point number, as a loss must be."""
        return "float" in self.dtype and all(size == 1 for size in self.shape)


class Size(Struct, frozen=True, omit_defaults=True):
    """A dynamic size of the inputs. Axes that have the same one must be equal."""

    example: int
    min: int = 0
    max: int | None = None
    formula: Expression | None = None
    """Set when it follows from other sizes."""


class Signature(Struct, frozen=True, omit_defaults=True, dict=True):
    """Inputs in positional order, outputs, and the conditions on the inputs' sizes."""

    inputs: list[Port]
    outputs: list[Port]
    sizes: dict[str, Size] = {}
    guards: list[Expression] = []
    """What the export assumed. On sizes that break one, the graph's answer may be wrong."""

    def check(self, specs: Mapping[str, TensorSpec]) -> None:
        """Raises `InvalidInput` unless the graph is valid for inputs like these."""
        if specs.keys() != self._input_names:
            raise InvalidInput(self._wrong_names(specs))
        found: dict[str, int] = {}
        for port in self.inputs:
            _bind(port, specs[port.name], found)
        # Guards can run to thousands of terms, and jobs mostly repeat a few shapes.
        if (key := tuple(found.values())) not in self._passed:
            self._check_sizes(found)
            if len(self._passed) >= _REMEMBERED_SHAPES:
                self._passed.clear()
            self._passed.add(key)

    def keeping(self, outputs: Collection[str] | None) -> "Signature":
        """With only these outputs, if any are named."""
        if outputs is None:
            return self
        return replace(self, outputs=[port for port in self.outputs if port.name in outputs])

    def output_bytes(self, shapes: Iterable[Sequence[int]]) -> int:
        """The least that inputs of these shapes give. A size that is no input's counts as 1."""
        sizes: dict[int | str, int] = {}
        for port, shape in zip(self.inputs, shapes, strict=True):
            sizes.update(zip(port.shape, shape, strict=True))
        return sum(
            math.prod(n if isinstance(n, int) else sizes.get(n, 1) for n in port.shape)
            * ITEM_BYTES[port.dtype]
            for port in self.outputs
        )

    def accepts(self, specs: Mapping[str, TensorSpec]) -> bool:
        try:
            self.check(specs)
        except InvalidInput:
            return False
        return True

    def check_batchable(self) -> None:
        """Raises `InvalidGraph` unless jobs can be joined and split along axis 0."""
        if not self.inputs:
            raise InvalidGraph("max_batch needs a graph that has inputs")
        rows = {size for size in self._batch_sizes() if self.sizes[size].formula is None}
        for role, ports in (("input", self.inputs), ("output", self.outputs)):
            for port in ports:
                if not port.shape or port.shape[0] not in rows:
                    raise InvalidGraph(
                        "max_batch needs axis 0 of every input and output to be the dynamic "
                        f"batch size, but {role} {port.name!r} is {port}. Export with "
                        "dynamic_shapes that make axis 0 dynamic, or leave max_batch out"
                    )
                if rows.intersection(port.shape[1:]):
                    raise InvalidGraph(
                        f"max_batch needs independent rows, but {role} {port.name!r} is {port}, "
                        "with the batch size on another axis too. Leave max_batch out"
                    )

    @property
    def largest_batch(self) -> int | None:
        """The most rows that the export allows on axis 0, if it sets a limit."""
        bounds = (self.sizes[size].max for size in self._batch_sizes())
        return min((bound for bound in bounds if bound is not None), default=None)

    def example(self) -> dict[str, TensorSpec]:
        """Inputs that pass `check`: the shapes that the model was exported with."""
        return {
            port.name: TensorSpec(
                tuple(self.sizes[n].example if isinstance(n, str) else n for n in port.shape),
                port.dtype,
            )
            for port in self.inputs
        }

    @cached_property
    def _input_names(self) -> frozenset[str]:
        return frozenset(port.name for port in self.inputs)

    @cached_property
    def _passed(self) -> set[tuple[int, ...]]:
        return set()

    def _batch_sizes(self) -> set[str]:
        return {size for port in self.inputs for size in port.shape[:1] if isinstance(size, str)}

    def _wrong_names(self, specs: Mapping[str, TensorSpec]) -> str:
        expected = [port.name for port in self.inputs]
        faults = [f"missing input {name!r}" for name in expected if name not in specs]
        faults += [f"unknown input {name!r}" for name in specs if name not in self._input_names]
        return f"{', '.join(faults[:8])}; expected {expected}"

    def _check_sizes(self, found: dict[str, int]) -> None:
        for name, value in found.items():
            size = self.sizes[name]
            if size.formula is not None and value != (due := evaluate(size.formula, found)):
                raise InvalidInput(f"{self._place(name)} must be {name} = {due}; got {value}")
            if value < size.min:
                raise InvalidInput(f"{self._place(name)} must be at least {size.min}; got {value}")
            if size.max is not None and value > size.max:
                raise InvalidInput(f"{self._place(name)} must be at most {size.max}; got {value}")
        for guard in self.guards:
            if not evaluate(guard, found):
                got = ", ".join(f"{name} = {found[name]}" for name in names(guard))
                condition = shorten(text(guard), 300, placeholder=" ...")
                raise InvalidInput(
                    f"the graph was exported for inputs where {condition}; got {got}"
                )

    def _place(self, size: str) -> str:
        port = next(port for port in self.inputs if size in port.shape)
        return f"axis {port.shape.index(size)} of input {port.name!r}"


def _bind(port: Port, spec: TensorSpec, found: dict[str, int]) -> None:
    """Checks one input, and notes in `found` the dynamic sizes that it settles."""
    if spec.dtype != port.dtype:
        raise InvalidInput(f"input {port.name!r} must have dtype {port.dtype}; got {spec.dtype}")
    if len(spec.shape) != len(port.shape):
        raise InvalidInput(
            f"input {port.name!r} must have {len(port.shape)} axes, as {port}; got {spec}"
        )
    for axis, (size, value) in enumerate(zip(port.shape, spec.shape, strict=True)):
        due = found.setdefault(size, value) if isinstance(size, str) else size
        if value != due:
            expected = f"{size} = {due}" if isinstance(size, str) else due
            raise InvalidInput(f"axis {axis} of input {port.name!r} must be {expected}; got {spec}")
