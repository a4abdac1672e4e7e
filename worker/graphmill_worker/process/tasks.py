"""The tasks in hand: each runs once, and ends in a report or with its lease lost."""

import base64
import logging
import threading
import time
from collections import deque
from collections.abc import Collection

import msgspec

from graphmill_models import ids
from graphmill_models.api import stacks
from graphmill_models.api.protocol import ContextKey, Overstay, Report, Task
from graphmill_models.errors import JobFailed, Unavailable
from graphmill_models.limits import MIB
from graphmill_worker.data.upstream import HandedBack, LeaseLost, ReportRejected
from graphmill_worker.devices.interface import DevicePoisoned
from graphmill_worker.execution.executor import Executor
from graphmill_worker.execution.watches import Watch, blame
from graphmill_worker.process.link import SchedulerLink
from graphmill_worker.supervision.exits import Exit, leave
from graphmill_worker.supervision.holder import DeviceHolder

_REMEMBERED = 1024
"""How many reported tasks are remembered, so that a repeated or late message is ignored."""

ABANDON_SECONDS = 2.0
"""How long a batch that nobody wants may run on, if a restart would have nothing to load again."""

_LOADED_PER_SECOND = 256 * MIB

_decoder = msgspec.msgpack.Decoder(Task)
log = logging.getLogger(__name__)


class Tasks:
    def __init__(self, executor: Executor, link: SchedulerLink, holder: DeviceHolder) -> None:
        self._executor, self._link, self._holder = executor, link, holder
        self._lock = threading.Lock()
        self._held: dict[int, Watch | None] = {}
        self._reported: deque[int] = deque(maxlen=_REMEMBERED)

    def held(self) -> list[int]:
        return list(self._held)

    def run(self, task_id: int, payload: str | None) -> None:
        with self._lock:
            if task_id in self._held or task_id in self._reported:
                return
            self._held[task_id] = None
        try:
            task = self._link.task(task_id) if payload is None else _decode(payload)
            task.jobs = stacks.spread(task.jobs)
            with self._link.serving(task):
                self._perform(task)
        except (LeaseLost, Unavailable) as error:
            # Heartbeats no longer list it, so the scheduler takes back any lease that is left.
            log.info("dropping a task: %s", error, extra={"task": task_id})
        except DevicePoisoned as error:
            self._holder.pin(self._executor.lost_in)
            leave(Exit.CRASHED, f"the device is of no more use: {error}")
        except Exception:
            log.exception("a task could be neither run nor failed", extra={"task": task_id})
            # Whichever task is computing meanwhile is not to blame.
            self._holder.pin(task_id)
            leave(Exit.CRASHED, "giving its jobs back to the scheduler")
        finally:
            del self._held[task_id]

    def cancel(self, jobs: Collection[int]) -> None:
        for watch in self._held.copy().values():
            if watch:
                watch.cancel(jobs)

    def nudge(self) -> None:
        for watch in self._held.copy().values():
            if watch:
                watch.nudged = True

    def drop(self, tasks: Collection[int]) -> None:
        for task_id in tasks:
            if watch := self._held.get(task_id):
                watch.lose_lease()

    def enforce_limits(self) -> None:
        """Ends the process if a task has not left the device when it should, after reporting it.

        The farewell hands back the other tasks, which are not to blame.
        """
        for task_id, watch in self._held.copy().items():
            if watch and (interruption := watch.overdue(time.monotonic(), self._grace)):
                try:
                    if not watch.lost:
                        self._link.report(task_id, interruption.report)
                finally:
                    self._holder.pin(task_id)
                    self._link.say_farewell(Overstay(watch.task.tenant, watch.task.revision))
                    leave(Exit.RESTART, f"restarting, since {interruption}")

    def _grace(self) -> float:
        """Unwanted work may waste about as much time as a restart would."""
        resident = sum(context.bytes for context in self._executor.contexts())
        return ABANDON_SECONDS + resident / _LOADED_PER_SECOND

    def _perform(self, task: Task) -> None:
        watch = self._held[task.id] = Watch(task, self._holder.set)
        try:
            with watch.as_current():
                outcomes = self._executor.perform(task, watch)
        except HandedBack as reason:
            log.info("handing a task back: %s", reason, extra=_fields(task))
            self._link.report(task.id, Report(seconds=watch.device_seconds, handed_back=True))
            self._executor.raise_if_lost()
        except (LeaseLost, DevicePoisoned):
            raise
        except ReportRejected as error:
            log.error("the scheduler would not take a report: %s", error, extra=_fields(task))
            self._fail(task, f"the job's result could not be stored: {error}")
        except Exception as error:
            log.exception("a task met an unexpected error", extra=_fields(task))
            if task.writes:
                # Its variables may be half written. The next task loads them afresh.
                self._executor.release(ContextKey(task.session))
            self._fail(task, f"the worker met an unexpected {type(error).__name__}: {error}")
        else:
            if log.isEnabledFor(logging.DEBUG):
                message = "reported a %s task, with %d outcomes"
                log.debug(message, task.kind, len(outcomes), extra=_fields(task))
        with self._lock:
            self._reported.append(task.id)

    def _fail(self, task: Task, reason: str) -> None:
        # The scheduler gives up on a session after three replay errors, so neither report loops.
        outcomes = blame(task.jobs, JobFailed(reason))
        self._link.report(task.id, Report(outcomes, replay_error=None if outcomes else reason))
        self._executor.raise_if_lost()


def _decode(payload: str) -> Task:
    return _decoder.decode(base64.b64decode(payload))


def _fields(task: Task) -> dict[str, object]:
    jobs = [ids.job_id(job.id) for job in task.jobs]
    return {"task": task.id, "session": task.session_name, "jobs": jobs}
