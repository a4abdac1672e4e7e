"""Listens to a scheduler's commits for all that monitors it."""

import asyncio
from typing import TYPE_CHECKING

from graphmill_models.errors import InvalidInput, Unavailable
from graphmill_models.logs import redact
from graphmill_scheduler.monitoring import journal
from graphmill_scheduler.monitoring.history import Recorder
from graphmill_scheduler.monitoring.metrics import Scrape
from graphmill_scheduler.monitoring.tallies import Tallies
from graphmill_scheduler.pipeline.commits import Commits
from graphmill_scheduler.queries import surveys

if TYPE_CHECKING:
    from graphmill_scheduler.monitoring.traces import Tracer

SURVEY_SECONDS = 5.0
"""Half of Prometheus's default timeout, so that a frozen database still gets reported."""


class Monitor:
    def __init__(self, commits: Commits, otel_endpoint: str | None) -> None:
        self._commits, self._tallies = commits, Tallies()
        self._tracer = _tracer(otel_endpoint) if otel_endpoint else None
        self.recorder = Recorder(self._tallies)
        self._recording = asyncio.create_task(self.recorder.run(commits))
        commits.listeners += [self._tallies.on_commit, journal.on_commit]
        if self._tracer:
            commits.listeners.append(self._tracer.on_commit)

    async def metrics(self) -> bytes:
        try:
            survey = await asyncio.wait_for(self._commits.read(surveys.fleet), SURVEY_SECONDS)
        except (Unavailable, TimeoutError):
            survey = None
        return Scrape(self._tallies, self._tracer.untraced if self._tracer else 0, survey).text()

    def close(self) -> None:
        self._recording.cancel()
        if self._tracer:
            self._tracer.close()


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
