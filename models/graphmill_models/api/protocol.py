"""The messages and routes between the scheduler and its workers.

A task reaches a worker as the Celery task `graphmill.build` or `graphmill.run`, with the
arguments `(task id, the Task in MessagePack and base64)`. The second is None for a task too
large for the broker, which the worker fetches. `graphmill.nudge` asks for a heartbeat now.
A dedicated worker has no broker, and learns of both by `POLL`.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from graphmill_models import limits
from graphmill_models.api.basics import Empty
from graphmill_models.api.blobs import Missing, Offer
from graphmill_models.api.fleet import WORKER, WorkerState
from graphmill_models.api.routes import Route
from graphmill_models.errors import Failure
from graphmill_models.graph.optimizers import Training
from graphmill_models.ids import Name, Serial
from graphmill_models.jobs import Call, Dump, NodeTime, Timings, Update
from graphmill_models.options import GraphOptions, HeldLayout
from graphmill_models.tensors import Digest, Tensors, TensorSpec

VERSION = 2
"""Raised whenever a worker of the version before could no longer serve this scheduler."""

BUILD_TASK, RUN_TASK, NUDGE_TASK = "graphmill.build", "graphmill.run", "graphmill.nudge"


def earlier(session: int) -> int:
    """The id under which a worker holds a session's pinned values, as if it were another session.

    So old and new values stay on the device side by side, and share the weights that are equal.
    """
    return -session


class Revision(Struct, frozen=True):
    """A graph as it was added, with its options resolved. It never changes."""

    id: int
    name: str
    graph: Digest
    bindings: dict[str, str]
    """From each of the graph's variables, constants included, to the session's name for it."""
    options: GraphOptions
    training: Training | None
    codec: dict[str, str] = {}


class Piece(Struct, omit_defaults=True, gc=False):
    """The next tokens of a job that generates. Once stored, they are never drawn again."""

    tokens: list[int]
    text: str = ""
    """What may be shown of them, and of earlier ones that were held back."""
    logprobs: list[Any] = []
    seconds: float = 0.0
    """Of the steps that drew them, which count towards the job's time limit."""


class Work(Struct, omit_defaults=True, gc=False):
    """What a worker needs of a job. It was fixed when the job was accepted."""

    id: int
    inputs: Tensors = {}
    seed: int | None = None
    """Without one, a job that draws random numbers is seeded with its id."""
    lr: float | None = None
    time_limit: float | None = None
    stream: str | None = None
    profile: bool = False
    dump: Dump | None = None
    call: Call | None = None
    """What a single op does."""
    specs: dict[str, TensorSpec] | None = None
    """The shapes that a build was asked to prepare for."""
    chained: bool = False
    """Other jobs wait for its outputs, which are worth keeping on the device."""
    params: dict[str, Any] | None = None
    """Set, even if empty, on a job whose input is a raw item."""
    pieces: list[Piece] = []
    """What it generated under earlier leases."""
    flush: bool = False
    """It has no inputs, and only applies the gradients that have accumulated."""
    count: int = 1
    """Over one, it is a stack of so many jobs."""


class Task(Struct, omit_defaults=True):
    """A lease on jobs of one kind and one graph, which the worker forms into batches.

    A `checkpoint` task has no jobs. It takes no slot, so it may arrive beside a later writer's.
    """

    id: int
    kind: Literal["build", "run", "op", "checkpoint"]
    tenant: str
    session: int
    """The session's id, or `earlier` of it."""
    session_name: str
    last_write_id: int = field(name="follows")
    """The last write that took effect, or 0. The jobs must see the values that it left."""
    manifest_version: int = field(name="manifest")
    """Changes when variables are added, assigned or checkpointed."""
    format_changes: int = field(name="formats")
    """Rises with every change of a variable's format."""
    revision: int | None = None
    writes: bool = False
    """Its jobs run one by one, in order, and each that succeeds is the next write."""
    jobs: list[Work] = []
    inspect_only: bool = False
    """A first build that only reports what the graph writes, so that any worker can do it."""
    generates: bool = False
    """Its jobs end one by one while others join, and its worker tells of both by `PROGRESS`."""
    deterministic: bool = False
    """Its session's option, which also holds for the log that the task may replay."""


class Format(Struct, frozen=True):
    layout: HeldLayout
    dtype: str


class LoggedWrite(Struct):
    """A write that is in no checkpoint yet."""

    revision: int
    work: Work
    fingerprint: str


class State(Struct):
    """A session's durable state: the saved values, and the log of the writes since."""

    manifest_version: int = field(name="manifest")
    saved_write_id: int = field(name="covers")
    """The last write that the saved values include."""
    last_write_id: int = field(name="follows")
    """The last write that took effect. Replaying the log leads to it."""
    variables: Tensors
    """Each is a blob."""
    trainers: dict[str, Tensors]
    format_changes: int = field(name="formats")
    changed_formats: dict[str, Format]
    """Any other variable is contiguous, in its own dtype."""
    written: list[str]
    """The variables that some graph of the session is known to write."""
    log: list[LoggedWrite]


class ReadState(Struct, omit_defaults=True):
    log: bool = False


class Outcome(Struct, omit_defaults=True, gc=False):
    id: int
    status: Literal["succeeded", "failed", "cancelled", "suspect"]
    """A `suspect` job was in a batch that killed its worker. It is queued again, to run alone."""
    outputs: Tensors = {}
    error: Failure | None = None
    batch_size: int = 1
    timings: Timings | None = None
    fingerprint: str = ""
    """A writer's hash of its outputs, which a replay is compared with."""
    dump: Tensors | None = None
    profile: list[NodeTime] | None = None
    tokens: int = 0
    """How many the model read of a raw item."""
    truncated: bool = False
    codec: str = ""
    """On an `hf:` graph's own outputs: its recipe's `decoding_stamp`. The scheduler sets it."""
    update: Update | None = None
    """Of a step that did more than accumulate."""
    flush: bool = False
    count: Annotated[int, Meta(ge=1, le=limits.JOBS_PER_REQUEST)] = 1
    """Over one, it is a stack of so many jobs."""


class Report(Struct, omit_defaults=True):
    outcomes: list[Outcome] = []
    """A job that has none is queued again."""
    seconds: float = 0.0
    """The device time that the jobs took, without loading and building, and the time to encode."""
    loading: float = 0.0
    """The seconds spent loading variables, replaying the log and building."""
    transfers: float = 0.0
    """The seconds spent fetching inputs and storing outputs, which take a slot but no device."""
    written: list[str] | None = None
    """From a build that succeeded: the session's variables that the graph writes."""
    notice: str | None = None
    """Why the graph runs more slowly than was asked for."""
    drift: str | None = None
    """A replayed write gave other outputs than it had the first time."""
    replay_error: str | None = None
    """The session's state could not be loaded or replayed, so no job ran."""
    damaged: list[Digest] = []
    """Blobs that were missing, or did not have their hash."""
    handed_back: bool = False
    """The jobs without an outcome are not to blame, even if none has one."""
    lost: str | None = None
    """Why the device was lost, if its suspects may have done that. It counts as a death."""


class Progress(Struct, omit_defaults=True):
    """What a task that generates has done since it last said. Repeating it changes nothing."""

    number: int
    """Counts the task's messages, from 1."""
    report: Report
    """Of the jobs that have ended. Its times are given only when a turn ends."""
    pieces: dict[int, Piece] = {}
    holding: list[int] = []
    """The other jobs that the worker knows of."""
    room: int = 0
    """How many jobs it would hold, in all."""
    ends_turn: bool = False
    """It has stored every token, and waits to hear whether it may go on."""


class Renewal(Struct, omit_defaults=True):
    running: list[int] = []
    """The task's jobs. With none, its lease has ended."""
    joined: list[Work] = []
    """Those of them that the worker did not know of."""
    followed: list[int] = []
    """Those whose text somebody is waiting to read."""


class Save(Struct):
    """What has changed since the last accepted checkpoint, as uploaded blobs."""

    session: int
    saved_write_id: int = field(name="covers")
    """The last write that these values include."""
    variables: Tensors
    trainers: dict[str, Tensors]


class Verdict(Struct):
    accepted: bool
    """After a writer's report is refused, the worker must drop the session's state."""


class Registration(Struct):
    protocol: int
    release: str
    host: str
    pid: int
    device: Annotated[str, Meta(max_length=64)]
    """`cpu`, or `cuda:N` as the box counts its GPUs."""
    arch: Annotated[str, Meta(max_length=64)]
    torch: str
    memory_bytes: int
    operators: list[str] = []
    """Custom operators that its plug-ins allow, as `library.name`."""
    polls: bool = False
    """It can do without a broker, as a dedicated worker must."""


class Welcome(Struct):
    broker: str
    """Empty for a dedicated worker."""
    prefix: str
    """Keeps this fleet's keys apart from others' on a shared broker."""
    heartbeat_seconds: float
    lease_seconds: float


class Poll(Struct, omit_defaults=True):
    after: Serial = 0
    """The last task that the worker has heard of."""


class News(Struct, omit_defaults=True):
    """With nothing to tell, it comes after a heartbeat's interval."""

    tasks: list[int] = []
    """Its later leases, in order."""
    nudged: bool = False
    """Orders may be waiting for its next heartbeat."""


class ContextKey(Struct, frozen=True):
    """A graph's revision, a stream, or with neither the session itself and all that is in it."""

    session: int
    revision: int | None = None
    stream: str | None = None


class Context(Struct, frozen=True):
    key: ContextKey
    tenant: str
    session: str
    graph: str | None
    bytes: int


class Heartbeat(Struct):
    tasks: list[int]
    """Every task in hand, from its arrival until its report is answered."""
    contexts: list[Context]
    counters: dict[str, int] = {}
    leaving: bool = False
    """Asks to be drained."""


class Orders(Struct):
    state: WorkerState
    cancel: list[int] = []
    """Jobs in its tasks that nobody wants any more."""
    release: list[ContextKey] = []
    """Contexts to destroy."""
    evict: list[int] = []
    """Sessions to checkpoint, if they have unsaved writes, and then destroy."""
    drop: list[int] = []
    """Tasks in its hands whose leases have ended."""


class Overstay(Struct):
    """A task that would not leave the device. Its lease has ended, so it is named by its owner."""

    tenant: Name
    revision: Serial | None = None


class Farewell(Struct):
    crashed: bool
    reason: str
    task: int | None = None
    """The task that held the device, if any did."""
    overstay: Overstay | None = None
    """What the worker is restarting for, if that is its own choice."""


class Compiled(Struct):
    """A compiled build, in a blob of that tenant's."""

    tenant: Name
    blob: Digest | None = None


_TASK = WORKER + "/tasks/{task}"
_BUILD = "/v1/builds/{key}"

# A worker's id names one incarnation. Once that has expired, or a task's lease is lost, these
# routes say `NotFound`; the two that give a verdict refuse instead.
REGISTER = Route("PUT", WORKER, Registration, Welcome, "Join the fleet", "worker")
HEARTBEAT = Route("POST", WORKER + "/heartbeat", Heartbeat, Orders, "Renew the leases", "worker")
FAREWELL = Route("POST", WORKER + "/farewell", Farewell, Empty, "Report a worker's end", "worker")
POLL = Route("GET", WORKER + "/tasks", Poll, News, "Wait for new leases", "worker")
GET_TASK = Route("GET", _TASK, Empty, Task, "Fetch a large task", "worker")
GET_STATE = Route("GET", _TASK + "/state", ReadState, State, "Fetch its session's state", "worker")
REPORT = Route("POST", _TASK + "/report", Report, Verdict, "Report a task's outcomes", "worker")
PROGRESS = Route(
    "POST", _TASK + "/progress", Progress, Renewal, "Report what a task has generated", "worker"
)
SAVE = Route("POST", WORKER + "/saves", Save, Verdict, "Commit a checkpoint", "worker")
GET_REVISION = Route("GET", "/v1/revisions/{revision}", Empty, Revision, "Fetch a graph", "worker")
CHECK_BLOBS = Route(
    "POST", WORKER + "/blobs", Offer, Missing, "Ask which blobs are lost or damaged", "worker"
)
GET_BUILD = Route("GET", _BUILD, Compiled, Compiled, "Look for a compiled build", "worker")
PUT_BUILD = Route("PUT", _BUILD, Compiled, Empty, "Share a compiled build", "worker")
