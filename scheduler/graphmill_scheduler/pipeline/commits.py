"""The commit, and the threads by which the event loop reaches the database.

One thread writes. Whatever arrives during one commit shares the next, so load lowers the cost of a
write. Every commit ends with placement, so a submit and its lease cost one sync between them.
"""

import asyncio
import logging
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

from graphmill_models.errors import Unavailable
from graphmill_scheduler.db.database import Database, RolledBack
from graphmill_scheduler.db.effects import Effects
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.pipeline import dispatch, notices, polls, turns

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

Change = Callable[[Transaction], Any]
"""What one request asks for, such as a submit or a report. It returns the reply."""
Listener = Callable[[Effects], None]
"""Told of each commit before any request in it is answered. Must not block."""
Wake = Callable[[Sequence[Any], Effects], None]
"""Given the reply to each request, or the exception that it raised."""

READERS = 4
LARGEST_GROUP = 512


@dataclass(slots=True)
class Joinable:
    """A change that costs less if those of its commit with an equal `key` are made in one go."""

    key: Hashable
    change: Callable[[Transaction, list[Any]], list[Any]]
    """Gives a reply for each request."""
    request: Any

    def __call__(self, tx: Transaction) -> Any:
        return self.change(tx, [self.request])[0]


def _apply(tx: Transaction, changes: Sequence[Change]) -> list[Any]:
    """If joined changes are refused, each is tried alone, so that only the guilty one fails."""
    alike: dict[Hashable, dict[int, Any]] = defaultdict(dict)
    for at, change in enumerate(changes):
        alike[change.key if isinstance(change, Joinable) else at][at] = change
    replies: dict[int, Any] = {}
    for members in alike.values():
        joint = tx.apply(partial(_together, list(members.values()))) if len(members) > 1 else None
        if isinstance(joint, list):
            replies.update(zip(members, joint, strict=True))
        else:
            replies.update((at, tx.apply(change)) for at, change in members.items())
    return [replies[at] for at in range(len(changes))]


def _together(members: list[Joinable], tx: Transaction) -> list[Any]:
    return members[0].change(tx, [member.request for member in members])


@dataclass
class Pipeline:
    database: Database
    publish: Listener

    def commit(self, requests: Sequence[Change], wake: Wake) -> None:
        """A request that raises changes nothing, and fails alone.

        A refusal costs the others nothing. Any other exception is a fault, which is rare, so it is
        met by trying the commit again with a savepoint around every step.
        """
        try:
            self._commit(requests, wake, savepoints=False)
        except RolledBack:
            self._commit(requests, wake, savepoints=True)

    def _commit(self, requests: Sequence[Change], wake: Wake, savepoints: bool) -> None:
        with self.database.writing(savepoints) as tx:
            replies = _apply(tx, requests)
            turns.fail_late_jobs(tx)
            turns.advance_changed_sessions(tx)
            dispatch.fill_free_slots(tx)
            polls.find_pollers(tx)
            notices.tell_other_schedulers(self.database, tx)
        self.publish(tx.effects)
        wake(replies, tx.effects)


_Write = tuple[Change, asyncio.Future[Any]]


class Commits:
    """Runs the pipeline on a thread of its own, and reads on a few more."""

    def __init__(self, database: Database, publish: Listener) -> None:
        self.listeners: list[Listener] = []
        """Told on the event loop. `publish` is told sooner, on the writer's thread."""
        self.failed_at = 0.0
        """When a commit last found the database unavailable, on the monotonic clock."""
        self._database, self._pipeline = database, Pipeline(database, publish)
        self._loop = asyncio.get_running_loop()
        self._waiting: queue.SimpleQueue[_Write | None] = queue.SimpleQueue()
        self._readers = ThreadPoolExecutor(READERS, "reader")
        self._urgent_reader = ThreadPoolExecutor(1, "urgent reader")
        self._writer = threading.Thread(target=self._write_groups, name="writer", daemon=True)
        self._writer.start()

    @property
    def disk_is_full(self) -> bool:
        return self._database.full

    def write(
        self, change: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> asyncio.Future[T]:
        """Resolves once the change is durable. Cancelling the future does not undo it."""
        return self.enqueue(lambda tx: change(tx, *args, **kwargs))

    def enqueue(self, change: Change) -> asyncio.Future[Any]:
        future = self._loop.create_future()
        self._waiting.put((change, future))
        return future

    def read(
        self, query: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> asyncio.Future[T]:
        return self._loop.run_in_executor(
            self._readers, self._database.read, lambda tx: query(tx, *args, **kwargs)
        )

    def read_urgently(
        self, query: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> asyncio.Future[T]:
        """For the short reads that a heartbeat needs. Behind tenants', its worker could expire."""
        return self._loop.run_in_executor(
            self._urgent_reader, self._database.read, lambda tx: query(tx, *args, **kwargs)
        )

    def close(self, timeout: float = 5.0) -> None:
        """Finishes the writes already asked for, unless the database hangs."""
        self._waiting.put(None)
        self._writer.join(timeout)
        for readers in (self._readers, self._urgent_reader):
            readers.shutdown(wait=False, cancel_futures=True)

    def _write_groups(self) -> None:
        while group := self._next_group():
            wake = partial(self._wake, group)
            try:
                self._pipeline.commit([change for change, _ in group], wake)
            except Unavailable as error:
                self.failed_at = time.monotonic()
                # An exception gathers a traceback as it is raised, so each request gets its own.
                wake([type(error)(str(error)) for _ in group], Effects())
            except Exception as error:
                wake([error] * len(group), Effects())

    def _next_group(self) -> list[_Write]:
        """Empty once closed."""
        group: list[_Write] = []
        while len(group) < LARGEST_GROUP and not (group and self._waiting.empty()):
            if (write := self._waiting.get()) is None:
                self._waiting.put(None)
                break
            group.append(write)
        return group

    def _wake(self, group: list[_Write], replies: Sequence[Any], effects: Effects) -> None:
        self._loop.call_soon_threadsafe(self._answer, group, replies, effects)

    def _answer(self, group: list[_Write], replies: Sequence[Any], effects: Effects) -> None:
        for listener in self.listeners:
            try:
                listener(effects)
            except Exception:
                log.exception("a listener failed on a commit")
        for (_, future), reply in zip(group, replies, strict=True):
            if future.cancelled():
                continue
            if isinstance(reply, Exception):
                future.set_exception(reply)
            else:
                future.set_result(reply)
