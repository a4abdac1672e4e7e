"""What the dashboard shows beyond the listings. An operator sees the fleet; a client, a tenant."""

from msgspec import Struct

from graphmill_models.api.basics import Empty
from graphmill_models.api.routes import Role, Route
from graphmill_models.api.sessions import GRAPH


class Identity(Struct):
    role: Role
    tenant: str
    tokens: bool
    """Whether this scheduler asks for one."""


class Sample(Struct, frozen=True):
    """The interval that ended at `time`."""

    time: float
    queued: int = 0
    running: int = 0
    succeeded: float = 0.0
    """Jobs a second, as are the next two."""
    failed: float = 0.0
    cancelled: float = 0.0
    p50: float | None = None
    """Seconds from submit to result, of the jobs that succeeded."""
    p95: float | None = None
    p99: float | None = None


class History(Struct):
    interval: float
    samples: list[Sample]
    """Oldest first. Rates and latencies cover the jobs that this scheduler ended."""


class SessionLoad(Struct):
    tenant: str
    session: str
    device: str
    paused: bool
    queued: int
    running: int
    waiting_seconds: float
    """The device time that its queued jobs are expected to take."""


class TaskInfo(Struct):
    worker: str
    tenant: str
    session: str
    graph: str | None
    kind: str
    jobs: int
    leased_at: float


class Workload(Struct):
    time: float
    queued: int
    running: int
    waiting_seconds: float
    """Without the paused sessions."""
    sessions: list[SessionLoad]
    """The ten with the most work waiting, paused ones last."""
    tasks: list[TaskInfo]


class Curve(Struct):
    name: str
    steps: list[int]
    values: list[float | None]
    """None for a value that is not finite."""


class Curves(Struct):
    curves: list[Curve]
    """One for each summary output that is a single number."""
    stride: int
    """A long curve is thinned to one step in this many, and its last."""


GET_IDENTITY = Route("GET", "/v1/identity", Empty, Identity, "Learn the token's role and tenant")
GET_HISTORY = Route("GET", "/v1/history", Empty, History, "Get recent rates, latencies and depth")
GET_WORKLOAD = Route("GET", "/v1/workload", Empty, Workload, "See what waits and what runs")
GET_CURVES = Route("GET", GRAPH + "/curves", Empty, Curves, "Get summaries thinned for a chart")
