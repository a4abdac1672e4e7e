"""Fixtures for every test. Each starts its processes only when some test asks for it."""

import gc
import os
import signal
import sys
import uuid
from contextlib import suppress

import pytest

# Before torch loads: plain PyTorch is the oracle, and bit-equality needs equal thread counts.
os.environ["OMP_NUM_THREADS"] = "1"
for _name in ("GRAPHMILL_URL", "GRAPHMILL_TOKEN"):
    os.environ.pop(_name, None)
# Many images set this. The tests start hundreds of processes, and each would compile our sources.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# A script's `make test &` ignores SIGINT, and so would the processes that tests press Ctrl-C on.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Imports make millions of objects that never die, and each full collection would walk them all.
gc.set_threshold(50_000, 20, 20)


def pytest_collection_finish():
    gc.freeze()


def pytest_collection_modifyitems(items):
    """Long files first, so that no core is left alone with one at the end."""
    first = ["chaos", "release", "builds", "system", "manual"]
    items.sort(key=lambda item: [folder not in item.path.parts[-3:] for folder in first])


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """One worker, shared by all. A test that kills or drains anything uses `fleet` instead."""
    from graphmill.launcher.cluster import launch
    from graphmill.launcher.private import redis_program
    from tests.cluster import DEVICE
    from tests.services import require

    if os.environ.get("CI") == "true":
        require(redis_program(), "redis-server")
    cluster = launch(tmp_path_factory.mktemp("home"), [DEVICE])
    yield cluster
    cluster.stop(drain=False)


@pytest.fixture(scope="session")
def client(cluster):
    import graphmill

    with graphmill.connect(cluster.url) as client:
        yield client


@pytest.fixture
def session(client):
    """Deleted afterwards, so that the shared worker is left with nothing of it."""
    import graphmill

    session = client.session(f"test-{uuid.uuid4().hex[:12]}")
    yield session
    with suppress(graphmill.NotFound):
        session.delete()


@pytest.fixture
def fleet(tmp_path):
    """A Redis, to which the test adds schedulers and workers."""
    from tests.cluster import Fleet

    with Fleet(tmp_path) as fleet:
        yield fleet


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory):
    from tests.services import Redis

    redis = Redis(tmp_path_factory.mktemp("redis")).start()
    yield redis.url
    redis.kill()


@pytest.fixture(scope="session")
def postgres():
    from tests.services import Postgres

    postgres = Postgres()
    try:
        yield postgres.start()
    finally:
        postgres.remove()


@pytest.fixture(scope="module")
def seaweed():
    from tests.seaweed import Seaweed

    seaweed = Seaweed()
    try:
        yield seaweed.start()
    finally:
        seaweed.remove()


@pytest.fixture
def postgres_url(postgres):
    url = postgres.create_database()
    yield url
    postgres.drop_database(url)
