"""Positions, the write barrier, priorities, chains and streams."""

import pytest

from graphmill_models.api.protocol import Outcome, Report
from graphmill_models.api.variables import Close, Get
from graphmill_models.errors import Conflict, Failure, InvalidInput, NotFound
from graphmill_models.tensors import Output
from graphmill_scheduler.commands import graphs
from graphmill_scheduler.jobs import cancellations
from graphmill_scheduler.sessions import sessions
from tests.scheduler.store.stage import TRAINING, floats, ids_of


@pytest.fixture
def built(stage):
    """A session with a reading and a training graph, both built, and no worker."""
    stage.add("read")
    stage.add("train", **TRAINING)
    worker = stage.join()
    stage.ready("read", "train")
    stage.kill(worker, crashed=False)
    return stage


def order(tasks):
    return [job for task in tasks for job in ids_of(task)]


def test_priority_reorders_jobs_only_between_two_writers(built):
    low, high = built.submit("read"), built.submit("read", priority=5)
    step = built.submit("train")
    later, urgent = built.submit("read"), built.submit("read", priority=9)
    built.join()
    assert order(built.play()) == [high, low, step, urgent, later]
    assert [built.info(job).version for job in (low, step, urgent)] == [0, 0, 1]


def test_what_an_urgent_job_waits_for_goes_ahead_of_other_sessions(built):
    step = built.submit("train")
    built.submit("read", priority=9)
    built.session = "other"
    built.open().add("read")
    built.submit("read", priority=5)
    built.join()
    assert ids_of(built.take()[1]) == [step]


def test_a_writer_is_its_sessions_only_task(built):
    reads = [built.submit("read"), built.submit("read")]
    step, after = built.submit("train"), built.submit("read")
    built.join(), built.join()
    first, second = built.take(), built.take()
    assert order([first[1], second[1]]) == reads
    built.finish(*first)
    assert not built.leases
    assert built.info(step).waiting_for == "the jobs submitted before it to end"
    built.finish(*second)
    assert [lease.kind for lease in built.leases] == ["run"]
    assert built.info(after).waiting_for == f"the write before it, job {step}"


def test_one_task_carries_many_steps_once_they_are_timed(built):
    steps = [built.submit("train") for _ in range(9)]
    built.join()
    tasks = built.play()
    assert [len(task.jobs) for task in tasks] == [1, 8]
    assert [built.info(job).version for job in steps] == list(range(9))
    assert built.graph("train").steps == 9


def test_a_graph_is_a_writer_until_its_first_build_says_otherwise(stage):
    stage.add("counter")
    assert stage.graph("counter").writes
    jobs = [stage.submit("counter") for _ in range(2)]
    stage.join(), stage.join()
    worker, task = stage.take()
    assert (task.kind, stage.leases) == ("build", [])
    stage.finish(worker, task, written=["w"])
    assert [(ids_of(task), task.writes) for task in stage.play()] == [([j], True) for j in jobs]
    assert stage.variables()["w"].version == 2


def test_a_failed_build_fails_the_jobs_behind_it_and_is_tried_again(stage):
    stage.add("g")
    doomed = stage.submit("g")
    stage.join()
    worker, task = stage.take()
    stage.report(worker, task, Report([Outcome(task.jobs[0].id, "failed", error=Failure("no"))]))
    assert stage.result(doomed).error.error == "the graph 'g' could not be built: no"
    again = stage.submit("g")
    stage.play()
    assert stage.statuses(again) == ["succeeded"]


def test_a_cancelled_reader_still_holds_back_a_write_until_its_task_ends(built):
    reader = built.submit("read")
    built.join()
    worker, task = built.take()
    write = built.submit("train")
    assert built.write(cancellations.cancel, "default", reader) == "cancelled"
    assert built.beat(worker, [task.id]).cancel == [task.jobs[0].id]
    assert built.statuses(write) == ["queued"]
    built.finish(worker, task)
    assert built.statuses(reader, write) == ["cancelled", "running"]


def test_a_cancel_can_come_too_late_for_a_leased_writer(built):
    step = built.submit("train")
    built.join()
    assert built.write(cancellations.cancel, "default", step) == "running"
    built.play()
    assert (built.statuses(step), built.state().version) == (["succeeded"], 1)


def test_a_job_that_misses_its_deadline_fails_without_running(built):
    late, patient = built.submit("read", deadline=5), built.submit("read", deadline=60)
    built.now += 6
    built.join()
    assert order(built.play()) == [patient]
    assert "deadline" in built.result(late).error.error


def test_a_paused_session_starts_nothing(built):
    built.change(sessions.pause, True)
    job = built.submit("read")
    built.join()
    assert (built.leases, built.info(job).waiting_for) == ([], "the session to be resumed")
    built.change(sessions.pause, False)
    assert order(built.play()) == [job]


def test_accepted_jobs_outlive_the_removal_of_their_graph_and_a_close(built):
    step = built.submit("train")
    built.change(graphs.remove, "train")
    closing = built.command(Close())
    with pytest.raises(Conflict, match="closed"):
        built.submit("read")
    built.join()
    assert [task.kind for task in built.play()] == ["run", "checkpoint"]
    assert built.statuses(step, closing) == ["succeeded", "succeeded"]
    assert built.result(built.command(Get("w"))).outputs["output"] == built.value(1.0)


def test_a_chained_job_gets_its_predecessors_output_and_passes_on_its_priority(built):
    other, first = built.submit("read"), built.submit("read", floats(7.0))
    second = built.submit("read", Output(first, "output"), priority=3)
    assert built.info(second).waiting_for.startswith("a worker")
    built.join()
    assert built.info(second).waiting_for == f"an output of job {first}"
    tasks = built.play()
    assert order(tasks) == [first, other, second]
    assert tasks[0].jobs[0].chained
    assert tasks[2].jobs[0].inputs["x"].origin == Output(first, "output")
    assert built.result(second).outputs["output"].data == floats(7.0).data


def test_a_cancellation_runs_down_a_chain_at_once(built):
    first = built.submit("read")
    second = built.submit("read", Output(first, "output"))
    third = built.submit("train", Output(second, "output"))
    built.write(cancellations.cancel, "default", first)
    late = built.submit("read", Output(first, "output"))
    assert built.statuses(second, third, late) == ["cancelled"] * 3
    assert first in built.result(second).error.error
    assert second in built.result(third).error.error


def test_a_chain_is_checked_as_far_as_it_can_be(built):
    first = built.submit("read")
    with pytest.raises(InvalidInput, match="no output named 'nope'"):
        built.submit("read", Output(first, "nope"))
    with pytest.raises(NotFound):
        built.submit("read", Output("abc", "output"))
    misfit = built.submit("read", Output(first, "loss"))
    built.join()
    built.play()
    assert "must have 1 axes" in built.result(misfit).error.error


def test_a_stream_keeps_its_order_past_a_cancelled_job(built):
    built.change(sessions.open_stream, "one")
    jobs = [built.submit("read", stream="one", priority=at) for at in range(4)]
    built.write(cancellations.cancel, "default", jobs.pop(1))
    built.join(), built.join()
    assert len(built.leases) == 1
    assert order(built.play()) == jobs
    assert len({built.info(job).worker for job in jobs}) == 1
