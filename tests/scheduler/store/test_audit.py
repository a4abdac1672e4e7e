"""What a token makes bears its label, and what it undoes is in the audit trail."""

from datetime import date

import pytest

from graphmill_models.api.accounts import ListAudit
from graphmill_models.api.fleet import Evict, SetTenant
from graphmill_models.api.jobs import (
    ExtendDraft,
    Item,
    ListJobs,
    OpenGroup,
    Retry,
    Selection,
    Submit,
)
from graphmill_models.api.variables import (
    Assign,
    Checkpoint,
    Close,
    DeleteCheckpoint,
    Fork,
    Restore,
)
from graphmill_models.errors import Conflict, InvalidInput, Unauthorized
from graphmill_scheduler.commands import deletion, graphs
from graphmill_scheduler.fleet import workers
from graphmill_scheduler.jobs import cancellations, drafts, groups, retention, submissions
from graphmill_scheduler.queries import accounts, jobs
from graphmill_scheduler.sessions import checkpoints, sessions
from graphmill_scheduler.tenants import audit, tenants, tokens
from tests.scheduler.store.stage import Stage, floats

DAY = 86400
ITEM = Item({"x": floats(1.0)})


@pytest.fixture
def maker(stage):
    (maker := stage.invite("maker")).add("g", max_batch=8)
    return maker


@pytest.fixture
def peer(stage):
    return stage.invite("peer")


def entries(stage, tenants=None, **filters):
    return stage.read(accounts.audit_trail, tenants, ListAudit(**filters)).entries[::-1]


def trail(stage, **filters):
    return [(str(e.by), e.action, e.session, e.target, e.count) for e in entries(stage, **filters)]


def flood(stage, count, **more):
    return stage.change(submissions.submit, "g", Submit([ITEM] * count, **more))


def submitters(stage, ids):
    return [str(stage.info(job).submitted_by) for job in ids]


def test_a_job_keeps_its_submitter_as_its_stretch_is_cut_and_its_token_revoked(stage, maker, peer):
    ids = flood(maker, 3) + flood(peer, 3)
    peer.write(cancellations.cancel, "default", ids[1])
    ids += peer.write(submissions.retry, "default", Retry([ids[1]]))
    stage.join(), stage.play()
    stage.write(tokens.revoke, maker.actor)
    assert submitters(stage, ids) == ["maker"] * 3 + ["peer"] * 4
    for name in ("maker", maker.actor):
        listed = stage.read(jobs.listing, "default", ListJobs(by=name)).jobs
        assert [job.id for job in listed] == ids[2::-1]


def test_what_is_done_later_is_still_its_askers(stage, maker, peer):
    maker.change(drafts.extend, "g", "d", ExtendDraft([ITEM]))
    maker.accept_draft("g", Submit([ITEM], draft="d", start=1))
    peer.finish_chores()
    assert submitters(stage, stage.look(drafts.jobs, "d")) == ["maker"] * 2

    stage.change(sessions.pause, True)
    peer.command(Checkpoint("mine")), peer.command(Fork("copy"))
    maker.change(sessions.pause, False)
    maker.join(), maker.play()
    [checkpoint] = stage.look(checkpoints.listing).checkpoints
    fork = stage.read(sessions.describe, "default", "copy")
    assert (checkpoint.created_by.label, fork.created_by.label) == ("peer", "peer")
    assert stage.graph("g").added_by.label == "maker"
    assert peer.change(groups.open, "all", OpenGroup("g")).created_by.label == "peer"


def test_each_act_leaves_one_entry_and_a_repeat_that_changes_nothing_none(stage, maker, peer):
    worker = stage.join()
    stage.ready("g")
    maker.command(Checkpoint("c"))
    for command in (Assign({"w": stage.value(2)}), Restore("c"), *[DeleteCheckpoint("c")] * 2):
        peer.command(command)
    maker.change(groups.open, "all", OpenGroup("g"))
    for _ in range(2):
        peer.add("g", {"w": 1.0}, replace=True, max_batch=8)
        peer.change(sessions.pause, True)
    [job], _, _ = flood(maker, 1), flood(maker, 3, group="all"), flood(maker, 2)
    for step in (
        (cancellations.cancel, "default", job),
        (retention.delete_results, "default", Selection(ids=[job]), None),
        (cancellations.cancel_group, "default", "s", "all", None),
        (workers.drain, worker),
        (workers.resume, worker),
        (tenants.configure, "default", SetTenant(max_waiting=9, max_devices=2)),
    ):
        peer.write(*step), peer.write(*step)
    peer.write(workers.evict, worker, Evict())
    peer.change(cancellations.delete_group, "all", None)
    peer.change(graphs.remove, "g")
    peer.change(deletion.delete_session), peer.change(deletion.delete_session)
    peer.write(tokens.revoke, maker.actor)
    assert [entry[1:] for entry in trail(stage, by="peer")] == [
        ("variables.set", "s", None, None),
        ("checkpoint.restore", "s", "c", None),
        ("checkpoint.delete", "s", "c", None),
        ("graph.replace", "s", "g", None),
        ("session.pause", "s", None, None),
        ("jobs.cancel", "s", job, 1),
        ("results.delete", "s", job, 1),
        ("group.cancel", "s", "all", 3),
        ("worker.drain", None, worker, None),
        ("worker.resume", None, worker, None),
        ("tenant.set", None, "default", None),
        ("worker.evict", None, worker, None),
        ("group.delete", "s", "all", 3),
        ("graph.remove", "s", "g", None),
        ("session.delete", "s", None, 2),
        ("token.revoke", None, maker.actor, None),
    ]
    assert trail(stage, by="maker") == [("maker", "graph.add", "s", "g", None)]
    [limits] = entries(stage, action="tenant")
    assert limits.detail == "max_waiting 10000000 -> 9, max_devices any -> 2"


def test_an_act_and_its_entry_are_undone_together(stage, maker, monkeypatch):
    def then_refused(tx):
        deletion.delete_session(tx, "default", "s")
        raise Conflict("no")

    with pytest.raises(Conflict):
        maker.write(then_refused)
    assert trail(stage, action="delete") == []
    monkeypatch.setattr(audit, "_LAST_ORDINAL", None)
    with pytest.raises(AttributeError):
        maker.change(sessions.pause, True)
    assert not stage.state().paused


def test_a_cancel_of_many_commits_is_one_entry_for_each_session(stage, maker, peer, monkeypatch):
    monkeypatch.setattr(cancellations, "_PER_COMMIT", 4)
    other = Stage(stage.database, session="other").open()
    other.add("g")
    for _ in range(2):
        flood(maker, 7), flood(other, 2), flood(maker, 3)
        before = None
        while before := peer.write(cancellations.cancel_some, "default", Selection(), before)[1]:
            pass
    counts = sorted((e.session, e.count) for e in entries(stage, action="jobs.cancel"))
    assert counts == [("other", 2), ("other", 2), ("s", 10), ("s", 10)]


def test_a_flood_pushes_out_only_its_own_kind_and_time_the_rest(stage, maker, peer, monkeypatch):
    monkeypatch.setattr(audit, "MOST_ALIKE", 3)
    first, *ids = flood(maker, 8)
    maker.write(cancellations.cancel, "default", first)
    peer.change(graphs.remove, "g")
    for job in ids:
        peer.write(cancellations.cancel, "default", job)
    assert [entry[3] for entry in trail(stage)] == ["g", first, "g", *ids[-3:]]

    stage.now += audit.KEEP_DAYS * DAY - 1
    peer.now = stage.now
    peer.change(deletion.delete_session)
    assert stage.write(audit.expire, 4) == 0
    stage.now += 2
    assert [stage.write(audit.expire, 4) for _ in range(3)] == [4, 2, 0]
    assert trail(stage) == [("peer", "session.delete", "s", None, 0)]


def test_the_trail_is_read_by_day_and_in_pages(stage, maker):
    for paused in (True, False, True):
        maker.now += DAY
        maker.change(sessions.pause, paused)
    second = date(2033, 5, 20)
    assert [e.action for e in entries(stage, since=second, until=second)] == ["session.resume"]
    first = stage.read(accounts.audit_trail, ["default"], ListAudit(limit=3))
    assert trail(stage, after=first.next) == [("maker", "graph.add", "s", "g", None)]
    assert entries(stage, ["other"]) == entries(stage, session="other") == []
    with pytest.raises(InvalidInput, match="an action is one of"):
        entries(stage, action="destroy")


def test_an_expired_token_is_refused_and_still_keeps_the_scheduler_closed(stage):
    guest = stage.invite("guest", expires_in=60)
    stage.now += 59
    assert stage.read(tokens.authenticate, guest.secret).id == guest.actor
    stage.now += 1
    with pytest.raises(Unauthorized, match="expired at 2033-05-18 03:34:20 UTC"):
        stage.read(tokens.authenticate, guest.secret)
    assert stage.read(tokens.any_stored)


def test_closing_a_session_is_recorded(stage, maker, peer):
    peer.command(Close())
    assert trail(stage, action="close") == [("peer", "session.close", "s", None, None)]
