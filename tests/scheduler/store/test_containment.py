"""One job's or one session's trouble stays its own."""

from contextlib import nullcontext

import pytest

from graphmill_models.api.jobs import Item, Submit, SubmitOp
from graphmill_models.api.protocol import Outcome, Report
from graphmill_models.api.variables import Checkpoint
from graphmill_models.errors import Failure, InvalidInput, StorageFull
from graphmill_models.jobs import Call
from graphmill_models.tensors import Output
from graphmill_scheduler.commands import deletion
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.fleet import leases
from graphmill_scheduler.jobs import submissions
from graphmill_scheduler.pipeline import fronts
from graphmill_scheduler.policy import deaths
from graphmill_scheduler.queries.workers import listing as list_workers
from graphmill_scheduler.sessions import checkpoints, sessions
from tests.scheduler.store.stage import TRAINING, Stage, deliver, floats, ids_of


def break_for(monkeypatch, module, name, session):
    sound = getattr(module, name)

    def faulty(tx, row, *args, **kwargs):
        if row.name == session:
            raise KeyError("a bug")
        return sound(tx, row, *args, **kwargs)

    monkeypatch.setattr(module, name, faulty)


def neighbour(stage):
    other = Stage(stage.database, session="other").open()
    other.leases = stage.leases
    other.add("g")
    return other


def test_a_fault_in_a_command_fails_that_job_alone(stage, monkeypatch):
    stage.add("g")
    before, faulty, after = stage.submit("g"), stage.command(Checkpoint("c")), stage.submit("g")
    break_for(monkeypatch, checkpoints, "keep", "s")
    stage.join()
    stage.play()
    stage.sweep()
    stage.play()
    assert stage.statuses(before, faulty, after) == ["succeeded", "failed", "succeeded"]
    assert "KeyError" in stage.result(faulty).error.error


def test_a_fault_in_a_lease_holds_up_no_other_session(stage, monkeypatch):
    other = neighbour(stage)
    stage.add("g")
    faulty, sound = stage.submit("g"), other.submit("g")
    break_for(monkeypatch, leases, "grant", "s")
    stage.join()
    stage.sweep()
    stage.play()
    assert stage.statuses(faulty, sound) == ["failed", "succeeded"]


def test_a_session_that_cannot_be_read_is_paused_until_it_can(stage, monkeypatch):
    other = neighbour(stage)
    stage.add("g")
    break_for(monkeypatch, fronts, "first_job", "s")
    stage.join()
    held, sound = stage.submit("g"), other.submit("g")
    stage.play()
    assert (stage.statuses(held, sound), stage.state().paused) == (["queued", "succeeded"], True)
    monkeypatch.undo()
    stage.change(sessions.pause, False)
    stage.play()
    assert stage.statuses(held) == ["succeeded"]


@pytest.mark.parametrize("owner", ["s", "other"])
def test_a_job_that_kills_workers_does_not_break_a_session_that_is_saving(stage, owner):
    other = neighbour(stage)
    stage.add("train", **TRAINING)
    step, worker = stage.submit("train"), stage.join()
    other.ready("g")
    stage.kill(worker, crashed=False)
    stage.sweep(after=301)
    deadly = stage.submit("train") if owner == "s" else other.submit("g")
    for _ in range(6):
        worker = stage.join()
        while stage.leases:
            held = [stage.take() for _ in list(stage.leases)]
            if any(deadly in ids_of(task) for _, task in held):
                break
            for lease in held:
                stage.finish(*lease)
        stage.kill(worker)
    assert stage.statuses(step, deadly) == ["succeeded", "failed"]
    assert "its worker died each time" in stage.result(deadly).error.error
    assert (stage.state().broken, stage.state().unsaved) == (None, 0)


def test_a_job_that_workers_keep_handing_back_unrun_fails(stage):
    """As one does whose graph loses the device while it loads."""
    stage.add("g")
    stage.join()
    stage.ready("g")
    job = stage.submit("g")
    for _ in range(1 + deaths.MAX_DEATHS):
        stage.report(*stage.take(), Report())
    assert (stage.statuses(job), stage.leases) == (["failed"], [])


def test_a_report_that_shares_a_commit_with_its_sessions_deletion_is_refused(stage):
    stage.add("g")
    stage.submit("g")
    stage.join()
    worker, task = stage.take()
    report = Report([Outcome(task.jobs[0].id, "succeeded")])

    def together(tx):
        tx.need(leases.Task, task.id)  # As a heartbeat does.
        deletion.delete_session(tx, "default", "s")
        return deliver(tx, worker, task.id, report)

    assert stage.write(together) is False
    assert stage.read(list_workers, None).workers[0].tasks == 0


def test_a_workers_words_are_stored_whatever_they_hold(stage):
    stage.add("g")
    job = stage.submit("g")
    stage.join()
    worker, task = stage.take()
    stage.report(worker, task, Report([Outcome(task.jobs[0].id, "failed", error=Failure("a\0b"))]))
    assert "could not be built: a b" in stage.result(job).error.error
    stage.submit("g")
    for _ in range(checkpoints.REPLAY_ATTEMPTS):
        stage.report(*stage.take(), Report(replay_error="c\0d"))
    assert "c d" in stage.state().broken


@pytest.mark.parametrize(
    ("name", "output"),
    [("a\0", "output"), ("a", "out\0"), ("".join(map(chr, range(0x4E00, 0x5E00))), "output")],
    ids=["nul in input", "nul in output", "too long for an index"],
)
def test_a_chain_by_a_name_that_no_database_holds_is_refused(stage, name, output):
    first = SubmitOp(Call("neg"), Item({"a": floats(1.0)}))
    [source] = stage.change(submissions.op, first)
    with pytest.raises(InvalidInput, match="printable"):
        stage.change(submissions.op, SubmitOp(Call("neg"), Item({name: Output(source, output)})))


def test_an_item_that_names_an_unknown_job_fails_in_its_place(stage):
    stage.add("g")
    items = [Item({"x": Output("abc", "output")}), Item({"x": floats(1.0)})]
    ids = stage.change(submissions.submit, "g", Submit(items, invalid="fail"))
    assert stage.statuses(*ids) == ["failed", "queued"]


def test_a_newcomers_flood_on_a_fresh_worker_does_not_starve_an_old_tenant(stage):
    newcomer = Stage(stage.database, "newcomer").open()
    stage.add("g"), newcomer.add("g")
    worker = stage.join()
    newcomer.ready("g"), stage.ready("g")
    stage.submit("g")
    stage.finish(*stage.take(), seconds=3600)
    stage.kill(worker, crashed=False)
    newcomer.change(submissions.submit, "g", Submit([Item({"x": floats(1.0)})] * 30))
    lone = stage.submit("g")
    stage.join()
    for _ in range(8):
        stage.finish(*stage.take(), seconds=1.0)
    assert stage.statuses(lone) == ["succeeded"]


def test_a_name_that_postgresql_cannot_index_is_no_outage(stage):
    name = "".join(map(chr, range(0x4E00, 0x5200)))
    with nullcontext() if stage.database.sqlite else pytest.raises(InvalidInput, match="limit"):
        assert stage.add("g", {name: 0.0}).variables == [name]


def test_a_graph_too_large_for_the_sessions_home_goes_to_a_worker_that_fits(stage):
    stage.add("train", **TRAINING)
    stage.add("large", {"big": 0.0}, shape=(1000, 1, 1, 1))
    stage.submit("train")
    stage.join(memory=1000)
    stage.play()
    roomy, job = stage.join(), stage.submit("large")
    stage.play()
    assert stage.info(job).worker == roomy


def test_a_replay_that_kills_workers_breaks_the_session_and_not_each_job_in_turn(stage):
    stage.add("train", **TRAINING)
    stage.submit("train")
    worker = stage.join()
    stage.play()
    steps = [stage.submit("train") for _ in range(5)]
    for _ in range(2 + checkpoints.REPLAY_ATTEMPTS):
        stage.kill(worker)
        worker = stage.join()
    assert set(stage.statuses(*steps)) == {"failed"}
    assert "could not be rebuilt" in stage.result(steps[0]).error.error


def test_a_report_that_finds_the_disk_full_lets_a_deletion_beside_it_through(stage, monkeypatch):
    def full(*_, **__):
        raise StorageFull("no room")

    stage.add("g")
    neighbour(stage)
    stage.join()
    stage.ready("g")
    job = stage.submit("g")
    worker, task = stage.take()
    monkeypatch.setattr(Transaction, "check_disk", full)
    report = (deliver, worker, task.id, Report([]))
    refusal, _ = stage.commit(report, (deletion.delete_session, stage.tenant, "other"))
    assert isinstance(refusal, StorageFull)
    assert stage.sql("SELECT name FROM sessions WHERE state = 'open'") == [("s",)]
    assert stage.statuses(job) == ["running"]
