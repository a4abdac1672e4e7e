"""Everything about a run that can be settled, or refused, before a server is involved."""

import re
from dataclasses import dataclass
from pathlib import Path

from graphmill.bulk.feeds import Feed
from graphmill.bulk.items import item_feed
from graphmill.bulk.models import Model
from graphmill.bulk.tensors import tensor_feed
from graphmill.files.arrays import Arrays
from graphmill.files.cache import cache_key
from graphmill.files.readers import Source
from graphmill_models.errors import InvalidInput


@dataclass(frozen=True)
class RunPlan:
    model: Model
    feed: Feed
    source: Source
    command: str
    """A hash of the command's arguments, by which an interrupted run is found again."""
    version: str
    """A hash of those and of the model's and the input's contents, which shows a change."""

    @property
    def name(self) -> str:
        stem = re.sub(r"[^A-Za-z0-9_]+", "-", Path(self.source.name).stem)[:32].strip("-")
        return f"{stem or 'run'}-{self.version[:10]}"


def make_plan(model: Model, source: Source, columns: list[str], batch_size: int | None) -> RunPlan:
    data, dialect = source.read(columns or model.usual_columns), source.dialect
    if not isinstance(data, Arrays) and not data.columns:
        raise InvalidInput(f"{source.name} is empty")
    if model.codec:
        feed = item_feed(data, model.codec, columns, batch_size)
    else:
        feed = tensor_feed(data, model.signature, columns, batch_size, dialect.decimal)
    # Left out unless given, so that a run which was started without them keeps its key.
    stated = [option for option in (dialect.quotes, dialect.decimal) if option is not None]
    options = (source.format, dialect.encoding, columns, batch_size, *stated)
    content = source.fingerprint()
    place = content if source.is_stream else ascii(source.path.resolve())
    command = cache_key(ascii(model.name), place, options)
    return RunPlan(model, feed, source, command, cache_key(command, model.fingerprint, content))
