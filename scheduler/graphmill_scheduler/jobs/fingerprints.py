"""What a group's jobs were given, as hashes, so that its name never gives old results for new work.

They last as long as the records of those jobs, as a key does.
"""

from sqlalchemy import and_, or_, select

from graphmill_models import limits
from graphmill_models.api.fingerprints import mismatch, other_work, under
from graphmill_models.api.jobs import Item
from graphmill_models.options import JobOptions
from graphmill_models.sql.tables import FINGERPRINTS, JOBS, REVISIONS
from graphmill_scheduler.db.packing import pack, unpack
from graphmill_scheduler.db.rows import Graph, Group
from graphmill_scheduler.db.statements import Statement, given, param, reaching
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs import keys

_of_group = given(FINGERPRINTS.c.group_id)
_WITHIN = Statement(
    select(*FINGERPRINTS.c["place", "body"]).where(
        _of_group, FINGERPRINTS.c.place >= param("start"), FINGERPRINTS.c.place < param("stop")
    )
)
_OTHER_MODEL = Statement(
    select(FINGERPRINTS.c.job).where(_of_group, FINGERPRINTS.c.model != param("model")).limit(1)
)
_ROW_FROM = Statement(
    select(JOBS.c.id).where(reaching(JOBS.c.place, "place", given(JOBS.c.group_id)))
)
_other_writers = select(REVISIONS.c.id).where(
    given(REVISIONS.c.session),
    REVISIONS.c.name != param("graph"),
    or_(REVISIONS.c.writes, REVISIONS.c.writes.is_(None)),
)
_LATER_WRITE = Statement(
    select(JOBS.c.id)
    .where(
        given(JOBS.c.session),
        JOBS.c.id > param("after"),
        JOBS.c.status.not_in(["failed", "cancelled"]),
        or_(
            JOBS.c.kind.in_(["assign", "load", "restore"]),
            and_(JOBS.c.kind == "run", JOBS.c.revision.in_(_other_writers)),
        ),
    )
    .limit(1)
)


def record(
    tx: Transaction, group: Group, graph: Graph, items: list[Item], options: JobOptions, job: int
) -> None:
    """The items are the group's newest, and `job` was made from the last of them."""
    tx.put(
        FINGERPRINTS,
        job=job,
        group_id=group.id,
        place=group.submitted - 1,
        model=keys.model_of(tx, graph),
        body=pack(list(map(under(options), items))),
    )


def read(tx: Transaction, group: Group, places: range) -> list[bytes | None]:
    found: dict[int, bytes] = {}
    # A row is filed under its last place, which may lie up to a whole request beyond these.
    stop = places.stop + limits.JOBS_PER_REQUEST
    for last, body in tx.tuples(_WITHIN, group_id=group.id, start=places.start, stop=stop):
        stored = unpack(list[bytes], body)
        found.update(enumerate(stored, last + 1 - len(stored)))
    return [found.get(place) for place in places]


def check_items(
    tx: Transaction, group: Group, start: int, items: list[Item], options: JobOptions
) -> None:
    """These items are for places that are already filled."""
    fingerprint, places = under(options), range(start, start + len(items))
    for place, item, stored in zip(places, items, read(tx, group, places), strict=True):
        if stored is not None and stored != fingerprint(item):
            raise mismatch(group.name, place)


def check_model(tx: Transaction, group: Group, graph: Graph) -> None:
    if tx.value(_OTHER_MODEL, group_id=group.id, model=keys.model_of(tx, graph)):
        raise other_work(group.name, f"{graph.name!r} has since been replaced by another model")


def is_written_since(tx: Transaction, group: Group) -> bool:
    """Whether a write, other than by its own graph, was submitted after the group's last job."""
    last = tx.value(_ROW_FROM, group_id=group.id, place=group.submitted - 1)
    return bool(
        last and tx.value(_LATER_WRITE, session=group.session, graph=group.graph, after=last)
    )
