"""Tasks that generate: jobs join and end one by one, and a turn's end lets others have the slot."""

import itertools
from collections import Counter

import msgspec
import pytest

from graphmill_models.api.fleet import SetTenant
from graphmill_models.api.jobs import Item, Submit
from graphmill_models.api.protocol import Outcome, Piece, Progress, Report
from graphmill_models.api.variables import Assign
from graphmill_models.errors import InvalidGraph, InvalidInput
from graphmill_models.items import forms
from graphmill_models.items.recipes import GenerationSettings, Recipe
from graphmill_models.options import JobOptions
from graphmill_scheduler.commands import deletion
from graphmill_scheduler.fleet import tasks, workers
from graphmill_scheduler.jobs import cancellations, pieces, submissions
from graphmill_scheduler.pipeline import generations
from graphmill_scheduler.sessions import sessions
from graphmill_scheduler.tenants import tenants
from tests.scheduler.store.stage import TRAINING, Stage, ids_of


def add_generator(stage, name="g", **options):
    files = {"tokenizer.json": stage.upload(b"{}")}
    recipe = Recipe("m", "r", "text-generation", files=files, generation=GenerationSettings())
    codec = {"recipe": msgspec.json.encode(recipe).decode()}
    stage.add(name, codec=codec, **{"max_batch": 2} | options)
    return stage


def ask(stage, count=1, **options):
    request = Submit([Item(forms.pack_item("a")) for _ in range(count)], JobOptions(**options))
    return stage.change(submissions.submit, "g", request)


class Running:
    """A generating task, as its worker plays it."""

    def __init__(self, stage, at=0):
        self.stage, (self.worker, self.task) = stage, stage.take(at)
        self.holding, self._numbers = ids_of(self.task), itertools.count(1)
        assert self.task.generates

    def tell(self, ended=(), drawn=(), ends_turn=False, room=2, seconds=1.0):
        self.holding = [job for job in self.holding if job not in ended]
        outcomes = [Outcome(int(job, 16), "succeeded") for job in ended]
        new = {int(job, 16): Piece(list(text.encode()), text) for job, text in dict(drawn).items()}
        report, holding = Report(outcomes, seconds * ends_turn), [int(j, 16) for j in self.holding]
        self.message = Progress(next(self._numbers), report, new, holding, room, ends_turn)
        return self.again()

    def again(self):
        renewal = self.stage.write(generations.accept, self.worker, self.task.id, self.message)
        self.holding = [f"{job:x}" for job in renewal.running]
        return renewal


@pytest.fixture
def worker(stage):
    worker = add_generator(stage).join()
    stage.ready("g")
    return worker


def text(stage, job, after=0):
    return stage.read(pieces.read, stage.tenant, job, after).text


def test_each_job_ends_by_itself_and_the_next_takes_its_place(stage, worker):
    first, second, third = ask(stage, 3)
    task = Running(stage)
    assert (task.holding, stage.leases) == ([first, second], [])
    renewal = task.tell(ended=[second])
    assert [f"{work.id:x}" for work in renewal.joined] == [third]
    assert stage.statuses(first, second, third) == ["running", "succeeded", "running"]
    assert not task.tell(ended=[first, third], ends_turn=True).running
    assert stage.sql("SELECT count(*) FROM tasks") == [(0,)]


def test_a_new_job_joins_a_task_with_room_at_once(stage, worker):
    ask(stage)
    (task := Running(stage)).tell()
    [late] = ask(stage)
    assert (stage.statuses(late), stage.leases) == (["running"], [])
    assert [f"{work.id:x}" for work in task.tell().joined] == [late]


def test_a_repeated_message_changes_nothing_and_gets_the_same_reply(stage, worker):
    first, second, _ = ask(stage, 3)
    task = Running(stage)
    renewal = task.tell(ended=[first], drawn={second: "ab"}, ends_turn=True)
    used = stage.sql("SELECT used, device_seconds FROM tenants")
    assert (task.again(), text(stage, second)) == (renewal, "ab")
    assert stage.sql("SELECT used, device_seconds FROM tenants") == used


def test_text_is_read_from_any_place_and_dropped_when_its_job_ends(stage, worker):
    [job] = ask(stage)
    task = Running(stage)
    stage.write(pieces.follow, stage.tenant, job)
    for more in ("ab", "", "\u2603de"):
        assert task.tell(drawn={job: more}).followed == [int(job, 16)]
    assert [text(stage, job, at) for at in (0, 1, 2, 4, 5, 9)] == [
        *("ab\u2603de", "b\u2603de", "\u2603de", "e", "", "")
    ]
    stage.write(cancellations.cancel, stage.tenant, job)
    assert stage.read(pieces.read, stage.tenant, job, 0).result.status == "cancelled"
    assert not task.tell(drawn={job: "late"}).running
    assert stage.sql("SELECT count(*) FROM pieces") == [(0,)]


def test_after_a_death_the_jobs_go_on_together_from_their_stored_tokens(stage, worker):
    first, second = ask(stage, 2)
    dead = Running(stage)
    for more in "ab":
        dead.tell(drawn={first: more})
    stage.kill(worker)
    stage.join()
    heir = Running(stage)
    assert [[piece.text for piece in work.pieces] for work in heir.task.jobs] == [["a", "b"], []]
    assert not dead.tell(drawn={first: "x"}, ended=[second]).running
    assert (text(stage, first), stage.statuses(second)) == ("ab", ["running"])
    # One turn alone clears them, and others may then join.
    assert not heir.tell(drawn={first: "c", second: "c"}, ends_turn=True).running
    assert Running(stage).tell(ends_turn=True).running


def test_a_job_that_always_kills_its_worker_fails_alone(stage, worker):
    killer, innocent = ask(stage, 2)
    while stage.leases:
        task = Running(stage)
        if killer in task.holding:
            stage.kill(task.worker)
            stage.sweep(after=100)
            stage.join()
        else:
            task.tell(ended=task.holding, ends_turn=True)
    assert stage.statuses(killer, innocent) == ["failed", "succeeded"]


def test_an_urgent_job_takes_a_place_at_the_end_of_the_turn(stage, worker):
    first, second = ask(stage, 2, deadline=5)
    task = Running(stage)
    assert task.tell(ends_turn=True).running
    [urgent] = ask(stage, priority=9)
    assert not task.tell(drawn={first: "a", second: "b"}, ends_turn=True).running
    next_task = Running(stage)
    stage.sweep(after=10)
    next_task.tell(ended=[urgent])
    assert next_task.holding == [first, second]
    assert [stage.info(job).attempts for job in (first, second)] == [1, 1]


def test_an_urgent_job_is_not_given_a_place_in_which_it_would_only_wait(stage, worker):
    first, second = ask(stage, 2)
    task = Running(stage)
    task.tell(room=3)
    [urgent] = ask(stage, priority=9)
    assert not task.tell(room=3).joined
    assert not task.tell(drawn={first: "a", second: "b"}, ends_turn=True, room=3).running
    assert Running(stage).holding[0] == urgent


def test_a_deadline_holds_until_the_first_token(stage, worker):
    first, second, waiting = ask(stage, 3, deadline=5)
    task = Running(stage)
    task.tell(drawn={first: "a", second: "b"}, room=3)
    assert stage.statuses(waiting) == ["running"]
    stage.now += 10
    task.tell(ends_turn=True, room=3)
    assert "deadline passed" in stage.info(waiting).error.error
    stage.kill(worker, crashed=False)
    stage.sweep()
    assert stage.statuses(first, second) == ["queued", "queued"]


@pytest.mark.parametrize("cause", ["drain", "pause"])
def test_drain_and_pause_end_the_lease_with_the_turn(stage, worker, cause):
    [job] = ask(stage)
    task = Running(stage)
    if cause == "drain":
        stage.write(workers.drain, worker)
    else:
        stage.change(sessions.pause, True)
    [late] = ask(stage)
    assert task.tell().running == [int(job, 16)]
    assert not task.tell(drawn={job: "a"}, ends_turn=True).running
    assert (stage.statuses(job, late), text(stage, job), stage.leases) == (["queued"] * 2, "a", [])


def test_tenants_share_a_worker_by_weight(stage, worker):
    others = [add_generator(Stage(stage.database, name).open()) for name in ("b", "c")]
    for other in others:
        other.leases = stage.leases
        other.ready("g")
    stage.write(tenants.configure, "c", SetTenant(weight=2))
    for each in (stage, *others):
        ask(each, 4)
    running, turns = [], Counter()
    for _ in range(120):
        running += [Running(stage) for _ in list(stage.leases)]
        task = running.pop(0)
        turns[task.task.tenant] += 1
        running += [task] * bool(task.tell(ends_turn=True).running)
    assert turns == pytest.approx({"default": 30, "b": 30, "c": 60}, abs=3)


def test_a_job_after_a_training_step_never_joins_those_before_it(stage, worker):
    stage.add("train", **TRAINING)
    stage.ready("train")
    [before] = ask(stage)
    task = Running(stage)
    stage.submit("train")
    [after] = ask(stage)
    assert not task.tell(ends_turn=True).joined
    task.tell(ended=[before], ends_turn=True)
    stage.finish(*stage.take(), written=["w"])
    later = Running(stage)
    assert later.holding == [after]
    assert later.task.last_write_id > task.task.last_write_id


def test_jobs_that_a_write_overtook_go_on_with_the_old_values(stage, worker):
    [before] = ask(stage)
    (task := Running(stage)).tell()
    stage.command(Assign({"w": stage.value(7.0)}))
    [after] = ask(stage)
    newer = Running(stage)
    assert (newer.holding, task.tell(ends_turn=True).running) == ([after], [])
    older = Running(stage)
    assert (older.holding, older.task.session) == ([before], -task.task.session)
    assert stage.read(tasks.state, worker, older.task.id, False).variables["w"] == stage.value(0.0)


def test_a_backlog_spreads_to_a_second_worker_in_one_task_each(stage, worker):
    other = stage.join()
    ask(stage, 20)
    assert sorted(lease.worker for lease in stage.leases) == [worker, other]


def test_a_deleted_sessions_pieces_go(stage, worker):
    [job] = ask(stage)
    Running(stage).tell(drawn={job: "a"})
    stage.change(deletion.delete_session)
    stage.sweep()
    assert stage.sql("SELECT count(*) FROM pieces") == [(0,)]


@pytest.mark.parametrize("option", [TRAINING, {"compile": "always"}, {"summary": ("output",)}])
def test_an_option_that_cannot_apply_is_refused(stage, option):
    with pytest.raises(InvalidGraph, match=f"generates takes no {next(iter(option))}="):
        add_generator(stage, **option)


def test_tensors_and_profiles_are_refused(stage, worker):
    with pytest.raises(InvalidInput, match="takes text; got tensors"):
        stage.submit("g")
    with pytest.raises(InvalidInput, match="has no profile"):
        ask(stage, profile=True)
