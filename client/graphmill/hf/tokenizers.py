"""A model's tokenizer, kept on disk in the form that loads without transformers or torch."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphmill.files.cache import cache_folder, cache_key
from graphmill.files.writers import atomically
from graphmill.hf.recipes import Recipe
from graphmill.hf.repositories import Repository, installed
from graphmill_models.errors import InvalidGraph, NotFound

if TYPE_CHECKING:
    from tokenizers import Tokenizer


def open_tokenizer(recipe: Recipe) -> "Tokenizer":
    installed("transformers")
    from tokenizers import Tokenizer

    if not _path(recipe).exists():
        remember(recipe, load_pretrained(repository_of(recipe)))
    return Tokenizer.from_file(str(_path(recipe)))


def repository_of(recipe: Recipe) -> Repository:
    repository = Repository(recipe.model, recipe.revision)
    if repository.is_folder and not Path(recipe.model).is_dir():
        raise NotFound(
            f"this graph was added from the folder {recipe.model}, which is not on this machine. "
            "Copy the folder here, for its tokenizer or image settings"
        )
    return repository


def load_pretrained(repository: Repository) -> Any:
    from transformers import AutoTokenizer

    tokenizer = repository.pretrained(AutoTokenizer)
    if not tokenizer.is_fast:
        raise InvalidGraph(f"hf:{repository.name} has only a Python tokenizer; expected a fast one")
    # Given no files, transformers makes a tokenizer that knows no words.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise InvalidGraph(
            f"hf:{repository.name} has no tokenizer. Save one beside it, with save_pretrained"
        )
    return tokenizer


def remember(recipe: Recipe, tokenizer: Any) -> None:
    backend = tokenizer.backend_tokenizer
    backend.no_padding()
    backend.enable_truncation(recipe.max_length, direction=tokenizer.truncation_side)
    with atomically(_path(recipe)) as file:
        file.write(backend.to_str().encode())


def _path(recipe: Recipe) -> Path:
    key = cache_key(recipe.model, recipe.revision, recipe.max_length)
    return cache_folder("hf") / f"{key}.tokenizer.json"
