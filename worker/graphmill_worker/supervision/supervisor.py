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
from graphmill_worker.supervision import exits, pinning, scratch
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
    """SIGTERM, SIGINT and SIGHUP drain the workers. A second signal, or SIGQUIT, ends them now."""

    def __init__(self, settings: WorkerSettings) -> None:
        devices = settings.device_names
        if devices == []:
            raise InvalidInput("a worker needs a device, such as 'cpu' or 'cuda:0'; got 'none'")
        self._devices = devices or pinning.find_devices()
        self._environments = {
            device: pinning.pinned(device, self._devices, os.environ) for device in self._devices
        }
        self._drain_seconds = settings.drain_seconds
        # A farewell is a courtesy: without one, the lease expires.
        self._transport = Transport(settings.url, settings.token, patience=1, timeout=3)
        self._templates: dict[str, Template] = {}
        self._stopping = threading.Event()
        self._requests = 0
        self._killing = False
        self._failed = False

    def run(self) -> int:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._on_signal)
        threads = [threading.Thread(target=self._supervise, args=[name]) for name in self._devices]
        for thread in threads:
            thread.start()
        while not self._requests and not self._failed:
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

    def _supervise(self, device: str) -> None:
        with new_holder() as holder:
            self._keep_running(device, holder)
        self._close_template(device)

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
        if self._killing or status == -exits.DRAIN_SIGNAL:
            status = Exit.LEFT
        self._say_farewell(worker_id, status, holder.get())
        scratch.sweep()
        if status in (Exit.LEFT, Exit.CANNOT_START):
            # The installation may have been upgraded or mended, so the next imports it anew.
            self._close_template(device)
        return status

    def _template(self, device: str, holder: DeviceHolder) -> Template:
        if device not in self._templates or not self._templates[device].alive:
            self._close_template(device)
            arguments = [device, str(self._devices.count(device))]
            self._templates[device] = Template(
                arguments, self._environments[device], holder.descriptor
            )
        return self._templates[device]

    def _close_template(self, device: str) -> None:
        if template := self._templates.pop(device, None):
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
