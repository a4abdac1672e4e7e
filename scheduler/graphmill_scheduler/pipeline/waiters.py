"""Long polls, woken by commits.

Wake-ups and remembered results only save reads. The database has the last word: a poll reads it
before giving up, and now and then in case word of another scheduler's commit was lost.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Literal, TypeVar

from graphmill_models import limits
from graphmill_models.api.jobs import Result
from graphmill_models.ids import job_id
from graphmill_scheduler.db.effects import CACHED_SECONDS, Effects, SessionName
from graphmill_scheduler.jobs import results
from graphmill_scheduler.pipeline.commits import Commits
from graphmill_scheduler.pipeline.notices import Notice

T = TypeVar("T")

Topic = Literal["ended", "events"]
"""Followers of `ended` hear of events too, as the sealing of a group is announced as one."""

REREAD_SECONDS = 2.0
IDLE_REREAD_SECONDS = 20.0
"""For a follower, of which hundreds may have nothing to hear for hours."""
TRUST_SECONDS = 0.25
"""How long a poll for jobs that were just accepted here goes without its first read."""

PACE_SECONDS = 0.01
"""The least time between one poll's reads, however many commits wake it."""

REPLY_BYTES = 16 * limits.MIB
RECENT_BYTES = 16 * limits.MIB
RECENT_SECONDS = CACHED_SECONDS / 3
ACCEPTED_JOBS = 100_000
_RESULT_OVERHEAD = 700


def _size(result: Result) -> int:
    size = _RESULT_OVERHEAD + len(result.note)
    for tensor in result.outputs.values():
        size += len(tensor.data or b"")
    return size


class _Recent:
    """Results that have just ended, in two generations, of which the older is dropped whole."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._young: dict[str, dict[int, Result]] = defaultdict(dict)
        self._old: dict[str, dict[int, Result]] = {}
        self._bytes = 0
        self._born = time.monotonic()

    def add(self, tenant: str, number: int, result: Result) -> None:
        self._young[tenant][number] = result
        self._bytes += _size(result)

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
        if self._alarm is not None and not self._alarm.done():
            self._alarm.set_result(None)

    async def sleep(self, seconds: float) -> None:
        if not self._woken:
            loop = asyncio.get_running_loop()
            self._alarm = loop.create_future()
            timer = loop.call_later(seconds, self.wake)
            await self._alarm
            timer.cancel()
        self._woken = False


def _wake(polls: Iterable[_Poll]) -> None:
    for poll in polls:
        poll.wake()


class Waiters:
    def __init__(self, commits: Commits) -> None:
        self._commits = commits
        self._recent = _Recent()
        self._accepted: defaultdict[str, set[int]] = defaultdict(set)
        self._by_job: defaultdict[int, list[_Poll]] = defaultdict(list)
        self._by_topic: defaultdict[tuple[Topic, str, str | None], set[_Poll]] = defaultdict(set)
        """By topic, tenant and session. With no session, they follow all of the tenant's."""
        self._polls: defaultdict[str, set[_Poll]] = defaultdict(set)
        self._ended_elsewhere = 0
        """The highest job that another scheduler is known to have ended."""
        self.closed = False

    def on_commit(self, effects: Effects) -> None:
        self._recent.age()
        for ended in effects.ended:
            self._accepted[ended.tenant].discard(ended.number)
            if ended.lacks_note:
                for poll in self._by_job.get(ended.number, ()):
                    poll.wake()
                continue
            self._recent.add(ended.tenant, ended.number, ended.result)
            for poll in self._by_job.pop(ended.number, ()):
                if poll.tenant == ended.tenant:
                    poll.found[ended.number] = ended.result
                    if poll.satisfied:
                        poll.wake()
        self._forget(effects.expired, effects.deleted)
        if self._by_topic:
            self._wake_followers({(e.tenant, e.session) for e in effects.ended}, effects.announced)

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
        self._wake_followers(notice.ended, notice.announced)

    def close(self) -> None:
        """Makes every poll answer now, with what it has."""
        self.closed = True
        for polls in self._polls.values():
            _wake(polls)

    def expect(self, tenant: str, numbers: Sequence[int]) -> None:
        """Notes jobs that were just accepted: their ends will come as commits, with no read."""
        if len(accepted := self._accepted[tenant]) > ACCEPTED_JOBS // len(self._accepted):
            accepted.clear()
        accepted.update(numbers)

    async def results(
        self, tenant: str, numbers: Sequence[int], wait: float, until: Literal["all", "any"] = "all"
    ) -> list[Result]:
        """Of those jobs that have ended, in the order asked. An unknown job is `NotFound`."""
        found = self._recent.find(tenant, numbers)
        missing = set(numbers).difference(found)
        if missing:
            poll = _Poll(tenant, found, len(found) + len(missing) if until == "all" else 1)
            await self._collect(poll, missing, wait)
        reply, room = [], REPLY_BYTES
        for number in numbers:
            if room > 0 and (result := found.get(number)) is not None:
                reply.append(result)
                room -= _size(result)
        return reply

    async def follow(
        self,
        topic: Topic,
        tenant: str,
        session: str | None,
        wait: float,
        read: Callable[[], Awaitable[T]],
        enough: Callable[[T], object],
    ) -> T:
        """Reads again whenever there is news on the topic, until `enough` or the time is up."""
        deadline = time.monotonic() + wait
        poll = _Poll(tenant, {}, 0)
        self._polls[poll.tenant].add(poll)
        followers = self._by_topic[topic, tenant, session]
        followers.add(poll)
        try:
            while not enough(answer := await read()) and await self._pause(poll, deadline):
                pass
            return answer
        finally:
            self._polls[poll.tenant].remove(poll)
            followers.remove(poll)
            if not followers:
                del self._by_topic[topic, tenant, session]

    def _wake_followers(self, ended: set[SessionName], announced: set[SessionName]) -> None:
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
                await poll.sleep(min(wait, TRUST_SECONDS))
                if poll.satisfied:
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
        return not poll.satisfied and sum(map(_size, poll.found.values())) < REPLY_BYTES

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
