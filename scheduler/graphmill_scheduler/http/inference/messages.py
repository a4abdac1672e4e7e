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
from graphmill_models.tensors import ITEM_BYTES, Shape, Tensor, Tensors
from graphmill_scheduler.http.bodies import json_tensors, outlines
from graphmill_scheduler.http.bodies.messages import unreadable
from graphmill_scheduler.http.exchanges import Exchange
from graphmill_scheduler.http.spools import Spool

HEADER_LENGTH = "Inference-Header-Content-Length"
VERSION = "1"
ITEMS_VERSION = "2"
"""A name has one graph at a time. Its versions are its two signatures: tensors, and raw items."""
BYTES = "BYTES"

DATATYPES = {dtype: dtype.upper().replace("FLOAT", "FP") for dtype in ITEM_BYTES} | {
    "bfloat16": "BF16"
}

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


class Input(Struct):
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
    inputs: list[Input]
    outputs: list[_Output] | None = None
    id: _Unicode | None = None
    parameters: _Parameters = _Parameters()

    @property
    def has_items(self) -> bool:
        return any(given.datatype == BYTES for given in self.inputs)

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


RAW_BINARY = Inference([], parameters=_Parameters(binary_data_output=True))
"""What a request with no header stands for."""


def header_length(call: Exchange, body: Spool) -> int | None:
    """None for a raw binary request."""
    declared = call.header(HEADER_LENGTH.lower().encode())
    try:
        split = int(declared or body.size)
    except ValueError:
        split = -1
    if not 0 <= split <= body.size:
        raise InvalidInput(f"{HEADER_LENGTH} must be 0 to {body.size}; got {declared!r}")
    return None if declared and not split else split


async def parse(call: Exchange, body: Spool, split: int) -> tuple[Inference, dict[str, Any]]:
    """The header, and those of its parameters that the protocol does not define."""
    try:
        # Triton's clients write NaN bare, which is not JSON, and which only this parser takes.
        message = await outlines.decode(call.claim, body, split, json.loads, _slots)
        request = await call.claim.convert(split, msgspec.convert, message, Inference)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise unreadable(error) from None
    others = message.get("parameters", {})
    for name in (*_Parameters.__struct_fields__, "sequence_start", "sequence_end"):
        others.pop(name, None)
    return request, others


def _slots(message: Any) -> list[tuple[dict[str, Any], str]]:
    inputs = message.get("inputs") if isinstance(message, dict) else None
    listed = inputs if isinstance(inputs, list) else []
    return [(i, "data") for i in listed if isinstance(i, dict) and i.get("datatype") != BYTES]


async def response(
    call: Exchange, request: Inference, job: str, outputs: Tensors
) -> tuple[Spool, dict[str, str]]:
    """The body and its headers. Binary outputs pass from their blobs in pieces."""
    wanted, blobs = request.wanted(outputs), call.services.blobs
    described = []
    for name, as_binary in wanted.items():
        tensor = outputs[name]
        size = tensor.nbytes if as_binary else None
        described.append(output(name, DATATYPES[tensor.dtype], tensor.shape, size))
    text = frame(call, request, VERSION, {"job": job}, described)
    body = await _header(call, text, {n: outputs[n] for n in wanted if not wanted[n]})
    call.claim.give_back()
    fields = headers(body, any(wanted.values()))
    for tensor in (outputs[name] for name in wanted if wanted[name]):
        if tensor.blob:
            async for piece in (await blobs.download(call.tenant, tensor.blob))[1]:
                await body.write(piece)
        else:
            await body.write(tensor.data or b"")
    return body, fields


def output(name: str, datatype: str, shape: Shape, binary_size: int | None) -> dict[str, object]:
    described: dict[str, object] = {"name": name, "datatype": datatype, "shape": shape}
    if binary_size is None:
        return described | {"data": json_tensors.GAP}
    return described | {"parameters": {"binary_data_size": binary_size}}


def frame(
    call: Exchange, request: Inference, version: str, parameters: object, outputs: object
) -> bytes:
    """A response's header, with a gap for each output that is JSON."""
    message: dict[str, object] = {} if request.id is None else {"id": request.id}
    message |= {"model_name": call.path["model"], "model_version": version}
    return msgspec.json.encode(message | {"parameters": parameters, "outputs": outputs})


def headers(header: Spool, binary_follows: bool) -> dict[str, str]:
    if binary_follows:
        return {"Content-Type": "application/octet-stream", HEADER_LENGTH: str(header.size)}
    return {"Content-Type": "application/json"}


async def _header(call: Exchange, text: bytes, held: Tensors) -> Spool:
    size = sum(tensor.nbytes for tensor in held.values())
    await call.claim.take(2 * size)
    loaded = await call.services.blobs.inline(call.tenant, held, size)
    flat = [Tensor(t.dtype, (math.prod(t.shape),), t.data) for t in loaded.values()]
    return await json_tensors.fill(call.claim, text, flat)
