"""Idempotency keys. One lasts as long as the row of its first job."""

from collections.abc import Callable
from typing import Any

import msgspec
from sqlalchemy import select

from graphmill_models.errors import Conflict
from graphmill_models.ids import job_id
from graphmill_models.sql.tables import KEYS
from graphmill_models.tensors import digest
from graphmill_scheduler.db.packing import pack, unpack
from graphmill_scheduler.db.rows import Graph, Session
from graphmill_scheduler.db.statements import Statement, given
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.sessions import definitions

_encode = msgspec.msgpack.Encoder(order="deterministic").encode

_CHANGE_ANSWERS = {
    *("precision", "seed", "lr", "outputs"),
    *("optimizer", "loss", "trainable", "clip_norm", "accumulate", "loss_scale"),
}
"""The options of a graph that bear on its results. The others only say how they are computed."""

_RECALL = Statement(select(*KEYS.c["content", "jobs"]).where(given(KEYS.c.session, KEYS.c.key)))


def model_of(tx: Transaction, graph: Graph) -> str:
    """A hash of all that decides the graph's results, apart from what was written since.

    It is not the revision's id, because a script that replaces a graph half way, when it is run
    again, makes new revisions of the same models.
    """

    def compute() -> str:
        definition = definitions.of(tx, graph.revision)
        options = {k: v for k, v in definition.options.given().items() if k in _CHANGE_ANSWERS}
        upload = definition.upload
        parts = (upload.graph, upload.weights, definition.bindings, options)
        stamp = [upload.recipe.stamp] if upload.recipe else []
        return digest(_encode((*parts, *stamp)))[:32]

    return tx.shared(("model", graph.revision), compute)


class Key:
    """A user's key for one job, or a client's for a whole request, with what it stands for."""

    def __init__(
        self, session: Session, scope: str, key: str, content: Any, model: str = ""
    ) -> None:
        self._session, self._key, self._model = session.id, key, model
        self.name = f"{scope}:{key}"
        self.content = digest(_encode(content))

    def recall(self, tx: Transaction) -> list[int] | None:
        for stored, jobs in tx.tuples(_RECALL, session=self._session, key=self.name):
            content, _, model = stored.partition(":")
            if content != self.content:
                raise Conflict(f"the key {self._key!r} was already used for a different job")
            numbers = unpack(list[int], jobs)
            # A key that 0.1.0 stored names no model.
            if model and model != self._model:
                raise Conflict(
                    f"the key {self._key!r} was already used for job {job_id(numbers[0])}, and "
                    "its graph has since been replaced by another model"
                )
            return numbers
        return None

    def remember(self, tx: Transaction, numbers: list[int]) -> None:
        tx.put(
            KEYS,
            session=self._session,
            key=self.name,
            content=f"{self.content}:{self._model}" if self._model else self.content,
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
