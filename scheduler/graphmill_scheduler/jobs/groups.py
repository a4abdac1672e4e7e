"""Named groups of jobs, filled in order, so that a client can leave and carry on later."""

from msgspec import Struct
from sqlalchemy import and_, select

from graphmill_models import limits
from graphmill_models.api.jobs import (
    Fingerprints,
    GroupInfo,
    GroupResults,
    Groups,
    ListGroups,
    OpenGroup,
    ReadGroup,
    Result,
    Submit,
)
from graphmill_models.errors import Conflict, NotFound
from graphmill_models.ids import check_name
from graphmill_models.jobs import Status
from graphmill_models.sql.tables import GROUPS, JOBS
from graphmill_scheduler.db.packing import pack, unpack
from graphmill_scheduler.db.rows import Graph, Group, Session
from graphmill_scheduler.db.statements import Query, given, param, reaching
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs import fingerprints, results, stretches
from graphmill_scheduler.sessions import sessions
from graphmill_scheduler.tenants import actors


class Placed(Struct, gc=False):
    id: int
    count: int
    place: int
    ended_at: float | None


IN_PLACES = and_(
    reaching(JOBS.c.place, "start", given(JOBS.c.group_id)), JOBS.c.place < param("stop")
)
"""Of the rows that have any job in those places."""

_PLACES = Query(Placed, select(JOBS).where(IN_PLACES).order_by(JOBS.c.place))
_PAGE = Query(
    Group,
    select(GROUPS)
    .where(given(GROUPS.c.session), GROUPS.c.name > param("after"))
    .order_by(GROUPS.c.name)
    .limit(param("limit")),
)


def find(tx: Transaction, tenant: str, session: str, name: str) -> Group:
    group = tx.named(Group, "session", sessions.find(tx, tenant, session).id, name)
    if group is None:
        raise NotFound(f"the session {session!r} has no group named {name!r}")
    return group


def in_places(tx: Transaction, group: Group, start: int, stop: int) -> list[Placed]:
    found = []
    for row in tx.select(_PLACES, group_id=group.id, start=start, stop=stop):
        numbers = range(row.id, row.id + row.count)[max(0, start - row.place) : stop - row.place]
        found += stretches.members(row, numbers)
    return found


def open(tx: Transaction, tenant: str, session: str, name: str, request: OpenGroup) -> GroupInfo:
    owner = sessions.find(tx, tenant, session)
    graph = sessions.find_graph(tx, owner, request.graph)
    group = tx.named(Group, "session", owner.id, check_name("group", name)) or tx.insert(
        Group(tx.next_serial(), owner.id, name, request.graph, pack(request.meta), actor=tx.actor)
    )
    info = _info(tx, group)
    if info.graph != request.graph:
        raise Conflict(f"the group {name!r} runs the graph {info.graph!r}; got {request.graph!r}")
    if request.meta and info.meta != request.meta:
        raise Conflict(f"the group {name!r} holds other work; delete it, or choose another name")
    fingerprints.check_model(tx, group, graph)
    return info


def claim(
    tx: Transaction, session: Session, graph: Graph, request: Submit
) -> tuple[Group, list[int]]:
    """Takes the request's places, and gives the jobs in those that were already filled."""
    group = find(tx, session.tenant, session.name or "", request.group or "")
    end = request.start + len(request.items)
    if group.graph != graph.name:
        raise Conflict(f"the group {group.name!r} runs {group.graph!r}; got {graph.name!r}")
    if request.start > group.submitted or (group.sealed and end > group.submitted):
        raise Conflict(
            f"the group {group.name!r} {'ended with' if group.sealed else 'has'} "
            f"{group.submitted} jobs, so it cannot take places {request.start} to {end - 1}"
        )
    known = [job.id for job in in_places(tx, group, request.start, end)]
    if len(known) < min(end, group.submitted) - request.start:
        raise results.expiry(f"the group {group.name!r}").exception()
    if known:
        repeated = request.items[: len(known)]
        fingerprints.check_items(tx, group, request.start, repeated, request.options)
    group.submitted = max(group.submitted, end)
    return group, known


def seal(tx: Transaction, tenant: str, session: str, name: str, size: int) -> GroupInfo:
    group = find(tx, tenant, session, name)
    if size != group.submitted:
        raise Conflict(f"the group {name!r} already has {group.submitted} jobs; got only {size}")
    group.sealed = True
    tx.effects.announced.add((tenant, session))
    return _info(tx, group)


def describe(tx: Transaction, tenant: str, session: str, name: str) -> GroupInfo:
    return _info(tx, find(tx, tenant, session, name))


def listing(tx: Transaction, tenant: str, session: str, request: ListGroups) -> Groups:
    owner = sessions.find(tx, tenant, session)
    found = tx.select(_PAGE, session=owner.id, after=request.after or "", limit=request.limit)
    page = [_info(tx, group) for group in found]
    return Groups(page, found[-1].name if len(found) == request.limit else None)


def read(tx: Transaction, tenant: str, session: str, name: str, request: ReadGroup) -> GroupResults:
    group = find(tx, tenant, session, name)
    places = range(request.start, min(request.start + request.limit, group.submitted))
    jobs = in_places(tx, group, places.start, places.stop)
    stop = next((job.place for job in jobs if job.ended_at is None), places.stop)
    numbers = {job.place: job.id for job in jobs if job.place < stop}
    fetched = dict(zip(numbers, results.of(tx, list(numbers.values())), strict=False))
    page = []
    for place in range(places.start, stop):
        if place in numbers and place not in fetched:
            break
        page.append(fetched.get(place) or _forgotten(place))
    return GroupResults(page, bool(group.sealed) and request.start + len(page) >= group.submitted)


def read_fingerprints(
    tx: Transaction, tenant: str, session: str, name: str, start: int
) -> Fingerprints:
    group = find(tx, tenant, session, name)
    places = range(start, min(start + limits.JOBS_PER_REQUEST, group.submitted))
    is_last_page = places.stop == group.submitted
    written_since = is_last_page and fingerprints.is_written_since(tx, group)
    return Fingerprints(fingerprints.read(tx, group, places), written_since)


def _forgotten(place: int) -> Result:
    return Result("", Status.FAILED, error=results.expiry(f"item {place}"))


def _info(tx: Transaction, group: Group) -> GroupInfo:
    meta = unpack(dict[str, str], group.meta)
    counts = (group.succeeded, group.failed, group.cancelled)
    facts = (group.name, group.graph, meta, group.submitted, bool(group.sealed))
    return GroupInfo(*facts, *counts, actors.describe(tx, group.actor))
