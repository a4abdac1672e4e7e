"""Runs a writer's jobs one by one, so that each that succeeds is the session's next write."""

from collections.abc import Iterator, Sequence
from functools import partial

from graphmill_models.api.protocol import LoggedWrite, Outcome, Report, Task
from graphmill_worker.builds.build import Build
from graphmill_worker.data.tensors import Job
from graphmill_worker.debug.inspections import Inspection
from graphmill_worker.execution.loading import Loader
from graphmill_worker.execution.outcomes import attempt, ended, failed, inspection_of
from graphmill_worker.execution.runtime import Runtime
from graphmill_worker.execution.steps import step
from graphmill_worker.execution.watches import Watch
from graphmill_worker.state.sessions import Session

_MOST_REPLAYS = 3
"""For one job. A replay brings back builds, so there may always seem to be more to evict."""


class WriteRunner:
    def __init__(
        self,
        runtime: Runtime,
        session: Session,
        build: Build,
        watch: Watch,
        loader: Loader,
        task: Task,
    ) -> None:
        self._runtime, self._session, self._build, self._watch = runtime, session, build, watch
        self._loader, self._task, self._revision = loader, task, build.revision.id
        self._done: list[LoggedWrite] = []
        """The task's writes so far, which the scheduler's log does not have yet."""

    def run(self, jobs: Sequence[Job]) -> Iterator[Report]:
        for job in jobs:
            if self._watch.cancelled(job.work.id):
                yield ended(Outcome(job.work.id, "cancelled"))
                continue
            done = len(self._done)
            yield from self._run(job)
            if len(self._done) == done and self._build.revision.options.stop_on_failure:
                return  # The rest get no outcome, and the scheduler cancels them.

    def _run(self, job: Job) -> Iterator[Report]:
        """Out of memory, it evicts and tries again. A step is never run in parts."""
        memory, replays = self._runtime.memory, 0
        while True:
            inspection = inspection_of(job.work, self._runtime)
            compute = partial(self._compute, job, inspection)
            result = attempt(compute, [job], self._runtime.device, self._build)
            if isinstance(result, Outcome):
                self._done.append(LoggedWrite(self._revision, job.work, result.fingerprint))
                yield ended(result, inspection)
                return
            if result.partly_written:
                replays += 1
                yield from self._roll_back()
            may_retry = result.out_of_memory and replays < _MOST_REPLAYS
            if not (may_retry and memory.evict_after_oom(self._session, self._revision)):
                yield ended(failed(job, result, memory, self._session), inspection)
                return

    def _compute(self, job: Job, inspection: Inspection | None) -> Outcome:
        with self._watch.running([job.work]), self._session.using(job.work.stream):
            return step(self._runtime, self._session, self._build, job, inspection)

    def _roll_back(self) -> Iterator[Report]:
        """Undoes half a step the only way that is left: by replaying all that came before it."""
        yield self._loader.reload(self._task, self._session, self._done)
        self._build, seconds = self._loader.ready(self._session, self._revision)
        yield Report(loading=seconds)
