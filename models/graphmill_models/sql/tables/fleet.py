"""The clock, the workers and their leases."""

from sqlalchemy import Boolean, Double, Index, LargeBinary, Table, Text

from graphmill_models.sql.tables.columns import Int, key, metadata, optional, partial, required

# One row. Every write transaction locks it first, so serials commit in order.
CLOCK = Table("clock", metadata, key(), *required(Int, "serial"), *required(Text, "fleet"))

WORKERS = Table(
    "workers",
    metadata,
    key("id", Text),
    *required(Text, "state", "device", "arch"),
    *required(Int, "memory", "misses"),
    *required(Double, "started_at", "seen_at", "virtual_time"),
    *required(LargeBinary, "registration", "contexts", "counters"),
    *optional(LargeBinary, "evicting", "slices"),
    *optional(Text, "tenant"),
    *required(Boolean, "operator", default="false"),
)

RESIDENTS = Table(
    "residents",
    metadata,
    key("session"),
    key("worker", Text),
    Index("residents_by_worker", "worker"),
)

# A row is a lease.
TASKS = Table(
    "tasks",
    metadata,
    key(),
    *required(Text, "worker", "kind"),
    *required(Int, "session", "version", "formats"),
    *optional(Int, "revision"),
    *required(Boolean, "barrier", "alone"),
    *required(Double, "leased_at", "estimate"),
    *required(LargeBinary, "jobs"),
    *optional(Int, "room"),
    *optional(LargeBinary, "payers"),
    *required(Int, "reports", default="0"),
    Index("tasks_by_worker", "worker"),
    Index("tasks_by_session", "session"),
    partial("tasks_one_writer", "session", where="barrier", unique=True),
)
