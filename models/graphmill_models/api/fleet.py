"""Workers, tenants and tokens."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from graphmill_models.api.basics import Actor, Empty, Request
from graphmill_models.api.routes import Role, Route
from graphmill_models.ids import DEFAULT_TENANT, Name, Serial, Text

WORKER = "/v1/workers/{worker}"
TENANT = "/v1/tenants/{tenant}"

WorkerState = Literal["active", "draining", "drained"]
TenantState = Literal["active", "deleting", "deleted"]


class ContextInfo(Struct, frozen=True):
    tenant: str
    session: str
    graph: str | None
    """None for what belongs to the session itself."""
    bytes: int


class WorkerInfo(Struct):
    id: str
    host: str
    pid: int
    device: str
    arch: str
    torch: str
    state: WorkerState
    memory_bytes: int
    """Its budget."""
    contexts: list[ContextInfo]
    """An operator sees them all; a client, its own tenant's."""
    tasks: int
    counters: dict[str, int]
    """Such as evictions, and the hits of its op caches. For operators."""
    started_at: float
    seen_at: float
    tenant: str | None = None
    """The one that it is dedicated to. A shared worker has none."""


class Workers(Struct):
    workers: list[WorkerInfo]


class Evict(Request):
    session: Name | None = None
    """Every session, if none is named."""


class SetTenant(Request):
    weight: Annotated[float, Meta(ge=0.001, le=1000)] | None = None
    max_waiting: Serial | None = None
    max_bytes: Serial | None = None
    confined: bool | None = None
    """Whether only the workers that are dedicated to it may serve it."""
    max_devices: Annotated[int, Meta(ge=1, le=1_000_000)] | Literal["any"] | None = None
    """The most shared workers that may run its jobs at once. `any` lifts the cap."""


class TenantInfo(Struct):
    name: str
    weight: float
    max_waiting: int
    max_bytes: int
    waiting: int
    stored_bytes: int
    device_seconds: float
    confined: bool = False
    inline_bytes: int = 0
    """Inputs, notes and results in SQL. With the blobs' `stored_bytes`, they fill `max_bytes`."""
    max_devices: int | None = None
    state: TenantState = "active"
    devices: int = 0
    """The shared workers that are running its jobs."""
    jobs: int = 0
    """Those that are queued or running."""


class Tenants(Struct):
    tenants: list[TenantInfo]


class CreateToken(Request):
    role: Role = "client"
    tenant: Name = DEFAULT_TENANT
    label: Text | None = None
    """Who holds it. It is shown on all that the token makes or does."""
    dedicated: bool = False
    """Makes a worker's token that serves its tenant alone. Otherwise it is a shared worker's."""
    expires_in: Annotated[float, Meta(gt=0, le=1e10)] | None = None
    """Seconds. By default it lasts until it is revoked."""


class TokenInfo(Struct):
    id: str
    tenant: str
    role: Role
    label: str | None
    created_at: float
    secret: str | None = None
    """Only in the reply that creates it."""
    dedicated: bool = False
    expires_at: float | None = None
    last_used_at: float | None = None
    """Up to a minute behind."""
    created_by: Actor | None = None


class Tokens(Struct):
    tokens: list[TokenInfo]


LIST_WORKERS = Route("GET", "/v1/workers", Empty, Workers, "List live workers")
DRAIN = Route("POST", WORKER + "/drain", Empty, Empty, "Move all work off a worker", "operator")
RESUME = Route("POST", WORKER + "/resume", Empty, Empty, "Undo a drain", "operator")
EVICT = Route("POST", WORKER + "/evict", Evict, Empty, "Free a worker's memory", "operator")
LIST_TENANTS = Route("GET", "/v1/tenants", Empty, Tenants, "List tenants", "operator")
SET_TENANT = Route("PUT", TENANT, SetTenant, TenantInfo, "Weight, limit or confine one", "operator")
DELETE_TENANT = Route("DELETE", TENANT, Empty, Empty, "Remove one, with all its data", "operator")
LIST_TOKENS = Route("GET", "/v1/tokens", Empty, Tokens, "List tokens", "operator")
CREATE_TOKEN = Route("POST", "/v1/tokens", CreateToken, TokenInfo, "Create a token", "operator")
REVOKE_TOKEN = Route("DELETE", "/v1/tokens/{token}", Empty, Empty, "Revoke a token", "operator")
