from concurrent.futures import ThreadPoolExecutor

import pytest

from graphmill_models.api.jobs import ReadFeed
from graphmill_models.errors import Conflict
from graphmill_scheduler.db.database import Database
from graphmill_scheduler.db.statements import SQLITE
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.queries import jobs
from tests.scheduler.store.stage import TRAINING, Stage, plain


def test_schedulers_that_start_together_migrate_once(postgres_url):
    with ThreadPoolExecutor(3) as pool:
        opened = list(pool.map(Database, [postgres_url] * 3))
    assert len({database.fleet for database in opened}) == 1
    for database in opened:
        database.close()


def test_a_database_from_a_newer_release_is_refused_untouched(stage, database_url):
    stage.write(lambda tx: tx.run(plain("UPDATE alembic_version SET version_num = '9999'")))
    with pytest.raises(Conflict, match="9999, from a newer release"):
        Database(database_url)
    assert stage.sql("SELECT version_num FROM alembic_version") == [("9999",)]


def test_ids_rise_even_when_the_clock_falls(stage):
    stage.add("g")
    first = stage.submit("g")
    stage.now -= 3600
    assert int(stage.submit("g"), 16) > int(first, 16)


def test_no_statement_in_a_jobs_life_scans_or_sorts_a_table_that_grows(tmp_path, monkeypatch):
    statements, execute = {}, Transaction._send

    def noting(tx, statement, values):
        sql, bind = statement.compiled(SQLITE)
        statements[sql] = bind(values)
        return execute(tx, statement, values)

    def plan(tx, sql, values):
        return tx._cursor.execute(f"EXPLAIN QUERY PLAN {sql}", values).fetchall()

    monkeypatch.setattr(Transaction, "_send", noting)
    stage = Stage(Database(f"sqlite:///{tmp_path}/db")).open()
    stage.add("read", max_batch=4)
    stage.add("train", **TRAINING)
    ids = [stage.submit(name, key=str(at)) for at, name in enumerate(["read", "read", "train"] * 2)]
    stage.info(ids[-1])
    worker = stage.join()
    stage.beat(worker, [lease.task for lease in stage.leases])
    stage.play()
    stage.result(ids[0])
    stage.read(jobs.feed, "default", ReadFeed("s"))
    stage.sweep(after=30 * 24 * 3600)
    monkeypatch.undo()

    growing = ("jobs", "inputs", "outcomes", "keys", "refs", "log", "blobs", "links")
    growing += ("fingerprints",)
    faults = [
        (sql, step)
        for sql, values in statements.items()
        for *_, step in stage.read(plan, sql, values)
        if (step.startswith("SCAN") and step.split()[1] in growing)
        or ("TEMP B-TREE" in step and "FROM jobs" in sql)
        or step.endswith("jobs_by_session (session=?)")
        or ("jobs_by_session" in step and ("barrier AND" in sql or "blocked" in sql))
    ]
    assert len(statements) > 50
    assert faults == []
