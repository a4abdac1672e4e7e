"""The last few minutes of throughput, latency and queue depth, so that no chart starts empty."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Mapping

from graphmill_models.api.monitoring import History, Sample, Window
from graphmill_models.errors import Unavailable
from graphmill_models.jobs import Status
from graphmill_scheduler.monitoring.tallies import Tallies, Tally
from graphmill_scheduler.pipeline.commits import Commits
from graphmill_scheduler.queries import surveys

log = logging.getLogger(__name__)

INTERVAL_SECONDS = 2.0
KEPT = 300
WINDOW_SECONDS = 60.0

Moment = dict[str | None, Sample]
"""The fleet's sample under None, and one for each tenant that was not idle."""


class Recorder:
    def __init__(self, tallies: Tallies) -> None:
        self._tallies = tallies
        self._moments: deque[Moment] = deque(maxlen=KEPT)
        self._window: deque[tuple[float, dict[str | None, Tally]]] = deque()
        """The latest intervals' lengths and tallies, since percentiles cannot be averaged."""

    async def run(self, commits: Commits) -> None:
        since = time.monotonic()
        while True:
            await asyncio.sleep(INTERVAL_SECONDS)
            try:
                depths = await commits.read(surveys.depths)
            except Unavailable:
                continue
            except Exception:
                log.exception("sampling the queues failed")
                continue
            now = time.monotonic()
            self.record(time.time(), now - since, depths)
            since = now

    def record(self, at: float, seconds: float, depths: Mapping[str, tuple[int, int]]) -> None:
        recent, fleet = self._tallies.take_recent(), Tally()
        moment: Moment = {}
        for tenant in recent.keys() | depths.keys():
            tally = recent.get(tenant) or Tally()
            fleet.absorb(tally)
            moment[tenant] = _sample(at, seconds, tally, *depths.get(tenant, (0, 0)))
        queued = sum(sample.queued for sample in moment.values())
        running = sum(sample.running for sample in moment.values())
        moment[None] = _sample(at, seconds, fleet, queued, running)
        self._moments.append(moment)
        self._window.append((seconds, dict([(None, fleet), *recent.items()])))
        while self._window_seconds() - self._window[0][0] >= WINDOW_SECONDS:
            self._window.popleft()

    def history(self, tenant: str | None) -> History:
        samples = [moment.get(tenant) or Sample(moment[None].time) for moment in self._moments]
        return History(INTERVAL_SECONDS, samples, self._recent(tenant))

    def _recent(self, tenant: str | None) -> Window:
        total = Tally()
        for _, tallies in self._window:
            total.absorb(tallies.get(tenant) or Tally())
        return Window(
            self._window_seconds(),
            succeeded=total.ended[Status.SUCCEEDED],
            failed=total.ended[Status.FAILED],
            cancelled=total.ended[Status.CANCELLED],
            p50=total.latency.quantile(0.5),
            p99=total.latency.quantile(0.99),
        )

    def _window_seconds(self) -> float:
        return sum(seconds for seconds, _ in self._window)


def _sample(at: float, seconds: float, tally: Tally, queued: int, running: int) -> Sample:
    return Sample(
        at,
        queued,
        running,
        succeeded=tally.ended[Status.SUCCEEDED] / seconds,
        failed=tally.ended[Status.FAILED] / seconds,
        cancelled=tally.ended[Status.CANCELLED] / seconds,
        p50=tally.latency.quantile(0.5),
        p95=tally.latency.quantile(0.95),
        p99=tally.latency.quantile(0.99),
    )
