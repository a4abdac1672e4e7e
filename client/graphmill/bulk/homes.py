"""The folders in which temporary servers keep unfinished runs, for the same command to resume."""

import fcntl
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from graphmill.files.cache import cache_folder
from graphmill.launcher.cluster import LOG_FILE

KEEP_SECONDS = 30 * 24 * 3600.0
"""How long an unfinished run's folder, and any run's results, are kept."""


@contextmanager
def claim_home(
    command: str, version: str, notify: Callable[[str], None], dropped: Callable[[str], None]
) -> Iterator[Path]:
    """A folder for this command, which is removed if the block completes.

    `version` covers the contents of the model and the input. Another version's work is dropped,
    and `dropped` is given that version.
    """
    runs = cache_folder("runs")
    _remove_abandoned(runs)
    with _locked(runs / command, notify) as folder:
        for stale in folder.iterdir():
            if stale.name != version:
                notify(
                    "The model, the input or the function has changed since the interrupted run. "
                    "Starting anew"
                )
                shutil.rmtree(stale)
                dropped(stale.name)
        (folder / version).mkdir(mode=0o700, exist_ok=True)
        os.utime(folder)
        yield folder / version
        shutil.rmtree(folder)


def keep_log(home: Path) -> Path:
    """Moves a server's log out of its home, which is about to go, in place of the last one kept."""
    return (home / LOG_FILE).replace(cache_folder("logs") / "failed-run.log")


@contextmanager
def _locked(folder: Path, notify: Callable[[str], None]) -> Iterator[Path]:
    while True:
        folder.mkdir(mode=0o700, exist_ok=True)
        with _opened(folder) as descriptor:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                notify("Waiting for another process that has the same model and input")
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            # The last holder removes the folder when it completes.
            if folder.exists() and os.path.samestat(os.fstat(descriptor), folder.stat()):
                yield folder
                return


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _remove_abandoned(runs: Path) -> None:
    for folder in runs.iterdir():
        with suppress(BlockingIOError, FileNotFoundError), _opened(folder) as descriptor:
            if time.time() - os.fstat(descriptor).st_mtime > KEEP_SECONDS:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
