"""Everything about a run that can be settled, or refused, before a server is involved."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from graphmill.bulk.deployed import Deployed
from graphmill.bulk.encoding import encoded_feed
from graphmill.bulk.feeds import Feed
from graphmill.bulk.functions import load_function
from graphmill.bulk.items import item_feed
from graphmill.bulk.models import Model
from graphmill.bulk.params import read_params
from graphmill.bulk.prompts import Prompt, prompt_feed
from graphmill.bulk.tensors import tensor_feed
from graphmill.files.arrays import Arrays
from graphmill.files.cache import cache_key
from graphmill.files.inputs import Input
from graphmill.files.readers import Dialect
from graphmill_models.errors import InvalidInput
from graphmill_models.options import Precision


@dataclass(frozen=True)
class RunArguments:
    model: str
    inputs: list[str]
    columns: list[str]
    format: str | None = None
    dialect: Dialect = field(default_factory=Dialect)
    batch_size: int | None = None
    name: str | None = None
    priority: int | None = None
    precision: Precision | None = None
    """None for the model's own."""
    encode: str | None = None
    params: list[str] = field(default_factory=list)
    """Each as KEY=VALUE."""
    prompt: Prompt | None = None

    def header_names(self, model: Model) -> list[str]:
        """The columns by which a line is known for the header."""
        return self.prompt.names if self.prompt else self.columns or model.usual_columns

    def precision_for(self, model: Model) -> Precision | None:
        """None if it changes nothing, so that naming the model's own makes no other run."""
        source = model.source
        own = source.graph.snapshot.options.precision if isinstance(source, Deployed) else "exact"
        return None if self.precision == own else self.precision


@dataclass(frozen=True)
class RunPlan:
    request: RunArguments
    model: Model
    feed: Feed
    source: Input
    command: str
    """A hash of the arguments that change the answers, by which an interrupted run is found."""
    version: str
    """A hash of those and of what they name, which shows a change."""

    @property
    def name(self) -> str:
        return self.name_at(self.version)

    def name_at(self, version: str) -> str:
        first = self.request.inputs[0]
        stem = "standard input" if first == "-" else Path(first.removesuffix(".gz")).stem
        stem = re.sub(r"[^A-Za-z0-9_]+", "-", stem)[:32].strip("-")
        return f"{stem or 'run'}-{version[:10]}"


def make_plan(model: Model, source: Input, request: RunArguments) -> RunPlan:
    columns, batch_size, dialect = request.columns, request.batch_size, request.dialect
    encoder = load_function(request.encode) if request.encode else None
    params = read_params(model.codec.recipe if model.codec else None, request.params)
    data = source.read(request.header_names(model))
    if not isinstance(data, Arrays) and not data.columns:
        raise InvalidInput(f"{source.name} is empty")
    if request.prompt and (columns or encoder):
        raise InvalidInput("--prompt names its own columns, so it takes no --column or --encode")
    if request.prompt:
        feed = prompt_feed(data, model.codec, request.prompt, batch_size, params)
    elif encoder:
        feed = encoded_feed(data, model, encoder, columns, batch_size, params)
    elif model.codec:
        feed = item_feed(data, model.codec, columns, batch_size, params)
    else:
        feed = tensor_feed(data, model.signature, columns, batch_size, dialect.decimal)
    # Left out unless given, so that a run which was started without them keeps its key.
    precision, function = request.precision_for(model), encoder and ascii(encoder.name)
    optional = (dialect.quotes, dialect.decimal, precision, function, params or None)
    prompt = request.prompt and ascii(request.prompt)
    stated = [option for option in (*optional, prompt) if option is not None]
    options = (source.format, dialect.encoding, columns, batch_size, *stated)
    contents = [source.fingerprint(), *([encoder.fingerprint] if encoder else [])]
    command = cache_key(ascii(model.name), source.place or contents[0], options)
    version = cache_key(command, model.fingerprint, *contents)
    return RunPlan(request, model, feed, source, command, version)
