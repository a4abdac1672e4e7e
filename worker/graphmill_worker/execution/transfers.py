"""A task's first and last transfers: fetching inputs, and storing outputs. Neither takes a lock."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import torch
from msgspec.structs import replace

from graphmill_models import limits
from graphmill_models.api.protocol import Outcome, Report, Task, Work
from graphmill_models.errors import Error, Failure, Unavailable
from graphmill_models.tensors import Digest, Output, Tensor, Tensors
from graphmill_worker.data.tensors import Job, Value, read_tensor
from graphmill_worker.data.upstream import DamagedBlob, LeaseLost, Upstream
from graphmill_worker.devices.interface import Device
from graphmill_worker.execution.watches import Watch

_INLINE_BYTES_PER_REPORT = limits.REQUEST_BYTES // 2


class Fetched(NamedTuple):
    jobs: list[Job]
    report: Report
    """Fails the other jobs, each of which has a damaged input."""


class Stored(NamedTuple):
    report: Report
    complete: bool
    """Whether it tells of all that was computed. If not, a writer's work must be dropped."""


class Fetcher:
    """Gathers one task's inputs, and moves up to `prefetch` bytes of its blobs to the device."""

    def __init__(
        self,
        upstream: Upstream,
        device: Device,
        tenant: str,
        prefetch: int = 0,
        find_kept: Callable[[Output], torch.Tensor | None] = lambda _: None,
    ) -> None:
        self._upstream, self._device, self._tenant = upstream, device, tenant
        self._prefetch, self._find_kept = prefetch, find_kept
        self._read: dict[Tensor, torch.Tensor] = {}

    def fetch(self, works: Sequence[Work]) -> Fetched:
        jobs, report = [], Report()
        for work in works:
            try:
                jobs.append(self.job(work))
            except DamagedBlob as error:
                report.damaged.append(error.digest)
                report.outcomes.append(Outcome(work.id, "failed", error=error.failure()))
        return Fetched(jobs, report)

    def job(self, work: Work) -> Job:
        for tensor in work.inputs.values():
            if tensor.blob or tensor.origin:
                return Job(work, {name: self._value(t) for name, t in work.inputs.items()})
        return Job(work, work.inputs)

    def _value(self, tensor: Tensor) -> Value:
        if tensor.origin and (kept := self._find_kept(tensor.origin)) is not None:
            return kept
        if tensor.blob is None:
            return tensor
        if tensor not in self._read:
            self._read[tensor] = self._prefetched(read_tensor(self._upstream, self._tenant, tensor))
        return self._read[tensor]

    def _prefetched(self, host: torch.Tensor) -> torch.Tensor:
        if host.nbytes > self._prefetch:
            return host
        self._prefetch -= host.nbytes
        try:
            return self._device.copy_in(host)
        except RuntimeError:
            # The copy is made again under the lock, where its failure can be dealt with.
            self._prefetch = 0
            return host


def store(upstream: Upstream, task: Task, report: Report, watch: Watch) -> Stored:
    """Turns the large outputs into blobs. A job whose outputs the scheduler refuses fails."""
    if report.replay_error:
        # The values that the jobs saw or wrote are gone, so all of them must run again.
        return Stored(replace(report, outcomes=[]), complete=False)
    outcomes = sorted(report.outcomes, key=attrgetter("id")) if task.writes else report.outcomes
    stored, room, complete = [], _INLINE_BYTES_PER_REPORT, True
    for outcome in outcomes:
        try:
            write = partial(_write, upstream, watch, outcome.id)
            room = _upload(write, outcome.outputs, room)
            if outcome.dump:
                room = _upload(write, outcome.dump, room)
            stored.append(outcome)
        except (LeaseLost, Unavailable):
            raise
        except Error as error:
            refusal = Failure(f"the outputs could not be stored: {error}")
            stored.append(Outcome(outcome.id, "failed", error=refusal))
            complete = False
            if task.writes:
                # The later writes built on this one. With no outcome, they are queued again.
                break
    return Stored(replace(report, outcomes=stored), complete)


def _write(upstream: Upstream, watch: Watch, job: int, data: memoryview) -> Digest:
    with watch.storing(job):
        return upstream.write(watch.task.tenant, data)


def _upload(write: Callable[[memoryview], Digest], tensors: Tensors, room: int) -> int:
    """Replaces what may not stay inline with a blob, and returns the room that is left."""
    for name, tensor in tensors.items():
        data = tensor.data or b""
        if len(data) <= limits.INLINE_BYTES and len(data) <= room:
            room -= len(data)
        else:
            blob = write(memoryview(data))
            tensors[name] = Tensor(tensor.dtype, tensor.shape, blob=blob)
    return room
