"""One job while it generates. All its state follows from its item and the tokens drawn so far."""

from abc import ABC, abstractmethod
from typing import Any, Literal

from torch import Tensor

from graphmill_models.api.protocol import Piece, Work
from graphmill_models.codecs.codec import Columns
from graphmill_models.codecs.tasks.generation import GeneratingCodec
from graphmill_worker.generation.sampling import Sampling


class Sequence(ABC):
    context: list[int]
    """What the model reads before its next token. A new list begins a new passage."""
    sampling: Sampling
    prompt_tokens: int
    alternatives: int | None = None
    """If it wants log-probabilities: of how many of the likeliest tokens, besides the one drawn."""

    def __init__(self, work: Work, codec: GeneratingCodec[Any]) -> None:
        self.work, self.settings, self._spell = work, codec.settings, codec.spell
        self._spell_token = codec.spell_token
        self.drawn: list[int] = []
        self.text = ""
        """All that can be shown so far. It only grows."""
        self.logprobs: list[Any] = []
        self.seconds, self.batch_size = 0.0, 1
        """Of all the steps that it was in, and of the largest."""
        self.finish_reason: Literal["stop", "length"] | None = None
        self.failure: str | None = None

    @property
    def has_ended(self) -> bool:
        return bool(self.finish_reason or self.failure)

    def seed(self, chosen: int | None) -> int:
        """The param, or else the job's option, or else its id."""
        return next(seed for seed in (chosen, self.work.seed, self.work.id) if seed is not None)

    def resume(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            for token in piece.tokens:
                self.accept(token)
            self.logprobs += piece.logprobs
            self.seconds += piece.seconds

    def accept(self, token: int) -> None:
        self.drawn.append(token)
        self.context.append(token)
        self.advance(token)

    def suppress(self, logits: Tensor, is_first: bool) -> None:
        """Rules out what the model's generation config does."""
        if tokens := self.settings.suppressed + (
            self.settings.suppressed_first if is_first else []
        ):
            logits[tokens] = -float("inf")

    def usage(self) -> dict[str, int]:
        read, drawn = self.prompt_tokens, len(self.drawn)
        return {"prompt_tokens": read, "completion_tokens": drawn, "total_tokens": read + drawn}

    def note_logprobs(self, logprobs: Tensor, token: int) -> None:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            # JSON has no infinity. OpenAI's API gives this number for it too.
            return {"token": self._spell_token(token), "logprob": max(logprob, -9999.0)}

        best = logprobs.topk(min(self.alternatives or 0, len(logprobs)))
        others = list(map(entry, best.indices.tolist(), best.values.tolist()))
        self.logprobs.append(entry(token, logprobs[token].item()) | {"top_logprobs": others})

    @abstractmethod
    def source(self) -> Tensor | None:
        """What an encoder reads for the present passage."""

    @abstractmethod
    def restrict(self, logits: Tensor) -> None:
        """Changes the next token's logits in place, before it is drawn."""

    @abstractmethod
    def advance(self, token: int) -> None:
        """Spells the token that was just added, and sees whether that is the end."""

    @abstractmethod
    def answer(self) -> Columns: ...
