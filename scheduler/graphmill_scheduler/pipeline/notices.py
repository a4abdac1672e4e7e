"""Hears of the commits of other schedulers on the same database."""

import asyncio
import logging
import threading
from collections.abc import Callable

from graphmill_models.errors import Unavailable
from graphmill_scheduler.db.database import Database
from graphmill_scheduler.db.effects import Notice

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.5


class Notices:
    def __init__(self, database: Database, hear: Callable[[Notice], None]) -> None:
        self._database, self._hear = database, hear
        self._loop = asyncio.get_running_loop()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._listen, name="notices", daemon=True)
        self._thread.start()

    def close(self, timeout: float = 1.0) -> None:
        self._stop.set()
        self._thread.join(timeout)

    def _listen(self) -> None:
        while not self._stop.is_set():
            try:
                self._database.listen(self._pass_on, self._stop)
            except Unavailable as error:
                log.debug("not hearing other schedulers: %s", error)
                if not self._stop.wait(RETRY_SECONDS):
                    # Anything may have happened in the meantime.
                    self._pass_on(Notice(forgot=True))

    def _pass_on(self, notice: Notice) -> None:
        self._loop.call_soon_threadsafe(self._hear, notice)
