"""The job option `params`: each task's settings, checked against the model's recipe."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from graphmill_models.errors import InvalidInput
from graphmill_models.items.recipes import Recipe, Task
from graphmill_models.options import Count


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
        if self.dimensions and 0 < recipe.width < self.dimensions:
            raise InvalidInput(
                f"dimensions is at most the model's {recipe.width}; got {self.dimensions}"
            )


Threshold = Annotated[float, Meta(ge=-1e30, le=1e30)]


class LabelParams(Params, frozen=True, kw_only=True):
    top_k: Count | UnsetType | None = UNSET
    """None lists every label, as in transformers."""
    threshold: Threshold | None = None


class TextLabelParams(TextParams, frozen=True, kw_only=True):
    top_k: Count | UnsetType | None = UNSET
    threshold: Threshold | None = None


PARAMS: dict[Task, type[Params]] = {
    "text-classification": TextLabelParams,
    "token-classification": TextParams,
    "sentence-embedding": EmbeddingParams,
    "reranking": PromptParams,
    "image-classification": LabelParams,
}


def parse_params(recipe: Recipe, given: Mapping[str, Any] | None) -> Params:
    kind = PARAMS[recipe.task]
    if not given:
        return kind()
    for name in given.keys() - kind.__struct_fields__:
        raise InvalidInput(
            f"unknown param {name!r}; a {recipe.task} model takes "
            + ", ".join(kind.__struct_fields__)
        )
    try:
        params = msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"bad param: {error}") from None
    params.check(recipe)
    return params
