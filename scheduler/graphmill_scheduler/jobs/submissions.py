"""Accepting the jobs that run on a worker: runs, builds and single ops."""

from typing import cast

from msgspec.structs import replace
from sqlalchemy import select

from graphmill_models import options
from graphmill_models.api.jobs import Item, Retry, Submit, SubmitBuild, SubmitOp
from graphmill_models.api.protocol import Registration, Work
from graphmill_models.errors import Conflict, InvalidInput, NotFound
from graphmill_models.graph import operators
from graphmill_models.ids import job_id
from graphmill_models.items.forms import form_of
from graphmill_models.jobs import Call, Dump, parse_steps
from graphmill_models.options import JobOptions
from graphmill_models.sql.tables import JOBS, WORKERS
from graphmill_models.tensors import Output, Tensor, Tensors, blob_sizes
from graphmill_scheduler.db.packing import pack, unpack, unpack_tags
from graphmill_scheduler.db.rows import Ending, Graph, Job, Revision, Session
from graphmill_scheduler.db.statements import Statement, given
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs import (
    chains,
    endings,
    fingerprints,
    groups,
    keys,
    priorities,
    results,
    transitions,
)
from graphmill_scheduler.jobs.transitions import JobTemplate, NewJob
from graphmill_scheduler.policy import items as raw_items
from graphmill_scheduler.policy.inputs import InputChecker, JobSize
from graphmill_scheduler.sessions import definitions, sessions
from graphmill_scheduler.tenants import blobs

_REGISTRATIONS = Statement(select(*WORKERS.c["tenant", "registration"]))
_AS_SUBMITTED = Statement(select(*JOBS.c["tags", "keep_for", "note"]).where(given(JOBS.c.id)))


def submit(tx: Transaction, tenant: str, name: str, graph_name: str, request: Submit) -> list[str]:
    def accept() -> list[int]:
        session = sessions.find_open(tx, tenant, name)
        graph = sessions.find_graph(tx, session, graph_name)
        if request.group:
            return _add_to_group(tx, session, graph, request)
        intake = Intake(tx, session, graph, request.options, request.invalid == "fail")
        return intake.accept(request.items, last=True)

    content = (graph_name, request.options, request.items)
    key = None if request.group else request.key
    return keys.once(tx, sessions.find(tx, tenant, name), key, content, accept)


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
        _build_first(tx, session, revision, chosen)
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
    if (work := results.works(tx, [job.id]).get(job.id)) is None:
        raise Conflict(f"the inputs of job {job_id(job.id)} are not kept; submit it again")
    owner = tx.need(Session, job.session)
    session = sessions.find_open(tx, owner.tenant, owner.name or "")
    [(tags, keep_for, note)] = tx.tuples(_AS_SUBMITTED, id=job.id)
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
    item = Item({**inputs}, seed=work.seed, lr=work.lr, note=note or b"")
    return Intake(tx, session, target, chosen).accept([item])[0]


def _build_first(tx: Transaction, session: Session, revision: Revision, chosen: JobOptions) -> None:
    """Nobody knows whether a graph writes until it is built, so its first build is a barrier."""
    if revision.writes is None and not revision.building:
        revision.building = True
        urgency = options.resolve(JobOptions(priority=chosen.priority), options.DEFAULTS)
        number = tx.next_serial()
        template = JobTemplate("build", urgency, revision.id, barrier=True, internal=True)
        transitions.admit(tx, session, template, [NewJob(number, pack(Work(number)))])


class Intake:
    """Turns the items of one request into jobs of one graph, or into a single op."""

    def __init__(
        self,
        tx: Transaction,
        session: Session,
        target: Graph | Call,
        asked: JobOptions,
        lenient: bool = False,
        reserved: bool = False,
    ) -> None:
        """With `reserved` it is too late to refuse an item, so a wrong one becomes a failed job."""
        self._reserved, lenient = reserved, lenient or reserved
        self._tx, self._session, self._asked, self._lenient = tx, session, asked, lenient
        self._graph = target if isinstance(target, Graph) else None
        self._call = target if isinstance(target, Call) else None
        self._definition = definition = (
            definitions.of(tx, self._graph.revision) if self._graph else None
        )
        above = definition.options if definition else sessions.own_options(session)
        self._options, self._checker = tx.shared(
            (self._graph.revision if self._graph else session.id, pack(asked)),
            lambda: (options.resolve(asked, above, options.DEFAULTS), InputChecker(definition)),
        )
        self._params = raw_items.check_params(definition, asked.params)
        self._trains = bool(definition and definition.training)
        self._dump, self._dumped_steps = self._dump_rule()
        self._refused: dict[int, str] = {}
        self._needs: dict[int, dict[str, tuple[Job, str]]] = {}

    def accept(
        self, items: list[Item], group: int | None = None, first: int = 0, last: bool = False
    ) -> list[int]:
        """`first` is the index of the first item in its whole list, or its place in the group.

        With `last`, nothing after these items can refuse the request.
        """
        tx, stream = self._tx, self._options.stream
        self.check_stream()
        revision = tx.need(Revision, self._graph.revision) if self._graph else None
        if revision:
            _build_first(tx, self._session, revision, self._options)
        behind = stream is not None and chains.stream_is_busy(tx, self._session.id, stream)

        numbers, jobs = [], []
        numbered = zip(items, tx.serials(len(items)), strict=True)
        for index, (item, number) in enumerate(numbered, first):
            if item.key and (known := self._recall(item, number)):
                numbers.append(known)
                continue
            job = self._job(item, number, index if first + len(items) > 1 else None)
            job.place = index if group else None
            job.behind, behind = behind, stream is not None
            numbers.append(number)
            jobs.append(job)

        writes = bool(revision and revision.writes)
        kind, revision_id = ("run", revision.id) if revision else ("op", None)
        template = JobTemplate(
            kind, self._options, revision_id, writes, group=group, reserved=self._reserved
        )
        if not self._reserved:
            transitions.check_room(
                tx, self._session.tenant, len(jobs), transitions.inline_size(jobs)
            )
        if last:
            tx.past_refusing()
        transitions.admit(tx, self._session, template, jobs)
        self._end_or_link(jobs)
        return numbers

    def check_stream(self) -> None:
        stream = self._options.stream
        if stream and not sessions.has_stream(self._tx, self._session.id, stream):
            raise NotFound(f"the session has no open stream {stream!r}; use session.stream()")

    def _recall(self, item: Item, number: int) -> int | None:
        target = self._graph.name if self._graph else self._call
        model = keys.model_of(self._tx, self._graph) if self._graph else ""
        bare = replace(item, codec=None)
        key = keys.Key(self._session, "job", item.key or "", (target, self._asked, bare), model)
        try:
            if known := key.recall(self._tx):
                return known[0]
        except Conflict as error:
            if not self._reserved:
                raise
            self._refused[number] = str(error)
            return None
        key.remember(self._tx, [number])
        return None

    def _job(self, item: Item, number: int, index: int | None) -> NewJob:
        step, note = self._next_step(), item.note or None
        if item.error is not None:
            self._refused[number] = item.error
        if number in self._refused:
            return NewJob(number, None, note=note)
        try:
            raw_size = self._check_raw(item)
            inputs, size = self._inputs(item, number, raw_size is not None)
            if not self._trains and (item.lr is not None or self._asked.lr is not None):
                raise InvalidInput("lr is for training, and this job has no optimizer")
        except (InvalidInput, NotFound) as error:
            if not self._lenient:
                raise type(error)(error if index is None else f"item {index}: {error}") from None
            self._needs.pop(number, None)
            self._refused[number] = str(error)
            return NewJob(number, None, note=note)
        chosen = self._options
        work = Work(
            number,
            inputs,
            seed=chosen.seed if item.seed is None else item.seed,
            lr=chosen.lr if item.lr is None else item.lr,
            time_limit=chosen.time_limit,
            stream=chosen.stream,
            profile=bool(chosen.profile),
            dump=self._dump if self._dump and any(step in r for r in self._dumped_steps) else None,
            call=self._call,
            params=None if raw_size is None else chosen.params or {},
        )
        return NewJob(
            number, pack(work), raw_size or size, note, needs=len(item.inputs) - len(inputs)
        )

    def _check_raw(self, item: Item) -> JobSize | None:
        """The size of a raw item, or None for tensors."""
        if item.item is not None:
            raise InvalidInput("only a graph's jobs take an item; give inputs")
        if form := form_of(item.inputs):
            return raw_items.measure(self._definition, form, item.inputs, self._params)
        if self._asked.params:
            raise InvalidInput("params are for raw items, and this job has tensors")
        if item.codec:
            raw_items.check_encoding(self._definition, item.codec)
        return None

    def _inputs(self, item: Item, number: int, is_raw: bool) -> tuple[Tensors, JobSize]:
        checker = InputChecker(None) if is_raw else self._checker
        if all(type(v) is Tensor and not (v.blob or v.origin) for v in item.inputs.values()):
            inputs = cast(Tensors, item.inputs)
            return inputs, checker.measure(inputs)
        tx, tenant = self._tx, self._session.tenant
        # Only the scheduler says where a tensor came from: workers trust it.
        inputs = {n: replace(v, origin=None) for n, v in item.inputs.items() if type(v) is Tensor}
        references = {n: v for n, v in item.inputs.items() if isinstance(v, Output)}
        if references and self._definition:
            expected = [port.name for port in self._definition.upload.signature.inputs]
            if item.inputs.keys() != set(expected):
                raise InvalidInput(f"expected the inputs {expected}; got {list(item.inputs)}")
        size = (InputChecker(None) if references else checker).measure(inputs)
        for tensor in inputs.values():
            blobs.require(tx, tenant, blob_sizes([tensor]))
        if references:
            needs = {n: (chains.check(tx, tenant, n, r), r.name) for n, r in references.items()}
            self._needs[number] = needs
        blobs.keep(tx, tenant, number, inputs.values())
        return inputs, size

    def _end_or_link(self, jobs: list[NewJob]) -> None:
        """Ends the jobs that can never run, and ties the chained ones to those that they need."""
        tx = self._tx
        if self._refused:
            refused = results.jobs(tx, list(self._refused))
            endings.end(tx, [Ending.failed(job, self._refused[job.id]) for job in refused])
        for number, needs in self._needs.items():
            endings.end(tx, chains.link(tx, number, needs))
        waiting = [job.number for job in jobs if job.needs or job.behind]
        priorities.pass_on(tx, self._session.tenant, self._options.priority or 0, waiting)

    def _next_step(self) -> int:
        if self._graph:
            self._graph.submitted += 1
            return self._graph.submitted - 1
        self._session.ops += 1
        return self._session.ops - 1

    def _dump_rule(self) -> tuple[Dump | None, list[range]]:
        dump = unpack(Dump, self._session.dump) if self._session.dump else None
        graph = self._graph.name if self._graph else None
        if dump is None or (dump.graphs is not None and graph not in dump.graphs):
            return None, []
        return dump, [range(2**63)] if dump.steps is None else parse_steps(dump.steps)
