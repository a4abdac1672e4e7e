"""What the dashboard shows beyond the listings. An operator sees the fleet; a client, a tenant."""

from typing import Literal

from msgspec import Struct

from graphmill_models.api.basics import Empty
from graphmill_models.api.jobs import JOB, Jobs, ListJobs, Selection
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


class Window(Struct):
    """The jobs that ended in the last minute, or since the scheduler started if that is less."""

    seconds: float
    succeeded: int
    failed: int
    cancelled: int
    p50: float | None
    """Seconds from submit to result, over all that succeeded."""
    p99: float | None


class History(Struct):
    interval: float
    samples: list[Sample]
    """Oldest first. Rates and latencies cover the jobs that this scheduler ended."""
    recent: Window


class SessionLoad(Struct):
    tenant: str
    session: str
    device: str
    paused: bool
    queued: int
    running: int
    waiting_seconds: float
    """The device time that its queued jobs are expected to take."""
    unfit: int = 0
    """How many of its queued jobs no active worker could run."""
    waiting_for: str | None = None
    """The worker that those need, in words."""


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
    unfit: int
    """The queued jobs that no active worker could run, without the paused sessions'."""
    unfit_sessions: list[SessionLoad]
    """The ten with the most of those."""


class Outage(Struct):
    part: Literal["broker", "blobs", "disk"]
    detail: str | None
    """For operators alone, since it may name hosts."""


class Outages(Struct):
    services: list[Outage]
    silent: list[str]
    """Workers whose heartbeats have stopped, and that have not yet expired."""
    unreached: list[str]
    """Workers that lost a task on its way, and have shown no sign of those leased to them since."""


class Unended(Struct):
    """The selected jobs that a cancellation would reach."""

    jobs: int
    exact: bool
    """False if there were too many to look through, so that `jobs` is a lower bound."""
    before: str
    """Given in a selection, it leaves out every job that was submitted after this count."""


class Owner(Struct):
    tenant: str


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
    updates: list[Curve] = []
    """A training graph's `lr` and `gradient_norm`."""
    restores: dict[int, str] = {}
    """By step: the checkpoint that was restored just before it."""


GET_IDENTITY = Route("GET", "/v1/identity", Empty, Identity, "Learn the token's role and tenant")
GET_HISTORY = Route("GET", "/v1/history", Empty, History, "Get recent rates, latencies and depth")
GET_WORKLOAD = Route("GET", "/v1/workload", Empty, Workload, "See what waits and what runs")
GET_OUTAGES = Route("GET", "/v1/outages", Empty, Outages, "See what has stopped answering")
SEARCH_JOBS = Route(
    "GET", "/v1/dashboard/jobs", ListJobs, Jobs, "List jobs, in pages that may be short"
)
COUNT_UNENDED = Route(
    "GET", "/v1/dashboard/unended", Selection, Unended, "Count the jobs yet to end"
)
GET_OWNER = Route("GET", JOB + "/tenant", Empty, Owner, "Find a job's tenant", "operator")
GET_CURVES = Route("GET", GRAPH + "/curves", Empty, Curves, "Get summaries thinned for a chart")
