"""Capping a tenant's devices, and deleting it."""

import pytest

from graphmill_models.api.accounts import ListAudit, ReadUsage
from graphmill_models.api.fleet import CreateToken, SetTenant
from graphmill_models.api.jobs import Item, Submit
from graphmill_models.errors import Conflict, NotFound, Unauthorized
from graphmill_models.sql.tables import metadata
from graphmill_scheduler.commands import tenant_deletion
from graphmill_scheduler.jobs import submissions
from graphmill_scheduler.pipeline import sweeps
from graphmill_scheduler.policy import placement
from graphmill_scheduler.queries import accounts
from graphmill_scheduler.tenants import blobs, builds, chores, files, tenants, tokens
from tests.scheduler.store.stage import TRAINING, Stage, floats
from tests.scheduler.store.test_confinement import dedicate
from tests.scheduler.store.test_generation import Running, add_generator, ask


def beside(stage, tenant, session="s", **options):
    """Another session, whose tasks the same workers get."""
    other = Stage(stage.database, tenant, session)
    other.leases, other.garbage, other._names = stage.leases, stage.garbage, stage._names
    return other.open(**options)


def cap(stage, devices):
    return stage.write(tenants.configure, stage.tenant, SetTenant(max_devices=devices))


def flood(stage, count):
    return stage.change(submissions.submit, "g", Submit([Item({"x": floats(1.0)})] * count))


def busy(stage):
    sql = "SELECT worker FROM tasks JOIN sessions ON sessions.id = session WHERE tenant = :t"
    return {worker for (worker,) in stage.sql(sql, t=stage.tenant)}


def step(stage):
    worker, task = stage.take()
    stage.finish(worker, task, seconds=1.0)
    return task


@pytest.fixture
def fleet(stage):
    stage.add("g")
    joined = [stage.join() for _ in range(4)]
    stage.ready("g")
    return joined


def test_a_cap_holds_and_follows_its_changes_and_leaves_the_rest_to_others(stage, fleet):
    def devices(steps):
        return [len(busy(stage)) for _ in range(steps) if step(stage)]

    cap(stage, 2)
    *_, last = flood(stage, 200)
    assert set(devices(10)) == {2}
    assert "capped at 2" in stage.info(last).waiting_for
    assert cap(stage, "any").max_devices is None
    assert busy(stage) == set(fleet)
    assert cap(stage, 1).devices == 4
    shrinking = devices(12)
    assert (shrinking, shrinking[-1]) == (sorted(shrinking, reverse=True), 1)

    other = beside(stage, "other")
    other.add("g")
    flood(other, 200)
    assert max(devices(20)) == 1
    assert busy(other) >= set(fleet) - busy(stage)
    own = dedicate(stage)
    assert own in busy(stage)


@pytest.mark.parametrize("gpu_is_wanted", [False, True])
def test_a_backlog_does_not_keep_its_tenants_other_session_from_a_device(stage, gpu_is_wanted):
    on_cpu, on_gpu, rival = (
        beside(stage, tenant, device, device=device)
        for tenant, device in (("default", "cpu"), ("default", "cuda"), ("rival", "cuda"))
    )
    nowhere = beside(stage, "default", "nowhere", device="sm_10")
    stage.join(), stage.join("cuda:0", "sm_90")
    for each in (on_cpu, on_gpu, rival, nowhere):
        each.add("g")
        each.ready("g")
    cap(stage, 1)
    flood(on_cpu, 100), flood(rival, 100 * gpu_is_wanted or 1)
    job, served = on_gpu.submit("g"), []
    for _ in range(24):
        served.append(step(stage))
        assert len(busy(stage)) <= 1
    assert on_gpu.statuses(job) == ["succeeded"]
    assert "cpu" in {task.session_name for task in served[-4:]}


def test_a_tenant_with_no_slot_left_costs_placement_nothing(stage, fleet, monkeypatch):
    cap(stage, 1)
    flood(stage, 9)
    monkeypatch.setattr(placement, "place", None)
    assert stage.statuses(*flood(stage, 1)) == ["queued"]


def test_generation_gives_up_a_device_that_a_lower_cap_takes(stage):
    add_generator(stage, max_batch=1)
    stage.join(), stage.join()
    stage.ready("g")
    ask(stage, 2)
    running = [Running(stage), Running(stage)]
    assert len(busy(stage)) == 2
    cap(stage, 1)
    for task in running:
        task.tell(ends_turn=True, room=1)
    assert len(busy(stage)) == 1


def rows_of(stage):
    return {name: stage.sql(f"SELECT count(*) FROM {name}")[0][0] for name in metadata.tables}


def test_a_deleted_tenant_leaves_only_its_records_and_holds_up_nobody(stage, fleet, monkeypatch):
    operator, before = stage.invite("root", role="operator"), rows_of(stage)
    member = beside(stage, "lab").invite("maker")
    shared = stage.write(tokens.create, CreateToken("worker", "lab"))
    member.add("g", summary=("loss",)), member.add("train", **TRAINING)
    member.submit("train"), flood(member, 5), stage.play()
    for number in range(6):
        beside(stage, "lab", f"idle-{number}")
    dedicate(stage, tenant="lab")
    flood(member, 300)
    member.write(files.upload, "lab", "in.jsonl", member.upload(b"lines"), 5)
    member.write(builds.share, "lab", "key", member.upload(b"code"))
    arriving = member.write(blobs.reserve, "lab", "a" * 64, 9)
    member.write(blobs.expect, "lab", "b" * 64, 9, True)
    objects = {at for (at,) in stage.sql("SELECT location FROM blobs WHERE tenant = 'lab'")}

    monkeypatch.setattr(chores, "ALLOWANCE", 128)
    operator.write(tenant_deletion.delete_tenant, "lab")
    with pytest.raises(Unauthorized):
        stage.read(tokens.authenticate, member.secret)
    with pytest.raises(Conflict, match="being deleted"):
        beside(stage, "lab", "late")
    assert stage.read(tokens.authenticate, shared.secret)
    pages = []
    while stage.read(chores.tenants):
        jobs = stage.sql("SELECT sum(count) FROM jobs")[0][0]
        stage.write(sweeps.carry_on, "lab")
        pages.append(jobs - stage.sql("SELECT sum(count) FROM jobs")[0][0])
    assert 0 < max(pages) <= 64

    assert not stage.write(blobs.confirm, arriving)
    assert objects <= set(stage.garbage)
    with pytest.raises(Conflict, match="was deleted"):
        member.upload(b"a late output")
    stage.sweep(after=2 * blobs.HOLD_SECONDS)
    changed = {name for name, count in rows_of(stage).items() if count != before[name]}
    assert changed == {"tenants", "tokens", "audit", "usage"}
    counters = "SELECT waiting, stored_bytes, inline_bytes FROM tenants WHERE name = 'lab'"
    assert stage.sql(counters) == [(0, 0, 0)]
    assert [tenant.name for tenant in stage.read(tenants.listing)] == ["default"]


def test_a_deleted_tenants_successor_inherits_nothing(stage, fleet):
    for _ in range(2):
        assert stage.write(tenants.configure, "lab", SetTenant()).device_seconds == 0
        assert stage.read(accounts.audit_trail, ["lab"], ListAudit()).entries == []
        assert stage.read(accounts.usage, ["lab"], ReadUsage()).rows == []
        member = beside(stage, "lab").invite("maker")
        assert cap(member, 3).weight == 1
        member.add("g"), member.submit("g"), stage.play()
        member.write(tenants.configure, "lab", SetTenant(weight=5))
        for _ in range(2):
            stage.write(tenant_deletion.delete_tenant, "lab")
            stage.finish_chores()

    kept = {"lab@2033-05-18T03:33:20", "lab@2033-05-18T03:33:21"}
    assert {e.tenant for e in stage.read(accounts.audit_trail, None, ListAudit()).entries} == kept
    assert {row.tenant for row in stage.read(accounts.usage, None, ReadUsage()).rows} == kept
    for name, refusal in (("default", Conflict), ("never", NotFound)):
        with pytest.raises(refusal):
            stage.write(tenant_deletion.delete_tenant, name)
