"""Finding, opening and describing sessions, and their dumps and streams."""

from typing import Any

from sqlalchemy import delete, select

from graphmill_models import options
from graphmill_models.api.sessions import ListSessions, OpenSession, SessionInfo, Sessions
from graphmill_models.errors import Conflict, NotFound, Unavailable
from graphmill_models.ids import check_name
from graphmill_models.jobs import Dump, parse_steps
from graphmill_models.options import SessionOptions
from graphmill_models.sql.tables import (
    GRAPHS,
    RESIDENTS,
    SESSIONS,
    STREAMS,
)
from graphmill_scheduler.db.packing import pack, unpack
from graphmill_scheduler.db.rows import Graph, Session
from graphmill_scheduler.db.statements import (
    Query,
    Statement,
    given,
    insert_if_absent,
    param,
)
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.policy import globs
from graphmill_scheduler.sessions import definitions, stops
from graphmill_scheduler.tenants import actors, audit, first_builds, tenants

_PAGE = Query(
    Session,
    select(SESSIONS)
    .where(given(SESSIONS.c.tenant), SESSIONS.c.name > param("after"))
    .order_by(SESSIONS.c.name)
    .limit(param("limit")),
)
_GRAPHS = Query(Graph, select(GRAPHS).where(given(GRAPHS.c.session)).order_by(GRAPHS.c.name))
_RESIDENT_ON = Statement(select(RESIDENTS.c.worker).where(given(RESIDENTS.c.session)))

_stream = given(STREAMS.c.session, STREAMS.c.name)
_STREAM = Statement(select(STREAMS.c.name).where(_stream))
_OPEN_STREAM = insert_if_absent(STREAMS)
_CLOSE_STREAM = Statement(delete(STREAMS).where(_stream))


def find(tx: Transaction, tenant: str, name: str) -> Session:
    if (session := tx.named(Session, "tenant", tenant, name)) is None:
        raise NotFound(f"no session is named {name!r}")
    return session


def find_open(tx: Transaction, tenant: str, name: str) -> Session:
    session = find(tx, tenant, name)
    if session.state != "open":
        raise Conflict(f"the session {name!r} is closed; reopen it with client.session({name!r})")
    return session


def check_no_draft_is_arriving(session: Session) -> None:
    """The rest of an accepted draft needs the graph, the stream and the session as they are."""
    if session.reserved:
        raise Unavailable(
            f"the session {session.name!r} is taking in a long list of jobs; try again in a moment"
        )


def find_graph(tx: Transaction, session: Session, name: str) -> Graph:
    if (graph := tx.named(Graph, "session", session.id, name)) is None:
        raise NotFound(f"the session {session.name!r} has no graph named {name!r}")
    return graph


def graphs_of(tx: Transaction, session: Session) -> list[Graph]:
    return tx.select(_GRAPHS, session=session.id)


def own_options(session: Session) -> SessionOptions:
    return unpack(SessionOptions, session.options)


def setting(session: Session, name: str) -> Any:
    value = getattr(own_options(session), name)
    return getattr(options.DEFAULTS, name) if value is None else value


def create(tx: Transaction, tenant: str, name: str, chosen: SessionOptions) -> Session:
    tenants.ensure(tx, tenant)
    check_name("session", name)
    return tx.insert(Session(tx.next_serial(), tenant, name, pack(chosen), tx.now, actor=tx.actor))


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
    found = tx.select(_PAGE, tenant=tenant, after=request.after or "", limit=request.limit)
    page = [_info(tx, session) for session in found]
    return Sessions(page, page[-1].name if len(page) == request.limit else None)


def pause(tx: Transaction, tenant: str, name: str, paused: bool) -> SessionInfo:
    session = find(tx, tenant, name)
    if paused != session.paused or (not paused and stops.reason_now(session)):
        audit.record(tx, tenant, "session.pause" if paused else "session.resume", name)
    session.paused = paused
    if not paused and session.state == "open":  # A closed one takes no steps, and keeps its reason.
        stops.end(session, tx.serial)
    tx.changed_sessions.add(session.id)
    return _info(tx, session)


def nudge_residents(tx: Transaction, session: Session) -> None:
    """Has the workers that hold any of the session ask what they may release."""
    tx.effects.nudged.update(tx.column(_RESIDENT_ON, session=session.id))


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
        graphs = graphs or graphs_of(tx, session)
        layers = {name for g in graphs for name in definitions.of(tx, g.revision).upload.layers}
        globs.select("layers", dump.layers, {name: [name] for name in sorted(layers)})


def open_stream(tx: Transaction, tenant: str, name: str, stream: str) -> None:
    session = find_open(tx, tenant, name)
    tx.run(_OPEN_STREAM, session=session.id, name=check_name("stream", stream))


def close_stream(tx: Transaction, tenant: str, name: str, stream: str) -> None:
    session = find(tx, tenant, name)
    check_no_draft_is_arriving(session)
    tx.run(_CLOSE_STREAM, session=session.id, name=stream)
    nudge_residents(tx, session)


def has_stream(tx: Transaction, session: int, stream: str) -> bool:
    return tx.value(_STREAM, session=session, name=stream) is not None


def _info(tx: Transaction, session: Session) -> SessionInfo:
    assert session.name is not None
    assert session.state != "deleted"
    builds_queued, builds_running = first_builds.of_session(tx, session)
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
        stopped=stops.reason_now(session),
        steps=session.steps,
        created_by=actors.describe(tx, session.actor),
    )
