import pytest

from graphmill_scheduler.db.database import Database
from tests.scheduler.store.stage import Stage


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/graphmill.db"
    return request.getfixturevalue("postgres_url")


@pytest.fixture
def database(database_url):
    database = Database(database_url)
    yield database
    database.close()


@pytest.fixture
def stage(database):
    return Stage(database).open()
