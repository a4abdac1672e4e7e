"""Submitting jobs, and learning how they end."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from graphmill_models import limits
from graphmill_models.api.basics import Actor, Changed, Empty, PageSize, Request, Wait
from graphmill_models.api.routes import Route
from graphmill_models.api.sessions import GRAPH, SESSION, Notes
from graphmill_models.errors import Failure
from graphmill_models.ids import Name, Serial, Text
from graphmill_models.jobs import Call, NodeTime, Status, Timings
from graphmill_models.options import JobOptions, Rate, Seed
from graphmill_models.tensors import Output, Tensor, Tensors, TensorSpec

JOB = "/v1/jobs/{job}"
GROUPS = SESSION + "/groups"
GROUP = GROUPS + "/{group}"


class Item(Request, gc=False):
    """One job to be."""

    inputs: dict[str, Tensor | Output] = {}
    key: Text | None = None
    seed: Seed | None = None
    lr: Rate | None = None
    note: bytes = b""
    """Comes back with the result, unread."""
    error: str | None = None
    """The client could not make this item: it is recorded as a failed job, in its place."""
    item: Any = None
    """In place of `inputs`, on an `hf:` graph: a text, a pair of texts or an image."""
    codec: Text | None = None
    """On inputs from a client's `encode`: the `encoding_stamp` that the graph must still have."""
    flush: bool = False
    """In place of `inputs`, on a training graph: applies the gradients that have accumulated."""


Items = Annotated[list[Item], Meta(min_length=1, max_length=limits.JOBS_PER_REQUEST)]


class Submit(Request):
    """Its items all become jobs, or none does."""

    items: Items
    options: JobOptions = JobOptions()
    key: Text | None = None
    """Makes the whole request safe to repeat."""
    invalid: Literal["refuse", "fail"] = "refuse"
    """Whether an item with wrong inputs refuses the request, or becomes a failed job."""
    group: Name | None = None
    start: Serial = 0
    """The first item's place in the group, or after the draft. A filled place must agree."""
    wait: Wait = 0
    draft: Name | None = None
    """Holds the `start` items that come before these."""
    params: dict[str, Any] | None = None
    """Short for `options.params`."""
    count: Annotated[int, Meta(ge=1, le=limits.JOBS_PER_REQUEST)] = 1
    """Over one, its only item is a stack: each input has the `data` of so many jobs."""


class ExtendDraft(Request):
    """Items that do not fit in their submit. They are not jobs until that names the draft."""

    items: Items
    start: Serial = 0


class SubmitOp(Request):
    call: Call
    item: Item
    options: JobOptions = JobOptions()
    key: Text | None = None
    wait: Wait = 0


class SubmitBuild(Request):
    inputs: dict[str, TensorSpec] | None = None
    key: Text | None = None


class Result(Struct, omit_defaults=True, gc=False):
    """How a job ended. An expired result has the job's status, and an error that says so."""

    id: str
    status: Status
    outputs: Tensors = {}
    error: Failure | None = None
    note: bytes = b""
    answer: dict[str, Any] | None = None
    """In JSON, a raw item's columns. In MessagePack they are among the `outputs`."""
    tokens: int = 0
    """How many the model read of a raw item."""
    truncated: bool = False
    codec: str = ""
    """Tells a client's `decode` which codec reads these outputs."""
    count: int = 1
    """Over one, it is a stack of so many jobs."""


class Accepted(Struct):
    ids: list[str]
    results: list[Result] = []
    """Those that ended within `wait`."""


class Await(Request):
    ids: Annotated[list[str], Meta(min_length=1, max_length=limits.JOBS_PER_REQUEST)]
    wait: Wait = 0
    until: Literal["all", "any"] = "all"
    stacks: bool = False
    """In MessagePack, a result may then stand for `count` consecutive jobs."""


class Results(Struct):
    results: list[Result]
    """Of the jobs that have ended, in the order asked. A reply that would be huge stops early."""


class JobInfo(Struct):
    id: str
    session: str
    graph: str | None
    kind: str
    """`run`, `build`, `op`, or a command such as `checkpoint`."""
    status: Status
    priority: int
    tags: tuple[str, ...]
    submitted_at: float
    started_at: float | None
    ended_at: float | None
    worker: str | None
    attempts: int
    version: int | None
    batch_size: int | None
    timings: Timings | None
    waiting_for: str | None
    """Why a queued job is not running. Left out of listings."""
    error: Failure | None
    cursor: str | None
    """Its place in the feed of ended jobs."""
    tokens: int = 0
    """How many the model read of a raw item."""
    truncated: bool = False
    tenant: str = ""
    submitted_by: Actor | None = None
    cancelling: bool = False
    """It was cancelled while it ran as a writer, so its worker decides how it ends."""


class ReadText(Request):
    after: Serial = 0
    """How many characters the caller has."""
    wait: Wait = 0


class NewText(Struct, omit_defaults=True):
    """What a job has generated past those. It is stored, so it never changes."""

    text: str = ""
    result: Result | None = None
    """Once the job has ended. All of its text is then in its answer."""


class Insights(Struct):
    dump: Tensors | None
    profile: list[NodeTime] | None


class JobInputs(Struct):
    inputs: Tensors


class Selection(Request):
    session: Name | None = None
    graph: Name | None = None
    status: Status | None = None
    tags: list[Text] = []
    """A job must have them all."""
    ids: Annotated[list[str], Meta(max_length=limits.JOBS_PER_REQUEST)] = []
    """If any are given, a job must be one of them."""
    by: Text | None = None
    """The label or id of the token that submitted it."""
    before: str | None = None
    """A job must have a lower id, and so have been submitted earlier."""


class ListJobs(Selection):
    """Newest first."""

    after: str | None = None
    limit: PageSize = 100


class ReadFeed(Request):
    session: Name | None = None
    after: str | None = None
    limit: PageSize = 1000
    wait: Wait = 0


class Jobs(Struct):
    jobs: list[JobInfo]
    next: str | None
    """The `after` of the next page. The feed always has one."""


class Cancelled(Struct):
    status: Status
    """Still `running` for a writer that its worker has not yet given up or finished."""


class Retry(Request):
    """All of them are retried, or none is."""

    ids: Annotated[list[str], Meta(min_length=1)]
    key: Text | None = None


class OpenGroup(Request):
    graph: Name
    meta: Notes = {}
    """Must agree with the stored one, if the group exists."""


class SealGroup(Request):
    size: Serial


class GroupInfo(Struct):
    name: str
    graph: str
    meta: dict[str, str]
    submitted: int
    sealed: bool
    """All its jobs are in, or it was cancelled."""
    succeeded: int
    failed: int
    cancelled: int
    created_by: Actor | None = None

    @property
    def ended(self) -> bool:
        """It is sealed, and all its jobs have ended."""
        return self.sealed and self.succeeded + self.failed + self.cancelled == self.submitted


class ReadProgress(Request):
    wait: Wait = 0
    """How long the reply may wait for the group to be sealed, and all its jobs to end."""


class ListGroups(Request):
    after: Name | None = None
    limit: PageSize = 1000


class Groups(Struct):
    groups: list[GroupInfo]
    next: str | None
    """The `after` of the next page."""


class ReadGroup(Request):
    start: Serial = 0
    limit: PageSize = 1000
    wait: Wait = 0


class ReadFingerprints(Request):
    start: Serial = 0


class Fingerprints(Struct):
    fingerprints: list[bytes | None]
    """A page of places from `start`. None for an item that expired, or that 0.1.0 stored."""
    written_since: bool
    """On the last page: whether anything but the group's graph has written variables after it."""


class GroupResults(Struct):
    results: list[Result]
    """From `start`, up to the first job that has not ended."""
    done: bool
    """The group is sealed, and nothing follows."""


SUBMIT = Route("POST", GRAPH + "/jobs", Submit, Accepted, "Submit jobs, and optionally wait")
EXTEND_DRAFT = Route(
    "POST", GRAPH + "/drafts/{draft}", ExtendDraft, Empty, "Send items ahead of a long submit"
)
BUILD = Route("POST", GRAPH + "/build", SubmitBuild, Accepted, "Queue a build")
SUBMIT_OP = Route("POST", SESSION + "/ops", SubmitOp, Accepted, "Submit a single op")
AWAIT = Route("POST", "/v1/results", Await, Results, "Wait for jobs to end")
FEED = Route("GET", "/v1/finished", ReadFeed, Jobs, "Follow jobs as they end")
LIST_JOBS = Route("GET", "/v1/jobs", ListJobs, Jobs, "List jobs")
GET_JOB = Route("GET", JOB, Empty, JobInfo, "Describe a job")
FOLLOW = Route("GET", JOB + "/text", ReadText, NewText, "Wait for a job to generate more text")
GET_INSIGHTS = Route("GET", JOB + "/insights", Empty, Insights, "Get a job's dump and profile")
GET_INPUTS = Route("GET", JOB + "/inputs", Empty, JobInputs, "Get a failed job's inputs")
CANCEL = Route("POST", JOB + "/cancel", Empty, Cancelled, "Cancel a job")
CANCEL_MANY = Route("POST", "/v1/cancellations", Selection, Changed, "Cancel the jobs selected")
DELETE_RESULTS = Route(
    "POST", "/v1/deletions", Selection, Changed, "Delete the results of the jobs selected"
)
RETRY = Route("POST", "/v1/retries", Retry, Accepted, "Submit failed or cancelled jobs anew")

OPEN_GROUP = Route("PUT", GROUP, OpenGroup, GroupInfo, "Create a group, or find where it stopped")
LIST_GROUPS = Route("GET", GROUPS, ListGroups, Groups, "List a session's groups, by name")
GET_GROUP = Route("GET", GROUP, ReadProgress, GroupInfo, "Get a group's progress, or await its end")
SEAL_GROUP = Route("POST", GROUP + "/seal", SealGroup, GroupInfo, "Say that all its jobs are in")
READ_GROUP = Route("GET", GROUP + "/results", ReadGroup, GroupResults, "Read results in order")
READ_FINGERPRINTS = Route(
    "GET", GROUP + "/fingerprints", ReadFingerprints, Fingerprints, "Read its items' hashes"
)
CANCEL_GROUP = Route("POST", GROUP + "/cancel", Empty, Changed, "Cancel its jobs, and seal it")
DELETE_GROUP = Route("DELETE", GROUP, Empty, Empty, "Cancel its jobs, and drop their results")
