"""What `graphmill doctor` is told, by a scheduler or by the checks that it runs itself."""

from typing import Literal

from msgspec import Struct

from graphmill_models.api.basics import Empty
from graphmill_models.api.routes import Route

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


HEALTH = Route("GET", "/v1/health", Empty, Health, "Check the scheduler's parts", "operator")
