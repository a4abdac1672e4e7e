"""An inference request and its response: a JSON header, and then any binary tensors."""

import json
import math
from collections.abc import Collection
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from graphmill_models.errors import InvalidInput
from graphmill_models.ids import Text
from graphmill_models.options import JobOptions
from graphmill_models.patterns import matching
from graphmill_models.tensors import ITEM_BYTES, Shape, Tensor, Tensors, byte_size
from graphmill_scheduler.http.bodies import json_tensors, outlines
from graphmill_scheduler.http.bodies.intake import TensorIntake
from graphmill_scheduler.http.bodies.long_lists import LongList
from graphmill_scheduler.http.bodies.messages import unreadable
from graphmill_scheduler.http.exchanges import Exchange
from graphmill_scheduler.http.spools import Spool

HEADER_LENGTH = "Inference-Header-Content-Length"
VERSION = "1"
"""A name has one graph at a time, so every model has the one version."""

DATATYPES = {dtype: dtype.upper().replace("FLOAT", "FP") for dtype in ITEM_BYTES} | {
    "bfloat16": "BF16"
}
_DTYPES = {datatype: dtype for dtype, datatype in DATATYPES.items()}

FIRST_PRIORITY = 1000
"""The job priority of the protocol's highest, 1. Each later level is one lower."""

_Natural = Annotated[int, Meta(ge=0)]
_Unicode = Annotated[str, matching(r"^[^\ud800-\udfff]*$", "valid Unicode, with no lone surrogate")]


class _TensorParameters(Struct, frozen=True):
    binary_data_size: _Natural | None = None
    binary_data: bool | None = None
    classification: int = 0
    shared_memory_region: str | None = None

    def __post_init__(self) -> None:
        if self.classification or self.shared_memory_region:
            raise ValueError("the classification and shared memory extensions are not supported")


class _Input(Struct):
    name: _Unicode
    shape: Shape
    datatype: str
    data: Any = None
    parameters: _TensorParameters = _TensorParameters()


class _Output(Struct):
    name: _Unicode
    parameters: _TensorParameters = _TensorParameters()


class _Parameters(Struct, frozen=True):
    priority: _Natural = 0
    timeout: _Natural = 0
    """Microseconds that the request may wait to start."""
    key: Text | None = None
    """Graphmill's own: it makes the request safe to repeat."""
    binary_data_output: bool = False
    sequence_id: int | str = 0

    def __post_init__(self) -> None:
        if self.sequence_id:
            raise ValueError("the sequence extension is not supported")


class Inference(Struct):
    inputs: list[_Input]
    outputs: list[_Output] | None = None
    id: _Unicode | None = None
    parameters: _Parameters = _Parameters()

    @property
    def options(self) -> JobOptions:
        level, timeout = min(self.parameters.priority, 2**31), min(self.parameters.timeout, 10**16)
        return JobOptions(
            priority=FIRST_PRIORITY + 1 - level if level else None, deadline=timeout / 1e6 or None
        )

    def wanted(self, names: Collection[str]) -> dict[str, bool]:
        """The outputs to send, out of these, and whether to send each as binary."""
        default = self.parameters.binary_data_output
        if not self.outputs:
            return dict.fromkeys(names, default)
        choices = {output.name: output.parameters.binary_data for output in self.outputs}
        for name in choices.keys() - names:
            raise InvalidInput(f"unexpected inference output {name!r}; expected {list(names)}")
        return {name: default if binary is None else binary for name, binary in choices.items()}


async def parse(call: Exchange, body: Spool) -> tuple[Inference, Tensors]:
    """Large tensors are stored, and come back as blobs."""
    header_length = call.header(HEADER_LENGTH.lower().encode())
    try:
        split = int(header_length or body.size)
    except ValueError:
        split = -1
    if not 0 <= split <= body.size:
        raise InvalidInput(f"{HEADER_LENGTH} must be 0 to {body.size}; got {header_length!r}")
    try:
        # Triton's clients write NaN bare, which is not JSON, and which only this parser takes.
        message = await outlines.decode(call.claim, body, split, json.loads, _slots)
        request = await call.claim.convert(split, msgspec.convert, message, Inference)
        return request, await _tensors(TensorIntake(call), request.inputs, body, split)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise unreadable(error) from None


def _slots(message: Any) -> list[tuple[dict[str, Any], str]]:
    inputs = message.get("inputs") if isinstance(message, dict) else None
    listed = inputs if isinstance(inputs, list) else []
    return [(given, "data") for given in listed if isinstance(given, dict)]


async def _tensors(intake: TensorIntake, inputs: list[_Input], body: Spool, at: int) -> Tensors:
    tensors = {}
    for given in inputs:
        if given.name in tensors:
            raise InvalidInput(f"input {given.name!r} is given twice")
        tensors[given.name] = await _tensor(intake, given, body, at)
        given.data, at = None, at + (given.parameters.binary_data_size or 0)
    if at < body.size:
        raise InvalidInput(f"the body has {body.size - at} bytes that belong to no input")
    return tensors


async def _tensor(intake: TensorIntake, given: _Input, body: Spool, at: int) -> Tensor:
    name, size = given.name, given.parameters.binary_data_size
    if (dtype := _DTYPES.get(given.datatype)) is None:
        raise InvalidInput(
            f"input {name!r} must have one of the datatypes {', '.join(_DTYPES)}; "
            f"got {given.datatype!r}"
        )
    if (size is None) == (given.data is None):
        raise InvalidInput(f"input {name!r} needs either data or binary_data_size")
    if size is None:
        if not isinstance(given.data, list | LongList):
            raise InvalidInput(f"input {name!r} takes an array as its data")
        return await intake.from_lists(name, given.data, dtype, given.shape)
    if not (due := byte_size(dtype, given.shape)) == size <= body.size - at:
        raise InvalidInput(
            f"input {name!r} is {given.datatype}{list(given.shape)}, which takes {due} bytes; "
            f"got a binary_data_size of {size}, and {min(size, body.size - at)} bytes"
        )
    return await intake.from_bytes(dtype, given.shape, body, at)


async def response(
    call: Exchange, request: Inference, job: str, outputs: Tensors
) -> tuple[Spool, dict[str, str]]:
    """The body and its headers. Binary outputs pass from their blobs in pieces."""
    wanted, blobs = request.wanted(outputs), call.services.blobs
    described = []
    for name, as_binary in wanted.items():
        tensor = outputs[name]
        output = {"name": name, "datatype": DATATYPES[tensor.dtype], "shape": tensor.shape}
        binary = {"parameters": {"binary_data_size": tensor.nbytes}}
        described.append(output | (binary if as_binary else {"data": json_tensors.GAP}))
    message: dict[str, object] = {} if request.id is None else {"id": request.id}
    message |= {"model_name": call.path["model"], "model_version": VERSION}
    frame = msgspec.json.encode(message | {"parameters": {"job": job}, "outputs": described})
    body = await _header(call, frame, {n: outputs[n] for n in wanted if not wanted[n]})
    call.claim.give_back()
    if not any(wanted.values()):
        return body, {"Content-Type": "application/json"}
    headers = {"Content-Type": "application/octet-stream", HEADER_LENGTH: str(body.size)}
    for tensor in (outputs[name] for name in wanted if wanted[name]):
        if tensor.blob:
            async for piece in (await blobs.download(call.tenant, tensor.blob))[1]:
                await body.write(piece)
        else:
            await body.write(tensor.data or b"")
    return body, headers


async def _header(call: Exchange, frame: bytes, held: Tensors) -> Spool:
    size = sum(tensor.nbytes for tensor in held.values())
    await call.claim.take(2 * size)
    loaded = await call.services.blobs.inline(call.tenant, held, size)
    flat = [Tensor(t.dtype, (math.prod(t.shape),), t.data) for t in loaded.values()]
    return await json_tensors.fill(call.claim, frame, flat)
