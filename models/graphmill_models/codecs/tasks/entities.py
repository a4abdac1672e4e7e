"""Joins labelled tokens into entities, as transformers' "simple" aggregation does."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any, NamedTuple

from graphmill_models.arrays import Array
from graphmill_models.codecs.codec import Columns, Outputs, Prepared, rows_of
from graphmill_models.codecs.texts import unknown_token
from graphmill_models.codecs.windows import WindowCodec
from graphmill_models.items.params import WindowParams
from graphmill_models.items.recipes import NO_OFFSET

OUTSIDE = "O"


class Token(NamedTuple):
    id: int
    start: int
    end: int
    label: str
    score: float

    @property
    def kind(self) -> str:
        return self.label[2:] if self.label.startswith(("B-", "I-")) else self.label

    def continues(self, previous: "Token") -> bool:
        return self.kind == previous.kind and not self.label.startswith("B-")


class Entity(NamedTuple):
    tokens: list[Token]
    group: str
    score: float
    start: int
    end: int

    @classmethod
    def of(cls, run: list[Token]) -> "Entity":
        group, score = run[0].label.split("-", 1)[-1], fmean(token.score for token in run)
        return cls(run, group, score, run[0].start, run[-1].end)


class EntityCodec(WindowCodec[WindowParams]):
    columns = ("entities",)
    takes_pairs = False
    always_pads = True

    def to_inputs(self, item: Any, params: WindowParams) -> Prepared:
        if params.stride is None:
            return super().to_inputs(item, params)
        return self.stack(self.windows(self.texts(item, params)[0], params), truncated=False)

    def to_columns(self, outputs: Outputs, item: Any, params: WindowParams) -> Columns:
        """Given the text as `item`, a word that the tokenizer lacks is spelled as it was there."""
        tokens = rows_of(outputs, "tokens", 1 if params.stride is None else None)
        windows = zip(tokens, self.scores(rows_of(outputs, "logits", len(tokens))), strict=True)
        entities = [entity for window in windows for entity in _group(*window, self.recipe.labels)]
        if len(tokens) > 1:
            entities = _without_overlaps(entities)
        return {"entities": [self._spelled(entity, item) for entity in entities]}

    def client_params(self, given: Mapping[str, Any] | None) -> Mapping[str, Any]:
        """Programs count on one row from `encode`, so it makes windows only if asked."""
        return {"stride": None, **(given or {})}

    def _spelled(self, entity: Entity, text: str | None) -> Columns:
        tokenizer, spellings = self.tokenizer, []
        unknown = self.recipe.unknown_token or unknown_token(tokenizer)
        for token in entity.tokens:
            spelling = tokenizer.id_to_token(token.id) or unknown
            if spelling == unknown and text is not None:
                spelling = text[token.start : token.end]
            spellings.append(spelling)
        word = tokenizer.decoder.decode(spellings) if tokenizer.decoder else " ".join(spellings)
        places = {"start": entity.start, "end": entity.end}
        return {"entity_group": entity.group, "score": entity.score, "word": word, **places}


def _group(tokens: Array, scores: Array, labels: list[str]) -> list[Entity]:
    """`tokens` has a row of id, start and end for each row of `scores`."""
    runs: list[list[Token]] = []
    best = zip(tokens.tolist(), scores.argmax(1).tolist(), scores.max(1).tolist(), strict=True)
    for (index, start, end), label, score in best:
        if start == NO_OFFSET:
            continue
        token = Token(index, start, end, labels[label], score)
        if runs and token.continues(runs[-1][-1]):
            runs[-1].append(token)
        else:
            runs.append([token])
    return [entity for entity in map(Entity.of, runs) if entity.group != OUTSIDE]


def _without_overlaps(entities: list[Entity]) -> list[Entity]:
    """Where windows disagree the longer entity wins, since an edge may have cut the other."""
    kept: list[Entity] = []
    for entity in sorted(entities, key=lambda entity: entity.start):
        if kept and entity.start < kept[-1].end:
            kept[-1] = max(kept[-1], entity, key=lambda e: (e.end - e.start, e.score))
        else:
            kept.append(entity)
    return kept
