"""How jobs end. Each step of a task returns its part of the report, and `combined` joins them."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from graphmill_models.api.protocol import Outcome, Report, Work
from graphmill_models.errors import Error, Failure, JobFailed
from graphmill_models.jobs import Timings
from graphmill_models.limits import size_text
from graphmill_worker.builds.build import Build
from graphmill_worker.data.tensors import Job, inline, input_bytes
from graphmill_worker.data.upstream import LeaseLost
from graphmill_worker.debug.inspections import Inspection
from graphmill_worker.devices.determinism import refusal_in
from graphmill_worker.devices.interface import Device, DevicePoisoned
from graphmill_worker.execution.runtime import Runtime
from graphmill_worker.execution.watches import Interruption, Watch, blame
from graphmill_worker.state.memory import Memory, OverBudget
from graphmill_worker.state.sessions import Session

_MESSAGE_LENGTH = 2000

Result = TypeVar("Result")


class TaskStopped(Exception):
    """A task cannot go on: it was interrupted, a replay failed, or the device is `lost`."""

    def __init__(self, report: Report, lost: DevicePoisoned | None = None) -> None:
        self.report, self.lost = report, lost


class PartialWrite(Error):
    """A step failed where it cannot be undone. Its cause is the failure itself."""


class Fault(NamedTuple):
    """What is left of an exception. Its traceback would keep the run's tensors on the device."""

    reason: str
    out_of_memory: bool
    partly_written: bool


def combined(parts: Iterable[Report]) -> Report:
    whole = Report()
    for part in parts:
        whole.outcomes += part.outcomes
        whole.seconds += part.seconds
        whole.loading += part.loading
        whole.transfers += part.transfers
        whole.notice = whole.notice or part.notice
        whole.handed_back |= part.handed_back
        whole.drift = whole.drift or part.drift
        whole.replay_error = whole.replay_error or part.replay_error
        whole.lost = whole.lost or part.lost
        if part.written is not None:
            whole.written = part.written
        if part.damaged:
            whole.damaged = list(dict.fromkeys(whole.damaged + part.damaged))
    return whole


def output_bytes(report: Report) -> int:
    """What its outputs and dumps take in the host's memory."""
    groups = [o.outputs for o in report.outcomes] + [o.dump for o in report.outcomes if o.dump]
    return sum([len(tensor.data or b"") for group in groups for tensor in group.values()])


def split_cancelled(jobs: Sequence[Job], watch: Watch) -> tuple[list[Job], list[Outcome]]:
    """The jobs that are still wanted, and the outcomes of the others."""
    wanted, cancelled = [], []
    for job in jobs:
        if watch.cancelled(job.work.id):
            cancelled.append(Outcome(job.work.id, "cancelled"))
        else:
            wanted.append(job)
    return wanted, cancelled


def attempt(
    compute: Callable[[], Result], jobs: Sequence[Job], device: Device, build: Build | None = None
) -> Result | Fault:
    """Raises only if the task must stop, as when its device is lost."""
    try:
        return compute()
    except Interruption as interruption:
        raise TaskStopped(interruption.report) from None
    except LeaseLost:
        raise
    except Exception as error:
        return _fault(error, jobs, device, build)


def _fault(error: Exception, jobs: Sequence[Job], device: Device, build: Build | None) -> Fault:
    cause = cause_of(error)
    reason = describe(cause, build)
    if lost := device_loss(device, cause):
        raise TaskStopped(report_of_loss(lost, [job.work for job in jobs], reason), lost)
    out_of_memory = isinstance(cause, OverBudget) or device.is_out_of_memory(cause)
    return Fault(reason, out_of_memory, isinstance(error, PartialWrite))


def report_of_loss(lost: DevicePoisoned, running: Sequence[Work] = (), reason: str = "") -> Report:
    """Only a failed assertion proves a job guilty. Any other may well succeed the next time."""
    if lost.culprit == "hardware":
        return Report(handed_back=True)
    if lost.culprit == "job":
        return Report(blame(running, JobFailed(reason)))
    return Report([Outcome(work.id, "suspect") for work in running], lost=str(lost))


def inspection_of(work: Work, runtime: Runtime) -> Inspection | None:
    """What watches one attempt at a job that is dumped or profiled."""
    if work.dump is None and not work.profile:
        return None
    return Inspection(runtime.device, runtime.events, work.dump, work.profile)


def ended(outcome: Outcome, inspection: Inspection | None = None) -> Report:
    """The part of the report for a job that ran alone."""
    if inspection is not None:
        outcome.profile = inspection.profile
        if inspection.dumped is not None:
            outcome.dump = {name: inline(host) for name, host in inspection.dumped.items()}
    return Report([outcome], device_seconds(outcome.timings) if outcome.timings else 0.0)


def failed(job: Job, fault: Fault, memory: Memory, session: Session) -> Outcome:
    reason = fault.reason
    if fault.out_of_memory:
        reason = (
            f"out of memory: the job's inputs take {size_text(input_bytes(job))}, and "
            f"{memory.sizes(session)} ({reason})"
        )
    return Outcome(job.work.id, "failed", error=Failure(reason))


def device_seconds(timings: Timings) -> float:
    return timings.copy_in + timings.compute + timings.copy_out


def describe(error: BaseException, build: Build | None = None) -> str:
    if isinstance(error, Error):
        return str(error)[:_MESSAGE_LENGTH]
    place = build.place_of(error) if build else ""
    reason = refusal_in(error) or error
    return f"{type(error).__name__}{place and ' in '}{place}: {reason}"[:_MESSAGE_LENGTH]


def cause_of(error: Exception) -> Exception:
    cause = error.__cause__
    return cause if isinstance(error, PartialWrite) and isinstance(cause, Exception) else error


def device_loss(device: Device, error: Exception) -> DevicePoisoned | None:
    """Why the device is of no more use after this error, if it is not."""
    if isinstance(error, DevicePoisoned):
        return error
    try:
        device.check(error)
    except DevicePoisoned as lost:
        return lost
    return None
