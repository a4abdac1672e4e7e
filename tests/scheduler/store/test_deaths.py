"""Jobs that kill their workers: finding them, and keeping them out of everyone else's way."""

import pytest

from graphmill_models.api.fleet import SetTenant
from graphmill_models.api.jobs import Item, Submit
from graphmill_models.api.protocol import Farewell, Overstay
from graphmill_scheduler.commands import deletion
from graphmill_scheduler.fleet import confinement, workers
from graphmill_scheduler.jobs import submissions
from graphmill_scheduler.policy import deaths
from tests.scheduler.store.stage import GRACE, TRAINING, Stage, floats, ids_of


def submit_many(stage, graph, count):
    return stage.change(submissions.submit, graph, Submit([Item({"x": floats(1.0)})] * count))


def step(stage, poison):
    """Plays the oldest task, and gives it. If it has a poisonous job, its worker is replaced."""
    worker, task = stage.take()
    if poison & set(ids_of(task)):
        stage.kill(worker, holder=task.id)
        stage.join()
    else:
        stage.finish(worker, task, seconds=1e-6 * len(task.jobs))
    return task


@pytest.fixture
def bystander(stage):
    """Another tenant, whose leases arrive on the same broker."""
    other = Stage(stage.database, "bystander").open()
    other._publish = stage._publish
    other.add("g")
    return other


@pytest.mark.parametrize("options", [{"max_batch": 1024}, TRAINING], ids=["readers", "writers"])
def test_the_culprit_in_a_large_task_is_found_in_few_tasks(stage, options):
    stage.add("g", **options)
    worker = stage.join()
    stage.submit("g")
    while stage.leases:
        step(stage, set())
    stage.kill(worker, crashed=False)
    jobs = submit_many(stage, "g", 960)
    poison = {jobs[700]}
    stage.join()
    played = []
    while stage.leases:
        played.append(step(stage, poison))
    fatal = [len(task.jobs) for task in played if poison & set(ids_of(task))]
    assert fatal == [960, 30, 1, 1, 1]
    assert len(played) < 75
    assert stage.sql("SELECT id FROM jobs WHERE status <> 'succeeded'") == [(int(jobs[700], 16),)]


def test_a_bystander_waits_through_one_death_however_many_jobs_kill(stage, bystander):
    stage.add("g")
    stage.join()
    stage.ready("g")
    bystander.build("g")
    stage.play()
    poison = set(submit_many(stage, "g", 20))
    for _ in range(12):
        job, died = bystander.submit("g"), 0
        while bystander.statuses(job) != ["succeeded"]:
            # The worst order: of the tasks on a worker, the poisonous one starts first.
            stage.leases.sort(key=lambda lease: lease.payload and job in _held(stage, lease))
            died += step(stage, poison).tenant == stage.tenant
        assert died <= 1
        stage.sweep(after=deaths.LONGEST_REST_SECONDS)
    seconds = charged(stage)
    assert seconds[stage.tenant] > 10 * deaths.RESTART_SECONDS > 1 > seconds["bystander"]


def test_a_killer_that_is_owed_much_lets_a_bystander_by_once(stage, bystander):
    stage.add("g")
    worker = stage.join()
    stage.ready("g")
    stage.write(confinement.configure, stage.tenant, SetTenant(weight=100))
    bystander.build("g")
    stage.play()
    bystander.submit("g")
    stage.finish(*stage.take(), seconds=60)
    submit_many(stage, "g", 20)
    submit_many(bystander, "g", 20)
    stage.kill(worker, holder=stage.take()[1].id)
    stage.join()
    order = [step(stage, set()).tenant for _ in range(3)]
    assert order == ["bystander", stage.tenant, stage.tenant]


def charged(stage):
    return dict(stage.sql("SELECT name, device_seconds FROM tenants"))


def test_deleting_a_session_pays_for_its_running_task_and_not_for_one_that_waits(stage, bystander):
    stage.add("g")
    stage.join()
    stage.submit("g")
    bystander.submit("g")
    assert len(stage.leases) == 2
    stage.now += 600
    bystander.change(deletion.delete_session)
    stage.change(deletion.delete_session)
    assert charged(stage) == {stage.tenant: 600, "bystander": 0}


def test_a_jump_of_the_clock_is_not_charged_as_device_time(stage):
    stage.add("g")
    worker = stage.join()
    stage.submit("g")
    _, task = stage.take()
    for seconds in (2, 3600, 2):
        stage.now += seconds
        stage.beat(worker, [task.id])
    stage.kill(worker, holder=task.id)
    assert charged(stage) == {stage.tenant: 2 + 5 * GRACE + 2 + deaths.RESTART_SECONDS}


def test_a_restart_to_stop_a_job_puts_its_tenant_behind_the_others(stage, bystander):
    stage.add("g")
    worker = stage.join()
    stage.ready("g")
    bystander.build("g")
    stage.play()
    submit_many(stage, "g", 20)
    bystander.submit("g")
    stage.leases.clear()
    stage.write(workers.farewell, worker, Farewell(False, "", overstay=Overstay(stage.tenant)))
    stage.join()
    assert stage.take()[1].tenant == "bystander"
    assert charged(stage)[stage.tenant] >= deaths.RESTART_SECONDS > charged(stage)["bystander"]


def _held(stage, lease):
    rows = stage.sql("SELECT id FROM jobs WHERE task = :task", task=lease.task)
    return [f"{number:x}" for (number,) in rows]


def test_a_graph_that_keeps_killing_rests_ever_longer_while_its_neighbours_run(stage):
    stage.add("bad")
    stage.add("good")
    stage.join()
    stage.ready("bad", "good")
    poison = submit_many(stage, "bad", 5)
    rests = []
    for _ in range(4):
        while stage.leases:
            step(stage, set(poison))
        assert "workers in a row have died" in stage.info(poison[-1]).waiting_for
        neighbour = stage.submit("good")
        assert [ids_of(task) for task in stage.play()] == [[neighbour]]
        began = stage.now
        while not stage.leases:
            stage.sweep(after=1)
        rests.append(stage.now - began)
    assert rests == [2, 4, 8, 16]
    stage.play()
    assert stage.statuses(poison[-1]) == ["succeeded"]
    assert stage.sql("SELECT max(deaths) FROM revisions") == [(0,)]


def test_a_rest_ends_if_the_clock_is_put_back():
    assert deaths.is_resting(100, 1)
    assert not deaths.is_resting(100, -3600)
