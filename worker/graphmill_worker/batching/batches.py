"""Jobs joined along axis 0: their inputs as one tensor each, and the outputs divided again."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import torch

from graphmill_models.graph.signatures import Port
from graphmill_models.tensors import ITEM_BYTES, Shape, Tensor, Tensors, TensorSpec
from graphmill_worker.data.tensors import Job, Value, as_torch, borrowed, from_bytes
from graphmill_worker.devices.interface import Device


def row_count(job: Job) -> int:
    return next(iter(job.inputs.values())).shape[0]


def rows_of(job: Job, start: int, stop: int) -> Job:
    return Job(job.work, {name: as_torch(v)[start:stop] for name, v in job.inputs.items()})


class Batch:
    """Jobs whose inputs differ only in their rows, or else in the axes that `pad` fills."""

    def __init__(
        self, jobs: Sequence[Job], ports: Sequence[Port], pad: Mapping[str, float]
    ) -> None:
        self.jobs, self._ports, self._pad = jobs, ports, pad
        self._values = {port.name: [job.inputs[port.name] for job in jobs] for port in ports}
        self.counts = [value.shape[0] for value in self._values[ports[0].name]]
        self.rows = sum(self.counts)
        self.specs: dict[str, TensorSpec] = {}
        self._ragged: set[str] = set()
        for port in ports:
            values = self._values[port.name]
            tails = {tuple(v.shape[1:]) for v in (values if port.name in pad else values[:1])}
            if len(tails) > 1:
                self._ragged.add(port.name)
            longest = map(max, zip(*tails, strict=True))
            self.specs[port.name] = TensorSpec((self.rows, *longest), port.dtype)

    @property
    def padded(self) -> bool:
        return bool(self._ragged)

    @cached_property
    def most_padded(self) -> dict[str, tuple[float, int]]:
        """For each padded input, its most padded row: the fraction that is fill, and its index."""
        found = {}
        for name in sorted(self._ragged):
            sizes = [math.prod(value.shape[1:]) for value in self._values[name]]
            share = 1 - min(sizes) / (math.prod(self.specs[name].shape[1:]) or 1)
            found[name] = share, sum(self.counts[: sizes.index(min(sizes))])
        return found

    @property
    def nbytes(self) -> int:
        return sum(math.prod(s.shape) * ITEM_BYTES[s.dtype] for s in self.specs.values())

    def joined(self, device: Device) -> list[torch.Tensor]:
        """The graph's inputs, as copies that it may change."""
        return [device.copy_in(self._join(port.name)) for port in self._ports]

    def locate(self, row: int) -> tuple[Job, int]:
        """The job that holds one of the batch's rows, and where."""
        for job, count in zip(self.jobs, self.counts, strict=True):
            if row < count:
                return job, row
            row -= count
        raise IndexError(row)

    def divided(self, outputs: Mapping[str, torch.Tensor]) -> list[Tensors]:
        """Each job's rows of these host tensors. Slicing bytes is ten times faster than tensors."""
        shares: list[Tensors] = [{} for _ in self.jobs]
        for name, output in outputs.items():
            whole = borrowed(output)
            dtype, tail, data = whole.dtype, whole.shape[1:], whole.data or b""
            row_bytes, start = len(data) // self.rows, 0
            shapes = {count: (count, *tail) for count in set(self.counts)}
            for share, count in zip(shares, self.counts, strict=True):
                stop = start + count * row_bytes
                share[name] = Tensor(dtype, shapes[count], data[start:stop])
                start = stop
        return shares

    def _join(self, name: str) -> torch.Tensor:
        values, spec = self._values[name], self.specs[name]
        parts = [v.data for v in values if isinstance(v, Tensor) and v.data is not None]
        if len(parts) == len(values) and name not in self._ragged:
            return from_bytes(bytearray().join(parts), spec.dtype, spec.shape)
        return self._assemble(name, values)

    def _assemble(self, name: str, values: Sequence[Value]) -> torch.Tensor:
        tensors, spec = [as_torch(value) for value in values], self.specs[name]
        # On the host for a single transfer, unless some rows are on the device already.
        place = min((tensor.device for tensor in tensors), key=lambda at: at.type == "cpu")
        joined = torch.empty(spec.shape, dtype=tensors[0].dtype, device=place)
        if name in self._ragged:
            joined.fill_(self._pad[name])
        start = 0
        for tensor in tensors:
            part(joined, start, tuple(tensor.shape)).copy_(tensor)
            start += len(tensor)
        return joined


def part(tensor: torch.Tensor, start: int, shape: Shape) -> torch.Tensor:
    """The view of that shape which begins at row `start`, and at 0 on every other axis."""
    return tensor[(slice(start, start + shape[0]), *map(slice, shape[1:]))]
