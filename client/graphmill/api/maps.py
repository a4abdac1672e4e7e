"""`map`: a window of jobs that slides over the caller's inputs.

Three parties overlap. The caller's own thread or task reads the inputs and hands out results, so
an iterator that is tied to its thread works. A sender submits, and a collector awaits.
"""

import logging
import sys
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from time import monotonic
from typing import Any

from graphmill.api.jobs import error_of
from graphmill.api.results import read_result
from graphmill.requests.items import CallOptions, Packer
from graphmill.requests.submissions import Sender, Target
from graphmill.transport.links import BackgroundTask, Link
from graphmill.transport.values import Arrays
from graphmill_models import limits
from graphmill_models.api import stacks
from graphmill_models.api.jobs import AWAIT, CANCEL_MANY, Await, Result, Selection, Submit
from graphmill_models.errors import Error, Unavailable

log = logging.getLogger("graphmill")

MIN_WINDOW, MAX_WINDOW = 512, 8192
"""Bounds on the jobs outstanding. Between them, the window is as many as end in a second.

The minimum gives the scheduler enough jobs to choose from, when it batches them by length.
"""
WINDOW_BYTES = 128 * limits.MIB

_REPLY_JOBS, _REPLY_BYTES = 2048, 8 * limits.MIB
_GATHER_SECONDS = 0.05
_TURN_SECONDS = 0.01
_WAIT_SHARE = 0.1
"""If the source took 1 s to give its last item, wait up to 0.1 s for results before reading on."""
_ABANDON_SECONDS = 10.0


class Collector:
    """Turns ids into results, in order, staying about one reply ahead of the caller."""

    def __init__(self, link: Link, on_change: Callable[[], None]) -> None:
        self._link, self._on_change = link, on_change
        self._pending: list[str] = []
        self._out_of_order: dict[str, Result] = {}
        self._reply_jobs = 64
        self._wake = link.signal()
        self._stopped = False
        self._counted, self._counted_since = 0, monotonic()
        self.per_second = 0
        self.ready: deque[Result] = deque()
        self.task = BackgroundTask(link, self._collect(), on_change)

    def expect(self, ids: list[str]) -> None:
        self._pending += ids
        self._wake.set()

    def take(self) -> Result:
        result = self.ready.popleft()
        if len(self.ready) in (0, self._reply_jobs // 2):
            self._wake.set()
        return result

    def stop(self) -> list[str]:
        """Gives the jobs that are not known to have ended."""
        self._stopped = True
        self._wake.set()
        return [job for job in self._pending.copy() if job not in self._out_of_order]

    async def _collect(self) -> None:
        stalled = False
        while not self._stopped:
            if not self._pending or len(self.ready) >= self._reply_jobs:
                await self._wake.wait()
                continue
            if stalled:
                request = Await(self._pending[:1], limits.POLL_SECONDS)
            else:
                ids = [
                    job
                    for job in self._pending[: self._reply_jobs]
                    if job not in self._out_of_order
                ]
                request = Await(ids, _GATHER_SECONDS, stacks=True)
            reply = await self._link.call(AWAIT, request)
            stalled = not self._put_in_order(stacks.spread(reply.results))

    def _put_in_order(self, results: list[Result]) -> int:
        """Holds back results that ended before an earlier job did. Gives how many became ready."""
        early = self._out_of_order
        early.update({result.id: result for result in results})
        count = 0
        for job in self._pending:
            if job not in early:
                break
            self.ready.append(early.pop(job))
            count += 1
        del self._pending[:count]
        if count:
            self._measure(results)
            self._on_change()
        return count

    def _measure(self, results: list[Result]) -> None:
        size = sum(len(tensor.data or b"") for tensor in results[-1].outputs.values())
        self._reply_jobs = max(16, min(_REPLY_JOBS, _REPLY_BYTES // (size + 1)))
        self._counted += len(results)
        self.per_second = max(self.per_second, self._counted)
        if (now := monotonic()) - self._counted_since > 1:
            self.per_second, self._counted, self._counted_since = self._counted, 0, now


class MapWindow:
    """Reads inputs while the window has room, and yields results as they become ready."""

    def __init__(
        self,
        target: Target,
        packer: Packer,
        call_options: CallOptions,
        *,
        max_batch: int,
        strict: bool,
    ) -> None:
        self._link, self._strict, self._keyed = target.link, strict, call_options.keyed
        self._wake = self._link.signal()
        self._collector = Collector(self._link, self._wake.set)
        template = Submit([], call_options.shared, invalid="fail")
        self._sender = Sender(
            target, packer, call_options, template, self._collector.expect, self._wake.set
        )
        self._min_window = max(MIN_WINDOW, 4 * max_batch)
        self._window = min(MAX_WINDOW, self._min_window)
        self._sizes: deque[int] = deque()
        """The bytes of each item that was read, and whose result has not been yielded yet."""
        self._bytes = 0
        self._reading, self._abandoned = True, False
        self._source_error: Exception | None = None

    async def results(self, source: AsyncIterator[Any]) -> AsyncGenerator[Arrays | Error, None]:
        link, collector, sizes = self._link, self._collector, self._sizes
        link.on_close.add(self._abandon)
        try:
            while self._reading or sizes:
                yield_seconds, wait_seconds = await self._read(source)
                began = monotonic()
                while sizes:
                    can_read = self._has_room(0.75)
                    if not collector.ready:
                        if await self._wait(began + wait_seconds if can_read else None):
                            continue
                        break
                    if can_read and monotonic() - began > yield_seconds:
                        break
                    result = collector.take()
                    self._bytes -= sizes.popleft()
                    if (error := error_of(result)) is None:
                        yield await read_result(link, result)
                    elif self._strict:
                        raise error
                    else:
                        yield error
            if self._source_error:
                raise self._source_error
        finally:
            await self._abandon()

    def _has_room(self, share: float) -> bool:
        count = len(self._sizes)
        within = count < share * self._window and self._bytes < share * WINDOW_BYTES
        return self._reading and (within or count < 2)

    async def _read(self, source: AsyncIterator[Any]) -> tuple[float, float]:
        """Reads for one turn. Gives the seconds to hand out results for, and to wait for them."""
        self._window = min(MAX_WINDOW, max(self._min_window, self._collector.per_second))
        began = now = before = monotonic()
        while now - began < _TURN_SECONDS and self._has_room(1):
            try:
                size = await self._sender.add(await anext(source), strict=self._strict)
            except Exception as error:
                # The results of earlier items come first, as they would from the built-in map.
                self._source_error = None if isinstance(error, StopAsyncIteration) else error
                self._reading = False
                self._sender.complete()
                break
            self._sizes.append(size)
            self._bytes += size
            before, now = now, monotonic()
        return max(_TURN_SECONDS, now - began), (now - before) * _WAIT_SHARE

    async def _wait(self, until: float | None) -> bool:
        """Waits for the sender or the collector to progress. False if the time is up."""
        if self._abandoned:
            raise Unavailable("the client was closed in the middle of a map")
        self._collector.task.check()
        if self._sender.sent == self._sender.added - len(self._sizes):
            self._sender.task.check()
        if until is not None and until - monotonic() < 0.001:
            return False
        await self._wake.wait(None if until is None else until - monotonic())
        return True

    async def _abandon(self) -> None:
        """Cancels the jobs whose results nobody will now read."""
        if self._abandoned:
            return
        self._abandoned = True
        self._wake.set()
        self._link.on_close.discard(self._abandon)
        self._sender.abandon()
        # An interpreter that is exiting has frozen the sender's thread.
        if self._sizes and not sys.is_finalizing():
            await self._sender.task.wait(_ABANDON_SECONDS)
        ids = self._collector.stop()
        # Jobs with keys are left for the next call with those keys to find.
        if self._sizes and not self._keyed:
            await self._cancel(ids)

    async def _cancel(self, ids: list[str]) -> None:
        try:
            # Newest first, so that no training step starts because one before it was cancelled.
            for at in reversed(range(0, len(ids), limits.JOBS_PER_REQUEST)):
                chosen = Selection(ids=ids[at : at + limits.JOBS_PER_REQUEST])
                await self._link.call(CANCEL_MANY, chosen, patience=0)
        except Error as error:
            log.warning("could not cancel the %d jobs of an abandoned map: %s", len(ids), error)
