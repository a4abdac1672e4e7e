"""What every task's codec does."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar, cast

import numpy as np

from graphmill_models.arrays import Array
from graphmill_models.errors import InvalidGraph, InvalidInput, JobFailed
from graphmill_models.items.params import Params, parse_params
from graphmill_models.items.recipes import Recipe

ParamsT = TypeVar("ParamsT", bound=Params)
Outputs = Mapping[str, Array]
Columns = dict[str, Any]
Files = Callable[[str], bytes]
"""Gives the content of one of the recipe's `files`, by name."""


class Prepared(NamedTuple):
    inputs: dict[str, Array]
    """One row, or several if the task makes several of one item."""
    truncated: bool = False
    tokens: int = 0


class Codec(ABC, Generic[ParamsT]):
    """A task is a subclass with `to_inputs` and `to_columns`. Threads may share a codec."""

    columns: ClassVar[tuple[str, ...]]
    """What an answer adds to a row of a file, without params."""
    parts: ClassVar[tuple[str, ...]] = ("text",)
    """What an item holds, in order. Each is a column of a file."""

    def __init__(self, recipe: Recipe, files: Files) -> None:
        self.recipe, self.files = recipe, files

    @abstractmethod
    def to_inputs(self, item: Any, params: ParamsT) -> Prepared: ...

    @abstractmethod
    def to_columns(self, outputs: Outputs, item: Any, params: ParamsT) -> Columns:
        """`outputs` has a row for each row of the inputs. A client may give no `item`."""

    def params(self, given: Mapping[str, Any] | None) -> ParamsT:
        return cast(ParamsT, parse_params(self.recipe, given))

    def prepare(self, item: Any, params: Mapping[str, Any] | None = None) -> Prepared:
        return self.to_inputs(item, self.params(params))

    def cells(
        self, outputs: Outputs, item: Any = None, params: Mapping[str, Any] | None = None
    ) -> Columns:
        return self.to_columns(outputs, item, self.params(params))

    def client_params(self, given: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
        """For a task whose `encode` and `decode` have other defaults than its raw items."""
        return given

    def encode(self, item: Any, params: Mapping[str, Any] | None = None) -> dict[str, Array]:
        prepared = self.prepare(item, self.client_params(params))
        if prepared.truncated and not (params and params.get("max_length")):
            limit = self.recipe.max_length
            warnings.warn(f"a text was truncated to the model's {limit} tokens", stacklevel=3)
        return prepared.inputs

    def decode(
        self, outputs: Outputs, item: Any = None, params: Mapping[str, Any] | None = None
    ) -> Any:
        """The columns, or the value alone if there is only one."""
        cells = self.cells(outputs, item, self.client_params(params))
        return cells if len(cells) > 1 else next(iter(cells.values()))

    def scores(self, logits: Array) -> Array:
        check_scores(logits)
        if self.recipe.activation == "identity":
            return logits
        if self.recipe.activation == "sigmoid":
            return np.asarray(np.exp(-np.logaddexp(0, -logits)))
        return softmax(logits)


def check_scores(logits: Array) -> None:
    if np.isnan(logits).any():
        raise JobFailed("the model's scores are NaN")


def softmax(logits: Array) -> Array:
    check_scores(logits)
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


def rows_of(outputs: Outputs, name: str, count: int | None) -> Array:
    """An output that must have `count` rows, or any number for None."""
    found = np.shape(outputs[name])[:1] if name in outputs else ()
    if not found or count not in (None, *found):
        got = {key: list(np.shape(value)) for key, value in outputs.items()}
        rows = {None: "rows", 1: "one row"}.get(count, f"{count} rows")
        raise InvalidInput(f"decode takes one item's result, with {rows} of {name!r}; got {got}")
    return np.asarray(outputs[name])


def only_row(outputs: Outputs, name: str) -> Array:
    return np.asarray(rows_of(outputs, name, 1)[0])


def require(module: str, package: str) -> None:
    """Graphmill depends on both of its codecs' libraries, but a slim install may lack them."""
    if find_spec(module) is None:
        raise InvalidGraph(f"this machine cannot read raw items: pip install {package}")
