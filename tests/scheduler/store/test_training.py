"""Stops, the best checkpoint and deleted results, in the store."""

import pytest

from graphmill_models.api.jobs import Selection
from graphmill_models.api.protocol import Outcome, Report
from graphmill_models.api.variables import Checkpoint, KeepBest
from graphmill_models.errors import Failure
from graphmill_models.tensors import Tensor
from graphmill_scheduler.jobs import cancellations, retention
from graphmill_scheduler.queries import curves
from graphmill_scheduler.sessions import checkpoints, events, sessions
from tests.scheduler.store.stage import TRAINING


def test_a_deleted_result_gives_its_bytes_back_without_waiting_for_the_hold(stage):
    stage.add("g"), stage.join(), stage.ready("g")
    stage.submit("g")
    worker, task = stage.take()
    blob = stage.upload(bytes(100_000))
    outputs = {"output": Tensor("uint8", (100_000,), blob=blob)}
    stage.report(worker, task, Report([Outcome(task.jobs[0].id, "succeeded", outputs)]))
    assert stage.write(retention.delete_results, stage.tenant, Selection(graph="g"), None)[0] == 2
    stage.sweep(after=100)
    assert not stage.sql("SELECT 1 FROM blobs WHERE digest = :blob AND ready", blob=blob)
    assert stage.inline_bytes() < 1000


def test_a_resume_spares_none_of_the_steps_that_were_queued_before_it(stage):
    stage.add("train", stop_on_failure=True, **TRAINING), stage.join(), stage.ready("train")
    first, *rest = (stage.submit("train") for _ in range(3))
    saving = stage.command(Checkpoint("epoch"))
    worker, task = stage.take()
    stage.change(sessions.pause, True)
    stage.report(worker, task, Report([Outcome(task.jobs[0].id, "failed", error=Failure("no"))]))
    assert stage.state().stopped == f"job {first} failed: no"
    stage.change(sessions.pause, False)
    later = stage.submit("train")
    stage.play()
    assert stage.statuses(*rest, saving, later) == [*["cancelled"] * 3, "succeeded"]


def test_an_evaluation_that_is_no_better_saves_nothing_and_uses_up_patience(stage):
    stage.add("train", summary=("loss",), **TRAINING), stage.add("score"), stage.join()
    for _ in range(4):
        stage.submit("train")
        stage.command(KeepBest("best", [stage.submit("score")], lowest="loss", patience=2))
    assert [task.kind for task in stage.play()].count("checkpoint") == 1
    found = stage.look(events.evaluations, 0).evaluations
    assert [(one.step, one.best) for one in found] == [(1, True), (2, False), (3, False)]
    assert stage.look(checkpoints.listing).checkpoints[-1].metrics == {"output": 1.0, "loss": 0.5}
    assert stage.look(curves.read, "train").curves[0].steps == [0, 1, 2]
    assert stage.inline_bytes()


@pytest.mark.parametrize("status", ["succeeded", "cancelled"])
def test_a_checkpoint_shares_the_fate_of_a_step_that_is_cancelled_as_it_runs(stage, status):
    stage.add("train", **TRAINING), stage.join(), stage.ready("train")
    step, saving = stage.submit("train"), stage.command(Checkpoint("epoch"))
    worker, task = stage.take()
    stage.write(cancellations.cancel, stage.tenant, step)
    stage.report(worker, task, Report([Outcome(task.jobs[0].id, status)]))
    stage.play()
    assert stage.statuses(step, saving) == [status] * 2


def test_results_that_an_evaluation_waits_to_read_are_not_deleted(stage):
    stage.add("score"), stage.join(), stage.ready("score")
    first = stage.submit("score")
    stage.play(), stage.change(sessions.pause, True)
    judging = stage.command(KeepBest("best", [first, stage.submit("score")], lowest="loss"))
    assert stage.write(retention.delete_results, stage.tenant, Selection(ids=[first]), None)[0] == 0
    stage.change(sessions.pause, False), stage.play()
    assert stage.statuses(judging) == ["succeeded"]
    assert stage.write(retention.delete_results, stage.tenant, Selection(ids=[first]), None)[0] == 1
