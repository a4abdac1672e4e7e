"""Idempotency keys. One lasts as long as the row of its first job."""

from collections.abc import Callable
from typing import Any

import msgspec
from sqlalchemy import select

from graphmill_models.errors import Conflict
from graphmill_models.ids import job_id
from graphmill_models.sql.tables import (
    KEYS,
)
from graphmill_models.tensors import digest
from graphmill_scheduler.db.packing import pack, unpack
from graphmill_scheduler.db.rows import Session
from graphmill_scheduler.db.statements import Statement, given
from graphmill_scheduler.db.transactions import Transaction

_encode = msgspec.msgpack.Encoder(order="deterministic").encode

_RECALL = Statement(select(*KEYS.c["content", "jobs"]).where(given(KEYS.c.session, KEYS.c.key)))


class Key:
    """A user's key for one job, or a client's for a whole request, with what it stands for."""

    def __init__(self, session: Session, scope: str, key: str, content: Any) -> None:
        self._session, self._key = session.id, key
        self.name = f"{scope}:{key}"
        self.content = digest(_encode(content))

    def recall(self, tx: Transaction) -> list[int] | None:
        for content, jobs in tx.tuples(_RECALL, session=self._session, key=self.name):
            if content != self.content:
                raise Conflict(f"the key {self._key!r} was already used for a different job")
            return unpack(list[int], jobs)
        return None

    def remember(self, tx: Transaction, numbers: list[int]) -> None:
        tx.put(
            KEYS,
            session=self._session,
            key=self.name,
            content=self.content,
            job=numbers[0],
            jobs=pack(numbers),
        )


def once(
    tx: Transaction,
    session: Session,
    key: str | None,
    content: Any,
    accept: Callable[[], list[int]],
) -> list[str]:
    """Accepts a request, unless it was accepted before. Either way, gives its jobs' ids."""
    known = Key(session, "request", key, content) if key else None
    numbers = known.recall(tx) if known else None
    if numbers is None:
        numbers = accept()
        if known:
            known.remember(tx, numbers)
    return [job_id(number) for number in numbers]
