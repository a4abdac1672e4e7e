"""The process that holds a `Cluster`: it starts the parts, revives them, and ends them in order.

It prints one line, which is `ready` or the reason why not. SIGTERM drains the workers first.
SIGQUIT, or the death of its parent, ends everything at once.
"""

import ctypes
import fcntl
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil

from graphmill.launcher import private
from graphmill.launcher.cluster import READY, address
from graphmill_models import logs
from graphmill_models.api import fleet
from graphmill_models.api.basics import Empty
from graphmill_models.broker.publisher import Publisher
from graphmill_models.errors import Conflict, Error, Unavailable
from graphmill_models.http.transport import Transport
from graphmill_models.settings import SchedulerSettings, WorkerSettings

_TICK_SECONDS = 0.05
_START_SECONDS = 600.0
_STOP_SECONDS = 10.0
_HANDOVER_SECONDS = 5.0
"""How long a home's last keeper may take to finish, after its parent was killed."""
_PR_SET_PDEATHSIG = 1

log = logging.getLogger("graphmill.keeper")


class _Stopped(Exception):
    pass


class _Child:
    def __init__(self, name: str, command: list[str], folder: Path | None, token: str) -> None:
        self.name, self._command, self._folder = name, command, folder
        self._environment = os.environ | {"GRAPHMILL_TOKEN": token}
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(
            self._command,
            cwd=self._folder,
            env=self._environment,
            stdout=sys.stderr,
            preexec_fn=_die_with_keeper,
        )

    def stop(self, number: signal.Signals = signal.SIGTERM) -> None:
        self.process.send_signal(number)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_STOP_SECONDS)
        self.process.kill()
        self.process.wait()


class Keeper:
    def __init__(self, settings: SchedulerSettings, parent: int, temporary: bool) -> None:
        self._settings, self._parent, self._temporary = settings, parent, temporary
        self._workers = WorkerSettings.from_environment()
        self._parts: list[_Child] = []
        self._signals: set[int] = set()
        self._ready = False

    def run(self) -> int:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT):
            signal.signal(number, lambda number, _: self._signals.add(number))
        with ExitStack() as endings:
            try:
                self._start(endings)
                self._ready = True
                print(READY, flush=True)
                self._wait_for(lambda: False, float("inf"))
            except _Stopped:
                return 0
            except (Error, OSError) as error:
                if self._ready:
                    log.error("stopping: %s", error)
                else:
                    print(error, flush=True)
        return 1

    def _start(self, endings: ExitStack) -> None:
        home = self._settings.home
        if self._temporary:
            endings.callback(shutil.rmtree, home, ignore_errors=True)
        lock = endings.enter_context((home / "keeper.lock").open("w"))
        if not self._wait_for(lambda: _try_lock(lock.fileno()), _HANDOVER_SECONDS):
            raise Conflict(f"the home {home} is in use by another Graphmill")
        _check_free(self._settings.host, self._settings.port)
        if not self._settings.broker:
            self._start_broker(endings)
        token = self._settings.token
        worker_token = self._settings.worker_token or token
        endings.callback(self._add("scheduler", _module("graphmill_scheduler"), token=token).stop)
        supervisor = None
        if self._workers.device_names != []:
            supervisor = self._add("worker", _module("graphmill_worker"), token=worker_token)
            endings.callback(self._stop_workers, supervisor)
        with closing(Transport(self._workers.url, token, 0, timeout=2)) as transport:
            if not self._wait_for(lambda: _all_joined(transport, supervisor), _START_SECONDS):
                raise Unavailable(f"it was not ready after {_START_SECONDS:g} s")

    def _start_broker(self, endings: ExitStack) -> None:
        broker = private.broker(self._settings)
        os.environ["GRAPHMILL_BROKER"] = broker.url
        os.environ["GRAPHMILL_WORKER_BROKER"] = (
            self._settings.worker_broker or broker.worker_url or ""
        )
        if not broker.command or not broker.folder:
            return
        if port := private.broker_port(self._settings):
            _check_free(self._settings.host, port)
        if self._temporary:
            endings.callback(shutil.rmtree, broker.folder, ignore_errors=True)
        # It holds nothing that matters, so there is nothing to wait for.
        endings.callback(self._add("broker", broker.command, broker.folder).stop, signal.SIGKILL)
        with closing(Publisher(broker.url, "")) as publisher:
            if not self._wait_for(lambda: _answers(publisher), _STOP_SECONDS):
                raise Unavailable(f"Redis does not answer; see {broker.folder / 'redis.log'}")

    def _add(
        self, name: str, command: list[str], folder: Path | None = None, token: str | None = None
    ) -> _Child:
        self._parts.append(_Child(name, command, folder, token or ""))
        return self._parts[-1]

    def _wait_for(self, condition: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not condition():
            if self._signals or os.getppid() != self._parent:
                raise _Stopped
            if time.monotonic() > deadline:
                return False
            self._revive()
            time.sleep(_TICK_SECONDS)
        return True

    def _revive(self) -> None:
        """Restarts a part that was killed. One that exited with an error would only fail again."""
        for part in self._parts:
            if (status := part.process.poll()) is None:
                continue
            if status > 0 or not self._ready:
                raise Unavailable(f"the {part.name} exited with status {status}")
            log.warning("the %s ended with status %d; starting it again", part.name, status)
            part.start()

    def _stop_workers(self, supervisor: _Child) -> None:
        if self._ready and not self._temporary and not self._must_stop_at_once():
            supervisor.process.terminate()
            while supervisor.process.poll() is None and not self._must_stop_at_once():
                time.sleep(_TICK_SECONDS)
        supervisor.stop(signal.SIGQUIT if self._ready else signal.SIGTERM)

    def _must_stop_at_once(self) -> bool:
        lost_a_part = any(part.process.poll() is not None for part in self._parts)
        return lost_a_part or signal.SIGQUIT in self._signals or os.getppid() != self._parent


def _module(name: str) -> list[str]:
    # Without -P, a user's own `random.py` or `celery.py` in this folder would be imported.
    return [sys.executable, "-P", "-m", name]


def _die_with_keeper() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _try_lock(descriptor: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _check_free(host: str, port: int) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except (OSError, OverflowError) as error:
        raise Conflict(f"cannot listen on {address(host, port)}: {error}") from None


def _answers(publisher: Publisher) -> bool:
    with suppress(Unavailable):
        publisher.ping()
        return True
    return False


def _all_joined(transport: Transport, supervisor: _Child | None) -> bool:
    """Workers of the home's last run may still be listed, so these are known by their pids."""
    with suppress(Unavailable, psutil.Error):
        joined = {worker.pid for worker in transport.call(fleet.LIST_WORKERS, Empty()).workers}
        if supervisor is None:
            return True
        # Each device has a template, whose one child is its worker process.
        templates = psutil.Process(supervisor.process.pid).children()
        started = [{child.pid for child in template.children()} for template in templates]
        return bool(started) and all(pids & joined for pids in started)
    return False


def main(parent: str, lifetime: str) -> int:
    settings = SchedulerSettings.from_environment()
    logs.configure(settings.log_format, settings.log_level, [settings.token, settings.worker_token])
    return Keeper(settings, int(parent), lifetime == "temporary").run()
