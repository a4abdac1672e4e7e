"""Text generation and speech recognition, whose answers a worker draws token by token."""

from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from msgspec import Struct

from graphmill_models.codecs.codec import Codec, Columns, Outputs, ParamsT, Prepared, require
from graphmill_models.codecs.recordings import FREQUENCIES, Recording
from graphmill_models.codecs.templates import ChatTemplate
from graphmill_models.codecs.texts import open_tokenizer
from graphmill_models.errors import InvalidGraph, InvalidInput
from graphmill_models.items.chats import Chat
from graphmill_models.items.params import GenerationParams, TranscriptionParams
from graphmill_models.items.recipes import (
    MEL_FILE,
    TEMPLATE_FILE,
    TOKENIZER_FILE,
    GenerationSettings,
)

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer
    from tokenizers import Tokenizer

_ONLY_RAW = "a graph that generates has no encode or decode: submit the prompt or recording itself"


class Prompt(Struct, frozen=True):
    tokens: list[int]
    is_chat: bool


class GeneratingCodec(Codec[ParamsT]):
    """Its graph is one step of many, so no tensors stand for a whole item or its answer."""

    @cached_property
    def settings(self) -> GenerationSettings:
        if self.recipe.generation is None:
            raise InvalidGraph(f"the recipe of this {self.recipe.task} model lacks its settings")
        return self.recipe.generation

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        tokenizer = open_tokenizer(self.recipe, self.files(TOKENIZER_FILE))
        tokenizer.no_truncation()
        return tokenizer

    def spell(self, tokens: Sequence[int], special: bool = False) -> str:
        return str(self.tokenizer.decode(list(tokens), skip_special_tokens=not special))

    def spell_token(self, token: int) -> str:
        """As it reads inside a text. At the start of one, SentencePiece drops its space."""
        lead = self.tokenizer.encode("a", add_special_tokens=False).ids
        return self.spell([*lead, token], special=True)[len(self.spell(lead, special=True)) :]

    def to_inputs(self, item: Any, params: ParamsT) -> Prepared:
        raise InvalidInput(_ONLY_RAW)

    def to_columns(self, outputs: Outputs, item: Any, params: ParamsT) -> Columns:
        raise InvalidInput(_ONLY_RAW)


class PromptCodec(GeneratingCodec[GenerationParams]):
    columns = ("text", "finish_reason")
    parts = ("prompt",)

    @property
    def chats(self) -> bool:
        """Whether the model came with a chat template."""
        return TEMPLATE_FILE in self.recipe.files or bool(self.settings.chat_refusal)

    def prompt(self, item: Any, today: datetime) -> Prompt:
        """A string is taken as it is, and a chat goes through the template."""
        is_chat = not isinstance(item, str)
        text = self._rendered(item, today) if is_chat else item
        # A template writes the special tokens itself. A batch is tokenised without the GIL.
        [encoding] = self.tokenizer.encode_batch_fast([text], add_special_tokens=not is_chat)
        if not len(encoding):
            raise InvalidInput("the prompt has no tokens")
        limit, shares_context = self.recipe.max_length, self.settings.start_token is None
        if len(encoding) + shares_context > limit:
            raise InvalidInput(
                f"the prompt has {len(encoding):,} tokens, and the model's context holds {limit:,}"
                + ", the answer included" * shares_context
            )
        return Prompt(encoding.ids, is_chat)

    def grammar(self, schema: dict[str, Any]) -> "LLMatcher":
        """Tells, token by token, which may come next in JSON that fits the schema."""
        require("llguidance", "llguidance")
        from llguidance import LLMatcher

        # Free to choose its own white space, a small model may write nothing else.
        style: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        grammar = LLMatcher.grammar_from_json_schema(schema, style, overrides={"lenient": False})
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0)
        if matcher.is_error():
            raise InvalidInput(f"cannot enforce the json_schema: {matcher.get_error():.500}")
        return matcher

    @cached_property
    def _vocabulary(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        ends = [end for end in self.settings.end_tokens if end < self.tokenizer.get_vocab_size()]
        try:
            return LLTokenizer(self.tokenizer.to_str(), eos_token=ends or None)
        except ValueError as error:
            raise InvalidInput(f"json_schema cannot be used with this tokenizer: {error}") from None

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.files(TEMPLATE_FILE).decode(), self.settings.special_tokens)

    def _rendered(self, item: Any, today: datetime) -> str:
        try:
            chat = msgspec.convert(item, Chat)
        except msgspec.ValidationError as error:
            raise InvalidInput(
                'a prompt is a string, or {"messages": [{"role": "user", "content": "…"}]}: '
                f"{error}"
            ) from None
        if TEMPLATE_FILE not in self.recipe.files:
            reason = self.settings.chat_refusal or "this model has no chat template"
            raise InvalidInput(f"{reason}, so it takes no messages. Give the prompt as a string")
        return self._template.render(chat.plain(), today)


class SpeechCodec(GeneratingCodec[TranscriptionParams]):
    columns = ("text", "language", "finish_reason")
    parts = ("audio",)

    def recording(self, file: bytes) -> Recording:
        return Recording(file, self._mel_filters)

    @cached_property
    def _mel_filters(self) -> np.ndarray:
        return np.frombuffer(self.files(MEL_FILE), "<f4").reshape(FREQUENCIES, -1)
