"""Which waiting jobs go into one task."""

from collections.abc import Sequence

from msgspec import Struct

from graphmill_models import limits, padding

MAX_JOBS = 1024
MAX_BYTES = 256 * limits.MIB

MAX_OUTPUT_BYTES = 64 * limits.MIB
"""A task keeps its slot while it uploads, however little it had to compute."""

TASK_SECONDS = 1.0
"""How long a task should take at most, which is how long it can hold up an urgent job."""

QUICK_SECONDS = 0.03
"""Up to this, a task also takes further batches and less urgent jobs, to share its overhead."""

MIXED_JOBS = 32
"""Less urgent jobs fill a task only up to this size, as each also takes the scheduler's time."""


class Waiting(Struct, gc=False):
    id: int
    revision: int | None
    kind: str
    priority: int
    rows: int
    length: int
    """Along the padded axis, or 0."""
    bucket: int
    """Equal for jobs whose shapes let them share a batch."""
    size: int
    barrier: bool
    suspect: bool
    worker: str | None = None
    """Where what it follows in a chain or a stream ran."""
    piece: int = 1
    """How many suspects may share a task with this one, itself included."""


class BatchCost(Struct, frozen=True):
    """What is known of a graph's batches."""

    max_rows: int = 1
    per_byte: float | None = None
    """Seconds for a byte of input. None until a job has been timed."""
    growth: float | None = None
    """The bytes of blobs that it gives for a byte of input."""

    @property
    def max_bytes(self) -> float:
        """The most input that a task takes."""
        return min(MAX_BYTES, MAX_OUTPUT_BYTES / self.growth) if self.growth else MAX_BYTES

    def seconds(self, size: int) -> float:
        return TASK_SECONDS if self.per_byte is None else self.per_byte * max(size, 1)


def capacity(head: Waiting, cost: BatchCost) -> int:
    """About how many jobs like this one a task takes."""
    if head.kind != "run":
        return 1
    if head.suspect:
        return head.piece
    batch = 1 if head.barrier else max(1, cost.max_rows // max(head.rows, 1))
    most = min(max(1, cost.max_bytes / max(head.size, 1)), MAX_JOBS)
    if not cost.per_byte:
        return int(min(batch, most))
    each = cost.seconds(head.size)
    full = TASK_SECONDS / each if head.barrier else min(batch, TASK_SECONDS / each)
    return int(min(max(1, full, QUICK_SECONDS / each), most))


def steps(window: Sequence[Waiting], cost: BatchCost) -> list[Waiting]:
    """The writers at the front of a session's queue, up to the first job of another sort."""
    head, *rest = window[: capacity(window[0], cost)]
    taken, size = [head], head.size
    for job in rest:
        size += job.size
        if not _alike(job, head) or size > cost.max_bytes:
            break
        taken.append(job)
    return taken


def batch(window: Sequence[Waiting], cost: BatchCost) -> list[Waiting]:
    """The first reader in the window, so that none starves, and the best company for it."""
    head = window[0]
    if head.kind != "run":
        return [head]
    company = [job for job in window[1:] if _alike(job, head)]
    if head.suspect:
        return [head, *company][: head.piece]
    mates = _mates(head, company, cost)
    company.sort(key=lambda job: job.id not in mates)
    taken, rows, size = [head], head.rows, head.size
    for job in company:
        rows, size = rows + job.rows, size + job.size
        seconds, less_urgent = cost.seconds(size), job.priority < head.priority
        if seconds > TASK_SECONDS or size > cost.max_bytes:
            break
        if less_urgent and len(taken) >= MIXED_JOBS:
            break
        if seconds > QUICK_SECONDS and (job.id not in mates or rows > cost.max_rows):
            break
        taken.append(job)
    return taken


def _mates(head: Waiting, company: list[Waiting], cost: BatchCost) -> set[int]:
    """The jobs that are worth the head's time to share a batch with."""
    kin = [job for job in company if job.bucket == head.bucket]
    if cost.per_byte is not None:
        kin = [job for job in kin if job.priority == head.priority]
        if head.length:
            # Planned for all, so that taking one batch leaves no stragglers around its lengths.
            ordered = sorted([head, *kin], key=lambda job: -job.length)
            sized = [(job, job.rows, job.length) for job in ordered]
            cuts = padding.cut(sized, cost.max_rows, padding.WHEN_CHOOSING)
            kin = next(cut for cut in cuts if head in cut)
    return {job.id for job in kin}


def _alike(job: Waiting, head: Waiting) -> bool:
    return (
        job.revision == head.revision
        and job.kind == head.kind
        and job.barrier == head.barrier
        and job.suspect == head.suspect
        and job.piece == head.piece
    )
