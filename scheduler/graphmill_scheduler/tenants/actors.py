"""Who did something. A row holds only the token's id, and the token's own row has the label."""

from sqlalchemy import ColumnElement, or_, select

from graphmill_models.api.basics import Actor
from graphmill_models.sql.tables import TOKENS
from graphmill_scheduler.db.statements import Statement, given, param
from graphmill_scheduler.db.transactions import Transaction

OWNER = "GRAPHMILL_TOKEN"
"""Stands for the token that the scheduler was started with, which has no row."""
WORKERS = "GRAPHMILL_WORKER_TOKEN"
"""Likewise for its workers' token."""
ANONYMOUS = "anonymous"
"""Stands for any caller of a scheduler that has no token."""

_LABEL = Statement(select(TOKENS.c.label).where(given(TOKENS.c.id)))


def describe(tx: Transaction, actor: str | None) -> Actor | None:
    return known(tx, actor) if actor else None


def known(tx: Transaction, actor: str) -> Actor:
    if actor in (OWNER, WORKERS, ANONYMOUS):
        return Actor(actor)
    return tx.shared((Actor, actor), lambda: Actor(actor, tx.value(_LABEL, id=actor)))


def called(actor: ColumnElement[str]) -> ColumnElement[bool]:
    """For `where`: the token's id or label is the parameter `by`."""
    labelled = select(TOKENS.c.id).where(TOKENS.c.label == param("by"))
    return or_(actor == param("by"), actor.in_(labelled))
