"""Runs single-op jobs, which need none of their session's variables."""

from collections.abc import Sequence

import torch

from graphmill_models.api.protocol import ContextKey, Outcome
from graphmill_models.errors import InvalidInput
from graphmill_models.graph import operators
from graphmill_worker.data.tensors import Job, as_torch, inline, input_bytes
from graphmill_worker.debug.inspections import Inspection
from graphmill_worker.execution.turns import Turn
from graphmill_worker.ops.overloads import qualified

_HALVINGS = 4


def run_calls(turn: Turn, jobs: Sequence[Job]) -> None:
    for job in jobs:
        if turn.wanted([job]):
            _run(turn, job)


def _run(turn: Turn, job: Job) -> None:
    """Out of memory, it evicts, then runs in ever smaller tiles, and only then fails."""
    memory, halvings = turn.runtime.memory, 0
    while True:
        inspection = turn.inspection(job.work)
        try:
            _compute(turn, job, memory.budget >> halvings, inspection)
            return
        except Exception as error:
            fault = turn.fault(error, [job])
        if fault.out_of_memory and memory.relieve(turn.session, None):
            continue
        if not fault.out_of_memory or halvings == _HALVINGS:
            turn.fail(job, fault, inspection)
            return
        halvings += 1


def _compute(turn: Turn, job: Job, budget: int, inspection: Inspection | None) -> None:
    runtime, work = turn.runtime, job.work
    if work.call is None:
        raise InvalidInput("expected a single op; got a job without a call")
    inputs = {name: as_torch(value) for name, value in job.inputs.items()}
    # Room for the inputs and for as much again of outputs. What is larger runs in tiles.
    wanted = min(2 * input_bytes(job), budget)
    runtime.memory.make_room(turn.session, None, lambda: wanted)
    stream = work.stream and ContextKey(turn.session.id, stream=work.stream)
    with turn.watch.running([work]), turn.stream(work), torch.no_grad():
        if operators.may_be_random(qualified(work.call.op)):
            turn.seed(work)
        clock = runtime.events.stopwatch()
        outputs = runtime.ops.run(
            work.call, inputs, budget=budget, stream=stream, clock=clock, inspection=inspection
        )
        on_host = runtime.device.copy_out(list(outputs.values()))
        clock.lap("copy_out")
        timings = turn.timings(clock)
        if work.chained:
            turn.keep(work, outputs)
    share = {name: inline(host) for name, host in zip(outputs, on_host, strict=True)}
    turn.end(Outcome(work.id, "succeeded", share, timings=timings), inspection)
