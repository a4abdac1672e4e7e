"""What becomes of a task when the executor or the scheduler does the unexpected."""

import base64
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import msgspec
import pytest

from graphmill_models.api.protocol import ContextKey, Outcome, Report, Task, Work
from graphmill_worker.data.upstream import LeaseLost, ReportRejected
from graphmill_worker.devices.interface import DevicePoisoned
from graphmill_worker.process.tasks import Tasks
from graphmill_worker.supervision.exits import Exit


class Bench:
    """Stands for both the executor and the link."""

    def __init__(self, perform, refusals=0):
        self.perform, self.refusals = partial(perform, self), refusals
        self.reports, self.released, self.lost = [], [], False
        self.lost_in, self.pinned = 5, []
        holder = SimpleNamespace(set=lambda _: None, pin=self.pinned.append)
        self.tasks = Tasks(self, self, holder)

    def send(self, jobs=1, kind="run", writes=False):
        task = Task(7, kind, "acme", 3, "s", 0, 0, 0, 1, writes, [Work(n) for n in range(jobs)])
        self.tasks.run(task.id, base64.b64encode(msgspec.msgpack.encode(task)).decode())

    def serving(self, task):
        return nullcontext()

    def report(self, task_id, report):
        if self.refusals:
            self.refusals -= 1
            raise ReportRejected("too large")
        self.reports.append(report)
        return True

    def release(self, key):
        self.released.append(key)

    def raise_if_lost(self):
        if self.lost:
            raise DevicePoisoned("it is gone")

    def statuses(self):
        return [[outcome.status for outcome in report.outcomes] for report in self.reports]


def succeed(link, task, watch):
    outcomes = [Outcome(job.id, "succeeded") for job in task.jobs]
    link.report(task.id, Report(outcomes))
    return outcomes


def raising(error):
    def perform(link, task, watch):
        raise error

    return perform


def test_repeated_message_is_ignored_while_its_task_runs_and_afterwards():
    def perform(link, task, watch):
        assert bench.tasks.held() == [7]
        bench.send()
        return succeed(link, task, watch)

    bench = Bench(perform)
    bench.send()
    bench.send()
    assert (bench.statuses(), bench.tasks.held()) == ([["succeeded"]], [])


@pytest.mark.parametrize(("jobs", "statuses"), [(1, ["failed"]), (2, ["suspect", "suspect"])])
def test_unexpected_error_fails_only_a_job_that_was_alone(jobs, statuses):
    bench = Bench(raising(KeyError("oops")))
    bench.send(jobs)
    assert (bench.statuses(), bench.released) == ([statuses], [])


def test_unexpected_error_in_a_writer_drops_the_sessions_state():
    bench = Bench(raising(KeyError("oops")))
    bench.send(writes=True)
    assert bench.released == [ContextKey(3)]
    assert "KeyError" in bench.reports[0].outcomes[0].error.error


def test_unexpected_error_in_a_checkpoint_counts_as_a_failed_replay():
    bench = Bench(raising(KeyError("oops")))
    bench.send(jobs=0, kind="checkpoint")
    assert "oops" in bench.reports[0].replay_error


def test_result_that_cannot_be_stored_fails_its_job():
    bench = Bench(succeed, refusals=1)
    bench.send()
    assert bench.statuses() == [["failed"]]
    assert "too large" in bench.reports[0].outcomes[0].error.error


def test_lost_lease_is_dropped_without_a_report():
    bench = Bench(raising(LeaseLost("gone")))
    bench.send()
    assert (bench.reports, bench.tasks.held()) == ([], [])


def test_worker_whose_device_is_lost_leaves_even_if_its_report_is_rejected(monkeypatch):
    left, bench = [], Bench(succeed, refusals=1)
    monkeypatch.setattr("graphmill_worker.process.tasks.leave", lambda code, _: left.append(code))
    bench.lost = True
    bench.send()
    assert (bench.statuses(), left) == ([["failed"]], [Exit.CRASHED])
    assert bench.pinned == [bench.lost_in]
