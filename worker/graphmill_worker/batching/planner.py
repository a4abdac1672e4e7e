"""Which of a graph's jobs may share a batch, how a large one is split, and the unpadded shapes."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch

from graphmill_models import padding
from graphmill_models.errors import InvalidGraph
from graphmill_models.graph import graphs
from graphmill_models.graph.graphs import Graph
from graphmill_models.graph.signatures import UNKNOWN_SIZE
from graphmill_models.options import GraphOptions
from graphmill_models.tensors import Shape, TensorSpec
from graphmill_worker.batching.batches import Batch, row_count, rows_of
from graphmill_worker.data.tensors import Job
from graphmill_worker.graphs.modules import build_module, release_module

_REMEMBERED_SHAPES = 4096
_SIZES_TRIED = 64


class _Batchability(NamedTuple):
    rows: int
    length: int
    """The positions in each row, along the axes that can be padded."""
    batch_key: Hashable
    """Equal for jobs that can be joined, and None for one that must run alone."""


class BatchPlanner:
    def __init__(self, graph: Graph, options: GraphOptions, *, writes: bool) -> None:
        self._graph, self._signature = graph, graph.signature
        self._ports = graph.signature.inputs
        self.limit = min(options.max_batch or 0, self._signature.largest_batch or 2**62)
        """The most rows in a batch, or 0 if jobs run as they are."""
        self.pad = dict(options.pad or {})
        self.notice: str | None = None
        self._output_shapes: dict[tuple[Shape, ...], list[Shape]] = {}
        self._meta_module: torch.fx.GraphModule | None = None
        if writes or graphs.is_random(graph):
            self.limit = 0
        elif self.limit:
            self._check_signature()

    def stop_joining(self, reason: str) -> None:
        self.limit, self.notice = 0, f"runs unbatched: {reason}"

    def stop_padding(self, reason: str) -> None:
        self.pad, self.notice = {}, f"runs unpadded: {reason}"

    def stop(self, batch: Batch, reason: str) -> None:
        """After a batch went wrong: stops padding if it was padded, and else stops joining."""
        (self.stop_padding if batch.padded else self.stop_joining)(reason)

    def plan(self, jobs: Sequence[Job]) -> Iterator[list[Job]]:
        """The jobs in batches. Those that are padded come shortest first."""
        if not self.limit or len(jobs) == 1:
            yield from ([job] for job in jobs)
            return
        names = [port.name for port in self._ports]
        fits: dict[tuple[Shape, ...], _Batchability] = {}
        groups: dict[Hashable, list[tuple[Job, int, int]]] = {}
        for job in jobs:
            shapes = tuple([job.inputs[name].shape for name in names])
            fit = fits.get(shapes) or fits.setdefault(shapes, self._fit(shapes))
            work = job.work
            alone = fit.batch_key is None or work.dump or work.profile
            key = work.id if alone else (fit.batch_key, work.stream)
            groups.setdefault(key, []).append((job, fit.rows, fit.length))
        limit = self.limit
        for group in groups.values():
            if self.pad:
                group.sort(key=lambda member: member[2])
            yield from padding.cut(group, limit, padding.WHEN_RUNNING)

    def batch(self, jobs: Sequence[Job]) -> Batch | None:
        """These jobs of one plan joined, if that is still allowed and the export takes it."""
        if not self.limit:
            return None
        # They may have been planned before padding was stopped.
        if self.notice and len({_tails(job) for job in jobs}) > 1:
            return None
        batch = Batch(jobs, self._ports, self.pad)
        return batch if self._signature.accepts(batch.specs) else None

    def divisible_rows(self, job: Job) -> int:
        """The job's rows if they may run in parts, or else 0."""
        if not self.limit or job.work.dump or job.work.profile:
            return 0
        counts = {value.shape[0] for value in job.inputs.values()}
        return counts.pop() if len(counts) == 1 else 0

    def split(self, job: Job, most: int) -> list[Job] | None:
        """Parts of at most so many rows, if there are sizes that the export takes."""
        rows = row_count(job)
        for size in range(most, max(0, most - _SIZES_TRIED), -1):
            last = rows % size or size
            if self._takes(job, size) and self._takes(job, last):
                whole = Job(job.work, rows_of(job, 0, rows).inputs)
                return [rows_of(whole, start, start + size) for start in range(0, rows, size)]
        return None

    def fewest_rows(self, job: Job) -> int:
        """The smallest part of the job that the export takes."""
        rows = row_count(job)
        return next((n for n in range(1, min(rows, _SIZES_TRIED)) if self._takes(job, n)), rows)

    def output_shapes(self, job: Job) -> list[Shape]:
        """What the job's outputs would be if it ran alone, to which padded ones are trimmed."""
        shapes = tuple(tuple(job.inputs[port.name].shape) for port in self._ports)
        if shapes not in self._output_shapes:
            if len(self._output_shapes) >= _REMEMBERED_SHAPES:
                self._output_shapes.clear()
            self._output_shapes[shapes] = self._infer(shapes)
        return self._output_shapes[shapes]

    def _infer(self, shapes: tuple[Shape, ...]) -> list[Shape]:
        known: dict[int | str, int] = {}
        for port, shape in zip(self._ports, shapes, strict=True):
            known.update(zip(port.shape, shape, strict=True))
        outputs = self._signature.outputs
        if all(isinstance(size, int) or size in known for port in outputs for size in port.shape):
            return [tuple(known[n] if isinstance(n, str) else n for n in p.shape) for p in outputs]
        # A derived size is only text in the signature, so the graph is run without values.
        specs = [(variable.shape, variable.dtype) for variable in self._graph.variables]
        specs += [(shape, port.dtype) for shape, port in zip(shapes, self._ports, strict=True)]
        meta = torch.device("meta")
        shapes_only = [
            torch.empty(shape, dtype=getattr(torch, t), device=meta) for shape, t in specs
        ]
        if self._meta_module is None:
            self._meta_module = build_module(self._graph, meta)
            release_module(self._meta_module)
        return [tuple(output.shape) for output in self._meta_module(*shapes_only)]

    def _check_signature(self) -> None:
        try:
            self._signature.check_batchable()
        except InvalidGraph as error:
            self.stop_joining(str(error))
            return
        for port in self._signature.outputs:
            if UNKNOWN_SIZE in port.shape:
                self.stop_joining(f"the shape of output {port.name!r} depends on the values")

    def _fit(self, shapes: tuple[Shape, ...]) -> _Batchability:
        rows = shapes[0][0]
        if not 0 < rows <= self.limit or any(shape[0] != rows for shape in shapes):
            return _Batchability(rows, 1, None)
        lengths, fixed = [], []
        for port, shape in zip(self._ports, shapes, strict=True):
            if port.name in self.pad:
                sizes = zip(shape[1:], port.shape[1:], strict=True)
                lengths.append(math.prod(n for n, size in sizes if isinstance(size, str)))
            else:
                fixed.append(tuple(shape[1:]))
        # Padded, an empty input would be all fill, which few graphs treat as they treat nothing.
        return _Batchability(rows, max(lengths, default=1), None if 0 in lengths else tuple(fixed))

    def _takes(self, job: Job, rows: int) -> bool:
        return self._signature.accepts(
            {
                port.name: TensorSpec((rows, *job.inputs[port.name].shape[1:]), port.dtype)
                for port in self._ports
            }
        )


def _tails(job: Job) -> frozenset[tuple[str, Shape]]:
    return frozenset((name, tuple(value.shape[1:])) for name, value in job.inputs.items())
