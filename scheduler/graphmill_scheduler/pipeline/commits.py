"""The event loop's way into the database: grouped writes on one thread, reads on a few more."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec, TypeVar

from graphmill_models.errors import Unavailable
from graphmill_scheduler.db.database import Database
from graphmill_scheduler.db.effects import Effects
from graphmill_scheduler.db.transactions import Transaction

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

Listener = Callable[[Effects], None]
"""Told of each commit before any request in it is answered. Must not block."""

_Write = tuple[Callable[[Transaction], Any], asyncio.Future[Any]]

READERS = 4
LARGEST_GROUP = 512


class Commits:
    """Whatever arrives during one commit shares the next, so load lowers the cost of a write."""

    def __init__(self, database: Database) -> None:
        self.listeners: list[Listener] = []
        """Told on the event loop."""
        self.relays: list[Listener] = []
        """Told sooner, on the writer's thread. They may only pass the effects on."""
        self.failed_at = 0.0
        """When a commit last found the database unavailable, on the monotonic clock."""
        self._database = database
        self._loop = asyncio.get_running_loop()
        self._waiting: queue.SimpleQueue[_Write | None] = queue.SimpleQueue()
        self._readers = ThreadPoolExecutor(READERS, "reader")
        self._writer = threading.Thread(target=self._write_groups, name="writer", daemon=True)
        self._writer.start()

    def write(
        self, change: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> asyncio.Future[T]:
        """Resolves once the change is durable. Cancelling the future does not undo it."""
        future = self._loop.create_future()
        self._waiting.put((lambda tx: change(tx, *args, **kwargs), future))
        return future

    def read(
        self, query: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> asyncio.Future[T]:
        return self._loop.run_in_executor(
            self._readers, self._database.read, lambda tx: query(tx, *args, **kwargs)
        )

    def close(self, timeout: float = 5.0) -> None:
        """Finishes the writes already asked for, unless the database hangs."""
        self._waiting.put(None)
        self._writer.join(timeout)
        self._readers.shutdown(wait=False, cancel_futures=True)

    def _write_groups(self) -> None:
        while group := self._next_group():
            self._commit(group)

    def _commit(self, group: list[_Write]) -> None:
        effects = None
        try:
            results, effects = self._database.apply([change for change, _ in group])
        except Unavailable as error:
            self.failed_at = time.monotonic()
            # An exception gathers a traceback as it is raised, so each request gets its own.
            results = [Unavailable(str(error)) for _ in group]
        except Exception as error:
            results = [error] * len(group)
        else:
            for relay in self.relays:
                relay(effects)
        self._loop.call_soon_threadsafe(self._answer, group, results, effects)

    def _next_group(self) -> list[_Write]:
        """Empty once closed."""
        group: list[_Write] = []
        while len(group) < LARGEST_GROUP and not (group and self._waiting.empty()):
            if (write := self._waiting.get()) is None:
                self._waiting.put(None)
                break
            group.append(write)
        return group

    def _answer(self, group: list[_Write], results: Sequence[Any], effects: Effects | None) -> None:
        if effects is not None:
            self._tell(effects)
        for (_, future), result in zip(group, results, strict=True):
            if future.cancelled():
                continue
            if isinstance(result, Exception):
                future.set_exception(result)
            else:
                future.set_result(result)

    def _tell(self, effects: Effects) -> None:
        for listener in self.listeners:
            try:
                listener(effects)
            except Exception:
                log.exception("a listener failed on a commit")
