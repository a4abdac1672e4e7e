"""The worker's calls to the scheduler about tasks and blobs."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from graphmill_models import limits, tensors
from graphmill_models.api import blobs, protocol, stacks
from graphmill_models.api.basics import Empty
from graphmill_models.api.protocol import (
    Compiled,
    Progress,
    ReadState,
    Renewal,
    Report,
    Revision,
    Save,
    State,
    Task,
)
from graphmill_models.api.routes import ReplyT, RequestT, Route
from graphmill_models.errors import Error, NotFound, Unavailable
from graphmill_models.http.transport import Transport
from graphmill_models.settings import WorkerSettings
from graphmill_models.tensors import Digest
from graphmill_worker.data.upstream import DamagedBlob, LeaseLost, ReportRejected
from graphmill_worker.execution import watches
from graphmill_worker.process.cache import BlobCache
from graphmill_worker.process.retries import Retries


class SchedulerLink:
    """The executor's `Upstream`, over HTTP."""

    def __init__(self, settings: WorkerSettings, worker_id: str) -> None:
        self._transport = Transport(settings.url, settings.token, patience=0)
        self.retries = Retries()
        self._cache = BlobCache(settings.cache, settings.cache_bytes)
        self._worker = worker_id
        self._serving: dict[int, Task] = {}

    def task(self, task_id: int) -> Task:
        with _leased():
            return self._call(protocol.GET_TASK, Empty(), worker=self._worker, task=task_id)

    @contextmanager
    def serving(self, task: Task) -> Iterator[None]:
        """Keeps the task's inputs, which are read once, from pushing weights out of the cache."""
        self._serving[task.id] = task
        try:
            yield
        finally:
            del self._serving[task.id]

    def report(self, task_id: int, report: Report) -> bool:
        report = replace(report, outcomes=stacks.of_outcomes(report.outcomes))
        try:
            return self._call(protocol.REPORT, report, worker=self._worker, task=task_id).accepted
        except (LeaseLost, Unavailable):
            raise
        except Error as error:
            raise ReportRejected(str(error)) from error

    def progress(self, task_id: int, progress: Progress) -> Renewal:
        with _leased():
            return self._call(protocol.PROGRESS, progress, worker=self._worker, task=task_id)

    def say_farewell(self, overstay: protocol.Overstay) -> None:
        """Tried once, since the supervisor says it again, though without the cause."""
        farewell = protocol.Farewell(False, "restarted to stop a task", overstay=overstay)
        with suppress(Error):
            self._transport.call(protocol.FAREWELL, farewell, worker=self._worker)

    def revision(self, revision: int) -> Revision:
        # A revision outlives the jobs that use it, so it is gone only if they are.
        with _leased():
            return self._call(protocol.GET_REVISION, Empty(), revision=revision)

    def state(self, task: Task, *, log: bool) -> State:
        with _leased():
            return self._call(protocol.GET_STATE, ReadState(log), worker=self._worker, task=task.id)

    def save(self, save: Save) -> bool:
        return self._call(protocol.SAVE, save, worker=self._worker).accepted

    def read(self, tenant: str, digest: Digest) -> bytearray:
        watches.check()
        if (cached := self._cache.get(tenant, digest)) is not None:
            return cached
        try:
            data = self.retries.run(partial(self._transport.download, digest, tenant))
        except NotFound as error:
            raise DamagedBlob(digest) from error
        if not self._is_input(digest):
            self._cache.put(tenant, digest, data)
        return data

    def write(self, tenant: str, data: memoryview) -> Digest:
        watches.check()
        digest = tensors.digest(data)
        if self._call(blobs.OFFER, blobs.Offer([digest], tenant)).digests:
            self.retries.run(partial(self._transport.upload, data, digest, tenant))
        return digest

    def find_damaged(self, tenant: str, digests: list[Digest]) -> list[Digest]:
        damaged: list[Digest] = []
        with _leased():
            while digests:
                offer = blobs.Offer(digests[: limits.JOBS_PER_REQUEST], tenant)
                missing = self._call(protocol.CHECK_BLOBS, offer, worker=self._worker)
                damaged += set(missing.digests) - set(missing.unchecked)
                digests = missing.unchecked + digests[limits.JOBS_PER_REQUEST :]
        return damaged

    def find_build(self, tenant: str, key: str) -> Path | None:
        try:
            digest = self._call(protocol.GET_BUILD, Compiled(tenant), key=key).blob
            if digest is None:
                return None
            self.read(tenant, digest)
        except (NotFound, DamagedBlob):
            return None
        # It is the file that will be run, and a failing disk may have kept a damaged one.
        return self._cache.path(tenant, digest) if self._cache.get(tenant, digest) else None

    def share_build(self, tenant: str, key: str, path: Path) -> None:
        digest = self.write(tenant, memoryview(path.read_bytes()))
        self._call(protocol.PUT_BUILD, Compiled(tenant, digest), key=key)

    def _call(
        self, route: Route[RequestT, ReplyT], request: RequestT, /, **params: object
    ) -> ReplyT:
        return self.retries.run(partial(self._transport.call, route, request, **params))

    def _is_input(self, digest: Digest) -> bool:
        jobs = (job for task in list(self._serving.values()) for job in task.jobs)
        return any(tensor.blob == digest for job in jobs for tensor in job.inputs.values())


@contextmanager
def _leased() -> Iterator[None]:
    try:
        yield
    except NotFound as error:
        raise LeaseLost(str(error)) from None
