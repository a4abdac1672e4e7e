import shutil

import pytest

from graphmill_scheduler.db.database import Database
from graphmill_scheduler.db.transactions import Transaction
from tests.scheduler.store.stage import Stage


@pytest.fixture(scope="session")
def migrated_sqlite(tmp_path_factory):
    path = tmp_path_factory.mktemp("migrated") / "graphmill.db"
    Database(f"sqlite:///{path}").close()
    return path


@pytest.fixture(scope="session")
def migrated_postgres(postgres):
    Database(url := postgres.create_database()).close()
    return url


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def database_url(request, tmp_path):
    """A copy of a newly migrated database, since migrating costs more than most tests do."""
    if request.param == "sqlite":
        yield f"sqlite:///{shutil.copy(request.getfixturevalue('migrated_sqlite'), tmp_path)}"
    else:
        postgres = request.getfixturevalue("postgres")
        yield (url := postgres.create_database(like=request.getfixturevalue("migrated_postgres")))
        postgres.drop_database(url)


@pytest.fixture
def database(database_url):
    database = Database(database_url)
    yield database
    database.close()


@pytest.fixture
def stage(database):
    return Stage(database).open()


@pytest.fixture
def statements(monkeypatch):
    noted, run = [], Transaction._send
    monkeypatch.setattr(Transaction, "_send", lambda *args: noted.append(args[1]) or run(*args))
    return noted
