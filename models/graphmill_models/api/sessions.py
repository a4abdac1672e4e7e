"""Sessions, and the graphs in them."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from graphmill_models.api.basics import Actor, Empty, PageSize, Request
from graphmill_models.api.routes import Route
from graphmill_models.graph.graphs import WrongGradients
from graphmill_models.graph.signatures import Signature
from graphmill_models.ids import Name, Text
from graphmill_models.jobs import Dump
from graphmill_models.options import GraphOptions, SessionOptions
from graphmill_models.tensors import Digest

SESSION = "/v1/sessions/{session}"
GRAPH = SESSION + "/graphs/{graph}"

Notes = Annotated[dict[Text, Annotated[str, Meta(max_length=1 << 20)]], Meta(max_length=64)]
"""Text that a client stores beside a graph or a group, and that the scheduler never reads."""


class OpenSession(Request):
    options: SessionOptions = SessionOptions()
    create: bool = True


class SessionInfo(Struct):
    name: str
    tenant: str
    state: Literal["open", "closed"]
    paused: bool
    options: SessionOptions
    created_at: float
    queued: int
    running: int
    version: int
    """How many writes have taken effect."""
    unsaved: int
    """How many of them are in the log, and in no checkpoint yet."""
    home: str | None
    """The worker that holds the unsaved writes."""
    drift: str | None
    """Set once a replayed write has given another result than it first did."""
    broken: str | None
    """Why the log cannot be replayed. Jobs fail until a restore."""
    dump: Dump | None
    stopped: str | None = None
    """Why its steps and checkpoints are cancelled, until it is resumed."""
    steps: int | None = None
    """How many training steps its values have had. None if version 0.1 wrote to it."""
    created_by: Actor | None = None
    bytes: int | None = None
    """Its size, in a listing that asks for `sizes`."""


class SessionSize(Struct):
    bytes: int
    """Its graphs, values, checkpoints, inputs and results, with each blob counted once."""


class ListSessions(Request):
    after: Name | None = None
    limit: PageSize = 1000
    sizes: bool = False
    """Measures each, which takes longer the more jobs it keeps."""


class Sessions(Struct):
    sessions: list[SessionInfo]
    next: str | None
    """The `after` of the next page."""


class AddGraph(Request):
    graph: Digest
    """The blob that holds the graph's JSON."""
    weights: dict[str, Digest]
    """The blob of each of its variables, by the graph's own names."""
    options: GraphOptions = GraphOptions()
    replace: bool = False
    codec: Notes = {}
    wrong_gradients: list[WrongGradients] = []
    """The variables that neither it nor a copy may train."""
    files: Annotated[dict[Text, Digest], Meta(max_length=64)] = {}
    """Blobs that are kept with it for clients, such as the config of a model being tuned."""


class CopyGraph(Request):
    name: Name
    options: GraphOptions = GraphOptions()
    unset: list[Name] = []
    """The original's options that the copy does not inherit, such as `optimizer`."""


class GraphInfo(Struct):
    name: str
    signature: Signature
    options: GraphOptions
    """With the session's and the server's defaults filled in."""
    variables: list[str]
    """The session's variables that it holds."""
    needs_rebuild: bool
    writes: bool
    steps: int
    """How many of its jobs have succeeded."""
    bytes: int
    codec: dict[str, str]
    notice: str | None
    """What its worker found, such as why its jobs run unbatched."""
    warnings: list[str] = []
    """Only in the reply that adds it."""
    fingerprint: str = ""
    """A hash of all that decides its results, apart from the values written since it was added."""
    submitted: int = 0
    files: dict[str, Digest] = {}
    added_by: Actor | None = None
    """Who added it, or last replaced it."""
    built: bool = False
    """Whether it has had any build since it was added or replaced."""


class Graphs(Struct):
    graphs: list[GraphInfo]


LIST_SESSIONS = Route("GET", "/v1/sessions", ListSessions, Sessions, "List sessions")
OPEN_SESSION = Route("PUT", SESSION, OpenSession, SessionInfo, "Create or reopen a session")
GET_SESSION = Route("GET", SESSION, Empty, SessionInfo, "Describe a session")
GET_SIZE = Route("GET", SESSION + "/size", Empty, SessionSize, "Measure what a session stores")
DELETE_SESSION = Route("DELETE", SESSION, Empty, Empty, "Remove a session and its data, if any")
PAUSE_SESSION = Route("POST", SESSION + "/pause", Empty, SessionInfo, "Start none of its jobs")
RESUME_SESSION = Route("POST", SESSION + "/resume", Empty, SessionInfo, "Undo a pause or a stop")
SET_DUMP = Route("PUT", SESSION + "/dump", Dump, Empty, "Dump tensors from later jobs")
CLEAR_DUMP = Route("DELETE", SESSION + "/dump", Empty, Empty, "Stop dumping")
OPEN_STREAM = Route("PUT", SESSION + "/streams/{stream}", Empty, Empty, "Open a stream")
CLOSE_STREAM = Route(
    "DELETE", SESSION + "/streams/{stream}", Empty, Empty, "Release a stream once its jobs end"
)

LIST_GRAPHS = Route("GET", SESSION + "/graphs", Empty, Graphs, "List a session's graphs")
ADD_GRAPH = Route("PUT", GRAPH, AddGraph, GraphInfo, "Add a graph whose blobs are uploaded")
GET_GRAPH = Route("GET", GRAPH, Empty, GraphInfo, "Describe a graph")
COPY_GRAPH = Route("POST", GRAPH + "/copy", CopyGraph, GraphInfo, "Copy it under other options")
REMOVE_GRAPH = Route("DELETE", GRAPH, Empty, Empty, "Remove a graph; accepted jobs still finish")
