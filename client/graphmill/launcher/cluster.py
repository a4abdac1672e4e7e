"""Starts a broker, a scheduler and workers on this box, as processes that end with their parent."""

import atexit
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Self

from msgspec.structs import replace

from graphmill_models.errors import InvalidInput, Unavailable
from graphmill_models.logs import ON_CPU_INSTEAD
from graphmill_models.settings import SchedulerSettings, WorkerSettings

LOG_FILE = "graphmill.log"
READY = "ready"
ANY_HOSTS = {"0.0.0.0": "127.0.0.1", "::": "::1"}
"""The hosts that mean every address, each with the one that its own box uses."""

_NOT_INHERITED = {
    *("GRAPHMILL_URL", "GRAPHMILL_TOKEN", "GRAPHMILL_HOST", "GRAPHMILL_PORT"),
    *("GRAPHMILL_DATABASE", "GRAPHMILL_BROKER", "GRAPHMILL_WORKER_BROKER", "GRAPHMILL_BLOBS"),
    *("GRAPHMILL_TLS_CERT", "GRAPHMILL_TLS_KEY", "GRAPHMILL_WORKER_TOKEN", "GRAPHMILL_PROBES"),
}
"""These describe some other server, whose data a private one must not touch."""


class Cluster:
    """The processes of one box. They are ready once this is made, and gone once it is stopped.

    A keeper process holds them. It outlives a parent that is killed just long enough to end them.
    """

    def __init__(
        self,
        scheduler: SchedulerSettings,
        workers: WorkerSettings,
        *,
        temporary: bool = False,
        log: IO[bytes] | None = None,
    ) -> None:
        scheduler = replace(scheduler, port=scheduler.port or free_port())
        self.home, self.token, self.port = scheduler.home, scheduler.token, scheduler.port
        self.url = local_url(scheduler)
        self._owner = os.getpid()
        workers = replace(workers, url=self.url, token=self.token)
        lifetime = "temporary" if temporary else "lasting"
        self._keeper = subprocess.Popen(
            [sys.executable, "-P", "-m", "graphmill.keeper", str(self._owner), lifetime],
            env=os.environ | workers.environment() | scheduler.environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            # A terminal's or a notebook's interrupt is for the parent to act on.
            start_new_session=True,
        )
        atexit.register(self.stop)
        try:
            self._await_ready(log)
        except BaseException:
            self.stop(drain=False)
            raise

    @property
    def pid(self) -> int:
        """The keeper's, which is the ancestor of all the others."""
        return self._keeper.pid

    def wait(self) -> int:
        """Waits for the cluster to end by itself, which it does only on a failure."""
        return self._keeper.wait()

    def stop(self, drain: bool = True) -> None:
        """Stops workers, scheduler and broker in that order. An interrupt cuts the drain short."""
        if os.getpid() != self._owner:
            return
        atexit.unregister(self.stop)
        try:
            self._keeper.send_signal(signal.SIGTERM if drain else signal.SIGQUIT)
            self._keeper.wait()
        except KeyboardInterrupt:
            self.stop(drain=False)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _await_ready(self, log: IO[bytes] | None) -> None:
        start = log.tell() if log else 0
        assert self._keeper.stdout
        with self._keeper.stdout as news:
            line = news.readline().strip()
        if line != READY:
            self._keeper.wait()
        if log:
            log.seek(start)
        logged = log.read().decode(errors="replace") if log else ""
        if line != READY:
            last_lines = [line, *logged.splitlines()[-15:]]
            raise Unavailable("Graphmill could not start: " + "\n".join(last_lines))
        if found := re.search(f'{ON_CPU_INSTEAD}[^"\n]*', logged):
            warnings.warn(found[0], stacklevel=1)


def launch(
    home: str | os.PathLike[str] | None = None, devices: Sequence[str] | None = None
) -> Cluster:
    """A private cluster on a free loopback port, which logs to `graphmill.log` in its home."""
    if devices is not None and (
        isinstance(devices, str) or not all(isinstance(name, str) for name in devices)
    ):
        raise InvalidInput(f"devices is a list such as ['cpu'] or ['cuda:0']; got {devices!r}")
    inherited = {name: text for name, text in os.environ.items() if name not in _NOT_INHERITED}
    names = None if devices is None else ",".join(devices) or "none"
    workers = WorkerSettings.from_environment(inherited, devices=names)
    scheduler = SchedulerSettings.from_environment(inherited, port=0)
    folder = make_home(tempfile.mkdtemp(prefix="graphmill-") if home is None else home)
    with open(folder / LOG_FILE, "a+b", buffering=0) as log:
        return Cluster(
            replace(scheduler, home=folder),
            replace(workers, cache=folder / "cache"),
            temporary=home is None,
            log=log,
        )


def make_home(home: str | os.PathLike[str]) -> Path:
    folder = Path(home).expanduser().absolute()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidInput(f"the home {folder} must be a folder: {error.strerror}") from None
    return folder


def local_url(settings: SchedulerSettings) -> str:
    """The scheduler as its own box reaches it. A certificate names the box, and not loopback."""
    if settings.tls_cert and settings.host in ANY_HOSTS:
        return public_url(settings)
    return _url(settings, ANY_HOSTS.get(settings.host, settings.host))


def public_url(settings: SchedulerSettings) -> str:
    return _url(settings, socket.gethostname() if settings.host in ANY_HOSTS else settings.host)


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _url(settings: SchedulerSettings, host: str) -> str:
    return f"{'https' if settings.tls_cert else 'http'}://{address(host, settings.port)}"
