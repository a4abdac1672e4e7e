"""Sessions that do not fit a worker together, on a simulated device that takes time to swap."""

from collections import Counter

import pytest

from graphmill_models.api.fleet import SetTenant
from graphmill_models.api.jobs import Item, Submit
from graphmill_scheduler.jobs import submissions
from graphmill_scheduler.tenants import tenants
from tests.scheduler.store.stage import TRAINING, Stage, floats

pytestmark = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)

SWAP, STEP, BUDGET = 2.0, 1.0, 1000


class Device:
    """Holds one large session at a time."""

    def __init__(self, stage):
        self.stage, self.loaded, self.steps = stage, None, Counter()
        stage.join(memory=BUDGET)

    def session(self, tenant, name, steps, floats_held=100, **options):
        own = Stage(self.stage.database, tenant, name).open(checkpoint_every=1000)
        own._publish, own._timed = self.stage._publish, self.stage._timed
        own.add("g", shape=(floats_held, 1, 1, 1), **TRAINING, **options)
        own.change(submissions.submit, "g", Submit([Item({"x": floats(1.0)})] * steps))
        return own

    def run(self):
        worker, task = self.stage.take()
        swaps = task.session_name != "tiny" and task.session != self.loaded
        self.loaded = task.session if swaps else self.loaded
        steps = len(task.jobs) if task.kind == "run" else 0
        self.stage.now += steps * STEP + swaps * SWAP
        self.steps[task.session_name] += steps
        self.stage.finish(worker, task, seconds=steps * STEP, loading=swaps * SWAP)
        return task.session_name


@pytest.mark.parametrize(("tenant", "weight"), [("default", 1), ("other", 1), ("other", 3)])
def test_two_runs_keep_most_of_the_lone_rate_and_their_fair_shares(stage, tenant, weight):
    device, began = Device(stage), stage.now
    device.session("default", "a", 400)
    device.session(tenant, "b", 400)
    stage.write(tenants.configure, tenant, SetTenant(weight=weight))
    while stage.now < began + 290:
        device.run()
    assert device.steps.total() * STEP / (stage.now - began) > 0.85
    assert device.steps["b"] / device.steps["a"] == pytest.approx(weight, rel=0.25)


def test_a_small_session_and_a_more_urgent_one_wait_for_no_slice(stage):
    device = Device(stage)
    device.session("default", "a", 100)
    device.run()
    device.session("other", "tiny", 1, floats_held=1)
    assert "tiny" in [device.run() for _ in range(2)]
    device.session("default", "urgent", 1, priority=1)
    assert "urgent" in [device.run() for _ in range(3)]


def test_a_slice_outlasts_a_short_pause_but_not_a_long_one(stage):
    device = Device(stage)
    first = device.session("default", "a", 1)
    device.run()
    device.session("other", "b", 1)
    assert device.run() == "a"
    stage.sweep(after=SWAP / 2)
    first.submit("g")
    assert device.run() == "a"
    assert stage.leases == []
    stage.sweep(after=SWAP)
    assert device.run() == "b"
