"""A model's tokenizer, as the one file that loads without transformers or torch."""

from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from graphmill.files.cache import cache_folder, cache_key
from graphmill.files.writers import atomically
from graphmill.hf.repositories import Repository, installed
from graphmill_models.codecs.texts import open_tokenizer, unknown_token
from graphmill_models.errors import InvalidGraph
from graphmill_models.items.recipes import TOKENIZER_FILE, Recipe, TokenizerOptions
from graphmill_models.tensors import Digest, digest

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_PROBES = (("A few words, of Text. \u00c9\u2603 12", None), ("one [SEP] </s> text", "and another"))


def keep_file(data: bytes) -> Digest:
    """Puts one of a recipe's files in the cache, under its hash."""
    name = digest(data)
    with atomically(cache_folder("hf") / name) as file:
        file.write(data)
    return name


def cached_file(name: Digest) -> bytes | None:
    path = cache_folder("hf") / name
    return data if path.is_file() and digest(data := path.read_bytes()) == name else None


def tokenizer_of_model(recipe: Recipe) -> bytes:
    """For a graph that version 0.1 stored, which has no tokenizer of its own."""
    # Without either option the key is the one that that version saved tokenizers under.
    options = [recipe.tokenizer, recipe.truncation]
    changed = options * (options != [{}, "longest_first"])
    key = cache_key(recipe.model, recipe.revision, recipe.max_length, *changed)
    if not (path := cache_folder("hf") / f"{key}.tokenizer.json").exists():
        installed("transformers")
        data = _as_file(recipe, load_pretrained(Repository.of(recipe), recipe.tokenizer))
        with atomically(path) as file:
            file.write(data)
    return path.read_bytes()


def load_pretrained(repository: Repository, options: TokenizerOptions) -> Any:
    from transformers import AutoTokenizer

    tokenizer = repository.pretrained(AutoTokenizer, **{str(k): v for k, v in options.items()})
    if not tokenizer.is_fast:
        raise InvalidGraph(f"hf:{repository.name} has only a Python tokenizer; expected a fast one")
    # Given no files, transformers makes a tokenizer that knows no words.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise InvalidGraph(
            f"hf:{repository.name} has no tokenizer. Save one beside it, with save_pretrained"
        )
    return tokenizer


def adopt(repository: Repository, recipe: Recipe, tokenizer: Any) -> Recipe:
    """Saves the tokenizer, and gives the recipe with those of its settings that the file lacks."""
    data = _as_file(recipe, tokenizer)
    unknown = (tokenizer.unk_token or "") * (recipe.task == "token-classification")
    recipe = replace(
        recipe,
        files={TOKENIZER_FILE: keep_file(data)},
        splits_special_tokens=bool(tokenizer.split_special_tokens),
        unknown_token=unknown * (unknown != unknown_token(tokenizer.backend_tokenizer)),
    )
    saved = open_tokenizer(replace(recipe, lower_case=False), data)
    saved.no_truncation()
    if not all(_agree(saved, tokenizer, *texts) for texts in _PROBES):
        raise repository.unsupported(
            "tokenizer_config.json", f"{type(tokenizer).__name__} does part of its work in Python"
        )
    return recipe


def _agree(saved: "Tokenizer", original: Any, first: str, second: str | None) -> bool:
    encoding = saved.encode(first, second)
    ours = {
        "input_ids": encoding.ids,
        "token_type_ids": encoding.type_ids,
        "attention_mask": encoding.attention_mask,
    }
    try:
        theirs = original(first, second, verbose=False)
    except (ValueError, TypeError):
        return False  # It needs more than text, such as the words' places on a page.
    return all(ours.get(name) == values for name, values in theirs.items())


def _as_file(recipe: Recipe, tokenizer: Any) -> bytes:
    backend = tokenizer.backend_tokenizer
    backend.no_padding()
    side = tokenizer.truncation_side
    backend.enable_truncation(recipe.max_length, strategy=recipe.truncation, direction=side)
    return str(backend.to_str()).encode()
