"""Which of a graph's jobs may share a batch, and how a large one is split."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from graphmill_models import padding
from graphmill_models.errors import InvalidGraph
from graphmill_models.graph import graphs
from graphmill_models.graph.graphs import Graph
from graphmill_models.graph.signatures import UNKNOWN_SIZE
from graphmill_models.options import GraphOptions
from graphmill_models.tensors import Shape, TensorSpec
from graphmill_worker.batching.batches import Batch, row_count, rows_of
from graphmill_worker.batching.shapes import OutputShapes, Shapes
from graphmill_worker.data.tensors import Job

_SIZES_TRIED = 64
_ANY_LENGTHS = padding.Allowance(2**62, 0)


class _Batchability(NamedTuple):
    rows: int
    length: int
    """The positions in each row, along the axes that can be padded."""
    batch_key: Hashable
    """Equal for jobs that can be joined, and None for one that must run alone."""


class BatchPlanner:
    def __init__(self, graph: Graph, options: GraphOptions, *, runs_alone: bool) -> None:
        self._signature = graph.signature
        self._ports = graph.signature.inputs
        self.limit = min(options.max_batch or 0, self._signature.largest_batch or 2**62)
        """The most rows in a batch, or 0 if jobs run as they are."""
        self.pad = dict(options.pad or {})
        self.notice: str | None = None
        self.part_allowance: padding.Allowance | None = None
        """Set if a batch of several lengths runs in parts, each with only so much padding."""
        self.outputs = OutputShapes(graph)
        if runs_alone or graphs.is_random(graph):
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
        limit, allowance = self.limit, _ANY_LENGTHS if self.part_allowance else padding.WHEN_RUNNING
        for group in groups.values():
            if self.pad:
                group.sort(key=lambda member: member[2])
            yield from padding.cut(group, limit, allowance)

    def batch(self, jobs: Sequence[Job]) -> Batch | None:
        """These jobs of one plan joined, if that is still allowed and the export takes it."""
        if not self.limit:
            return None
        # They may have been planned before padding was stopped.
        if self.notice and len({_tails(job) for job in jobs}) > 1:
            return None
        batch = Batch(jobs, self._ports, self.pad)
        return batch if self._allows(batch.specs) else None

    def parts(self, batch: Batch) -> list[Batch]:
        """Its jobs in order, as batches to run in lockstep. Or itself, if it runs whole."""
        if not (self.part_allowance and batch.padded):
            return [batch]
        sized = [(job, *self._fit(self.input_shapes(job))[:2]) for job in batch.jobs]
        cuts = padding.cut(sized, batch.rows, self.part_allowance)
        parts = [Batch(jobs, self._ports, self.pad) for jobs in cuts]
        return parts if all(self._allows(part.specs) for part in parts) else [batch]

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

    def input_shapes(self, job: Job) -> Shapes:
        return tuple(tuple(job.inputs[port.name].shape) for port in self._ports)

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
        if not self.outputs.can_share(shapes) or (self.pad and not self.outputs.can_pad(shapes)):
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
        return self._allows(
            {
                port.name: TensorSpec((rows, *job.inputs[port.name].shape[1:]), port.dtype)
                for port in self._ports
            }
        )

    def _allows(self, specs: dict[str, TensorSpec]) -> bool:
        shapes = tuple(spec.shape for spec in specs.values())
        return self._signature.accepts(specs) and self.outputs.can_share(shapes)


def _tails(job: Job) -> frozenset[tuple[str, Shape]]:
    return frozenset((name, tuple(value.shape[1:])) for name, value in job.inputs.items())
