"""What time alone makes due, and chores. A commit does a bounded amount, to hold up no submit."""

import asyncio
import logging
import time
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any, TypeVar

from sqlalchemy import func, select

from graphmill_models.errors import Unavailable
from graphmill_models.settings import SchedulerSettings
from graphmill_models.sql.tables import SESSIONS
from graphmill_scheduler.commands import deletion, tenant_deletion
from graphmill_scheduler.db.effects import Effects
from graphmill_scheduler.db.packing import unpack
from graphmill_scheduler.db.statements import Statement, param
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.fleet import heartbeats, workers
from graphmill_scheduler.jobs import chains, drafts, endings, priorities, retention, writers
from graphmill_scheduler.pipeline import parking
from graphmill_scheduler.pipeline.commits import Commits
from graphmill_scheduler.pipeline.pulses import Pulses
from graphmill_scheduler.policy.silence import Silence
from graphmill_scheduler.sessions import checkpoints, definitions, events
from graphmill_scheduler.tenants import blobs, builds, chores

log = logging.getLogger(__name__)

T = TypeVar("T")

LIMIT = 2000
INTERVAL_SECONDS = 0.5
BACKLOG_SECONDS = 0.02
"""The pause between sweeps while there is more to do, which leaves requests their turn."""

_UNSETTLED_PER_SWEEP = 4
"""Each may end thousands of jobs. They are drawn at random, so that none waits for the others."""

_UNSETTLED = Statement(
    select(SESSIONS.c.id).where(SESSIONS.c.unsettled).order_by(func.random()).limit(param("limit"))
)

AnyChore = (
    chains.Feed
    | priorities.Hasten
    | writers.Mark
    | events.DropSummaries
    | drafts.Admit
    | tenant_deletion.Clear
)
_ANY_CHORE: Any = AnyChore


def sweep(tx: Transaction, checkpoint_seconds: float) -> bool:
    """Says whether more is due already."""
    checkpoints.mark_overdue(tx, checkpoint_seconds)
    unsettled = tx.column(_UNSETTLED, limit=_UNSETTLED_PER_SWEEP)
    tx.changed_sessions.update(unsettled)
    builds.expire(tx)
    abandoned = drafts.expire(tx)
    paged = (definitions.drop_retired, retention.expire, deletion.purge, blobs.collect)
    counts = [step(tx, LIMIT) for step in paged]
    return parking.release(tx) or bool(unsettled) or abandoned or LIMIT in counts


def carry_on(tx: Transaction, tenant: str) -> None:
    """Does as much of a tenant's chores as one commit should."""
    for body in chores.take(tx, tenant):
        match chore := unpack(_ANY_CHORE, body):
            case chains.Feed():
                endings.end(tx, chains.feed_some(tx, tenant, chore))
            case priorities.Hasten():
                priorities.pass_on(tx, tenant, chore.priority, chore.frontier)
            case writers.Mark():
                writers.mark(tx, chore)
            case events.DropSummaries():
                events.drop_summaries(tx, tenant, chore)
            case drafts.Admit():
                drafts.admit(tx, chore)
            case tenant_deletion.Clear():
                tenant_deletion.clear(tx, tenant, chore)
    # The allowance may have run out between two chores.
    tx.effects.unfinished |= not chores.allowance(tx, tenant)


async def _despite_faults(step: Awaitable[T]) -> T | None:
    try:
        return await step
    except Unavailable:
        return None  # The sweeps report an outage.
    except Exception:
        log.exception("a chore failed")
        return None


class Sweeper:
    def __init__(self, commits: Commits, pulses: Pulses, settings: SchedulerSettings) -> None:
        self._commits, self._pulses, self._settings = commits, pulses, settings
        self._silence = Silence(settings.lease_seconds)
        self._has_chores = asyncio.Event()
        commits.listeners.append(self._on_commit)

    async def run(self) -> None:
        await asyncio.gather(self._sweep(), self._do_chores())

    async def _sweep(self) -> None:
        interval, failing = min(INTERVAL_SECONDS, self._settings.lease_seconds / 8), False
        while True:
            more = False
            try:
                _, more = await asyncio.gather(
                    self._commits.write(self._expire_workers, self._pulses.take_marks()),
                    self._commits.write(sweep, self._settings.checkpoint_seconds),
                )
            except Unavailable as error:
                if not failing:
                    log.warning("%s", error)
                failing = True
            except Exception:
                log.exception("a sweep failed")
            else:
                if failing:
                    log.info("the database is back")
                failing = False
            await asyncio.sleep(BACKLOG_SECONDS if more else interval)

    async def _do_chores(self) -> None:
        """Tenants take turns, a commit each. It also looks unasked, for what a crash has left."""
        while True:
            self._has_chores.clear()
            for tenant in await _despite_faults(self._commits.read(chores.tenants)) or ():
                await asyncio.sleep(BACKLOG_SECONDS)
                await _despite_faults(self._commits.write(carry_on, tenant))
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_chores.wait(), INTERVAL_SECONDS)

    def _on_commit(self, effects: Effects) -> None:
        if effects.unfinished:
            self._has_chores.set()

    def _expire_workers(self, tx: Transaction, heard: dict[str, heartbeats.Mark]) -> None:
        """Judged in the transaction, because a freeze may have begun after this was queued."""
        heartbeats.mark(tx, heard)
        marks = workers.last_heartbeats(tx)
        silent = self._silence.look(marks, time.monotonic(), self._commits.failed_at)
        for worker in silent:
            log.warning("a worker fell silent, so its jobs go elsewhere", extra={"worker": worker})
        workers.expire(tx, silent)
