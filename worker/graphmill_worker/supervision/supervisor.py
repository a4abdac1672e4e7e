"""Keeps one worker process running on each device, and tells the scheduler when one ends."""

import logging
import os
import re
import secrets
import signal
import socket
import threading
import time
from contextlib import suppress

from graphmill_models.api import protocol
from graphmill_models.errors import Error, InvalidInput
from graphmill_models.http.transport import Transport
from graphmill_models.settings import WorkerSettings
from graphmill_worker.supervision import exits, pinning, probes, scratch
from graphmill_worker.supervision.exits import Exit
from graphmill_worker.supervision.holder import DeviceHolder, new_holder
from graphmill_worker.supervision.templates import Template

_HEALTHY_SECONDS = 10.0
"""A process that lived this long is replaced at once. Each shorter life doubles the wait."""
_LONGEST_PAUSE = 10.0
_LONGEST_PAUSE_AFTER_A_TASK = 0.2
"""A task that ends its worker is the scheduler's to hold back. Other tenants should not wait."""
_GRACE_SECONDS = 5.0

log = logging.getLogger(__name__)


class Supervisor:
    """SIGTERM, SIGINT and SIGHUP drain the workers. A second of those, or SIGQUIT, ends them now.

    SIGUSR1 drains them too, however often it comes. A manager that sends every process SIGTERM
    twice can start the supervisor with SIGTERM ignored, and have it sent SIGUSR1 instead.
    """

    def __init__(self, settings: WorkerSettings) -> None:
        if settings.device_names == []:
            raise InvalidInput("a worker needs a device, such as 'cpu' or 'cuda:0'; got 'none'")
        self._devices = pinning.chosen_devices(settings)
        self._environments = {
            device: pinning.pinned(device, self._devices, os.environ) for device in self._devices
        }
        self._drain_seconds, self._probe_address = settings.drain_seconds, settings.probe_address
        # A farewell is a courtesy: without one, the lease expires.
        self._transport = Transport(settings.url, settings.token, patience=1, timeout=3)
        self._templates: dict[DeviceHolder, Template] = {}
        """Not by device, since several workers may share one."""
        self._holders: list[DeviceHolder] = []
        self._stopping = threading.Event()
        self._requests = 0
        self._warned = False
        self._killing = False
        self._failed = False

    def run(self) -> int:
        if signal.getsignal(signal.SIGTERM) == signal.SIG_IGN:
            # Every thread and process inherits the mask, whatever handlers it installs.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._on_signal)
        signal.signal(exits.DRAIN_SIGNAL, self._on_warning)
        if self._probe_address:
            probes.serve(*self._probe_address, self._why_unready)
        threads = [threading.Thread(target=self._supervise, args=[name]) for name in self._devices]
        for thread in threads:
            thread.start()
        while not (self._requests or self._warned or self._failed):
            time.sleep(0.05)
        self._stopping.set()
        deadline = time.monotonic() + self._drain_seconds + _GRACE_SECONDS
        while any(thread.is_alive() for thread in threads):
            self._killing = self._requests > 1 or time.monotonic() > deadline
            for template in self._templates.copy().values():
                template.send_signal(signal.SIGKILL if self._killing else exits.DRAIN_SIGNAL)
            time.sleep(0.05)
        return int(self._failed)

    def _on_signal(self, number: int, _: object) -> None:
        self._requests += 2 if number == signal.SIGQUIT else 1

    def _on_warning(self, *_: object) -> None:
        self._warned = True

    def _why_unready(self) -> str | None:
        if self._stopping.is_set():
            return "the workers are stopping"
        joined, wanted = sum(holder.joined for holder in self._holders), len(self._devices)
        return None if joined == wanted else f"{joined} of {wanted} workers have joined"

    def _supervise(self, device: str) -> None:
        with new_holder() as holder:
            self._holders.append(holder)
            self._keep_running(device, holder)
        self._close_template(holder)

    def _keep_running(self, device: str, holder: DeviceHolder) -> None:
        pause, first = 0.0, True
        while not self._stopping.wait(pause):
            started = time.monotonic()
            try:
                status = self._run_process(device, holder)
            except OSError as error:
                log.error("cannot start a worker process: %s", error, extra={"device": device})
                status = Exit.CANNOT_START
            # A device that worked before may work again, and the others should carry on meanwhile.
            if status == Exit.REFUSED or (status == Exit.CANNOT_START and first):
                self._failed = True
                return
            healthy = time.monotonic() - started > _HEALTHY_SECONDS
            longest = _LONGEST_PAUSE_AFTER_A_TASK if holder.get() else _LONGEST_PAUSE
            pause, first = 0.0 if healthy else min(max(2 * pause, 0.1), longest), False

    def _run_process(self, device: str, holder: DeviceHolder) -> int:
        worker_id = _new_id(device)
        holder.set(None)
        status = self._template(device, holder).run(worker_id)
        holder.joined = False
        # Either signal kills only a process that is still starting.
        if self._killing or -status in (exits.DRAIN_SIGNAL, signal.SIGTERM):
            status = Exit.LEFT
        self._say_farewell(worker_id, status, holder.get())
        scratch.sweep()
        if status in (Exit.LEFT, Exit.CANNOT_START):
            # The installation may have been upgraded or mended, so the next imports it anew.
            self._close_template(holder)
        return status

    def _template(self, device: str, holder: DeviceHolder) -> Template:
        if holder not in self._templates or not self._templates[holder].alive:
            self._close_template(holder)
            arguments = [device, str(self._devices.count(device))]
            self._templates[holder] = Template(
                arguments, self._environments[device], holder.descriptor
            )
        return self._templates[holder]

    def _close_template(self, holder: DeviceHolder) -> None:
        if template := self._templates.pop(holder, None):
            template.close()
            scratch.sweep()

    def _say_farewell(self, worker_id: str, status: int, task: int | None) -> None:
        farewell = protocol.Farewell(exits.is_crash(status), exits.describe(status), task)
        if farewell.crashed:
            log.error("a worker %s", farewell.reason, extra={"worker": worker_id})
        with suppress(Error):
            self._transport.call(protocol.FAREWELL, farewell, worker=worker_id)


def _new_id(device: str) -> str:
    host = re.sub(r"[^A-Za-z0-9-]", "-", socket.gethostname().partition(".")[0])[:32].strip("-")
    return f"{host or 'box'}-{device.replace(':', '')}-{secrets.token_hex(5)}"
