"""An `nn.Module` and one example."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_map

from graphmill.convert import convert
from graphmill_models.errors import InvalidGraph, InvalidInput
from graphmill_models.graph import graphs
from tests.exported import Built, Function, assert_matches, flat_tensors


def shapes(converted):
    return [port.shape for port in converted.graph.signature.inputs]


def test_one_row_gives_every_axis_that_the_model_leaves_free():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    converted = convert(model, example=torch.randn(1, 1, 8, 8))
    assert shapes(converted) == [("input.shape[0]", 1, "input.shape[2]", "input.shape[3]")]
    converted.graph.signature.check_batchable()
    for shape in ((1, 1, 8, 8), (5, 1, 6, 11)):
        assert_matches(Built(converted), model, torch.randn(shape))


def test_one_token_gives_a_dynamic_batch_and_length():
    converted = convert(nn.Embedding(9, 2), example=np.array([[1]]))
    assert shapes(converted) == [("input.shape[0]", "input.shape[1]")]


def test_an_axis_that_broadcasts_stays_1():
    model = Function(lambda _, x, y: x * y)
    converted = convert(model, example=(torch.ones(1, 3), torch.ones(1, 1)))
    assert_matches(Built(converted), model, torch.randn(4, 5), torch.randn(4, 1))


def test_a_model_that_treats_one_row_apart_keeps_its_examples_path():
    model = Function(lambda _, x: x + 1 if x.shape[0] == 1 else x - 1)
    converted = convert(model, example=torch.ones(1, 2))
    assert shapes(converted) == [(1, "x.shape[1]")]
    assert_matches(Built(converted), model, torch.randn(1, 2))
    from_two_rows = Built(convert(model, example=torch.ones(2, 2)))
    assert_matches(from_two_rows, model, torch.randn(5, 2))
    with pytest.raises(InvalidInput, match="must be at least 2; got 1"):
        from_two_rows(torch.ones(1, 2))


def test_a_row_that_differs_only_beside_several_may_come_alone():
    def body(_, x, y):
        return x * (2 if y.shape[0] == 1 and x.shape[0] > 1 else 1) + y.sum()

    model, rows = Function(body), {0: Dim.AUTO}
    example = torch.ones(3, 2), torch.ones(3, 2)
    built = Built(convert(model, example=example, dynamic_shapes=(rows, rows)))
    assert_matches(built, model, torch.randn(1, 2), torch.randn(1, 2))
    with pytest.raises(InvalidInput):
        built(torch.ones(3, 2), torch.ones(1, 2))


def test_starred_keywords_are_dynamic_and_a_decoders_cache_is_off():
    class Model(nn.Module):
        def forward(self, use_cache=True, **extra):
            total = extra["shift"].sum() if extra["shift"].shape[0] % 2 else -extra["shift"]
            return (total, object()) if use_cache else total

    model = Model()
    built = Built(convert(model, example={"shift": torch.ones(3)}))
    assert built(torch.ones(5))[0].item() == 5
    assert "forward" not in vars(model)
    with pytest.raises(InvalidInput, match="shift"):
        built(torch.ones(4))


def test_a_mapping_is_put_in_the_order_of_forward_and_a_repeated_tensor_is_two_inputs():
    model, ones = Function(lambda _, x, y: x - y), torch.ones(2, 2)
    converted = convert(model, example={"y": ones, "x": ones})
    assert [port.name for port in converted.graph.signature.inputs] == ["x", "y"]
    assert_matches(Built(converted), model, torch.randn(3, 2), torch.randn(3, 2))


def test_a_mapping_is_one_argument_if_that_is_what_forward_takes():
    converted = convert(Function(lambda _, x: x["a"] + 1), example={"a": torch.ones(2)})
    assert [port.name for port in converted.graph.signature.inputs] == ["x_a"]


def test_numpys_float64_becomes_the_models_dtype():
    converted = convert(nn.Linear(4, 2), example=np.ones((4, 2)).T)
    assert str(converted.graph.signature.inputs[0]) == "float32[input.shape[0], 4]"


def test_dynamic_shapes_override_even_from_one_row():
    given = ({0: Dim("rows", max=8)},)
    converted = convert(nn.ReLU(), example=torch.ones(1, 4), dynamic_shapes=given)
    assert shapes(converted) == [("input.shape[0]", 4)]
    assert converted.graph.signature.largest_batch == 8


@pytest.mark.parametrize("training", [True, False])
def test_the_module_and_the_random_state_are_left_as_they_were(training):
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout()).train(training)
    example, state = torch.randn(1, 2, 4), copy.deepcopy(model.state_dict())
    random_state = torch.get_rng_state()
    graph = convert(model, example=example).graph
    assert graph.signature.inputs[0].shape[0] == "input.shape[0]"
    assert model.training == graphs.is_random(graph) == training
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    ("model", "example", "message"),
    [
        (nn.ReLU(), None, "needs example="),
        (nn.LazyLinear(2), torch.ones(2), "Run the module once"),
        (nn.ReLU(), (torch.ones(2), torch.ones(2)), r"ReLU.forward, which takes \['input'\]"),
        (nn.ReLU(), np.array(["text"]), "expected numbers"),
        (Function(lambda _, x: x if x.sum() > 0 else -x), torch.ones(2), "torch.cond"),
        ("model.pt2", torch.ones(2), "only to an nn.Module"),
        (nn.Linear(2, 2).state_dict(), None, "a model is an ExportedProgram"),
    ],
)
def test_a_model_and_example_that_do_not_fit_are_refused(model, example, message):
    with pytest.raises(InvalidGraph, match=message):
        convert(model, example=example)


@pytest.mark.parametrize("given_state", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 5, 2, batch_first=True, dropout=0.5, bidirectional=True),
        lambda: nn.LSTM(4, 5, proj_size=2),
        lambda: nn.GRU(4, 5, 2, bias=False, bidirectional=True),
        lambda: nn.RNN(4, 5, nonlinearity="relu", batch_first=True),
    ],
)
def test_a_recurrent_layer_takes_any_length_and_has_pytorchs_gradients(make, given_state):
    rnn = make()

    def arguments(*shape):
        x = torch.randn(*shape, 4)
        return (x, tree_map(torch.Tensor.detach, rnn(x)[1])) if given_state else (x,)

    built = Built(convert(rnn, example=arguments(3, 6)))
    for shape in ((2, 9), (1, 1), (7, 1), (1, 4)):
        assert_matches(built, rnn, *arguments(*shape))
    inputs, weights = arguments(5, 8), [v.requires_grad_() for v in built.variables.values()]
    torch.manual_seed(0)
    got = torch.autograd.grad(built(*flat_tensors(inputs))[0].sum(), weights)
    torch.manual_seed(0)
    torch.testing.assert_close(got, torch.autograd.grad(rnn(*inputs)[0].sum(), [*rnn.parameters()]))


def test_a_peft_decoder_exports_as_it_comes():
    import peft
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    config = transformers.LlamaConfig(num_hidden_layers=1, **sizes)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.1, init_lora_weights=False)
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config), lora).train()
    ids = torch.randint(9, (2, 5))
    converted = convert(model, example={"input_ids": ids, "labels": ids})
    assert (converted.warnings, converted.wrong_gradients) == ([], [])
    assert model.config.use_cache
    ids = torch.randint(9, (3, 7))
    torch.manual_seed(0)
    loss, _ = Built(converted)(ids, ids)
    torch.manual_seed(0)
    torch.testing.assert_close(loss, model(input_ids=ids, labels=ids).loss)


@pytest.mark.parametrize(
    ("function", "refused", "taken"),
    [
        (lambda x: x.sum(1) if x.shape[1] > 1 else -x[:, 0], (3, 1), (1, 2)),
        (lambda x: x[:, :2].sum(1) / x[:, :2].shape[1], (3, 1), (1, 3)),
        (lambda x: x + 1 if x.numel() == 1 else x, (1, 1), (1, 2)),
        (
            lambda x: nn.functional.batch_norm(x.sum(1, True), None, None, training=True),
            (1, 4),
            (2, 1),
        ),
    ],
)
def test_a_size_of_1_is_refused_only_where_the_module_treats_it_apart(function, refused, taken):
    model = Function(lambda _, x: function(x))
    built = Built(convert(model, example=torch.randn(3, 4)))
    assert_matches(built, model, torch.randn(taken))
    with pytest.raises(InvalidInput):
        built(torch.randn(refused))


def test_a_module_made_and_added_in_inference_mode_is_taken():
    with torch.inference_mode():
        model = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2)).eval()
        assert_matches(Built(convert(model, example=torch.ones(2, 4))), model, torch.randn(3, 4))
