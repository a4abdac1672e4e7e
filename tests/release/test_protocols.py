"""A worker that cannot serve its scheduler exits, and says which of the two to upgrade."""

import sys

import pytest

from graphmill_models.api import protocol

pytestmark = pytest.mark.slow

OTHER_SCHEDULER = """
from graphmill_models.api import protocol
from graphmill_scheduler.__main__ import main

protocol.VERSION = {}
main()
"""


def replace(scheduler, version):
    scheduler.command = [sys.executable, "-P", "-c", OTHER_SCHEDULER.format(version)]
    scheduler.restart()


def test_a_worker_that_is_ahead_says_to_upgrade_the_scheduler(fleet):
    replace(fleet.start_scheduler(wait=False), protocol.VERSION - 1)
    worker = fleet.start_worker("cpu", wait=False)
    assert worker.wait() == 1
    assert worker.output().count("Upgrade Graphmill on the scheduler") == 1


def test_a_running_worker_that_an_upgrade_leaves_behind_says_to_upgrade_it(fleet):
    scheduler, worker = fleet.start_scheduler(wait=False), fleet.start_worker("cpu")
    replace(scheduler, protocol.VERSION + 1)
    assert fleet.workers() == []
    assert worker.wait() == 1
    assert worker.output().count("Upgrade Graphmill on this worker") == 1


@pytest.mark.parametrize(
    ("old", "advice"),
    [
        ("worker", "Upgrade Graphmill on this worker"),
        ("scheduler", "Install the scheduler's release on the worker"),
    ],
)
def test_a_worker_and_a_scheduler_of_different_releases_say_so(release, today, fleet, old, advice):
    code = {"worker": today, "scheduler": today} | {old: release}
    fleet.start_scheduler(True, code["scheduler"].variables)
    worker = fleet.start_worker("cpu", False, code["worker"].variables)
    assert worker.wait() == 1
    assert worker.output().count(advice) == 1
