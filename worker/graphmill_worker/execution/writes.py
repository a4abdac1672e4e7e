"""Runs a writer's jobs one by one, so that each that succeeds is the session's next write."""

from collections.abc import Sequence

from graphmill_models.api.protocol import LoggedWrite
from graphmill_worker.builds.build import Build
from graphmill_worker.data.tensors import Job
from graphmill_worker.execution import loading
from graphmill_worker.execution.steps import Torn, cause_of, step
from graphmill_worker.execution.turns import Turn

_MOST_REPLAYS = 3
"""For one job. A replay brings back builds, so there may always seem to be more to evict."""


class Writer:
    def __init__(self, turn: Turn, build: Build) -> None:
        self._turn, self._build = turn, build
        self._done: list[LoggedWrite] = []

    def run(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            if self._turn.wanted([job]):
                self._run(job)

    def _run(self, job: Job) -> None:
        """Out of memory, it evicts and tries again. A step is never run in parts."""
        turn, work, revision = self._turn, job.work, self._build.revision.id
        replays = 0
        while True:
            inspection = turn.inspection(work)
            try:
                with turn.watch.running([work]), turn.stream(work):
                    outcome = step(turn, self._build, job, inspection)
                break
            except Exception as error:
                fault, torn = turn.fault(cause_of(error), [job], self._build), type(error) is Torn
            if torn:
                replays += 1
                loading.reload(turn, self._done)
                self._build = loading.ready(turn, revision)
            hopeful = fault.out_of_memory and replays < _MOST_REPLAYS
            if not (hopeful and turn.runtime.memory.relieve(turn.session, revision)):
                turn.fail(job, fault, inspection)
                return
        turn.end(outcome, inspection)
        self._done.append(LoggedWrite(revision, work, outcome.fingerprint))
