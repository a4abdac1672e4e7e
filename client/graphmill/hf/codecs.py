"""From a text or an image to a graph's inputs, and from its outputs to an answer."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import msgspec
import numpy as np

from graphmill.hf.entities import group_entities
from graphmill.hf.recipes import NO_OFFSET, Recipe
from graphmill.hf.repositories import installed
from graphmill.hf.tokenizers import open_tokenizer, repository_of
from graphmill_models.arrays import Array
from graphmill_models.errors import InvalidGraph, InvalidInput

if TYPE_CHECKING:
    from tokenizers import Tokenizer

Result = Mapping[str, Array]

CHARACTERS_PER_TOKEN = 256
"""A first guess at how much of a long text is enough."""
SPARE_TOKENS = 256
"""Cutting a word in two changes its tokens, so the cut must lie well past the last one used."""
MOST_CHARACTERS = 2**22
MOST_PIXELS = 2**27


class Encoded(NamedTuple):
    inputs: dict[str, Array]
    truncated: bool = False


class Codec(ABC):
    """Works on one item at a time. Unless a task differs, the answer is the likeliest label."""

    columns: ClassVar[tuple[str, ...]] = ("label", "score")
    """What an answer adds to a row of a file."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    @abstractmethod
    def prepare(self, item: Any) -> Encoded: ...

    def encode(self, item: Any) -> dict[str, Array]:
        inputs, truncated = self.prepare(item)
        if truncated:
            limit = self.recipe.max_length
            warnings.warn(f"a text was truncated to the model's {limit} tokens", stacklevel=3)
        return inputs

    def decode(self, result: Result, item: Any = None) -> Any:
        scores = self._scores(result)
        best = int(scores.argmax())
        return {"label": self.recipe.labels[best], "score": float(scores[best])}

    def cells(self, result: Result, item: Any = None) -> dict[str, Any]:
        answer = self.decode(result, item)
        return answer if isinstance(answer, dict) else {self.columns[0]: answer}

    def _scores(self, result: Result) -> Array:
        logits = _only_row(result, "logits")
        if self.recipe.activation == "identity":
            return logits
        if self.recipe.activation == "sigmoid":
            return np.asarray(np.exp(-np.logaddexp(0, -logits)))
        powers = np.exp(logits - logits.max(-1, keepdims=True))
        return np.asarray(powers / powers.sum(-1, keepdims=True))


def _only_row(result: Result, name: str) -> Array:
    if name not in result or len(result[name]) != 1:
        got = {key: list(value.shape) for key, value in result.items()}
        raise InvalidInput(f"decode takes one item's result, with one row of {name!r}; got {got}")
    return np.asarray(result[name][0])


class TextCodec(Codec):
    takes_pairs: ClassVar[bool] = True

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        return open_tokenizer(self.recipe)

    @cached_property
    def _uncut_tokenizer(self) -> "Tokenizer":
        tokenizer = open_tokenizer(self.recipe)
        tokenizer.no_truncation()
        return tokenizer

    @cached_property
    def _keeps_end(self) -> bool:
        return (self.tokenizer.truncation or {}).get("direction") == "left"

    def prepare(self, item: Any) -> Encoded:
        texts = self._texts(item)
        parts = list(map(self._enough_of, texts))
        encoding = self._tokenize(self.tokenizer, *parts)
        if not encoding.ids:
            raise InvalidInput("the text has no tokens")
        values: dict[str, Any] = {
            "input_ids": encoding.ids,
            "attention_mask": encoding.attention_mask,
            "token_type_ids": encoding.type_ids,
        }
        if "offsets" in self.recipe.fills:
            special = np.array(encoding.special_tokens_mask, bool)[:, None]
            skipped = (len(texts[0]) - len(parts[0])) * self._keeps_end
            values["offsets"] = np.where(special, NO_OFFSET, np.add(encoding.offsets, skipped))
        inputs = {name: np.array([values[name]], np.int64) for name in self.recipe.fills}
        return Encoded(inputs, bool(encoding.overflowing) or parts != texts)

    def _enough_of(self, text: str) -> str:
        """A part with all the tokens that the model will see, to spare tokenising a whole book.

        Its length alone does not tell: any number of spaces may give no token at all.
        """
        size = min(self.recipe.max_length * CHARACTERS_PER_TOKEN, MOST_CHARACTERS)
        while size < len(text):
            part = text[-size:] if self._keeps_end else text[:size]
            tokens = len(self._tokenize(self._uncut_tokenizer, part))
            if tokens >= self.recipe.max_length + SPARE_TOKENS:
                return part
            if size == MOST_CHARACTERS:
                raise InvalidInput(
                    f"the text has {len(text):,} characters, and only {tokens:,} tokens in the "
                    f"{size:,} that are read at most. Remove its runs of spaces or filler"
                )
            size = min(8 * size, MOST_CHARACTERS)
        return text

    def _tokenize(self, tokenizer: "Tokenizer", first: str, second: str | None = None) -> Any:
        try:
            special = self.recipe.adds_special_tokens
            return tokenizer.encode(first, second, add_special_tokens=special)
        except TypeError:
            raise InvalidInput("the text holds half of a Unicode surrogate pair") from None
        except Exception as error:
            # The library has no error class of its own. A pair may be too long for `only_second`.
            raise InvalidInput(f"cannot tokenise the text: {error}") from None

    def _texts(self, item: Any) -> list[str]:
        is_pair = self.takes_pairs and isinstance(item, tuple | list) and len(item) == 2
        texts = list(item) if is_pair else [item]
        if not all(isinstance(text, str) for text in texts):
            expected = "one text, or a pair of texts" if self.takes_pairs else "one text"
            raise InvalidInput(f"a {self.recipe.task} model takes {expected}; got {item!r:.60}")
        texts[0] = self.recipe.prompt + texts[0]
        # The pipeline reads a pair with an empty second text as one text; a CrossEncoder does not.
        return texts if texts[-1] or self.recipe.task == "reranking" else texts[:1]


class RerankingCodec(TextCodec):
    columns = ("score",)

    def decode(self, result: Result, item: Any = None) -> float:
        return float(self._scores(result)[0])


class EmbeddingCodec(TextCodec):
    columns = ("embedding",)
    takes_pairs = False

    def decode(self, result: Result, item: Any = None) -> Array:
        return _only_row(result, "embedding")


class EntityCodec(TextCodec):
    columns = ("entities",)
    takes_pairs = False

    def decode(self, result: Result, item: Any = None) -> list[dict[str, Any]]:
        """Given the text as `item`, a word that the tokenizer lacks is spelled as it was there."""
        tokens, scores = _only_row(result, "tokens"), self._scores(result)
        return group_entities(tokens, scores, self.recipe, self.tokenizer, item)


class ImageCodec(Codec):
    @cached_property
    def processor(self) -> Any:
        installed("transformers", "pillow")
        from transformers import AutoImageProcessor

        return repository_of(self.recipe).pretrained(AutoImageProcessor, backend="pil")

    def prepare(self, item: Any) -> Encoded:
        processor = self.processor
        from graphmill.hf.pictures import open_picture

        picture = open_picture(item)
        short, long = sorted(picture.size)
        # Scaled by its short side, a strip of one pixel would fill the memory.
        edge = (getattr(processor, "size", None) or {}).get("shortest_edge") or 0
        if not short or edge * edge * long > MOST_PIXELS * short:
            raise InvalidInput(
                f"the image is too narrow, at {picture.width:,} x {picture.height:,}: "
                f"the model's resizing would give it more than {MOST_PIXELS:,} pixels"
            )
        pixels = processor(images=picture, return_tensors="np")["pixel_values"]
        return Encoded({"pixel_values": np.asarray(pixels, np.float32)})


_CODECS: dict[str, type[Codec]] = {
    "text-classification": TextCodec,
    "token-classification": EntityCodec,
    "sentence-embedding": EmbeddingCodec,
    "reranking": RerankingCodec,
    "image-classification": ImageCodec,
}


def codec_for(recipe: Recipe) -> Codec:
    return _CODECS[recipe.task](recipe)


def open_codec(codec: Mapping[str, str]) -> Codec:
    """The codec that was stored with a graph. It fetches a tokenizer only once it needs one."""
    try:
        return codec_for(msgspec.json.decode(codec.get("recipe", ""), type=Recipe))
    except msgspec.MsgspecError as error:
        raise InvalidGraph(f"the graph's codec is not that of an hf: model: {error}") from None
