"""Whether a service answers, for any number of callers at the cost of one."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from graphmill_models.errors import Error

FRESH_SECONDS = 2.0
STALE_SECONDS = 10.0
PATIENCE_SECONDS = 4.0


class Probe:
    """It checks only while someone asks, and one check at a time, however long that hangs."""

    def __init__(self, check: Callable[[], Awaitable[object]]) -> None:
        self._check = check
        self._running: asyncio.Task[None] | None = None
        self._started_at = self._answered_at = -STALE_SECONDS
        self._failure: str | None = None

    async def failure(self) -> str | None:
        """A caller that polls gets the last answer at once, while the next is fetched."""
        now = time.monotonic()
        if self._running is None and now - self._answered_at >= FRESH_SECONDS:
            self._running, self._started_at = asyncio.create_task(self._run()), now
        if self._running and now - self._answered_at >= STALE_SECONDS:
            patience = max(0.0, self._started_at + PATIENCE_SECONDS - now)
            done, _ = await asyncio.wait([self._running], timeout=patience)
            if not done:
                return f"it has not answered for over {PATIENCE_SECONDS:g} s"
        return self._failure

    def close(self) -> None:
        if self._running:
            self._running.cancel()

    async def _run(self) -> None:
        try:
            await self._check()
            self._failure = None
        except Error as error:
            self._failure = str(error)
        finally:
            self._running, self._answered_at = None, time.monotonic()
