"""Holds a tenant to so many shared workers at once. Its dedicated ones are its own affair.

Nothing is preempted: a worker that the tenant must give up is only not refilled.
"""

from collections.abc import Iterable


class Cap:
    """One tenant's, through one round of placement."""

    def __init__(self, most: int, held: Iterable[str]) -> None:
        self._most = most
        self._held = set(held)
        self._kept_for: set[str] = set()
        # Sorted, so that each round lets the same ones run dry.
        self.workers = sorted(self._held)[:most]
        """Those that it holds, and may go on using."""

    @property
    def is_reached(self) -> bool:
        return len(self._held) >= self._most

    def take(self, worker: str) -> None:
        if worker not in self._held:
            self._held.add(worker)
            self.workers.append(worker)

    def keep_one_for(self, pool: str) -> None:
        """A session's turn has come, and it needs another worker than those that the tenant holds.

        Later sessions get one fewer, or they could keep it waiting for as long as they have work.
        """
        if pool not in self._kept_for:
            self._kept_for.add(pool)
            self._most = max(0, self._most - 1)
            del self.workers[self._most :]
