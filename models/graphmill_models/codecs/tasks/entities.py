"""Joins labelled tokens into entities, as transformers' "simple" aggregation does."""

from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

from graphmill_models.arrays import Array
from graphmill_models.codecs.codec import Columns, Outputs, only_row
from graphmill_models.codecs.texts import TextCodec, unknown_token
from graphmill_models.items.params import TextParams
from graphmill_models.items.recipes import NO_OFFSET, Recipe

if TYPE_CHECKING:
    from tokenizers import Tokenizer

OUTSIDE = "O"


class EntityCodec(TextCodec[TextParams]):
    columns = ("entities",)
    takes_pairs = False

    def to_columns(self, outputs: Outputs, item: Any, params: TextParams) -> Columns:
        """Given the text as `item`, a word that the tokenizer lacks is spelled as it was there."""
        tokens, scores = only_row(outputs, "tokens"), self.scores(only_row(outputs, "logits"))
        return {"entities": group_entities(tokens, scores, self.recipe, self.tokenizer, item)}


class Token(NamedTuple):
    spelling: str
    start: int
    end: int
    label: str
    score: float

    @property
    def kind(self) -> str:
        return self.label[2:] if self.label.startswith(("B-", "I-")) else self.label

    def continues(self, previous: "Token") -> bool:
        return self.kind == previous.kind and not self.label.startswith("B-")


def group_entities(
    tokens: Array, scores: Array, recipe: Recipe, tokenizer: "Tokenizer", text: str | None
) -> list[dict[str, Any]]:
    """`tokens` has a row of id, start and end for each row of `scores`."""
    unknown = recipe.unknown_token or unknown_token(tokenizer)
    runs: list[list[Token]] = []
    for (index, start, end), row in zip(tokens.tolist(), scores, strict=True):
        if start == NO_OFFSET:
            continue
        spelling = tokenizer.id_to_token(index) or unknown
        if spelling == unknown and text is not None:
            spelling = text[start:end]
        token = Token(spelling, start, end, recipe.labels[row.argmax()], float(row.max()))
        if runs and token.continues(runs[-1][-1]):
            runs[-1].append(token)
        else:
            runs.append([token])
    entities = (_entity(run, tokenizer) for run in runs)
    return [entity for entity in entities if entity["entity_group"] != OUTSIDE]


def _entity(run: list[Token], tokenizer: "Tokenizer") -> dict[str, Any]:
    spellings = [token.spelling for token in run]
    return {
        "entity_group": run[0].label.split("-", 1)[-1],
        "score": fmean(token.score for token in run),
        "word": tokenizer.decoder.decode(spellings) if tokenizer.decoder else " ".join(spellings),
        "start": run[0].start,
        "end": run[-1].end,
    }
