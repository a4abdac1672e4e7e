import math

import pytest

from graphmill_models.api.jobs import Item, Submit
from graphmill_models.api.protocol import Context, ContextKey, Outcome, Report
from graphmill_models.tensors import Tensor
from graphmill_scheduler.commands import deletion
from graphmill_scheduler.jobs import submissions
from graphmill_scheduler.queries import curves, surveys, workers
from graphmill_scheduler.sessions import events, sessions
from graphmill_scheduler.tenants import tenants
from tests.scheduler.store.stage import GRACE, Stage, floats


def queue(stage, graph, count, values=1):
    items = [Item({"x": floats(*[1.0] * values)})] * count
    return stage.change(submissions.submit, graph, Submit(items))


def timed(stage, **seconds):
    """Adds graphs whose jobs of one value took that long, and leaves no worker."""
    worker = stage.join()
    for graph, taken in seconds.items():
        stage.add(graph)
        stage.ready(graph)
        stage.submit(graph)
        stage.finish(*stage.take(), seconds=taken)
    stage.kill(worker, crashed=False)


def waiting_seconds(stage):
    return stage.read(surveys.workload, None).waiting_seconds


def test_work_shows_as_waiting_before_any_worker_has_existed(stage):
    stage.add("g")
    assert waiting_seconds(stage) == 0
    stage.submit("g")
    assert waiting_seconds(stage) > 0


def test_waiting_work_follows_the_measured_cost_and_the_size_of_inputs(stage):
    timed(stage, g=0.5)
    queue(stage, "g", 100, values=4)
    assert waiting_seconds(stage) == pytest.approx(100 * 4 * 0.5)


def test_a_queue_of_two_graphs_is_not_judged_by_its_front_alone(stage):
    timed(stage, quick=0.1, slow=2.0)
    queue(stage, "quick", 500)
    queue(stage, "slow", 50)
    assert waiting_seconds(stage) == pytest.approx(500 * 0.1 + 50 * 2.0)


def test_a_paused_or_deleted_session_asks_for_no_device(stage):
    timed(stage, g=0.5)
    queue(stage, "g", 3)
    stage.change(sessions.pause, True)
    workload = stage.read(surveys.workload, None)
    assert (workload.queued, workload.waiting_seconds) == (3, 0)
    stage.change(deletion.delete_session)
    assert stage.read(surveys.workload, None).sessions == []
    assert stage.read(surveys.depths) == {}


def test_a_tenant_sees_its_own_work_and_no_other(stage):
    other = Stage(stage.database, "other", "theirs").open()
    timed(stage, g=5.0)
    other.add("g")
    queue(stage, "g", 5)
    worker = stage.join()
    queue(other, "g", 2)

    ours, theirs = (stage.read(surveys.workload, name) for name in ("default", "other"))
    assert {(t.worker, t.session, t.graph, t.kind, t.jobs) for t in ours.tasks} == {
        (worker, "s", "g", "run", 1)
    }
    assert (theirs.tasks, [load.session for load in theirs.sessions]) == ([], ["theirs"])
    assert stage.read(surveys.depths) == {"default": (3, 2), "other": (2, 0)}


def test_no_count_includes_a_first_build_whether_it_waits_or_runs(stage):
    def counts():
        workload, [load] = stage.read(surveys.workload, None), stage.read(surveys.fleet).sessions
        [tenant], state = stage.read(tenants.listing), stage.state()
        return {
            *((each.queued, each.running) for each in (workload, load, state)),
            stage.read(surveys.depths)["default"],
            (tenant.waiting, 0),
        }

    for name in "abc":
        stage.add(name)
        stage.submit(name)
    assert counts() == {(3, 0)}
    stage.join()
    assert [lease.kind for lease in stage.leases] == ["build"]
    assert counts() == {(3, 0)}


def unfit(stage):
    workload = stage.read(surveys.workload, None)
    return workload.unfit, [load.waiting_for for load in workload.unfit_sessions]


def test_work_that_lacks_its_device_is_unfit_until_one_joins_or_it_is_paused(stage):
    gpu = Stage(stage.database, session="gpu").open(device="cuda")
    gpu.add("g")
    job, *_ = queue(gpu, "g", 7)
    stage.join()
    assert unfit(stage) == (7, [gpu.info(job).waiting_for])
    gpu.change(sessions.pause, True)
    assert unfit(stage) == (0, [])
    gpu.change(sessions.pause, False)
    stage.join("cuda:0", "sm_90")
    assert unfit(stage) == (0, [])


def test_only_the_jobs_of_a_graph_that_is_too_large_are_unfit(stage):
    stage.add("large", {"v": 0.0}, shape=(64, 1, 1, 1))
    stage.add("small")
    stage.join(memory=100)
    job, *_ = queue(stage, "large", 4)
    stage.play()
    assert "more memory" in (reason := stage.info(job).waiting_for)
    assert unfit(stage) == (4, [reason])
    queue(stage, "small", 9)
    stage.finish(*stage.take())
    assert stage.state().queued > 4
    assert unfit(stage) == (4, [reason])


def test_a_worker_is_unreached_from_a_lost_task_until_one_is_seen_to_arrive(stage):
    def after(seconds, in_hand=()):
        for _ in range(seconds):
            stage.now += 1
            stage.beat(worker, in_hand)
        return stage.read(workers.out_of_touch, None, GRACE, 10.0)

    stage.add("g")
    worker = stage.join()
    stage.submit("g")
    assert after(2) == ([], [])
    assert after(3) == after(20) == ([], [worker])
    assert after(7, [stage.leases[-1].task]) == ([], [])
    stage.now += 6
    assert after(0) == ([worker], [])


def test_the_fleet_survey_sums_what_workers_hold_and_finds_drift(stage):
    stage.add("g")
    worker = stage.join("cuda:1", "sm_90", memory=4096)
    stage.ready("g")
    stage.submit("g")
    _, task = stage.take()
    held = [Context(ContextKey(task.session), "default", "s", None, size) for size in (100, 20)]
    stage.beat(worker, [task.id], held)
    stage.report(worker, task, Report([Outcome(task.jobs[0].id, "succeeded")], drift="step 3"))

    survey = stage.read(surveys.fleet)
    assert survey.workers == [surveys.WorkerMemory("cuda", "active", 4096, 120)]
    assert (survey.broken_sessions, survey.drifted_sessions) == (0, 1)


def summarise(stage, rows):
    def record(tx):
        session = sessions.find(tx, stage.tenant, stage.session)
        for step, values in enumerate(rows):
            events.record(tx, session, "summary", "g", step, values)

    stage.add("g", summary=("loss",))
    stage.write(record)
    return stage.look(curves.read, "g")


def test_a_long_curve_is_thinned_and_keeps_both_ends(stage):
    found = summarise(stage, [{"loss": floats(step)} for step in range(1500)])
    [curve] = found.curves
    assert found.stride == 4
    assert curve.steps == curve.values == [*range(0, 1500, 4), 1499]


def test_curves_hold_single_numbers_with_gaps_where_they_are_not_finite(stage):
    others = {"row": floats(1, 2), "half": Tensor("bfloat16", (), b"\xc0\x3f")}
    found = summarise(stage, [{"loss": floats(x), **others} for x in (2, math.nan, math.inf)])
    assert {curve.name: curve.values for curve in found.curves} == {
        "loss": [2, None, None],
        "half": [1.5] * 3,
    }
