"""Variables and checkpoints, and the commands that take their turn among a session's jobs."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from graphmill_models.api.basics import Actor, Empty, PageSize, Request, Wait
from graphmill_models.api.jobs import Accepted
from graphmill_models.api.routes import Route
from graphmill_models.api.sessions import GRAPH, SESSION, SessionInfo
from graphmill_models.ids import CheckpointName, Name, Serial, Text
from graphmill_models.options import Count, HeldLayout
from graphmill_models.tensors import Shape, Tensors

JOBS_PER_EVALUATION = 1024
OUT_OF_PATIENCE = "out of patience"
"""How a session's `stopped` begins after an early stop."""

Metrics = dict[str, float | None]
"""None stands for a value that is not finite."""
CheckpointNotes = Annotated[str, Meta(max_length=4096)]


class VariableInfo(Struct, frozen=True):
    shape: Shape
    dtype: str
    layout: HeldLayout
    resident_dtype: str
    changes: int
    """How often its layout or resident dtype has changed. Writes to its value do not count."""
    version: int
    """The session's version when it was last written."""
    origin: str = ""
    """The hash of the value that a graph last brought."""
    modified: bool = False
    """Whether it has been trained or set since, or may be by a job that is not yet saved."""
    bytes: int = 0
    """Of its value, in its own dtype."""


class Variables(Struct):
    variables: dict[str, VariableInfo]


class CheckpointInfo(Struct, frozen=True):
    session: str
    name: str
    version: int
    automatic: bool
    created_at: float
    bytes: int
    step: int | None = None
    """How many training steps its values have had, where that is known."""
    metrics: Metrics = {}
    notes: str = ""
    created_by: Actor | None = None
    """None for an automatic one."""

    def __hash__(self) -> int:
        return hash((self.session, self.name, self.version))


class Checkpoints(Struct):
    checkpoints: list[CheckpointInfo]
    """Oldest first."""


class Values(Struct):
    values: Tensors


class Get(Request, tag="get"):
    """Its job's one output, `output`, is the variable."""

    name: str


class ExportVariables(Request, tag="export"):
    """Its job's outputs are a state dict: no constants, and tied weights under each name."""

    names: list[Text] | None = None
    graph: Name | None = None


class ChooseVariables(Request):
    """As `ExportVariables` does."""

    names: list[Text] | None = None
    graph: Name | None = None


class Assign(Request, tag="assign"):
    """One write of many values. Each is a blob."""

    values: Tensors


class Load(Request, tag="load"):
    """One write of every variable that this session and that checkpoint both have."""

    session: Name
    checkpoint: CheckpointName


class Checkpoint(Request, tag="checkpoint"):
    name: CheckpointName
    metrics: Annotated[dict[Text, float | None], Meta(max_length=64)] = {}
    notes: CheckpointNotes = ""


class KeepBest(Request, tag="keep_best"):
    """Averages the outputs of earlier jobs, and replaces the checkpoint if that is its best yet."""

    name: CheckpointName
    jobs: Annotated[list[str], Meta(min_length=1, max_length=JOBS_PER_EVALUATION)]
    highest: Text | None = None
    lowest: Text | None = None
    """With `highest` too, this one only breaks ties."""
    patience: Count | None = None
    """So many evaluations in a row that are no better stop the session's training."""
    notes: CheckpointNotes = ""


class DeleteCheckpoint(Request, tag="delete_checkpoint"):
    name: CheckpointName


class Restore(Request, tag="restore"):
    checkpoint: CheckpointName


class Fork(Request, tag="fork"):
    name: Name
    checkpoint: CheckpointName | None = None


class Close(Request, tag="close"):
    pass


Command = (
    Get
    | ExportVariables
    | Assign
    | Load
    | Checkpoint
    | KeepBest
    | DeleteCheckpoint
    | Restore
    | Fork
    | Close
)


class NewSession(Request):
    name: Name


class SubmitCommand(Request):
    command: Command
    key: Text | None = None


class Details(Struct, frozen=True, omit_defaults=True):
    """What else is known of an event. Version 0.1 stored none of it."""

    time: float | None = None
    lr: float | None = None
    gradient_norm: float | None = None
    restored: str | None = None
    """On the first summary after a restore: the checkpoint's name."""
    trained: int | None = None
    """On a save: the checkpoint's `step`."""


class Event(Struct):
    cursor: int
    kind: Literal["summary", "save"]
    name: str
    """The graph's, or the checkpoint's."""
    step: int
    """For a summary, how many of the graph's jobs came before. For a checkpoint, its version."""
    values: Tensors
    details: Details = Details()


class Evaluation(Struct, frozen=True):
    """What one `KeepBest` found."""

    job: str
    name: str
    """Of the checkpoint that it competed for."""
    step: int | None
    time: float
    metrics: Metrics
    best: bool
    """Whether it was the best up to then, and so was kept."""


class Evaluations(Struct):
    evaluations: list[Evaluation]
    """Oldest first."""
    next: int | None
    """The `after` of the next page."""


class ReadEvaluations(Request):
    after: Serial = 0


class ReadEvents(Request):
    after: Serial | None = None
    """Without it, the reply has no events: only the cursor from which to follow new ones."""
    wait: Wait = 0


class ReadSummaries(Request):
    after: Serial | None = None
    """A step."""
    limit: PageSize = 1000


class Events(Struct):
    events: list[Event]
    cursor: int


LIST_VARIABLES = Route("GET", SESSION + "/variables", Empty, Variables, "List variables")
LIST_CHECKPOINTS = Route("GET", SESSION + "/checkpoints", Empty, Checkpoints, "List checkpoints")
_CHECKPOINT = SESSION + "/checkpoints/{checkpoint}"
READ_CHECKPOINT = Route("GET", _CHECKPOINT, Empty, Values, "Get a checkpoint's variables")
EXPORT_CHECKPOINT = Route(
    "POST", _CHECKPOINT + "/export", ChooseVariables, Values, "Get a checkpoint as a state dict"
)
FORK_CHECKPOINT = Route(
    "POST", _CHECKPOINT + "/forks", NewSession, SessionInfo, "Fork it, without waiting for a turn"
)
EVALUATIONS = Route(
    "GET", SESSION + "/evaluations", ReadEvaluations, Evaluations, "List a session's evaluations"
)
COMMAND = Route("POST", SESSION + "/commands", SubmitCommand, Accepted, "Queue a command")
EVENTS = Route("GET", SESSION + "/events", ReadEvents, Events, "Follow summaries and saves")
SUMMARIES = Route("GET", GRAPH + "/summaries", ReadSummaries, Events, "Read kept summaries")
