"""A lower precision speeds up a model's products, and keeps exact what the model keeps exact."""

import pytest
import torch
from torch import nn

from graphmill.convert import convert
from graphmill_models.graph import precision
from tests.exported import Built, Function

LOWER = [torch.bfloat16, torch.float16]
X = torch.randn(3, 5, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def llama():
    """Its weights are large enough for attention to be sharp, so that positions matter."""
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "vocab_size": 50}
    config = transformers.LlamaConfig(num_hidden_layers=1, initializer_range=0.4, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    return model, convert(model, example={"input_ids": torch.randint(50, (2, 8))})


@pytest.mark.parametrize("lower", LOWER)
def test_late_positions_are_as_accurate_as_early_ones(llama, lower):
    model, converted = llama
    ids = torch.randint(50, (1, 3000), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        exact, (got,) = model(ids).logits[0], Built(converted, lower)(ids)
    errors = (got[0] - exact).abs().mean(1) / exact.abs().mean()
    assert 0 < errors[:256].mean() < 0.03
    assert errors[2048:].mean() < 0.03
    assert (got[0].argmax(1) == exact.argmax(1))[2048:].float().mean() > 0.9


def test_weights_are_held_lowered_but_not_norms_or_frequencies(llama):
    graph = llama[1].graph
    kept = {variable.name for variable in graph.variables} - precision.plan(graph).variables
    assert "model.rotary_emb.inv_freq" in kept
    assert {name for name in kept if "inv_freq" not in name and "constant" not in name} == {
        "model.norm.weight",
        "model.layers.0.input_layernorm.weight",
        "model.layers.0.post_attention_layernorm.weight",
    }


def without_autocast(m, x):
    with torch.autocast("cuda", enabled=False):
        return m.fc(x)


def attends(m, x):
    distance = (torch.arange(x.shape[1]) - torch.arange(x.shape[1])[:, None]) + 1000.0
    return nn.functional.scaled_dot_product_attention(x, x, x, distance)


EXACT = {
    "own casts": lambda m, x: nn.functional.linear(x.float(), m.fc.weight.float()),
    "casts through a view": lambda m, x: (x.float() * 2) @ x.to(torch.float32).mT,
    "autocast off": without_autocast,
    "buffer": lambda m, x: (x * 1000) @ m.frequencies[:, None],
    "positions": lambda m, x: m.fc(torch.arange(1000, 1004).type_as(x).expand_as(x)),
    "counted positions": lambda m, x: m.fc((x > 0).cumsum(2) + 1000.0),
    "bias by position": attends,
    "no product": lambda m, x: (x * 1000).sin().softmax(2) * m.fc.bias,
}


def build(function, lower):
    torch.manual_seed(0)
    layers = {"fc": nn.Linear(4, 4), "rnn": nn.LSTM(4, 4), "conv": nn.Conv1d(5, 2, 2)}
    layers["attention"] = nn.MultiheadAttention(4, 2)
    model = Function(function, {"frequencies": torch.rand(4)}, **layers)
    return model, Built(convert(torch.export.export(model, (X,))), lower)


@pytest.mark.parametrize("lower", LOWER)
@pytest.mark.parametrize("name", EXACT)
def test_what_a_model_keeps_exact_has_the_same_bits(name, lower):
    model, built = build(EXACT[name], lower)
    assert torch.equal(built(X)[0], model(X))


LOWERED = {
    "after a cast": (lambda m, x: m.fc(x.float()), "fc.weight"),
    "through a view": (lambda m, x: x @ m.fc.weight.t(), "fc.weight"),
    "recurrent": (lambda m, x: m.rnn(x)[0], "rnn.weight_hh_l0"),
    "convolution": (lambda m, x: m.conv(x).relu_(), "conv.bias"),
    "attention": (lambda m, x: m.attention(x, x * 2, x + 1)[0], "attention.in_proj_weight"),
    "read elsewhere too": (lambda m, x: m.fc(x) * m.fc.weight[0], "fc.bias"),
    "in a branch": (lambda m, x: torch.cond(x.sum() < 99, m.fc, torch.cos, (x,)), None),
}


@pytest.mark.parametrize("name", LOWERED)
def test_any_other_product_is_lowered_and_gives_float32(name):
    function, held = LOWERED[name]
    model, built = build(function, torch.bfloat16)
    with torch.no_grad():
        (got,), exact = built(X), model(X)
    torch.testing.assert_close(got, exact, rtol=0.03, atol=0.03)
    assert not torch.equal(got, exact)
    assert held is None or built.variables[held].dtype == torch.bfloat16


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_a_model_of_another_dtype_is_left_as_it_is(dtype):
    model, x = nn.Linear(4, 2).to(dtype), X.to(dtype)
    assert torch.equal(Built(convert(model, example=x), torch.bfloat16)(x)[0], model(x))
