"""What time alone makes due. Each sweep does a bounded amount, so that it holds up no submit."""

import asyncio
import logging
import time

from sqlalchemy import select

from graphmill_models.errors import Unavailable
from graphmill_models.settings import SchedulerSettings
from graphmill_models.sql.tables import SESSIONS
from graphmill_scheduler.commands import deletion
from graphmill_scheduler.db.statements import Statement
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.fleet import workers
from graphmill_scheduler.jobs import drafts, retention
from graphmill_scheduler.pipeline import parking
from graphmill_scheduler.pipeline.commits import Commits
from graphmill_scheduler.policy.silence import Silence
from graphmill_scheduler.sessions import checkpoints, definitions
from graphmill_scheduler.tenants import blobs, builds

log = logging.getLogger(__name__)

LIMIT = 2000
INTERVAL_SECONDS = 0.5
BACKLOG_SECONDS = 0.02
"""The pause between sweeps while there is more to do, which leaves requests their turn."""

_UNSETTLED = Statement(select(SESSIONS.c.id).where(SESSIONS.c.unsettled))


def sweep(tx: Transaction, checkpoint_seconds: float) -> bool:
    """Says whether more is due already."""
    checkpoints.mark_overdue(tx, checkpoint_seconds)
    unsettled = tx.column(_UNSETTLED)
    tx.changed_sessions.update(unsettled)
    definitions.drop_retired(tx)
    builds.expire(tx)
    drafts.expire(tx)
    counts = (retention.expire(tx, LIMIT), deletion.purge(tx, LIMIT), blobs.collect(tx, LIMIT))
    return parking.release(tx) or bool(unsettled) or LIMIT in counts


class Sweeper:
    def __init__(self, commits: Commits, settings: SchedulerSettings) -> None:
        self._commits, self._settings = commits, settings
        self._silence = Silence(settings.lease_seconds)

    async def run(self) -> None:
        interval, failing = min(INTERVAL_SECONDS, self._settings.lease_seconds / 8), False
        while True:
            more = False
            try:
                _, more = await asyncio.gather(
                    self._commits.write(self._expire_workers),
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

    def _expire_workers(self, tx: Transaction) -> None:
        """Judged in the transaction, because a freeze may have begun after this was queued."""
        marks = workers.last_heartbeats(tx)
        workers.expire(tx, self._silence.look(marks, time.monotonic(), self._commits.failed_at))
