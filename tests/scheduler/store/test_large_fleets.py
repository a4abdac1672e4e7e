"""What a commit or a heartbeat reads follows what changed, and not the size of the fleet."""

from contextlib import closing

from graphmill_models.api.protocol import Context, ContextKey, Heartbeat, Outcome, Report
from graphmill_models.errors import InvalidInput
from graphmill_scheduler.db.database import Database
from graphmill_scheduler.db.statements import Statement
from graphmill_scheduler.fleet import heartbeats, workers
from graphmill_scheduler.fleet.heartbeats import Heard
from graphmill_scheduler.jobs import cancellations
from graphmill_scheduler.policy import placement
from tests.scheduler.store.stage import GRACE, Stage, deliver, floats


def test_placement_looks_at_few_workers_and_still_finds_the_warm_one(stage, monkeypatch):
    stage.add("g")
    *_, warm = [stage.join() for _ in range(120)]
    stage.ready("g")
    [(session,)] = stage.sql("SELECT id FROM sessions")
    stage.beat(warm, contexts=[Context(ContextKey(session), "default", "s", None, 1)])
    seen, place = [], placement.place
    monkeypatch.setattr(placement, "place", lambda s: seen.append(len(s.loads)) or place(s))
    stage.submit("g")
    assert stage.take()[0] == warm
    assert 0 < max(seen) < 20


def test_a_scheduler_trusts_its_memory_only_while_no_other_has_written(stage, database_url):
    stage.add("g")
    first, second = stage.join(), stage.join()
    stage.ready("g")
    with closing(Database(database_url)) as database:
        other = Stage(database)
        other.write(workers.drain, first)
        other.submit("g")
        stage.submit("g")
    assert [lease.worker for lease in (*other.leases, *stage.leases)] == [second] * 2
    assert stage.state().running == 2


def test_only_a_heartbeat_that_changes_something_needs_a_commit(stage):
    def answers(*heard):
        return [one and one[0] for one in stage.read(heartbeats.answer_quiet, heard, GRACE)]

    stage.add("g")
    busy, idle = stage.join(), stage.join()
    stage.ready("g")
    job = stage.submit("g")
    [lease] = stage.leases
    stage.write(cancellations.cancel, stage.tenant, job)
    stage.now += GRACE / 2
    stage.beat(busy, [lease.task])
    stage.now += GRACE
    stage.beat(busy, [lease.task])

    holding, empty = Heartbeat([lease.task, 7], []), Heartbeat([], [])
    first, second = answers(Heard(busy, None, holding), Heard(idle, None, empty))
    assert (first.cancel, first.drop, second.cancel) == ([int(job, 16)], [7], [])
    context = Context(ContextKey(1), "default", "s", None, 1)
    changing = [
        Heard(busy, None, empty),
        Heard(idle, None, Heartbeat([], [context])),
        Heard(idle, None, Heartbeat([], [], leaving=True)),
        Heard(idle, "another tenant", empty),
        Heard("nobody", None, empty),
    ]
    assert answers(*changing) == [None] * len(changing)


def sessions_with_a_task_each(stage, count):
    others = [Stage(stage.database, session=f"s{n}").open() for n in range(count)]
    for other in others:
        other.leases = stage.leases
        other.add("g")
        stage.join()
        other.ready("g")
    return [other.submit("g") for other in others], [stage.take() for _ in others]


def echo(task):
    return Report([Outcome(task.jobs[0].id, "succeeded", {"output": floats(task.id % 999)})])


def test_twenty_reports_take_no_more_statements_than_two(stage, monkeypatch):
    jobs, held = sessions_with_a_task_each(stage, 22)
    sent, compiled = [], Statement.compiled
    monkeypatch.setattr(Statement, "compiled", lambda *a: sent.append(a[0]) or compiled(*a))

    def statements(some):
        sent.clear()
        assert all(stage.commit(*((deliver, w, task.id, echo(task)) for w, task in some)))
        return len(sent)

    assert 0 < statements(held[2:]) <= statements(held[:2])
    answers = [stage.result(job).outputs for job in jobs]
    assert answers == [echo(task).outcomes[0].outputs for _, task in held]


def test_reports_that_share_a_commit_each_get_their_own_verdict(stage):
    jobs, [(a, first), (b, second), (c, third)] = sessions_with_a_task_each(stage, 3)
    blob = stage.value(1.0)
    malformed = Report([Outcome(third.jobs[0].id, "succeeded", {"output": blob}, count=2)])
    sound, stolen = (deliver, a, first.id, echo(first)), (deliver, a, second.id, echo(second))
    *verdicts, refusal = stage.commit(sound, stolen, sound, (deliver, c, third.id, malformed))
    assert (verdicts, type(refusal)) == ([True, False, True], InvalidInput)
    assert stage.statuses(*jobs) == ["succeeded", "running", "running"]
    repeated = (deliver, b, second.id, echo(second))
    assert stage.commit(repeated, sound, repeated) == [True] * 3
    assert [ended.result.id for ended in stage.ended] == jobs[:2]
