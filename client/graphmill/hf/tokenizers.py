"""A model's tokenizer, kept on disk in the form that loads without transformers or torch."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from graphmill.files.cache import cache_folder, cache_key
from graphmill.files.writers import atomically
from graphmill.hf.recipes import Recipe, TokenizerOptions
from graphmill.hf.repositories import Repository, installed
from graphmill_models.errors import InvalidGraph, NotFound

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_PROBES = (("A few words, of Text. \u00c9\u2603 12", None), ("one [SEP] </s> text", "and another"))


def open_tokenizer(recipe: Recipe) -> "Tokenizer":
    installed("transformers")
    from tokenizers import Tokenizer

    if not _path(recipe).exists():
        _remember(recipe, load_pretrained(repository_of(recipe), recipe.tokenizer))
    tokenizer: Tokenizer = Tokenizer.from_file(str(_path(recipe)))
    tokenizer.encode_special_tokens = recipe.splits_special_tokens
    if recipe.lower_case:
        _lower_case(tokenizer)
    return tokenizer


def _lower_case(tokenizer: "Tokenizer") -> None:
    """Inside the tokenizer, which has by then set aside special tokens such as [SEP]."""
    from tokenizers.normalizers import Lowercase, Sequence

    given: Any = tokenizer.normalizer
    steps = list(given) if hasattr(given, "__getitem__") else [given] * (given is not None)
    if not any(isinstance(step, Lowercase) for step in steps):
        tokenizer.normalizer = Sequence([Lowercase(), *steps])


def unknown_token(tokenizer: "Tokenizer") -> str:
    return getattr(tokenizer.model, "unk_token", None) or "<unk>"


def repository_of(recipe: Recipe) -> Repository:
    repository = Repository(recipe.model, recipe.revision)
    if repository.is_folder and not Path(recipe.model).is_dir():
        raise NotFound(
            f"this graph was added from the folder {recipe.model}, which is not on this machine. "
            "Copy the folder here, for its tokenizer or image settings"
        )
    return repository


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
    unknown = (tokenizer.unk_token or "") * (recipe.task == "token-classification")
    recipe = replace(
        recipe,
        splits_special_tokens=bool(tokenizer.split_special_tokens),
        unknown_token=unknown * (unknown != unknown_token(tokenizer.backend_tokenizer)),
    )
    _remember(recipe, tokenizer)
    saved = open_tokenizer(replace(recipe, lower_case=False))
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


def _remember(recipe: Recipe, tokenizer: Any) -> None:
    backend = tokenizer.backend_tokenizer
    backend.no_padding()
    side = tokenizer.truncation_side
    backend.enable_truncation(recipe.max_length, strategy=recipe.truncation, direction=side)
    with atomically(_path(recipe)) as file:
        file.write(backend.to_str().encode())


def _path(recipe: Recipe) -> Path:
    # Without either option the key is the one that older graphs' tokenizers were saved under.
    options = [recipe.tokenizer, recipe.truncation]
    changed = options * (options != [{}, "longest_first"])
    key = cache_key(recipe.model, recipe.revision, recipe.max_length, *changed)
    return cache_folder("hf") / f"{key}.tokenizer.json"
