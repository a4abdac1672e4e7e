"""Finds the span of a context that answers a question, as transformers 4's pipeline did."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from graphmill_models.arrays import Array
from graphmill_models.codecs.codec import Columns, Outputs, Prepared, rows_of, softmax
from graphmill_models.codecs.texts import MOST_CHARACTERS
from graphmill_models.codecs.windows import WindowCodec
from graphmill_models.errors import InvalidInput
from graphmill_models.items.params import QuestionParams
from graphmill_models.items.recipes import NO_OFFSET

if TYPE_CHECKING:
    from tokenizers import Encoding

_MOST_SPAN_CHARACTERS = 16 * MOST_CHARACTERS


class QuestionCodec(WindowCodec[QuestionParams]):
    """Only the context's tokens have `offsets`, which the graph gives back beside its scores."""

    columns = ("answer", "score", "start", "end")
    parts = ("question", "context")

    def to_inputs(self, item: Any, params: QuestionParams) -> Prepared:
        question, context = _texts(item)
        part = context
        if params.stride is None:
            part = self.trimmed(context, params.limit(self.recipe))
        windows = self.windows(part, params, question)
        truncated = params.stride is None and (len(windows) > 1 or part != context)
        windows = windows[:1] if truncated else windows
        prepared = self.stack(windows, truncated)
        skipped = (len(context) - len(part)) * self.keeps_end
        for offsets, window in zip(prepared.inputs["offsets"], windows, strict=True):
            offsets[: len(window)] = _places(window, params.align_to_words, skipped)
        return prepared

    def to_columns(self, outputs: Outputs, item: Any, params: QuestionParams) -> Columns:
        """Spans that read the same, in any window and any case, are one answer with their sum."""
        if item is None:
            raise InvalidInput("an answer is cut from its context, so decode needs the item too")
        context, tokens = _texts(item)[1], rows_of(outputs, "tokens", None)
        answers: dict[str, Columns] = {}
        no_answer, read = 1.0, 0
        for window, logits in zip(tokens, rows_of(outputs, "logits", len(tokens)), strict=True):
            ids, starts, ends = window.T
            in_context = starts != NO_OFFSET
            counted = in_context | (ids == self.recipe.no_answer_token)
            opens, closes = softmax(np.where(counted, logits.T, -np.inf))
            no_answer = min(no_answer, float(opens[0] * closes[0]))
            for first, last, score in _best_spans(opens, closes, in_context, params):
                start, end = int(starts[first]), int(ends[last])
                if (read := read + end - start) > _MOST_SPAN_CHARACTERS:
                    raise InvalidInput("the likely answers are too long; remove the text's filler")
                text = context[start:end]
                answers.setdefault(text.lower(), _answer(text, 0.0, start, end))["score"] += score
        found = [*answers.values()]
        if params.handle_impossible_answer:
            found.append(_answer("", no_answer, 0, 0))
        found.sort(key=lambda answer: -answer["score"])
        return found[0] | ({"answers": found[: params.top_k]} if params.top_k else {})


def _texts(item: Any) -> tuple[str, str]:
    if isinstance(item, Mapping) and item.keys() == {"question", "context"}:
        item = item["question"], item["context"]
    match item:
        case [str(question), str(context)] if question and context:
            return question, context
    raise InvalidInput(
        'expected {"question": TEXT, "context": TEXT} or a pair of them, with neither empty; '
        f"got {item!r:.80}"
    )


def _places(window: "Encoding", whole_words: bool, skipped: int) -> Array:
    """Where an answer starts if it starts at each token, and where it ends if it ends there."""
    places = np.array(window.offsets) + skipped
    in_context = np.array([sequence == 1 for sequence in window.sequence_ids])
    if whole_words:
        words, own = np.array(window.word_ids)[in_context].astype(np.int64), places[in_context]
        starts = own[np.searchsorted(words, words, "left"), 0]
        ends = own[np.searchsorted(words, words, "right") - 1, 1]
        places[in_context] = np.stack([starts, ends], 1)
    return np.where(in_context[:, None], places, NO_OFFSET)


def _best_spans(
    opens: Array, closes: Array, in_context: Array, params: QuestionParams
) -> Iterator[tuple[int, int, float]]:
    """A window's first token, last token and score for each of its likeliest spans."""
    # Several spans may grow to the same words, so the pipeline takes this many more.
    count = 2 * (params.top_k or 1) + 10 if params.align_to_words else params.top_k or 1
    longest = params.max_answer_len

    def following(values: Array) -> Array:
        return sliding_window_view(np.pad(values, (0, longest - 1)), longest)

    allowed = np.flatnonzero(in_context[:, None] & following(in_context))
    scores = (opens[:, None] * following(closes)).ravel()[allowed]
    best = np.argpartition(-scores, min(count, len(scores)) - 1)[:count]
    for index in best[np.argsort(-scores[best], kind="stable")]:
        first, further = divmod(int(allowed[index]), longest)
        yield first, first + further, float(scores[index])


def _answer(text: str, score: float, start: int, end: int) -> Columns:
    return {"answer": text, "score": score, "start": start, "end": end}
