"""What confining a tenant does to its work, and what its own workers' word counts for."""

import math

import pytest

from graphmill_models.api import protocol
from graphmill_models.api.fleet import SetTenant
from graphmill_models.api.protocol import Context, ContextKey, Registration, Save
from graphmill_models.errors import InvalidInput, Overloaded
from graphmill_scheduler.fleet import confinement, tasks, workers
from graphmill_scheduler.policy.demands import Hardware
from graphmill_scheduler.sessions import checkpoints
from tests.scheduler.store.stage import TRAINING, ids_of

HELLO = Registration(protocol.VERSION, "0", "box", 1, "cpu", "x86_64", "2", 1 << 30, polls=True)


def dedicate(stage, name="own", tenant="default"):
    stage.write(workers.register, name, HELLO, tenant)
    return name


def confine(stage, confined=True):
    stage.write(confinement.configure, stage.tenant, SetTenant(confined=confined))


def test_confining_takes_back_a_shared_workers_task_its_unsaved_steps_and_its_memory(stage):
    stage.add("train", **TRAINING)
    shared = stage.join()
    done = stage.submit("train")
    stage.play()
    running = stage.submit("train")
    _, task = stage.take()
    held = [Context(ContextKey(task.session), "default", "s", None, 1)]
    assert stage.beat(shared, [task.id], held).release == []

    confine(stage)
    assert not stage.finish(shared, task)
    assert stage.beat(shared, [], held).release == [held[0].key]
    assert (stage.statuses(done, running), stage.leases) == (["succeeded", "queued"], [])

    own = dedicate(stage)
    assert [lease.payload for lease in stage.leases] == [None]
    worker, task = stage.take()
    assert (worker, ids_of(task)) == (own, [running])
    assert len(stage.read(tasks.state, own, task.id, True).log) == 1
    confine(stage)
    assert stage.finish(own, task)


def test_jobs_that_wait_already_follow_a_change_of_confinement(stage):
    stage.add("g")
    job = stage.submit("g")
    confine(stage)
    stage.join()
    assert (stage.statuses(job), stage.leases) == (["queued"], [])
    confine(stage, False)
    stage.play()
    assert stage.statuses(job) == ["succeeded"]


def test_a_mistake_in_placement_leases_nothing_to_a_foreign_worker(stage, monkeypatch, caplog):
    monkeypatch.setattr(Hardware, "fits", lambda *_: True)
    stage.add("g")
    dedicate(stage, tenant="other")
    dedicate(stage, "second in line")
    stage.submit("g")
    assert (stage.leases, "own may not serve" in caplog.text) == ([], True)


@pytest.mark.parametrize("seconds", [1e300, -1e300, math.nan])
def test_a_dedicated_workers_times_move_nobodys_turn(stage, seconds):
    stage.add("g")
    dedicate(stage)
    stage.ready("g")
    stage.submit("g")
    stage.now += 2
    assert stage.finish(*stage.take(), seconds=seconds)
    [(used, total, cost)] = stage.sql("SELECT used, device_seconds, cost FROM tenants, revisions")
    assert (used, 0 <= total <= 2, 0 <= cost <= 2) == (0, True, True)


def test_after_a_death_a_confined_tenant_gets_both_slots_back(stage):
    confine(stage)
    stage.add("g")
    first = dedicate(stage, "first")
    stage.ready("g")
    stage.submit("g")
    stage.kill(first)
    dedicate(stage, "second")
    stage.play()
    stage.submit("g")
    stage.submit("g")
    assert len(stage.leases) == 2


def test_a_dedicated_worker_cannot_save_a_variable_in_another_shape(stage):
    stage.add("train", **TRAINING)
    own = dedicate(stage)
    job = stage.submit("train")
    task = stage.play()[-1]

    def save(value):
        return stage.write(checkpoints.save, own, Save(task.session, int(job, 16), value, {}))

    with pytest.raises(InvalidInput, match="of that shape"):
        save({"w": stage.value(1.0, (2, 1, 1, 1))})
    assert save({"w": stage.value(1.0)})


def test_a_tenant_has_only_so_many_workers(stage, monkeypatch):
    monkeypatch.setattr(workers, "MAX_DEDICATED", 1)
    dedicate(stage, "first")
    with pytest.raises(Overloaded):
        dedicate(stage, "second")
    dedicate(stage, "second", tenant="other")


def test_killing_its_own_worker_costs_a_tenant_no_share(stage):
    stage.add("g")
    own = dedicate(stage)
    stage.submit("g")
    holder = stage.take()[1].id
    stage.now += 600
    stage.kill(own, holder=holder)
    dedicate(stage, "next")
    stage.play()
    assert stage.sql("SELECT used, debt FROM tenants") == [(0, 0)]
