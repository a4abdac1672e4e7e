"""A task's first and last transfers: fetching inputs, and storing outputs. Neither takes a lock."""

import time
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

import psutil
import torch
from msgspec.structs import replace

from graphmill_models import limits
from graphmill_models.api.protocol import Outcome, Report, Work
from graphmill_models.errors import Error, Failure, JobFailed, Unavailable
from graphmill_models.tensors import Digest, Output, Tensor, Tensors, blob_sizes
from graphmill_worker.data.tensors import Job, Value, read_tensor
from graphmill_worker.data.upstream import DamagedBlob, LeaseLost, Upstream
from graphmill_worker.devices.interface import Device
from graphmill_worker.execution.outcomes import combined
from graphmill_worker.execution.watches import Watch

_INLINE_BYTES_PER_REPORT = limits.REQUEST_BYTES // 2
_WORTH_CHECKING = 16 * limits.MIB


class Fetched(NamedTuple):
    jobs: list[Job]
    report: Report
    """Fails the other jobs, each of which has an input that is damaged or too large."""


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
        jobs, report, began = [], Report(), time.monotonic()
        for work in works:
            try:
                jobs.append(self.job(work))
            except JobFailed as error:
                report.outcomes.append(Outcome(work.id, "failed", error=error.failure()))
            except DamagedBlob as error:
                report.damaged.append(error.digest)
                report.outcomes.append(Outcome(work.id, "failed", error=error.failure()))
        return Fetched(jobs, replace(report, transfers=time.monotonic() - began))

    def job(self, work: Work) -> Job:
        for tensor in work.inputs.values():
            if tensor.blob or tensor.origin:
                _check_room(work)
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


def _check_room(work: Work) -> None:
    """Else the system would kill the process, while some other task holds the device."""
    nbytes = sum(blob_sizes(work.inputs.values()).values())
    if nbytes > _WORTH_CHECKING and nbytes > (free := psutil.virtual_memory().available):
        raise JobFailed(
            f"out of memory: the job's inputs take {limits.size_text(nbytes)}, and the worker's "
            f"host has {limits.size_text(free)} free"
        )


def in_rounds(works: Sequence[Work], most: int) -> Iterator[tuple[list[Work], int]]:
    """Runs of jobs, with the bytes that they fetch. Only a lone job's are over `most`."""
    taken: list[Work] = []
    blobs: dict[Digest, int] = {}
    nbytes = 0
    with_blobs = {work.id for work in works for tensor in work.inputs.values() if tensor.blob}
    for work in works:
        if work.id in with_blobs:
            own = blob_sizes(work.inputs.values())
            more = sum(size for blob, size in own.items() if blob not in blobs)
            if taken and nbytes + more > most:
                yield taken, nbytes
                taken, blobs, nbytes, more = [], {}, 0, sum(own.values())
            blobs |= own
            nbytes += more
        taken.append(work)
    yield taken, nbytes


class Outbox:
    """Gathers a task's report. Large outputs become blobs as they come, which frees them."""

    def __init__(self, upstream: Upstream, watch: Watch) -> None:
        self._upstream, self._watch, self._task = upstream, watch, watch.task
        self._parts: list[Report] = []
        self._room, self._complete = _INLINE_BYTES_PER_REPORT, True

    @property
    def stored(self) -> Stored:
        report = combined(self._parts)
        if report.replay_error:
            # The values that the jobs saw or wrote are gone, so all of them must run again.
            return Stored(replace(report, outcomes=[]), complete=False)
        if self._task.writes:
            report.outcomes.sort(key=attrgetter("id"))
        return Stored(report, self._complete)

    def add(self, report: Report) -> None:
        """A job whose outputs the scheduler refuses fails."""
        stored, began = [], time.monotonic()
        for outcome in [] if report.replay_error else report.outcomes:
            try:
                self._upload(outcome.id, outcome.outputs)
                if outcome.dump:
                    self._upload(outcome.id, outcome.dump)
                stored.append(outcome)
            except (LeaseLost, Unavailable):
                raise
            except Error as error:
                refusal = Failure(f"the outputs could not be stored: {error}")
                stored.append(Outcome(outcome.id, "failed", error=refusal))
                self._complete = False
                if self._task.writes:
                    # The later writes built on this one. With no outcome, they are queued again.
                    break
        transfers = report.transfers + time.monotonic() - began
        self._parts.append(replace(report, outcomes=stored, transfers=transfers))

    def _upload(self, job: int, tensors: Tensors) -> None:
        """Replaces what may not stay inline with a blob."""
        for name, tensor in tensors.items():
            data = tensor.data or b""
            if len(data) > limits.INLINE_BYTES or len(data) > self._room:
                with self._watch.storing(job):
                    blob = self._upstream.write(self._task.tenant, memoryview(data))
                tensors[name] = Tensor(tensor.dtype, tensor.shape, blob=blob)
            else:
                self._room -= len(data)
                if type(data) is not bytes:
                    # A view would keep its whole batch until the report.
                    tensors[name] = Tensor(tensor.dtype, tensor.shape, bytes(data))
