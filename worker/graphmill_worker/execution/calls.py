"""Runs single-op jobs, which need none of their session's variables."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

from graphmill_models.api.protocol import ContextKey, Outcome, Report
from graphmill_models.errors import InvalidInput
from graphmill_models.graph import operators
from graphmill_worker.data.tensors import Job, as_torch, borrowed, input_bytes
from graphmill_worker.debug.inspections import Inspection
from graphmill_worker.execution.outcomes import (
    attempt,
    ended,
    failed,
    inspection_of,
)
from graphmill_worker.execution.runtime import Runtime
from graphmill_worker.execution.watches import Watch
from graphmill_worker.ops.manager import SingleOps
from graphmill_worker.ops.overloads import qualified
from graphmill_worker.state.sessions import Session

_MOST_HALVINGS = 4


class OpRunner:
    def __init__(self, runtime: Runtime, session: Session, ops: SingleOps, watch: Watch) -> None:
        self._runtime, self._session, self._ops, self._watch = runtime, session, ops, watch

    def run(self, jobs: Sequence[Job]) -> Iterator[Report]:
        for job in jobs:
            if self._watch.cancelled(job.work.id):
                yield ended(Outcome(job.work.id, "cancelled"))
            else:
                yield self._run(job)

    def _run(self, job: Job) -> Report:
        """Out of memory, it evicts, then runs in ever smaller tiles, and only then fails."""
        memory, halvings = self._runtime.memory, 0
        while True:
            inspection = inspection_of(job.work, self._runtime)
            compute = partial(self._compute, job, memory.budget >> halvings, inspection)
            result = attempt(compute, [job], self._runtime.device)
            if isinstance(result, Outcome):
                return ended(result, inspection)
            if result.out_of_memory and memory.evict_after_oom(self._session, None):
                continue
            if not result.out_of_memory or halvings == _MOST_HALVINGS:
                return ended(failed(job, result, memory, self._session), inspection)
            halvings += 1

    def _compute(self, job: Job, budget: int, inspection: Inspection | None) -> Outcome:
        runtime, session, work = self._runtime, self._session, job.work
        if work.call is None:
            raise InvalidInput("expected a single op; got a job without a call")
        inputs = {name: as_torch(value) for name, value in job.inputs.items()}
        # Room for the inputs and for as much again of outputs. What is larger runs in tiles.
        wanted = min(2 * input_bytes(job), budget)
        runtime.memory.make_room(session, None, lambda: wanted)
        stream = work.stream and ContextKey(session.id, stream=work.stream)
        with self._watch.running([work]), session.using(work.stream), torch.no_grad():
            if operators.may_be_random(qualified(work.call.op)):
                runtime.device.seed(job.seed)
            clock = runtime.events.stopwatch()
            outputs = self._ops.run(
                work.call, inputs, budget=budget, stream=stream, clock=clock, inspection=inspection
            )
            on_host = runtime.device.copy_out(list(outputs.values()))
            clock.lap("copy_out")
            timings = clock.timings()
            if work.chained:
                runtime.memory.keep(session, work.id, outputs)
        share = {name: borrowed(host) for name, host in zip(outputs, on_host, strict=True)}
        return Outcome(work.id, "succeeded", share, timings=timings)
