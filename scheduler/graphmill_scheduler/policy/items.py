"""Checks a raw item against its graph's recipe, and guesses its size. It never opens one."""

from collections.abc import Mapping
from typing import Any

from graphmill_models import limits
from graphmill_models.errors import InvalidInput
from graphmill_models.items import forms
from graphmill_models.items.params import Params, TextParams, parse_params
from graphmill_models.items.recipes import Recipe
from graphmill_models.tensors import Tensor
from graphmill_scheduler.policy.definitions import Definition
from graphmill_scheduler.policy.inputs import JobSize

_BYTES_PER_TOKEN = 4
_SPECIAL_TOKENS = 2
_PIXEL_BYTES = 512 * limits.KIB
"""About what an image becomes, however small its file."""

_TAKES = {
    forms.TEXT: "text",
    forms.IMAGE: 'an image, which in JSON is {"image": BASE64} or {"blob": SHA256}',
    forms.AUDIO: 'a recording, which in JSON is {"audio": BASE64} or {"audio": {"blob": SHA256}}',
}


def recipe_for_items(definition: Definition | None) -> Recipe:
    """Says why not, if the graph takes no raw items."""
    if definition is None or (recipe := definition.upload.recipe) is None:
        raise InvalidInput("only an hf: graph takes raw items and params; this one takes tensors")
    if recipe.processor:
        raise InvalidInput(
            f"a worker cannot do what this model's {recipe.processor} does, so the graph takes no "
            "raw items. In Python, submit graph.encode(image)"
        )
    if not recipe.is_whole:
        raise InvalidInput(
            "this graph was added by Graphmill 0.1, which left its tokenizer or image settings on "
            "the client. Add the same model again, and it takes raw items"
        )
    if definition.training:
        raise InvalidInput("a graph with an optimizer takes tensors, and no raw items")
    return recipe


def check_params(definition: Definition | None, params: Mapping[str, Any] | None) -> Params | None:
    return parse_params(recipe_for_items(definition), params) if params else None


def check_tensors(definition: Definition | None, stamp: str | None) -> None:
    """`stamp` is on those that a client's `encode` made."""
    recipe = definition.upload.recipe if definition else None
    if recipe and recipe.generation:
        raise InvalidInput(f"this {recipe.task} model takes {_TAKES[recipe.form]}; got tensors")
    if recipe and stamp and recipe.encoding_stamp != stamp:
        raise InvalidInput(
            "these inputs were encoded with another tokenizer or other image settings than the "
            "graph has now. Encode the item again, or submit it raw"
        )


def measure(
    definition: Definition | None, form: str, inputs: Mapping[str, Any], params: Params | None
) -> JobSize:
    """Sized like the tensors that it will become, so that one speed serves both kinds of job."""
    recipe, item = recipe_for_items(definition), inputs[form]
    if form != recipe.form:
        raise InvalidInput(
            f"this {recipe.task} model takes {_TAKES[recipe.form]}; got {forms.NOUNS[form]}"
        )
    is_bytes = isinstance(item, Tensor) and item.dtype == "uint8" and len(item.shape) == 1
    if len(inputs) > 1 or not is_bytes:
        raise InvalidInput(f"{form!r} must be a job's only input, and a vector of uint8")
    [size] = item.shape
    forms.check_size(form, size)
    if recipe.generation:
        return JobSize(size=size)
    if not isinstance(params := params or parse_params(recipe, None), TextParams):
        return JobSize(size=max(size, _PIXEL_BYTES))
    tokens = size // _BYTES_PER_TOKEN + _SPECIAL_TOKENS
    rows = min(params.rows(recipe, tokens), limits.ITEM_ROWS)
    length = min(tokens, params.limit(recipe))
    return JobSize(
        rows, length * recipe.pads, size=max(size, 8 * rows * length * len(recipe.fills))
    )
