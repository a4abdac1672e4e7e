"""Who holds the device, in memory that a worker process shares with its supervisor.

A process that a signal kills can say nothing, so it names its task beforehand.
"""

import mmap
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_TASK_BYTES = 8
_BYTES = _TASK_BYTES + 1


class DeviceHolder:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._shared = mmap.mmap(descriptor, _BYTES)
        self._lock, self._pinned = threading.Lock(), False

    @property
    def joined(self) -> bool:
        """Whether the process has opened its device, and reached the scheduler and the broker."""
        return bool(self._shared[_TASK_BYTES])

    @joined.setter
    def joined(self, joined: bool) -> None:
        self._shared[_TASK_BYTES] = joined

    def get(self) -> int | None:
        return int.from_bytes(self._shared[:_TASK_BYTES]) or None

    def set(self, task_id: int | None) -> None:
        with self._lock:
            if not self._pinned:
                self._shared[:_TASK_BYTES] = (task_id or 0).to_bytes(_TASK_BYTES)

    def pin(self, task_id: int | None) -> None:
        """Names the task that the process is ending for, whichever takes the device meanwhile."""
        with self._lock:
            if not self._pinned:
                self._shared[:_TASK_BYTES] = (task_id or 0).to_bytes(_TASK_BYTES)
                self._pinned = True


@contextmanager
def new_holder() -> Iterator[DeviceHolder]:
    """A child that inherits its descriptor shares it."""
    # A file in memory works on a full disk too, but not every system has them.
    in_memory = hasattr(os, "memfd_create")
    with open(os.memfd_create("holder"), "r+b") if in_memory else tempfile.TemporaryFile() as file:
        os.write(file.fileno(), bytes(_BYTES))
        yield DeviceHolder(file.fileno())
