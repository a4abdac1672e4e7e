"""Listens to a scheduler's commits for all that monitors it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from graphmill_models.api.monitoring import Outage
from graphmill_models.broker.publisher import Publisher
from graphmill_models.errors import InvalidInput, Unavailable
from graphmill_models.logs import redact
from graphmill_models.settings import SchedulerSettings
from graphmill_scheduler.monitoring import journal
from graphmill_scheduler.monitoring.history import Recorder
from graphmill_scheduler.monitoring.metrics import Scrape
from graphmill_scheduler.monitoring.probes import Probe
from graphmill_scheduler.monitoring.tallies import Tallies
from graphmill_scheduler.pipeline.commits import Commits
from graphmill_scheduler.queries import surveys

if TYPE_CHECKING:
    from graphmill_scheduler.monitoring.traces import Tracer

SURVEY_SECONDS = 5.0
"""Half of Prometheus's default timeout, so that a frozen database still gets reported."""


class Monitor:
    def __init__(
        self,
        commits: Commits,
        settings: SchedulerSettings,
        check_blobs: Callable[[], Awaitable[None]],
    ) -> None:
        self._commits, self._tallies = commits, Tallies()
        self._tracer = _tracer(settings.otel_endpoint) if settings.otel_endpoint else None
        # Not the outbox's, which drops messages for a moment after any failure of its own.
        self._publisher = Publisher(settings.broker_url, settings.broker_prefix)
        self._broker = Probe(lambda: asyncio.to_thread(self._publisher.ping))
        self._blobs = Probe(check_blobs)
        self.recorder = Recorder(self._tallies)
        self._recording = asyncio.create_task(self.recorder.run(commits))
        commits.listeners += [self._tallies.on_commit, journal.on_commit]
        if self._tracer:
            commits.listeners.append(self._tracer.on_commit)

    async def metrics(self) -> bytes:
        survey, outages = await asyncio.gather(self._survey(), self.outages())
        untraced = self._tracer.untraced if self._tracer else 0
        return Scrape(self._tallies, untraced, survey, outages).text()

    async def outages(self) -> list[Outage]:
        broker, blobs = await asyncio.gather(self._broker.failure(), self._blobs.failure())
        disk = "the database's disk is full" if self._commits.disk_is_full else None
        suspects = [Outage("broker", broker), Outage("blobs", blobs), Outage("disk", disk)]
        return [outage for outage in suspects if outage.detail]

    def close(self) -> None:
        self._recording.cancel()
        self._broker.close()
        self._blobs.close()
        self._publisher.close()
        if self._tracer:
            self._tracer.close()

    async def _survey(self) -> surveys.Survey | None:
        try:
            return await asyncio.wait_for(self._commits.read(surveys.fleet), SURVEY_SECONDS)
        except (Unavailable, TimeoutError):
            return None


def _tracer(endpoint: str) -> "Tracer":
    if not endpoint.startswith(("http://", "https://")):
        raise InvalidInput(
            "GRAPHMILL_OTEL_ENDPOINT is the URL of an OTLP/HTTP collector, such as "
            f"http://localhost:4318; got {redact(endpoint)!r}"
        )
    try:
        from graphmill_scheduler.monitoring.traces import Tracer
    except ModuleNotFoundError:
        raise InvalidInput("GRAPHMILL_OTEL_ENDPOINT needs Graphmill's extra `otel`") from None
    return Tracer(endpoint)
