"""Repeats a request that failed, for as long as the task that needs it may wait.

A scheduler that is away holds up everyone alike, so waiting for it costs nothing and has no limit.
One that answers heartbeats but not this request, as when its store is down, has other work for the
slot. Only that time counts.
"""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from graphmill_models.errors import Overloaded, StorageFull, Unavailable
from graphmill_models.http import exchanges
from graphmill_worker.execution import watches

Reply = TypeVar("Reply")


class Retries:
    def __init__(self) -> None:
        self._uptime = 0.0
        """A clock that runs only between heartbeats that were answered."""
        self._answered_at: float | None = None

    def note_heartbeat(self, answered: bool) -> None:
        now = time.monotonic()
        if answered and self._answered_at is not None:
            self._uptime += now - self._answered_at
        self._answered_at = now if answered else None

    def run(self, request: Callable[[], Reply]) -> Reply:
        with suppress(Unavailable):
            return _try(request)
        return self._repeat(request)

    def _repeat(self, request: Callable[[], Reply]) -> Reply:
        pauses, counted = exchanges.pauses(math.inf), 0.0
        started, uptime = time.monotonic(), self._uptime
        while True:
            time.sleep(next(pauses))
            try:
                return _try(request)
            except Unavailable as error:
                refused = min(time.monotonic() - started, self._uptime - uptime)
                if watch := watches.current():
                    watch.check_refusal(refused - counted, _without_address(error))
                elif refused > watches.PATIENCE_SECONDS or isinstance(error, StorageFull):
                    raise
                counted = refused


def _try(request: Callable[[], Reply]) -> Reply:
    try:
        return request()
    except Overloaded as error:
        # A dedicated worker's uploads stop at its tenant's limit, which to it is a full store.
        raise StorageFull(str(error)) from None


def _without_address(error: Unavailable) -> Unavailable:
    """It may end up in a job's error, and the workers' way to the scheduler is not a tenant's."""
    cause = str(error).partition(" is unavailable: ")[2]
    return Unavailable(cause) if cause else error
