"""Adds the fingerprints of groups' items, and the drafts of long submits."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

Int = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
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
        sa.Column("body", sa.LargeBinary(), nullable=False),
    )
    op.create_index("drafts_by_name", "drafts", ["session", "name", "start"], unique=True)
    for table, flag in (("tenants", "confined"), ("tokens", "dedicated")):
        off = sa.text("false")
        op.add_column(table, sa.Column(flag, sa.Boolean(), nullable=False, server_default=off))
    op.add_column("workers", sa.Column("tenant", sa.Text()))
