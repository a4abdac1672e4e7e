"""The tables. Every numeric id is a serial from the one clock, so no two things share one."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    text,
)

metadata = MetaData()

# SQLite stores a table in the order of its key only if that is declared as exactly INTEGER.
Int = BigInteger().with_variant(Integer(), "sqlite")


def key(name: str = "id", kind: Any = Int) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


def required(kind: Any, *names: str, default: str | None = None) -> list[Column[Any]]:
    value = text(default) if default else None
    return [Column(name, kind, nullable=False, server_default=value) for name in names]


def optional(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind) for name in names]


def partial(name: str, *columns: str, where: str, unique: bool = False) -> Index:
    condition = text(where)
    return Index(name, *columns, unique=unique, sqlite_where=condition, postgresql_where=condition)


# One row. Every write transaction locks it first, so serials commit in order.
CLOCK = Table("clock", metadata, key(), *required(Int, "serial"), *required(Text, "fleet"))

TENANTS = Table(
    "tenants",
    metadata,
    key("name", Text),
    *required(Double, "weight", "used", "device_seconds"),
    *required(Int, "max_waiting", "max_bytes", "waiting", "stored_bytes"),
    *required(Int, "inline_bytes", "served", default="0"),
    *required(Double, "debt", default="0"),
    *required(Boolean, "confined", default="false"),
)

TOKENS = Table(
    "tokens",
    metadata,
    key("id", Text),
    *required(Text, "hash", "tenant", "role"),
    *optional(Text, "label"),
    *required(Double, "created_at"),
    *required(Boolean, "dedicated", default="false"),
    Index("tokens_by_hash", "hash", unique=True),
)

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
    *optional(Int, "last_cursor"),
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
    *optional(LargeBinary, "written"),
    *optional(Text, "failure", "notice"),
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
    *optional(Text, "name"),
    *required(Boolean, "automatic"),
    *required(Double, "created_at"),
    *required(LargeBinary, "body"),
    Index("manifests_by_name", "session", "name", unique=True),
)

LOG = Table(
    "log",
    metadata,
    key(),
    *required(Int, "session", "job", "revision"),
    *required(LargeBinary, "body"),
    Index("log_in_order", "session", "job", unique=True),
)

EVENTS = Table(
    "events",
    metadata,
    key(),
    *required(Int, "session", "step"),
    *required(Text, "kind", "name"),
    *required(LargeBinary, "body"),
    Index("events_in_order", "session", "id"),
    Index("events_by_step", "session", "kind", "name", "step"),
)

STREAMS = Table("streams", metadata, key("session"), key("name", Text))

# A job's id is its position. Nothing after a barrier in its session starts until it has ended.
JOBS = Table(
    "jobs",
    metadata,
    key(),
    *required(Int, "session", "priority", "rows", "length", "bucket", "size"),
    *required(Text, "tenant", "kind", "status"),
    *required(Boolean, "barrier", "internal"),
    *required(Double, "submitted_at", "keep_for"),
    *required(Int, "blocked", "attempts", "deaths", default="0"),
    *required(Int, "piece", default="1"),
    *required(Boolean, "behind", "chained", "suspect", "cancelling", "expired", default="false"),
    *optional(Int, "revision", "group_id", "place", "task", "version", "cursor"),
    *optional(Text, "tags", "stream", "worker"),
    *optional(Double, "deadline_at", "started_at", "ended_at", "expires_at"),
    *optional(LargeBinary, "note"),
    Index("jobs_by_session", "session", "id"),
    partial("jobs_ready", "session", "priority", "id", where="status = 'queued' AND blocked = 0"),
    partial("jobs_blocked", "session", "id", where="blocked > 0"),
    partial("jobs_barriers", "session", "id", where="barrier AND ended_at IS NULL"),
    partial(
        "jobs_streamed", "session", "stream", "id", where="stream IS NOT NULL AND ended_at IS NULL"
    ),
    partial("jobs_due", "deadline_at", where="deadline_at IS NOT NULL AND status = 'queued'"),
    partial("jobs_grouped", "group_id", "place", where="group_id IS NOT NULL", unique=True),
    partial("jobs_feed", "tenant", "cursor", where="cursor IS NOT NULL"),
    partial(
        "jobs_unsuccessful",
        "tenant",
        "status",
        "id",
        where="status = 'failed' OR status = 'cancelled'",
    ),
    partial("jobs_expiring", "expires_at", where="expires_at IS NOT NULL"),
    CheckConstraint(
        "(ended_at IS NULL) = (status = 'queued' OR status = 'running')", name="jobs_end_once"
    ),
    CheckConstraint("status <> 'running' OR task IS NOT NULL", name="jobs_run_under_lease"),
)

# Apart from `jobs`, so that a change of status rewrites no tensor.
INPUTS = Table("inputs", metadata, key("job"), *required(LargeBinary, "body"))
OUTCOMES = Table("outcomes", metadata, key("job"), *required(LargeBinary, "body"))

# A job's input that is the output of an earlier job, until that one has ended.
LINKS = Table(
    "links",
    metadata,
    key("job"),
    key("input", Text),
    *required(Int, "needs"),
    *required(Text, "output"),
    Index("links_by_need", "needs"),
)

KEYS = Table(
    "keys",
    metadata,
    key("session"),
    key("key", Text),
    *required(Int, "job"),
    *required(Text, "content"),
    *required(LargeBinary, "jobs"),
    Index("keys_by_job", "job"),
)

GROUPS = Table(
    "job_groups",
    metadata,
    key(),
    *required(Int, "session", "submitted", "succeeded", "failed", "cancelled"),
    *required(Text, "name", "graph"),
    *required(LargeBinary, "meta"),
    *required(Boolean, "sealed"),
    Index("job_groups_by_name", "session", "name", unique=True),
)

# The items that one request added to a group. `job` and `place` are those of the last of them.
FINGERPRINTS = Table(
    "fingerprints",
    metadata,
    key("job"),
    *required(Int, "group_id", "place"),
    *required(Text, "model"),
    *required(LargeBinary, "body"),
    Index("fingerprints_by_place", "group_id", "place", unique=True),
)

# The items that one request added to a draft. Once they are jobs, it keeps only their ids.
DRAFTS = Table(
    "drafts",
    metadata,
    key(),
    *required(Int, "session", "start", "size"),
    *required(Text, "name"),
    *required(Double, "sent_at"),
    *optional(Text, "submit"),
    *optional(LargeBinary, "jobs", "body"),
    Index("drafts_by_name", "session", "name", "start", unique=True),
)

# Work that was too much for the commit that began it.
CHORES = Table(
    "chores",
    metadata,
    key(),
    *required(Text, "tenant"),
    *required(LargeBinary, "body"),
    Index("chores_in_order", "tenant", "id"),
)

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
    Index("tasks_by_worker", "worker"),
    Index("tasks_by_session", "session"),
    partial("tasks_one_writer", "session", where="barrier", unique=True),
)

BLOBS = Table(
    "blobs",
    metadata,
    key("location", Text),
    *required(Text, "tenant", "digest"),
    *required(Int, "size"),
    *required(Boolean, "ready"),
    *required(Double, "offered_until"),
    *optional(Double, "due"),
    partial("blobs_by_digest", "tenant", "digest", where="ready", unique=True),
    partial("blobs_due", "due", where="due IS NOT NULL"),
)

REFS = Table(
    "refs",
    metadata,
    key("owner"),
    key("digest", Text),
    *required(Text, "tenant"),
    Index("refs_by_blob", "tenant", "digest"),
)

BUILDS = Table(
    "builds",
    metadata,
    key(),
    *required(Text, "tenant", "key", "digest"),
    *required(Double, "used_at"),
    Index("builds_by_key", "tenant", "key", unique=True),
)
