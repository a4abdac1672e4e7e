"""Done callbacks. One long poll serves all of a client's, however many there are."""

import logging
import threading
from collections.abc import Awaitable, Callable
from itertools import islice
from weakref import WeakValueDictionary

from graphmill.transport.links import BackgroundTask, Link
from graphmill_models import limits
from graphmill_models.api.jobs import AWAIT, Await, Result
from graphmill_models.errors import Error, NotFound

log = logging.getLogger("graphmill")

Callback = Callable[[Result | None], Awaitable[None]]
"""Gets None for a job that no longer exists."""

_POLL_SECONDS = 0.25
"""Short, because a job that is added meanwhile is not in the poll."""
_CLOSE_SECONDS = 10.0


class Watcher:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._lock = threading.Lock()
        self._callbacks: dict[str, list[Callback]] = {}
        self._task: BackgroundTask | None = None
        self._closing = False

    def watch(self, job: str, callback: Callback) -> None:
        self._link.check_open()
        with self._lock:
            self._callbacks.setdefault(job, []).append(callback)
            if self._task is None:
                self._link.on_close.add(self._close)
                self._task = BackgroundTask(self._link, self._poll())

    async def _poll(self) -> None:
        held_up = False
        while ids := self._next_ids():
            try:
                await self._ask(ids, _POLL_SECONDS if len(ids) == len(self._callbacks) else 0.05)
                held_up = False
            except Error as error:
                if not held_up:
                    log.warning("done callbacks are held up: %s", error)
                held_up = True
                await self._link.sleep(_POLL_SECONDS)

    def _next_ids(self) -> list[str]:
        """Those asked about move to the back, so that any number take turns."""
        with self._lock:
            ids = [] if self._closing else list(islice(self._callbacks, limits.JOBS_PER_REQUEST))
            for job in ids if len(ids) < len(self._callbacks) else ():
                self._callbacks[job] = self._callbacks.pop(job)
            if not ids:
                self._task = None
                self._link.on_close.discard(self._close)
            return ids

    async def _ask(self, ids: list[str], wait: float) -> None:
        try:
            reply = await self._link.call(AWAIT, Await(ids, wait, "any"), patience=0)
        except NotFound:
            if len(ids) == 1:
                await self._deliver(ids[0], None)
            else:
                await self._ask(ids[: len(ids) // 2], 0)
                await self._ask(ids[len(ids) // 2 :], 0)
            return
        for result in reply.results:
            await self._deliver(result.id, result)

    async def _deliver(self, job: str, result: Result | None) -> None:
        with self._lock:
            callbacks = self._callbacks.pop(job, [])
        for callback in callbacks:
            await callback(result)

    async def _close(self) -> None:
        """Jobs that have already ended still get their calls."""
        self._closing = True
        if task := self._task:
            await task.wait(_CLOSE_SECONDS)
        ids = list(self._callbacks)
        for at in range(0, len(ids), limits.JOBS_PER_REQUEST):
            await self._ask(ids[at : at + limits.JOBS_PER_REQUEST], 0)


_watchers: WeakValueDictionary[Link, Watcher] = WeakValueDictionary()
_watchers_lock = threading.Lock()


def watcher_of(link: Link) -> Watcher:
    """A watcher lives for as long as it is polling."""
    with _watchers_lock:
        return _watchers.setdefault(link, Watcher(link))
