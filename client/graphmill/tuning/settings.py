"""What a user may choose about a fine-tuning."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from msgspec import Meta, Struct

from graphmill.files.readers import Dialect
from graphmill.requests.arguments import listed
from graphmill_models import options
from graphmill_models.errors import InvalidInput
from graphmill_models.options import Count, Precision


class Settings(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """All of them bear on the result. None stands for the task's own default."""

    epochs: Annotated[int, Meta(ge=1, le=10_000)] = 3
    lr: Annotated[float, Meta(gt=0, le=10)] | None = None
    batch_size: Count | None = None
    seed: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    precision: Precision = "exact"
    patience: Count = 3
    lora: Annotated[int, Meta(ge=1, le=1024)] | None = None
    """The rank."""
    max_length: Annotated[int, Meta(ge=4, le=2**20)] | None = None
    recompute: bool = False
    columns: Annotated[tuple[str, ...], Meta(max_length=2)] = ()
    label: str | None = None
    skip_bad_rows: bool = False

    @classmethod
    def of(cls, given: dict[str, Any]) -> "Settings":
        given = given | {"columns": listed(given.get("columns"))}
        return options.parse(cls, {k: v for k, v in given.items() if v is not None})


Data = list[Any]
"""Paths of files and folders, or rows as mappings."""


@dataclass(frozen=True)
class Request:
    model: str
    data: Data
    eval: Data
    settings: Settings
    name: str | None = None
    priority: int | None = None
    format: str | None = None
    dialect: Dialect = field(default_factory=Dialect)

    @classmethod
    def of(cls, model: str, data: Any, eval: Any, given: dict[str, Any]) -> "Request":
        """From a caller's keyword arguments, which are settings unless they are about the files."""
        own = {name: given.pop(name, None) for name in ("name", "priority", "format")}
        dialect = Dialect(given.pop("encoding", "utf-8"), given.pop("quotes", None))
        return cls(model, _data(data), _data(eval), Settings.of(given), **own, dialect=dialect)

    @property
    def paths(self) -> list[str]:
        return paths_in([*self.data, *self.eval])


def paths_in(data: Data) -> list[str]:
    return [os.fspath(name) for name in data if isinstance(name, str | os.PathLike)]


def _data(given: Any) -> Data:
    if given is None or isinstance(given, str | os.PathLike):
        return [] if given is None else [given]
    data = list(given.to_dict("records") if hasattr(given, "iterrows") else given)
    if len(paths_in(data)) < len(data) and not all(isinstance(row, Mapping) for row in data):
        raise InvalidInput(f"data is files, or rows as mappings; got {data!r:.80}")
    if not data:
        raise InvalidInput("the data has no rows")
    return data
