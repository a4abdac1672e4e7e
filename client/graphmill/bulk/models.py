"""The MODEL of a command: a .pt2 file, an `hf:` name, or a graph that a server already has."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from graphmill import Client, Graph, Session, hf
from graphmill.bulk.deployed import Deployed
from graphmill.bulk.items import usual_columns
from graphmill.bulk.progress import Reporter
from graphmill.convert import Converted, convert
from graphmill.files.cache import cache_key, file_digest
from graphmill.files.media import IMAGES, RECORDINGS, Media
from graphmill_models.errors import NotFound
from graphmill_models.graph.signatures import Signature
from graphmill_models.items.forms import AUDIO


@dataclass(frozen=True)
class Model:
    name: str
    """Stays the same when the model changes."""
    fingerprint: str
    source: Converted | hf.HubModel | Deployed
    signature: Signature
    codec: hf.Codec[Any] | None = None

    @property
    def usual_columns(self) -> list[str]:
        if self.codec:
            return usual_columns(self.codec)
        return [port.name for port in self.signature.inputs]

    @property
    def media(self) -> Media:
        return RECORDINGS if self.codec and self.codec.recipe.form == AUDIO else IMAGES

    def install(self, client: Client, name: str, /, **options: Any) -> tuple[Session, Graph]:
        """In a session of that name, which the caller owns."""
        if isinstance(self.source, Deployed):
            return self.source.copy(client, name, options)
        session = client.session(name)
        return session, session.add_graph("model", self.source, replace=True, **options)


def find_model(name: str, client: Client | None, reporter: Reporter) -> Model:
    if (deployed := Deployed.find(client, name)) is None:
        return load_model(name, reporter)
    graph, fingerprint = deployed.graph, deployed.fingerprint(reporter)
    codec = graph.open_codec() if graph.codec else None
    if codec and not codec.recipe.is_whole:
        reporter.notify(
            f"{deployed.name} takes no raw items, so this machine needs transformers and "
            f"hf:{codec.recipe.model} to encode them"
        )
    return Model(f"graph:{deployed.name}", fingerprint, deployed, graph.signature, codec)


def load_model(name: str, reporter: Reporter) -> Model:
    if name.startswith("hf:"):
        # The hub draws a bar for every file, which would tear ours apart.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        reporter.show("Loading the model (its first use downloads and exports it)")
        model = hf.load(name)
        codec, signature = hf.open_codec(model.codec), model.converted.graph.signature
        # The fingerprint that version 0.1 gave it, so that a run which that began can go on.
        fingerprint = cache_key({"recipe": msgspec.json.encode(codec.recipe.bare).decode()})
        return Model(f"hf:{codec.recipe.model}", fingerprint, model, signature, codec)
    path = Path(name).expanduser()
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "does not exist"
        hint = "" if path.suffix == ".pt2" else f". For a Hugging Face model, write hf:{name}"
        raise NotFound(f"the model {name} {problem}; expected a .pt2 file{hint}")
    reporter.show("Loading the model")
    converted = convert(path)
    return Model(str(path.resolve()), file_digest(path)[:16], converted, converted.graph.signature)
