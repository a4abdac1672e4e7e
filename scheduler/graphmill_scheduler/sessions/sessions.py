"""Opening, describing and deleting sessions."""

from typing import Any

from graphmill_models import options
from graphmill_models.api.sessions import ListSessions, OpenSession, SessionInfo, Sessions
from graphmill_models.errors import Conflict, NotFound
from graphmill_models.ids import check_name
from graphmill_models.jobs import Dump, parse_steps
from graphmill_models.options import SessionOptions
from graphmill_scheduler.db.rows import Graph, Session, Task
from graphmill_scheduler.db.transactions import Transaction, pack, unpack
from graphmill_scheduler.policy import globs
from graphmill_scheduler.sessions import definitions
from graphmill_scheduler.tenants import tenants


def find(tx: Transaction, tenant: str, name: str) -> Session:
    if (session := tx.named(Session, "tenant", tenant, name)) is None:
        raise NotFound(f"no session is named {name!r}")
    return session


def find_open(tx: Transaction, tenant: str, name: str) -> Session:
    session = find(tx, tenant, name)
    if session.state != "open":
        raise Conflict(f"the session {name!r} is closed; reopen it with client.session({name!r})")
    return session


def find_graph(tx: Transaction, session: Session, name: str) -> Graph:
    if (graph := tx.named(Graph, "session", session.id, name)) is None:
        raise NotFound(f"the session {session.name!r} has no graph named {name!r}")
    return graph


def own_options(session: Session) -> SessionOptions:
    return unpack(SessionOptions, session.options)


def setting(session: Session, name: str) -> Any:
    value = getattr(own_options(session), name)
    return getattr(options.DEFAULTS, name) if value is None else value


def create(tx: Transaction, tenant: str, name: str, given: SessionOptions) -> Session:
    tenants.ensure(tx, tenant)
    check_name("session", name)
    return tx.insert(Session(tx.next_serial(), tenant, name, pack(given), tx.now))


def open(tx: Transaction, tenant: str, name: str, request: OpenSession) -> SessionInfo:
    if request.create and tx.named(Session, "tenant", tenant, name) is None:
        create(tx, tenant, name, request.options)
    session = find(tx, tenant, name)
    for option, value in request.options.given().items():
        if value != (stored := setting(session, option)):
            raise Conflict(f"the session {name!r} has {option}={stored!r}; got {value!r}")
    session.state = "open"
    return _info(tx, session)


def describe(tx: Transaction, tenant: str, name: str) -> SessionInfo:
    return _info(tx, find(tx, tenant, name))


def listing(tx: Transaction, tenant: str, request: ListSessions) -> Sessions:
    where = "tenant = ? AND name > ? ORDER BY name LIMIT ?"
    found = tx.select(Session, where, tenant, request.after or "", request.limit)
    page = [_info(tx, session) for session in found]
    return Sessions(page, page[-1].name if len(page) == request.limit else None)


def pause(tx: Transaction, tenant: str, name: str, paused: bool) -> SessionInfo:
    session = find(tx, tenant, name)
    session.paused = paused
    tx.stirred.add(session.id)
    return _info(tx, session)


def delete(tx: Transaction, tenant: str, name: str) -> None:
    """It is gone at once for everyone. A sweep removes its data a little at a time."""
    if (session := tx.named(Session, "tenant", tenant, name)) is None:
        return
    tenants.ensure(tx, tenant).waiting -= session.queued
    session.state, session.name = "deleted", None
    session.queued = session.running = session.unsaved = 0
    session.demand = session.home = session.unsaved_since = None
    tx.renamed()
    for task in tx.select(Task, "session = ?", session.id):
        tx.effects.nudged.add(task.worker)
        tx.delete(task)
    tx.effects.forgot = True
    nudge_residents(tx, session)


def nudge_residents(tx: Transaction, session: Session) -> None:
    """Has the workers that hold any of the session ask what they may release."""
    sql = "SELECT worker FROM residents WHERE session = ?"
    tx.effects.nudged.update(tx.column(sql, session.id))


def set_dump(tx: Transaction, tenant: str, name: str, dump: Dump | None) -> None:
    session = find(tx, tenant, name)
    if dump is not None:
        _check_dump(tx, session, dump)
    session.dump = None if dump is None else pack(dump)


def _check_dump(tx: Transaction, session: Session, dump: Dump) -> None:
    if dump.steps is not None:
        parse_steps(dump.steps)
    graphs = [find_graph(tx, session, graph) for graph in dump.graphs or ()]
    if dump.layers:
        graphs = graphs or tx.select(Graph, "session = ?", session.id)
        layers = {name for g in graphs for name in definitions.of(tx, g.revision).upload.layers}
        globs.select("layers", dump.layers, {name: [name] for name in sorted(layers)})


def open_stream(tx: Transaction, tenant: str, name: str, stream: str) -> None:
    tx.run(
        "INSERT INTO streams (session, name) VALUES (?, ?) ON CONFLICT DO NOTHING",
        find_open(tx, tenant, name).id,
        check_name("stream", stream),
    )


def close_stream(tx: Transaction, tenant: str, name: str, stream: str) -> None:
    session = find(tx, tenant, name)
    tx.run("DELETE FROM streams WHERE session = ? AND name = ?", session.id, stream)
    nudge_residents(tx, session)


def has_stream(tx: Transaction, session: int, stream: str) -> bool:
    sql = "SELECT 1 FROM streams WHERE session = ? AND name = ?"
    return tx.value(sql, session, stream) is not None


def _first_builds(tx: Transaction, session: Session) -> tuple[int, int]:
    """How many are queued, and how many running. They are jobs that no user sees."""
    if not session.queued and not session.running:
        return 0, 0
    tx.flush()
    both = tx.value("SELECT count(*) FROM revisions WHERE session = ? AND building", session.id)
    sql = "SELECT count(*) FROM tasks WHERE session = ? AND kind = 'build' AND barrier"
    running = tx.value(sql, session.id)
    return both - running, running


def _info(tx: Transaction, session: Session) -> SessionInfo:
    assert session.name is not None
    assert session.state != "deleted"
    builds_queued, builds_running = _first_builds(tx, session)
    return SessionInfo(
        name=session.name,
        tenant=session.tenant,
        state=session.state,
        paused=bool(session.paused),
        options=own_options(session),
        created_at=session.created_at,
        queued=session.queued - builds_queued,
        running=session.running - builds_running,
        version=session.version,
        unsaved=session.unsaved,
        home=session.home,
        drift=session.drift,
        broken=session.broken,
        dump=unpack(Dump, session.dump) if session.dump else None,
    )
