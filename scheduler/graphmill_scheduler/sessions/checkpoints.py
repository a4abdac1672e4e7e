"""The log of unsaved writes, and the checkpoints that cut it short."""

from msgspec.structs import asdict
from sqlalchemy import select

from graphmill_models.api.protocol import LoggedWrite, Save
from graphmill_models.api.variables import (
    CheckpointInfo,
    Checkpoints,
    ChooseVariables,
    Details,
    Metrics,
    Values,
)
from graphmill_models.errors import InvalidInput
from graphmill_models.sql.tables import LOG, MANIFESTS, SESSIONS
from graphmill_scheduler.db.packing import pack, storable, unpack
from graphmill_scheduler.db.rows import Session, Worker
from graphmill_scheduler.db.statements import Query, Statement, given, param
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.sessions import definitions, events, manifests, sessions, variables
from graphmill_scheduler.sessions.manifests import Manifest, Remarks
from graphmill_scheduler.tenants import actors, blobs, inline

AUTOMATIC_KEPT = 3
REPLAY_ATTEMPTS = 3

_LOG = Statement(select(LOG.c.body).where(given(LOG.c.session)).order_by(LOG.c.job))
_STEPS_AFTER = Statement(select(LOG.c.steps).where(given(LOG.c.session, LOG.c.job)))
_LOGGED_REVISIONS = Statement(select(LOG.c.revision).where(given(LOG.c.session)).distinct())
_TRUNCATE = inline.dropping(LOG, given(LOG.c.session), LOG.c.job <= param("write_id"))
_OVERDUE = Query(
    Session,
    select(SESSIONS)
    .where(SESSIONS.c.unsaved_since < param("since"), ~SESSIONS.c.save_due)
    .limit(256),
)
_AUTOMATIC = Statement(
    select(MANIFESTS.c.id)
    .where(given(MANIFESTS.c.session), MANIFESTS.c.automatic)
    .order_by(MANIFESTS.c.id.desc())
)
_CHECKPOINTS = Statement(
    select(*MANIFESTS.c["name", "version", "automatic", "created_at", "size", "remarks", "actor"])
    .where(given(MANIFESTS.c.session), MANIFESTS.c.name.is_not(None))
    .order_by(MANIFESTS.c.id)
)


def append(tx: Transaction, session: Session, entry: LoggedWrite) -> None:
    """A writer has succeeded, and is now the session's last write."""
    number, body = tx.next_serial(), pack(entry)
    inline.charge(tx, session.tenant, len(body))
    is_step = definitions.of(tx, entry.revision).training and not entry.work.flush
    if is_step and session.steps is not None:
        session.steps += 1
    write = {"job": entry.work.id, "revision": entry.revision, "steps": session.steps}
    tx.put(LOG, id=number, session=session.id, body=body, **write)
    blobs.keep(tx, session.tenant, number, entry.work.inputs.values())
    session.version += 1
    session.unsaved += 1
    session.last_write = entry.work.id
    session.unsaved_since = session.unsaved_since or tx.now


def log(tx: Transaction, session: Session) -> list[LoggedWrite]:
    bodies = tx.column(_LOG, session=session.id)
    return [unpack(LoggedWrite, body) for body in bodies]


def replay_memory(tx: Transaction, session: Session) -> int:
    """The least that a worker must hold to take over the session's unsaved writes."""
    if session.home or not session.unsaved:
        return 0
    revisions = tx.column(_LOGGED_REVISIONS, session=session.id)
    return max((definitions.of(tx, revision).memory for revision in revisions), default=0)


def mark_overdue(tx: Transaction, seconds: float) -> None:
    """Asks for a checkpoint of each session that has had an unsaved write for so long."""
    for session in tx.select(_OVERDUE, since=tx.now - seconds):
        session.save_due = True
        tx.changed_sessions.add(session.id)


def truncate(tx: Transaction, session: Session, write_id: int) -> None:
    dropped = inline.drop(tx, _TRUNCATE, session=session.id, write_id=write_id)
    blobs.release(tx, dropped)
    session.saved_write = write_id
    session.unsaved -= len(dropped)
    session.unsaved_since = tx.now if session.unsaved else None
    session.save_due = False


def save(tx: Transaction, worker: str, message: Save) -> bool:
    """Accepts a checkpoint only from the session's home, and only at a committed write."""
    session = tx.get(Session, message.session)
    if session is None or session.state == "deleted":
        return False
    dedicated_to = holder.tenant if (holder := tx.get(Worker, worker)) else None
    if dedicated_to not in (None, session.tenant):
        return False
    if message.saved_write_id == session.saved_write:
        return True
    logged = tx.column(_STEPS_AFTER, session=session.id, job=message.saved_write_id)
    if session.home != worker or not logged:
        return False
    blobs.require(tx, session.tenant, Manifest(message.variables, message.trainers).blobs())
    old = manifests.current(tx, session)
    if dedicated_to:
        _check_shapes(message, old)
    new = Manifest(old.variables | message.variables, old.trainers | message.trainers)
    truncate(tx, session, message.saved_write_id)
    [session.saved_steps] = logged
    manifests.install(tx, session, new)
    keep_automatic(tx, session, new)
    tx.changed_sessions.add(session.id)
    return True


def _check_shapes(message: Save, old: Manifest) -> None:
    """A tenant's own worker may send anything, and a shared one may be the next to load it."""
    for name, value in message.variables.items():
        if name not in old.variables or value.shape != old.variables[name].shape:
            raise InvalidInput(f"the session has no variable {name!r} of that shape")


def keep(
    tx: Transaction,
    session: Session,
    manifest: Manifest,
    name: str,
    metrics: Metrics | None = None,
    notes: str = "",
    automatic: bool = False,
) -> None:
    remarks = Remarks(session.saved_steps, metrics or {}, notes)
    manifests.store(tx, session, manifest, name, automatic, remarks)
    details = Details(tx.now, trained=remarks.step)
    events.record(tx, session, "save", name, session.saved_version, {}, details)


def keep_automatic(tx: Transaction, session: Session, manifest: Manifest) -> str:
    name = f"auto-{session.saved_version}"
    if manifests.number_of(tx, session, name) is None:
        keep(tx, session, manifest, name, automatic=True)
        manifests.drop(tx, tx.column(_AUTOMATIC, session=session.id)[AUTOMATIC_KEPT:])
    return name


def replay_failed(tx: Transaction, session: Session, reason: str) -> None:
    """Another worker may try. After a few attempts, only a restore helps."""
    session.replay_failures += 1
    session.home = None
    if session.replay_failures >= REPLAY_ATTEMPTS and not session.broken:
        name = keep_automatic(tx, session, manifests.current(tx, session))
        session.broken = storable(
            f"the session's state could not be rebuilt in {REPLAY_ATTEMPTS} attempts: {reason}. "
            f"Restore a checkpoint, such as {name!r}"
        )


def listing(tx: Transaction, tenant: str, name: str) -> Checkpoints:
    rows = tx.tuples(_CHECKPOINTS, session=sessions.find(tx, tenant, name).id)
    found = []
    for checkpoint, version, automatic, created_at, size, stored, actor in rows:
        facts = (checkpoint, version, bool(automatic), created_at, size)
        remarks = asdict(manifests.read_remarks(stored))
        found.append(CheckpointInfo(name, *facts, **remarks, created_by=actors.describe(tx, actor)))
    return Checkpoints(found)


def values(tx: Transaction, tenant: str, name: str, checkpoint: str) -> Values:
    session = sessions.find(tx, tenant, name)
    saved = manifests.named(tx, session, checkpoint).variables
    known = variables.public(tx, session)
    return Values({name: saved[v.name] for name, v in known.items() if v.name in saved})


def state_dict(
    tx: Transaction, tenant: str, name: str, checkpoint: str, chosen: ChooseVariables
) -> Values:
    """Without the variables that were added after it."""
    session = sessions.find(tx, tenant, name)
    saved = manifests.named(tx, session, checkpoint).variables
    names = variables.state_dict(tx, session, chosen.names, chosen.graph)
    return Values({own: saved[variable] for own, variable in names.items() if variable in saved})
