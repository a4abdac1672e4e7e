"""Which waiting jobs go into one task."""

from collections.abc import Sequence
from operator import attrgetter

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

RUSH_SECONDS = 0.25
"""After an urgent task of many jobs, more of its sort are expected for so long."""

_SORT = attrgetter("revision", "kind", "barrier", "suspect", "piece")
"""Only jobs that agree in these share a task."""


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
    """Where what it follows in a chain or a stream ran, or where it has begun to generate."""
    piece: int = 1
    """How many suspects may share a task with this one, itself included."""
    started_at: float | None = None
    """Set if it has begun to generate."""
    chained: bool = False
    """Another job takes its outputs."""
    count: int = 1
    """How many jobs its row stands for."""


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
        return TASK_SECONDS if self.per_byte is None else self.per_byte * (size or 1)


class Rushes:
    """The sessions that have just had a task of many jobs, and how urgent it was.

    An urgent `map` leaves gaps of a few ms. Where jobs are so quick that the queue's own work sets
    the pace, a full task of a backlog would outlast such a gap many times. So those stay small.
    """

    def __init__(self) -> None:
        self._latest: dict[int, tuple[int, float]] = {}

    def most(self, session: int, head: Waiting, cost: BatchCost, now: float) -> int:
        """How many jobs the session's next task may take."""
        priority, at = self._latest.get(session, (head.priority, now))
        is_in_a_gap = head.priority < priority and 0 <= now - at < RUSH_SECONDS
        is_quick = cost.seconds(head.size * MIXED_JOBS) < QUICK_SECONDS / 10
        return MIXED_JOBS if is_in_a_gap and is_quick else MAX_JOBS

    def note(self, session: int, task: Sequence[Waiting], now: float) -> None:
        if len(task) > MIXED_JOBS:
            self._latest = {s: r for s, r in self._latest.items() if now - r[1] < RUSH_SECONDS}
            self._latest[session] = task[0].priority, now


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
        if _SORT(job) != _SORT(head) or size > cost.max_bytes:
            break
        taken.append(job)
    return taken


def batch(window: Sequence[Waiting], cost: BatchCost) -> list[Waiting]:
    """The first reader in the window, so that none starves, and the best company for it."""
    head = window[0]
    if head.kind != "run":
        return [head]
    sort = _SORT(head)
    company = [job for job in window[1:] if _SORT(job) == sort]
    if head.suspect:
        return [head, *company][: head.piece]
    mates = _mates(head, company, cost)
    company.sort(key=lambda job: job.id not in mates)
    taken, rows, size, most_bytes = [head], head.rows, head.size, cost.max_bytes
    for job in company:
        rows, size = rows + job.rows, size + job.size
        seconds, less_urgent = cost.seconds(size), job.priority < head.priority
        if seconds > TASK_SECONDS or size > most_bytes:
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
