"""Databases as they are deployed: behind a pooler, on several hosts, or old."""

import sqlite3
from contextlib import ExitStack, closing

import psycopg
import pytest

from graphmill_models.errors import InvalidInput, Unavailable
from graphmill_scheduler.db import health
from graphmill_scheduler.db.database import Database
from tests.scheduler.store.stage import Stage
from tests.services import PgBouncer, spare_port


@pytest.fixture
def pooled(postgres, postgres_url):
    with ExitStack() as stack:

        def start(**settings):
            stack.callback((bouncer := PgBouncer(postgres, **settings)).kill)
            return bouncer.start().url(postgres_url.rpartition("/")[2])

        yield start


def run_jobs(stage, count):
    jobs = [stage.submit("g") for _ in range(count)]
    stage.play()
    assert [stage.info(job).status for job in jobs] == ["succeeded"] * count


def open_stage(database):
    stage = Stage(database).open()
    stage.add("g")
    stage.join()
    return stage


@pytest.mark.parametrize(
    ("mode", "round_robin", "idle_servers"),
    [("transaction", 0, 0), ("transaction", 0, 3), ("transaction", 1, 2), ("statement", 1, 0)],
)
def test_pooler_that_shares_sessions_is_refused_before_any_is_changed(
    pooled, mode, round_robin, idle_servers
):
    url = pooled(pool_mode=mode, server_round_robin=round_robin)
    with ExitStack() as stack:
        for _ in range(idle_servers):
            stack.enter_context(psycopg.connect(url)).execute("SELECT 1")
    for start in (Database, health.inspect):
        with pytest.raises(InvalidInput, match="pool_mode = session"):
            start(url)
    with psycopg.connect(url, autocommit=True) as other:
        assert other.execute("SHOW enable_seqscan").fetchone() == ("on",)


def test_pooler_in_session_mode_serves(pooled):
    with closing(Database(pooled(pool_mode="session"))) as database:
        run_jobs(open_stage(database), 8)


@pytest.mark.parametrize(
    "form",
    [
        "graphmill:a%2Fb@127.0.0.1:{down},127.0.0.1:{up}/{name}?target_session_attrs=read-write",
        "graphmill:a/b%@127.0.0.1:{down},127.0.0.1:{up}/{name}",
        "[::1]:{down},127.0.0.1:{up}/{name}?user=graphmill&password=a@127.0.0.1",
        "graphmill@%2Fnowhere,127.0.0.1:{up}/{name}",
        "graphmill@/{name}?host=127.0.0.1,127.0.0.1&port={down},{up}",
        "graphmill@/{name}?host=127.0.0.1:{down}&host=127.0.0.1:{up}",
    ],
)
def test_of_several_hosts_the_one_that_answers_is_used(postgres, migrated_postgres, form):
    name = migrated_postgres.rpartition("/")[2]
    url = "postgresql://" + form.format(down=spare_port(), up=postgres.port, name=name)
    assert health.inspect(url).revision


def test_of_several_hosts_a_standby_is_passed_over(postgres, postgres_url):
    name = postgres_url.rpartition("/")[2]
    url = f"postgresql://graphmill@127.0.0.1:{spare_port()},127.0.0.1:{postgres.port}/{name}"
    postgres.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    with pytest.raises(Unavailable, match="read-only"):
        Database(url)
    assert health.inspect(url + "?target_session_attrs=any").read_only


@pytest.mark.parametrize(
    "rest", ["[::1/db", "{}/db?colour=red", "{}x/db", "/db?host=127.0.0.1&port=x"]
)
def test_url_that_libpq_cannot_read_is_refused(rest):
    with pytest.raises(InvalidInput, match="the database's URL") as refusal:
        Database("postgresql://me:hunter2@" + rest.format(f"127.0.0.1:{spare_port()}"))
    assert "hunter2" not in str(refusal.value)


def test_sqlite_without_returning_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.34.1")
    for start in (Database, health.inspect):
        with pytest.raises(InvalidInput, match=r"SQLite 3\.35 or later.* has 3\.34\.1"):
            start(f"sqlite:///{tmp_path}/db")
    assert list(tmp_path.iterdir()) == []
