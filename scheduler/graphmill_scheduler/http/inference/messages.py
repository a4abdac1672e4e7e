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
from graphmill_models.tensors import ITEM_BYTES, Shape, Tensor, Tensors, byte_size
from graphmill_scheduler.http.bodies import lists
from graphmill_scheduler.http.bodies.messages import unreadable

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
_Unicode = Annotated[str, Meta(pattern=r"^[^\ud800-\udfff]*$")]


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
    data: list[Any] | None = None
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


def parse(body: bytes, header_length: str) -> tuple[Inference, Tensors]:
    try:
        split = int(header_length or len(body))
    except ValueError:
        split = -1
    if not 0 <= split <= len(body):
        raise InvalidInput(f"{HEADER_LENGTH} must be 0 to {len(body)}; got {header_length!r}")
    try:
        # Triton's clients write NaN bare, which is not JSON, and which only this parser takes.
        request = msgspec.convert(json.loads(body[:split]), Inference)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise unreadable(error) from None
    return request, _tensors(request.inputs, memoryview(body)[split:])


def _tensors(inputs: list[_Input], binary: memoryview) -> Tensors:
    tensors = {}
    for given in inputs:
        if given.name in tensors:
            raise InvalidInput(f"input {given.name!r} is given twice")
        size = given.parameters.binary_data_size or 0
        tensors[given.name], binary = _tensor(given, binary[:size]), binary[size:]
    if binary:
        raise InvalidInput(f"the body has {len(binary)} bytes that belong to no input")
    return tensors


def _tensor(given: _Input, binary: memoryview) -> Tensor:
    name, size = given.name, given.parameters.binary_data_size
    if (dtype := _DTYPES.get(given.datatype)) is None:
        raise InvalidInput(
            f"input {name!r} must have one of the datatypes {', '.join(_DTYPES)}; "
            f"got {given.datatype!r}"
        )
    if (size is None) == (given.data is None):
        raise InvalidInput(f"input {name!r} needs either data or binary_data_size")
    if size is None:
        return lists.to_tensor(name, given.data, dtype, given.shape)
    if not (due := byte_size(dtype, given.shape)) == size == len(binary):
        raise InvalidInput(
            f"input {name!r} is {given.datatype}{list(given.shape)}, which takes {due} bytes; "
            f"got a binary_data_size of {size}, and {len(binary)} bytes"
        )
    return Tensor(dtype, given.shape, bytes(binary))


def response(
    model: str, request: Inference, job: str, outputs: Tensors
) -> tuple[bytes, dict[str, str]]:
    """The body and its headers. The outputs hold their data."""
    described, binary = [], []
    for name, as_binary in request.wanted(outputs).items():
        dtype, shape, data = outputs[name].dtype, outputs[name].shape, outputs[name].data or b""
        output: dict[str, object] = {"name": name, "datatype": DATATYPES[dtype], "shape": shape}
        if as_binary:
            output["parameters"] = {"binary_data_size": len(data)}
            binary.append(data)
        else:
            output["data"] = lists.from_bytes(data, dtype, (math.prod(shape),))
        described.append(output)
    message: dict[str, object] = {} if request.id is None else {"id": request.id}
    message |= {"model_name": model, "model_version": VERSION, "parameters": {"job": job}}
    header = msgspec.json.encode(message | {"outputs": described})
    if not binary:
        return header, {"Content-Type": "application/json"}
    headers = {"Content-Type": "application/octet-stream", HEADER_LENGTH: str(len(header))}
    return b"".join([header, *binary]), headers
