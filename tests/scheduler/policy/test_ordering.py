import pytest

from graphmill_scheduler.policy.batching import Waiting
from graphmill_scheduler.policy.ordering import (
    Action,
    Eligible,
    Front,
    Home,
    Leased,
    SessionState,
    action,
    eligible,
    starts_checkpoint,
)

READING, WRITING, SAVING = Leased("run"), Leased("run", barrier=True), Leased("checkpoint")


def session(*tasks, **state):
    return SessionState(**{"queued": 1, "tasks": list(tasks), "checkpoint_every": 2, **state})


def front(kind="run", barrier=False, **facts):
    return Front(Waiting(1, 1, kind, 0, 1, 0, 0, 4, barrier, suspect=False), **facts)


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        (session(), Eligible.READERS_THEN_BARRIER),
        (session(SAVING), Eligible.READERS_THEN_BARRIER),
        (session(READING), Eligible.READERS),
        (session(WRITING), Eligible.NOTHING),
        (session(paused=True), Eligible.NOTHING),
    ],
)
def test_a_barrier_waits_for_readers_and_everything_waits_for_a_barrier(state, expected):
    assert eligible(state) is expected


@pytest.mark.parametrize(
    "job",
    [
        front(barrier=True),
        front(died_alone=True),
        front(memory=101),
        front(changes_formats=True),
    ],
)
def test_only_unsaved_writes_make_a_job_wait_for_a_checkpoint(job):
    assert action(session(unsaved=4, home=Home(100)), job) is Action.SAVE_FIRST
    assert action(session(home=Home(100)), job) is Action.LEASE


def test_readers_go_on_beside_a_full_log_and_writers_until_it_is_full():
    assert action(session(unsaved=4), front()) is Action.LEASE
    assert action(session(unsaved=3), front(barrier=True)) is Action.LEASE


def test_a_broken_session_fails_its_jobs_but_still_carries_out_a_restore():
    assert action(session(broken="no replay"), front()) is Action.FAIL
    assert action(session(broken="no replay"), front("restore", True)) is Action.CARRY_OUT


def test_a_first_build_runs_only_while_a_job_waits_for_it():
    first_build = {"kind": "build", "barrier": True, "unbuilt": "not yet"}
    assert action(session(), front(**first_build)) is Action.LEASE
    assert action(session(), front(**first_build, last_of_graph=True)) is Action.CANCEL
    assert action(session(), front(unbuilt="it failed")) is Action.FAIL


def test_a_checkpoint_starts_when_it_is_due_and_never_beside_another_or_a_suspect():
    due = [{"unsaved": 2}, {"unsaved": 1, "save_due": True}, {"unsaved": 1, "home": Home(1, False)}]
    for state in due:
        assert starts_checkpoint(session(WRITING, **state), job_waits=False)
        assert not starts_checkpoint(session(SAVING, **state), job_waits=True)
        assert not starts_checkpoint(session(Leased("run", alone=True), **state), job_waits=True)
    assert not starts_checkpoint(session(unsaved=1), job_waits=False)
    assert starts_checkpoint(session(unsaved=1), job_waits=True)
