"""Counting what this scheduler's commits did."""

from collections import Counter, defaultdict
from operator import attrgetter

from graphmill_models.jobs import Status
from graphmill_scheduler.db.effects import Effects
from graphmill_scheduler.monitoring.histograms import Histogram

_FATE = attrgetter(
    "tenant", "result.status", "result.count", "submitted_at", "started_at", "ended_at"
)


class Tally:
    def __init__(self) -> None:
        self.ended: Counter[Status] = Counter()
        self.latency = Histogram()
        """From submit to result, of the jobs that succeeded."""

    def absorb(self, other: "Tally") -> None:
        self.ended += other.ended
        self.latency.absorb(other.latency)


class Tallies:
    """Used on the event loop alone."""

    def __init__(self) -> None:
        self.total = Tally()
        self.queued, self.running = Histogram(), Histogram()
        self.tasks: Counter[str] = Counter()
        self.departures = 0
        self._recent: dict[str, Tally] = defaultdict(Tally)

    def on_commit(self, effects: Effects) -> None:
        self.departures += len(effects.departed)
        for lease in effects.leases:
            self.tasks[lease.kind] += 1
        if not effects.ended:
            return
        # Jobs that were submitted together and ran together share a fate, so this loop is short.
        for fate, times in Counter(map(_FATE, effects.ended)).items():
            tenant, status, stacked, submitted_at, started_at, ended_at = fate
            count = times * stacked
            for tally in (self.total, self._recent[tenant]):
                tally.ended[status] += count
                if status is Status.SUCCEEDED:
                    tally.latency.add(ended_at - submitted_at, count)
            if status is Status.SUCCEEDED and started_at is not None:
                self.queued.add(started_at - submitted_at, count)
                self.running.add(ended_at - started_at, count)

    def take_recent(self) -> dict[str, Tally]:
        """Each tenant's tally since the last call."""
        recent, self._recent = self._recent, defaultdict(Tally)
        return recent
