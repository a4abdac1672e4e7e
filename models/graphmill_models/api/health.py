"""What `graphmill doctor` is told, by a scheduler or by the checks that it runs itself."""

from typing import Literal

from msgspec import Struct

from graphmill_models.api.basics import Empty, Request
from graphmill_models.api.routes import Route
from graphmill_models.ids import Text

Part = Literal["scheduler", "database", "broker", "blobs", "devices", "versions"]


class Check(Struct, frozen=True):
    part: Part
    status: Literal["ok", "warning", "fault"]
    """Jobs run despite a warning, and may not with a fault."""
    detail: str
    remedy: str | None = None


class Health(Struct):
    release: str
    protocol: int
    checks: list[Check]


class ReadAudit(Request):
    after: Text | None = None
    """The `next` of the page before."""


class Audit(Struct):
    """One page of a check of every stored blob."""

    next: str | None
    """None once all are checked. It stays the same while one large blob is being read."""
    blobs: int = 0
    bytes: int = 0
    damaged: list[Check] = []


AUDIT = Route("GET", "/v1/health/blobs", ReadAudit, Audit, "Check stored blobs' hashes", "operator")
HEALTH = Route("GET", "/v1/health", Empty, Health, "Check the scheduler's parts", "operator")
