"""`hf:` models: a Hugging Face model as a graph, with the codec that goes before and after it.

Only the first use of a model imports torch. After that its export and tokenizer come from disk.
"""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import msgspec

from graphmill.convert import Converted, convert
from graphmill.files.cache import cache_folder, cache_key
from graphmill.files.writers import atomically
from graphmill.hf import adapters
from graphmill.hf.codecs import open_codec
from graphmill.hf.repositories import Repository, installed
from graphmill.hf.tasks import find_task
from graphmill.hf.tokenizers import cached_file
from graphmill_models.codecs.codec import Codec
from graphmill_models.items.recipes import Recipe

__all__ = ["Codec", "HubModel", "load", "open_codec"]

_EXPORT_VERSION = 4
"""Raised whenever the same model would be exported differently, to retire cached exports."""


@dataclass(frozen=True)
class HubModel:
    converted: Converted
    options: dict[str, Any]
    """Graph options that are set for the user."""
    codec: dict[str, str]
    """What `open_codec` takes, in this process or another."""
    files: dict[str, bytes]
    """To be kept with the graph: what its recipe names by hash, or else what a tuning needs."""


def load(name: str) -> HubModel:
    """The model of that hub name or in that folder, with or without `hf:` before it."""
    libraries = installed("torch", "transformers")
    repository = Repository.find(name.removeprefix("hf:"))
    is_adapter = not repository.file("config.json")
    base = adapters.base_of(repository) if is_adapter else None
    revisions = (repository.revision, base.revision) if base else repository.revision
    key = cache_key(repository.name, revisions, libraries, _EXPORT_VERSION)
    folder = cache_folder("hf")
    if repository.is_offline and not (folder / f"{key}.json").exists():
        key += "-offline"  # It may lack settings, so it must not stand in for an online export.
    program, record = folder / f"{key}.pt2", folder / f"{key}.json"
    if not (program.exists() and record.exists()) or _files(record.read_bytes()) is None:
        with adapters.merged(repository, base) if base else nullcontext(repository) as whole:
            task, chain = find_task(whole)
            from graphmill.hf.exports import export

            with atomically(program) as file:
                recipe = export(whole, task, chain, file)
        with atomically(record) as file:
            file.write(msgspec.json.encode(recipe))
    text = record.read_text(encoding="utf-8")
    options = msgspec.json.decode(text, type=Recipe).options()
    return HubModel(convert(program), options, {"recipe": text}, _files(text) or {})


def _files(record: bytes | str) -> dict[str, bytes] | None:
    """None if the cache has lost one."""
    named = msgspec.json.decode(record, type=Recipe).files
    found = {name: data for name, blob in named.items() if (data := cached_file(blob)) is not None}
    return found if len(found) == len(named) else None
