"""Whose turn it is in a session, and when its writes are saved.

A job must see every write submitted before it, and none submitted after. So a job that writes is
a barrier: it starts once all earlier jobs have ended, and nothing later starts until it has.
Between two barriers, readers go in any order, and on any number of workers. `overtaking` says which
barriers need not wait for the readers ahead.
"""

from enum import Enum, auto

from msgspec import Struct

from graphmill_scheduler.policy.batching import Waiting

_ON_WORKERS = ("run", "build", "op")


class Leased(Struct, frozen=True):
    """A task of the session that a worker holds now."""

    kind: str
    barrier: bool = False
    alone: bool = False
    room: int | None = None
    """Set if it generates."""


class Home(Struct, frozen=True):
    """The one worker that holds the session's unsaved writes."""

    memory: int
    active: bool = True


class SessionState(Struct, frozen=True, kw_only=True):
    queued: int
    tasks: list[Leased]
    checkpoint_every: int
    paused: bool = False
    broken: str | None = None
    unsaved: int = 0
    save_due: bool = False
    """Its oldest unsaved write has waited long enough."""
    home: Home | None = None

    @property
    def room_in_log(self) -> int:
        """Writes go on during a checkpoint, but only so far, or a replay would be long."""
        return 2 * self.checkpoint_every - self.unsaved


class Front(Struct, frozen=True):
    """The job whose turn it is."""

    job: Waiting
    memory: int = 0
    """The least that a device must hold to run it."""
    unbuilt: str | None = None
    """Why its graph cannot run, as long as no build of it has succeeded."""
    last_of_graph: bool = False
    """Every other job of its graph has ended."""
    died_alone: bool = False
    changes_formats: bool = False
    resting: bool = False
    """Its graph keeps killing workers, and must wait before the next try."""
    fits_no_worker: bool = False
    blocks_other_graphs: bool = False
    """It is a reader, and its session has jobs of other graphs."""
    stopped: str | None = None
    """It is a step or a checkpoint, and this is why training has stopped."""
    outpaced: bool = False
    """A far faster worker than the session's home is idle."""


class Eligible(Enum):
    NOTHING = auto()
    READERS = auto()
    """Those ahead of the first barrier."""
    READERS_THEN_BARRIER = auto()


class Action(Enum):
    CARRY_OUT = auto()
    """A command, which the scheduler runs itself."""
    CANCEL = auto()
    FAIL = auto()
    PARK = auto()
    """Its graph's readers step aside, so that other graphs' can pass."""
    REST = auto()
    SAVE_FIRST = auto()
    LEASE = auto()


def eligible(session: SessionState) -> Eligible:
    """Tasks count, not running jobs: a cancelled reader may still be on its worker."""
    if not session.queued or session.paused or any(task.barrier for task in session.tasks):
        return Eligible.NOTHING
    if any(task.kind != "checkpoint" for task in session.tasks):
        return Eligible.READERS
    return Eligible.READERS_THEN_BARRIER


def action(session: SessionState, front: Front) -> Action:
    job = front.job
    if front.stopped:
        return Action.CANCEL
    if job.kind not in _ON_WORKERS:
        return Action.CARRY_OUT
    if job.kind == "build" and job.barrier and front.last_of_graph:
        # A first build that nothing waits for. If it fits no worker, it would block for ever.
        return Action.CANCEL
    if failure_reason(session, front):
        return Action.FAIL
    if (front.resting or front.fits_no_worker) and front.blocks_other_graphs:
        return Action.PARK
    if front.resting:
        return Action.REST
    return Action.SAVE_FIRST if _must_save_first(session, front) else Action.LEASE


def failure_reason(session: SessionState, front: Front) -> str | None:
    """Why a job cannot run at all. Its graph's first build, if any, ended before its turn."""
    return session.broken or (None if front.job.barrier else front.unbuilt)


def starts_checkpoint(session: SessionState, job_waits: bool) -> bool:
    if not session.unsaved or session.broken:
        return False
    # Not beside a suspect, or the deaths that it causes would count against the session.
    if any(task.kind == "checkpoint" or task.alone for task in session.tasks):
        return False
    home_is_leaving = session.home is not None and not session.home.active
    is_full = session.unsaved >= session.checkpoint_every
    return job_waits or session.save_due or home_is_leaving or is_full


def keeps_home(session: SessionState) -> bool:
    return bool(session.unsaved) or any(task.barrier for task in session.tasks)


def _must_save_first(session: SessionState, front: Front) -> bool:
    if not session.unsaved:
        return False
    return (
        (front.job.barrier and front.job.kind == "run" and session.room_in_log <= 0)
        # Its worker may have died of the replay before it. A checkpoint tells the two apart.
        or front.died_alone
        # Once saved, the session is free to go to a worker that the job fits, or to a faster one.
        or (session.home is not None and front.memory > session.home.memory)
        or front.outpaced
        # A replay is exact only in the formats that the log was written in.
        or front.changes_formats
    )
