"""Turning the items of a request into jobs."""

from typing import cast

from msgspec.structs import replace

from graphmill_models import options
from graphmill_models.api import stacks
from graphmill_models.api.jobs import Item
from graphmill_models.api.protocol import Work
from graphmill_models.errors import Conflict, InvalidInput, NotFound
from graphmill_models.items.forms import form_of
from graphmill_models.jobs import Call, Dump, parse_steps
from graphmill_models.options import JobOptions
from graphmill_models.tensors import Output, Tensor, Tensors, blob_sizes
from graphmill_scheduler.db.packing import pack, unpack
from graphmill_scheduler.db.rows import Ending, Graph, Job, Revision, Session
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs import (
    bodies,
    chains,
    endings,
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

_Made = tuple[list[int], list[NewJob]]
"""Each item's id, and the jobs of those whose key is new."""


def build_first(tx: Transaction, session: Session, revision: Revision, chosen: JobOptions) -> None:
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
        self._generates = bool(definition and definition.upload.generates)
        if self._generates and asked.profile:
            raise InvalidInput(
                "a job that generates shares its steps with others: it has no profile"
            )
        self._dump, self._dumped_steps = self._dump_rule()
        self._refused: dict[int, str] = {}
        self._needs: dict[int, dict[str, tuple[Job, str]]] = {}

    def accept(
        self,
        items: list[Item],
        group: int | None = None,
        first: int = 0,
        last: bool = False,
        count: int = 1,
    ) -> list[int]:
        """`first` is the index of the first item in its whole list, or its place in the group.

        With `last`, nothing after these items can refuse the request. With a `count`, the only
        item is a stack of so many.
        """
        tx, stream = self._tx, self._options.stream
        self.check_stream()
        revision = tx.need(Revision, self._graph.revision) if self._graph else None
        if revision:
            build_first(tx, self._session, revision, self._options)
        serials = tx.serials(max(count, len(items)))
        stack = items[0] if count > 1 else stacks.of_items(items) if len(items) > 1 else None
        if stack and self._may_stack(one := stacks.items_of(stack, len(serials), limit=1)[0]):
            numbers, jobs = self._stacked_jobs(stack, one, serials)
        else:
            items = stacks.items_of(items[0], count) if count > 1 else items
            numbers, jobs = self._jobs(items, serials, first)
        if group:
            for job in jobs:
                job.place = first + job.number - serials.start
        if stream is not None and jobs:
            for job in jobs:
                job.behind = True
            jobs[0].behind = chains.stream_is_busy(tx, self._session.id, stream)

        writes = bool(revision and revision.writes)
        kind, revision_id = ("run", revision.id) if revision else ("op", None)
        template = JobTemplate(
            kind, self._options, revision_id, writes, group=group, reserved=self._reserved
        )
        if not self._reserved:
            transitions.check_room_for(tx, self._session.tenant, jobs)
        if last:
            tx.past_refusing()
        transitions.admit(tx, self._session, template, jobs)
        if self._trains:
            steps = [job.number for job in jobs if not items[job.number - serials.start].flush]
            self._session.last_step = steps[-1] if steps else self._session.last_step
        self._end_or_link(jobs)
        return numbers

    def check_stream(self) -> None:
        stream = self._options.stream
        if stream and not sessions.has_stream(self._tx, self._session.id, stream):
            raise NotFound(f"the session has no open stream {stream!r}; use session.stream()")

    def _jobs(self, items: list[Item], serials: range, first: int) -> _Made:
        numbers, jobs, several = list(serials), [], first + len(items) > 1
        for at, (item, number) in enumerate(zip(items, serials, strict=True)):
            if item.key and (known := self._recall(item, number)):
                numbers[at] = known
            else:
                jobs.append(self._job(item, number, first + at if several else None))
        return numbers, jobs

    def _may_stack(self, one: Item) -> bool:
        """Whether jobs like this one pass every check, and need nothing of their own."""
        apart = (self._dump, self._options.stream, self._trains, self._generates)
        if any(apart) or self._asked.params or self._asked.lr is not None or form_of(one.inputs):
            return False
        try:
            self._checker.measure(cast(Tensors, one.inputs))
        except InvalidInput:
            return False
        return True

    def _stacked_jobs(self, stack: Item, one: Item, serials: range) -> _Made:
        model = self._job(one, serials.start, None)
        self._take_steps(len(serials) - 1)
        whole = replace(unpack(Work, model.body or b""), inputs=stack.inputs, count=len(serials))
        parts = stacks.split(whole, bodies.SHARED_BYTES)
        return list(serials), [NewJob(p.id, pack(p), model.size, count=p.count) for p in parts]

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
        step, note = None if item.flush else self._take_steps(1), item.note or None
        if item.error is not None:
            self._refused[number] = item.error
        if number in self._refused:
            return NewJob(number, None, note=note)
        try:
            raw_size = self._check_raw(item)
            if item.flush and (item.inputs or not self._trains):
                raise InvalidInput("a flush is for a graph with an optimizer, and takes no inputs")
            inputs, size = self._inputs(item, number, raw_size is not None or item.flush)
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
            dump=self._dump if self._is_dumped(step) else None,
            call=self._call,
            params=None if raw_size is None else chosen.params or {},
            flush=item.flush,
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
        if item.codec or self._generates:
            raw_items.check_tensors(self._definition, item.codec)
        return None

    def _inputs(self, item: Item, number: int, any_ports: bool) -> tuple[Tensors, JobSize]:
        checker = InputChecker(None) if any_ports else self._checker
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

    def _take_steps(self, count: int) -> int:
        """Gives the number of the first."""
        if self._graph:
            self._graph.submitted += count
            return self._graph.submitted - count
        self._session.ops += count
        return self._session.ops - count

    def _is_dumped(self, step: int | None) -> bool:
        return step is not None and any(step in steps for steps in self._dumped_steps)

    def _dump_rule(self) -> tuple[Dump | None, list[range]]:
        dump = unpack(Dump, self._session.dump) if self._session.dump else None
        graph = self._graph.name if self._graph else None
        if dump is None or (dump.graphs is not None and graph not in dump.graphs):
            return None, []
        return dump, [range(2**63)] if dump.steps is None else parse_steps(dump.steps)
