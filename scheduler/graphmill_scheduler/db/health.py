"""What a checkup needs to know of the database."""

import sqlalchemy as sa
from msgspec import Struct

from graphmill_models.api.fleet import WorkerState
from graphmill_models.api.protocol import Registration
from graphmill_models.errors import Unavailable
from graphmill_models.sql import schema
from graphmill_scheduler.db.database import open_engine
from graphmill_scheduler.db.rows import Worker
from graphmill_scheduler.db.transactions import Transaction, unpack


class Facts(Struct):
    revision: str | None = None
    """None until a scheduler has started on it."""
    fleet_with_blobs: str | None = None
    """The database's name for itself, if it knows of any blob."""
    read_only: bool = False
    synced: bool = True


def inspect(url: str) -> Facts:
    """On a connection of its own, and without migrating anything."""
    engine = open_engine(url)
    try:
        with engine.connect() as connection:
            facts, value = Facts(schema.current(connection)), connection.scalar
            if facts.revision:
                sql = "SELECT fleet FROM clock WHERE EXISTS (SELECT 1 FROM blobs)"
                facts.fleet_with_blobs = value(sa.text(sql))
            if engine.name != "sqlite":
                facts.read_only = value(sa.text("SHOW transaction_read_only")) == "on"
                switches = [
                    value(sa.text(f"SHOW {name}")) for name in ("fsync", "synchronous_commit")
                ]
                facts.synced = "off" not in switches
            return facts
    except sa.exc.DBAPIError as error:
        raise Unavailable(str(error.orig).partition("\n")[0]) from None
    finally:
        engine.dispose()


def registrations(tx: Transaction) -> list[tuple[WorkerState, Registration]]:
    return [
        (row.state, unpack(Registration, row.registration)) for row in tx.select(Worker, "true")
    ]
