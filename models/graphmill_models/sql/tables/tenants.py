"""What a tenant has apart from its sessions."""

from sqlalchemy import Boolean, Double, Index, LargeBinary, Table, Text

from graphmill_models.sql.tables.columns import Int, key, metadata, optional, partial, required

TENANTS = Table(
    "tenants",
    metadata,
    key("name", Text),
    *required(Double, "weight", "used", "device_seconds"),
    *required(Int, "max_waiting", "max_bytes", "waiting", "stored_bytes"),
    *required(Int, "inline_bytes", "served", default="0"),
    *required(Double, "debt", default="0"),
    *required(Boolean, "confined", default="false"),
    *optional(Int, "max_devices"),
    *required(Text, "state", default="'active'"),
)

# A revoked one keeps its row, which has the label for all that it made.
TOKENS = Table(
    "tokens",
    metadata,
    key("id", Text),
    *required(Text, "hash", "tenant", "role"),
    *optional(Text, "label"),
    *required(Double, "created_at"),
    *required(Boolean, "dedicated", default="false"),
    *optional(Text, "actor"),
    *optional(Double, "expires_at", "last_used_at", "revoked_at"),
    Index("tokens_by_hash", "hash", unique=True),
)

# `tenant` is empty for an act on the whole fleet. `ordinal` counts one actor's acts of one kind.
AUDIT = Table(
    "audit",
    metadata,
    key(),
    *required(Double, "time"),
    *required(Text, "tenant", "actor", "action"),
    *required(Int, "ordinal"),
    *optional(Text, "session", "target", "detail"),
    *optional(Int, "count"),
    Index("audit_in_order", "tenant", "id"),
    Index("audit_by_actor", "tenant", "actor", "action", "ordinal"),
)

# Days are UTC's, from 1970. The bytes of a row with an empty `session` are the whole tenant's.
USAGE = Table(
    "usage",
    metadata,
    key("tenant", Text),
    key("day"),
    key("session", Text),
    key("actor", Text),
    *required(Double, "device_seconds"),
    *required(Int, "stored_bytes"),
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

# As OpenAI's API has them. A file is a blob with a name, and a batch is a group with a record.
FILES = Table(
    "files",
    metadata,
    key(),
    *required(Text, "tenant", "name", "purpose", "digest"),
    *required(Int, "size"),
    Index("files_in_order", "tenant", "id"),
)

BATCHES = Table(
    "batches",
    metadata,
    key(),
    *required(Text, "tenant"),
    *required(LargeBinary, "body"),
    Index("batches_in_order", "tenant", "id"),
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
