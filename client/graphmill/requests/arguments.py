"""A caller's arguments, checked and turned into messages."""

import inspect
import os
import time
import warnings
from collections.abc import Mapping
from itertools import takewhile
from typing import Any, TypeVar

import msgspec

from graphmill_models import options
from graphmill_models.errors import InvalidInput
from graphmill_models.options import OptionsT

T = TypeVar("T")


def fresh_key() -> str:
    """Unique, and ordered by time so that the scheduler's index grows only at its end."""
    return f"{time.time_ns():016x}{os.urandom(8).hex()}"


def plain(value: Any) -> Any:
    """`value` with NumPy's and torch's numbers, and every kind of sequence, as Python's own."""
    if isinstance(value, Mapping):
        return {key: plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple | range | set | frozenset):
        return [plain(entry) for entry in value]
    return value.tolist() if hasattr(value, "tolist") else value


def listed(value: Any) -> Any:
    """One string stands for a list of one."""
    return [value] if isinstance(value, str) else value


def checked(kind: type[T], **fields: Any) -> T:
    """A message from those of `fields` that are not None."""
    given = {name: plain(value) for name, value in fields.items() if value is not None}
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"bad argument: {options.explain(kind, error)}") from None


def parse_options(kind: type[OptionsT], given: Mapping[str, Any]) -> OptionsT:
    return options.parse(kind, plain(given))


def check_errors(errors: str) -> None:
    if errors not in ("raise", "return"):
        raise InvalidInput(f"errors is 'raise' or 'return'; got {errors!r}")


def warn(message: str) -> None:
    """Points at the caller's own line, however deep in this package the warning arises."""
    modules = (entry.frame.f_globals.get("__name__", "") for entry in inspect.stack(0))
    ours = takewhile(lambda module: module.startswith("graphmill."), modules)
    warnings.warn(message, stacklevel=len(list(ours)) + 1)
