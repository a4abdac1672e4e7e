"""One incarnation of a worker: one process on one device, started by the supervisor.

It exits on any error that it cannot mend. The supervisor then reports that, and starts another.
"""

import gc
import logging
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from typing import NoReturn

from graphmill_models import limits, logs
from graphmill_models.api import protocol
from graphmill_models.api.protocol import Registration, Welcome
from graphmill_models.errors import Error, Unavailable
from graphmill_models.http.transport import Transport
from graphmill_models.settings import WorkerSettings
from graphmill_worker.devices.opening import open_device
from graphmill_worker.execution.executor import Executor
from graphmill_worker.process.heartbeats import Heartbeats
from graphmill_worker.process.inbox import Inbox
from graphmill_worker.process.link import SchedulerLink
from graphmill_worker.process.polls import PolledInbox
from graphmill_worker.process.tasks import Tasks
from graphmill_worker.supervision import scratch, templates
from graphmill_worker.supervision.exits import DRAIN_SIGNAL, Exit, end_if_frozen, leave
from graphmill_worker.supervision.holder import DeviceHolder

_TICK_SECONDS = 0.05
_FROZEN_SECONDS = 20.0
_CUT_OFF_SECONDS = 30.0
"""A worker without a broker still attracts leases, so after this long it gives up its place."""

log = logging.getLogger("graphmill_worker.process")


class Process:
    def __init__(self, settings: WorkerSettings, worker_id: str, holder: DeviceHolder) -> None:
        self._settings, self._id, self._holder = settings, worker_id, holder
        self._leave_by = math.inf
        self._terminations = 0

    def run(self, device: str, workers_on_device: int, ids: int) -> NoReturn:
        try:
            opened = open_device(device.partition(":")[0])
            # Only now, since the device tunes malloc for the threads that start after it.
            _start_essential_thread("supervisor", lambda: self._end_with_supervisor(ids))
            budget = self._settings.memory_bytes or opened.default_budget // workers_on_device
            link = SchedulerLink(self._settings, self._id)
            executor = Executor(opened, link, budget)
            registration = _registration(executor, device, opened.arch, budget)
        except Exception as error:
            log.debug("while starting", exc_info=True)
            leave(Exit.CANNOT_START, f"cannot start a worker on {device}: {error}")
        # Torch's own objects live for ever, and a collection that walks them stalls a job.
        gc.freeze()
        gc.enable()

        welcome = self._register(registration)
        try:
            inbox = (
                Inbox(self._settings.url, self._id, welcome)
                if welcome.broker
                else PolledInbox(self._settings, self._id, welcome)
            )
        except Unavailable as error:
            leave(Exit.RESTART, str(error))
        except Error as error:
            leave(Exit.REFUSED, str(error))
        tasks = Tasks(executor, link, self._holder)
        heartbeats = Heartbeats(self._settings, self._id, welcome, executor, tasks, link.retries)

        def run_task(task_id: int, payload: str | None) -> None:
            tasks.run(task_id, payload)
            heartbeats.beat_if_changed()

        signal.signal(signal.SIGTERM, self._on_signal)
        signal.signal(DRAIN_SIGNAL, self._on_signal)
        _start_essential_thread("heartbeats", heartbeats.beat)
        _start_essential_thread("orders", heartbeats.release_contexts)
        _start_essential_thread("limits", lambda: _repeat(tasks.enforce_limits))
        _start_essential_thread("inbox", lambda: inbox.consume(run_task, heartbeats.nudge))
        frozen_seconds = max(2 * welcome.lease_seconds, _FROZEN_SECONDS)
        _start_essential_thread("watchdog", lambda: end_if_frozen(frozen_seconds))
        self._holder.joined = True
        log.info("ready on %s, with %s", device, limits.size_text(budget))

        while not heartbeats.drained:
            time.sleep(_TICK_SECONDS)
            now = time.monotonic()
            if self._terminations > 1 or now > self._leave_by:
                leave(Exit.LEFT, "stopping undrained; its unfinished jobs will run elsewhere")
            if self._leave_by < math.inf and not heartbeats.leaving:
                log.info("draining")
                heartbeats.leaving = True
                heartbeats.nudge()
            if now - (inbox.cut_off_at or now) > _CUT_OFF_SECONDS and not tasks.held():
                leave(Exit.RESTART, f"the broker has been unavailable for {_CUT_OFF_SECONDS:g} s")
        executor.shutdown()
        leave(Exit.LEFT, "drained")

    def _register(self, registration: Registration) -> Welcome:
        transport = Transport(self._settings.url, self._settings.token, patience=10, timeout=10)
        while True:
            try:
                return transport.call(protocol.REGISTER, registration, worker=self._id)
            except Unavailable as error:
                log.warning("%s; trying again", error)
                time.sleep(1)
            except Error as error:
                leave(Exit.REFUSED, f"the scheduler refused this worker: {error}")

    def _end_with_supervisor(self, ids: int) -> NoReturn:
        """Ends this process and its compilers as soon as the supervisor is gone."""
        templates.wait_for_supervisors_end(ids)
        transport = Transport(self._settings.url, self._settings.token, patience=0, timeout=1)
        with suppress(Error):
            farewell = protocol.Farewell(False, "lost its supervisor")
            transport.call(protocol.FAREWELL, farewell, worker=self._id)
        os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(Exit.LEFT)

    def _on_signal(self, number: int, _: object) -> None:
        self._terminations += number == signal.SIGTERM
        self._leave_by = min(self._leave_by, time.monotonic() + self._settings.drain_seconds)


def _start_essential_thread(name: str, work: Callable[[], object]) -> None:
    """Starts a thread that the process cannot do without."""

    def guarded() -> None:
        try:
            work()
        except Exception:
            log.exception("the %s thread failed", name)
        leave(Exit.CRASHED, f"the {name} thread has ended")

    threading.Thread(target=guarded, name=name, daemon=True).start()


def _repeat(action: Callable[[], None]) -> NoReturn:
    while True:
        time.sleep(_TICK_SECONDS)
        action()


def _registration(executor: Executor, device: str, arch: str, budget: int) -> Registration:
    return Registration(
        protocol=protocol.VERSION,
        release=version("graphmill"),
        host=socket.gethostname(),
        pid=os.getpid(),
        device=device,
        arch=arch,
        torch=version("torch"),
        memory_bytes=budget,
        operators=list(executor.operators()),
        polls=True,
    )


def main(worker_id: str, ids: int, holder: int, device: str, workers_on_device: int) -> NoReturn:
    settings = WorkerSettings.from_environment()
    logs.configure(settings.log_format, settings.log_level, [settings.token], worker=worker_id)
    scratch.claim()
    Process(settings, worker_id, DeviceHolder(holder)).run(device, workers_on_device, ids)
