"""Variables and checkpoints, and the commands that take their turn among a session's jobs."""

from typing import Literal

from msgspec import Struct

from graphmill_models.api.basics import Empty, PageSize, Request, Wait
from graphmill_models.api.jobs import Accepted
from graphmill_models.api.routes import Route
from graphmill_models.api.sessions import GRAPH, SESSION
from graphmill_models.ids import Name, Serial, Text
from graphmill_models.options import Layout
from graphmill_models.tensors import Shape, Tensors


class VariableInfo(Struct, frozen=True):
    shape: Shape
    dtype: str
    layout: Layout
    resident_dtype: str
    changes: int
    version: int
    """The session's version when it was last written."""
    origin: str = ""
    """The hash of the value that a graph last brought."""
    modified: bool = False
    """Whether it has been trained or set since, or may be by a job that is not yet saved."""


class Variables(Struct):
    variables: dict[str, VariableInfo]


class CheckpointInfo(Struct, frozen=True):
    session: str
    name: str
    version: int
    automatic: bool
    created_at: float
    bytes: int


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


class Assign(Request, tag="assign"):
    """One write of many values. Each is a blob."""

    values: Tensors


class Load(Request, tag="load"):
    """One write of every variable that this session and that checkpoint both have."""

    session: Name
    checkpoint: Name


class Checkpoint(Request, tag="checkpoint"):
    name: Name


class DeleteCheckpoint(Request, tag="delete_checkpoint"):
    name: Name


class Restore(Request, tag="restore"):
    checkpoint: Name


class Fork(Request, tag="fork"):
    name: Name
    checkpoint: Name | None = None


class Close(Request, tag="close"):
    pass


Command = (
    Get | ExportVariables | Assign | Load | Checkpoint | DeleteCheckpoint | Restore | Fork | Close
)


class SubmitCommand(Request):
    command: Command
    key: Text | None = None


class Event(Struct):
    cursor: int
    kind: Literal["summary", "save"]
    name: str
    """The graph's, or the checkpoint's."""
    step: int
    """For a summary, how many of the graph's jobs came before. For a checkpoint, its version."""
    values: Tensors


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
READ_CHECKPOINT = Route(
    "GET", SESSION + "/checkpoints/{checkpoint}", Empty, Values, "Get a checkpoint's variables"
)
COMMAND = Route("POST", SESSION + "/commands", SubmitCommand, Accepted, "Queue a command")
EVENTS = Route("GET", SESSION + "/events", ReadEvents, Events, "Follow summaries and saves")
SUMMARIES = Route("GET", GRAPH + "/summaries", ReadSummaries, Events, "Read kept summaries")
