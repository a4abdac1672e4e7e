"""`--param` values are read as the types that the task gives them."""

import pytest

from graphmill.bulk.params import read_params
from graphmill_models.errors import InvalidInput
from graphmill_models.items.params import PARAMS, EmbeddingParams
from graphmill_models.items.recipes import Recipe

RECIPE = Recipe("model", "main", "sentence-embedding")


class WithNames(EmbeddingParams, frozen=True, kw_only=True):
    names: list[str] = []


@pytest.fixture(autouse=True)
def with_a_list(monkeypatch):
    monkeypatch.setitem(PARAMS, RECIPE.task, WithNames)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (["dimensions=8", "normalize=true"], {"dimensions": 8, "normalize": True}),
        (["dimensions=None", "normalize=True"], {"dimensions": None, "normalize": True}),
        (["prompt=a=b, c: "], {"prompt": "a=b, c: "}),
        (["prompt=12"], {"prompt": "12"}),
        (["prompt="], {"prompt": ""}),
        (['prompt="a\\n"'], {"prompt": "a\n"}),
        (["names=art, world news,1"], {"names": ["art", "world news", "1"]}),
        (["names=art"], {"names": ["art"]}),
        (["names=a, b", "names=c"], {"names": ["a, b", "c"]}),
        (['names=["a, b"]'], {"names": ["a, b"]}),
    ],
)
def test_a_value_takes_the_type_of_its_param(given, expected):
    assert read_params(RECIPE, given) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["dimensions"], "KEY=VALUE"),
        (["top_k=1"], "unknown param 'top_k'"),
        (["dimensions=many"], "dimensions"),
        (["prompt=a", "prompt=b"], "given 2 times"),
        (["names=[a,b]"], "names"),
    ],
)
def test_a_wrong_param_is_refused_by_name(given, message):
    with pytest.raises(InvalidInput, match=message):
        read_params(RECIPE, given)
