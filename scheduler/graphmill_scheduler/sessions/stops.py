"""Stopping a session's training, after a failed step or when evaluations no longer improve.

A client may still be submitting, so it is not enough to cancel what is queued. A stop covers every
position from its own until the session is resumed, and steps and checkpoints in that stretch are
cancelled when their turn comes. So it makes no difference how far ahead the client was.
"""

from msgspec import Struct
from msgspec.structs import replace

from graphmill_scheduler.db.packing import pack, unpack
from graphmill_scheduler.db.rows import Session


class Stop(Struct, frozen=True):
    after: int
    reason: str
    until: int | None = None
    """Where the session was resumed."""

    def covers(self, job: int) -> bool:
        return self.after < job and (self.until is None or job <= self.until)


def of(session: Session) -> list[Stop]:
    return unpack(list[Stop], session.stops) if session.stops else []


def reason_for(session: Session, job: int) -> str | None:
    return next((stop.reason for stop in of(session) if stop.covers(job)), None)


def reason_now(session: Session) -> str | None:
    return next((stop.reason for stop in of(session) if stop.until is None), None)


def begin(session: Session, after: int, reason: str, first_barrier: int) -> None:
    """Forgets the stops that ended before the first barrier, which have nothing left to cancel."""
    if reason_for(session, after) is None:
        kept = [stop for stop in of(session) if stop.until and stop.until >= first_barrier]
        session.stops = pack([*kept, Stop(after, reason)])


def end(session: Session, position: int) -> None:
    if session.stops:
        session.stops = pack([replace(stop, until=stop.until or position) for stop in of(session)])
