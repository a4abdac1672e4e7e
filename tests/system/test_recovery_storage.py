"""Damaged blobs and a full disk, on SQLite with a real worker."""

import resource
import uuid

import numpy as np
import pytest

import graphmill
from graphmill_models.tensors import digest
from tests.cluster import Fleet, wait_until
from tests.system import toys
from tests.system.lessons import Lesson


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet"), lease_seconds=10) as fleet:
        fleet.scheduler = fleet.start_scheduler(wait=False)
        fleet.cache = fleet.folder / "cache"
        fleet.start_worker("cpu", cache=fleet.cache)
        yield fleet


@pytest.fixture
def session(fleet):
    return fleet.client.session(uuid.uuid4().hex, compile="never")


def damage(folder, array):
    """Flips one bit, so that only the hash can tell."""
    [path] = folder.rglob(f"*{digest(array.tobytes())}*")
    data = bytearray(path.read_bytes())
    data[0] ^= 1
    path.write_bytes(data)
    return path


def evict_all(fleet):
    [worker] = fleet.client.workers()
    fleet.client.evict(worker.id)
    wait_until(lambda: not fleet.client.workers()[0].contexts, "the eviction")


@pytest.mark.slow
def test_damaged_file_in_the_workers_cache_is_fetched_again(fleet, session):
    graph, weight = session.add_graph("g", toys.scale(3.0)), np.float32([3])
    graph.run(toys.row(1))
    evict_all(fleet)
    path = damage(fleet.cache, weight)
    assert graph.run(toys.row(2))["output"] == 6
    assert path.read_bytes() == weight.tobytes()


def test_damaged_weight_fails_its_jobs_until_it_is_uploaded_again(fleet, session):
    graph, weight = session.add_graph("g", toys.scale(5.0)), np.float32([5])
    damage(fleet.home / "blobs", weight)
    job = graph.submit(toys.row(2))
    with pytest.raises(graphmill.JobFailed, match=digest(weight.tobytes())):
        job.result()
    session.add_graph("g", toys.scale(5.0))
    assert job.retry().result()["output"] == 10


def test_damaged_input_fails_its_own_job_alone(fleet, session):
    graph = session.add_graph("g", toys.wide_scale(), max_batch=8)
    inputs = [np.full((1, 20_000), number, np.float32) for number in (1, 5, 3)]
    session.pause()
    first, harmed, last = graph.submit_many(inputs)
    damage(fleet.home / "blobs", inputs[1])
    session.resume()
    with pytest.raises(graphmill.JobFailed, match=digest(inputs[1].tobytes())):
        harmed.result()
    assert [job.result()["output"].mean() for job in (first, last)] == [2, 6]


def test_damaged_output_is_an_error_and_never_an_answer(fleet, session):
    job = session.add_graph("g", toys.wide_scale()).submit(np.full((1, 20_000), 7, np.float32))
    damage(fleet.home / "blobs", job.result()["output"])
    with pytest.raises(graphmill.NotFound, match="damaged"):
        job.result()


def test_damaged_checkpoint_stops_its_session_until_an_earlier_one_is_restored(fleet, session):
    graph = session.add_graph("g", toys.counter())
    graph.run(np.float32([11]))
    session.checkpoint("sound")
    total = graph.run(np.float32([13]))["output"]
    session.checkpoint("harmed")
    evict_all(fleet)
    damage(fleet.home / "blobs", total)
    with pytest.raises(graphmill.JobFailed, match=digest(total.tobytes())):
        graph.run(np.float32([1]))
    session.restore("sound")
    assert graph.run(np.float32([1]))["output"] == 2 * 11 + 1


def test_full_disk_refuses_new_jobs_and_keeps_those_that_it_accepted(fleet, session):
    """With a limit of no bytes on its files, every write of the scheduler's fails."""
    graph, lesson = session.add_graph("g", toys.scale()), Lesson(fleet.client)
    ended = graph.submit(toys.row(4))
    ended.wait()
    lesson.submit(100)
    usual = resource.prlimit(fleet.scheduler.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(fleet.scheduler.pid, resource.RLIMIT_FSIZE, (0, usual[1]))
    try:
        with graphmill.connect(fleet.url, patience=0.5) as hasty:
            with pytest.raises(graphmill.Unavailable, match="database cannot be used"):
                hasty.find_session(session.name).graph("g").submit(toys.row(1))
            assert hasty.job(ended.id).result()["output"] == 8
    finally:
        resource.prlimit(fleet.scheduler.pid, resource.RLIMIT_FSIZE, usual)
    lesson.check()
    assert fleet.client.jobs(session) == [ended]
