"""A graph's codec on a client: its files come from the cache, the scheduler or the model."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from graphmill.hf.repositories import Repository, installed
from graphmill.hf.tokenizers import cached_file, keep_file, tokenizer_of_model
from graphmill_models.arrays import Array
from graphmill_models.codecs.codec import Codec
from graphmill_models.codecs.images import ImageCodec, check_proportions
from graphmill_models.codecs.tasks import codec_for
from graphmill_models.errors import InvalidGraph, NotFound
from graphmill_models.items.recipes import Recipe, recipe_of
from graphmill_models.tensors import Digest

if TYPE_CHECKING:
    from PIL.Image import Image

Download = Callable[[Digest], bytes]


def open_codec(codec: Mapping[str, str], download: Download | None = None) -> Codec[Any]:
    """The codec that was stored with a graph. It fetches a tokenizer only once it needs one."""
    if (recipe := recipe_of(codec)) is None:
        raise InvalidGraph(
            "the graph's codec is not that of an hf: model, or is from a newer Graphmill"
        )
    return open_recipe(recipe, download)


def open_recipe(recipe: Recipe, download: Download | None = None) -> Codec[Any]:
    opened = codec_for(recipe, partial(_read_file, recipe, download))
    if isinstance(opened, ImageCodec) and recipe.image is None:
        processor = cache(lambda: load_processor(Repository.of(recipe)))
        opened.fallback = lambda picture: process(processor(), picture)
    return opened


def load_processor(repository: Repository) -> Any:
    installed("transformers")
    # Before transformers 5.18, the name at its top level asks for torchvision, which is not used.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    return repository.pretrained(AutoImageProcessor, backend="pil")


def process(processor: Any, picture: "Image") -> Array:
    check_proportions(picture, (getattr(processor, "size", None) or {}).get("shortest_edge") or 0)
    return np.asarray(processor(images=picture, return_tensors="np")["pixel_values"], np.float32)


def _read_file(recipe: Recipe, download: Download | None, name: str) -> bytes:
    if name not in recipe.files:
        return tokenizer_of_model(recipe)
    if (data := cached_file(recipe.files[name])) is None:
        if download is None:
            raise NotFound(f"the {name} of hf:{recipe.model} is no longer in the cache")
        keep_file(data := download(recipe.files[name]))
    return data
