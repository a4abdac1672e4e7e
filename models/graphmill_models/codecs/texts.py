"""Tokenising, for every task that reads text."""

import threading
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np

from graphmill_models import limits
from graphmill_models.codecs.codec import Codec, Files, Prepared, require
from graphmill_models.errors import InvalidGraph, InvalidInput
from graphmill_models.items.params import TextParams
from graphmill_models.items.recipes import NO_OFFSET, TOKENIZER_FILE, Recipe, Truncation

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

TextParamsT = TypeVar("TextParamsT", bound=TextParams)

CHARACTERS_PER_TOKEN = 256
"""A first guess at how much of a long text is enough."""
SPARE_TOKENS = 256
"""Cutting a word in two changes its tokens, so the cut must lie well past the last one used."""
MOST_CHARACTERS = 2**22
_LONG_CHARACTERS = 8192
"""A longer text is tokenised without the GIL. For a shorter one, handing over costs more."""

_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


def open_tokenizer(recipe: Recipe, saved: bytes) -> "Tokenizer":
    require("tokenizers", "tokenizers")
    from tokenizers import Tokenizer
    from tokenizers.normalizers import Lowercase
    from tokenizers.normalizers import Sequence as Steps

    try:
        tokenizer: Tokenizer = Tokenizer.from_buffer(saved)
    except Exception as error:
        raise InvalidGraph(f"cannot load the graph's tokenizer: {error}") from None
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = recipe.splits_special_tokens
    if recipe.lower_case:
        # Inside the tokenizer, which has by then set aside special tokens such as [SEP].
        given: Any = tokenizer.normalizer
        steps = list(given) if hasattr(given, "__getitem__") else [given] * (given is not None)
        if not any(isinstance(step, Lowercase) for step in steps):
            tokenizer.normalizer = Steps([Lowercase(), *steps])
    return tokenizer


def unknown_token(tokenizer: "Tokenizer") -> str:
    return getattr(tokenizer.model, "unk_token", None) or "<unk>"


class TextCodec(Codec[TextParamsT]):
    """Makes one row of a text or a pair, unless a task makes several."""

    takes_pairs: ClassVar[bool] = True
    always_pads: ClassVar[bool] = False
    """Whether the model's own library pads an item's rows, whatever that does to its answers."""

    def __init__(self, recipe: Recipe, files: Files) -> None:
        super().__init__(recipe, files)
        self.lock = threading.RLock()
        """Held while the tokenizer is used, since how it truncates is part of its state."""

    @cached_property
    def _opened(self) -> tuple["Tokenizer", str]:
        tokenizer = open_tokenizer(self.recipe, self.files(TOKENIZER_FILE))
        return tokenizer, (tokenizer.truncation or {}).get("direction", "right")

    @property
    def tokenizer(self) -> "Tokenizer":
        return self._opened[0]

    @property
    def keeps_end(self) -> bool:
        return self._opened[1] == "left"

    def to_inputs(self, item: Any, params: TextParamsT) -> Prepared:
        texts, limit = self.texts(item, params), params.limit(self.recipe)
        parts = self._shortened([self.enough_of(text, limit) for text in texts], limit)
        encoding = self.tokenize(parts, limit)
        skipped = (len(texts[0]) - len(parts[0])) * self.keeps_end
        return self.stack([encoding], bool(encoding.overflowing) or parts != texts, skipped)

    def pair_rows(
        self, first: str, seconds: Sequence[str], limit: int, how: Truncation | None = None
    ) -> Prepared:
        """A row for `first` with each of `seconds`."""
        part = self.trimmed(first, limit) if how == "only_first" else self.enough_of(first, limit)
        if len(part) * len(seconds) > MOST_CHARACTERS:
            raise InvalidInput(
                f"a text of {len(part):,} characters is too long to read {len(seconds):,} times: "
                f"an item takes at most {MOST_CHARACTERS:,} in all"
            )
        encodings, truncated = [], False
        for second in seconds:
            parts = [part, self.enough_of(second, limit)]
            parts = parts if how else self._shortened(parts, limit)
            encodings.append(encoding := self.tokenize(parts, limit, how=how))
            truncated |= bool(encoding.overflowing) or parts != [first, second]
        return self.stack(encodings, truncated)

    def room(self, limit: int, is_pair: bool) -> int:
        """How many of a row's `limit` tokens the special ones leave for text."""
        with self.lock:
            special: int = self.tokenizer.num_special_tokens_to_add(is_pair)
        return limit - special * self.recipe.adds_special_tokens

    def count(self, text: str) -> int:
        """Its tokens, without the special ones."""
        return self.room(len(self.tokenize([text], None)), is_pair=False)

    def tokenize(
        self,
        texts: Sequence[str],
        limit: int | None,
        stride: int = 0,
        how: Truncation | None = None,
    ) -> "Encoding":
        """One text or a pair, cut to `limit` tokens. The windows after it are in `overflowing`."""
        with self.lock:
            tokenizer, side = self._opened
            if limit is None:
                tokenizer.no_truncation()
            elif self.room(limit, len(texts) == 2) <= 0:
                raise InvalidInput(f"a max_length of {limit} leaves no room for the text")
            else:
                how = how or self.recipe.truncation
                tokenizer.enable_truncation(limit, stride=stride, strategy=how, direction=side)
            return _encode(tokenizer, texts, self.recipe.adds_special_tokens)

    def stack(self, encodings: Sequence["Encoding"], truncated: bool, skipped: int = 0) -> Prepared:
        """A row for each encoding, padded to the longest. `skipped` characters came before them."""
        lengths = [len(encoding) for encoding in encodings]
        if not all(lengths):
            raise InvalidInput("the text has no tokens")
        if len(lengths) * max(lengths) > limits.ITEM_TOKENS and len(lengths) > 1:
            raise InvalidInput(
                f"the item makes {len(lengths):,} rows of {max(lengths):,} tokens; expected at "
                f"most {limits.ITEM_TOKENS:,} tokens in all. Divide it, or lower max_length"
            )
        if min(lengths) != max(lengths) and not (self.recipe.pads or self.always_pads):
            raise InvalidInput(
                "padding changes this model's answers, and this item makes rows of several "
                "lengths. Submit each pair, or each part of a long text, as an item of its own"
            )
        inputs = {}
        for name, fill in self.recipe.fills.items():
            shape = (len(lengths), max(lengths), *[2] * (name == "offsets"))
            inputs[name] = rows = np.full(shape, fill, np.int64)
            for row, encoding, length in zip(rows, encodings, lengths, strict=True):
                row[:length] = _values(encoding, name, skipped)
        return Prepared(inputs, truncated, sum(lengths))

    def texts(self, item: Any, params: TextParamsT) -> list[str]:
        is_pair = self.takes_pairs and isinstance(item, tuple | list) and len(item) == 2
        texts = list(item) if is_pair else [item]
        if not all(isinstance(text, str) for text in texts):
            expected = "one text, or a pair of texts" if self.takes_pairs else "one text"
            raise InvalidInput(f"this {self.recipe.task} model takes {expected}; got {item!r:.60}")
        texts[0] = params.prefix(self.recipe) + texts[0]
        # The pipeline reads a pair with an empty second text as one text; a CrossEncoder does not.
        return texts if texts[-1] or self.recipe.task == "reranking" else texts[:1]

    def enough_of(self, text: str, limit: int) -> str:
        """A part with all the tokens that the model will see, to spare tokenising a whole book.

        Its length alone does not tell: any number of spaces may give no token at all.
        """
        size = min(self.recipe.max_length * CHARACTERS_PER_TOKEN, MOST_CHARACTERS)
        while size < len(text):
            part = text[-size:] if self.keeps_end else text[:size]
            tokens = len(self.tokenize([part], None))
            if tokens >= limit + SPARE_TOKENS:
                return part
            if size == MOST_CHARACTERS:
                raise InvalidInput(
                    f"the text has {len(text):,} characters, and only {tokens:,} tokens in the "
                    f"{size:,} that are read at most. Remove its runs of spaces or filler"
                )
            size = min(8 * size, MOST_CHARACTERS)
        return text

    def trimmed(self, text: str, limit: int) -> str:
        """Like `enough_of`, with little to spare, at the cost of tokenising it once more."""
        part = self.enough_of(text, limit)
        return self._cut(part, self.tokenize([part], None), limit + SPARE_TOKENS)

    def _shortened(self, texts: list[str], limit: int) -> list[str]:
        """The library pairs every window that it cuts off one text with each of the other's.

        For two long texts that fills the memory, so they are cut beforehand. The longer stays so,
        since it gets the odd token.
        """
        if len(texts) == 1 or min(map(len, texts)) <= limit // 2:
            return texts
        alone = [self.tokenize([text], None) for text in texts]
        longer = int(len(alone[1]) >= len(alone[0]))
        kept = [limit + SPARE_TOKENS * (2 if index == longer else 1) for index in (0, 1)]
        return list(map(self._cut, texts, alone, kept))

    def _cut(self, text: str, encoding: "Encoding", kept: int) -> str:
        spans = [span for span in encoding.offsets if span != (0, 0)]
        if len(spans) <= kept:
            return text
        return text[spans[-kept][0] :] if self.keeps_end else text[: spans[kept][1]]


def _encode(tokenizer: "Tokenizer", texts: Sequence[str], special: bool) -> "Encoding":
    first, second = (*texts, None)[:2]
    try:
        if len(texts[0]) + len(texts[-1]) <= _LONG_CHARACTERS:
            return tokenizer.encode(first, second, add_special_tokens=special)
        batch = [first if second is None else (first, second)]
        return tokenizer.encode_batch(batch, add_special_tokens=special)[0]
    except (TypeError, UnicodeError):
        raise InvalidInput("the text holds half of a Unicode surrogate pair") from None
    except Exception as error:
        # The library has no error class of its own. A pair may be too long for `only_second`.
        raise InvalidInput(f"cannot tokenise the text: {error}") from None


def _values(encoding: "Encoding", name: str, skipped: int) -> Any:
    if name != "offsets":
        return getattr(encoding, _FIELDS[name])
    special = np.array(encoding.special_tokens_mask, bool)[:, None]
    return np.where(special, NO_OFFSET, np.add(encoding.offsets, skipped))
