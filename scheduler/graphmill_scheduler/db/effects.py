"""What the rest of the scheduler must do once a transaction has committed."""

from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import replace

from graphmill_models.api.jobs import Result
from graphmill_models.ids import job_id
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

    @property
    def numbers(self) -> range:
        """Several, if its result is a stack."""
        return range(self.number, self.number + self.result.count)

    def each(self) -> list["Ended"]:
        """One for each job, without its outputs."""
        bare = replace(self.result, outputs={}, count=1)
        return [replace(self, number=n, result=replace(bare, id=job_id(n))) for n in self.numbers]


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
    followed: set[tuple[str, str]] = field(default_factory=set)
    """By tenant and id, the jobs with a follower that have more text, or have ended."""
    unfinished: bool = False
    """A chore was left for later commits."""
    garbage: list[str] = field(default_factory=list)
    """Locations to delete from the blob store."""
    deleted: set[str] = field(default_factory=set)
    """Tenants that deleted a session, whose jobs some request may be waiting for."""
    expired: set[str] = field(default_factory=set)
    """Tenants with a result that expired while it may still be in memory."""
    confinement_changed: bool = False
    admitted: list[tuple[str, list[int]]] = field(default_factory=list)
    """New jobs, by their tenant."""

    def absorb(self, later: "Effects") -> None:
        self.admitted += later.admitted
        self.ended += later.ended
        self.leases += later.leases
        self.nudged |= later.nudged
        self.departed |= later.departed
        self.announced |= later.announced
        self.followed |= later.followed
        self.unfinished |= later.unfinished
        self.garbage += later.garbage
        self.deleted |= later.deleted
        self.expired |= later.expired
        self.confinement_changed |= later.confinement_changed
