"""Work that one commit begins and later ones finish, and what holds in between."""

from contextlib import closing

import pytest

from graphmill_models.api.fleet import SetTenant
from graphmill_models.api.jobs import ExtendDraft, Item, Submit
from graphmill_models.api.protocol import Outcome, Report
from graphmill_models.api.variables import Close, ReadSummaries
from graphmill_models.errors import NotFound, Overloaded, Unavailable
from graphmill_models.options import JobOptions
from graphmill_models.tensors import Output
from graphmill_scheduler.commands import deletion, graphs
from graphmill_scheduler.db.database import Database
from graphmill_scheduler.jobs import cancellations, drafts, priorities, submissions
from graphmill_scheduler.pipeline import sweeps
from graphmill_scheduler.queries import curves
from graphmill_scheduler.sessions import events, sessions
from graphmill_scheduler.tenants import blobs, chores, tenants
from tests.scheduler.store.stage import Stage, floats, ids_of

MANY = 24
PAGE = 8


@pytest.fixture(autouse=True)
def small_allowance(stage, monkeypatch):
    monkeypatch.setattr(chores, "ALLOWANCE", PAGE)
    monkeypatch.setattr(chores, "JOB_COST", 1)
    monkeypatch.setattr(chores, "ROUND_COST", 1)
    monkeypatch.setattr(priorities, "_STRIDE", PAGE // 2)
    stage.add("g")


def flood(stage, graph="g", x=None, **options):
    """With a note, so that each has a row of its own."""
    request = Submit([Item({"x": x or floats(1.0)}, note=b"n")] * MANY, JobOptions(**options))
    return stage.change(submissions.submit, graph, request)


def chain(stage):
    jobs = [stage.submit("g")]
    while len(jobs) < MANY:
        jobs.append(stage.submit("g", Output(jobs[-1], "output")))
    return jobs


def count(stage, rows):
    return stage.sql(f"SELECT count(*) FROM {rows}")[0][0]


def falls_by_pages(stage, rows):
    """Each commit takes at most a page off these rows, of which there were `MANY`."""
    left = [MANY, count(stage, rows)]
    while stage.read(chores.tenants):
        stage.write(sweeps.carry_on, stage.tenant)
        left.append(count(stage, rows))
    assert left[-1] == 0
    assert max(map(int.__sub__, left, left[1:])) <= PAGE + 1


def test_a_cancellation_goes_down_a_chain_by_pages_and_outlives_its_scheduler(stage, database_url):
    jobs = chain(stage)
    stage.write(cancellations.cancel, "default", jobs[0])
    with closing(Database(database_url)) as reopened:
        restarted = Stage(reopened)
        restarted.join()
        falls_by_pages(restarted, "jobs WHERE status = 'queued' AND NOT internal")
    assert [lease.kind for lease in restarted.leases] == ["build"]
    assert jobs[-2] in stage.result(jobs[-1]).error.error


def test_requests_that_share_a_commit_share_their_tenants_allowance_and_no_others(stage):
    other = Stage(stage.database, "other").open()
    other.add("g")
    heads, ours = [chain(stage)[0] for _ in range(3)], other.submit("g")
    chained = other.submit("g", Output(ours, "output"))
    cancels = [(cancellations.cancel, "default", head) for head in heads]
    stage.commit(*cancels, (cancellations.cancel, "other", ours))
    assert stage.state().queued >= 3 * (MANY - 1) - PAGE
    assert other.statuses(chained) == ["cancelled"]


@pytest.mark.parametrize("then", ["nothing", "its result expires", "its session is deleted"])
def test_one_job_feeds_many_by_pages(stage, then):
    source = Stage(stage.database, session="source").open()
    source.add("g")
    value, first = stage.value(7.0, (1,)), source.submit("g", keep_for=1)
    takers = flood(stage, x=Output(first, "output"))
    stage.change(sessions.pause, True)
    source.join()
    source.finish(*source.take())
    worker, task = source.take()
    source.report(worker, task, Report([Outcome(task.jobs[0].id, "succeeded", {"output": value})]))
    for taker in takers[:PAGE]:  # So that only the chore keeps the blob.
        stage.write(cancellations.cancel, "default", taker)
    if then == "its session is deleted":
        source.change(deletion.delete_session)
    for _ in range(3 * (then != "nothing")):
        stage.now += 8 * 24 * 3600
        stage.write(sweeps.sweep, 300.0)

    falls_by_pages(stage, "jobs WHERE blocked > 0")
    assert stage.read(blobs.locate, "default", value.blob)
    stage.change(sessions.pause, False)
    stage.play()
    assert {stage.result(job).outputs["output"].blob for job in takers[PAGE:]} == {value.blob}
    for _ in range(3):
        stage.sweep(after=8 * 24 * 3600)
    with pytest.raises(NotFound):
        stage.read(blobs.locate, "default", value.blob)


def test_a_priority_goes_up_a_chain_by_pages(stage):
    stage.submit("g", Output(chain(stage)[-1], "output"), priority=5)
    falls_by_pages(stage, "jobs WHERE priority < 5 AND NOT internal")


def test_a_priority_goes_up_a_stream_by_pages_past_jobs_cancelled_meanwhile(stage):
    stage.change(sessions.open_stream, "line")
    flood(stage, stream="line")
    stage.submit("g", stream="line", priority=5)
    for (number,) in stage.sql("SELECT id FROM jobs WHERE priority = 5 ORDER BY id")[:-1]:
        stage.write(cancellations.cancel, "default", f"{number:x}")
    falls_by_pages(stage, "jobs WHERE priority < 5 AND NOT internal")


def test_nothing_starts_until_every_queued_writer_is_marked(stage):
    steps = flood(stage)
    stage.join()
    stage.finish(*stage.take(), written=["w"])
    for step in steps[:PAGE]:
        stage.write(cancellations.cancel, "default", step)
    assert not stage.leases
    assert stage.info(steps[-1]).waiting_for == "a graph's first build"
    falls_by_pages(stage, "jobs WHERE NOT barrier AND ended_at IS NULL")
    tasks = [task for task in stage.play() if task.kind == "run"]
    assert all(task.writes for task in tasks)
    assert [job for task in tasks for job in ids_of(task)] == steps[PAGE:]


def test_a_removed_graphs_summaries_vanish_at_once_and_go_by_pages(stage):
    stage.add("loud", summary=("loss",))
    flood(stage, "loud")
    stage.join()
    stage.play()
    stage.change(graphs.remove, "loud")
    assert stage.look(events.since, 0).events == []
    [(last,)] = stage.sql("SELECT max(id) FROM events")

    stage.add("loud", summary=("loss",))
    stage.submit("loud")
    stage.play()
    [new] = stage.look(events.summaries, "loud", ReadSummaries()).events
    assert stage.look(events.since, 0).events == [new]
    assert [curve.steps for curve in stage.look(curves.read, "loud").curves] == [[0]]
    falls_by_pages(stage, f"events WHERE id <= {last}")
    assert stage.look(events.since, 0).events == [new]


def accept_draft(stage, **options):
    """Its parts are a page each, and its items have their places as keys."""
    items = [Item({"x": floats(at)}, key=str(at)) for at in range(MANY)]
    for start in range(0, MANY - PAGE, PAGE):
        stage.change(drafts.extend, "g", "d", ExtendDraft(items[start : start + PAGE], start))
    last = Submit(items[-PAGE:], JobOptions(**options), draft="d", start=MANY - PAGE)
    stage.accept_draft("g", last)


def test_an_accepted_draft_becomes_jobs_by_pages_whatever_happens_meanwhile(stage):
    stage.change(sessions.open_stream, "line")
    stage.write(tenants.configure, "default", SetTenant(max_waiting=MANY + 2))
    accept_draft(stage, stream="line")
    assert count(stage, "jobs") == 0

    stage.submit("g", floats(-1.0), key="unrelated")
    with pytest.raises(Overloaded):
        stage.submit("g")
    for change in (
        lambda: stage.change(graphs.remove, "g"),
        lambda: stage.add("g", {"w": 1.0}, replace=True),
        lambda: stage.change(sessions.close_stream, "line"),
        lambda: stage.command(Close()),
    ):
        with pytest.raises(Unavailable, match="taking in a long list"):
            change()
    stage.write(tenants.configure, "default", SetTenant(max_waiting=1))
    assert not stage.change(drafts.discard, "d")
    stage.now += 2 * drafts.KEEP_SECONDS
    stage.write(sweeps.sweep, 300.0)

    for reserved in range(MANY, 0, -PAGE):
        assert stage.sql("SELECT reserved FROM sessions") == [(reserved,)]
        assert stage.look(drafts.jobs, "d") is None
        stage.write(sweeps.carry_on, "default")
    stage.join()
    stage.play()
    outputs = [stage.result(job).outputs["output"] for job in stage.look(drafts.jobs, "d")]
    assert outputs == list(map(floats, range(MANY)))
    assert stage.graph("g").steps == MANY + 1
    assert stage.sql("SELECT waiting FROM tenants") == [(0,)]


def test_a_key_that_is_taken_after_its_draft_was_accepted_fails_one_job(stage):
    accept_draft(stage)
    stage.change(submissions.submit, "g", Submit([Item({"x": floats(-1.0)}, key="9")]))
    stage.finish_chores()
    jobs = stage.look(drafts.jobs, "d")
    assert "already used" in stage.result(jobs.pop(9)).error.error
    assert set(stage.statuses(*jobs)) == {"queued"}


def test_a_deleted_session_gives_back_the_room_of_its_draft(stage):
    accept_draft(stage)
    stage.write(sweeps.carry_on, "default")
    stage.change(deletion.delete_session)
    stage.sweep(after=2 * drafts.KEEP_SECONDS)
    assert stage.sql("SELECT waiting FROM tenants") == [(0,)]
    assert [count(stage, table) for table in ("jobs", "drafts", "chores")] == [0, 0, 0]
