"""Jobs, with their bodies, links, keys and groups."""

from sqlalchemy import Boolean, CheckConstraint, Double, Index, LargeBinary, Table, Text

from graphmill_models.sql.tables.columns import Int, key, metadata, optional, partial, required

# A job's id is its position. Nothing after a barrier in its session starts until it has ended.
# A row stands for `count` jobs, which differ only in that `id`, `place` and `cursor` rise by one.
JOBS = Table(
    "jobs",
    metadata,
    key(),
    *required(Int, "session", "priority", "rows", "length", "bucket", "size"),
    *required(Text, "tenant", "kind", "status"),
    *required(Boolean, "barrier", "internal"),
    *required(Double, "submitted_at", "keep_for"),
    *required(Int, "blocked", "attempts", "deaths", default="0"),
    *required(Int, "piece", "count", default="1"),
    *required(Boolean, "behind", "chained", "suspect", "cancelling", "expired", default="false"),
    *required(Boolean, "followed", default="false"),
    *optional(Int, "revision", "group_id", "place", "task", "version", "cursor", "after_step"),
    *optional(Text, "tags", "stream", "worker", "actor"),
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
    partial("jobs_after_step", "after_step", where="after_step IS NOT NULL"),
    partial("jobs_expiring", "expires_at", where="expires_at IS NOT NULL"),
    CheckConstraint(
        "(ended_at IS NULL) = (status = 'queued' OR status = 'running')", name="jobs_end_once"
    ),
    CheckConstraint("status <> 'running' OR task IS NOT NULL", name="jobs_run_under_lease"),
)

# Apart from `jobs`, so that a change of status rewrites no tensor. With a `count` over one, the
# body is a list or a stack, for so many jobs from `job` on.
INPUTS, OUTCOMES = (
    Table(
        name,
        metadata,
        key("job"),
        *required(LargeBinary, "body"),
        *required(Int, "count", default="1"),
    )
    for name in ("inputs", "outcomes")
)

# What a job has generated, until it ends. `characters` is its text's length with this piece.
PIECES = Table(
    "pieces",
    metadata,
    key(),
    *required(Int, "job", "characters"),
    *required(LargeBinary, "body"),
    Index("pieces_in_order", "job", "characters", "id"),
)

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
    *optional(Text, "actor"),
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
