"""What the rest of the scheduler must do once a transaction has committed."""

from dataclasses import dataclass, field

from msgspec import Struct

from graphmill_models.api.jobs import Result
from graphmill_models.jobs import Timings

CACHED_SECONDS = 15.0
"""For at most so long after a job's end, a scheduler may answer with its result from memory."""

SessionName = tuple[str, str]
"""A tenant, and the name of one of its sessions."""


class Ended(Struct, gc=False):
    tenant: str
    number: int
    result: Result
    session: str
    kind: str
    worker: str | None
    submitted_at: float
    started_at: float | None
    ended_at: float
    timings: Timings | None
    lacks_note: bool = False
    """Its note is long, so whoever wants the result must read it from the database."""


class TaskMessage(Struct):
    """Tells a worker, through the broker, of a task that it has been leased."""

    worker: str
    task: int
    kind: str
    payload: bytes | None
    """The encoded `Task`, if it is small enough for the broker."""


@dataclass
class Effects:
    ended: list[Ended] = field(default_factory=list)
    leases: list[TaskMessage] = field(default_factory=list)
    nudged: set[str] = field(default_factory=set)
    """Workers with orders waiting."""
    pollers: set[str] = field(default_factory=set)
    """Those with a lease or a nudge that are dedicated, and so have no queue on the broker."""
    departed: set[str] = field(default_factory=set)
    """Workers whose queues can go."""
    announced: set[SessionName] = field(default_factory=set)
    """Sessions with a new event, or a group newly sealed."""
    unfinished: bool = False
    """A chore was left for later commits."""
    garbage: list[str] = field(default_factory=list)
    """Locations to delete from the blob store."""
    deleted: set[str] = field(default_factory=set)
    """Tenants that deleted a session, whose jobs some request may be waiting for."""
    expired: set[str] = field(default_factory=set)
    """Tenants with a result that expired while it may still be in memory."""
    confinement_changed: bool = False

    def absorb(self, later: "Effects") -> None:
        self.ended += later.ended
        self.leases += later.leases
        self.nudged |= later.nudged
        self.departed |= later.departed
        self.announced |= later.announced
        self.unfinished |= later.unfinished
        self.garbage += later.garbage
        self.deleted |= later.deleted
        self.expired |= later.expired
        self.confinement_changed |= later.confinement_changed
