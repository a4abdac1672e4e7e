"""A process that imports torch once, and then forks each of a device's worker processes.

Importing is nearly all of a worker's start, and other tenants wait through every restart.
The supervisor writes a worker's id to one pipe. On another it reads the new process's pid, and
later its exit status.
"""

import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NoReturn

from graphmill_worker.supervision.exits import DRAIN_SIGNAL, Exit

COMMAND = [sys.executable, "-P", "-m", "graphmill_worker.process"]

_FOR_WORKERS = (signal.SIGTERM, DRAIN_SIGNAL)
"""A service manager may signal every process, and the template must outlive its worker."""


class Template:
    """The supervisor's end. Only `send_signal` may be called from another thread."""

    def __init__(self, arguments: list[str], environment: Mapping[str, str], holder: int) -> None:
        ids_out, ids_in = os.pipe()
        news_out, news_in = os.pipe()
        self._ids, self._news = os.fdopen(ids_in, "wb", 0), os.fdopen(news_out, "rb")
        self._worker: int | None = None
        descriptors = [ids_out, news_in, holder]
        try:
            self._process = subprocess.Popen(
                [*COMMAND, *map(str, descriptors), *arguments],
                env=environment,
                stdin=subprocess.DEVNULL,
                process_group=0,
                pass_fds=descriptors,
            )
        finally:
            os.close(ids_out)
            os.close(news_in)

    def run(self, worker_id: str) -> int:
        """Has a worker process started, waits for its end, and gives its exit status."""
        with suppress(BrokenPipeError):
            self._ids.write(f"{worker_id}\n".encode())
        if not (pid := self._news.readline()):
            return self._process.wait()
        self._worker = int(pid)
        status = self._news.readline()
        self._worker = None
        # Its compilers go with it.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(int(pid), signal.SIGKILL)
        if status:
            return int(status)
        # The template itself was killed, for which no job is to blame.
        self._process.wait()
        return Exit.RESTART

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def send_signal(self, number: int) -> None:
        """Signals the worker process, or the template while there is none."""
        if (worker := self._worker) is None:
            self._process.send_signal(number)
        else:
            with suppress(ProcessLookupError):
                os.kill(worker, number)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._ids.close()
        self._news.close()


def serve(ids: int, news: int, work: Callable[[str], NoReturn]) -> NoReturn:
    """The template's end. It must have started no thread, and not have touched a GPU."""
    os.set_inheritable(ids, False)
    for number in _FOR_WORKERS:
        signal.signal(number, signal.SIG_IGN)
    with suppress(BrokenPipeError):
        while worker_id := os.read(ids, 256).decode().strip():
            if (pid := os.fork()) == 0:
                _become_worker(news)
                work(worker_id)
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            os.write(news, b"%d\n" % status)
    os._exit(Exit.LEFT)


def wait_for_supervisors_end(ids: int) -> None:
    """For a worker process. No id comes while it lives, so only the pipe's closing wakes it."""
    select.select([ids], [], [])


def _become_worker(news: int) -> None:
    os.setpgid(0, 0)
    for number in _FOR_WORKERS:
        signal.signal(number, signal.SIG_DFL)
    os.write(news, b"%d\n" % os.getpid())
    os.close(news)
