"""Adds the fingerprints of groups' items, and the drafts of long submits."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

Int = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    _keep_tenants_out_of_each_others_way()
    _count_inline_bytes()
    op.create_table(
        "fingerprints",
        sa.Column("job", Int, primary_key=True, autoincrement=False),
        sa.Column("group_id", Int, nullable=False),
        sa.Column("place", Int, nullable=False),
        sa.Column("model", sa.Text(), nullable=False),
        sa.Column("body", sa.LargeBinary(), nullable=False),
    )
    op.create_index("fingerprints_by_place", "fingerprints", ["group_id", "place"], unique=True)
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
    op.create_table(
        "chores",
        sa.Column("id", Int, primary_key=True, autoincrement=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("body", sa.LargeBinary(), nullable=False),
    )
    op.create_index("chores_in_order", "chores", ["tenant", "id"])
    for column in (
        sa.Column("marking", sa.Boolean(), nullable=False, server_default=sa.text("false")),
        sa.Column("reserved", Int, nullable=False, server_default=sa.text("0")),
        sa.Column("last_cursor", Int),
    ):
        op.add_column("sessions", column)
    op.create_index("drafts_by_name", "drafts", ["session", "name", "start"], unique=True)
    op.add_column("sessions", sa.Column("pins", sa.LargeBinary()))
    for table, flag in (("tenants", "confined"), ("tokens", "dedicated"), ("workers", "operator")):
        off = sa.text("false")
        op.add_column(table, sa.Column(flag, sa.Boolean(), nullable=False, server_default=off))
    op.add_column("workers", sa.Column("tenant", sa.Text()))
    op.add_column("revisions", sa.Column("growth", sa.Double()))


def _keep_tenants_out_of_each_others_way() -> None:
    def required(name: str, kind: Any, default: str) -> sa.Column[Any]:
        return sa.Column(name, kind, nullable=False, server_default=sa.text(default))

    def partial(name: str, table: str, columns: list[str], where: str) -> None:
        condition = sa.text(where)
        op.create_index(name, table, columns, sqlite_where=condition, postgresql_where=condition)

    op.add_column("tenants", required("debt", sa.Double(), "0"))
    op.add_column("jobs", required("piece", Int, "1"))
    op.add_column("workers", sa.Column("slices", sa.LargeBinary()))
    op.add_column("revisions", required("deaths", Int, "0"))
    op.add_column("revisions", sa.Column("died_at", sa.Double()))
    op.add_column("revisions", required("parked", sa.Boolean(), "false"))
    partial("revisions_parked", "revisions", ["id"], "parked")

    op.add_column("sessions", sa.Column("wants_pool", sa.Text()))
    op.add_column("sessions", sa.Column("wants_memory", Int))
    op.drop_index("sessions_ready", "sessions")
    partial("sessions_wanting", "sessions", ["wants_pool", "wants_memory"], "demand IS NOT NULL")
    # The first sweep makes these demands anew, with their new columns.
    op.execute("UPDATE sessions SET unsettled = true WHERE demand IS NOT NULL")


def _count_inline_bytes() -> None:
    op.add_column(
        "tenants", sa.Column("inline_bytes", Int, nullable=False, server_default=sa.text("0"))
    )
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
