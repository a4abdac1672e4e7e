"""An inference request's data: a graph's own tensors, or `BYTES` that hold raw items."""

import math
from typing import Any

from graphmill_models import limits
from graphmill_models.api.jobs import Item
from graphmill_models.api.sessions import GraphInfo
from graphmill_models.errors import InvalidInput
from graphmill_models.items import forms
from graphmill_models.tensors import Tensors, byte_size
from graphmill_scheduler.http import items
from graphmill_scheduler.http.bodies.intake import TensorIntake
from graphmill_scheduler.http.bodies.long_lists import LongList
from graphmill_scheduler.http.bodies.messages import COPIES, UNREADABLE, unreadable
from graphmill_scheduler.http.exchanges import Exchange
from graphmill_scheduler.http.inference.messages import BYTES, DATATYPES, Input
from graphmill_scheduler.http.spools import Spool

TEXT, PAIR, IMAGE, AUDIO = "text", "text_pair", "image", "audio"
_FILES = {IMAGE: forms.IMAGE, AUDIO: forms.AUDIO}
LENGTH_BYTES = 4
"""In binary, each element of `BYTES` follows its length."""

_DTYPES = {datatype: dtype for dtype, datatype in DATATYPES.items()}


async def tensors(call: Exchange, inputs: list[Input], body: Spool, at: int) -> Tensors:
    """Their binary data starts `at` that byte. Large ones are stored, and come back as blobs."""
    intake, made = TensorIntake(call), {}
    for given, start in _located(inputs, body, at):
        name, size, dtype = given.name, given.parameters.binary_data_size, _dtype(given)
        if size is None:
            try:
                made[name] = await intake.from_lists(name, given.data, dtype, given.shape)
            except (ValueError, *UNREADABLE) as error:
                raise unreadable(error) from None
        elif size == (due := byte_size(dtype, given.shape)):
            made[name] = await intake.from_bytes(dtype, given.shape, body, start)
        else:
            raise InvalidInput(
                f"input {name!r} is {given.datatype}{list(given.shape)}, which takes {due} bytes; "
                f"got a binary_data_size of {size}"
            )
        given.data = None
    return made


async def raw_items(call: Exchange, inputs: list[Input], body: Spool, at: int) -> list[Item]:
    """One for each element."""
    located = {given.name: (given, start) for given, start in _located(inputs, body, at)}
    if set(located) not in ({TEXT}, {TEXT, PAIR}, {IMAGE}, {AUDIO}) or any(
        given.datatype != BYTES for given in inputs
    ):
        got = ", ".join(f"{given.datatype!r:.20} as {given.name!r:.60}" for given in inputs[:8])
        raise InvalidInput(
            f"an hf: graph takes {BYTES} as {TEXT!r}, {TEXT!r} and {PAIR!r}, {IMAGE!r} or "
            f"{AUDIO!r}, with no other input; got {got}"
        )
    await call.claim.take(COPIES * (body.size - at))
    names = [name for name in (TEXT, PAIR, *_FILES) if name in located]
    first, *second = [await _elements(call, *located[name], body) for name in names]
    if second and len(first) != len(second[0]):
        raise InvalidInput(
            f"{TEXT!r} and {PAIR!r} must be equally long; got {len(first)} and {len(second[0])}"
        )
    raw = list(zip(first, *second, strict=True)) if second else first
    return await items.to_items(call, raw, "element", _FILES.get(names[0], forms.TEXT))


async def whole_item(call: Exchange, form: str, body: Spool) -> list[Item]:
    """Of a raw binary request, whose body is one text or one file."""
    await call.claim.take(COPIES * body.size)
    item = await _element(call, form, body, 0, body.size, "the body")
    return await items.to_items(call, [item], "element", form)


async def whole_tensor(call: Exchange, graph: GraphInfo, body: Spool) -> Tensors:
    """Of a raw binary request, whose shape follows from its size. A batch has one row."""
    if len(ports := graph.signature.inputs) != 1:
        raise InvalidInput(
            f"a raw binary request needs a model of one input; this one has {len(ports)}"
        )
    [port] = ports
    sizes = (1, *port.shape[1:]) if graph.options.max_batch else port.shape
    fixed = tuple(size for size in sizes if isinstance(size, int))
    if len(sizes) - len(fixed) > 1:
        raise InvalidInput(
            f"a raw binary request needs an input of one dynamic size at most; {port.name!r} is "
            f"{port}"
        )
    length = body.size // (byte_size(port.dtype, fixed) or 1)
    shape = tuple(size if isinstance(size, int) else length for size in sizes)
    if (due := byte_size(port.dtype, shape)) != body.size:
        raise InvalidInput(
            f"input {port.name!r} is {port}, and {list(shape)} would take {due} bytes; "
            f"got a body of {body.size}"
        )
    return {port.name: await TensorIntake(call).from_bytes(port.dtype, shape, body, 0)}


def _located(inputs: list[Input], body: Spool, at: int) -> list[tuple[Input, int]]:
    """Each, with the start of its binary data."""
    located: dict[str, tuple[Input, int]] = {}
    for given in inputs:
        name, size = given.name, given.parameters.binary_data_size
        if name in located:
            raise InvalidInput(f"input {name!r} is given twice")
        if (size is None) == (given.data is None):
            raise InvalidInput(f"input {name!r} needs either data or binary_data_size")
        if size is None and not isinstance(given.data, list | LongList):
            raise InvalidInput(f"input {name!r} takes an array as its data")
        if size and size > body.size - at:
            raise InvalidInput(
                f"input {name!r} has a binary_data_size of {size}; got {body.size - at} bytes"
            )
        located[name], at = (given, at), at + (size or 0)
    if at < body.size:
        raise InvalidInput(f"the body has {body.size - at} bytes that belong to no input")
    return list(located.values())


def _dtype(given: Input) -> str:
    if given.datatype not in _DTYPES:
        raise InvalidInput(
            f"input {given.name!r} must have one of the datatypes {', '.join(_DTYPES)}, {BYTES}; "
            f"got {given.datatype!r}"
        )
    return _DTYPES[given.datatype]


async def _elements(call: Exchange, given: Input, at: int, body: Spool) -> list[Any]:
    name, count = given.name, math.prod(given.shape)
    if given.shape not in ((count,), (count, 1)) or not 1 <= count <= limits.JOBS_PER_REQUEST:
        raise InvalidInput(
            f"input {name!r} must have the shape [n] or [n, 1], with n from 1 to "
            f"{limits.JOBS_PER_REQUEST:,}; got {list(given.shape)}"
        )
    form = _FILES.get(name, forms.TEXT)
    wrong = InvalidInput(f"input {name!r} is {BYTES}{list(given.shape)}; its data is not")
    if (size := given.parameters.binary_data_size) is None:
        listed, given.data = given.data, None
        if len(listed) != count:
            raise wrong
        texts = [row[0] if isinstance(row, list) and len(row) == 1 else row for row in listed]
        if not all(isinstance(text, str) for text in texts):
            raise wrong
        return [await items.from_base64(call, t, form) for t in texts] if name in _FILES else texts
    stop, elements = at + size, []
    for index in range(count):
        start = at + LENGTH_BYTES
        if start > stop or (at := start + _length(await body.read(at, start))) > stop:
            raise wrong
        elements.append(await _element(call, form, body, start, at, f"element {index} of {name!r}"))
    if at < stop:
        raise wrong
    return elements


def _length(data: bytes) -> int:
    return int.from_bytes(data, "little")


async def _element(
    call: Exchange, form: str, body: Spool, start: int, stop: int, place: str
) -> str | bytes:
    forms.check_size(form, stop - start)
    data = await body.read(start, stop)
    try:
        return data if form != forms.TEXT else await call.claim.convert(body.size, data.decode)
    except UnicodeError:
        raise InvalidInput(f"{place} must be text in UTF-8") from None
