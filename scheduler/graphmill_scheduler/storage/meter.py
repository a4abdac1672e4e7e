"""Measures what sessions store: when asked, and every hour for the record of usage."""

import asyncio
import logging
from collections import Counter
from collections.abc import Sequence
from weakref import WeakValueDictionary

from graphmill_models.errors import Unavailable
from graphmill_scheduler.db.rows import Session
from graphmill_scheduler.pipeline.commits import Commits
from graphmill_scheduler.queries import sizes
from graphmill_scheduler.tenants import audit, tenants, usage

log = logging.getLogger(__name__)

INTERVAL_SECONDS = 3600.0
_FIRST_SECONDS = 300.0
"""After the backlog of a restart, but soon enough for a scheduler that never lasts an hour."""

_SESSIONS = 64
"""For each read and each commit."""
_EXPIRED_PER_COMMIT = 2000


class Meter:
    def __init__(self, commits: Commits) -> None:
        self._commits = commits
        self._turn = asyncio.Lock()
        """Measuring a session of many jobs is slow, so it may take only one of the readers."""
        self._lines = WeakValueDictionary[str, asyncio.Lock]()
        """A tenant's requests queue here first, so that tenants alternate at the turn."""

    async def sizes(self, tenant: str, names: Sequence[str]) -> dict[str | None, int]:
        """Of those that still exist."""
        found: dict[str | None, int] = {}
        for at in range(0, len(names), _SESSIONS):
            measured = await self._measure(tenant, names[at : at + _SESSIONS])
            found |= {session.name: by_actor.total() for session, by_actor in measured.items()}
        return found

    async def update(self, chosen: list[str] | None) -> None:
        """Brings the usage of these tenants up to now, or with None that of all."""
        read, write = self._commits.read, self._commits.write
        chosen = chosen or await read(tenants.names)
        await write(usage.note_totals, chosen)
        for tenant in chosen:
            after = ""
            while names := await read(sizes.page, tenant, after, _SESSIONS):
                measured, after = await self._measure(tenant, names), names[-1]
                await write(usage.note_sizes, {s.id: each for s, each in measured.items()})

    async def expire(self) -> None:
        while await self._commits.write(audit.expire, _EXPIRED_PER_COMMIT):
            pass
        while old := await self._commits.read(usage.expired, _EXPIRED_PER_COMMIT):
            await self._commits.write(usage.drop, old)

    async def run(self) -> None:
        """Every scheduler does. A day keeps its highest measurement, so a second does no harm."""
        pause = _FIRST_SECONDS
        while True:
            await asyncio.sleep(pause)
            pause = INTERVAL_SECONDS
            try:
                await self.update(None)
                await self.expire()
            except Unavailable:
                pause = _FIRST_SECONDS  # The sweeps report an outage.
            except Exception:
                log.exception("measuring usage failed")

    async def _measure(self, tenant: str, names: Sequence[str]) -> dict[Session, Counter[str]]:
        async with self._lines.setdefault(tenant, asyncio.Lock()), self._turn:
            return await self._commits.read(sizes.measure, tenant, names)
