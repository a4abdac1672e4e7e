"""Dedicated workers' long polls, which stand in for the broker.

Whoever can reach one queue on the broker can reach them all. So a dedicated worker is never told
where it is, and nothing for that worker is sent there. It asks the scheduler for its new leases.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from graphmill_scheduler.db.effects import Effects
from graphmill_scheduler.db.rows import Worker
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.pipeline.notices import Notice


def find_pollers(tx: Transaction) -> None:
    """Notes which of the workers that this commit has news for are dedicated ones."""
    effects = tx.effects
    for name in effects.nudged.union(lease.worker for lease in effects.leases):
        if (worker := tx.get(Worker, name)) and worker.tenant:
            effects.pollers.add(name)


class WorkerPolls:
    """A wake-up only saves time. Leases are in SQL, and orders come with the next heartbeat."""

    def __init__(self) -> None:
        self._open: defaultdict[str, set[asyncio.Event]] = defaultdict(set)

    @contextmanager
    def listening(self, worker: str) -> Iterator[asyncio.Event]:
        """The event is set once a commit has news for that worker."""
        self._open[worker].add(news := asyncio.Event())
        try:
            yield news
        finally:
            self._open[worker].remove(news)
            if not self._open[worker]:
                del self._open[worker]

    def on_commit(self, effects: Effects) -> None:
        self._wake(effects.pollers)

    def on_notice(self, notice: Notice) -> None:
        self._wake(self._open if notice.anything else notice.pollers)

    def _wake(self, workers: Iterable[str]) -> None:
        for worker in workers:
            for news in self._open.get(worker, ()):
                news.set()
