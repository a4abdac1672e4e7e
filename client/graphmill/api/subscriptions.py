"""`session.on`: following a session's summaries and saves."""

import logging
from collections.abc import Callable, Mapping
from time import monotonic
from typing import Any

from graphmill.api.summaries import Summary
from graphmill.transport.blobs import StoredArrays, fetch
from graphmill.transport.links import BackgroundTask, Link, run_blocking
from graphmill_models import limits
from graphmill_models.api.basics import Empty
from graphmill_models.api.variables import (
    EVENTS,
    LIST_CHECKPOINTS,
    READ_CHECKPOINT,
    Event,
    ReadEvents,
)
from graphmill_models.arrays import Array
from graphmill_models.errors import Error, NotFound, Unauthorized
from graphmill_models.tensors import Tensors

log = logging.getLogger("graphmill")

Listener = Callable[[str, Any], Any]

_CATCH_UP_SECONDS = 30.0


class SavedVariables(StoredArrays):
    """A checkpoint's variables, and its `step`."""

    def __init__(self, link: Link, listing: Callable[[], Tensors], step: int | None) -> None:
        super().__init__(link, listing)
        self.step = step


class AsyncSubscription:
    """Calls a function for each event of one kind, in order, until `cancel`."""

    def __init__(self, link: Link, session: str, kind: str, fn: Listener, cursor: int) -> None:
        self._link, self._kind, self._fn, self._cursor = link, kind, fn, cursor
        self._session = session
        self._active = True
        self._advanced = link.signal()
        link.on_close.add(self._close)
        self._task = BackgroundTask(link, self._follow(), self._advanced.set)

    def __repr__(self) -> str:
        state = "" if self._active else ", cancelled"
        return f"<Subscription to {self._kind!r} of session {self._session!r}{state}>"

    def cancel(self) -> None:
        """Ends the calls. Twice is fine."""
        self._active = False
        self._link.on_close.discard(self._close)

    async def _follow(self) -> None:
        while self._active:
            try:
                request = ReadEvents(self._cursor, limits.POLL_SECONDS)
                reply = await self._link.call(EVENTS, request, session=self._session)
                for event in reply.events:
                    if self._active and event.kind == self._kind:
                        await self._link.notify(self._fn, event.name, await self._values(event))
                    self._cursor = event.cursor
                self._cursor = reply.cursor
                self._advanced.set()
            except NotFound:
                self.cancel()
            except Unauthorized as error:
                log.error("callbacks of session %r have ended: %s", self._session, error)
                self.cancel()
            except Error as error:
                if self._active:
                    log.warning("callbacks of session %r are held up: %s", self._session, error)
                    await self._link.sleep(1)

    async def _values(self, event: Event) -> Mapping[str, Array]:
        if event.kind == "summary":
            return Summary(event, await fetch(self._link, event.values))
        link, path = self._link.blocking(), {"session": self._session, "checkpoint": event.name}

        def listing() -> Tensors:
            values = run_blocking(link.call(READ_CHECKPOINT, Empty(), None, **path)).values
            now = run_blocking(link.call(LIST_CHECKPOINTS, Empty(), None, session=self._session))
            if (event.name, event.step) not in {(c.name, c.version) for c in now.checkpoints}:
                raise NotFound(f"the checkpoint {event.name!r} has since been replaced")
            return values

        return SavedVariables(link, listing, event.details.trained)

    async def catch_up(self) -> None:
        """Waits for the calls that are due by now."""
        if not self._active:
            return
        now = await self._link.call(EVENTS, ReadEvents(), patience=0, session=self._session)
        until = monotonic() + _CATCH_UP_SECONDS
        while self._cursor < now.cursor and self._task.is_awaitable and monotonic() < until:
            await self._advanced.wait(until - monotonic())

    async def _close(self) -> None:
        try:
            await self.catch_up()
        finally:
            self.cancel()
