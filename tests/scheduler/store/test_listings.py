"""What a dashboard polls, or a reply holds, does not grow with the jobs that have ended."""

import pytest

from graphmill_models.api.jobs import Item, ListJobs, Submit
from graphmill_models.jobs import Status
from graphmill_scheduler.db.database import Database
from graphmill_scheduler.jobs import cancellations, results, submissions
from graphmill_scheduler.queries import jobs
from graphmill_scheduler.sessions import sessions
from tests.scheduler.store.stage import Stage, floats


def listed(stage, status):
    return [job.id for job in stage.read(jobs.listing, "default", ListJobs(status=status)).jobs]


@pytest.mark.parametrize("short_queue", [0, 100])
def test_each_status_lists_its_own_jobs(stage, monkeypatch, short_queue):
    monkeypatch.setattr(jobs, "_SHORT_QUEUE", short_queue)
    stage.add("read")
    stage.join()
    stage.ready("read")
    stage.change(sessions.open_stream, "line")
    ids = [stage.submit("read", stream="line") for _ in range(3)]
    ids += [stage.submit("read") for _ in range(4)]
    ids += stage.change(submissions.submit, "read", Submit([Item(error="bad")]))
    stage.write(cancellations.cancel, "default", ids[-2])
    for status in (Status.QUEUED, Status.RUNNING, Status.FAILED, Status.CANCELLED):
        expected = [job for job in reversed(ids) if stage.info(job).status is status]
        assert listed(stage, status) == expected != []


@pytest.fixture(scope="module")
def after_500_jobs(tmp_path_factory):
    database = Database(f"sqlite:///{tmp_path_factory.mktemp('listings')}/graphmill.db")
    stage = Stage(database).open()
    stage.add("read")
    stage.change(submissions.submit, "read", Submit([Item({"x": floats(1.0)})] * 500))
    stage.join()
    stage.play()
    stage.submit("read")
    yield stage
    database.close()


@pytest.mark.parametrize("status", ["queued", "running", "failed", "cancelled"])
def test_listing_a_rare_status_passes_no_succeeded_job(after_500_jobs, status):
    def steps(tx):
        counted, connection = [], tx._cursor.connection
        connection.set_progress_handler(lambda: counted.append(1), 1)
        jobs.listing(tx, "default", ListJobs(status=Status(status)))
        connection.set_progress_handler(None, 1)
        return len(counted)

    assert after_500_jobs.read(steps) < 500


def test_a_reply_reads_no_result_past_its_limit(stage, monkeypatch):
    monkeypatch.setattr(results, "REPLY_BYTES", 2900)  # Two notes, and the outcomes' shared row.
    stage.add("read")
    ids = stage.change(submissions.submit, "read", Submit([Item(note=bytes(1000), error="e")] * 9))
    assert [result.id for result in stage.read(results.fetch, "default", ids)] == ids[:3]
