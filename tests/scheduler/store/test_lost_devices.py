"""A worker that reports the loss of its device, and cannot say whose fault that was."""

import pytest

from graphmill_models.api.protocol import Outcome, Report
from graphmill_scheduler.policy.deaths import MAX_DEATHS
from tests.scheduler.store.stage import TRAINING

CAUSE = "the GPU's context is lost: an illegal memory access was encountered"


def lose_device(stage, lost=None):
    worker, task = stage.take()
    suspects = [Outcome(work.id, "suspect") for work in task.jobs if lost]
    stage.report(worker, task, Report(suspects, handed_back=not lost, lost=lost))
    stage.kill(worker, holder=task.id)
    stage.join()


@pytest.fixture(params=[{}, TRAINING], ids=["reader", "writer"])
def job(stage, request):
    stage.add("g", **request.param)
    stage.join()
    stage.ready("g")
    return stage.submit("g")


def test_a_job_that_met_one_lost_device_runs_again(stage, job):
    lose_device(stage, CAUSE)
    stage.play()
    assert stage.statuses(job) == ["succeeded"]


def test_a_job_that_loses_the_device_whenever_it_runs_alone_fails_with_the_cause(stage, job):
    for _ in range(MAX_DEATHS + 1):
        lose_device(stage, CAUSE)
    assert stage.statuses(job) == ["failed"]
    assert CAUSE in stage.info(job).error.error


def test_faults_of_the_hardware_never_fail_a_job(stage, job):
    for _ in range(3 * MAX_DEATHS):
        lose_device(stage)
    stage.play()
    assert stage.statuses(job) == ["succeeded"]
