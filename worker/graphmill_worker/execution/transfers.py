"""Jobs' tensors on their way in and out. Fetching and uploading happen outside the compute lock."""

from collections.abc import Callable, Sequence

import torch

from graphmill_models import limits
from graphmill_models.api.protocol import Outcome, Report, Work
from graphmill_models.errors import Error, Failure, Unavailable
from graphmill_models.tensors import Digest, Output, Tensor, Tensors
from graphmill_worker.data.tensors import Job, Value, read_tensor
from graphmill_worker.data.upstream import DamagedBlob, LeaseLost, Source
from graphmill_worker.devices.interface import Device

_INLINE_BYTES_PER_REPORT = limits.REQUEST_BYTES // 2


class Fetcher:
    """Gathers one task's inputs, and moves up to `allowance` bytes of its blobs to the device."""

    def __init__(
        self,
        source: Source,
        device: Device,
        tenant: str,
        allowance: int = 0,
        kept: Callable[[Output], torch.Tensor | None] = lambda _: None,
    ) -> None:
        self._source, self._device, self._tenant = source, device, tenant
        self._allowance, self._kept = allowance, kept
        self._read: dict[Tensor, torch.Tensor] = {}

    def jobs(self, works: Sequence[Work], report: Report) -> list[Job]:
        """The jobs that can run. Those with a damaged input are failed in `report`."""
        jobs = []
        for work in works:
            try:
                jobs.append(self.job(work))
            except DamagedBlob as error:
                note_damage(report, error.digest)
                report.outcomes.append(Outcome(work.id, "failed", error=error.failure()))
        return jobs

    def job(self, work: Work) -> Job:
        for tensor in work.inputs.values():
            if tensor.blob or tensor.origin:
                return Job(work, {name: self._value(t) for name, t in work.inputs.items()})
        return Job(work, work.inputs)

    def _value(self, tensor: Tensor) -> Value:
        if tensor.origin and (kept := self._kept(tensor.origin)) is not None:
            return kept
        if tensor.blob is None:
            return tensor
        if tensor not in self._read:
            self._read[tensor] = self._ahead(read_tensor(self._source, self._tenant, tensor))
        return self._read[tensor]

    def _ahead(self, host: torch.Tensor) -> torch.Tensor:
        if host.nbytes > self._allowance:
            return host
        self._allowance -= host.nbytes
        try:
            return self._device.copy_in(host)
        except RuntimeError:
            # The copy is made again under the lock, where its failure can be dealt with.
            self._allowance = 0
            return host


def note_damage(report: Report, digest: Digest) -> None:
    if digest not in report.damaged:
        report.damaged.append(digest)


def upload(source: Source, tenant: str, report: Report, *, writes: bool) -> bool:
    """Turns the report's large tensors into blobs, and says whether all of them were stored.

    A job whose outputs are refused fails. The writes after it are left out, as they built on it.
    """
    room, complete = _INLINE_BYTES_PER_REPORT, True
    for position, outcome in enumerate(report.outcomes):
        try:
            room = _store(source, tenant, outcome.outputs, room)
            if outcome.dump:
                room = _store(source, tenant, outcome.dump, room)
        except (LeaseLost, Unavailable):
            raise
        except Error as error:
            refusal = Failure(f"the outputs could not be stored: {error}")
            report.outcomes[position] = Outcome(outcome.id, "failed", error=refusal)
            complete = False
            if writes:
                del report.outcomes[position + 1 :]
    return complete


def _store(source: Source, tenant: str, tensors: Tensors, room: int) -> int:
    for name, tensor in tensors.items():
        data = tensor.data or b""
        if len(data) <= limits.INLINE_BYTES and len(data) <= room:
            room -= len(data)
        else:
            blob = source.write(tenant, memoryview(data))
            tensors[name] = Tensor(tensor.dtype, tensor.shape, blob=blob)
    return room
