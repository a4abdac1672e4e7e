"""Fencing, lost messages, blame, drain and fair share."""

import pytest

from graphmill_models import limits
from graphmill_models.api.fleet import SetTenant
from graphmill_models.api.jobs import Item, Submit
from graphmill_models.api.protocol import Context, ContextKey, Outcome, Registration, Report
from graphmill_models.errors import Conflict, NotFound
from graphmill_scheduler.commands import deletion, graphs
from graphmill_scheduler.fleet import workers
from graphmill_scheduler.jobs import submissions
from graphmill_scheduler.tenants import tenants
from tests.scheduler.store.stage import GRACE, TRAINING, Stage, floats, ids_of


@pytest.fixture
def worker(stage):
    stage.add("g", max_batch=8)
    worker = stage.join()
    stage.ready("g")
    return worker


def submit_many(stage, count, graph="g"):
    return stage.change(submissions.submit, graph, Submit([Item({"x": floats(1.0)})] * count))


def test_an_expired_workers_report_changes_nothing(stage, worker):
    job = stage.submit("g")
    _, stale = stage.take()
    stage.write(workers.expire, [worker])
    heir = stage.join()
    assert not stage.finish(worker, stale)
    with pytest.raises(NotFound):
        stage.beat(worker)
    stage.play()
    assert (stage.info(job).worker, stage.info(job).attempts) == (heir, 2)


def test_a_repeated_report_is_accepted_and_ends_nothing_twice(stage, worker):
    job = stage.submit("g")
    _, task = stage.take()
    assert [stage.finish(worker, task), stage.finish(worker, task)] == [True, True]
    assert [ended.result.id for ended in stage.ended].count(job) == 1


def test_a_task_in_hand_keeps_its_lease_and_a_lost_one_goes_elsewhere(stage, worker):
    job = stage.submit("g")
    _, task = stage.take()
    other = stage.join()
    stage.beat(worker, [])
    stage.now += 1000 * GRACE
    stage.beat(worker, [task.id])
    assert not stage.leases
    stage.beat(worker, [])
    assert [(holder, ids_of(again)) for holder, again in [stage.take()]] == [(other, [job])]


def test_a_heartbeat_that_was_held_up_costs_no_lease_granted_since_the_last(stage, worker):
    job = stage.submit("g")
    _, task = stage.take()
    stage.now += 2 * GRACE
    stage.beat(worker, [])
    assert stage.finish(worker, task)
    assert stage.info(job).attempts == 1


def test_a_message_lost_just_before_the_clock_is_put_back_is_still_missed(stage, worker):
    job = stage.submit("g")
    stage.take()
    stage.now -= 3600
    for _ in range(3):
        stage.beat(worker, [])
        stage.now += GRACE
    assert ids_of(stage.take()[1]) == [job]


def test_only_the_job_that_kills_its_worker_alone_three_times_fails(stage, worker):
    poison, *others = submit_many(stage, 4)
    deaths = 0
    while stage.leases:
        worker, task = stage.take()
        if poison in ids_of(task):
            assert deaths == 0 or (len(task.jobs), stage.leases) == (1, [])
            deaths += 1
            stage.kill(worker)
            stage.join()
        else:
            stage.finish(worker, task)
    assert deaths == 1 + 3
    assert "signal 9" in stage.result(poison).error.error
    assert stage.statuses(*others) == ["succeeded"] * 3


def test_a_worker_that_only_falls_silent_counts_against_no_job(stage, worker):
    job = stage.submit("g")
    for _ in range(5):
        stage.leases.clear()
        stage.write(workers.expire, [worker])
        worker = stage.join()
    stage.play()
    assert stage.statuses(job) == ["succeeded"]


def test_a_large_task_stays_out_of_the_broker(stage, worker):
    stage.submit("g")
    assert 0 < len(stage.leases[0].payload) < 1000
    stage.finish(*stage.take(), seconds=1e-6)
    stage.change(submissions.submit, "g", Submit([Item({"x": floats(*[1.0] * 64)})] * 300))
    assert stage.leases[0].payload is None
    assert sum(len(work.inputs["x"].data) for work in stage.take()[1].jobs) > limits.INLINE_BYTES


def test_a_drained_worker_has_saved_its_sessions_and_takes_nothing(stage, worker):
    stage.add("train", **TRAINING)
    stage.submit("train")
    stage.play()
    assert stage.state().home == worker
    assert stage.beat(worker, leaving=True).state == "draining"
    waiting = stage.submit("train")
    assert [task.kind for task in stage.play()] == ["checkpoint"]
    assert (stage.beat(worker).state, stage.state().home) == ("drained", None)
    assert "drained" in stage.info(waiting).waiting_for
    stage.write(workers.resume, worker)
    stage.play()
    assert stage.statuses(waiting) == ["succeeded"]


def test_a_worker_is_told_to_release_what_nothing_will_use(stage, worker):
    stage.submit("g")
    _, task = stage.take()
    keys = [ContextKey(task.session), ContextKey(task.session, task.revision)]
    contexts = [Context(key, "default", "s", None, 4) for key in keys]
    stage.change(graphs.remove, "g")
    assert stage.beat(worker, [task.id], contexts).release == []
    stage.finish(worker, task)
    assert stage.beat(worker, [], contexts).release == keys[1:]
    stage.change(deletion.delete_session)
    assert stage.beat(worker, [], contexts).release == keys


def test_a_worker_of_another_protocol_is_refused(stage):
    with pytest.raises(Conflict, match=r"Graphmill 9\.0.*protocol 99"):
        stage.write(workers.register, "w", Registration(99, "9.0", "box", 1, "cpu", "x", "2", 1))


def test_a_job_says_when_no_worker_fits(stage, worker):
    stage.session = "gpu"
    stage.open(device="sm_90").add("g")
    job = stage.submit("g")
    assert "no worker fits" in stage.info(job).waiting_for
    assert "cpu (x86_64)" in stage.info(job).waiting_for
    stage.join("cuda:0", "sm_90", memory=3)
    assert "needs 4 B and the largest budget is 3 B" in stage.info(job).waiting_for
    roomy = stage.join("cuda:1", "sm_90")
    stage.play()
    assert stage.info(job).worker == roomy


def test_tasks_that_only_move_bytes_do_not_keep_both_slots(stage):
    stage.add("g")
    stage.join()
    stage.submit("g")
    stage.play()
    hog = Stage(stage.database, "hog").open()
    hog._publish = stage._publish
    hog.add("g")
    hog.build("g")
    stage.play()
    stage.submit("g")
    stage.finish(*stage.take(), seconds=0.9)
    submit_many(hog, 20)
    stage.submit("g")
    before = 0
    while (leased := stage.take())[1].tenant == "hog":
        outcomes = [Outcome(work.id, "succeeded") for work in leased[1].jobs]
        stage.report(*leased, Report(outcomes, seconds=0.001, transfers=1.0))
        before += 1
    assert before <= 3


def test_device_time_follows_the_weights_however_early_one_tenant_flooded(stage):
    stage.add("g")
    stage.join()
    submit_many(stage, 300)
    for _ in range(100):
        stage.finish(*stage.take(), seconds=0.5)
    late = Stage(stage.database, "late").open()
    late.add("g")
    stage.write(tenants.configure, "late", SetTenant(weight=2))
    submit_many(late, 300)
    served = []
    for _ in range(90):
        worker, task = stage.take()
        stage.finish(worker, task, seconds=0.5)
        served.append(task.tenant)
    assert served.index("late") <= 2
    assert served.count("late") == pytest.approx(60, abs=5)
