"""Schedulers that share a database tell each other of their commits, to wake each other's polls."""

import asyncio
import logging
import threading
from collections.abc import Callable

import msgspec
from msgspec import Struct

from graphmill_models.errors import Unavailable
from graphmill_scheduler.db.database import Database
from graphmill_scheduler.db.effects import SessionName
from graphmill_scheduler.db.transactions import Transaction

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.5


_NOTICE_BYTES = 7900
"""PostgreSQL refuses a notification of 8,000."""


class Notice(Struct, omit_defaults=True):
    """What a commit did that polls care about. The fields are as in `Effects`."""

    span: tuple[int, int] | None = None
    """The lowest and highest numbers of the jobs that ended."""
    ended: set[SessionName] = set()
    announced: set[SessionName] = set()
    deleted: set[str] = set()
    expired: set[str] = set()
    pollers: set[str] = set()
    followed: set[tuple[str, str]] = set()
    confinement_changed: bool = False
    anything: bool = False
    """There was too much to list, or some notices may have been missed."""


def tell_other_schedulers(database: Database, tx: Transaction) -> None:
    if database.sqlite:  # It can have only one.
        return
    effects = tx.effects
    numbers = [ended.numbers[end] for ended in effects.ended for end in (0, -1)]
    span = (min(numbers), max(numbers)) if numbers else None
    sessions = {(ended.tenant, ended.session) for ended in effects.ended}
    notice = Notice(span, sessions, effects.announced, effects.deleted, effects.expired)
    notice.pollers, notice.confinement_changed = effects.pollers, effects.confinement_changed
    notice.followed = effects.followed
    if notice != Notice():
        if len(message := msgspec.json.encode(notice)) > _NOTICE_BYTES:
            message = msgspec.json.encode(Notice(span, anything=True))
        database.notify(tx, message.decode())


class Notices:
    def __init__(self, database: Database, *listeners: Callable[[Notice], None]) -> None:
        self._database, self._listeners = database, listeners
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
                self._database.listen(self._decode, self._stop)
            except Unavailable as error:
                log.debug("not hearing other schedulers: %s", error)
                if not self._stop.wait(RETRY_SECONDS):
                    self._pass_on(Notice(anything=True))

    def _decode(self, message: str) -> None:
        self._pass_on(msgspec.json.decode(message, type=Notice))

    def _pass_on(self, notice: Notice) -> None:
        for hear in self._listeners:
            self._loop.call_soon_threadsafe(hear, notice)
