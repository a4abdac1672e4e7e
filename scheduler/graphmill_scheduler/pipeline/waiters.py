"""Long polls, woken by commits.

Wake-ups and remembered results only save reads. The database has the last word: a poll reads it
before answering with nothing, and now and then in case word of another scheduler's commit was lost.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from itertools import groupby, repeat
from typing import Literal, TypeVar

from graphmill_models import limits
from graphmill_models.api import stacks
from graphmill_models.api.jobs import Result
from graphmill_models.ids import job_id
from graphmill_scheduler.db.effects import CACHED_SECONDS, Effects, Ended, SessionName
from graphmill_scheduler.jobs import results
from graphmill_scheduler.pipeline.commits import Commits
from graphmill_scheduler.pipeline.notices import Notice

T = TypeVar("T")

Topic = Literal["ended", "events", "text"]
"""Followers of `ended` hear of events too, as the sealing of a group is announced as one."""

REREAD_SECONDS = 5.0
IDLE_REREAD_SECONDS = 20.0
"""For a follower, of which hundreds may have nothing to hear for hours."""

PACE_SECONDS = 0.01
"""The least time between one poll's reads, however many commits wake it."""

REPLY_BYTES = 16 * limits.MIB
RECENT_BYTES = 16 * limits.MIB
RECENT_SECONDS = CACHED_SECONDS / 3
ACCEPTED_JOBS = 100_000
_RESULT_OVERHEAD, _JOB_OVERHEAD = 600, 100


def _size(result: Result) -> int:
    size = _RESULT_OVERHEAD + _JOB_OVERHEAD * result.count + len(result.note)
    for tensor in result.outputs.values():
        size += len(tensor.data or b"")
    return size


def _parts(result: Result, asked: list[int]) -> Iterable[Result]:
    """Of a result that may be a stack."""
    first = int(result.id, 16)
    if asked == list(range(asked[0], asked[0] + len(asked))):
        return [stacks.part(result, asked[0] - first, asked[-1] + 1 - first)]
    return (stacks.part(result, number - first, number + 1 - first) for number in asked)


class _Recent:
    """Results that have just ended, in two generations, of which the older is dropped whole."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._young: dict[str, dict[int, Result]] = defaultdict(dict)
        self._old: dict[str, dict[int, Result]] = {}
        self._bytes = 0
        self._born = time.monotonic()

    def add(self, ended: Ended) -> None:
        """A stack is filed under each of its jobs."""
        self._young[ended.tenant].update(zip(ended.numbers, repeat(ended.result)))
        self._bytes += _size(ended.result)

    def find(self, tenant: str, numbers: Sequence[int]) -> dict[int, Result]:
        self.age()
        young, old = self._young.get(tenant, {}), self._old.get(tenant, {})
        return {
            number: found for number in numbers if (found := young.get(number) or old.get(number))
        }

    def forget(self, tenant: str) -> None:
        self._young.pop(tenant, None)
        self._old.pop(tenant, None)

    def age(self) -> None:
        seconds = time.monotonic() - self._born
        if seconds > RECENT_SECONDS or self._bytes > RECENT_BYTES:
            kept = self._young if seconds < 2 * RECENT_SECONDS else {}
            self.clear()
            self._old = kept


class _Poll:
    """One request's wait. A wake-up that comes while it reads is kept for its next sleep."""

    __slots__ = ("_alarm", "_woken", "found", "needed", "span", "tenant")

    def __init__(self, tenant: str, found: dict[int, Result], needed: int) -> None:
        self.tenant, self.found, self.needed = tenant, found, needed
        self.span: tuple[int, int] | None = None
        """The lowest and the highest of the jobs that it waits for."""
        self._woken = False
        self._alarm: asyncio.Future[None] | None = None

    @property
    def satisfied(self) -> bool:
        return len(self.found) >= self.needed

    def wake(self) -> None:
        self._woken = True
        self._ring()

    def _ring(self) -> None:
        if self._alarm is not None and not self._alarm.done():
            self._alarm.set_result(None)

    async def sleep(self, seconds: float) -> bool:
        """Says whether it was woken before the time was up."""
        if not self._woken:
            loop = asyncio.get_running_loop()
            self._alarm = loop.create_future()
            timer = loop.call_later(seconds, self._ring)
            await self._alarm
            timer.cancel()
        woken, self._woken = self._woken, False
        return woken


def _wake(polls: Iterable[_Poll]) -> None:
    for poll in polls:
        poll.wake()


class Waiters:
    def __init__(self, commits: Commits) -> None:
        self._commits = commits
        self._recent = _Recent()
        self._accepted: defaultdict[str, set[int]] = defaultdict(set)
        """Jobs that were admitted here. A commit or a notice will tell of their ends."""
        self._by_job: defaultdict[int, list[_Poll]] = defaultdict(list)
        self._by_topic: defaultdict[tuple[Topic, str, str | None], set[_Poll]] = defaultdict(set)
        """By topic, tenant and session, or job for `text`. With neither, all of the tenant's."""
        self._polls: defaultdict[str, set[_Poll]] = defaultdict(set)
        self._ended_elsewhere = 0
        """The highest job that another scheduler is known to have ended."""
        self.closed = False

    def on_commit(self, effects: Effects) -> None:
        self._recent.age()
        for tenant, numbers in effects.admitted:
            if len(accepted := self._accepted[tenant]) > ACCEPTED_JOBS // len(self._accepted):
                accepted.clear()
            accepted.update(numbers)
        for ended in effects.ended:
            self._accepted[ended.tenant].difference_update(ended.numbers)
            if ended.lacks_note:
                _wake(self._by_job.get(ended.number, ()))
                continue
            self._recent.add(ended)
            for number in filter(self._by_job.__contains__, ended.numbers):
                for poll in self._by_job.pop(number):
                    if poll.tenant == ended.tenant:
                        poll.found[number] = ended.result
                        if poll.satisfied:
                            poll.wake()
        self._forget(effects.expired, effects.deleted)
        if self._by_topic:
            sessions = {(e.tenant, e.session) for e in effects.ended}
            self._wake_followers(sessions, effects.announced, effects.followed)

    def on_notice(self, notice: Notice) -> None:
        """Wakes the polls that another scheduler's commit may concern, to read for themselves."""
        if notice.anything:
            self._recent.clear()
            self._forget((), {*self._accepted, *self._polls})
        self._forget(notice.expired, notice.deleted)
        if notice.span:
            low, high = notice.span
            self._ended_elsewhere = max(self._ended_elsewhere, high)
            for tenant in {tenant for tenant, _ in notice.ended}:
                for poll in self._polls[tenant]:
                    if poll.span and poll.span[0] <= high and low <= poll.span[1]:
                        poll.wake()
        self._wake_followers(notice.ended, notice.announced, notice.followed)

    def close(self) -> None:
        """Makes every poll answer now, with what it has."""
        self.closed = True
        for polls in self._polls.values():
            _wake(polls)

    async def results(
        self, tenant: str, numbers: Sequence[int], wait: float, until: Literal["all", "any"] = "all"
    ) -> list[Result]:
        """Of those jobs that have ended, in the order asked. An unknown job is `NotFound`."""
        return stacks.spread(await self.stacks(tenant, numbers, wait, until))

    async def stacks(
        self, tenant: str, numbers: Sequence[int], wait: float, until: Literal["all", "any"] = "all"
    ) -> list[Result]:
        """Likewise, but those that ended as a stack may stay one."""
        found = self._recent.find(tenant, numbers)
        missing = set(numbers).difference(found)
        if missing:
            poll = _Poll(tenant, found, len(found) + len(missing) if until == "all" else 1)
            await self._collect(poll, missing, wait)
        reply, room = [], REPLY_BYTES
        for result, asked in groupby(numbers, found.get):
            for part in _parts(result, list(asked)) if result and room > 0 else ():
                if room > 0:
                    reply.append(part)
                    room -= _size(part)
        return reply

    async def follow(
        self,
        topic: Topic,
        tenant: str,
        name: str | None,
        wait: float,
        read: Callable[[], Awaitable[T]],
        enough: Callable[[T], object],
    ) -> T:
        """Reads again whenever there is news on the topic, until `enough` or the time is up."""
        deadline = time.monotonic() + wait
        poll = _Poll(tenant, {}, 0)
        self._polls[poll.tenant].add(poll)
        followers = self._by_topic[topic, tenant, name]
        followers.add(poll)
        try:
            while not enough(answer := await read()) and await self._pause(poll, deadline):
                pass
            return answer
        finally:
            self._polls[poll.tenant].remove(poll)
            followers.remove(poll)
            if not followers:
                del self._by_topic[topic, tenant, name]

    def _wake_followers(
        self, ended: set[SessionName], announced: set[SessionName], jobs: set[tuple[str, str]]
    ) -> None:
        for tenant, job in jobs:
            _wake(self._by_topic.get(("text", tenant, job), ()))
        for tenant, session in ended | announced:
            _wake(self._by_topic.get(("ended", tenant, session), ()))
            _wake(self._by_topic.get(("ended", tenant, None), ()))
        for tenant, session in announced:
            _wake(self._by_topic.get(("events", tenant, session), ()))

    def _forget(self, expired: Iterable[str], deleted: Iterable[str]) -> None:
        """Both are tenants. Nobody waits for a result that has expired, so that wakes no poll."""
        for tenant in (*expired, *deleted):
            self._recent.forget(tenant)
        for tenant in deleted:
            self._accepted.pop(tenant, None)
            _wake(self._polls[tenant])

    async def _collect(self, poll: _Poll, missing: set[int], wait: float) -> None:
        deadline = time.monotonic() + wait
        poll.span = (min(missing), max(missing))
        expected = (
            wait > 0
            and poll.span[0] > self._ended_elsewhere
            and missing <= self._accepted[poll.tenant]
        )
        if expected and poll.satisfied:
            return
        self._polls[poll.tenant].add(poll)
        for number in missing:
            self._by_job[number].append(poll)
        try:
            if expected and not self.closed:
                was_woken = await poll.sleep(min(wait, REREAD_SECONDS))
                if poll.satisfied or (poll.found and not was_woken and wait < REREAD_SECONDS):
                    return
            while await self._read(poll, missing) and await self._pause(poll, deadline):
                if poll.satisfied:
                    return
        finally:
            self._polls[poll.tenant].remove(poll)
            for number in missing:
                if polls := self._by_job.get(number):
                    self._leave(number, polls, poll)

    def _leave(self, number: int, polls: list[_Poll], poll: _Poll) -> None:
        if poll in polls:
            polls.remove(poll)
        if not polls:
            del self._by_job[number]

    async def _read(self, poll: _Poll, missing: set[int]) -> bool:
        """Whether there is still something to wait for."""
        ids = [job_id(number) for number in sorted(missing.difference(poll.found))]
        for result in await self._commits.read(results.fetch, poll.tenant, ids):
            number = int(result.id, 16)
            poll.found[number] = result
            self._accepted[poll.tenant].discard(number)
        return (
            not poll.satisfied
            and sum(_size(r) // r.count for r in poll.found.values()) < REPLY_BYTES
        )

    async def _pause(self, poll: _Poll, deadline: float) -> bool:
        """Sleeps until it is worth reading again. False if the poll should answer instead."""
        start = time.monotonic()
        if self.closed or start >= deadline:
            return False
        await poll.sleep(
            min(deadline - start, REREAD_SECONDS if poll.span else IDLE_REREAD_SECONDS)
        )
        if not (poll.span and poll.satisfied):
            await asyncio.sleep(start + PACE_SECONDS - time.monotonic())
        return True
