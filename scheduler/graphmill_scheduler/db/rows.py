"""The rows that a transaction loads and changes."""

from typing import ClassVar, Literal

from msgspec import Struct
from sqlalchemy import LargeBinary, Table, case, cast, func, literal_column, select

from graphmill_models import limits
from graphmill_models.api.fleet import TenantState, WorkerState
from graphmill_models.api.protocol import Outcome
from graphmill_models.errors import Failure
from graphmill_models.graph.graphs import Variable as Declaration
from graphmill_models.options import HeldLayout
from graphmill_models.sql import tables
from graphmill_models.tensors import TensorSpec
from graphmill_scheduler.db.packing import unpack


class Row(Struct, eq=False):
    """A whole row of `table`, whose first field is its key."""

    table: ClassVar[Table]


class Tenant(Row):
    table: ClassVar[Table] = tables.TENANTS

    name: str
    weight: float = 1.0
    max_waiting: int = 10_000_000
    max_bytes: int = 1024 * limits.GIB
    waiting: int = 0
    stored_bytes: int = 0
    inline_bytes: int = 0
    """What it keeps in SQL, where `stored_bytes` is its blobs."""
    device_seconds: float = 0.0
    used: float = 0.0
    """Device seconds over weight, running tasks included. The lowest is served first."""
    debt: float = 0.0
    """What the workers that it killed have cost. It joins `used` with the tenant's next lease."""
    served: int = 0
    """A serial from when it last had a lease on a shared worker, or killed one."""
    confined: bool = False
    """Only the workers that are dedicated to it may serve it."""
    max_devices: int | None = None
    state: TenantState = "active"
    """A deleted one keeps its row, so that a late request cannot bring it back."""


class Session(Row):
    table: ClassVar[Table] = tables.SESSIONS

    id: int
    tenant: str
    name: str | None
    """None once deleted, while its data is being removed."""
    options: bytes
    created_at: float
    state: Literal["open", "closed", "deleted"] = "open"
    paused: bool = False
    dump: bytes | None = None
    queued: int = 0
    running: int = 0
    ops: int = 0

    manifest: int = 0
    formats: int = 0
    version: int = 0
    last_write: int = 0
    saved_write: int = 0
    unsaved: int = 0
    unsaved_since: float | None = None
    save_due: bool = False
    home: str | None = None
    replay_failures: int = 0
    broken: str | None = None
    drift: str | None = None
    pins: bytes | None = None
    """Its earlier values, while readers that a write overtook still need them."""

    demand: bytes | None = None
    """What it asks of placement, while it has something to lease."""
    wants_pool: str | None = None
    wants_memory: int | None = None
    """Copied out of `demand`, so that placement reads only those that a free worker could meet."""
    served: int = 0
    """Its latest task, so that sessions of equal priority take turns."""
    unsettled: bool = False
    """It had more to do than one transaction should; a sweep carries on."""
    marking: bool = False
    """Some of its queued writers are not yet marked as barriers, so nothing may start."""
    reserved: int = 0
    """The items of accepted drafts that have yet to become jobs."""
    last_cursor: int | None = 0
    """That of its latest job to end. None in a session from 0.1.0, until another ends."""

    last_step: int | None = None
    """The training step that was submitted last."""
    steps: int | None = 0
    """How many its values have had. A restore takes it back. None if 0.1.0 wrote to it."""
    saved_steps: int | None = 0
    stops: bytes | None = None

    actor: str | None = None
    usage: bytes | None = None
    """Its device time that is not yet in the table `usage`."""

    @property
    def saved_version(self) -> int:
        """The version of the values in its manifest."""
        return self.version - self.unsaved


class Graph(Row):
    table: ClassVar[Table] = tables.GRAPHS

    id: int
    session: int
    name: str
    revision: int
    built: int | None = None
    """The session's `formats` in its latest build."""
    marked: int = 0
    """The session's `formats` when one of its variables last changed."""
    submitted: int = 0
    steps: int = 0
    restored: str | None = None
    """The checkpoint that was restored since its last summary."""

    @property
    def needs_rebuild(self) -> bool:
        return self.built is None or self.built < self.marked


class Revision(Row):
    table: ClassVar[Table] = tables.REVISIONS

    id: int
    session: int
    name: str
    writes: bool | None = None
    """Unknown until its first build."""
    written: bytes | None = None
    """The names of the variables that it writes."""
    building: bool = False
    """That first build is queued or running."""
    failure: str | None = None
    retired: bool = False
    dropped: bool = False
    """Nothing can run it any more, and its definition is gone."""
    pending: int = 0
    cost: float | None = None
    """Recent device seconds for a byte of input."""
    notice: str | None = None
    deaths: int = 0
    """The workers that died running it, since one of its jobs last succeeded."""
    died_at: float | None = None
    parked: bool = False
    """It could not be leased, so a sweep watches for when it can."""
    growth: float | None = None
    """The bytes of blobs that its last task gave for a byte of input."""
    speeds: bytes | None = None
    """Like `cost`, for each kind of device."""
    actor: str | None = None


class Variable(Row):
    table: ClassVar[Table] = tables.VARIABLES

    id: int
    session: int
    name: str
    declaration: bytes
    origin: str
    """The blob that it was first given."""
    resident_dtype: str
    layout: HeldLayout = "contiguous"
    changes: int = 0
    version: int = 0
    written: bool = False
    """Some graph writes it."""

    @property
    def declared(self) -> Declaration:
        return unpack(Declaration, self.declaration)

    @property
    def spec(self) -> TensorSpec:
        declared = self.declared
        return TensorSpec(declared.shape, declared.dtype)


class Group(Row):
    table: ClassVar[Table] = tables.GROUPS

    id: int
    session: int
    name: str
    graph: str
    meta: bytes
    submitted: int = 0
    sealed: bool = False
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0
    actor: str | None = None


class File(Row):
    table: ClassVar[Table] = tables.FILES

    id: int
    tenant: str
    name: str
    purpose: str
    digest: str
    size: int


class Batch(Row):
    table: ClassVar[Table] = tables.BATCHES

    id: int
    tenant: str
    body: bytes


class Worker(Row):
    table: ClassVar[Table] = tables.WORKERS

    id: str
    device: str
    arch: str
    memory: int
    registration: bytes
    contexts: bytes
    counters: bytes
    started_at: float
    seen_at: float
    state: WorkerState = "active"
    evicting: bytes | None = None
    misses: int = 0
    """Messages lost on the way to it since the last that arrived."""
    virtual_time: float = 0.0
    """The `used` of the tenant that it served last."""
    slices: bytes | None = None
    tenant: str | None = None
    """The one that it is dedicated to. A shared worker has none."""
    operator: bool = False
    """It joined with an operator's token, which confinement does not bind."""


class Task(Row):
    table: ClassVar[Table] = tables.TASKS

    id: int
    worker: str
    session: int
    kind: Literal["build", "run", "op", "checkpoint"]
    revision: int | None
    version: int
    formats: int
    barrier: bool
    alone: bool
    leased_at: float
    estimate: float
    jobs: bytes
    room: int | None = None
    """Set if it generates: how many jobs its worker would hold in it."""
    reports: int = 0
    """The number of its worker's latest `Progress`."""
    payers: bytes | None = None
    """The tokens that share the device time of its turn, each with its weight."""

    @property
    def generates(self) -> bool:
        return self.room is not None

    @property
    def numbers(self) -> list[int]:
        return unpack(list[int], self.jobs)


class Job(Struct, gc=False):
    """A copy of part of a job's row. There are many, so `jobs.transitions` changes them in bulk."""

    id: int
    count: int
    """How many jobs its row stood for, when this was read."""
    session: int
    revision: int | None
    kind: str
    status: str
    priority: int
    size: int
    barrier: bool
    internal: bool
    blocked: int
    chained: bool
    suspect: bool
    cancelling: bool
    followed: bool
    deaths: int
    group_id: int | None
    stream: str | None
    task: int | None
    worker: str | None
    submitted_at: float
    started_at: float | None
    actor: str | None
    short_note: bytes | None
    """Empty in place of a long one, as a commit may hold thousands of jobs."""


_short_note = case(
    (func.length(tables.JOBS.c.note) > 4 * limits.KIB, cast(literal_column("''"), LargeBinary)),
    else_=tables.JOBS.c.note,
)
JOB_COLUMNS = select(tables.JOBS, _short_note.label("short_note"))
"""What to make a `Query` for a `Job` from."""


class Ending(Struct, gc=False):
    job: Job
    outcome: Outcome
    """If it is a stack, `job` is its first, and the others differ from that only in their ids."""

    @classmethod
    def failed(cls, job: Job, reason: str) -> "Ending":
        return cls(job, Outcome(job.id, "failed", error=Failure(reason)))

    @classmethod
    def late(cls, job: Job) -> "Ending":
        return cls.failed(job, "its deadline passed before it started")

    @classmethod
    def cancelled(cls, job: Job, reason: str = "the job was cancelled") -> "Ending":
        return cls(job, Outcome(job.id, "cancelled", error=Failure(reason, "JobCancelled")))
