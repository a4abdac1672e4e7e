"""Single ops: from a call as Python spells it to a `Call` and its input tensors."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphmill.api.jobs import AsyncJob, accepted_job
from graphmill.requests.arguments import checked, fresh_key
from graphmill.requests.items import CallOptions
from graphmill.transport import blobs
from graphmill.transport.links import Link
from graphmill.transport.values import Arrays, dtype_name, is_tensor, to_array
from graphmill_models.api.jobs import SUBMIT_OP, SubmitOp
from graphmill_models.arrays import Array
from graphmill_models.errors import InvalidInput
from graphmill_models.jobs import Call
from graphmill_models.options import JobOptions
from graphmill_models.tensors import Output, Tensor

_JOB_OPTIONS = {*JobOptions.__struct_fields__, "key"} - {"lr", "params"}


class Arguments:
    """Gathers the tensors among an op's arguments, and leaves their names in their places."""

    def __init__(self) -> None:
        self.inputs: dict[str, Tensor | Output] = {}
        self.blobs: blobs.Blobs = {}

    def encode(self, value: Any) -> Any:
        if _is_input(value):
            return {"tensor": self._add(value)}
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, list | tuple):
            return [self.encode(entry) for entry in value]
        if isinstance(value, complex):
            return {"complex": [value.real, value.imag]}
        if isinstance(value, int) and not -(2**63) <= value < 2**64:
            raise InvalidInput("an op's integer arguments must fit in 64 bits")
        if value is None or isinstance(value, int | float | str):
            return value
        if _is_dtype(value):
            return {"dtype": dtype_name(value)}
        raise InvalidInput(
            "an op's arguments are tensors, numbers, strings, dtypes, None and lists of those; "
            f"got a {type(value).__name__}"
        )

    def _add(self, value: Any) -> str:
        name = f"input_{len(self.inputs)}"
        if not isinstance(value, Output):
            array = to_array("an op's tensor", value)
            value = blobs.to_tensor(array, array.dtype.name, self.blobs)
        self.inputs[name] = value
        return name


def _is_input(value: object) -> bool:
    return is_tensor(value) or isinstance(value, Output)


def _is_dtype(value: object) -> bool:
    if isinstance(value, type):
        return issubclass(value, np.generic)
    torch = sys.modules.get("torch")
    return isinstance(value, np.dtype) or bool(torch and isinstance(value, torch.dtype))


async def submit(
    link: Link, session: str, op: str, args: Sequence[Any], kwargs: Mapping[str, Any], wait: float
) -> AsyncJob:
    # A tensor is never a job option: attention, for one, has an argument called `key`.
    options = {k: v for k, v in kwargs.items() if k in _JOB_OPTIONS and not _is_input(v)}
    call_options, arguments = CallOptions(options, many=False), Arguments()

    def encode() -> Call:
        positional = arguments.encode(args)
        named = {k: arguments.encode(v) for k, v in kwargs.items() if k not in options}
        return checked(Call, op=op, args=positional, kwargs=named)

    call = await link.prepare((args, kwargs), encode)
    item = call_options.item(0)
    item.inputs = arguments.inputs
    await blobs.upload(link, arguments.blobs)
    request = SubmitOp(call, item, call_options.shared, fresh_key(), wait)
    return accepted_job(link, await link.call(SUBMIT_OP, request, session=session))


def unpack(outputs: Arrays) -> Array | tuple[Array, ...]:
    if "output" in outputs:
        return outputs["output"]
    return tuple(outputs[f"output_{at}"] for at in range(len(outputs)))
