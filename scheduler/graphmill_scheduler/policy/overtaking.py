"""When a barrier need not wait for the readers ahead of it, and so holds up no urgent job.

Readers change nothing, so a command or a first build gives the same result before them as after.
All that they need is the values that they were accepted under, and a write leaves those pinned.
Only a session's first barrier is ever asked, so none passes another.
"""

from msgspec import Struct

from graphmill_scheduler.policy.batching import Waiting
from graphmill_scheduler.policy.ordering import SessionState

MOST_PINS = 8
"""Each keeps a version's blobs stored, and costs a few statements whenever its session moves."""

_WRITING = ("assign", "load", "reset", "restore")
_NOT_WRITING = ("read", "checkpoint", "delete_checkpoint", "fork")


class Barrier(Struct, frozen=True):
    """A session's first barrier, while some reader ahead of it has not ended."""

    job: Waiting
    pins: int = 0
    """How many its session has."""
    reader: Waiting | None = None
    """The most urgent one ahead of it that could start now."""
    urgency: int = 0
    """The highest priority in the whole queue."""
    failed_before: bool = False
    """It is a first build, and its graph's last one did not succeed."""


def overtakes(session: SessionState, barrier: Barrier) -> bool:
    if session.broken:
        return False
    if barrier.job.kind == "build":
        # After a failed build, jobs of its graph may be ahead of it, and might prove to be writers.
        return not barrier.failed_before and _is_worth_building_first(barrier)
    # A pin has no log, so it cannot hold unsaved writes.
    return _is_free_command(barrier) and not session.unsaved


def overtakes_once_saved(barrier: Barrier) -> bool:
    """A restore throws unsaved writes away, so it is not worth a checkpoint of them."""
    return _is_free_command(barrier) and barrier.job.kind != "restore"


def _is_worth_building_first(barrier: Barrier) -> bool:
    """Readers pause while it runs, and for long if it kills its worker again."""
    if barrier.reader is None:
        return True
    return barrier.reader.priority < barrier.urgency and not barrier.job.suspect


def _is_free_command(barrier: Barrier) -> bool:
    kind = barrier.job.kind
    return kind in _NOT_WRITING or (kind in _WRITING and barrier.pins < MOST_PINS)
