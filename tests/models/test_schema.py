"""The migrations build the schema that `sql/tables` declares.

Alembic's own comparison ignores CHECK constraints and the predicates of partial indexes, which
hold the invariants. So each schema is built in a database, which is then asked what it has.
"""

import pytest
from sqlalchemy import CheckConstraint, DefaultClause, MetaData, create_engine, inspect, text

from graphmill_models.sql.schema import migrate
from graphmill_models.sql.tables import metadata


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def url(request):
    if request.param == "sqlite":
        return "sqlite://"
    database = request.getfixturevalue("postgres").create_database()
    return database.replace("postgresql:", "postgresql+psycopg:")


@pytest.fixture(scope="module")
def migrated(url):
    return built_by(migrate, url)


def built_by(build, url):
    """Every part of every table, by name. Nothing is committed."""
    engine = create_engine(url)
    with engine.connect() as connection:
        build(connection)
        inspector, parts = inspect(connection), {}
        for table in set(inspector.get_table_names()) - {"alembic_version"}:
            parts[table] = (
                inspector.get_pk_constraint(table)["constrained_columns"],
                inspector.get_foreign_keys(table),
                inspector.get_unique_constraints(table),
            )
            for column in inspector.get_columns(table):
                parts[f"{table}.{column['name']}"] = column | {"type": repr(column["type"])}
            for check in inspector.get_check_constraints(table):
                parts[check["name"]] = table, check["sqltext"]
            for index in inspector.get_indexes(table):
                options = index.pop("dialect_options", {})
                parts[index["name"]] = table, index, {key: str(options[key]) for key in options}
    engine.dispose()
    return parts


def differences(declared, migrated, url):
    created = built_by(declared.create_all, url)
    return {name for name in created | migrated if created.get(name) != migrated.get(name)}


def test_the_migrations_give_the_declared_schema(migrated, url):
    assert differences(metadata, migrated, url) == set()


def test_a_change_without_a_migration_is_seen(migrated, url):
    altered = MetaData()
    for table in metadata.tables.values():
        table.to_metadata(altered)
    jobs = altered.tables["jobs"]
    named = {part.name: part for part in (*jobs.constraints, *jobs.indexes)}

    named["jobs_run_under_lease"].sqltext = text("status <> 'queued' OR task IS NOT NULL")
    jobs.constraints.remove(named["jobs_end_once"])
    jobs.append_constraint(CheckConstraint("attempts >= 0", name="jobs_attempted"))
    for dialect in ("sqlite", "postgresql"):
        named["jobs_blocked"].dialect_options[dialect]["where"] = text("blocked > 1")
        named["jobs_feed"].dialect_options[dialect]["where"] = None
    named["jobs_grouped"].unique = False
    jobs.c.deaths.server_default = DefaultClause(text("1"))
    jobs.c.worker.nullable = False

    assert differences(altered, migrated, url) == {
        *("jobs_run_under_lease", "jobs_end_once", "jobs_attempted"),
        *("jobs_blocked", "jobs_feed", "jobs_grouped", "jobs.deaths", "jobs.worker"),
    }
