import logging
import random

import numpy as np
import pytest

from graphmill_scheduler.db.effects import Effects
from graphmill_scheduler.monitoring import history, journal
from graphmill_scheduler.monitoring.histograms import Histogram
from graphmill_scheduler.monitoring.tallies import Tallies
from tests.scheduler.monitoring.endings import ended


def test_quantiles_are_within_a_bucket_of_numpys_and_bucket_counts_are_exact():
    generator, histogram = random.Random(0), Histogram()
    durations = np.array([generator.lognormvariate(-3, 2) for _ in range(5000)])
    for seconds in durations:
        histogram.add(seconds, 3)
    for share in (0.5, 0.95, 0.99):
        assert histogram.quantile(share) == pytest.approx(np.quantile(durations, share), rel=0.28)
    bounds = [0.001, 0.25, 5.0]
    assert histogram.cumulative(bounds) == [3 * (durations <= bound).sum() for bound in bounds]


def test_a_histogram_takes_durations_outside_its_buckets():
    histogram = Histogram()
    assert histogram.quantile(0.5) is None
    histogram.add(-1.0, 1)
    histogram.add(1e12, 1)
    assert histogram.quantile(0.25) < 1e-3
    assert histogram.quantile(0.99) > 1e6


def test_history_keeps_tenants_apart_and_sums_them_for_the_fleet():
    tallies = Tallies()
    recorder = history.Recorder(tallies)
    jobs = ended(8, tenant="a") + ended(2, tenant="a", error="no") + ended(4, tenant="b", ran=99)
    tallies.on_commit(Effects(jobs))
    recorder.record(10.0, 2.0, {"a": (5, 1), "c": (7, 0)})
    recorder.record(12.0, 2.0, {})

    def seen(tenant):
        samples = recorder.history(tenant).samples
        return [(s.time, s.succeeded, s.failed, s.queued, s.running) for s in samples]

    idle = (12, 0, 0, 0, 0)
    assert seen("a") == [(10, 4, 1, 5, 1), idle]
    assert seen("stranger") == [(10, 0, 0, 0, 0), idle]
    assert seen(None) == [(10, 6, 1, 12, 1), idle]
    assert recorder.history("a").samples[0].p99 < 2 < 80 < recorder.history(None).samples[0].p99


def test_the_recent_window_weighs_every_job_of_the_last_minute_and_no_earlier_one():
    tallies = Tallies()
    recorder = history.Recorder(tallies)
    for jobs in (ended(500, waited=5, ran=0.4), ended(waited=0, ran=0.036) + ended(error="no")):
        tallies.on_commit(Effects(jobs))
        recorder.record(0.0, 2.0, {})
    recent = recorder.history("default").recent
    assert (recent.seconds, recent.succeeded, recent.failed) == (4, 501, 1)
    assert recent.p50 == recent.p99 == pytest.approx(5.4)
    assert recorder.history("stranger").recent.p50 is None

    for _ in range(29):
        recorder.record(0.0, 2.0, {})
    recent = recorder.history(None).recent
    assert (recent.seconds, recent.succeeded, recent.p50) == (60, 1, pytest.approx(0.036, abs=1e-5))


def test_history_forgets_its_oldest_samples():
    recorder = history.Recorder(Tallies())
    for moment in range(history.KEPT + 5):
        recorder.record(moment, 1.0, {})
    assert [s.time for s in recorder.history(None).samples] == [*range(5, history.KEPT + 5)]


@pytest.mark.parametrize("level", [logging.INFO, logging.DEBUG])
def test_every_failure_is_logged_with_its_id_and_successes_only_for_debugging(caplog, level):
    failures, successes = ended(250, error="too late") + ended(error="100% wrong"), ended(3)
    with caplog.at_level(level):
        journal.on_commit(Effects(failures + successes))
    expected = failures + successes if level == logging.DEBUG else failures
    assert [job for line in caplog.records for job in line.jobs] == [j.result.id for j in expected]
    assert caplog.messages[2:4] == ["50 jobs failed: too late", "a job failed: 100% wrong"]
