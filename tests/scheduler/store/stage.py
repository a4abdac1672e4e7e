"""The store on a real database, with a clock that the test moves and workers that it plays."""

import copy
import itertools
import struct
import sys

from msgspec import structs
from sqlalchemy import text

import graphmill_scheduler.app
from graphmill_models.api import protocol, stacks
from graphmill_models.api.fleet import CreateToken
from graphmill_models.api.jobs import Item, Submit, SubmitBuild
from graphmill_models.api.protocol import Farewell, Heartbeat, Outcome, Registration, Report, Save
from graphmill_models.api.sessions import AddGraph, OpenSession
from graphmill_models.api.variables import SubmitCommand
from graphmill_models.graph import graphs as graph_format
from graphmill_models.graph.graphs import Graph, Variable
from graphmill_models.graph.nodes import Block, Node, Ref
from graphmill_models.graph.signatures import Port, Signature, Size
from graphmill_models.options import GraphOptions, JobOptions, SessionOptions
from graphmill_models.tensors import Tensor, digest
from graphmill_scheduler.commands import commands, graphs
from graphmill_scheduler.db.rows import Worker
from graphmill_scheduler.db.statements import Statement
from graphmill_scheduler.fleet import heartbeats, reports, tasks, workers
from graphmill_scheduler.fleet.heartbeats import Heard
from graphmill_scheduler.fleet.reports import Delivery
from graphmill_scheduler.jobs import drafts, results, submissions
from graphmill_scheduler.pipeline import sweeps
from graphmill_scheduler.pipeline.commits import Joinable, Pipeline
from graphmill_scheduler.queries import jobs
from graphmill_scheduler.sessions import checkpoints, sessions, variables
from graphmill_scheduler.tenants import blobs, chores, tokens

SIGNATURE = Signature(
    [Port("x", "float32", ("rows",))],
    [Port("output", "float32", ("rows",)), Port("loss", "float32", ())],
    {"rows": Size(example=2, max=64)},
)
BATCHABLE = Signature(SIGNATURE.inputs, SIGNATURE.outputs[:1], SIGNATURE.sizes)
TRAINING = {"optimizer": {"name": "SGD", "lr": 0.1}}
GRACE = 3.0


def floats(*values):
    return Tensor("float32", (len(values),), struct.pack(f"<{len(values)}f", *values))


def graph_of(names, signature, shape=(1, 1, 1, 1)):
    """A variable whose name has `conv` in it is a convolution's weight. `a=b` is a tied one."""
    aliases = {name: tuple(others) for name, *others in (name.split("=") for name in names)}
    names = list(aliases)
    nodes = [
        Node(f"n{at}", "aten.conv2d.default", kwargs={"input": Ref("x"), "weight": Ref(name)})
        for at, name in enumerate(names)
        if "conv" in name
    ]
    return Graph(
        signature=signature,
        variables=[
            Variable(name, "float32", shape, "parameter", True, True, aliases=aliases[name])
            for name in names
        ],
        body=Block([*names, "x"], nodes, [Ref("x")]),
    )


def plain(sql, **values):
    """A statement from SQL text, with these values in place of its `:names`."""
    return Statement(text(sql).bindparams(**values))


def named_statements():
    """Every statement that a module of the scheduler defines, by its full name."""
    return {
        f"{module}.{name}": value
        for module in list(sys.modules)
        if module.startswith(f"{graphmill_scheduler.__name__}.")
        for name, value in vars(sys.modules[module]).items()
        if isinstance(value, Statement)
    }


def deliver(tx, worker, task, report):
    """`Stage.commit` joins these, as the route does."""
    return _deliver_all(tx, [(worker, task, report)])[0]


def _deliver_all(tx, sent):
    tenants = {name: row.tenant for name, *_ in sent if (row := tx.get(Worker, name))}
    return reports.accept(tx, [Delivery(name, tenants.get(name), *rest) for name, *rest in sent])


class Stage:
    def __init__(self, database, tenant="default", session="s"):
        self.database, self.tenant, self.session = database, tenant, session
        self.now, self.actor = 2e9, None
        self.leases, self.ended, self.garbage = [], [], []
        self._names = itertools.count()

    def invite(self, label, **terms):
        """The same stage, as the holder of a new token uses it. Its clock is its own from now."""
        token = self.write(tokens.create, CreateToken(tenant=self.tenant, label=label, **terms))
        holder = copy.copy(self)
        holder.actor, holder.secret = token.id, token.secret
        return holder

    def _timed(self, function, args):
        def operation(tx):
            tx.now = self.now
            return tx.acting_as(self.actor, function, *args)

        return operation

    def commit(self, *requests):
        """Each is a function and its arguments. Gives their replies, or what they raised."""
        replies = []
        changes = [
            Joinable("reports", lambda tx, sent: self._timed(_deliver_all, [sent])(tx), args)
            if function is deliver
            else self._timed(function, args)
            for function, *args in requests
        ]
        Pipeline(self.database, self._publish).commit(changes, lambda got, _: replies.extend(got))
        return replies

    def _publish(self, effects):
        self.leases += effects.leases
        self.ended += [
            structs.replace(ended, number=int(result.id, 16), result=result)
            for ended in effects.ended
            for result in stacks.spread([ended.result])
        ]
        self.garbage += effects.garbage

    def write(self, function, *args):
        [result] = self.commit((function, *args))
        if isinstance(result, Exception):
            raise result
        return result

    def read(self, function, *args):
        return self.database.read(self._timed(function, args))

    def sql(self, sql, **values):
        return self.read(lambda tx: tx.tuples(plain(sql, **values)))

    def inline_bytes(self):
        """What the tenant is charged for bodies in SQL, having checked it against all of them."""
        of_jobs = "JOIN jobs ON job BETWEEN jobs.id AND jobs.id + jobs.count - 1"
        of_sessions = "JOIN sessions ON sessions.id = session"
        bodies = [
            "note)) FROM jobs",
            *(f"body)) FROM {table} {of_jobs}" for table in ("inputs", "outcomes")),
            *(f"body)) FROM {table} {of_sessions}" for table in ("log", "events", "drafts")),
        ]
        sums = " + ".join(f"coalesce((SELECT sum(length({b} WHERE tenant = :t), 0)" for b in bodies)
        sql = f"SELECT inline_bytes, {sums} FROM tenants WHERE name = :t"
        [(charged, stored)] = self.sql(sql, t=self.tenant)
        assert charged == stored
        return charged

    def change(self, function, *args):
        return self.write(function, self.tenant, self.session, *args)

    def look(self, function, *args):
        return self.read(function, self.tenant, self.session, *args)

    def sweep(self, after=0.0):
        self.now += after
        while self.write(sweeps.sweep, 300.0):
            pass
        self.finish_chores()

    def finish_chores(self):
        while tenants := self.read(chores.tenants):
            for tenant in tenants:
                self.write(sweeps.carry_on, tenant)

    def open(self, **options):
        self.change(sessions.open, OpenSession(SessionOptions(**options)))
        return self

    def upload(self, data):
        def store(tx):
            blobs.confirm(tx, blobs.reserve(tx, self.tenant, digest(data), len(data)))

        self.write(store)
        return digest(data)

    def value(self, number, shape=(1, 1, 1, 1)):
        return Tensor("float32", shape, blob=self.upload(floats(*[number] * shape[0]).data))

    def add(self, name, weights=None, replace=False, shape=(1, 1, 1, 1), codec=(), **options):
        weights = {"w": 0.0} if weights is None else weights
        graph = graph_of(list(weights), BATCHABLE if "max_batch" in options else SIGNATURE, shape)
        values = zip(graph.variables, weights.values(), strict=True)
        stored = {variable.name: self.value(number, shape).blob for variable, number in values}
        blob = self.upload(graph_format.encode(graph))
        request = AddGraph(blob, stored, GraphOptions(**options), replace, dict(codec))
        return self.change(graphs.add, name, request, graph)

    def submit(self, graph, x=None, key=None, **options):
        request = Submit([Item({"x": x or floats(1.0)})], JobOptions(**options), key)
        return self.change(submissions.submit, graph, request)[0]

    def accept_draft(self, graph, request):
        done = drafts.Rehearsal()
        while done is not None:
            done = self.change(drafts.submit, graph, request, done)

    def submit_draft(self, graph, request):
        self.accept_draft(graph, request)
        self.finish_chores()
        return self.look(drafts.jobs, request.draft)

    def build(self, graph):
        return self.change(submissions.build, graph, SubmitBuild())[0]

    def command(self, command, key=None):
        return self.change(commands.submit, SubmitCommand(command, key))[0]

    def info(self, job):
        return self.read(jobs.describe, self.tenant, job)

    def statuses(self, *ids):
        return [self.info(job).status for job in ids]

    def result(self, job):
        [result] = self.read(results.fetch, self.tenant, [job])
        return result

    def graph(self, name):
        return self.look(graphs.describe, name)

    def variables(self):
        return self.look(variables.listing).variables

    def state(self):
        return self.look(sessions.describe)

    def join(self, device="cpu", arch="x86_64", memory=1 << 30):
        name = f"{self.tenant}-worker-{next(self._names):04}"
        hello = Registration(protocol.VERSION, "0", "box", 1, device, arch, "2", memory)
        self.write(workers.register, name, hello)
        return name

    def beat(self, worker, in_hand=(), contexts=(), leaving=False):
        beat = Heartbeat(list(in_hand), list(contexts), leaving=leaving)
        dedicated_to = self.read(workers.find, worker).tenant
        [quiet] = self.read(heartbeats.answer_quiet, [Heard(worker, dedicated_to, beat)], GRACE)
        if quiet is None:
            return self.write(heartbeats.accept, worker, beat, GRACE)
        self.write(heartbeats.mark, {worker: quiet[1]})
        return quiet[0]

    def kill(self, worker, crashed=True, holder=None):
        self.leases[:] = [lease for lease in self.leases if lease.worker != worker]
        self.write(workers.farewell, worker, Farewell(crashed, "signal 9", holder))

    def take(self, at=0):
        """The next message on the broker, as its worker and its task."""
        lease = self.leases.pop(at)
        task = self.read(tasks.fetch, lease.worker, lease.task)
        return lease.worker, structs.replace(task, jobs=stacks.spread(task.jobs))

    def report(self, worker, task, report):
        stacked = structs.replace(report, outcomes=stacks.of_outcomes(report.outcomes))
        return self.write(deliver, worker, task.id, stacked)

    def finish(self, worker, task, written=(), seconds=0.1, loading=0.0):
        """Every job succeeds, and gives back its input. A checkpoint saves `w` as its version."""
        if task.kind == "checkpoint":
            state = self.read(tasks.state, worker, task.id, False)
            saved = {"w": self.value(self.state().version)}
            assert self.write(
                checkpoints.save, worker, Save(task.session, state.last_write_id, saved, {})
            )
        loss = Tensor("float32", (), floats(0.5).data)
        outcomes = [
            Outcome(work.id, "succeeded", {"output": work.inputs.get("x", loss), "loss": loss})
            for work in task.jobs
        ]
        return self.report(worker, task, Report(outcomes, seconds, loading, written=list(written)))

    def play(self):
        """Finishes every task until none comes, and gives them in that order."""
        played = []
        while self.leases:
            worker, task = self.take()
            self.finish(worker, task)
            played.append(task)
        return played

    def ready(self, *names):
        """Gets the first builds out of the way."""
        for name in names:
            self.build(name)
        self.play()


def ids_of(task):
    return [f"{work.id:x}" for work in task.jobs]
