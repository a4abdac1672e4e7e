"""How a worker process ends. Its exit status tells the supervisor what to do next."""

import faulthandler
import logging
import os
import signal
import time
from enum import IntEnum
from typing import NoReturn

DRAIN_SIGNAL = signal.SIGUSR1
"""The supervisor's request to drain. A service manager may send every process a SIGTERM besides."""

log = logging.getLogger(__name__)


class Exit(IntEnum):
    LEFT = 0
    """It was asked to stop."""
    CRASHED = 70
    """The jobs that it held may be to blame, as after any status that is not listed here."""
    RESTART = 75
    """It must be replaced, and the jobs that it still held are not to blame."""
    CANNOT_START = 69
    REFUSED = 77
    """No other process on this box would fare better."""


def is_crash(status: int) -> bool:
    return status not in (Exit.LEFT, Exit.RESTART, Exit.CANNOT_START, Exit.REFUSED)


def describe(status: int) -> str:
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    known: dict[int, str] = {
        Exit.LEFT: "was asked to stop",
        Exit.CRASHED: "met an error that it could not recover from",
        Exit.RESTART: "asked to be replaced",
        Exit.CANNOT_START: "could not start",
        Exit.REFUSED: "was refused",
    }
    return known.get(status, f"exited with status {status}")


def leave(status: Exit, reason: str) -> NoReturn:
    """Ends the process from any thread. Nothing is unwound, since a job may be hanging."""
    levels = {Exit.LEFT: logging.INFO, Exit.RESTART: logging.WARNING}
    log.log(levels.get(status, logging.ERROR), "%s", reason)
    os._exit(status)


def end_if_frozen(seconds: float) -> NoReturn:
    """A call that keeps the GIL stops every thread, even the one that would end the process.

    The timer of `faulthandler` needs no GIL. It is put off for as long as this thread gets a turn.
    """
    while True:
        faulthandler.dump_traceback_later(seconds, exit=True)
        time.sleep(seconds / 20)
