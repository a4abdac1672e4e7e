"""A session: graphs that share variables, and the order of their jobs."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, Literal, Self

from graphmill.api import ops
from graphmill.api.graphs import AsyncGraph
from graphmill.api.groups import AsyncGroup
from graphmill.api.handles import Handle
from graphmill.api.jobs import AsyncJob
from graphmill.api.subscriptions import AsyncSubscription, Listener
from graphmill.api.summaries import write_tensorboard
from graphmill.api.variables import VariableCommands
from graphmill.requests import weights
from graphmill.requests.arguments import checked, fresh_key, listed, parse_options, warn
from graphmill.transport.links import Link
from graphmill_models import limits
from graphmill_models.api import sessions as api
from graphmill_models.api.basics import Empty
from graphmill_models.api.fleet import LIST_WORKERS
from graphmill_models.api.jobs import GET_GROUP, LIST_GROUPS, ListGroups, ReadProgress
from graphmill_models.api.variables import (
    EVENTS,
    FORK_CHECKPOINT,
    CheckpointInfo,
    Close,
    Fork,
    NewSession,
    ReadEvents,
)
from graphmill_models.errors import InvalidInput, NotFound
from graphmill_models.ids import check_name
from graphmill_models.jobs import Dump, parse_steps
from graphmill_models.options import GraphOptions

_RELEASE_SECONDS = 5.0


class AsyncSession(Handle, VariableCommands):
    """A handle on a session. As a context manager, it closes the session on a clean exit."""

    def __init__(self, link: Link, info: api.SessionInfo) -> None:
        self._link = link
        self._subscriptions: list[AsyncSubscription] = []
        self.name = info.name
        self.snapshot = info
        """Its record as last read."""

    def __repr__(self) -> str:
        return f"<Session {self.name!r} at {self._link.url}>"

    def _address(self) -> tuple[str, ...]:
        return self._link.url, self.snapshot.tenant, self.name

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, *details: object) -> None:
        if kind is None:
            await self.close()

    async def info(self) -> api.SessionInfo:
        """Its state and options, how many jobs wait, and how many writes have taken effect."""
        self.snapshot = info = await self._link.call(api.GET_SESSION, Empty(), session=self.name)
        return info

    async def size(self) -> int:
        """The bytes that it stores, including blobs that it shares with other sessions."""
        return (await self._link.call(api.GET_SIZE, Empty(), session=self.name)).bytes

    async def add_graph(
        self,
        /,
        name: str,
        model: Any,
        *,
        example: Any = None,
        dynamic_shapes: Any = None,
        replace: bool = False,
        check: bool = True,
        **options: Any,
    ) -> AsyncGraph:
        """Adds an `ExportedProgram`, a `.pt2` path, an `nn.Module` with `example`, or `"hf:NAME"`.

        The same call again gives the same graph. Another graph under that name is a `Conflict`
        unless `replace`, which is atomic, new weights included. A module is compared with its
        graph, and refused if they differ, unless `check` is false.
        """
        check_name("graph", name)
        request, notes = await weights.upload_model(
            self._link, model, options, example=example, dynamic_shapes=dynamic_shapes, check=check
        )
        request.replace = bool(replace)
        info = await self._link.call(api.ADD_GRAPH, request, session=self.name, graph=name)
        info.warnings += notes
        return self._added(info)

    async def copy_graph(self, /, name: str, new_name: str, **options: Any) -> AsyncGraph:
        """The same graph and variables under other options. Uploads nothing.

        It inherits the options that are not given. `None` unsets one: a copy with `optimizer=None`
        does not train.
        """
        chosen = parse_options(GraphOptions, options)
        unset = [option for option, value in options.items() if value is None]
        request = api.CopyGraph(check_name("graph", new_name), chosen, unset)
        name = check_name("graph", name)
        info = await self._link.call(api.COPY_GRAPH, request, session=self.name, graph=name)
        return self._added(info)

    async def graph(self, name: str) -> AsyncGraph:
        """A graph that was added before, by this client or another."""
        name = check_name("graph", name)
        info = await self._link.call(api.GET_GRAPH, Empty(), session=self.name, graph=name)
        return AsyncGraph(self._link, self.name, info)

    async def graphs(self) -> list[AsyncGraph]:
        """All its graphs."""
        reply = await self._link.call(api.LIST_GRAPHS, Empty(), session=self.name)
        return [AsyncGraph(self._link, self.name, info) for info in reply.graphs]

    async def remove_graph(self, name: str) -> None:
        """Jobs already accepted still finish. Its variables stay, but not its optimiser."""
        name = check_name("graph", name)
        await self._link.call(api.REMOVE_GRAPH, Empty(), session=self.name, graph=name)

    async def group(self, name: str) -> AsyncGroup:
        """The group that `submit_all` made under that name."""
        name = check_name("group", name)
        info = await self._link.call(GET_GROUP, ReadProgress(), session=self.name, group=name)
        return AsyncGroup(self._link, self.name, info)

    async def groups(self) -> list[AsyncGroup]:
        """All its groups, by name. Each one's `snapshot` is its progress."""
        request, found = ListGroups(), []
        while True:
            page = await self._link.call(LIST_GROUPS, request, session=self.name)
            found += [AsyncGroup(self._link, self.name, info) for info in page.groups]
            if page.next is None:
                return found
            request.after = page.next

    async def fork(
        self, name: str, checkpoint: CheckpointInfo | str | None = None
    ) -> "AsyncSession":
        """A new session with the same graphs and values. What neither writes is stored once."""
        origin = None if checkpoint is None else self._own(checkpoint)
        await self._command(Fork(check_name("session", name), origin), wait=True)
        info = await self._link.call(api.GET_SESSION, Empty(), session=name)
        return AsyncSession(self._link, info)

    @asynccontextmanager
    async def at(self, checkpoint: CheckpointInfo | str) -> AsyncIterator["AsyncSession"]:
        """A fork of a checkpoint, made at once and deleted afterwards: for evaluating it."""
        saved, name = self._own(checkpoint), f"{self.name[:44]}-at-{fresh_key()[:16]}"
        request, path = NewSession(name), {"session": self.name, "checkpoint": saved}
        try:
            yield AsyncSession(
                self._link, await self._link.call(FORK_CHECKPOINT, request, None, **path)
            )
        finally:
            await self._link.call(api.DELETE_SESSION, Empty(), session=name)

    async def export_tensorboard(self, folder: str | os.PathLike[str]) -> Path:
        """Writes its graphs' summaries and its evaluations there, and gives the folder."""
        graphs = [graph for graph in await self.graphs() if graph.snapshot.options.summary]
        curves = {graph.name: (await graph.summaries()).values() for graph in graphs}
        path, evaluations = Path(folder).expanduser(), await self.evaluations()
        await self._link.offload(partial(write_tensorboard, path, curves, evaluations))
        return path

    async def on(self, event: Literal["summary", "save"], fn: Listener) -> AsyncSubscription:
        """From now on, calls `fn(name, tensors)` in the background. What it raises is logged.

        `summary` follows each job with summary outputs, and gives the graph's name. `save` follows
        each checkpoint, and gives its name and a mapping that downloads a variable on look-up.
        Either mapping has a `step`.
        """
        if event not in ("summary", "save"):
            raise InvalidInput(f"the events are 'summary' and 'save'; got {event!r}")
        if not callable(fn):
            raise InvalidInput(f"a callback must be callable; got a {type(fn).__name__}")
        now = await self._link.call(EVENTS, ReadEvents(), session=self.name)
        subscription = AsyncSubscription(self._link, self.name, event, fn, now.cursor)
        self._subscriptions.append(subscription)
        return subscription

    async def submit_op(self, op: str, /, *args: Any, **kwargs: Any) -> AsyncJob:
        """Queues one aten operator, such as `"matmul"`. Job options may be among `kwargs`."""
        return await ops.submit(self._link, self.name, op, args, kwargs, wait=0)

    async def run_op(self, op: str, /, *args: Any, **kwargs: Any) -> Any:
        """Runs one aten operator, and gives an array or a tuple of them."""
        job = await ops.submit(self._link, self.name, op, args, kwargs, limits.POLL_SECONDS)
        return ops.unpack(await job.result())

    @asynccontextmanager
    async def stream(self) -> AsyncIterator[str]:
        """Jobs given `stream=` run in order, by preference on one worker and device stream."""
        name = fresh_key()
        await self._link.call(api.OPEN_STREAM, Empty(), session=self.name, stream=name)
        try:
            yield name
        finally:
            with suppress(NotFound):
                await self._link.call(api.CLOSE_STREAM, Empty(), session=self.name, stream=name)

    async def set_dump(
        self,
        steps: str | int | None = None,
        mode: Literal["input", "output", "all"] = "output",
        layers: str | Sequence[str] | None = None,
        graphs: str | Sequence[str] | None = None,
        overflow: bool = False,
    ) -> None:
        """Keeps tensors from inside later jobs, for `job.dump()`.

        `steps` is as `"0|5|10-20"`, counting a graph's jobs from 0. `layers` are globs over module
        paths. `overflow` fails a job at the first node that makes a NaN or an unintended infinity.
        """
        steps = None if steps is None else str(steps)
        if steps is not None:
            parse_steps(steps)
        dump = checked(
            Dump,
            steps=steps,
            mode=mode,
            layers=listed(layers),
            graphs=listed(graphs),
            overflow=overflow,
        )
        await self._link.call(api.SET_DUMP, dump, session=self.name)

    async def clear_dump(self) -> None:
        """Later jobs dump nothing."""
        await self._link.call(api.CLEAR_DUMP, Empty(), session=self.name)

    async def pause(self) -> None:
        """Starts none of its jobs until `resume`. It still accepts them."""
        self.snapshot = await self._link.call(api.PAUSE_SESSION, Empty(), session=self.name)

    async def resume(self) -> None:
        """Undoes `pause`. After a stop, it lets the steps that are submitted from now on run."""
        self.snapshot = await self._link.call(api.RESUME_SESSION, Empty(), session=self.name)

    async def close(self, *, wait: bool = True) -> None:
        """Lets accepted jobs finish, checkpoints, and frees the devices. Keeps all data."""
        await self._command(Close(), wait)
        if not wait:
            return
        for subscription in self._subscriptions.copy():
            await subscription.catch_up()
        until = monotonic() + _RELEASE_SECONDS
        while await self._is_resident() and monotonic() < until:
            await self._link.sleep(0.02)

    async def delete(self) -> None:
        """Removes the session with its graphs, variables, checkpoints and jobs."""
        await self._link.call(api.DELETE_SESSION, Empty(), session=self.name)
        for subscription in self._subscriptions:
            subscription.cancel()

    async def _is_resident(self) -> bool:
        workers = (await self._link.call(LIST_WORKERS, Empty())).workers
        held = {(c.tenant, c.session) for worker in workers for c in worker.contexts}
        return (self.snapshot.tenant, self.name) in held

    def _added(self, info: api.GraphInfo) -> AsyncGraph:
        for warning in info.warnings:
            warn(warning)
        return AsyncGraph(self._link, self.name, info)
