"""Accepting the jobs that run on a worker: runs, builds and single ops."""

from msgspec.structs import replace
from sqlalchemy import select

from graphmill_models import options
from graphmill_models.api.jobs import Item, Retry, Submit, SubmitBuild, SubmitOp
from graphmill_models.api.protocol import Registration, Work
from graphmill_models.errors import Conflict, InvalidInput
from graphmill_models.graph import operators
from graphmill_models.ids import job_id
from graphmill_models.options import JobOptions
from graphmill_models.sql.tables import JOBS, WORKERS
from graphmill_scheduler.db.packing import pack, unpack, unpack_tags
from graphmill_scheduler.db.rows import Graph, Job, Revision, Session
from graphmill_scheduler.db.statements import Statement
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs import (
    fingerprints,
    groups,
    keys,
    results,
    transitions,
)
from graphmill_scheduler.jobs.bodies import INPUTS
from graphmill_scheduler.jobs.intake import Intake, build_first
from graphmill_scheduler.jobs.stretches import NAMED
from graphmill_scheduler.jobs.transitions import JobTemplate, NewJob
from graphmill_scheduler.sessions import definitions, sessions

_REGISTRATIONS = Statement(select(*WORKERS.c["tenant", "registration"]))
_AS_SUBMITTED = Statement(select(*JOBS.c["tags", "keep_for", "note"]).where(NAMED))


def submit(tx: Transaction, tenant: str, name: str, graph_name: str, request: Submit) -> list[str]:
    def accept() -> list[int]:
        session = sessions.find_open(tx, tenant, name)
        graph = sessions.find_graph(tx, session, graph_name)
        if request.group:
            return _add_to_group(tx, session, graph, request)
        intake = Intake(tx, session, graph, request.options, request.invalid == "fail")
        return intake.accept(request.items, last=True, count=request.count)

    content = (graph_name, request.options, request.items)
    key = None if request.group else request.key
    return keys.once(tx, sessions.find(tx, tenant, name), key, content, accept)


def submit_singles(
    tx: Transaction, tenant: str, name: str, graph_name: str, requests: list[Submit]
) -> list[list[str]]:
    """One token's requests of one item each, alike but for their keys, share a stretch."""
    session, first = sessions.find(tx, tenant, name), requests[0]
    known = {
        at: keys.Key(session, "request", request.key, (graph_name, request.options, request.items))
        for at, request in enumerate(requests)
        if request.key
    }
    if len({key.name for key in known.values()}) < len(known):
        # No caller sees this: the commit then takes each alone, and the second finds the first.
        raise Conflict("a request came twice at once")
    numbers = {at: found for at, key in known.items() if (found := key.recall(tx))}
    if new := [at for at in range(len(requests)) if at not in numbers]:
        graph = sessions.find_graph(tx, sessions.find_open(tx, tenant, name), graph_name)
        intake = Intake(tx, session, graph, first.options, first.invalid == "fail")
        made = intake.accept([requests[at].items[0] for at in new], last=True)
        for at, number in zip(new, made, strict=True):
            numbers[at] = [number]
            if at in known:
                known[at].remember(tx, [number])
    return [list(map(job_id, numbers[at])) for at in range(len(requests))]


def _add_to_group(tx: Transaction, session: Session, graph: Graph, request: Submit) -> list[int]:
    if any(item.key for item in request.items):
        raise InvalidInput("a group's jobs take no key: their place in the group is one")
    group, known = groups.claim(tx, session, graph, request)
    if not (items := request.items[len(known) :]):
        return known
    intake = Intake(tx, session, graph, request.options, request.invalid == "fail")
    numbers = intake.accept(items, group.id, first=request.start + len(known), last=True)
    fingerprints.record(tx, group, graph, items, request.options, numbers[-1])
    return known + numbers


def op(tx: Transaction, tenant: str, name: str, request: SubmitOp) -> list[str]:
    def accept() -> list[int]:
        called = request.call.op
        custom = custom_operators(tx, tenant)
        if not any(operators.is_allowed(n, custom) for n in (called, f"aten.{called}")):
            raise InvalidInput(
                f"{called!r} is not an allowed operator; expected a name such as 'matmul' or "
                "'aten.sum.dim_IntList'"
            )
        session = sessions.find_open(tx, tenant, name)
        return Intake(tx, session, request.call, request.options).accept([request.item])

    content = (request.call, request.options, request.item)
    return keys.once(tx, sessions.find(tx, tenant, name), request.key, content, accept)


def custom_operators(tx: Transaction, tenant: str) -> set[str]:
    """Those that some live worker allows, other than one that is dedicated to another tenant."""
    hellos = [hello for owner, hello in tx.tuples(_REGISTRATIONS) if owner in (None, tenant)]
    return {name for hello in hellos for name in unpack(Registration, hello).operators}


def build(tx: Transaction, tenant: str, name: str, graph: str, request: SubmitBuild) -> list[str]:
    def accept() -> list[int]:
        session = sessions.find_open(tx, tenant, name)
        revision = tx.need(Revision, sessions.find_graph(tx, session, graph).revision)
        definition = definitions.of(tx, revision.id)
        if request.inputs is not None:
            definition.upload.signature.check(request.inputs)
        chosen = options.resolve(JobOptions(), definition.options)
        build_first(tx, session, revision, chosen)
        number = tx.next_serial()
        job = NewJob(number, pack(Work(number, specs=request.inputs)))
        transitions.admit(tx, session, JobTemplate("build", chosen, revision.id), [job])
        return [number]

    content = ("build", graph, request.inputs)
    return keys.once(tx, sessions.find(tx, tenant, name), request.key, content, accept)


def retry(tx: Transaction, tenant: str, request: Retry) -> list[str]:
    """Each becomes a new job, on its graph as that is now."""

    def accept() -> list[int]:
        transitions.check_room(tx, tenant, len(request.ids))
        return [_again(tx, results.find(tx, tenant, public_id)) for public_id in request.ids]

    session = tx.need(Session, results.find(tx, tenant, request.ids[0]).session)
    return keys.once(tx, session, request.key, request.ids, accept)


def _again(tx: Transaction, job: Job) -> int:
    if job.kind not in ("run", "op") or job.status not in ("failed", "cancelled"):
        raise Conflict(
            f"only a failed or cancelled run or op can be retried; {job_id(job.id)} is a "
            f"{job.kind} that is {job.status}"
        )
    if (work := INPUTS.read(tx, [job.id]).get(job.id)) is None:
        raise Conflict(f"the inputs of job {job_id(job.id)} are not kept; submit it again")
    owner = tx.need(Session, job.session)
    session = sessions.find_open(tx, owner.tenant, owner.name or "")
    [(tags, keep_for, note)] = tx.tuples(_AS_SUBMITTED, ids=[job.id])
    chosen = JobOptions(
        priority=job.priority,
        tags=unpack_tags(tags),
        keep_for=keep_for,
        time_limit=work.time_limit,
        profile=work.profile,
        params=work.params or None,
    )
    target = work.call or sessions.find_graph(tx, session, tx.need(Revision, job.revision).name)
    inputs = {name: replace(tensor, origin=None) for name, tensor in work.inputs.items()}
    item = Item({**inputs}, seed=work.seed, lr=work.lr, note=note or b"", flush=work.flush)
    return Intake(tx, session, target, chosen).accept([item])[0]
