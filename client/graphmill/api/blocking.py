"""The blocking client: each method runs the asyncio one to its end, on the caller's thread."""

import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from functools import wraps
from operator import attrgetter
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from graphmill.api.client import AsyncClient
from graphmill.api.graphs import AsyncGraph
from graphmill.api.groups import AsyncGroup
from graphmill.api.jobs import AsyncJob
from graphmill.api.sessions import AsyncSession
from graphmill.api.subscriptions import AsyncSubscription
from graphmill.transport.links import ThreadLink, run_blocking
from graphmill_models.api.jobs import GroupInfo, JobInfo
from graphmill_models.api.sessions import GraphInfo, SessionInfo
from graphmill_models.api.variables import CheckpointInfo
from graphmill_models.graph.signatures import Port, Signature

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")
AsyncT = TypeVar("AsyncT")


def connect(
    url: str | None = None,
    token: str | None = None,
    *,
    patience: float | None = None,
    tenant: str | None = None,
) -> "Client":
    """A client of the scheduler at `url`. The defaults are `GRAPHMILL_URL` and `GRAPHMILL_TOKEN`.

    A call rides out `patience` seconds of the scheduler's absence, and then raises `Unavailable`.
    By default that is 60, or 3 until it has first answered. An operator acts in `tenant`: by
    default `GRAPHMILL_TENANT`, or else the token's own.
    """
    return Client(AsyncClient(ThreadLink(url, token, patience, tenant)))


def local(
    home: str | os.PathLike[str] | None = None, devices: Sequence[str] | None = None
) -> "Client":
    """Starts a scheduler, a broker and workers, and gives a client. Closing it stops them.

    `home` keeps the data, which is otherwise temporary. `devices` is as `["cpu", "cpu"]` or
    `["cuda:0"]`: by default every GPU, else one CPU worker.
    """
    from graphmill.launcher.cluster import launch

    cluster = launch(home, devices)
    link = ThreadLink(cluster.url, cluster.token or "", None)
    link.owned.callback(cluster.stop)
    return Client(AsyncClient(link))


class _Blocking(Generic[AsyncT]):
    def __init__(self, handle: AsyncT) -> None:
        self._async = handle

    def __repr__(self) -> str:
        return repr(self._async)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Blocking) and self._async == other._async

    def __hash__(self) -> int:
        return hash(self._async)


class _Attribute(Generic[T]):
    """The asyncio handle's attribute of the same name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._read = attrgetter(name)

    @overload
    def __get__(self, handle: None, owner: type) -> Self: ...
    @overload
    def __get__(self, handle: _Blocking[Any], owner: type) -> T: ...
    def __get__(self, handle: _Blocking[Any] | None, owner: type) -> Any:
        return self if handle is None else self._read(handle._async)


def _plain(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], T]:
    @wraps(method)
    def call(self: _Blocking[Any], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return method(self._async, *args, **kwargs)

    return call


def _giving(
    wrap: Callable[[T], U], method: Callable[Concatenate[Any, P], Awaitable[T]]
) -> Callable[Concatenate[Any, P], U]:
    @wraps(method)
    def call(self: _Blocking[Any], /, *args: P.args, **kwargs: P.kwargs) -> U:
        return wrap(run_blocking(method(self._async, *args, **kwargs)))

    return call


def _waiting(
    method: Callable[Concatenate[Any, P], Awaitable[T]],
) -> Callable[Concatenate[Any, P], T]:
    return _giving(_same, method)


def _iterating(
    wrap: Callable[[T], U], method: Callable[Concatenate[Any, P], AsyncGenerator[T, None]]
) -> Callable[Concatenate[Any, P], Generator[U, None, None]]:
    @wraps(method)
    def call(
        self: _Blocking[Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> Generator[U, None, None]:
        values = method(self._async, *args, **kwargs)
        try:
            while True:
                try:
                    value = run_blocking(anext(values))
                except StopAsyncIteration:
                    return
                yield wrap(value)
        finally:
            run_blocking(values.aclose())

    return call


@contextmanager
def _entered(context: AbstractAsyncContextManager[T]) -> Iterator[T]:
    value = run_blocking(context.__aenter__())
    try:
        yield value
    finally:
        run_blocking(context.__aexit__(None, None, None))


def _same(value: T) -> T:
    return value


def _each(wrap: Callable[[T], U]) -> Callable[[list[T]], list[U]]:
    return lambda handles: list(map(wrap, handles))


def _job_or_value(value: Any) -> Any:
    return Job(value) if isinstance(value, AsyncJob) else value


class Job(_Blocking[AsyncJob]):
    """A handle on a job. The job lives on the scheduler, whatever becomes of the handle."""

    id = _Attribute[str]()
    cursor = _Attribute[str | None]()
    snapshot = _Attribute[JobInfo | None]()
    output = _plain(AsyncJob.output)
    info = _waiting(AsyncJob.info)
    status = _waiting(AsyncJob.status)
    wait = _waiting(AsyncJob.wait)
    result = _waiting(AsyncJob.result)
    follow = _iterating(_same, AsyncJob.follow)
    cancel = _waiting(AsyncJob.cancel)
    delete_result = _waiting(AsyncJob.delete_result)
    inputs = _waiting(AsyncJob.inputs)
    dump = _waiting(AsyncJob.dump)
    profile = _waiting(AsyncJob.profile)

    def retry(self) -> "Job":
        """Submits a failed or cancelled job anew, and gives the new job."""
        return Job(run_blocking(self._async.retry()))

    def add_done_callback(self, fn: Callable[["Job"], object]) -> None:
        """Calls `fn(job)` on a background thread once it has ended. What `fn` raises is logged."""
        self._async.add_done_callback(wraps(fn)(lambda _: fn(self)))


class Group(_Blocking[AsyncGroup]):
    """The jobs of one `submit_all`, in order."""

    name = _Attribute[str]()
    graph = _Attribute[str]()
    meta = _Attribute[dict[str, str]]()
    snapshot = _Attribute[GroupInfo]()
    progress = _waiting(AsyncGroup.progress)
    wait = _waiting(AsyncGroup.wait)
    entries = _iterating(_same, AsyncGroup.entries)
    results = _iterating(_same, AsyncGroup.results)
    cancel = _waiting(AsyncGroup.cancel)
    delete = _waiting(AsyncGroup.delete)


class Subscription(_Blocking[AsyncSubscription]):
    __doc__ = AsyncSubscription.__doc__

    catch_up = _waiting(AsyncSubscription.catch_up)
    cancel = _plain(AsyncSubscription.cancel)


class Graph(_Blocking[AsyncGraph]):
    __doc__ = AsyncGraph.__doc__

    name = _Attribute[str]()
    snapshot = _Attribute[GraphInfo]()
    signature = _Attribute[Signature]()
    inputs = _Attribute[dict[str, Port]]()
    outputs = _Attribute[dict[str, Port]]()
    variables = _Attribute[list[str]]()
    codec = _Attribute[dict[str, str]]()
    encode = _plain(AsyncGraph.encode)
    decode = _plain(AsyncGraph.decode)
    open_codec = _plain(AsyncGraph.open_codec)
    info = _waiting(AsyncGraph.info)
    build = _giving(Job, AsyncGraph.build)
    submit = _giving(Job, AsyncGraph.submit)
    run = _waiting(AsyncGraph.run)
    submit_many = _giving(_each(Job), AsyncGraph.submit_many)
    map = _iterating(_same, AsyncGraph.map)
    submit_all = _giving(Group, AsyncGraph.submit_all)
    file = _waiting(AsyncGraph.file)
    flush = _giving(Job, AsyncGraph.flush)
    summaries = _waiting(AsyncGraph.summaries)

    @property
    def needs_rebuild(self) -> bool:
        """Whether it was never built, or a variable's format has changed since."""
        return run_blocking(self._async.needs_rebuild)

    @property
    def steps(self) -> int:
        """How many of its jobs have succeeded."""
        return run_blocking(self._async.steps)


def _session(handle: AsyncSession) -> "Session":
    return Session(handle)


class Session(_Blocking[AsyncSession]):
    __doc__ = AsyncSession.__doc__

    name = _Attribute[str]()
    snapshot = _Attribute[SessionInfo]()
    info = _waiting(AsyncSession.info)
    size = _waiting(AsyncSession.size)
    add_graph = _giving(Graph, AsyncSession.add_graph)
    copy_graph = _giving(Graph, AsyncSession.copy_graph)
    graph = _giving(Graph, AsyncSession.graph)
    graphs = _giving(_each(Graph), AsyncSession.graphs)
    remove_graph = _waiting(AsyncSession.remove_graph)
    group = _giving(Group, AsyncSession.group)
    groups = _giving(_each(Group), AsyncSession.groups)
    fork = _giving(_session, AsyncSession.fork)
    variables = _waiting(AsyncSession.variables)
    get_variable = _giving(_job_or_value, AsyncSession.get_variable)
    set_variable = _giving(_job_or_value, AsyncSession.set_variable)
    load_variables = _giving(_job_or_value, AsyncSession.load_variables)
    save_variables = _giving(_job_or_value, AsyncSession.save_variables)
    checkpoint = _giving(_job_or_value, AsyncSession.checkpoint)
    keep_best = _giving(_job_or_value, AsyncSession.keep_best)
    evaluations = _waiting(AsyncSession.evaluations)
    export_tensorboard = _waiting(AsyncSession.export_tensorboard)
    checkpoints = _waiting(AsyncSession.checkpoints)
    restore = _giving(_job_or_value, AsyncSession.restore)
    delete_checkpoint = _giving(_job_or_value, AsyncSession.delete_checkpoint)
    on = _giving(Subscription, AsyncSession.on)
    submit_op = _giving(Job, AsyncSession.submit_op)
    run_op = _waiting(AsyncSession.run_op)
    set_dump = _waiting(AsyncSession.set_dump)
    clear_dump = _waiting(AsyncSession.clear_dump)
    pause = _waiting(AsyncSession.pause)
    resume = _waiting(AsyncSession.resume)
    close = _waiting(AsyncSession.close)
    delete = _waiting(AsyncSession.delete)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        run_blocking(self._async.__aexit__(*details))

    @contextmanager
    def stream(self) -> Iterator[str]:
        """Jobs given `stream=` run in order, by preference on one worker and device stream."""
        with _entered(self._async.stream()) as name:
            yield name

    @contextmanager
    def at(self, checkpoint: CheckpointInfo | str) -> Iterator["Session"]:
        """A fork of a checkpoint, made at once and deleted afterwards: for evaluating it."""
        with _entered(self._async.at(checkpoint)) as fork:
            yield Session(fork)


class Client(_Blocking[AsyncClient]):
    """A connection to a scheduler, from `connect` or `local`. Threads may share it."""

    url = _Attribute[str]()
    session = _giving(Session, AsyncClient.session)
    find_session = _giving(Session, AsyncClient.find_session)
    sessions = _giving(_each(Session), AsyncClient.sessions)
    job = _giving(Job, AsyncClient.job)
    jobs = _giving(_each(Job), AsyncClient.jobs)
    finished = _iterating(Job, AsyncClient.finished)
    cancel_jobs = _waiting(AsyncClient.cancel_jobs)
    delete_results = _waiting(AsyncClient.delete_results)
    retry_jobs = _giving(_each(Job), AsyncClient.retry_jobs)
    workers = _waiting(AsyncClient.workers)
    drain = _waiting(AsyncClient.drain)
    resume = _waiting(AsyncClient.resume)
    evict = _waiting(AsyncClient.evict)
    tokens = _waiting(AsyncClient.tokens)
    create_token = _waiting(AsyncClient.create_token)
    revoke_token = _waiting(AsyncClient.revoke_token)
    tenants = _waiting(AsyncClient.tenants)
    set_tenant = _waiting(AsyncClient.set_tenant)
    delete_tenant = _waiting(AsyncClient.delete_tenant)
    identity = _waiting(AsyncClient.identity)
    audit = _waiting(AsyncClient.audit)
    usage = _waiting(AsyncClient.usage)
    close = _waiting(AsyncClient.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()
