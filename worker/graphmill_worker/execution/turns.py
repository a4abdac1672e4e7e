"""One task's turn on the device: what its jobs run with, and how their ends are recorded."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from graphmill_models import limits
from graphmill_models.api.protocol import Outcome, Report, Task, Work
from graphmill_models.errors import Error, Failure
from graphmill_models.jobs import Timings
from graphmill_worker.builds.build import Build
from graphmill_worker.builds.compiler import Compiler
from graphmill_worker.data.tensors import Job, inline, input_bytes
from graphmill_worker.data.upstream import Source
from graphmill_worker.debug.inspections import Inspection
from graphmill_worker.devices.events import EventManager, Stopwatch
from graphmill_worker.devices.interface import Device, DevicePoisoned
from graphmill_worker.ops.manager import SingleOps
from graphmill_worker.state.memory import Memory, OverBudget
from graphmill_worker.state.sessions import Session

_MESSAGE_LENGTH = 2000


class Watch(Protocol):
    def cancelled(self, job: int) -> bool: ...

    def running(self, jobs: Sequence[Work]) -> AbstractContextManager[None]:
        """Entered for as long as these jobs compute together."""


@dataclass(frozen=True)
class Runtime:
    """What a worker has one of."""

    device: Device
    source: Source
    events: EventManager
    memory: Memory
    compiler: Compiler
    ops: SingleOps
    counters: Counter[str]


class Fault(NamedTuple):
    """What is left of an exception. Its traceback would keep the run's tensors on the device."""

    reason: str
    out_of_memory: bool


def describe(error: BaseException, build: Build | None = None) -> str:
    if isinstance(error, Error):
        return str(error)[:_MESSAGE_LENGTH]
    place = build.place_of(error) if build else ""
    return f"{type(error).__name__}{place and ' in '}{place}: {error}"[:_MESSAGE_LENGTH]


@dataclass(frozen=True)
class Turn:
    runtime: Runtime
    task: Task
    session: Session
    watch: Watch
    report: Report

    def wanted(self, jobs: Sequence[Job]) -> list[Job]:
        """Ends those of the jobs that have been cancelled, and gives the rest."""
        cancelled, left = self.watch.cancelled, []
        for job in jobs:
            if cancelled(job.work.id):
                self.report.outcomes.append(Outcome(job.work.id, "cancelled"))
            else:
                left.append(job)
        return left

    def stream(self, work: Work) -> AbstractContextManager[None]:
        return self.runtime.device.using(self.session.stream(work.stream, self.runtime.ops.release))

    def seed(self, work: Work) -> None:
        seed = work.id if work.seed is None else work.seed
        if self.runtime.device.target.type == "cpu":
            # torch.manual_seed takes a stack trace for each kind of accelerator that is not there.
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)

    def inspection(self, work: Work) -> Inspection | None:
        if work.dump is None and not work.profile:
            return None
        return Inspection(self.runtime.device, self.runtime.events, work.dump, work.profile)

    def admit(self, build: Build, nbytes: int) -> None:
        """Makes room for a batch's inputs. Small ones are not worth the counting."""
        memory = self.runtime.memory
        if nbytes > limits.INLINE_BYTES and (
            nbytes > memory.budget
            or not memory.make_room(self.session, build.revision.id, lambda: nbytes)
        ):
            raise OverBudget("the inputs are over the budget")

    def timings(self, clock: Stopwatch) -> Timings:
        timings = clock.timings()
        self.report.seconds += timings.copy_in + timings.compute + timings.copy_out
        return timings

    def keep(self, work: Work, outputs: Mapping[str, torch.Tensor]) -> None:
        limit = self.runtime.memory.kept_limit(self.session)
        for name, output in outputs.items():
            self.session.kept.keep(work.id, name, output, limit)

    def fault(self, error: Exception, jobs: Sequence[Job], build: Build | None = None) -> Fault:
        """Raises `DevicePoisoned`, with the blame recorded, if the device is lost."""
        reason = describe(error, build)
        try:
            if isinstance(error, DevicePoisoned):
                raise error
            self.runtime.device.check(error)
        except DevicePoisoned:
            if len(jobs) == 1:
                self.end(Outcome(jobs[0].work.id, "failed", error=Failure(reason)))
            else:
                self.report.outcomes.extend(Outcome(job.work.id, "suspect") for job in jobs)
            raise
        exhausted = isinstance(error, OverBudget) or self.runtime.device.is_out_of_memory(error)
        return Fault(reason, exhausted)

    def fail(self, job: Job, fault: Fault, inspection: Inspection | None = None) -> None:
        reason = fault.reason
        if fault.out_of_memory:
            reason = (
                f"out of memory: the job's inputs take {limits.size_text(input_bytes(job))}, and "
                f"{self.runtime.memory.sizes(self.session)} ({reason})"
            )
        self.end(Outcome(job.work.id, "failed", error=Failure(reason)), inspection)

    def end(self, outcome: Outcome, inspection: Inspection | None = None) -> None:
        if inspection is not None:
            outcome.profile = inspection.profile
            if inspection.dumped is not None:
                outcome.dump = {name: inline(host) for name, host in inspection.dumped.items()}
        self.report.outcomes.append(outcome)
