"""An executor with a scheduler in memory, which keeps state by the protocol's rules."""

import copy
import itertools
import threading
from collections import Counter

import msgspec
import torch

from graphmill.convert import convert
from graphmill_models import limits
from graphmill_models.api.protocol import LoggedWrite, Report, Revision, State, Task, Work
from graphmill_models.graph import graphs
from graphmill_models.graph.optimizers import ParameterGroup, Training
from graphmill_models.options import GraphOptions
from graphmill_models.tensors import Tensor, digest
from graphmill_worker.data.tensors import from_bytes, spec_of, to_bytes
from graphmill_worker.data.upstream import DamagedBlob
from graphmill_worker.devices.cpu import CpuDevice
from graphmill_worker.execution import watches
from graphmill_worker.execution.executor import Executor

ROWS = {0: torch.export.Dim.DYNAMIC}
ROWS_AND_LENGTH = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}


def exported(model, *example, dynamic=ROWS):
    shapes = tuple(dynamic for _ in example)
    return convert(torch.export.export(copy.deepcopy(model), example, dynamic_shapes=shapes))


def over_the_wire(message):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=type(message))


class Watch(watches.Watch):
    """Made before its task, with these jobs cancelled. It notes the batches that run."""

    def __init__(self, *cancelled):
        self.unwanted, self.batches = set(cancelled), []

    def over(self, task):
        super().__init__(task, lambda _: None)
        return self

    def cancelled(self, job):
        return job in self.unwanted or super().cancelled(job)

    def running(self, jobs):
        self.batches.append([job.id for job in jobs])
        return super().running(jobs)


class Store:
    """The executor's `Upstream`."""

    def __init__(self):
        self.blobs, self.revisions, self.sessions = {}, {}, {}
        self.deliveries, self.reports = {}, []
        self.ids, self.lock = itertools.count(1), threading.Lock()
        self.reads, self.saves, self.state_fetches = Counter(), [], 0

    def executor(self, budget=limits.GIB, device=None):
        return Executor(device or CpuDevice(), self, budget)

    def session(self, executor, tenant="default", deterministic=False):
        session = Session(self, executor, next(self.ids), tenant)
        session.deterministic = deterministic
        self.sessions[session.id] = session
        return session

    def pack(self, tenant, tensor, blob=False):
        data, spec = to_bytes(tensor), spec_of(tensor)
        if blob or len(data) > limits.INLINE_BYTES:
            return Tensor(spec.dtype, spec.shape, blob=self.write(tenant, data))
        return Tensor(spec.dtype, spec.shape, bytes(data))

    def unpack(self, tenant, tensor):
        data = self.blobs[tenant, tensor.blob] if tensor.blob else tensor.data
        return from_bytes(data, tensor.dtype, tensor.shape)

    def report(self, task_id, report):
        self.reports.append(report)
        return self.deliveries.pop(task_id, lambda _: True)(report)

    def revision(self, revision):
        return over_the_wire(self.revisions[revision])

    def state(self, task, *, log):
        self.state_fetches += 1
        with self.lock:
            state = over_the_wire(self.sessions[task.session].state)
        return state if log else msgspec.structs.replace(state, log=[])

    def read(self, tenant, name):
        self.reads[name] += 1
        if (tenant, name) not in self.blobs:
            raise DamagedBlob(name)
        return bytearray(self.blobs[tenant, name])

    def write(self, tenant, data):
        self.blobs[tenant, digest(data)] = bytes(data)
        return digest(data)

    def find_damaged(self, tenant, digests):
        return [name for name in digests if (tenant, name) not in self.blobs]

    def save(self, save):
        with self.lock:
            return self._save(save)

    def _save(self, save):
        state = self.sessions[save.session].state
        if save.saved_write_id not in [
            state.saved_write_id,
            *(entry.work.id for entry in state.log),
        ]:
            return False
        self.saves.append(save := over_the_wire(save))
        state.variables |= save.variables
        state.trainers |= save.trainers
        state.log = [entry for entry in state.log if entry.work.id > save.saved_write_id]
        state.saved_write_id, state.manifest_version = (
            save.saved_write_id,
            state.manifest_version + 1,
        )
        return True

    def find_build(self, tenant, key):
        return None


class Session:
    def __init__(self, store, executor, number, tenant):
        self.store, self.executor, self.id, self.tenant = store, executor, number, tenant
        self.state = State(0, 0, 0, {}, {}, 0, {}, [], [])

    def add(self, converted, *, writes=False, optimizer=None, groups=None, prefix="", **options):
        variables = converted.graph.variables
        bindings = {variable.name: prefix + variable.name for variable in variables}
        for variable in variables:
            blob = self.store.write(self.tenant, converted.weights[variable.name]())
            stored = Tensor(variable.dtype, variable.shape, blob=blob)
            self.state.variables.setdefault(bindings[variable.name], stored)
        self.state.manifest_version += 1
        number, training = next(self.store.ids), None
        if optimizer:
            arguments = dict(optimizer)
            training = Training(
                f"trainer{number}",
                arguments.pop("name"),
                arguments,
                groups or [ParameterGroup([v.name for v in variables if v.requires_grad], {})],
                converted.graph.signature.outputs[0].name,
                options.get("clip_norm"),
                options.get("accumulate", 1),
            )
        blob = self.store.write(self.tenant, graphs.encode(converted.graph))
        options = GraphOptions(**{"layout": "auto", "compile": "never"} | options)
        self.store.revisions[number] = Revision(
            number, f"graph{number}", blob, bindings, options, training
        )
        return Graph(self, number, converted.graph.signature, writes or bool(optimizer))

    def task(self, kind, jobs=(), revision=None, writes=False):
        state = self.state
        place = (
            self.tenant,
            self.id,
            f"session{self.id}",
            state.last_write_id,
            state.manifest_version,
        )
        return over_the_wire(
            Task(
                next(self.store.ids),
                kind,
                *place,
                state.format_changes,
                revision,
                writes,
                list(jobs),
                deterministic=self.deterministic,
            )
        )

    def perform(self, task, *, watch=None, accept=True, meanwhile=lambda: None):
        """Gives the report with its outcomes in the jobs' order."""
        self.report = None

        def deliver(report: Report):
            self.report = over_the_wire(report)
            self.report.outcomes.sort(key=lambda outcome: outcome.id)
            meanwhile()
            if accept and task.writes:
                self._commit(task, report)
            return accept

        self.store.deliveries[task.id] = deliver
        watch = (watch or Watch()).over(task)
        with watch.as_current():
            self.executor.perform(task, watch)
        return self.report

    def _commit(self, task, report):
        works = {work.id: work for work in task.jobs}
        with self.store.lock:
            for outcome in report.outcomes:
                if outcome.status == "succeeded":
                    entry = LoggedWrite(task.revision, works[outcome.id], outcome.fingerprint)
                    self.state.log.append(entry)
                    self.state.last_write_id = outcome.id

    def checkpoint(self):
        return self.perform(self.task("checkpoint"))

    def values(self):
        """Every variable, by way of a checkpoint."""
        self.checkpoint()
        return {name: self.unpack(stored) for name, stored in self.state.variables.items()}

    def assign(self, **values):
        self.checkpoint()
        self.state.variables |= {
            n: self.store.pack(self.tenant, v, True) for n, v in values.items()
        }
        self.state.last_write_id = self.state.saved_write_id = next(self.store.ids)
        self.state.manifest_version += 1

    def change_formats(self, formats):
        self.state.changed_formats |= formats
        self.state.format_changes += 1

    def move(self):
        """As when its worker is killed."""
        self.executor = self.store.executor()

    def unpack(self, tensor):
        return self.store.unpack(self.tenant, tensor)

    def answers(self, report):
        """Each job's first output. They must all have succeeded."""
        assert [o.error for o in report.outcomes if o.status != "succeeded"] == []
        assert report.replay_error is None
        return [self.unpack(next(iter(outcome.outputs.values()))) for outcome in report.outcomes]

    def held(self):
        return sum(c.bytes for c in self.executor.contexts() if c.key.session == self.id)


class Graph:
    def __init__(self, session, revision, signature, writes):
        self.session, self.revision = session, revision
        self.signature, self.writes = signature, writes

    def work(self, inputs, **options):
        store, inputs = self.session.store, inputs if isinstance(inputs, tuple) else (inputs,)
        packed = {
            port.name: value
            if isinstance(value, Tensor)
            else store.pack(self.session.tenant, value)
            for port, value in zip(self.signature.inputs, inputs, strict=True)
        }
        return Work(next(store.ids), packed, **options)

    def task(self, *items):
        works = [item if isinstance(item, Work) else self.work(item) for item in items]
        return self.session.task("run", works, self.revision, self.writes)

    def submit(self, *items, **how):
        return self.session.perform(self.task(*items), **how)

    def map(self, *items):
        answers = self.session.answers(self.submit(*items))
        assert len(answers) == len(items)
        return answers

    def run(self, inputs, **options):
        return self.map(self.work(inputs, **options))[0]

    def build(self, **options):
        work = Work(next(self.session.store.ids), **options)
        return self.session.perform(self.session.task("build", [work], self.revision))
