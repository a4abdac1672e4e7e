"""Checks a job's inputs, and measures them for batching."""

import zlib
from collections.abc import Mapping

from msgspec import Struct

from graphmill_models.errors import InvalidInput
from graphmill_models.tensors import Shape, Tensor, TensorSpec, byte_size
from graphmill_scheduler.policy.definitions import Definition


class JobSize(Struct, frozen=True, gc=False):
    """The like-named fields of `batching.Waiting`."""

    rows: int = 1
    length: int = 0
    bucket: int = 0
    size: int = 0


class InputChecker:
    """Remembers the shapes that it has passed, since the jobs of a request mostly repeat them."""

    def __init__(self, definition: Definition | None) -> None:
        self._definition = definition
        self._known: dict[tuple[tuple[str, str, Shape], ...], tuple[JobSize, list[int]]] = {}

    def measure(self, inputs: Mapping[str, Tensor]) -> JobSize:
        key = tuple([(name, tensor.dtype, tensor.shape) for name, tensor in inputs.items()])
        if (known := self._known.get(key)) is None:
            sizes = [byte_size(dtype, shape) for _, dtype, shape in key]
            specs = {name: tensor.spec for name, tensor in inputs.items()}
            known = self._known[key] = (self._check(specs, sum(sizes)), sizes)
        measured, sizes = known
        for (name, tensor), size in zip(inputs.items(), sizes, strict=True):
            if (tensor.data is None) == (tensor.blob is None):
                raise InvalidInput(f"input {name!r} needs either data or a blob")
            if tensor.data is not None and len(tensor.data) != size:
                raise InvalidInput(
                    f"input {name!r} is {tensor.spec}, which takes {size} bytes; "
                    f"got {len(tensor.data)}"
                )
        return measured

    def _check(self, specs: dict[str, TensorSpec], size: int) -> JobSize:
        if self._definition is None:
            return JobSize(size=size)
        self._definition.upload.signature.check(specs)
        options = self._definition.options
        if not options.max_batch:
            return JobSize(size=size)
        rows, *others = {spec.shape[0] for spec in specs.values()}
        if others:
            got = ", ".join(f"{name!r} is {spec}" for name, spec in specs.items())
            raise InvalidInput(f"with max_batch, all inputs need the same number of rows; {got}")
        fixed, length = [], 0
        for port in self._definition.upload.signature.inputs:
            for due, found in zip(port.shape[1:], specs[port.name].shape[1:], strict=True):
                if isinstance(due, str) and port.name in (options.pad or ()):
                    length = max(length, found)
                else:
                    fixed.append(found)
        return JobSize(rows, length, zlib.crc32(repr(fixed).encode()), size)
