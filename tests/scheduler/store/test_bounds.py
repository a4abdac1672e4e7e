"""However long a queue is, a commit does a bounded amount of work."""

import pytest

from graphmill_models.api.fleet import SetTenant
from graphmill_models.api.jobs import Item, OpenGroup, Selection, Submit
from graphmill_models.api.protocol import Context, ContextKey
from graphmill_models.errors import Error
from graphmill_models.options import JobOptions
from graphmill_scheduler.commands import deletion
from graphmill_scheduler.jobs import cancellations, groups, retention, selections, submissions
from graphmill_scheduler.pipeline import sweeps, turns
from graphmill_scheduler.sessions import sessions
from graphmill_scheduler.tenants import tenants
from tests.scheduler.store.stage import TRAINING, Stage, floats, ids_of


def flood(stage, graph, count, group=None, **options):
    request = Submit([Item({"x": floats(1.0)})] * count, JobOptions(**options), group=group)
    return stage.change(submissions.submit, graph, request)


def pages(stage, step):
    counts, before = [], None
    while before is not None or not counts:
        count, before = stage.write(step, before)
        counts.append(count)
    return counts


def test_many_priorities_behind_a_write_cost_no_query_each(stage, statements):
    stage.add("read")
    stage.add("train", **TRAINING)
    worker = stage.join()
    stage.ready("read", "train")
    stage.kill(worker)
    early = [stage.submit("read", priority=priority) for priority in (-2, -1, -1)]
    stage.submit("train", priority=-3)

    def rising(tx):
        for priority in range(200):
            request = Submit([Item({"x": floats(1.0)})], JobOptions(priority=priority))
            submissions.submit(tx, "default", "s", "read", request)

    stage.write(rising)
    statements.clear()
    stage.join()
    assert len(statements) < 400
    assert [ids_of(stage.take()[1]) for _ in range(2)] == [[early[1]], [early[2]]]


def test_an_urgent_job_hastens_its_whole_stream_at_once(stage, statements):
    stage.add("g")
    stage.change(sessions.open_stream, "line")
    first, *_ = flood(stage, "g", 200, stream="line")
    statements.clear()
    stage.submit("g", stream="line", priority=5)
    assert len(statements) < 50
    assert stage.info(first).priority == 5


def test_a_cancellation_reads_past_ended_jobs_a_page_at_a_time(stage, monkeypatch):
    monkeypatch.setattr(selections, "_READ_PER_COMMIT", 10)
    stage.add("g")
    wanted = flood(stage, "g", 3, tags=("old",))
    spared = [stage.submit("g") for _ in range(25)]
    chosen = Selection(tags=["old"])
    counts = pages(stage, lambda tx, at: cancellations.cancel_some(tx, "default", chosen, at))
    assert counts == [0, 0, 3]
    assert set(stage.statuses(*wanted)) == {"cancelled"}
    assert set(stage.statuses(*spared)) == {"queued"}


def test_a_group_is_deleted_a_page_at_a_time(stage, monkeypatch):
    monkeypatch.setattr(cancellations, "_PER_COMMIT", 10)
    stage.add("g")
    stage.change(groups.open, "all", OpenGroup("g"))
    ids = flood(stage, "g", 25, group="all")
    counts = pages(stage, lambda tx, at: cancellations.delete_group(tx, "default", "s", "all", at))
    assert counts == [10, 10, 5]
    stage.sweep()
    assert {stage.result(job).error.type for job in ids} == {"NotFound"}
    assert stage.sql("SELECT count(*) FROM job_groups") == [(0,)]


def test_a_deleted_sessions_summaries_go_a_page_at_a_time(stage, monkeypatch):
    monkeypatch.setattr(sweeps, "LIMIT", 4)
    stage.add("g", summary=("loss",))
    flood(stage, "g", 10, keep_for=1)
    stage.join()
    stage.play()
    stage.sweep(after=2)
    stage.sweep(after=retention.REMEMBER_SECONDS + 1)
    stage.change(deletion.delete_session)
    assert stage.write(sweeps.sweep, 300.0)
    assert stage.sql("SELECT count(*) FROM events") >= [(10 - sweeps.LIMIT,)]
    stage.sweep()
    assert stage.sql("SELECT count(*) FROM events") == [(0,)]
    assert stage.sql("SELECT count(*) FROM sessions") == [(0,)]


def test_a_deleted_sessions_late_jobs_hold_up_no_other_deadline(stage, monkeypatch):
    monkeypatch.setattr(turns, "_LATE_PER_COMMIT", 4)
    other = Stage(stage.database, session="other").open()
    stage.add("g"), other.add("g")
    flood(stage, "g", 4, deadline=1)
    late = other.submit("g", deadline=2)
    stage.change(deletion.delete_session)
    stage.now += 3
    stage.join(), stage.join()
    assert stage.statuses(late) == ["failed"]


def test_a_heartbeat_costs_no_statement_for_each_context(stage, statements):
    stage.add("g")
    [(session, revision)] = stage.sql("SELECT session, id FROM revisions")
    keys = [ContextKey(session, revision), *map(ContextKey, range(1, 300))]
    worker = stage.join()
    statements.clear()
    orders = stage.beat(worker, contexts=[Context(key, "default", "s", None, 1) for key in keys])
    assert orders.release == keys[1:]
    assert len(statements) < 20


@pytest.mark.parametrize(
    "refused",
    [
        ("no such graph", Submit([Item({"x": floats(1.0)})])),
        ("g", Submit([Item({"x": floats(1.0)}), Item({})])),
        ("g", Submit([Item({"x": floats(1.0)}, key="written first"), Item({})])),
        ("g", Submit([Item({"x": floats(1.0)})] * 300)),
    ],
    ids=["unknown graph", "bad item", "bad item after a write", "over the quota"],
)
def test_a_refused_request_costs_the_others_in_its_commit_nothing(stage, statements, refused):
    def cost(*middle):
        statements.clear()
        good = (submissions.submit, "default", "s", "g", Submit([Item({"x": floats(1.0)})]))
        return stage.commit(*[good] * 50, *middle, *[good] * 50), len(statements)

    stage.add("g")
    stage.submit("g")
    stage.write(tenants.configure, "default", SetTenant(max_waiting=250))
    _, without = cost()
    replies, beside = cost((submissions.submit, "default", "s", *refused))
    assert [isinstance(reply, Error) for reply in replies] == [False] * 50 + [True] + [False] * 50
    assert beside < without + 10
    assert stage.state().queued == 201
    assert stage.sql("SELECT submitted FROM graphs") == [(201,)]
    assert stage.sql("SELECT count(*) FROM keys") == [(0,)]
