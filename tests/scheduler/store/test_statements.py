"""Statements compile for both databases, and see all that their transaction has done."""

from collections import defaultdict

import pytest
from sqlalchemy import func, select

from graphmill_models.errors import Conflict, Error
from graphmill_models.sql.tables import SESSIONS, TENANTS
from graphmill_scheduler.db.rows import File, Session, Tenant
from graphmill_scheduler.db.statements import Query, Statement, among
from graphmill_scheduler.tenants import tenants
from tests.scheduler.store.stage import named_statements, plain


def test_every_statement_is_one_that_the_database_can_plan(database):
    def explain(tx):
        for statement in statements.values():
            text, bind = statement.compiled(database._driver.dialect)
            assert tx._cursor.execute(f"EXPLAIN {text}", bind(defaultdict(lambda: None))).fetchall()

    statements = {
        name: statement
        for name, statement in named_statements().items()
        if not name.startswith("graphmill_scheduler.db.database.")  # Each is for one database.
    }
    assert len(statements) > 100
    with database.writing(savepoints=False) as tx:
        explain(tx)


def test_every_way_of_reading_sees_a_row_that_was_changed_in_memory(stage):
    weights = select(TENANTS.c.weight)
    in_a_subquery = (
        select(func.count()).select_from(SESSIONS).add_columns(weights.scalar_subquery())
    )
    heavy = Query(Tenant, select(TENANTS).where(TENANTS.c.weight == 6))
    reads = {
        2: lambda tx: tx.value(Statement(weights)),
        3: lambda tx: tx.column(Statement(weights))[0],
        4: lambda tx: tx.tuples(Statement(weights))[0][0],
        5: lambda tx: tx.tuples(Statement(in_a_subquery))[0][1],
        6: lambda tx: tx.select(heavy)[0].weight,
    }

    def change_and_read(tx):
        for weight, read in reads.items():
            tx.need(Tenant, "default").weight = weight
            assert read(tx) == weight

    stage.write(change_and_read)


def test_a_row_is_not_found_by_a_name_that_it_has_lost(stage):
    def rename(tx):
        session = tx.named(Session, "tenant", "default", "s")
        session.name = "t"
        return [tx.named(Session, "tenant", "default", name) is session for name in ("s", "t")]

    assert stage.write(rename) == [False, True]


def test_a_list_parameter_holds_any_text_and_any_number_of_values(stage):
    names = Statement(select(TENANTS.c.name).where(among(TENANTS.c.name, "names")))
    odd = ["%(names)s", ":names", "?", "'", '"']
    for given, found in (([], []), (odd, []), ([*odd * 20_000, "default"], ["default"])):
        assert stage.read(lambda tx, given=given: tx.column(names, names=given)) == found


@pytest.mark.parametrize(
    "mistake", ["SELEKT 1", "SELECT nothing FROM tenants", "SELECT 1 FROM nowhere"]
)
def test_a_mistake_in_sql_fails_its_own_request_and_is_no_outage(stage, mistake):
    faulty, sound = stage.commit([lambda tx: tx.run(plain(mistake))], (tenants.ensure, "other"))
    assert isinstance(faulty, Exception)
    assert not isinstance(faulty, Error)
    assert sound.name == "other"


@pytest.mark.parametrize("writes_at", [None, 0, 1, 2])
def test_a_refusal_undoes_its_own_changes_however_many_were_written(stage, writes_at):
    def earlier(tx):
        tx.need(Tenant, "default").weight = 2

    def refused(tx):
        steps = [
            lambda: setattr(tx.need(Tenant, "default"), "weight", 3),
            lambda: tx.select(Query(Tenant, select(TENANTS))),
        ]
        if writes_at is not None:
            steps.insert(writes_at, lambda: tenants.ensure(tx, "new"))
            steps.append(lambda: tx.delete(tx.named(Session, "tenant", "default", "s")))
        for step in steps:
            step()
        raise Conflict("no")

    def later(tx):
        session = tx.named(Session, "tenant", "default", "s")
        return tx.need(Tenant, "default").weight, tx.get(Tenant, "new"), session.name

    _, refusal, seen = stage.commit([earlier], [refused], [later])
    assert (type(refusal), seen) == (Conflict, (2, None, "s"))
    assert stage.sql("SELECT name, weight FROM tenants") == [("default", 2)]


def test_a_refusal_keeps_earlier_requests_new_rows_and_takes_its_own_out_of_every_list(stage):
    def add(tx, name, refused):
        tx.owned(File, "tenant", "default")
        if not refused:
            tx.past_refusing()
        tx.insert(File(tx.next_serial(), "default", name, "batch", "", 0))
        if refused:
            raise Conflict("no")

    def names(tx):
        return [file.name for file in tx.owned(File, "tenant", "default")]

    *_, seen = stage.commit((add, "a", False), (add, "b", True), (add, "c", False), [names])
    assert seen == stage.write(names) == stage.read(names) == ["a", "c"]
