"""Device time and stored bytes add up, by day, tenant, token and session."""

import asyncio
from contextlib import closing
from datetime import date, timedelta

import pytest

from graphmill_models.api.accounts import ReadUsage
from graphmill_models.api.jobs import Item, Submit
from graphmill_models.api.protocol import Farewell, Overstay
from graphmill_models.api.variables import Checkpoint, Fork
from graphmill_scheduler.commands import deletion
from graphmill_scheduler.db.rows import Session, Tenant
from graphmill_scheduler.fleet import workers
from graphmill_scheduler.jobs import submissions
from graphmill_scheduler.pipeline.commits import Commits
from graphmill_scheduler.policy.deaths import RESTART_SECONDS
from graphmill_scheduler.queries import accounts, sizes
from graphmill_scheduler.storage import meter
from graphmill_scheduler.tenants import tenants, usage
from tests.scheduler.store.stage import TRAINING, Stage, floats
from tests.scheduler.store.test_generation import Running, add_generator, ask
from tests.services import wait_until

DAY, FIRST = 86400, date(2033, 5, 18)


@pytest.fixture
def holders(stage):
    stage.session = "shared"
    return stage.invite("maker").open(), stage.invite("peer")


def measure(stage, *names):
    found = stage.read(sizes.measure, stage.tenant, names or [stage.session])
    return {session.id: by_actor for session, by_actor in found.items()}


def rows(stage, *per, **filters):
    """After a measurement, as a request for usage makes one."""
    stage.write(usage.note_totals, [stage.tenant])
    stage.write(usage.note_sizes, measure(stage, *stage.read(sizes.page, stage.tenant, "", 99)))
    return stage.read(accounts.usage, [stage.tenant], ReadUsage(per=list(per), **filters)).rows


def seconds(stage, dimension, **filters):
    found = (row for row in rows(stage, dimension, **filters) if row.device_seconds)
    return pytest.approx({str(getattr(row, dimension)): row.device_seconds for row in found})


def built(stage):
    """A worker that has built the graphs, in no time."""
    worker = stage.join()
    while stage.leases:
        stage.finish(*stage.take(), seconds=0.0)
    return worker


def test_the_tokens_in_a_batch_share_its_time_by_their_inputs(stage, holders):
    maker, peer = holders
    maker.add("g", max_batch=8)
    maker.build("g")
    stage.kill(built(stage), crashed=False)
    maker.submit("g"), maker.submit("g"), peer.submit("g")
    stage.join()
    worker, task = stage.take()
    assert len(task.jobs) == 3
    stage.finish(worker, task, seconds=2.0, loading=1.0)
    stage.now += DAY
    peer.submit("g")
    stage.finish(*stage.take(), seconds=5.0)

    assert seconds(stage, "token") == {"maker": 2, "peer": 6}
    assert seconds(stage, "day") == {str(FIRST): 3, str(FIRST + timedelta(1)): 5}
    assert seconds(stage, "session", by="peer", until=FIRST) == {"shared": 1}
    assert seconds(stage, "tenant", session="other") == {}


def test_a_job_that_generates_pays_for_the_turns_that_held_it(stage, holders):
    maker, peer = holders
    add_generator(maker).build("g")
    built(stage)
    [short], _ = ask(maker), ask(peer)
    task = Running(stage)
    assert len(task.tell().running) == 2
    task.tell(ended=[short])
    task.tell()
    task.tell(ends_turn=True, seconds=1.0)
    task.tell(ended=task.holding, ends_turn=True, seconds=2.0)
    assert seconds(stage, "token") == {"maker": 0.4, "peer": 2.6}


def test_deaths_and_deletions_lose_none_of_a_tenants_time(stage, holders):
    maker, peer = holders
    maker.add("g")
    maker.build("g")
    worker = built(stage)
    peer.submit("g")
    stage.now += 3
    stage.kill(worker)
    stage.write(workers.farewell, stage.join(), Farewell(False, "", None, Overstay("default")))
    stage.join()
    stage.now += 4
    stage.change(deletion.delete_session)
    stage.sweep()

    expected = {"peer": 7 + RESTART_SECONDS, "None": RESTART_SECONDS}
    assert seconds(stage, "token") == expected
    [tenant] = stage.read(tenants.listing)
    assert seconds(stage, "tenant") == {"default": tenant.device_seconds}


def test_metering_a_task_adds_no_statement(stage, holders, statements, monkeypatch):
    def cost():
        statements.clear()
        peer.submit("g")
        stage.finish(*stage.take())
        return len(statements)

    def unmetered(tx, task, seconds):
        tx.need(Tenant, tx.need(Session, task.session).tenant).device_seconds += seconds

    maker, peer = holders
    maker.add("g")
    maker.build("g")
    built(stage)
    metered = [cost() for _ in range(3)][-1]
    monkeypatch.setattr(usage, "charge", unmetered)
    monkeypatch.setattr(usage, "note_payers", lambda *_: None)
    assert metered == cost()
    assert stage.sql("SELECT count(*) FROM usage") == [(0,)]
    assert seconds(stage, "token") == {"peer": 0.3}


def test_a_session_with_many_tokens_keeps_its_row_small(stage):
    stage.add("g", max_batch=200)
    stage.build("g")
    stage.kill(built(stage), crashed=False)
    for number in range(120):
        stage.invite(f"user-{number}").submit("g")
    stage.join()
    stage.finish(*stage.take(), seconds=120.0)
    assert stage.sql("SELECT usage FROM sessions WHERE usage IS NOT NULL") == []
    assert seconds(stage, "token") == {f"user-{number}": 1 for number in range(120)}


def test_a_lone_sessions_size_is_all_that_its_tenant_stores(stage, holders):
    maker, peer = holders
    maker.add("read", summary=("loss",))
    maker.add("train", **TRAINING)
    stage.join()
    large = stage.value(7.0, (60,))
    peer.change(submissions.submit, "read", Submit([Item({"x": floats(1.0)}, note=b"row")] * 2))
    peer.change(submissions.submit, "read", Submit([Item({"x": floats(1.0)})] * 40))
    peer.submit("read", large), peer.submit("read", large)
    (
        maker.submit("train"),
        maker.command(Checkpoint("c")),
        maker.submit("train", stage.value(8.0, (9,))),
    )
    stage.play()
    peer.submit("read", stage.value(9.0, (50,)))
    stage.sweep(after=4000)
    stage.sweep(after=100)

    [by_actor] = measure(stage).values()
    [tenant] = stage.read(tenants.listing)
    assert by_actor.total() == tenant.stored_bytes + tenant.inline_bytes
    assert by_actor.keys() == {maker.actor, peer.actor}
    assert by_actor[peer.actor] > large.nbytes + 42 * 4


def test_shared_blobs_count_in_each_session_but_once_in_the_tenant(stage, holders):
    maker, peer = holders
    maker.add("g", shape=(5000, 1, 1, 1))
    peer.command(Fork("copy"))
    stored = {(r.session, r.token.label): r.stored_bytes for r in rows(stage, "session", "token")}
    [whole] = rows(stage, "tenant")
    assert stored["copy", "peer"] == stored["shared", "maker"] > 20_000
    assert stored["shared", "maker"] <= whole.stored_bytes < 2 * 20_000

    stage.change(deletion.delete_session)
    stage.write(deletion.delete_session, "default", "copy")
    stage.sweep(), stage.sweep(after=100)
    assert rows(stage, "tenant") == [whole]
    stage.now += DAY
    assert [row.day for row in rows(stage, "day")] == [FIRST]


def test_old_days_are_dropped(stage):
    stage.add("g")
    rows(stage)
    stage.now += usage.KEEP_DAYS * DAY
    assert stage.read(usage.expired, 9) == []
    stage.now += DAY
    stage.write(usage.drop, stage.read(usage.expired, 9))
    assert [row.day for row in rows(stage, "day")] == [FIRST + timedelta(usage.KEEP_DAYS + 1)]


def test_the_meter_measures_and_forgets_unasked(database, monkeypatch):
    def only_today_is_left():
        days = stage.sql("SELECT DISTINCT day FROM usage WHERE session = 's'")
        return len(days) == 1 and days != old and not stage.sql("SELECT id FROM audit")

    async def run():
        with closing(Commits(database, lambda _: None)) as commits:
            running = asyncio.create_task(meter.Meter(commits).run())
            await asyncio.to_thread(wait_until, only_today_is_left)
            running.cancel()

    stage = Stage(database)
    stage.now = 1e9
    stage.invite("maker").open().add("g")
    rows(stage)
    old = stage.sql("SELECT DISTINCT day FROM usage")
    assert stage.sql("SELECT action FROM audit") == [("graph.add",)]
    monkeypatch.setattr(meter, "_FIRST_SECONDS", 0)
    asyncio.run(run())
