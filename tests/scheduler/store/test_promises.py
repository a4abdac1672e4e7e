"""The promises hold under random requests and faults, and the checks of them can fail."""

import random
from collections import Counter

import pytest
from hypothesis import Phase, seed, settings
from hypothesis.stateful import (
    run_state_machine_as_test,
)

from graphmill_scheduler.db.database import Database
from graphmill_scheduler.fleet import reports
from graphmill_scheduler.jobs import pins
from graphmill_scheduler.pipeline.commits import LARGEST_GROUP
from tests.mutations import seeded
from tests.scheduler.store.random_fleets import Fleet


def explore(database, examples, number=0, **more):
    seen = Counter()
    chosen = settings(seeded(examples), stateful_step_count=40, **more)
    run_state_machine_as_test(seed(number)(lambda: Fleet(database, seen)), settings=chosen)
    return seen


def test_the_promises_hold_in_a_few_runs(database):
    assert explore(database, 4)["train"]


@pytest.mark.slow
def test_the_promises_hold_under_faults(database):
    """Hypothesis also draws from constants in the source, so any edit changes what a seed meets."""
    unmet = {"read", "train", "get", "assign", "replays", "saves", "refused reports"}
    unmet |= {"ended stretches"}
    unmet |= {"pinned tasks", "Feed", "Mark", "submits beside reports", "refusals beside others"}
    for number in range(6):
        unmet -= set(+explore(database, 30 if database.sqlite else 15, number))
        if not unmet:
            return
    pytest.fail(f"the runs were too tame to test anything: no {unmet}")


def test_the_promises_hold_in_commits_as_large_as_productions(database):
    fleet, draw = Fleet(database, Counter()), random.Random(0)
    requests = [
        lambda: fleet.submit([draw.choice(["read", "read", "train"])], draw.randint(-1, 1)),
        lambda: fleet.submit_chained("read", draw.randrange(8)),
        lambda: fleet.command(draw.choice(["get", "assign"]), draw.randrange(8)),
        lambda: fleet.cancel(draw.randrange(LARGEST_GROUP)),
        lambda: (fleet.compute(0, None), fleet.report(0)),
        fleet.submit_what_is_refused,
    ]
    for weights in ([20, 0, 1, 0, 0, 0], [4, 1, 0, 20, 1, 1]):
        while len(fleet.gathered) < LARGEST_GROUP:
            draw.choices(requests, weights)[0]()
        fleet.commit(None)
        fleet.the_counters_are_true()
    fleet.teardown()
    assert fleet.seen["train"] > 50
    assert fleet.seen["submits beside reports"]


def test_the_checks_fail_without_the_write_barrier(tmp_path, monkeypatch):
    monkeypatch.setattr(reports, "_classify", _never_writes)
    with pytest.raises(AssertionError):
        explore(
            Database(f"sqlite:///{tmp_path}/db"),
            40,
            phases=[Phase.generate],
            report_multiple_bugs=False,
        )


def test_the_checks_fail_if_a_write_pins_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(pins, "keep", lambda *_: None)
    fleet = Fleet(Database(f"sqlite:///{tmp_path}/db"), Counter())
    fleet.roll_out_past_a_backlog(6, False, 0)
    fleet.work(8, None)
    fleet.each_job_ends_at_most_once()
    with pytest.raises(AssertionError):
        fleet.each_job_sees_exactly_the_writes_before_it()


def _never_writes(tx, session, revision, written):
    revision.writes = False
