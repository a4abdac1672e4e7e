"""A worker process's own temporary folder, in which torch unpacks its compiled builds.

A worker never unwinds, so it cannot remove the folder. It holds a lock on it instead, and whoever
finds the lock free knows that the process has ended.
"""

import fcntl
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

_PREFIX = "graphmill-scratch-"


def claim() -> None:
    """Call it before any thread starts, since it changes the environment."""
    sweep()
    # Without a temporary folder nothing is compiled, which costs only speed.
    with suppress(OSError):
        draft = Path(tempfile.mkdtemp(prefix=f".{_PREFIX}"))
        fcntl.flock(os.open(draft, os.O_RDONLY), fcntl.LOCK_EX)
        # Named for `sweep` only once it is locked.
        folder = draft.rename(draft.with_name(draft.name.removeprefix(".")))
        os.environ["TMPDIR"] = tempfile.tempdir = str(folder)


def sweep() -> None:
    """Removes the folders of the worker processes that have ended."""
    with suppress(OSError):
        for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
            with suppress(OSError):
                _remove_if_free(folder)


def _remove_if_free(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder)
    finally:
        os.close(descriptor)
