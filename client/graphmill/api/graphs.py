"""A graph in a session, and the ways to submit jobs to it."""

from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Iterable, Mapping
from contextlib import aclosing
from functools import partial
from time import monotonic
from typing import Any, Literal, TypeVar

from msgspec.structs import replace

from graphmill.api.codecs import GraphCodecs
from graphmill.api.groups import AsyncGroup
from graphmill.api.handles import Handle
from graphmill.api.jobs import AsyncJob, accepted_job, poll_seconds
from graphmill.api.maps import MapWindow
from graphmill.api.summaries import Summary
from graphmill.hf import Codec
from graphmill.requests.arguments import check_errors, checked, fresh_key
from graphmill.requests.groups import fill
from graphmill.requests.items import CallOptions, Packed, Packer, inputs_of
from graphmill.requests.raw import EncodedInputs
from graphmill.requests.submissions import Target
from graphmill.transport.blobs import fetch
from graphmill.transport.links import Inputs, Link, run_blocking
from graphmill.transport.values import Arrays, dtype_name, to_array
from graphmill_models.api import jobs as api
from graphmill_models.api.basics import Empty
from graphmill_models.api.sessions import GET_GRAPH, GraphInfo
from graphmill_models.api.variables import SUMMARIES, ReadSummaries
from graphmill_models.arrays import Array
from graphmill_models.errors import InvalidInput, NotFound
from graphmill_models.graph.signatures import Port, Signature
from graphmill_models.ids import check_name
from graphmill_models.items.recipes import recipe_of
from graphmill_models.tensors import TensorSpec

T = TypeVar("T")


class AsyncGraph(Handle):
    """A handle on the graph of one name. If the graph is replaced, the handle follows.

    Inputs are a mapping by name, a tuple by position, or one tensor. An `hf:` graph also takes a
    raw item: a text, a pair, or an image's path or bytes. Its result is then a dict of columns.

    Job options are `priority`, `deadline`, `time_limit`, `key`, `tags`, `keep_for`, `seed`, `lr`,
    `stream`, `profile`, and for raw items `params`.
    """

    def __init__(self, link: Link, session: str, info: GraphInfo) -> None:
        self._link = link
        self._target = Target(link, session, info.name)
        self._path: dict[str, Any] = {"session": session, "graph": info.name}
        self._packer = Packer(info.signature, recipe_of(info.codec))
        self._codecs = GraphCodecs(link)
        self._codecs.note(info)
        self.name = info.name
        self.snapshot = info
        """Its record as last read."""

    def __repr__(self) -> str:
        def ports(named: dict[str, Port]) -> str:
            return ", ".join(f"{name}: {port}" for name, port in named.items())

        name = f"{self._target.session}.{self.name}"
        return f"<Graph {name} ({ports(self.inputs)}) -> ({ports(self.outputs)})>"

    def _address(self) -> tuple[str, ...]:
        return self._link.url, *self._path.values()

    @property
    def signature(self) -> Signature:
        return self.snapshot.signature

    @property
    def inputs(self) -> dict[str, Port]:
        """Each input's `dtype` and `shape`, in positional order. A dynamic size is text."""
        return {port.name: port for port in self.signature.inputs}

    @property
    def outputs(self) -> dict[str, Port]:
        return {port.name: port for port in self.signature.outputs}

    @property
    def variables(self) -> list[str]:
        """The names of the session's variables that it holds."""
        return self.snapshot.variables

    @property
    def codec(self) -> dict[str, str]:
        """What an `hf:` graph's `encode` and `decode` are made from. Empty for other graphs."""
        return self.snapshot.codec

    @property
    async def needs_rebuild(self) -> bool:
        """Whether it was never built, or a variable's format has changed since."""
        return (await self.info()).needs_rebuild

    @property
    async def steps(self) -> int:
        """How many of its jobs have succeeded."""
        return (await self.info()).steps

    async def info(self) -> GraphInfo:
        """Its signature, its options with defaults filled in, and its state."""
        info = await self._link.call(GET_GRAPH, Empty(), **self._path)
        if (info.signature, info.codec) != (self.signature, self.codec):
            self._packer = Packer(info.signature, recipe_of(info.codec))
            self._codecs.note(info)
        self.snapshot = info
        return info

    def encode(self, item: Any, params: Mapping[str, Any] | None = None) -> Arrays:
        """On an `hf:` graph, the inputs for a text, a pair of texts or an image.

        If the graph has by then been replaced by one that encodes otherwise, it refuses them.
        """
        codec = self.open_codec()
        inputs = EncodedInputs(codec.encode(item, params))
        inputs.stamp = codec.recipe.encoding_stamp
        return inputs

    def decode(
        self, result: Mapping[str, Array], item: Any = None, params: Mapping[str, Any] | None = None
    ) -> Any:
        """On an `hf:` graph, a result's label, entities or vector. `item` is what was encoded."""

        def read_again() -> GraphInfo:
            return run_blocking(self._link.blocking().call(GET_GRAPH, Empty(), **self._path))

        codec = self._codecs.of_result(result, self.snapshot, read_again)
        return codec.decode(result, item, params)

    def open_codec(self) -> Codec[Any]:
        """The codec behind `encode` and `decode`, of the graph as it was last read."""
        return self._codecs.current(self.snapshot)

    async def build(self, inputs: Any = None) -> AsyncJob:
        """Queues a build for real inputs or `TensorSpec`s. Optional: a run builds when it must."""
        specs = None
        if inputs is not None:
            await self.info()
            given = zip(self.signature.inputs, self._packer.ordered(inputs), strict=True)
            specs = {port.name: _spec(port, value) for port, value in given}
        request = api.SubmitBuild(specs, fresh_key())
        return accepted_job(self._link, await self._link.call(api.BUILD, request, **self._path))

    async def submit(self, /, inputs: Any = None, **options: Any) -> AsyncJob:
        """Returns once the job is durable."""
        return await self._submit(inputs, options, wait=0)

    async def run(
        self, /, inputs: Any = None, *, timeout: float | None = None, **options: Any
    ) -> dict[str, Any]:
        """Submits a job and waits for its result."""
        began = monotonic()
        job = await self._submit(inputs, options, poll_seconds(timeout))
        result: dict[str, Any] = await job.result(
            None if timeout is None else timeout - (monotonic() - began)
        )
        return result

    async def submit_many(self, /, inputs: Iterable[Any], **options: Any) -> list[AsyncJob]:
        """One job an item, in order. If the call is refused, or dies, none is submitted.

        A list given for `seed`, `lr` or `key` has one value an item.
        """
        elements, call_options = list(_several(inputs)), CallOptions(options, many=True)
        call_options.check_count(len(elements))
        if not elements:
            return []

        def pack(packer: Packer, index: int) -> Packed:
            try:
                return packer.pack(elements[index], call_options.item(index))
            except InvalidInput as error:
                raise InvalidInput(f"item {index}: {error}") from None

        async def attempt(packer: Packer) -> api.Accepted:
            indices = range(len(elements))
            waiting = await self._link.offload(lambda: deque(pack(packer, at) for at in indices))
            return await self._target.submit_together(waiting, call_options.shared)

        accepted = await self._with_current_signature(attempt)
        return [AsyncJob(self._link, job) for job in accepted.ids]

    async def map(
        self, /, inputs: Inputs, *, errors: Literal["raise", "return"] = "raise", **options: Any
    ) -> AsyncGenerator[Any, None]:
        """Results in order, with bounded memory: the fast way through many inputs.

        `errors="return"` yields a failed job's error in its place. Leaving early cancels the jobs
        that are outstanding, unless they have keys.
        """
        check_errors(errors)
        call_options, source = CallOptions(options, many=True), self._link.each(_several(inputs))
        max_batch = (await self.info()).options.max_batch or 1
        window = MapWindow(
            self._target, self._packer, call_options, max_batch=max_batch, strict=errors == "raise"
        )
        async with aclosing(window.results(source)) as results:
            async for result in results:
                yield result

    async def submit_all(
        self,
        /,
        inputs: Inputs,
        name: str | None = None,
        *,
        meta: Mapping[str, str] | None = None,
        start: int = 0,
        **options: Any,
    ) -> AsyncGroup:
        """Streams any number of jobs into a named group, and returns once all are durable.

        Called again with that name, it carries on where it stopped. Other inputs, other options
        or another model are a `Conflict`. With `start`, `inputs` begin at that place in the group,
        and the places before it are not compared.

        An item whose inputs are wrong becomes a failed job in its place. `meta` is stored with
        the group.
        """
        call_options, inputs = CallOptions(options, many=True), _several(inputs)
        name = check_name("group", f"group-{fresh_key()}" if name is None else name)
        request = checked(api.OpenGroup, graph=self.name, meta=meta)
        start, session = checked(api.ReadFingerprints, start=start).start, self._target.session
        await self.info()
        info = await self._link.call(api.OPEN_GROUP, request, session=session, group=name)
        info = await fill(self._target, self._packer, call_options, info, inputs, start)
        return AsyncGroup(self._link, session, info)

    async def file(self, name: str) -> bytes:
        """One of the files that are kept with it, such as the config of a model being tuned."""
        if name not in self.snapshot.files:
            raise NotFound(f"the graph {self.name!r} has no file named {name!r}")
        return bytes(await self._link.download(self.snapshot.files[name]))

    async def flush(self, /, **options: Any) -> AsyncJob:
        """Queues an update with the mean of the gradients that have accumulated, if any have."""
        call_options = CallOptions(options, many=False)
        packed = Packed(replace(call_options.item(0), flush=True), {}, 0)
        accepted = await self._target.submit([packed], api.Submit([], call_options.shared))
        return accepted_job(self._link, accepted)

    async def summaries(self, after: int | None = None) -> dict[int, Summary]:
        """The kept values of its `summary` outputs, by step: the loss curve.

        Each also has the attributes `step`, `time`, `lr`, `gradient_norm` and `restored`.
        """
        request = checked(ReadSummaries, after=after)
        steps = {}
        while events := (await self._link.call(SUMMARIES, request, **self._path)).events:
            for event in events:
                steps[event.step] = Summary(event, await fetch(self._link, event.values))
            request.after = events[-1].step
        return steps

    async def _submit(self, inputs: Any, options: Mapping[str, Any], wait: float) -> AsyncJob:
        call_options = CallOptions(options, many=False)

        async def attempt(packer: Packer) -> api.Accepted:
            pack = partial(packer.pack, inputs, call_options.item(0))
            chunk = [await self._link.prepare(inputs_of(inputs), pack)]
            return await self._target.submit(chunk, api.Submit([], call_options.shared, wait=wait))

        return accepted_job(self._link, await self._with_current_signature(attempt))

    async def _with_current_signature(self, attempt: Callable[[Packer], Awaitable[T]]) -> T:
        """A refusal may only mean that the graph was replaced since this handle last read it."""
        packer = self._packer
        try:
            return await attempt(packer)
        except InvalidInput:
            await self.info()
            if self._packer is packer:
                raise
        return await attempt(self._packer)


def _several(inputs: T) -> T:
    if isinstance(inputs, Mapping | str | bytes) or not isinstance(
        inputs, Iterable | AsyncIterable
    ):
        raise InvalidInput(
            f"expected an iterable with one job's inputs an element; got a {type(inputs).__name__}"
        )
    return inputs


def _spec(port: Port, value: Any) -> TensorSpec:
    if isinstance(value, TensorSpec):
        return checked(TensorSpec, shape=value.shape, dtype=dtype_name(value.dtype))
    return TensorSpec(to_array(f"input {port.name!r}", value, port.dtype).shape, port.dtype)
