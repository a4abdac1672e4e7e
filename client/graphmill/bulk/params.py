"""`--param KEY=VALUE`: a task's settings as a shell gives them, with no types of their own."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from graphmill_models.errors import InvalidInput
from graphmill_models.items.params import PARAMS, parse_params
from graphmill_models.items.recipes import Recipe

_AS_IN_PYTHON = {"True": True, "False": False, "None": None}


def read_params(recipe: Recipe | None, given: Sequence[str]) -> dict[str, Any]:
    """Each value is read as the type that its param has, so `prompt=1` is text."""
    if not given:
        return {}
    if recipe is None:
        raise InvalidInput("--param is for an hf: model; this one takes only tensors")
    texts = defaultdict(list)
    for pair in given:
        key, equals, text = pair.partition("=")
        if not equals:
            raise InvalidInput(f"expected --param KEY=VALUE; got {pair!r}")
        texts[key].append(text)
    kinds = {field.name: field.type for field in msgspec.structs.fields(PARAMS[recipe.task])}
    params = {key: _value(key, texts[key], kinds.get(key, Any)) for key in sorted(texts)}
    parse_params(recipe, params)
    return params


def _value(key: str, texts: list[str], kind: Any) -> Any:
    readings = list(_readings(texts[0])) if len(texts) == 1 else [texts]
    for reading in readings:
        with suppress(msgspec.ValidationError):
            msgspec.convert(reading, kind)
            return reading
    if len(texts) > 1:
        raise InvalidInput(f"--param {key} is given {len(texts)} times, but takes no such list")
    return readings[0]


def _readings(text: str) -> Iterator[Any]:
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        yield msgspec.json.decode(text)
    yield text
    if text in _AS_IN_PYTHON:
        yield _AS_IN_PYTHON[text]
    # Brackets are JSON that lost its quotes to the shell, and no part of the first and last name.
    if not text.lstrip().startswith("["):
        yield [part.strip() for part in text.split(",") if part.strip()]
