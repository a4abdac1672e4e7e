import pytest
import torch
from torch import nn

from graphmill.convert import convert
from graphmill_models.errors import JobFailed
from graphmill_models.jobs import Dump
from graphmill_worker.debug import dumps
from graphmill_worker.debug.inspections import Inspection
from graphmill_worker.devices.cpu import CpuDevice
from graphmill_worker.devices.events import EventManager
from tests import pretrained
from tests.exported import Built, Function
from tests.worker.hardware import make_events

INF, LOWEST = float("inf"), torch.finfo(torch.float32).min
BLOCK = "distilbert.transformer.layer"


def inspecting(dump=None, profile=False):
    device = CpuDevice()
    return Inspection(device, make_events(device), dump, profile)


def build(model, *inputs):
    return Built(convert(torch.export.export(model, inputs)))


def run(inspection, built, *inputs, **replaced):
    return inspection.run(built.module, *(built.variables | replaced).values(), *inputs)


@pytest.fixture(scope="module")
def distilbert():
    return Built(convert(pretrained.distilbert_program()))


@pytest.fixture(scope="module")
def tokens():
    tokens = pretrained.tokens(2, 8)
    assert not tokens["attention_mask"].all()
    return tokens


@pytest.mark.slow
def test_clean_distilbert_with_padding_raises_no_alarm(distilbert, tokens):
    got = run(inspecting(Dump(overflow=True, layers=())), distilbert, *tokens.values())
    assert torch.equal(got[0], distilbert(*tokens.values())[0])


@pytest.mark.slow
@pytest.mark.parametrize("poison", [float("nan"), INF])
def test_a_fault_planted_in_one_layer_of_distilbert_is_traced_there(distilbert, tokens, poison):
    layer = f"{BLOCK}.3.ffn.lin1"
    weight = distilbert.variables[f"{layer}.weight"].clone()
    weight[5, 7] = poison
    inspection = inspecting(Dump(overflow=True, layers=()))
    with pytest.raises(JobFailed, match=rf"node 'linear_\d+' .* in layer '{layer}' .* input_1"):
        run(inspection, distilbert, *tokens.values(), **{f"{layer}.weight": weight})
    assert {name.partition("/")[0] for name in inspection.dumped} == {layer}
    assert len(inspection.dumped) == 4


@pytest.mark.slow
def test_dumped_tensors_equal_those_from_forward_hooks(distilbert, tokens):
    model, seen = pretrained.distilbert(), {}
    layers = [f"{BLOCK}.0.attention.q_lin", f"{BLOCK}.5.output_layer_norm", "classifier"]
    hooks = [
        model.get_submodule(layer).register_forward_hook(
            lambda _, inputs, output, layer=layer: seen.update(
                {(layer, "input_0"): inputs[0], (layer, "output"): output}
            )
        )
        for layer in layers
    ]
    with torch.no_grad():
        model(**tokens)
    for hook in hooks:
        hook.remove()
    inspection = inspecting(Dump(mode="all", layers=tuple(layers)))
    run(inspection, distilbert, *tokens.values())
    dumped = {tuple(name.split("/")[::2]): tensor for name, tensor in inspection.dumped.items()}
    assert {layer for layer, _ in dumped} == set(layers)
    torch.testing.assert_close({key: dumped[key] for key in seen}, seen, rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def mlp():
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Dropout(0.5))
    model = nn.Sequential(block, nn.Linear(8, 2))
    return model, build(model, torch.randn(3, 4))


@pytest.mark.parametrize(
    ("dump", "names"),
    [
        (Dump(layers=("1",)), {"1/linear_1/output"}),
        (Dump(layers=("*.1",), mode="input"), {"0.1/relu_/input_0"}),
        (Dump(layers=("0.1",), mode="all"), {"0.1/relu_/input_0", "0.1/relu_/output"}),
        (Dump(layers=("0",)), {"0.0/linear/output", "0.1/relu_/output", "0.2/dropout/output"}),
    ],
)
def test_mode_and_layers_choose_what_is_kept(mlp, dump, names):
    inspection = inspecting(dump)
    run(inspection, mlp[1], torch.randn(3, 4))
    assert (set(inspection.dumped), inspection.profile) == (names, None)


def test_a_dump_shows_a_tensor_as_it_was_before_an_in_place_node(mlp):
    (model, built), x, inspection = mlp, torch.randn(3, 4), inspecting(Dump(mode="all"))
    run(inspection, built, x)
    before = model[0][0](x).detach()
    assert (before < 0).any()
    assert torch.equal(inspection.dumped["0.0/linear/output"], before)
    assert torch.equal(inspection.dumped["0.1/relu_/input_0"], before)


def test_a_step_that_is_dumped_and_profiled_has_plain_pytorchs_gradients(mlp):
    (model, built), x = mlp, torch.randn(3, 4)
    weights = {name: value.clone().requires_grad_() for name, value in built.variables.items()}
    inspection = inspecting(Dump(mode="all", overflow=True), profile=True)
    torch.manual_seed(1)
    got = torch.autograd.grad(run(inspection, built, x, **weights)[0].sum(), [*weights.values()])
    torch.manual_seed(1)
    expected = torch.autograd.grad(model(x).sum(), [model.get_parameter(name) for name in weights])
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    assert not any(tensor.requires_grad for tensor in inspection.dumped.values())
    assert [(time.layer, time.operator) for time in inspection.profile] == [
        ("0.0", "aten.linear.default"),
        ("0.1", "aten.relu_.default"),
        ("0.2", "aten.dropout.default"),
        ("1", "aten.linear.default"),
    ]


@pytest.mark.slow
def test_a_profile_lays_more_nodes_than_there_are_events_end_to_end(distilbert, tokens):
    events = EventManager(device := CpuDevice())
    events.init(20)
    inspection = Inspection(device, events, None, profile=True)
    run(inspection, distilbert, *tokens.values())
    times = inspection.profile
    assert [time.node for time in times] == [node.name for node in distilbert.graph.body.nodes]
    assert [t.start for t in times] == [0, *(t.start + t.seconds for t in times[:-1])]
    assert inspection.dumped is None


def _causal(x):
    return torch.ones_like(x, dtype=torch.bool).triu(1)


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x: x.masked_fill(_causal(x), -INF).t().t().softmax(-1),
        lambda _, x: (x + torch.full_like(x, -INF).triu(1)).log_softmax(-1),
        lambda _, x: x + _causal(x) * LOWEST + _causal(x) * LOWEST,
        lambda _, x: (x + _causal(x) * LOWEST).half(),
        lambda _, x: x.masked_fill_(_causal(x), INF).amin(-1),
        lambda m, x: torch.addmm(m.mask, x, x).softmax(-1),
        lambda _, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    ],
)
def test_a_masks_infinities_are_no_overflow(function):
    model = Function(function, buffers={"mask": torch.full((3, 3), -INF).triu(1)})
    x = torch.randn(3, 3)
    got = run(inspecting(Dump(overflow=True)), build(model, x.clone()), x.clone())
    torch.testing.assert_close(got[0], model(x))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda _, x: (x * 100).exp() + 1, "'exp' .* an infinity from finite inputs"),
        (lambda _, x: (x * 100).exp_(), "'exp_' .* an infinity from finite inputs"),
        (lambda _, x: (x * 1e5).half(), "'to' .* an infinity"),
        (lambda _, x: (-x).sqrt().relu(), "'sqrt' .* outside any layer made a NaN"),
        (lambda _, x: x.masked_fill(_causal(x), -INF) * 3e38, "'mul' .* an infinity"),
        (lambda _, x: x.masked_fill(x > 0, -INF).softmax(-1), "'softmax' .* a NaN"),
    ],
)
def test_the_first_node_that_overflows_is_named(function, message):
    x = torch.full((3, 3), 2.0)
    with pytest.raises(JobFailed, match=message):
        run(inspecting(Dump(overflow=True)), build(Function(function), x), x)


def test_arithmetic_on_sizes_is_not_taken_for_an_in_place_operator():
    site = dumps.NodeSite("and_", "", "operator.and_")
    assert inspecting(Dump(overflow=True)).observe(site, lambda: 2, (3, 6)) == 2


def test_a_dump_past_its_limit_says_how_to_shrink_it(mlp, monkeypatch):
    monkeypatch.setattr(dumps, "DUMP_BYTES", 100)
    with pytest.raises(JobFailed, match=r"at most 100 B; .* 'relu_'\. Choose fewer layers"):
        run(inspecting(Dump()), mlp[1], torch.randn(3, 4))
