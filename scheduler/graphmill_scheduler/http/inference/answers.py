"""A graph that takes raw items, as the protocol shows it: `BYTES` in, and a tensor a column out."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from graphmill_models.errors import InvalidInput
from graphmill_models.items import forms
from graphmill_models.items.recipes import Recipe, Task
from graphmill_scheduler.http.bodies import json_tensors
from graphmill_scheduler.http.exchanges import Exchange
from graphmill_scheduler.http.inference import inputs, messages
from graphmill_scheduler.http.inference.messages import BYTES, DATATYPES, Inference
from graphmill_scheduler.http.spools import Spool
from graphmill_scheduler.http.waits import Wait

COLUMNS: dict[Task, tuple[str, ...]] = {
    "text-classification": ("label", "score"),
    "token-classification": ("entities",),
    "sentence-embedding": ("embedding",),
    "reranking": ("score",),
    "question-answering": ("answer", "score", "start", "end"),
    "image-classification": ("label", "score"),
    "image-embedding": ("embedding",),
    "text-generation": ("text", "finish_reason"),
    "speech-recognition": ("text", "language", "finish_reason"),
}
"""Those of an answer without params. The scheduler may not import the codecs, to ask them."""
_TAKE_PAIRS: tuple[Task, ...] = ("reranking", "question-answering")
_OF_TEXTS = ("tokens", "truncated")

_DTYPES = {
    **dict.fromkeys(("score", "embedding"), "float32"),
    **dict.fromkeys(("tokens", "start", "end"), "int64"),
    "truncated": "bool",
}
"""Any other column is `BYTES`: a text as it is, and anything else as JSON."""


class Described(NamedTuple):
    name: str
    datatype: str
    shape: list[int]


def signature(recipe: Recipe) -> tuple[list[Described], list[Described]]:
    """The inputs that it needs, and the outputs that it always gives."""
    if recipe.form != forms.TEXT:
        taken = [inputs.IMAGE if recipe.form == forms.IMAGE else inputs.AUDIO]
        given = COLUMNS[recipe.task]
    else:
        taken = [inputs.TEXT, *[inputs.PAIR] * (recipe.task in _TAKE_PAIRS)]
        given = COLUMNS[recipe.task] + _OF_TEXTS * (not recipe.generation)
    widths = {"embedding": [recipe.width or -1]}
    return [Described(name, BYTES, [-1]) for name in taken], [
        Described(name, _datatype(name), [-1, *widths.get(name, [])]) for name in given
    ]


class _Column:
    """One output's data, in the form in which it will be sent."""

    def __init__(self, name: str, binary: bool, first: Any) -> None:
        self.name, self.binary, self.data = name, binary, Spool()
        self.shape = np.shape(first) if name in _DTYPES else ()

    def render(self, cell: Any) -> bytes:
        comma = b"," * (self.data.size > 0)
        if dtype := _DTYPES.get(self.name):
            array = np.asarray(cell, dtype)
            if array.shape != self.shape:
                raise InvalidInput(f"the column {self.name!r} is uneven, so it is no tensor")
            if self.binary:
                return array.tobytes()
            return comma + msgspec.json.encode(array.ravel().tolist())[1:-1]
        data = cell.encode() if isinstance(cell, str) else msgspec.json.encode(cell)
        if self.binary:
            return len(data).to_bytes(inputs.LENGTH_BYTES, "little") + data
        return comma + msgspec.json.encode(data.decode())

    def described(self, rows: int) -> dict[str, object]:
        size = self.data.size if self.binary else None
        return messages.output(self.name, _datatype(self.name), (rows, *self.shape), size)


async def response(
    call: Exchange, request: Inference, jobs: Sequence[str], wait: Wait
) -> tuple[Spool, dict[str, str]]:
    """The body and its headers. Each answer is written out as it comes."""
    columns: list[_Column] = []
    truncated = 0
    async for index, result, answer in wait.answers("element"):
        if "usage" in answer:
            del answer["tokens"]  # The ids that were generated differ in number, so are no tensor.
        elif result.tokens:
            answer |= {"tokens": result.tokens, "truncated": result.truncated}
        if index == 0:
            wanted = request.wanted(answer)
            columns = [_Column(name, binary, answer[name]) for name, binary in wanted.items()]
        size = len(jobs) * sum(tensor.nbytes for tensor in result.outputs.values())
        for column in columns:
            await column.data.write(
                await call.claim.convert(size, column.render, answer.get(column.name))
            )
        truncated += result.truncated
    # A caller that does not ask for the column is still told.
    parameters = {"job": jobs[0], **({"truncated": truncated} if truncated else {})}
    described = [column.described(len(jobs)) for column in columns]
    frame = messages.frame(call, request, messages.ITEMS_VERSION, parameters, described)
    body, (first, *rest) = Spool(), frame.split(bytes(json_tensors.GAP))
    await body.write(first)
    for column, after in zip([c for c in columns if not c.binary], rest, strict=True):
        await body.write(b"[")
        await body.extend(column.data)
        await body.write(b"]" + after)
    headers = messages.headers(body, any(column.binary for column in columns))
    for column in columns:
        if column.binary:
            await body.extend(column.data)
    return body, headers


def _datatype(column: str) -> str:
    return DATATYPES[_DTYPES[column]] if column in _DTYPES else BYTES
