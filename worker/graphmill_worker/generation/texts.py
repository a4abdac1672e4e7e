"""The answer to a prompt: its penalties, its grammar, its spelling and its end."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, TypeVar

import torch
from torch import Tensor

from graphmill_models.api.protocol import Work
from graphmill_models.codecs.codec import Columns
from graphmill_models.codecs.tasks.generation import PromptCodec
from graphmill_models.errors import JobFailed
from graphmill_models.items.params import GenerationParams
from graphmill_worker.generation.sampling import Sampling
from graphmill_worker.generation.sequences import Sequence

T = TypeVar("T")

_LEAD_TOKENS = 32
"""Of a prompt that is continued. They tell whether the answer begins with a space."""


class Completion(Sequence):
    def __init__(self, work: Work, codec: PromptCodec, item: Any, params: GenerationParams) -> None:
        super().__init__(work, codec)
        settings, start = self.settings, self.settings.start_token
        # An id is the time of submitting, so a template's date is the same on every attempt.
        prompt = codec.prompt(item, datetime.fromtimestamp(work.id / 1e6, UTC))
        self.prompt_tokens, self.alternatives = len(prompt.tokens), params.logprobs
        self.context = prompt.tokens if start is None else [start]
        self._source = None if start is None else torch.tensor(prompt.tokens)
        room = codec.recipe.max_length - len(self.context)
        usual = max(0, settings.max_length - len(self.context)) or settings.max_tokens
        self._most_tokens = min(params.max_tokens or usual, room)

        # Whoever narrows the choice means to sample, even from a model that is greedy by default.
        samples = settings.samples or params.top_k is not None or params.top_p is not None
        self.sampling = Sampling(
            self.seed(params.seed),
            _either(params.temperature, settings.temperature if samples else 0.0),
            _either(params.top_k, settings.top_k),
            _either(params.top_p, settings.top_p),
        )
        self._repetition = _either(params.repetition_penalty, settings.repetition_penalty)
        self._presence, self._frequency = params.presence_penalty, params.frequency_penalty
        self._grammar = None if params.json_schema is None else codec.grammar(params.json_schema)
        is_continued = start is None and not prompt.is_chat
        self._speller = Speller(codec.spell, prompt.tokens[-_LEAD_TOKENS:] if is_continued else [])
        self._stops = [params.stop] if isinstance(params.stop, str) else params.stop or []
        self._held_back = ""

    def source(self) -> Tensor | None:
        return self._source

    def restrict(self, logits: Tensor) -> None:
        if self._repetition != 1:
            seen = torch.tensor(list(set(self.context)), device=logits.device)
            own = logits[seen]
            logits[seen] = torch.where(own < 0, own * self._repetition, own / self._repetition)
        if self.drawn and (self._presence or self._frequency):
            counts = torch.tensor(self.drawn, device=logits.device).bincount(minlength=len(logits))
            logits -= self._frequency * counts + self._presence * (counts > 0)
        self.suppress(logits, is_first=not self.drawn)
        if self._grammar:
            bias = torch.frombuffer(
                bytearray(self._grammar.compute_logit_bias()), dtype=torch.uint8
            )
            self._check_grammar()
            # A model's table may have more rows than its tokenizer has tokens.
            logits[len(bias) :] = -torch.inf
            barred = bias[: len(logits)].to(logits.device) == 0
            logits[: len(bias)].masked_fill_(barred, -torch.inf)

    def advance(self, token: int) -> None:
        is_end = token in self.settings.end_tokens
        if self._grammar and not is_end:
            self._grammar.consume_token(token)
            self._check_grammar()
        is_complete = is_end or bool(self._grammar and self._grammar.is_stopped())
        if is_complete or len(self.drawn) >= self._most_tokens:
            self.finish_reason = "stop" if is_complete else "length"
        self._show(self._speller.add([] if is_end else [token], is_last=self.has_ended))

    def answer(self) -> Columns:
        columns = {"text": self.text, "tokens": self.drawn, "finish_reason": self.finish_reason}
        logprobs = {} if self.alternatives is None else {"logprobs": self.logprobs}
        return columns | {"usage": self.usage()} | logprobs

    def _show(self, more: str) -> None:
        """Holds back what could turn out to be the start of a stop string."""
        text = self._held_back + more
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            text, self.finish_reason = text[: min(found)], "stop"
        doubtful = (
            at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops)
        )
        cut = len(text) if self.has_ended else next(doubtful, len(text))
        self.text, self._held_back = self.text + text[:cut], text[cut:]

    def _check_grammar(self) -> None:
        if self._grammar and self._grammar.is_error():
            raise JobFailed(f"cannot enforce the json_schema: {self._grammar.get_error():.500}")


class Speller:
    """Turns tokens into text as they come.

    A token's spelling depends on the one before it, and a character may take several tokens.
    """

    def __init__(self, spell: Callable[[list[int]], str], before: list[int]) -> None:
        # Stray bytes of a character would spoil those of every later one.
        while before and spell(before).startswith("\N{REPLACEMENT CHARACTER}"):
            before = before[1:]
        self._spell, self._before = spell, before
        self._pending: list[int] = []

    def add(self, tokens: list[int], is_last: bool) -> str:
        self._pending += tokens
        text = self._spell(self._before + self._pending)[len(self._spell(self._before)) :]
        if not text or (text.endswith("\N{REPLACEMENT CHARACTER}") and not is_last):
            return ""
        self._before, self._pending = self._pending, []
        return text


def _either(given: T | None, default: T) -> T:
    return default if given is None else given
