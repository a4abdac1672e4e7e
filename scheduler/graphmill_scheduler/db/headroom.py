"""Keeps room on SQLite's disk for deleting, since a delete is a write too.

As the disk fills, new work is refused first, and then results. That leaves `_FLOOR_BYTES`. If
something else takes those, a file that was set aside for the purpose is given up.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from graphmill_models import limits

NEW_WORK_BYTES = 16 * limits.MIB
"""Of the room, this much is only for finishing jobs that were accepted."""

_RESERVE_BYTES = 16 * limits.MIB
_FLOOR_BYTES = 20 * limits.MIB
_PLENTY_BYTES = limits.GIB


class Headroom:
    def __init__(self, database: Path) -> None:
        self._folder, self._reserve = database.parent, Path(f"{database}.reserve")
        self._reserved: bool | None = None

    def measure(self, cursor: Any) -> float:
        """How much more the database may take. Pages that deletes have freed count."""
        disk = os.statvfs(self._folder)
        free = disk.f_bavail * disk.f_frsize
        if free < _RESERVE_BYTES // 2 and self._reserved is not False:
            self._reserve.unlink(missing_ok=True)
            self._reserved = False
            return self.measure(cursor)
        if free > _RESERVE_BYTES + _FLOOR_BYTES and not self._reserved:
            self._set_aside()
        if free > _PLENTY_BYTES:
            return free
        cursor.execute(
            "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size"
        )
        [(reusable,)] = cursor.fetchall()
        # Even a page that is reused first passes through the log, which is a file of its own.
        return int(min(free + reusable - _FLOOR_BYTES, 4 * free - _RESERVE_BYTES))

    def _set_aside(self) -> None:
        self._reserved = True
        with suppress(OSError), self._reserve.open("ab") as file:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, _RESERVE_BYTES)
            else:
                file.write(bytes(max(0, _RESERVE_BYTES - file.tell())))
