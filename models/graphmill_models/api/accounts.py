"""Who did what, and who used how much."""

from datetime import date
from typing import Literal

from msgspec import Struct

from graphmill_models.api.basics import Actor, PageSize, Request
from graphmill_models.api.routes import Route
from graphmill_models.ids import Name, Text

Action = Literal[
    "session.delete",
    "session.close",
    "session.pause",
    "session.resume",
    "graph.add",
    "graph.replace",
    "graph.remove",
    "variables.set",
    "checkpoint.restore",
    "checkpoint.delete",
    "jobs.cancel",
    "results.delete",
    "group.cancel",
    "group.delete",
    "batch.cancel",
    "file.delete",
    "worker.drain",
    "worker.resume",
    "worker.evict",
    "token.create",
    "token.revoke",
    "tenant.set",
    "tenant.delete",
]

Dimension = Literal["day", "tenant", "token", "session"]


class Scoped(Request):
    all_tenants: bool = False
    """For operators."""
    session: Name | None = None
    by: Text | None = None
    """A token's label or id."""
    since: date | None = None
    until: date | None = None
    """The first and the last day, in UTC."""


class ListAudit(Scoped):
    """Newest first. An operator is also given the acts on the whole fleet."""

    action: Text | None = None
    """An action, or either of its words, as `session` or `delete`."""
    after: str | None = None
    limit: PageSize = 100


class AuditEntry(Struct):
    id: str
    time: float
    tenant: str | None
    """None for an act on the whole fleet."""
    by: Actor
    action: str
    session: str | None
    target: str | None
    """The graph, checkpoint, job, group, worker, token or tenant that was acted on."""
    count: int | None
    """How many jobs it affected."""
    detail: str | None


class AuditTrail(Struct):
    entries: list[AuditEntry]
    next: str | None
    """The `after` of the next page."""


class ReadUsage(Scoped):
    per: list[Dimension] = []
    """What to keep apart: by default all four. A session is always given with its tenant."""


class UsageRow(Struct):
    """A dimension that was not asked for is None, and so is a token that is not known."""

    day: date | None
    tenant: str | None
    token: Actor | None
    session: str | None
    device_seconds: float
    stored_bytes: int
    """The most that was measured in the day. Over several days, that of the fullest."""


class Usage(Struct):
    rows: list[UsageRow]


LIST_AUDIT = Route("GET", "/v1/audit", ListAudit, AuditTrail, "See who deleted or changed what")
GET_USAGE = Route("GET", "/v1/usage", ReadUsage, Usage, "Get device time and stored bytes")
