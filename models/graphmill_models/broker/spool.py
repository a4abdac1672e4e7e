"""Kombu's filesystem transport, with atomic writes and a folder for each queue."""

import fcntl
import os
import shutil
from contextlib import suppress
from pathlib import Path
from queue import Empty
from typing import Any

from kombu.transport import filesystem
from kombu.utils import json

from graphmill_models.broker.queues import write_message


class Channel(filesystem.Channel):  # type: ignore[misc]
    def _put(self, queue: str, payload: Any, **_: Any) -> None:
        write_message(self._folder(queue), json.dumps(payload).encode())

    def _get(self, queue: str) -> Any:
        for name in sorted(self._names(queue)):
            with suppress(FileNotFoundError):
                path = self._folder(queue) / name
                message = path.read_bytes()
                # Of several readers, only the one that removes the file delivers it.
                path.unlink()
                return json.loads(message)
        raise Empty

    def _size(self, queue: str) -> int:
        return len(self._names(queue))

    def _purge(self, queue: str) -> int:
        size = self._size(queue)
        shutil.rmtree(self._folder(queue), ignore_errors=True)
        return size

    def _queue_bind(self, *binding: Any) -> None:
        # Kombu creates an exchange's file before it locks it, so a second worker can read it empty.
        self.control_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(self.control_folder / "bindings.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            super()._queue_bind(*binding)

    def _folder(self, queue: str) -> Path:
        return Path(self.control_folder, queue)

    def _names(self, queue: str) -> list[str]:
        try:
            return os.listdir(os.path.join(self.transport_options["control_folder"], queue))
        except FileNotFoundError:
            return []


class FolderTransport(filesystem.Transport):  # type: ignore[misc]
    Channel = Channel
