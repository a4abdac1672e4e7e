"""What a checkup needs to know of the database."""

from typing import Any

import sqlalchemy as sa
from msgspec import Struct

from graphmill_models.errors import Unavailable
from graphmill_models.sql import schema
from graphmill_models.sql.tables import BLOBS, CLOCK
from graphmill_scheduler.db.engines import check_suitable, open_engine

_FLEET_WITH_BLOBS = sa.select(CLOCK.c.fleet).where(sa.select(BLOBS.c.location).exists())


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
        check_suitable(url)
        with engine.connect() as connection:
            facts, value = Facts(schema.current(connection)), connection.scalar
            if facts.revision:
                facts.fleet_with_blobs = value(_FLEET_WITH_BLOBS)
            if engine.name != "sqlite":
                facts.read_only = value(_setting("transaction_read_only")) == "on"
                switches = [value(_setting(name)) for name in ("fsync", "synchronous_commit")]
                facts.synced = "off" not in switches
            return facts
    except sa.exc.DBAPIError as error:
        raise Unavailable(str(error.orig).partition("\n")[0]) from None
    finally:
        engine.dispose()


def _setting(name: str) -> sa.Select[Any]:
    return sa.select(sa.func.current_setting(name))
