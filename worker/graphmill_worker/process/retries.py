"""Repeats a request that failed, for as long as the task that needs it may wait.

A scheduler that is away holds up everyone alike, so waiting for it costs nothing and has no limit.
One that answers heartbeats but not this request, as when its store is down, has other work for the
slot. Only that time counts.
"""

import errno
import math
import os
import time
from collections.abc import Callable
from typing import TypeVar

from graphmill_models.errors import JobFailed, Unavailable
from graphmill_models.http import exchanges
from graphmill_worker.execution import watches

Reply = TypeVar("Reply")

_NO_ROOM = [os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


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

    def run(self, request: Callable[[], Reply], *, fail_if_full: bool = False) -> Reply:
        pauses, counted = exchanges.pauses(math.inf), 0.0
        started, uptime = time.monotonic(), self._uptime
        while True:
            try:
                return request()
            except Unavailable as error:
                if fail_if_full and any(cause in str(error) for cause in _NO_ROOM):
                    raise JobFailed(f"the store is full: {_cause(error)}") from None
                refused = min(time.monotonic() - started, self._uptime - uptime)
                if watch := watches.current():
                    watch.check_refusal(refused - counted, Unavailable(_cause(error)))
                elif refused > watches.PATIENCE_SECONDS:
                    raise
                counted = refused
            time.sleep(next(pauses))


def _cause(error: Unavailable) -> str:
    """Without the scheduler's address, which is the worker's and may not be a tenant's."""
    return str(error).partition(" is unavailable: ")[2] or str(error)
