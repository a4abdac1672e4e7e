"""Which workers have been silent for a whole lease.

A wall clock can jump, and boxes' clocks differ. So the time of a worker's last heartbeat is only a
mark. Each scheduler times on its own monotonic clock how long it has seen the same mark.
"""

from collections.abc import Mapping


class Silence:
    def __init__(self, lease_seconds: float) -> None:
        self._lease_seconds = lease_seconds
        self._first_seen: dict[tuple[str, float], float] = {}
        self._last_look: float | None = None

    def look(self, marks: Mapping[str, float], now: float, failed_at: float = 0.0) -> list[str]:
        """Silence counts only while this scheduler could have heard the worker.

        It could not while commits failed, or while it or the database was frozen, which shows as a
        gap between looks.
        """
        last, self._last_look = self._last_look, now
        if last is None or failed_at > last or now - last > self._lease_seconds / 2:
            self._first_seen = {}
        self._first_seen = {mark: self._first_seen.get(mark, now) for mark in marks.items()}
        return [
            worker
            for (worker, _), since in self._first_seen.items()
            if now - since >= self._lease_seconds
        ]
