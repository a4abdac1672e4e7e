"""What the rest of the scheduler must do once a transaction has committed."""

from dataclasses import dataclass, field

from msgspec import Struct

from graphmill_models.api.jobs import Result
from graphmill_models.jobs import Timings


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


class Lease(Struct):
    worker: str
    task: int
    kind: str
    payload: bytes | None
    """The encoded `Task`, if it is small enough for the broker."""


@dataclass
class Effects:
    ended: list[Ended] = field(default_factory=list)
    leases: list[Lease] = field(default_factory=list)
    nudged: set[str] = field(default_factory=set)
    """Workers with orders waiting."""
    departed: set[str] = field(default_factory=set)
    """Workers whose queues can go."""
    announced: set[str] = field(default_factory=set)
    """Tenants with a new event, or a group newly sealed."""
    garbage: list[str] = field(default_factory=list)
    """Locations to delete from the blob store."""
    forgot: bool = False
    """Jobs or results were deleted, so whoever caches or awaits any should look again."""

    def absorb(self, later: "Effects") -> None:
        self.ended += later.ended
        self.leases += later.leases
        self.nudged |= later.nudged
        self.departed |= later.departed
        self.announced |= later.announced
        self.garbage += later.garbage
        self.forgot |= later.forgot
