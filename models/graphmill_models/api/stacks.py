"""A stack: one record for `count` consecutive jobs, which differ only in their tensors' values.

Each tensor has the shape that it has for one job, and the data of them all, end to end. The
scheduler can store, lease and end a stack without opening it. Clients and workers `spread` it.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import Any, TypeVar

from msgspec.structs import replace

from graphmill_models.api.jobs import Item, Result
from graphmill_models.api.protocol import Outcome, Work
from graphmill_models.errors import InvalidInput
from graphmill_models.ids import job_id
from graphmill_models.tensors import Tensor, Tensors

Record = TypeVar("Record", Work, Outcome, Result)

_FORM = attrgetter("dtype", "shape", "blob", "origin")
_BESIDES_INPUTS = attrgetter(*(name for name in Item.__struct_fields__ if name != "inputs"))
_BESIDES_OUTPUTS = attrgetter(*(n for n in Outcome.__struct_fields__ if n not in ("id", "outputs")))


def of_items(items: Sequence[Item]) -> Item | None:
    """None unless all have nothing but inputs, and those can be stacked."""
    if set(map(_BESIDES_INPUTS, items)) != {_BESIDES_INPUTS(Item())}:
        return None
    inputs = _joined(list(map(attrgetter("inputs"), items)))
    return Item({**inputs}) if inputs else None


def items_of(stack: Item, count: int, limit: int | None = None) -> list[Item]:
    """The items, or so many of the first, of a stack that anybody may have made."""
    inputs: Any = stack.inputs
    if not of_items([stack]) or any(len(tensor.data) % count for tensor in inputs.values()):
        raise InvalidInput(f"a stack has only inline inputs, each with the data of {count} jobs")
    return [Item({**_cut(inputs, count, at, at + 1)}) for at in range(limit or count)]


def of_outcomes(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """With a stack in place of those that come from one batch, where that is possible."""
    stacked: list[Outcome] = []
    traits = [(outcome.id - at, _BESIDES_OUTPUTS(outcome)) for at, outcome in enumerate(outcomes)]
    start = 0
    for _, alike in groupby(traits):
        batch = outcomes[start : (start := start + len(list(alike)))]
        outputs = _joined([outcome.outputs for outcome in batch]) if len(batch) > 1 else None
        stacked += [replace(batch[0], outputs=outputs, count=len(batch))] if outputs else batch
    return stacked


def part(stack: Record, start: int, stop: int) -> Record:
    """Of its jobs, counted from 0."""
    if stop - start == stack.count:
        return stack
    first = job_id(int(stack.id, 16) + start) if isinstance(stack, Result) else stack.id + start
    tensors = _cut(getattr(stack, field := _field(stack)), stack.count, start, stop)
    return replace(stack, id=first, count=stop - start, **{field: tensors})


def split(stack: Record, most_bytes: int) -> Iterator[Record]:
    """Into parts whose tensors take at most so much, or that are of one job."""
    size = sum(len(tensor.data or b"") for tensor in getattr(stack, _field(stack)).values())
    step = max(1, stack.count * most_bytes // max(size, 1))
    return (part(stack, at, min(at + step, stack.count)) for at in range(0, stack.count, step))


def spread(records: Iterable[Record]) -> list[Record]:
    """A record for each job."""
    singles = []
    for record in records:
        singles += [record] if record.count == 1 else _singles(record)
    return singles


def _singles(stack: Record) -> list[Record]:
    """As `part` would give them, in a third of the time."""
    field, count = _field(stack), stack.count
    shares: list[Tensors] = [{} for _ in range(count)]
    for name, whole in getattr(stack, field).items():
        dtype, shape, data, size = whole.dtype, whole.shape, whole.data, len(whole.data) // count
        for at, share in enumerate(shares):
            share[name] = Tensor(dtype, shape, data[at * size : (at + 1) * size])
    if isinstance(stack, Work):
        return [replace(stack, id=n, count=1, inputs=s) for n, s in enumerate(shares, stack.id)]
    first = int(stack.id, 16) if isinstance(stack, Result) else stack.id
    ids: Iterable[Any] = range(first, first + count)
    ids = map(job_id, ids) if isinstance(stack, Result) else ids
    return [replace(stack, id=n, count=1, outputs=s) for n, s in zip(ids, shares, strict=True)]


def _field(record: Record) -> str:
    return "inputs" if isinstance(record, Work) else "outputs"


def _cut(tensors: Tensors, count: int, start: int, stop: int) -> Tensors:
    sizes = {name: len(tensor.data or b"") // count for name, tensor in tensors.items()}
    return {
        name: Tensor(t.dtype, t.shape, (t.data or b"")[start * sizes[name] : stop * sizes[name]])
        for name, t in tensors.items()
    }


def _joined(groups: list[Any]) -> Tensors | None:
    """Every request and report comes here, so the loops over jobs are the interpreter's own."""
    if len(set(map(tuple, groups))) > 1:
        return None
    joined = {}
    for name, first in groups[0].items():
        tensors = list(map(itemgetter(name), groups))
        if set(map(type, tensors)) != {Tensor}:
            return None
        data = list(map(attrgetter("data"), tensors))
        are_alike = set(map(_FORM, tensors)) == {(first.dtype, first.shape, None, None)}
        if not (are_alike and all(data) and len(set(map(len, data))) == 1):
            return None
        joined[name] = Tensor(first.dtype, first.shape, b"".join(data))
    return joined
