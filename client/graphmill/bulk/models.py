"""The MODEL of a command: a .pt2 file or an `hf:` name, made ready without a server."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from graphmill import hf
from graphmill.bulk.items import USUAL_COLUMNS
from graphmill.convert import Converted, convert
from graphmill.files.cache import cache_key, file_digest
from graphmill_models.errors import NotFound
from graphmill_models.graph.signatures import Signature


@dataclass(frozen=True)
class Model:
    name: str
    """Stays the same when the model changes."""
    fingerprint: str
    source: Converted | hf.HubModel
    signature: Signature
    codec: hf.Codec[Any] | None = None

    @property
    def usual_columns(self) -> list[str]:
        return list(USUAL_COLUMNS) if self.codec else [port.name for port in self.signature.inputs]


def load_model(name: str) -> Model:
    if name.startswith("hf:"):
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
    converted = convert(path)
    return Model(str(path.resolve()), file_digest(path)[:16], converted, converted.graph.signature)
