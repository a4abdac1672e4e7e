import pytest
import torch

from graphmill.convert import convert
from graphmill_models.errors import InvalidInput
from graphmill_models.graph import graphs
from graphmill_worker.graphs.modules import written_variables
from tests import pretrained
from tests.exported import Built, assert_matches

pytestmark = pytest.mark.slow


def served(program):
    built = Built(convert(program))
    assert [port.name for port in built.graph.signature.outputs] == ["logits"]
    assert not written_variables(built.graph)
    assert not graphs.is_random(built.graph)
    built.graph.signature.check_batchable()
    return built


def test_resnet_50_matches_pytorch_in_either_layout():
    built = served(pretrained.resnet_program())
    for rows in (1, 2):
        assert_matches(built, pretrained.resnet(), **pretrained.images(rows))
    weights = graphs.convolution_weights(built.graph)
    assert (len(built.variables), len(weights)) == (320, 53)
    for name in weights:
        built.variables[name] = built.variables[name].to(memory_format=torch.channels_last)
    assert_matches(built, pretrained.resnet(), **pretrained.images(1))


def test_distilbert_matches_pytorch_at_any_batch_and_length():
    built = served(pretrained.distilbert_program())
    for rows, length in ((1, 1), (1, 9), (3, 17)):
        assert_matches(built, pretrained.distilbert(), **pretrained.tokens(rows, length))
    assert graphs.dropout_is_off(built.graph)
    with pytest.raises(InvalidInput, match="at most 512; got 513"):
        built(*pretrained.tokens(1, 513).values())


def test_distilgpt2_matches_pytorch_with_its_embedding_held_once():
    built = served(pretrained.distilgpt2_program())
    for rows, length in ((1, 1), (1, 9), (3, 6)):
        assert_matches(built, pretrained.distilgpt2(), **pretrained.tokens(rows, length))
    tied = {
        variable.name: variable.aliases for variable in built.graph.variables if variable.aliases
    }
    assert tied == {"transformer.wte.weight": ("lm_head.weight",)}
