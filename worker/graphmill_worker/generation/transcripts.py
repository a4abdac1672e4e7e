"""A recording's transcript, by Whisper's own method for long ones.

The model hears 30 seconds at a time, and writes a timestamp before and after each segment. A
segment that the window cut short is dropped, and the next window begins where it did. So no word is
split, and text can be shown only at the end of each window.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from graphmill_models.api.protocol import Work
from graphmill_models.codecs.codec import Columns
from graphmill_models.codecs.recordings import FRAME_SECONDS, WINDOW_FRAMES
from graphmill_models.codecs.tasks.generation import SpeechCodec
from graphmill_models.errors import InvalidGraph
from graphmill_models.items.params import TranscriptionParams
from graphmill_worker.generation.sampling import Sampling
from graphmill_worker.generation.sequences import Sequence

_FRAMES_PER_TIMESTAMP = 2


class Transcript(Sequence):
    def __init__(
        self, work: Work, codec: SpeechCodec, file: bytes, params: TranscriptionParams
    ) -> None:
        super().__init__(work, codec)
        if (speech := codec.recipe.speech) is None or self.settings.start_token is None:
            raise InvalidGraph("the recipe of this speech model lacks its special tokens")
        self._speech, self._params, self._longest = speech, params, codec.recipe.max_length
        self._recording = codec.recording(file)
        self._is_timed = params.timestamps or self._recording.frames > WINDOW_FRAMES
        self._first_timestamp = speech.no_timestamps + 1
        self._start, self._was_cut = 0, False
        """The window's first frame, and whether any window's text was too long for the model."""
        self._kept: list[int] = []
        self._segments: list[dict[str, Any]] = []
        self._prompt: list[int] = []
        """Each window's. Empty until the language is known."""
        self.context, self.prompt_tokens = [self.settings.start_token], 0
        self.sampling = Sampling()
        language = params.language or speech.language
        if speech.languages and language:
            self.context.append(speech.languages[language.lower()])
        if language or not speech.languages:
            self._complete_prompt()

    def source(self) -> Tensor:
        return torch.from_numpy(self._recording.window(self._start))

    def restrict(self, logits: Tensor) -> None:
        if not self._prompt:
            is_language = torch.zeros_like(logits, dtype=torch.bool)
            is_language[list(self._speech.languages.values())] = True
            logits.masked_fill_(~is_language, -torch.inf)
            return
        written = self.context[len(self._prompt) :]
        self.suppress(logits, is_first=not written)
        if self._is_timed:
            self._keep_time(logits, written)

    def advance(self, token: int) -> None:
        if not self._prompt:
            self._complete_prompt()
        elif token in self.settings.end_tokens:
            self._end_window(self.context[len(self._prompt) : -1], is_whole=True)
        elif len(self.context) >= self._longest:
            self._end_window(self.context[len(self._prompt) :], is_whole=False)

    def answer(self) -> Columns:
        names = (n for n, token in self._speech.languages.items() if token == self._prompt[1])
        return {
            "text": self.text,
            "language": next(names, "en"),
            "seconds": round(self._recording.seconds, 2),
            **({"segments": self._segments} if self._params.timestamps else {}),
            "tokens": self._kept,
            "finish_reason": self.finish_reason,
            "usage": self.usage(),
        }

    def _complete_prompt(self) -> None:
        speech = self._speech
        self.context += [speech.tasks[self._params.task or speech.task]] if speech.languages else []
        self.context += [] if self._is_timed else [speech.no_timestamps]
        self._prompt, self.prompt_tokens = self.context.copy(), len(self.context)
        self.sampling = Sampling(self.seed(self._params.seed), self._params.temperature)

    def _keep_time(self, logits: Tensor, written: list[int]) -> None:
        """A segment is a timestamp, some text and a later timestamp. The next starts no earlier."""
        first, never = self._first_timestamp, -torch.inf
        logits[self._speech.no_timestamps] = never
        timestamps = [token for token in written if token >= first]
        if not written:
            logits[:first] = never
            if (latest := self._speech.latest_first_timestamp) is not None:
                logits[first + latest + 1 :] = never
        elif written[-1] < first:
            logits[first : timestamps[-1] + 1] = never
        elif len(timestamps) % 2:  # A segment has just begun.
            logits[first:] = never
        else:
            logits[: self.settings.end_tokens[0]] = never
            logits[first : timestamps[-1]] = never
        # A timestamp's chance is spread over many tokens, so they compete with the text as one.
        logits[:first].masked_fill_(logits[first:].logsumexp(0) > logits[:first].max(), never)

    def _end_window(self, written: list[int], is_whole: bool) -> None:
        frames = min(WINDOW_FRAMES, self._recording.frames - self._start)
        is_time = [token >= self._first_timestamp for token in written]
        starts = [at + 1 for at, pair in enumerate(pairwise(is_time)) if all(pair)]
        if starts and is_time[-2:] != [False, True]:
            # The last segment is unfinished, so it will be heard again.
            frames = self._frame(written[starts[-1] - 1]) or frames
            written, starts = written[: starts[-1] + 1], starts[:-1]
        else:
            self._was_cut |= not is_whole
        for begin, end in pairwise([0, *starts, len(written)]):
            self._add_segment(written[begin:end], frames)
        self._kept += written
        self._start += frames
        self.context = self._prompt.copy()
        if self._start >= self._recording.frames:
            self.finish_reason = "length" if self._was_cut else "stop"

    def _add_segment(self, tokens: list[int], frames: int) -> None:
        text = self._spell([token for token in tokens if token < self._first_timestamp])
        self.text += text if self.text else text.lstrip()
        times = [self._frame(token) for token in tokens if token >= self._first_timestamp]
        if text:
            start, end = (
                round(min((self._start + frame) * FRAME_SECONDS, self._recording.seconds), 2)
                for frame in (times[0] if times else 0, times[1] if len(times) > 1 else frames)
            )
            self._segments.append({"start": start, "end": end, "text": text.strip()})

    def _frame(self, timestamp: int) -> int:
        return (timestamp - self._first_timestamp) * _FRAMES_PER_TIMESTAMP
