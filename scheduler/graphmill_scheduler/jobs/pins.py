"""The values that a write replaced, kept for the earlier readers that it overtook.

A job's id is its position, so no job's row records a pin. A job sees the first pin that lies after
it, or the session's present values if there is none.
"""

from msgspec import Struct

from graphmill_scheduler.db.packing import pack, unpack
from graphmill_scheduler.db.rows import Session, Task
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs import queues
from graphmill_scheduler.sessions import manifests, sessions


class Pin(Struct, frozen=True):
    """A session as it was just before a write. All of it is saved, so it has no log."""

    before: int
    """That write's position."""
    manifest: int
    version: int
    last_write: int


def of(session: Session) -> list[Pin]:
    """The oldest first."""
    return unpack(list[Pin], session.pins) if session.pins else []


def seen_by(session: Session, job: int) -> Pin | None:
    return next((pin for pin in of(session) if job < pin.before), None)


def span(session: Session, job: int) -> tuple[int, int]:
    """The positions between which jobs see the same values as this one, and may share its task."""
    writes = [pin.before for pin in of(session)]
    return (
        max((write for write in writes if write < job), default=0),
        min((write for write in writes if write > job), default=queues.NEVER),
    )


def keep(tx: Transaction, session: Session, write: int) -> None:
    """Pins the values that a write is about to replace, if an earlier job still needs them."""
    if _is_needed(tx, session, span(session, write)[0], write):
        assert not session.unsaved, "a write overtook the readers of unsaved values"
        manifest = manifests.store(tx, session, manifests.current(tx, session))
        pin = Pin(write, manifest, session.version, session.last_write)
        session.pins = pack([*of(session), pin])


def release(tx: Transaction, session: Session) -> None:
    """Drops the pins whose readers have all ended."""
    if not session.pins:
        return
    kept: list[Pin] = []
    for pin in of(session):
        if _is_needed(tx, session, kept[-1].before if kept else 0, pin.before):
            kept.append(pin)
        else:
            manifests.drop(tx, [pin.manifest])
    session.pins = pack(kept) if kept else None
    if not kept:
        sessions.nudge_residents(tx, session)


def _is_needed(tx: Transaction, session: Session, after: int, before: int) -> bool:
    """Tasks count, not running jobs: a cancelled reader may still be on its worker."""
    leased = (job for task in tx.owned(Task, "session", session.id) for job in task.numbers[:1])
    return (
        any(after < job < before for job in leased)
        or bool(queues.readers(tx, session, before, 1, after))
        or queues.any_blocked(tx, session, after, before)
    )
