"""Named groups of jobs, which one client can submit and any client can collect."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from time import monotonic
from typing import Any, Literal

from graphmill.api.handles import Handle
from graphmill.api.jobs import error_of, poll_seconds
from graphmill.api.results import read_result
from graphmill.requests.arguments import check_errors, checked
from graphmill.transport.links import Link
from graphmill_models import limits
from graphmill_models.api import jobs as api
from graphmill_models.api.basics import Empty
from graphmill_models.errors import Error, Unavailable


@dataclass(frozen=True, slots=True)
class GroupEntry:
    """How one of a group's jobs ended. It has a `result` or an `error`."""

    id: str
    note: bytes
    result: dict[str, Any] | None
    error: Error | None
    reason: str | None
    """The error's message, without the job's id."""
    truncated: bool = False
    """Whether a raw item's text was cut."""


class AsyncGroup(Handle):
    """The jobs of one `submit_all`, in order."""

    def __init__(self, link: Link, session: str, info: api.GroupInfo) -> None:
        self._link = link
        self._path: dict[str, Any] = {"session": session, "group": info.name}
        self.name, self.graph, self.meta = info.name, info.graph, info.meta
        self.snapshot = info

    def __repr__(self) -> str:
        return f"<Group {self.name!r} of graph {self.graph!r}: {self.snapshot.submitted} jobs>"

    def _address(self) -> tuple[str, ...]:
        return self._link.url, *self._path.values()

    async def progress(self) -> api.GroupInfo:
        """How many jobs are `submitted`, `succeeded`, `failed` and `cancelled`."""
        self.snapshot = info = await self._link.call(
            api.GET_GROUP, api.ReadProgress(), **self._path
        )
        return info

    async def wait(self, timeout: float | None = None) -> api.GroupInfo:
        """Waits until it is sealed and its jobs have ended, in whatever way. Gives its progress.

        Raises `TimeoutError` after `timeout` seconds, which leaves the jobs alone.
        """
        began = monotonic()
        while True:
            left = None if timeout is None else max(0.0, timeout - (monotonic() - began))
            request = api.ReadProgress(poll_seconds(left))
            try:
                info = await self._link.call(api.GET_GROUP, request, patience=left, **self._path)
            except Unavailable as error:
                if timeout is None or monotonic() - began < timeout:
                    raise
                raise TimeoutError(
                    f"no word of the group {self.name!r} within the timeout: {error}"
                ) from None
            self.snapshot = info
            if info.ended:
                return info
            if timeout is not None and monotonic() - began >= timeout:
                state = "goes on" if info.sealed else "is not sealed: its submit_all has not ended"
                raise TimeoutError(
                    f"the group {self.name!r} has not ended within the timeout, and {state}"
                )

    async def entries(self, start: int = 0) -> AsyncGenerator[GroupEntry, None]:
        """Each job's note with its result or error, in order, waiting for those not yet ended."""
        request = checked(api.ReadGroup, start=start, wait=limits.POLL_SECONDS)
        while True:
            page = await self._link.call(api.READ_GROUP, request, **self._path)
            for result in page.results:
                if error := error_of(result):
                    reason = result.error.error if result.error else str(result.status)
                    yield GroupEntry(result.id, result.note, None, error, reason)
                else:
                    outputs = await read_result(self._link, result)
                    yield GroupEntry(result.id, result.note, outputs, None, None, result.truncated)
            if page.done:
                return
            request.start += len(page.results)

    async def results(
        self, start: int = 0, errors: Literal["raise", "return"] = "raise"
    ) -> AsyncGenerator[Any, None]:
        """Results in order. `errors="return"` yields a failed job's error in its place."""
        check_errors(errors)
        async with aclosing(self.entries(start)) as entries:
            async for entry in entries:
                if entry.error and errors == "raise":
                    raise entry.error
                yield entry.error or entry.result

    async def cancel(self) -> int:
        """Cancels the jobs that have not ended, and takes no more. Gives how many it cancelled."""
        return (await self._link.call(api.CANCEL_GROUP, Empty(), **self._path)).count

    async def delete(self) -> None:
        """Cancels its jobs and drops their results, which frees its name."""
        await self._link.call(api.DELETE_GROUP, Empty(), **self._path)
