"""Long submits, shared fleets, rollouts, generation and tuning. It rewrites no job."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

Int = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    _know_a_groups_items()
    _take_long_lists_in_parts()
    _bound_each_commit()
    _charge_for_deaths()
    _place_by_memory_and_speed()
    _dedicate_workers()
    _count_inline_bytes()
    _generate()
    _keep_files_and_batches()
    _train_unattended()
    _share_rows()
    _say_who_did_what()
    _meter_usage()
    op.add_column("sessions", sa.Column("pins", sa.LargeBinary()))


def _know_a_groups_items() -> None:
    op.create_table(
        "fingerprints",
        sa.Column("job", Int, primary_key=True, autoincrement=False),
        sa.Column("group_id", Int, nullable=False),
        sa.Column("place", Int, nullable=False),
        sa.Column("model", sa.Text(), nullable=False),
        sa.Column("body", sa.LargeBinary(), nullable=False),
    )
    op.create_index("fingerprints_by_place", "fingerprints", ["group_id", "place"], unique=True)


def _take_long_lists_in_parts() -> None:
    op.create_table(
        "drafts",
        sa.Column("id", Int, primary_key=True, autoincrement=False),
        sa.Column("session", Int, nullable=False),
        sa.Column("start", Int, nullable=False),
        sa.Column("size", Int, nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("sent_at", sa.Double(), nullable=False),
        sa.Column("submit", sa.Text()),
        sa.Column("jobs", sa.LargeBinary()),
        sa.Column("body", sa.LargeBinary()),
    )
    op.create_index("drafts_by_name", "drafts", ["session", "name", "start"], unique=True)


def _bound_each_commit() -> None:
    op.create_table(
        "chores",
        sa.Column("id", Int, primary_key=True, autoincrement=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("body", sa.LargeBinary(), nullable=False),
    )
    op.create_index("chores_in_order", "chores", ["tenant", "id"])
    op.add_column("sessions", _flag("marking"))
    op.add_column("sessions", _required("reserved", Int, "0"))
    op.add_column("sessions", sa.Column("last_cursor", Int))


def _charge_for_deaths() -> None:
    op.add_column("tenants", _required("debt", sa.Double(), "0"))
    op.add_column("tenants", _required("served", Int, "0"))
    op.add_column("jobs", _required("piece", Int, "1"))
    op.add_column("revisions", _required("deaths", Int, "0"))
    op.add_column("revisions", sa.Column("died_at", sa.Double()))
    op.add_column("revisions", _flag("parked"))
    _index_where("revisions_parked", "revisions", ["id"], "parked")


def _place_by_memory_and_speed() -> None:
    op.add_column("workers", sa.Column("slices", sa.LargeBinary()))
    op.add_column("revisions", sa.Column("growth", sa.Double()))
    op.add_column("revisions", sa.Column("speeds", sa.LargeBinary()))
    op.add_column("sessions", sa.Column("wants_pool", sa.Text()))
    op.add_column("sessions", sa.Column("wants_memory", Int))
    op.drop_index("sessions_ready", "sessions")
    wants = ["wants_pool", "wants_memory"]
    _index_where("sessions_wanting", "sessions", wants, "demand IS NOT NULL")
    # The first sweep makes these demands anew, with their new columns.
    op.execute("UPDATE sessions SET unsettled = true WHERE demand IS NOT NULL")


def _dedicate_workers() -> None:
    op.add_column("tenants", _flag("confined"))
    op.add_column("tokens", _flag("dedicated"))
    op.add_column("workers", _flag("operator"))
    op.add_column("workers", sa.Column("tenant", sa.Text()))


def _count_inline_bytes() -> None:
    op.add_column("tenants", _required("inline_bytes", Int, "0"))
    for body, rows in (
        ("note", "jobs"),
        ("body", "inputs JOIN jobs ON jobs.id = job"),
        ("body", "outcomes JOIN jobs ON jobs.id = job"),
        ("body", "log JOIN sessions ON sessions.id = session"),
        ("body", "events JOIN sessions ON sessions.id = session"),
    ):
        sizes = sa.text(f"SELECT tenant, sum(length({body})) FROM {rows} GROUP BY tenant")
        add = sa.text("UPDATE tenants SET inline_bytes = inline_bytes + :size WHERE name = :name")
        for name, size in op.get_bind().execute(sizes).all():
            op.get_bind().execute(add, {"name": name, "size": size or 0})


def _generate() -> None:
    op.create_table(
        "pieces",
        sa.Column("id", Int, primary_key=True, autoincrement=False),
        sa.Column("job", Int, nullable=False),
        sa.Column("characters", Int, nullable=False),
        sa.Column("body", sa.LargeBinary(), nullable=False),
    )
    op.create_index("pieces_in_order", "pieces", ["job", "characters", "id"])
    op.add_column("jobs", _flag("followed"))
    op.add_column("tasks", sa.Column("room", Int))
    op.add_column("tasks", _required("reports", Int, "0"))


def _keep_files_and_batches() -> None:
    op.create_table(
        "files",
        sa.Column("id", Int, primary_key=True, autoincrement=False),
        *(sa.Column(n, sa.Text(), nullable=False) for n in ("tenant", "name", "purpose", "digest")),
        sa.Column("size", Int, nullable=False),
    )
    op.create_index("files_in_order", "files", ["tenant", "id"])
    op.create_table(
        "batches",
        sa.Column("id", Int, primary_key=True, autoincrement=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("body", sa.LargeBinary(), nullable=False),
    )
    op.create_index("batches_in_order", "batches", ["tenant", "id"])


def _train_unattended() -> None:
    for name in ("last_step", "steps", "saved_steps"):
        op.add_column("sessions", sa.Column(name, Int))
    # Nothing says how many of any other session's writes were steps.
    op.execute("UPDATE sessions SET steps = 0, saved_steps = 0 WHERE version = 0")
    op.add_column("sessions", sa.Column("stops", sa.LargeBinary()))
    op.add_column("graphs", sa.Column("restored", sa.Text()))
    op.add_column("manifests", sa.Column("remarks", sa.LargeBinary()))
    op.add_column("log", sa.Column("steps", Int))
    op.add_column("events", sa.Column("details", sa.LargeBinary()))
    op.add_column("jobs", sa.Column("after_step", Int))
    _index_where("jobs_after_step", "jobs", ["after_step"], "after_step IS NOT NULL")


def _share_rows() -> None:
    """Every row so far is a stretch of one job, so the default is all that it needs."""
    for table in ("jobs", "inputs", "outcomes"):
        op.add_column(table, _required("count", Int, "1"))


def _say_who_did_what() -> None:
    for table in ("jobs", "sessions", "revisions", "manifests", "job_groups", "tokens"):
        op.add_column(table, sa.Column("actor", sa.Text()))
    for name in ("expires_at", "last_used_at", "revoked_at"):
        op.add_column("tokens", sa.Column(name, sa.Double()))
    op.create_table(
        "audit",
        sa.Column("id", Int, primary_key=True, autoincrement=False),
        sa.Column("time", sa.Double(), nullable=False),
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("tenant", "actor", "action")),
        sa.Column("ordinal", Int, nullable=False),
        *(sa.Column(name, sa.Text()) for name in ("session", "target", "detail")),
        sa.Column("count", Int),
    )
    op.create_index("audit_in_order", "audit", ["tenant", "id"])
    op.create_index("audit_by_actor", "audit", ["tenant", "actor", "action", "ordinal"])


def _meter_usage() -> None:
    op.add_column("tenants", sa.Column("max_devices", Int))
    op.add_column("tenants", _required("state", sa.Text(), "'active'"))
    op.add_column("sessions", sa.Column("usage", sa.LargeBinary()))
    op.add_column("tasks", sa.Column("payers", sa.LargeBinary()))
    op.create_table(
        "usage",
        sa.Column("tenant", sa.Text(), primary_key=True),
        sa.Column("day", Int, primary_key=True, autoincrement=False),
        sa.Column("session", sa.Text(), primary_key=True),
        sa.Column("actor", sa.Text(), primary_key=True),
        sa.Column("device_seconds", sa.Double(), nullable=False),
        sa.Column("stored_bytes", Int, nullable=False),
    )


def _required(name: str, kind: Any, default: str) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, server_default=sa.text(default))


def _flag(name: str) -> sa.Column[Any]:
    return _required(name, sa.Boolean(), "false")


def _index_where(name: str, table: str, columns: list[str], where: str) -> None:
    condition = sa.text(where)
    op.create_index(name, table, columns, sqlite_where=condition, postgresql_where=condition)
