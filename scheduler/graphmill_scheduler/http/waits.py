"""Waits for a request's jobs, in a protocol that has no way to collect a result later."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self

from starlette.requests import ClientDisconnect

from graphmill_models import limits
from graphmill_models.api.jobs import NewText, Result, Selection
from graphmill_models.errors import Error, InvalidInput, Unavailable
from graphmill_models.ids import job_number
from graphmill_scheduler.http import items
from graphmill_scheduler.http.exchanges import Exchange
from graphmill_scheduler.jobs import cancellations, pieces

ANSWER_BYTES = 16 * limits.MIB
ANSWERS_BYTES = 256 * limits.MIB

_PATIENT_SECONDS = 0.5
"""Most jobs end sooner, and are spared the cost of watching for their caller to hang up."""
_OUTAGE_SECONDS = 0.5


class Unanswered(InvalidInput):
    """One of the request's jobs failed, or was cancelled."""


async def start_following(call: Exchange, job: str) -> None:
    if await call.read(pieces.has_no_follower, call.tenant, job):
        await call.write(pieces.follow, call.tenant, job)


async def new_text(call: Exchange, job: str, after: int, wait: float) -> NewText:
    """What a followed job has generated past so many characters, once there is any."""
    read = partial(call.read, pieces.read, call.tenant, job, after)
    return await call.services.waiters.follow(
        "text", call.tenant, job, wait, read, lambda news: news.text or news.result
    )


def _stopping() -> Unavailable:
    return Unavailable("the scheduler is stopping")


class Wait:
    """Lasts as long as the caller does. Jobs that it leaves are cancelled, unless told to `keep`.

    Results come a stretch at a time, so that a long list's are never all in memory.
    """

    def __init__(self, call: Exchange, jobs: Sequence[str], keep: bool = False) -> None:
        self._call, self._jobs, self._keep = call, jobs, keep
        self._ended = 0
        """So many of the first jobs are known to have."""
        self._overtaken = False
        """Later jobs ended before the next. They could fill each poll's reply, with no wait."""
        self._hung_up: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._hung_up:
            self._hung_up.cancel()
        if not self._keep and (left := list(self._jobs[self._ended :])):
            with suppress(Error):
                # Nobody asked for this, so it is not audited.
                write, tenant = self._call.services.commits.write, self._call.tenant
                await write(cancellations.cancel_some, tenant, Selection(ids=left), None)

    async def results(self) -> list[Result]:
        """Of the next one or more jobs. Raises if the caller hangs up or the scheduler stops."""
        if not self._ended and (results := await self._poll(_PATIENT_SECONDS)):
            return results
        self._hung_up = hung_up = self._hung_up or asyncio.create_task(self._call.hung_up())
        while not (hung_up.done() or self._call.services.waiters.closed):
            waiting = asyncio.create_task(self._poll(limits.POLL_SECONDS))
            await asyncio.wait([waiting, hung_up], return_when=asyncio.FIRST_COMPLETED)
            if not waiting.cancel() and (results := waiting.result()):
                return results
        raise ClientDisconnect if hung_up.done() else _stopping()

    async def answers(self, noun: str) -> AsyncIterator[tuple[int, Result, dict[str, Any]]]:
        """Each raw item's index, result and columns, in order. An error calls an item a `noun`."""
        total = 0
        while (first := self._ended) < len(self._jobs):
            for index, result in enumerate(await self.results(), first):
                if result.error:
                    raise Unanswered(f"{noun} {index}: {result.error.error}")
                size = sum(tensor.nbytes for tensor in result.outputs.values())
                if size > ANSWER_BYTES or (total := total + size) > ANSWERS_BYTES:
                    raise InvalidInput(
                        f"a response holds at most {limits.size_text(ANSWERS_BYTES)} of answers, "
                        f"each of {limits.size_text(ANSWER_BYTES)}; {noun} {index} is past that. "
                        f"Send fewer, or fetch /v1/jobs/{result.id}/result"
                    )
                yield index, result, await items.answer_of(self._call, result) or {}
                self._call.claim.give_back()

    async def texts(self) -> AsyncGenerator[tuple[int, str, dict[str, Any] | None], None]:
        """Each job's index and new text as they come, and with its last text its whole answer."""
        call, shown = self._call, [0] * len(self._jobs)
        self._hung_up = hung_up = asyncio.create_task(call.hung_up())
        await asyncio.gather(*(start_following(call, job) for job in self._jobs))
        reads = {asyncio.create_task(self._read(job, 0)): i for i, job in enumerate(self._jobs)}
        try:
            while reads:
                await asyncio.wait([*reads, hung_up], return_when=asyncio.FIRST_COMPLETED)
                if hung_up.done() or call.services.waiters.closed:
                    raise ClientDisconnect if hung_up.done() else _stopping()
                for read in [read for read in reads if read.done()]:
                    index, news = reads.pop(read), read.result()
                    if result := news.result:
                        if result.error:
                            raise Unanswered(result.error.error)
                        answer = await items.answer_of(call, result) or {}
                        call.claim.give_back()
                        yield index, answer["text"][shown[index] :], answer
                        continue
                    shown[index] += len(news.text)
                    reads[asyncio.create_task(self._read(self._jobs[index], shown[index]))] = index
                    if news.text:
                        yield index, news.text, None
            self._ended = len(self._jobs)
        finally:
            for read in reads:
                read.cancel()

    async def _read(self, job: str, after: int) -> NewText:
        try:
            return await new_text(self._call, job, after, limits.POLL_SECONDS)
        except Unavailable:
            await asyncio.sleep(_OUTAGE_SECONDS)
            return NewText()

    async def _poll(self, seconds: float) -> list[Result]:
        call, jobs = self._call, self._jobs[self._ended :][: 1 if self._overtaken else None]
        try:
            ended = await call.services.waiters.results(
                call.tenant, list(map(job_number, jobs)), seconds
            )
        except Unavailable:
            # The jobs are durable, so a refusal now would only tempt the caller to repeat them.
            await asyncio.sleep(_OUTAGE_SECONDS)
            return []
        # After the first that is still under way, none is in its own place.
        in_order = [result for result, job in zip(ended, jobs, strict=False) if result.id == job]
        self._ended, self._overtaken = self._ended + len(in_order), bool(ended) and not in_order
        return in_order
