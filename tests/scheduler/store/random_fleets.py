"""Random clients, workers and faults against the store, with the promises checked at each step.

The session has one variable. A training step turns its value into a hash of that value and the
job's id, and every job answers with the value that it saw. So any write that is lost, doubled,
reordered or seen too early changes some answer. So does a reader that loses its values to a write
that overtook it.

As in production, requests gather until the next commit, and share it. In half of the runs a commit
has next to no allowance, so that chains and the marking of writers stop at every step.
"""

import itertools
import zlib
from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
)
from msgspec.structs import astuple, replace

from graphmill_models.api import stacks
from graphmill_models.api.jobs import Item, Submit
from graphmill_models.api.protocol import Heartbeat, Outcome, Report, Save
from graphmill_models.api.variables import Assign, Checkpoint, Get, Restore, SubmitCommand
from graphmill_models.errors import Conflict, Failure, InvalidInput, NotFound, Unavailable
from graphmill_models.options import JobOptions
from graphmill_models.tensors import Output, digest
from graphmill_scheduler.commands import commands, deletion
from graphmill_scheduler.db.packing import unpack
from graphmill_scheduler.fleet import heartbeats, rosters, tasks, workers
from graphmill_scheduler.jobs import cancellations, pins, submissions
from graphmill_scheduler.pipeline import sweeps
from graphmill_scheduler.policy.overtaking import MOST_PINS
from graphmill_scheduler.sessions import checkpoints, sessions
from graphmill_scheduler.tenants import chores
from tests.scheduler.store.stage import GRACE, TRAINING, Stage, deliver, floats

FAULTS = st.sampled_from([None, None, None, "committed, then timed out", "rolled back"])
PICK, PRIORITY = st.integers(0, 7), st.integers(-1, 1)
_tenants = itertools.count()


def stepped(value, job):
    return float(zlib.crc32(f"{value} {job}".encode()) % 2**20)


class Fleet(RuleBasedStateMachine):
    def __init__(self, database, seen):
        super().__init__()
        self.stage = Stage(database, f"t{next(_tenants)}").open(checkpoint_every=2)
        self.stage.add("read", max_batch=4)
        self.stage.add("train", **TRAINING)
        self.tenant, self.seen = self.stage.tenant, seen
        self.values = {self.stage.value(0.0).blob: 0.0}
        self.accepted = {}
        self.replacements = {}
        """The value that replacing a graph gave the variable, by the last job accepted before."""
        self.final = {}
        self.keys = itertools.count()
        self.resident = {self.stage.join(): {}, self.stage.join(): {}}
        self.unreported = []
        self.gathered = []
        self.patch = pytest.MonkeyPatch()

    def send(self, function, *args, then=lambda reply: None, same_again=False):
        """`then` is given the reply. With `same_again`, a repeat must get the same one."""
        self.gathered.append(((function, *args), then, same_again))

    @initialize(steps=st.integers(0, 3), allowance=st.sampled_from([1, chores.ALLOWANCE]))
    def train_a_little(self, steps, allowance):
        """So that most runs have unsaved writes for a fault to meet."""
        self.patch.setattr(chores, "ALLOWANCE", allowance)
        self.submit(["train"] * steps, 0)
        self.work(steps + 1, None)

    @rule(fault=FAULTS)
    def commit(self, fault):
        """After a fault, every client and worker sends its request again until it is answered."""
        group, self.gathered = self.gathered, []
        if not group:
            return
        requests = [request for request, _, _ in group]
        if fault == "rolled back":
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("graphmill_scheduler.pipeline.dispatch.fill_free_slots", _outage)
                with pytest.raises(Unavailable):
                    self.stage.commit(*requests)
        replies = self.stage.commit(*requests)
        if fault == "committed, then timed out":
            leases = list(self.stage.leases)
            for (request, _, same_again), reply in zip(group, replies, strict=True):
                assert not same_again or self.stage.write(*request) == reply
            assert self.stage.leases == leases
        for (request, then, _), reply in zip(group, replies, strict=True):
            assert isinstance(reply, Exception) == (request[0] is _half_good_submit), reply
            then(reply)
        kinds = {request[0] for request in requests}
        self.seen["submits beside reports"] += {submissions.submit, deliver} <= kinds
        self.seen["refusals beside others"] += _half_good_submit in kinds and len(kinds) > 1

    def accept(self, effect, function, *args):
        def note(ids):
            self.accepted.update(dict.fromkeys(ids, effect))

        where = (self.stage.tenant, self.stage.session)
        self.send(function, *where, *args, then=note, same_again=True)

    def submit_one(self, graph, x, priority=None):
        request = Submit([Item({"x": x})], JobOptions(priority=priority), str(next(self.keys)))
        self.accept((graph,), submissions.submit, graph, request)

    def blob(self, value):
        tensor = self.stage.value(value)
        self.values[tensor.blob] = value
        return tensor

    @rule(
        graphs=st.lists(st.sampled_from(["read", "train"]), min_size=1, max_size=4),
        priority=PRIORITY,
    )
    def submit(self, graphs, priority):
        for graph in graphs:
            self.submit_one(graph, floats(1.0), priority)

    @rule(graph=st.sampled_from(["read", "train"]), count=st.integers(2, 9), priority=PRIORITY)
    def submit_a_stretch(self, graph, count, priority):
        items, key = [Item({"x": floats(1.0)})] * count, str(next(self.keys))
        request = Submit(items, JobOptions(priority=priority), key)
        self.accept((graph,), submissions.submit, graph, request)

    @rule()
    def submit_what_is_refused(self):
        self.send(_half_good_submit, self.stage.tenant, then=_is_invalid)

    @rule(graph=st.sampled_from(["read", "train"]), pick=PICK, fan=st.integers(1, 3))
    def submit_chained(self, graph, pick, fan=1):
        if earlier := [
            job for job, effect in self.accepted.items() if effect[0] in ("read", "train")
        ]:
            source = Output(earlier[-1 - pick % len(earlier)], "output")
            for priority in range(fan):
                self.submit_one(graph, source, priority)

    @rule(pick=PICK)
    def feed_a_fan_of_jobs(self, pick):
        self.submit(["read"], 0)
        self.commit(None)
        self.submit_chained("read", 0, fan=3)
        self.work(pick % 3 + 1, None)

    @rule()
    def carry_on(self):
        for (body,) in self.stage.sql("SELECT body FROM chores WHERE tenant = :t", t=self.tenant):
            self.seen[type(unpack(sweeps.AnyChore, body)).__name__] += 1
        self.send(sweeps.carry_on, self.tenant)

    @rule(what=st.sampled_from(["get", "assign", "checkpoint", "restore"]), pick=PICK)
    def command(self, what, pick):
        name = f"c{pick % 2}"
        command, detail = {
            "get": lambda: (Get("w"), None),
            "assign": lambda: (Assign({"w": self.blob(-1.0 - pick)}), -1.0 - pick),
            "checkpoint": lambda: (Checkpoint(name), name),
            "restore": lambda: (Restore(name), name),
        }[what]()
        self.accept((what, detail), commands.submit, SubmitCommand(command, str(next(self.keys))))

    @rule()
    def replace_the_graph(self):
        """Its new weights are a write, and its next job needs a first build."""
        self.commit(None)
        value = -100.0 - next(self.keys)
        self.blob(value)
        with suppress(Conflict):  # A broken session takes no new weights.
            self.stage.add("read", {"w": value}, replace=True, max_batch=4)
            self.replacements[next(reversed(self.accepted), None)] = value

    @rule(backlog=st.integers(1, 6), replacing=st.booleans(), pick=PICK)
    def roll_out_past_a_backlog(self, backlog, replacing, pick):
        self.submit(["read"] * backlog, -1)
        self.replace_the_graph() if replacing else self.command("assign", pick)
        self.submit(["read"], 1)
        self.commit(None)

    @rule(pick=PICK)
    def cancel(self, pick):
        if self.accepted:
            job = list(self.accepted)[-1 - pick % len(self.accepted)]
            self.send(cancellations.cancel, self.stage.tenant, job)

    @rule(pick=PICK, failing=st.sampled_from([None, None, 0, 1]))
    def compute(self, pick, failing):
        if not self.stage.leases:
            return
        with suppress(NotFound):
            worker, task = self.stage.take(pick % len(self.stage.leases))
            self.unreported.append((worker, task, self.perform(worker, task, failing)))

    def perform(self, worker, task, failing):
        follows, value = self.resident.get(worker, {}).get(task.session, (None, None))
        self.seen["pinned tasks"] += task.session < 0
        if follows != task.last_write_id:
            state = self.stage.read(tasks.state, worker, task.id, True)
            follows, value = state.last_write_id, self.values[state.variables["w"].blob]
            for entry in state.log:
                value = stepped(value, f"{entry.work.id:x}")
            self.seen["replays"] += bool(state.log)
        if task.kind == "checkpoint":
            save = Save(task.session, follows, {"w": self.blob(value)}, {})
            self.seen["saves"] += self.stage.write(checkpoints.save, worker, save)
        outcomes = []
        for at, work in enumerate(task.jobs):
            if at == failing and task.kind == "run":
                outcomes.append(Outcome(work.id, "failed", error=Failure("bad input")))
                continue
            outcomes.append(Outcome(work.id, "succeeded", {"output": floats(value)}))
            if task.writes:
                follows, value = work.id, stepped(value, f"{work.id:x}")
        if worker in self.resident:
            self.resident[worker][task.session] = (follows, value)
        return Report(outcomes, seconds=0.001, written=[])

    @rule(pick=PICK)
    def report(self, pick):
        if not self.unreported:
            return
        worker, task, report = self.unreported.pop(pick % len(self.unreported))

        def hear(accepted):
            self.seen["refused reports"] += not accepted
            if not accepted and worker in self.resident:
                self.resident[worker].pop(task.session, None)

        # Without a success it changes no variable, so its verdict says nothing.
        matters = any(outcome.status == "succeeded" for outcome in report.outcomes)
        report = replace(report, outcomes=stacks.of_outcomes(report.outcomes))
        self.send(deliver, worker, task.id, report, then=hear, same_again=matters)

    @rule(rounds=st.integers(1, 4), fault=FAULTS)
    def work(self, rounds, fault):
        for _ in range(rounds):
            self.compute(0, None)
            self.report(0)
            self.carry_on()
            self.commit(fault)

    @rule(pick=PICK, repeat=st.booleans())
    def lose_or_repeat_a_message(self, pick, repeat):
        if leases := self.stage.leases:
            lease = leases.pop(pick % len(leases))
            leases += [lease, lease] if repeat else []

    @rule(forgetful=st.booleans())
    def pass_time(self, forgetful):
        """A forgetful heartbeat was made before its worker's tasks arrived, and came late."""
        self.stage.sweep(after=GRACE + 1)
        for worker in self.resident:
            in_hand = [task.id for holder, task, _ in self.unreported if holder == worker]
            for listed in (in_hand, [] if forgetful else in_hand):
                self.send(heartbeats.accept, worker, Heartbeat(listed, []), GRACE)
        self.commit(None)

    @rule(pick=PICK, how=st.sampled_from(["crash", "cut off"]))
    def replace_a_worker(self, pick, how):
        """One that is cut off goes on computing and reporting."""
        worker = list(self.resident)[pick % 2]
        del self.resident[worker]
        if how == "crash":
            self.stage.kill(worker)
            self.unreported = [held for held in self.unreported if held[0] != worker]
        else:
            self.stage.write(workers.expire, [worker])
        self.resident[self.stage.join()] = {}

    @rule(graph=st.sampled_from(["read", "train"]), pick=PICK, cut_off=st.booleans())
    def lose_a_lease_mid_task(self, graph, pick, cut_off):
        self.submit([graph], 0)
        self.commit(None)
        self.work(pick % 3, None)
        self.compute(0, None)
        if cut_off:
            self.replace_a_worker(pick, "cut off")
        else:
            self.pass_time(forgetful=True)

    @invariant()
    def each_job_ends_at_most_once(self):
        for ended in self.stage.ended:
            assert ended.result.id not in self.final
            self.final[ended.result.id] = ended.result
        self.stage.ended.clear()
        rows = self.stage.sql(
            "SELECT id, count, status FROM jobs WHERE tenant = :t AND NOT internal", t=self.tenant
        )
        stored = {f"{first + at:x}": status for first, count, status in rows for at in range(count)}
        assert stored.keys() == self.accepted.keys()
        assert len(stored) == sum(count for _, count, _ in rows)
        self.seen["ended stretches"] += any(row[1] > 1 and row[2] == "succeeded" for row in rows)
        ended = {job: s for job, s in stored.items() if s not in ("queued", "running")}
        assert ended == {job: result.status for job, result in self.final.items()}

    @invariant()
    def each_job_sees_exactly_the_writes_before_it(self):
        value, saved, writer_pending, previous = 0.0, {}, False, None
        for job, (what, *detail) in self.accepted.items():
            value, previous = self.replacements.get(previous, value), job
            if (result := self.final.get(job)) is None:
                writer_pending |= what in ("train", "assign", "restore")
                continue
            if result.status != "succeeded":
                continue
            assert not writer_pending
            if what in ("read", "train"):
                assert result.outputs["output"] == floats(value)
            elif what == "get":
                assert result.outputs["output"].blob == digest(floats(value).data)
            match what:
                case "train":
                    value = stepped(value, job)
                case "assign":
                    value = detail[0]
                case "checkpoint":
                    saved[detail[0]] = value
                case "restore":
                    value = saved[detail[0]]

    @invariant()
    def no_command_waits_for_readers_alone(self):
        state, held = self.stage.state(), self.pins()
        first = self.stage.sql(
            "SELECT kind FROM jobs WHERE tenant = :t AND barrier AND ended_at IS NULL "
            "ORDER BY id LIMIT 1",
            t=self.stage.tenant,
        )
        if not (state.unsaved or state.broken or len(held) == MOST_PINS or self.has_chores()):
            assert first in ([], [("run",)], [("build",)])

    def has_chores(self):
        return self.tenant in self.stage.read(chores.tenants)

    def pins(self):
        return self.stage.look(lambda tx, *where: pins.of(sessions.find(tx, *where)))

    @invariant()
    def the_counters_are_true(self):
        stage, state = self.stage, self.stage.state()
        sql = "SELECT count, status, internal AND kind = 'build' FROM jobs WHERE tenant = :t"
        jobs = [job for count, *job in stage.sql(sql, t=stage.tenant) for _ in range(count)]
        shown = Counter(status for status, is_first_build in jobs if not is_first_build)
        assert (state.queued, state.running) == (shown["queued"], shown["running"])
        [(waiting,)] = stage.sql("SELECT waiting FROM tenants WHERE name = :t", t=stage.tenant)
        assert waiting == sum(status == "queued" for status, _ in jobs)
        miscounted = (
            "SELECT id FROM revisions WHERE session IN (SELECT id FROM sessions WHERE tenant = :t) "
            "AND pending <> (SELECT coalesce(sum(count), 0) FROM jobs "
            "WHERE jobs.session = revisions.session "
            "AND revision = revisions.id AND ended_at IS NULL)"
        )
        assert stage.sql(miscounted, t=stage.tenant) == []
        stage.inline_bytes()
        assert state.unsaved <= 4
        held = Counter(
            w for (w,) in stage.sql("SELECT worker FROM tasks WHERE kind <> 'checkpoint'")
        )
        assert max(held.values(), default=0) <= 2

    @invariant()
    def what_is_remembered_between_commits_is_what_the_database_has(self):
        def roster_and_rows(tx):
            members = rosters.current(tx).members.values()
            roster = {m.worker: replace(m, leases=set(m.leases)) for m in members}
            return roster, {key: astuple(tx.need(*key)) for key in keys}

        with self.stage.database.writing(savepoints=False) as tx:
            keys = list(tx.remembered.rows)
            remembered = roster_and_rows(tx)
        assert remembered == self.stage.read(roster_and_rows)

    @invariant()
    def only_a_chore_leaves_work_undone(self):
        unfed = "SELECT job FROM links JOIN jobs ON id = needs WHERE ended_at IS NOT NULL"
        unmarked = (
            "SELECT jobs.id FROM jobs JOIN revisions ON revisions.id = revision "
            "WHERE writes AND kind = 'run' AND ended_at IS NULL AND NOT barrier"
        )
        if self.tenant not in self.stage.read(chores.tenants):
            for sql in (unfed, unmarked, "SELECT id FROM sessions WHERE marking"):
                assert self.stage.sql(f"{sql} AND tenant = :t", t=self.tenant) == []

    def teardown(self):
        try:
            self.command("get", 0)
            self.commit(None)
            self.stage.leases.clear()
            self.unreported.clear()
            self.resident = {worker: {} for worker in self.resident}
            self.pass_time(forgetful=True)
            while self.stage.leases or self.has_chores():
                self.work(1, None)
            self.each_job_ends_at_most_once()
            self.each_job_sees_exactly_the_writes_before_it()
            assert self.final.keys() == self.accepted.keys()
            assert self.pins() == []
            self.seen.update(
                self.accepted[job][0] for job, r in self.final.items() if r.error is None
            )
        finally:
            self.patch.undo()
            self.stage.change(deletion.delete_session)
            for worker in self.resident:
                self.stage.kill(worker)


def _half_good_submit(tx, tenant):
    """Its first item has taken a key and a step by the time that its second is refused."""
    items = [Item({"x": floats(1.0)}, key="refused"), Item({})]
    return submissions.submit(tx, tenant, "s", "train", Submit(items))


def _is_invalid(reply):
    assert isinstance(reply, InvalidInput)


def _outage(tx):
    raise Unavailable("the database went away")
