"""The tables. Every numeric id is a serial from the one clock, so no two things share one.

An `actor` is the id of the token that made the row. The rows of version 0.1 have none.
"""

from graphmill_models.sql.tables.columns import metadata
from graphmill_models.sql.tables.fleet import CLOCK, RESIDENTS, TASKS, WORKERS
from graphmill_models.sql.tables.jobs import (
    DRAFTS,
    FINGERPRINTS,
    GROUPS,
    INPUTS,
    JOBS,
    KEYS,
    LINKS,
    OUTCOMES,
    PIECES,
)
from graphmill_models.sql.tables.sessions import (
    DEFINITIONS,
    EVENTS,
    GRAPHS,
    LOG,
    MANIFESTS,
    REVISIONS,
    SESSIONS,
    STREAMS,
    VARIABLES,
)
from graphmill_models.sql.tables.tenants import (
    AUDIT,
    BATCHES,
    BLOBS,
    BUILDS,
    CHORES,
    FILES,
    REFS,
    TENANTS,
    TOKENS,
    USAGE,
)

__all__ = [
    "AUDIT",
    "BATCHES",
    "BLOBS",
    "BUILDS",
    "CHORES",
    "CLOCK",
    "DEFINITIONS",
    "DRAFTS",
    "EVENTS",
    "FILES",
    "FINGERPRINTS",
    "GRAPHS",
    "GROUPS",
    "INPUTS",
    "JOBS",
    "KEYS",
    "LINKS",
    "LOG",
    "MANIFESTS",
    "OUTCOMES",
    "PIECES",
    "REFS",
    "RESIDENTS",
    "REVISIONS",
    "SESSIONS",
    "STREAMS",
    "TASKS",
    "TENANTS",
    "TOKENS",
    "USAGE",
    "VARIABLES",
    "WORKERS",
    "metadata",
]
