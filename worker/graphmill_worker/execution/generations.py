"""Steps the sequences of a task that generates, for as long as it may keep the device."""

import time
from functools import partial

from msgspec.structs import replace

from graphmill_models.api.protocol import Report, Work
from graphmill_worker.builds.build import Build
from graphmill_worker.data.tensors import Job
from graphmill_worker.execution.outcomes import Fault, attempt
from graphmill_worker.execution.progress import TURN_SECONDS, TaskJobs
from graphmill_worker.execution.runtime import Runtime
from graphmill_worker.execution.watches import Watch
from graphmill_worker.generation.engine import Engine
from graphmill_worker.generation.sequences import Sequence
from graphmill_worker.state.sessions import Session

_PREFIX_SHARE = 1 / 32
"""Of the budget: how far a cache grows only to remember prefixes that nobody is using."""
_RETRY_STEPS = 256
_STUCK_SECONDS = 30.0
"""A job past its time limit fails between steps. Only a step that lasts this much longer than
that limit is worth a restart."""


class GenerationRunner:
    def __init__(self, runtime: Runtime, jobs: TaskJobs, watch: Watch) -> None:
        self._runtime, self._jobs, self._watch = runtime, jobs, watch
        self._at_once: int | None = None
        self._tokens = runtime.device.step_tokens
        """Both are lowered after a step fails."""
        self._retry_after, self._clean_steps = _RETRY_STEPS, 0
        self._owed = 0.0
        self._has_stepped = False

    def run(self, session: Session, build: Build, waited: float) -> None:
        """Needs the compute lock, which it keeps for as long as it has had to wait for it.

        So a short job waits for one step, and a neighbour with long batches gets only its half.
        If it has lost its cache meanwhile, it keeps the lock for a whole turn. Otherwise two tasks
        could take each other's cache at every step, and neither would get through its prompt.
        """
        runtime, jobs = self._runtime, self._jobs
        spare = int(runtime.memory.budget * _PREFIX_SHARE)
        make = partial(Engine, build, runtime.device, runtime.counters, spare)
        jobs.engine = engine = session.engine(build, make)
        jobs.max_batch = build.revision.options.max_batch or 1
        self._owed = min(self._owed + waited, TURN_SECONDS)
        lost_cache, self._has_stepped = self._has_stepped and not engine.nbytes, True
        while wanted := jobs.sequences()[: self._at_once or jobs.max_batch]:
            seconds = self._step(session, build, engine, wanted)
            self._owed = max(0.0, self._owed - seconds)
            if (self._owed < seconds and not lost_cache) or not jobs.keep_in_touch():
                return

    def _step(
        self, session: Session, build: Build, engine: Engine, wanted: list[Sequence]
    ) -> float:
        began, drawn = time.monotonic(), sum(len(sequence.drawn) for sequence in wanted)
        works = [_with_grace(sequence.work) for sequence in wanted]
        make_room = partial(self._runtime.memory.room_for_cache, session, build.revision.id)

        def compute() -> None:
            with self._watch.running(works):
                engine.step(wanted, session.arguments(build), self._tokens, make_room)

        jobs = [Job(work, {}) for work in works]
        if fault := attempt(compute, jobs, self._runtime.device, build):
            self._recover(fault, session, build, engine)
        else:
            self._try_full_steps_again()
        seconds = time.monotonic() - began
        for sequence in engine.stepping:
            _count(sequence, seconds, len(engine.stepping))
        has_drawn = drawn < sum(len(sequence.drawn) for sequence in wanted)
        self._jobs.note(Report(seconds=seconds), has_drawn)
        return seconds

    def _try_full_steps_again(self) -> None:
        """The fault may have passed. Each failure costs the cache, so each try waits longer."""
        if self._at_once or self._tokens < self._runtime.device.step_tokens:
            self._clean_steps += 1
        if self._clean_steps >= self._retry_after:
            self._at_once, self._tokens = None, self._runtime.device.step_tokens
            self._retry_after, self._clean_steps = 2 * self._retry_after, 0

    def _recover(self, fault: Fault, session: Session, build: Build, engine: Engine) -> None:
        """Evicts, then takes ever fewer sequences and tokens, and only then fails one."""
        memory = self._runtime.memory
        engine.clear()
        self._runtime.counters["batch_retries"] += 1
        if fault.out_of_memory and memory.evict_after_oom(session, build.revision.id):
            return
        if len(engine.stepping) > 1:
            self._at_once = len(engine.stepping) // 2
        elif fault.out_of_memory and self._tokens > 1:
            self._tokens //= 2
        else:
            memory_use = f"out of memory: {memory.sizes(session)}: " if fault.out_of_memory else ""
            engine.stepping[0].failure = memory_use + fault.reason
            self._at_once, self._tokens = None, self._runtime.device.step_tokens


def _with_grace(work: Work) -> Work:
    return replace(work, time_limit=work.time_limit + _STUCK_SECONDS) if work.time_limit else work


def _count(sequence: Sequence, seconds: float, batch_size: int) -> None:
    sequence.seconds += seconds
    sequence.batch_size = max(sequence.batch_size, batch_size)
    if (limit := sequence.work.time_limit) and sequence.seconds > limit and not sequence.has_ended:
        sequence.failure = f"the job ran for longer than its time_limit of {limit:g} s"
