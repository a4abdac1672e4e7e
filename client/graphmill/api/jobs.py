"""A job, as its submitter or anyone with its id sees it."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from time import monotonic
from typing import Any

from graphmill.api.handles import Handle
from graphmill.api.profiles import Profile
from graphmill.api.results import read_result
from graphmill.requests.arguments import checked, fresh_key
from graphmill.transport.blobs import fetch
from graphmill.transport.links import Link
from graphmill.transport.values import Arrays
from graphmill.transport.watchers import watcher_of
from graphmill_models import limits
from graphmill_models.api import jobs as api
from graphmill_models.api.basics import Empty
from graphmill_models.errors import (
    Conflict,
    Error,
    InvalidInput,
    JobCancelled,
    JobFailed,
    NotFound,
    Unavailable,
)
from graphmill_models.jobs import Status
from graphmill_models.tensors import Output, Tensors

Decoder = Callable[[Tensors], Awaitable[Any]]


def error_of(result: api.Result) -> Error | None:
    """What to raise for a job that has ended, if anything."""
    if result.error is None and result.status is Status.SUCCEEDED:
        return None
    reason = f": {result.error.error}" if result.error else ""
    if result.error and result.error.type == NotFound.__name__:
        return NotFound(result.error.error)
    if result.status is Status.CANCELLED:
        detail = "" if reason.endswith("the job was cancelled") else reason
        return JobCancelled(f"job {result.id} was cancelled{detail}")
    return JobFailed(f"job {result.id} failed{reason}")


class AsyncJob(Handle):
    """A handle on a job. The job lives on the scheduler, whatever becomes of the handle."""

    def __init__(
        self,
        link: Link,
        id: str,
        *,
        snapshot: api.JobInfo | None = None,
        ended: api.Result | None = None,
        decode: Decoder | None = None,
    ) -> None:
        self._link, self._ended, self._decode = link, ended, decode
        self.id = id
        self.snapshot = snapshot
        """Its record as last read: by a listing, by `info` or by `status`."""

    def __repr__(self) -> str:
        known = self._ended or self.snapshot
        return f"<Job {self.id}{f' {known.status}' if known else ''}>"

    def _address(self) -> tuple[str, ...]:
        return self._link.url, self.id

    @property
    def cursor(self) -> str | None:
        """On a job from `client.finished()`: the `after` that resumes the feed behind it."""
        return self.snapshot.cursor if self.snapshot else None

    def output(self, name: str = "output") -> Output:
        """A reference to give another job as an input, before this one has finished."""
        return Output(self.id, name)

    async def info(self) -> api.JobInfo:
        """Its worker, attempts, version, batch size and timings, or what it is waiting for."""
        self.snapshot = info = await self._link.call(api.GET_JOB, Empty(), job=self.id)
        return info

    async def status(self) -> Status:
        """`queued`, `running`, `succeeded`, `failed` or `cancelled`."""
        return (await self.info()).status

    async def wait(self, timeout: float | None = None) -> Status:
        """Waits for it to end, in whatever way. Raises `TimeoutError` after `timeout` seconds."""
        return (await self._end(timeout)).status

    async def result(self, timeout: float | None = None) -> Any:
        """Waits, then gives its outputs as a dict of NumPy arrays, or a raw item's answer.

        Raises `JobFailed` or `JobCancelled`, or `TimeoutError`, which leaves the job alone.
        """
        ended = await self._end(timeout)
        if error := error_of(ended):
            # A command is checked when its turn comes, and fails as if it had been refused.
            if self._decode and ended.error and ended.status is Status.FAILED:
                refusal = ended.error.exception()
                error = error if isinstance(refusal, JobFailed) else refusal
            raise error
        if self._decode:
            return await self._decode(ended.outputs)
        return await read_result(self._link, ended)

    async def follow(self, after: int = 0) -> AsyncGenerator[str, None]:
        """The text that it generates, in pieces as they come, from so many characters on.

        No piece is repeated or taken back, whatever fails meanwhile. Ends as `result` would.
        """
        request = checked(api.ReadText, after=after, wait=limits.POLL_SECONDS)
        while self._ended is None:
            news = await self._link.call(api.FOLLOW, request, job=self.id)
            self._ended = news.result
            request.after += len(news.text)
            if news.text:
                yield news.text
        answer = await self.result()
        if not (isinstance(answer, dict) and "finish_reason" in answer):
            raise InvalidInput(f"job {self.id} generates no text; wait for its result")
        if rest := answer["text"][request.after :]:
            yield rest

    async def cancel(self) -> bool:
        """True if the job ended as cancelled. A running writer may finish first, and is awaited."""
        status = (await self._link.call(api.CANCEL, Empty(), job=self.id)).status
        return (status if status.ended else await self.wait()) is Status.CANCELLED

    async def delete_result(self) -> None:
        """Frees the outputs of a job that has ended, as if they had expired."""
        if not (status := await self.status()).ended:
            raise Conflict(f"job {self.id} is still {status}; cancel it, or wait for it")
        await self._link.call(api.DELETE_RESULTS, api.Selection(ids=[self.id]))
        self._ended = None

    async def retry(self) -> "AsyncJob":
        """Submits a failed or cancelled job anew, and gives the new job."""
        accepted = await self._link.call(api.RETRY, api.Retry([self.id], fresh_key()))
        return AsyncJob(self._link, accepted.ids[0], decode=self._decode)

    async def inputs(self) -> Arrays:
        """What a failed or cancelled job was given, for as long as the job is kept."""
        reply = await self._link.call(api.GET_INPUTS, Empty(), job=self.id)
        return await fetch(self._link, reply.inputs)

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        """Calls `fn(job)` in the background once it has ended. What `fn` raises is logged."""

        async def ended(result: api.Result | None) -> None:
            self._ended = self._ended or result
            await self._link.notify(fn, self)

        watcher_of(self._link).watch(self.id, ended)

    async def dump(self) -> dict[str, dict[str, Arrays]]:
        """Waits, then gives what `session.set_dump` kept of it, as `dump[layer][node][part]`."""
        tensors = (await self._insights()).dump
        if tensors is None:
            raise NotFound(f"job {self.id} has no dump; session.set_dump selects later jobs")
        layers: dict[str, dict[str, Arrays]] = {}
        for name, array in (await fetch(self._link, tensors)).items():
            layer, node, part = name.rsplit("/", 2)
            layers.setdefault(layer, {}).setdefault(node, {})[part] = array
        return layers

    async def profile(self) -> Profile:
        """Waits, then gives the time of each node of a job submitted with `profile=True`."""
        nodes = (await self._insights()).profile
        if nodes is None:
            raise NotFound(f"job {self.id} has no profile; submit a job with profile=True")
        return Profile(nodes)

    async def _insights(self) -> api.Insights:
        await self._end(None)
        return await self._link.call(api.GET_INSIGHTS, Empty(), job=self.id)

    async def _end(self, timeout: float | None) -> api.Result:
        began = monotonic()
        while self._ended is None:
            left = None if timeout is None else max(0.0, timeout - (monotonic() - began))
            request = api.Await([self.id], poll_seconds(left))
            try:
                reply = await self._link.call(api.AWAIT, request, patience=left)
            except Unavailable as error:
                if timeout is None or monotonic() - began < timeout:
                    raise
                raise TimeoutError(
                    f"no word of job {self.id} within the timeout: {error}"
                ) from None
            if reply.results:
                self._ended = reply.results[0]
            elif timeout is not None and monotonic() - began >= timeout:
                raise TimeoutError(f"job {self.id} has not ended within the timeout, and goes on")
        return self._ended


def poll_seconds(left: float | None) -> float:
    return limits.POLL_SECONDS if left is None else float(max(0, min(left, limits.POLL_SECONDS)))


def accepted_job(link: Link, accepted: api.Accepted, decode: Decoder | None = None) -> AsyncJob:
    """The one job of a reply, with its result if the reply waited for it."""
    return AsyncJob(link, accepted.ids[0], ended=next(iter(accepted.results), None), decode=decode)
