"""The job option `params`: each task's settings, checked against the model's recipe."""

from collections.abc import Mapping
from string import Formatter
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from graphmill_models import limits
from graphmill_models.errors import InvalidInput
from graphmill_models.items.recipes import Recipe, Task
from graphmill_models.options import Count, Seed

USUAL_STRIDE = 128
QUESTION_WINDOW = 384
"""The tokens that models for questions are trained on, and that their pipeline reads at once."""
USUAL_TEMPLATE = "This example is {}."


class Params(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    def check(self, recipe: Recipe) -> None:
        """Refuses what the fields' types allow, but this model does not."""


class TextParams(Params, frozen=True, kw_only=True):
    max_length: Count | None = None
    """The most tokens that are read, special ones included."""

    def check(self, recipe: Recipe) -> None:
        if self.max_length and self.max_length > recipe.max_length:
            raise InvalidInput(
                f"max_length is at most the model's {recipe.max_length}; got {self.max_length}"
            )

    def prefix(self, recipe: Recipe) -> str:
        return recipe.prompt

    def limit(self, recipe: Recipe) -> int:
        """The most tokens in a row."""
        return self.max_length or recipe.max_length

    def rows(self, recipe: Recipe, tokens: int) -> int:
        """About how many rows an item of so many tokens makes."""
        return 1


class WindowParams(TextParams, frozen=True, kw_only=True):
    """A text that is longer than `max_length` is read in windows of that length."""

    stride: Annotated[int, Meta(ge=0)] | UnsetType | None = UNSET
    """The tokens that a window shares with the next, as in transformers. None reads one window."""

    def check(self, recipe: Recipe) -> None:
        super().check(recipe)
        if self.overlap(recipe) >= self.limit(recipe):
            raise InvalidInput(
                "stride counts the tokens that two windows share, so it must be less than the "
                f"max_length of {self.limit(recipe)}; got {self.stride}"
            )

    def overlap(self, recipe: Recipe) -> int:
        if self.stride is UNSET:
            return min(self.limit(recipe) // 2, USUAL_STRIDE)
        return self.stride or 0

    def rows(self, recipe: Recipe, tokens: int) -> int:
        if self.stride is None:
            return 1
        return window_count(tokens, self.limit(recipe), self.overlap(recipe))


def window_count(tokens: int, room: int, overlap: int) -> int:
    return 1 + max(0, -((room - tokens) // (room - overlap)))


class QuestionParams(WindowParams, frozen=True, kw_only=True):
    top_k: Annotated[int, Meta(ge=1, le=100)] | None = None
    max_answer_len: Annotated[int, Meta(ge=1, le=512)] = 15
    """In tokens."""
    handle_impossible_answer: bool = False
    align_to_words: bool = True

    def limit(self, recipe: Recipe) -> int:
        return self.max_length or min(recipe.max_length, QUESTION_WINDOW)


class PromptParams(TextParams, frozen=True, kw_only=True):
    prompt: str | None = None
    prompt_name: str | None = None

    def check(self, recipe: Recipe) -> None:
        super().check(recipe)
        if self.prompt is not None and self.prompt_name is not None:
            raise InvalidInput("give prompt or prompt_name; got both")
        if self.prompt_name is not None and self.prompt_name not in recipe.prompts:
            saved = ", ".join(map(repr, recipe.prompts)) or "none"
            raise InvalidInput(
                f"the model has no prompt named {self.prompt_name!r}; it saved {saved}. "
                'Give the text itself, as in {"prompt": "query: "}'
            )
        if recipe.skips_prompt and self.prefix(recipe) != recipe.prompt:
            raise InvalidInput(
                "this model leaves its prompt out of its pooling (include_prompt), so its graph "
                f"takes only the default prompt, {recipe.prompt!r}"
            )

    def prefix(self, recipe: Recipe) -> str:
        if self.prompt_name is not None:
            return recipe.prompts[self.prompt_name]
        return recipe.prompt if self.prompt is None else self.prompt


class EmbeddingParams(PromptParams, frozen=True, kw_only=True):
    dimensions: Count | None = None
    normalize: bool = False
    """Scales the vector to length 1, after `dimensions` has cut it."""

    def check(self, recipe: Recipe) -> None:
        super().check(recipe)
        _check_dimensions(recipe, self.dimensions)


class ImageEmbeddingParams(Params, frozen=True, kw_only=True):
    dimensions: Count | None = None
    normalize: bool = False

    def check(self, recipe: Recipe) -> None:
        _check_dimensions(recipe, self.dimensions)


def _check_dimensions(recipe: Recipe, dimensions: int | None) -> None:
    if dimensions and 0 < recipe.width < dimensions:
        raise InvalidInput(f"dimensions is at most the model's {recipe.width}; got {dimensions}")


class RerankingParams(PromptParams, frozen=True, kw_only=True):
    """The fields here are for a query with a list of documents."""

    top_k: Count | None = None
    return_documents: bool = False

    def rows(self, recipe: Recipe, tokens: int) -> int:
        """Unopened, a list looks like one long pair. The list costs more, so it is assumed."""
        return window_count(tokens, self.limit(recipe), 0)


Threshold = Annotated[float, Meta(ge=-1e30, le=1e30)]


class LabelParams(Params, frozen=True, kw_only=True):
    top_k: Count | UnsetType | None = UNSET
    """None lists every label, as in transformers."""
    threshold: Threshold | None = None


class TextLabelParams(TextParams, frozen=True, kw_only=True):
    top_k: Count | UnsetType | None = UNSET
    threshold: Threshold | None = None
    candidate_labels: list[str] | str | None = None
    """Asks an NLI model which of these a text is about. Commas divide a string."""
    hypothesis_template: str = USUAL_TEMPLATE
    multi_label: bool = False

    @property
    def candidates(self) -> list[str]:
        if isinstance(self.candidate_labels, str):
            return list(filter(None, map(str.strip, self.candidate_labels.split(","))))
        return self.candidate_labels or []

    def check(self, recipe: Recipe) -> None:
        super().check(recipe)
        if self.candidate_labels is None:
            if self.multi_label or self.hypothesis_template != USUAL_TEMPLATE:
                raise InvalidInput("multi_label and hypothesis_template need candidate_labels")
            return
        if recipe.entailment is None or len(recipe.labels) < 2:
            raise InvalidInput(
                "candidate_labels needs an NLI model, with 'entailment' among two or more labels; "
                f"this one has {recipe.labels!r:.100}"
            )
        if recipe.activation == "identity":
            raise InvalidInput("candidate_labels needs logits, which this model does not give")
        if not 0 < (count := len(self.candidates)) <= limits.ITEM_ROWS:
            raise InvalidInput(
                f"expected 1 to {limits.ITEM_ROWS:,} candidate_labels; got {count:,}"
            )
        self.around_label()

    def around_label(self) -> tuple[str, str]:
        """The template is never given to `format`, whose fields can reach into objects."""
        parts = [""]
        try:
            for text, field, style, conversion in Formatter().parse(self.hypothesis_template):
                parts[-1] += text
                if field not in (None, "", "0") or style or conversion:
                    raise ValueError
                parts += [""] * (field is not None)
            before, after = parts
        except ValueError:
            raise InvalidInput(
                "hypothesis_template needs one {} where the label goes, and any other brace "
                f"doubled; got {self.hypothesis_template!r:.100}"
            ) from None
        return before, after

    def rows(self, recipe: Recipe, tokens: int) -> int:
        return len(self.candidates) or 1


Temperature = Annotated[float, Meta(ge=0, le=100)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Stop = Annotated[str, Meta(min_length=1, max_length=256)]


class GenerationParams(Params, frozen=True, kw_only=True):
    """None stands for what the model's generation config says."""

    max_tokens: Count | None = None
    temperature: Temperature | None = None
    top_k: Annotated[int, Meta(ge=0, le=2**31 - 1)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    seed: Seed | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=16)] | None = None
    logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    """Asks for each token's log-probability, and for so many of the likeliest in its place."""
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    json_schema: dict[str, Any] | None = None

    def check(self, recipe: Recipe) -> None:
        if self.stop and self.json_schema is not None:
            raise InvalidInput("stop could cut the JSON short, so give it or json_schema; got both")


class TranscriptionParams(Params, frozen=True, kw_only=True):
    language: str | None = None
    """A code or a name, such as `de` or `german`. Without one, the model tells by ear."""
    task: Literal["transcribe", "translate"] | None = None
    timestamps: bool = False
    temperature: Temperature = 0.0
    seed: Seed | None = None

    def check(self, recipe: Recipe) -> None:
        known = recipe.speech.languages if recipe.speech else {}
        if not known and self.task == "translate":
            raise InvalidInput("this model knows only English, so it cannot translate")
        if self.language is not None and self.language.lower() not in (known or ("en", "english")):
            expected = "a code or a name, such as 'de' or 'german'" if known else "only English"
            raise InvalidInput(f"this model takes {expected}; got language {self.language!r:.40}")


PARAMS: dict[Task, type[Params]] = {
    "text-classification": TextLabelParams,
    "token-classification": WindowParams,
    "sentence-embedding": EmbeddingParams,
    "reranking": RerankingParams,
    "question-answering": QuestionParams,
    "image-classification": LabelParams,
    "image-embedding": ImageEmbeddingParams,
    "text-generation": GenerationParams,
    "speech-recognition": TranscriptionParams,
}


def parse_params(recipe: Recipe, given: Mapping[str, Any] | None) -> Params:
    kind = PARAMS[recipe.task]
    if not given:
        return kind()
    for name in given.keys() - kind.__struct_fields__:
        raise InvalidInput(
            f"unknown param {name!r}; this {recipe.task} model takes "
            + ", ".join(kind.__struct_fields__)
        )
    try:
        params = msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"bad param: {error}") from None
    params.check(recipe)
    return params
