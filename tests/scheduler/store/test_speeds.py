"""In a fleet of CPUs and GPUs, a graph goes where it has been measured to be fastest."""

import pytest

from graphmill_models.api.fleet import SetTenant
from graphmill_models.api.jobs import Item, Submit
from graphmill_models.api.protocol import Context, ContextKey
from graphmill_scheduler.jobs import submissions
from graphmill_scheduler.policy.speeds import STALE_TASKS
from graphmill_scheduler.tenants import tenants
from tests.scheduler.store.stage import TRAINING, Stage, floats


def join_a_gpu(stage, arch="sm_90"):
    return stage.join("cuda:0", arch)


def work(stage, seconds):
    """Finishes the next task in its worker's `seconds` a job. The worker keeps the session."""
    worker, task = stage.take()
    stage.finish(worker, task, seconds=seconds[worker] * len(task.jobs))
    stage.beat(worker, contexts=[Context(ContextKey(task.session), "default", "s", None, 1)])
    return worker, task


def run_one_by_one(stage, count, seconds):
    places = []
    for _ in range(count):
        job = stage.submit("g")
        while stage.leases:
            work(stage, seconds)
        places.append(stage.info(job).worker)
    return places


def test_an_untimed_graph_tries_the_gpu_first_unless_its_session_names_the_cpu(stage):
    cpu, gpu = stage.join(), join_a_gpu(stage)
    named = Stage(stage.database, session="named").open(device="cpu")
    for session, expected in ((stage, gpu), (named, cpu)):
        session.add("g")
        assert run_one_by_one(session, 2, {cpu: 0.1, gpu: 0.01}) == [expected] * 2


@pytest.mark.parametrize(
    ("on_cpu", "on_gpu", "expected"),
    [(0.1, 0.01, "gggggg"), (0.1, 0.5, "gggccc"), (0.0001, 0.00001, "cccccc")],
    ids=["faster", "slower", "not worth loading"],
)
def test_a_session_on_a_cpu_tries_a_gpu_that_joins_and_stays_if_that_is_faster(
    stage, on_cpu, on_gpu, expected
):
    stage.add("g")
    cpu = stage.join()
    run_one_by_one(stage, 2, {cpu: on_cpu})
    gpu = join_a_gpu(stage)
    places = run_one_by_one(stage, 6, {cpu: on_cpu, gpu: on_gpu})
    assert "".join("c" if place == cpu else "g" for place in places) == expected


@pytest.fixture
def measured(stage):
    """A CPU that takes 0.25 s a job and a GPU that takes 0.01 s, which both hold the session."""
    stage.add("g", max_batch=64)
    seconds = {(cpu := stage.join()): 0.25}
    run_one_by_one(stage, 1, seconds)
    seconds[gpu := join_a_gpu(stage)] = 0.01
    assert run_one_by_one(stage, 3, seconds) == [gpu] * 3
    return cpu, gpu, seconds


def test_one_slow_task_does_not_lose_the_gpu_and_a_bad_spell_not_for_ever(stage, measured):
    cpu, gpu, seconds = measured
    run_one_by_one(stage, 1, {gpu: 5.0})
    assert run_one_by_one(stage, 1, seconds) == [gpu]
    assert run_one_by_one(stage, 16, {**seconds, gpu: 5.0})[-1] == cpu
    assert run_one_by_one(stage, STALE_TASKS + 5, seconds)[-4:] == [gpu] * 4


def test_a_long_backlog_uses_both_in_tasks_sized_for_each(stage, measured):
    cpu, gpu, seconds = measured
    stage.change(submissions.submit, "g", Submit([Item({"x": floats(1.0)})] * 4000))
    sizes = {cpu: set(), gpu: set()}
    for _ in range(8):
        worker, task = work(stage, seconds)
        sizes[worker].add(len(task.jobs))
    assert sizes == {cpu: {4}, gpu: {64}}


def test_a_job_waits_for_a_busy_gpu_only_as_long_as_the_cpu_would_lose(stage, measured):
    cpu, gpu, _ = measured
    for _ in range(3):
        stage.submit("g")
    assert [lease.worker for lease in stage.leases] == [gpu, gpu]
    other = Stage(stage.database, session="urgent").open(device="cuda", priority=9)
    other.leases, other.now = stage.leases, stage.now
    other.add("g")
    for _ in range(4):
        other.submit("g")
    stage.sweep(after=0.3)
    assert [lease.worker for lease in stage.leases] == [gpu, gpu, cpu]


@pytest.mark.parametrize(
    ("options", "cap"),
    [({}, None), ({"device": "cpu"}, None), ({"deterministic": True}, None), ({}, 1)],
    ids=["free", "pinned", "deterministic", "capped"],
)
def test_training_on_a_cpu_is_saved_and_moves_to_an_idle_gpu(database, options, cap):
    stage = Stage(database).open(**options)
    stage.write(tenants.configure, stage.tenant, SetTenant(max_devices=cap))
    stage.add("g", **TRAINING)
    steps, seconds = [stage.submit("g") for _ in range(12)], {(cpu := stage.join()): 2.0}
    for _ in range(3):
        work(stage, seconds)
    seconds[gpu := join_a_gpu(stage)] = 0.1
    saves = 0
    while stage.leases:
        stage.now += 2
        saves += work(stage, seconds)[1].kind == "checkpoint"
    assert stage.statuses(*steps) == ["succeeded"] * 12
    first, last = (stage.info(step).worker for step in (steps[0], steps[-1]))
    assert (first, last, saves) == ((cpu, cpu, 0) if options or cap else (cpu, gpu, 1))
