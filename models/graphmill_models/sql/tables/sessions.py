"""Sessions, with their graphs and values."""

from sqlalchemy import Boolean, CheckConstraint, Double, Index, LargeBinary, Table, Text

from graphmill_models.sql.tables.columns import Int, key, metadata, optional, partial, required

SESSIONS = Table(
    "sessions",
    metadata,
    key(),
    *required(Text, "tenant", "state"),
    *optional(Text, "name", "home", "broken", "drift"),
    *required(LargeBinary, "options"),
    *optional(LargeBinary, "dump", "demand"),
    *optional(Text, "wants_pool"),
    *optional(Int, "wants_memory"),
    *required(Double, "created_at"),
    *optional(Double, "unsaved_since"),
    *optional(LargeBinary, "pins"),
    *required(Int, "manifest", "formats", "queued", "running", "ops", "served"),
    *required(Int, "version", "last_write", "saved_write", "unsaved", "replay_failures"),
    *required(Boolean, "paused", "save_due", "unsettled"),
    *required(Boolean, "marking", default="false"),
    *required(Int, "reserved", default="0"),
    *optional(Int, "last_cursor", "last_step", "steps", "saved_steps"),
    *optional(LargeBinary, "stops", "usage"),
    *optional(Text, "actor"),
    Index("sessions_by_name", "tenant", "name", unique=True),
    partial("sessions_wanting", "wants_pool", "wants_memory", where="demand IS NOT NULL"),
    partial("sessions_at_home", "home", where="home IS NOT NULL"),
    partial("sessions_unsaved", "unsaved_since", where="unsaved_since IS NOT NULL"),
    partial("sessions_unsettled", "id", where="unsettled"),
    partial("sessions_deleted", "id", where="state = 'deleted'"),
    CheckConstraint("queued >= 0 AND running >= 0 AND unsaved >= 0", name="sessions_counts"),
)

GRAPHS = Table(
    "graphs",
    metadata,
    key(),
    *required(Int, "session", "revision", "marked", "submitted", "steps"),
    *required(Text, "name"),
    *optional(Int, "built"),
    *optional(Text, "restored"),
    Index("graphs_by_name", "session", "name", unique=True),
)

REVISIONS = Table(
    "revisions",
    metadata,
    key(),
    *required(Int, "session", "pending"),
    *required(Text, "name"),
    *required(Boolean, "building", "retired", "dropped"),
    *optional(Boolean, "writes"),
    *optional(LargeBinary, "written", "speeds"),
    *optional(Text, "failure", "notice", "actor"),
    *optional(Double, "cost", "growth", "died_at"),
    *required(Int, "deaths", default="0"),
    *required(Boolean, "parked", default="false"),
    Index("revisions_by_session", "session"),
    partial("revisions_retired", "id", where="retired AND NOT dropped"),
    partial("revisions_parked", "id", where="parked"),
)

DEFINITIONS = Table(
    "definitions",
    metadata,
    key("revision"),
    *required(LargeBinary, "body"),
)

VARIABLES = Table(
    "variables",
    metadata,
    key(),
    *required(Int, "session", "changes", "version"),
    *required(Text, "name", "origin", "layout", "resident_dtype"),
    *required(LargeBinary, "declaration"),
    *required(Boolean, "written"),
    Index("variables_by_name", "session", "name", unique=True),
)

# The saved values of a session's variables. With a name it is a checkpoint.
MANIFESTS = Table(
    "manifests",
    metadata,
    key(),
    *required(Int, "session", "version", "size"),
    *optional(Text, "name", "actor"),
    *required(Boolean, "automatic"),
    *required(Double, "created_at"),
    *required(LargeBinary, "body"),
    *optional(LargeBinary, "remarks"),
    Index("manifests_by_name", "session", "name", unique=True),
)

LOG = Table(
    "log",
    metadata,
    key(),
    *required(Int, "session", "job", "revision"),
    *required(LargeBinary, "body"),
    *optional(Int, "steps"),
    Index("log_in_order", "session", "job", unique=True),
)

EVENTS = Table(
    "events",
    metadata,
    key(),
    *required(Int, "session", "step"),
    *required(Text, "kind", "name"),
    *required(LargeBinary, "body"),
    *optional(LargeBinary, "details"),
    Index("events_in_order", "session", "id"),
    Index("events_by_step", "session", "kind", "name", "step"),
)

STREAMS = Table("streams", metadata, key("session"), key("name", Text))
