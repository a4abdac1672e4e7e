"""Packed weights and fused kernels give plain PyTorch's answers, and follow every write."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from graphmill_models.api.protocol import Format
from graphmill_models.graph import packing
from graphmill_models.graph.optimizers import ParameterGroup
from graphmill_models.jobs import Dump
from graphmill_worker.devices import packing as measured
from graphmill_worker.torch_internals import pack_convolution_weight, packed_layout
from tests.exported import Function
from tests.worker.harness import exported
from tests.worker.packed import add_packed, arguments, build_of, operators
from tests.worker.packed import session as session

SGD = {"name": "SGD", "lr": 0.1}


def rows():
    return torch.randn(3, 5, 8)


def images():
    return torch.randn(3, 4, 6, 6)


def norm(kind=nn.BatchNorm2d, **options):
    layer = kind(4, **options).eval()
    for tensor in (*layer.parameters(), layer.running_mean, layer.running_var):
        tensor.data.uniform_(0.5, 2)
    return layer


def model_of(body):
    layers = {"a": nn.Linear(8, 8), "b": nn.Linear(8, 8, bias=False), "drop": nn.Dropout()}
    layers |= {"conv": nn.Conv2d(4, 4, 3, padding=1), "norm": norm(), "bare": norm(affine=False)}
    layers |= {"grouped": nn.Conv2d(4, 4, (3, 1), (2, 1), (2, 0), 2, groups=2, bias=False)}
    return Function(body, **layers, lines=norm(nn.BatchNorm1d)).eval()


def block(self, x):
    hidden = self.norm(self.conv(x))
    hidden += x
    return hidden.relu()


def written_meanwhile(self, x):
    product = self.a(x := x + 1)
    x.mul_(2)
    return product + x


def added_to(self, x):
    (total := x * 2).add_(self.a(x))
    return total


# Each with its input, and the operators that must be gone.
CASES = {
    "gelu": (lambda s, x: s.b(functional.gelu(s.a(x))), rows, "linear"),
    "relu": (lambda s, x: s.a(x).relu(), rows, "relu"),
    "residual": (lambda s, x: x + s.drop(s.a(x)), rows, "add dropout"),
    "two products summed": (lambda s, x: (s.a(x) + s.b(x)).relu(), rows, "add relu"),
    "a sum that broadcasts": (lambda s, x: s.a(x[:, :1]) + x, rows, "add"),
    "a sum that promotes": (lambda s, x: s.a(x) + x.double(), rows, "add"),
    "a number added": (lambda s, x: s.a(x) + 2, rows, "add"),
    "a scaled sum": (lambda s, x: torch.add(x, s.a(x), alpha=3), rows, "linear"),
    "a result read twice": (lambda s, x: (y := s.a(x)).relu() + y, rows, "linear"),
    "a layer used twice": (lambda s, x: s.a(s.a(x).relu()), rows, "linear relu"),
    "an input written meanwhile": (written_meanwhile, rows, "linear"),
    "added to another in place": (added_to, rows, "linear"),
    "a vector": (lambda s, x: s.a(x.sum((0, 1))).relu(), rows, "linear"),
    "no rows": (lambda s, x: s.a(x[:, :0]), rows, "linear"),
    "strided": (lambda s, x: s.a(x.transpose(0, 1)), rows, "linear"),
    "addmm": (lambda s, x: torch.addmm(s.a.bias, x[:, 0], s.a.weight).relu(), rows, "addmm"),
    "block": (block, images, "conv2d batch_norm add_ relu"),
    "groups": (lambda s, x: functional.gelu(s.bare(s.grouped(x))), images, "batch_norm"),
    "a norm used twice": (lambda s, x: s.norm(s.conv(s.norm(x))), images, "conv2d"),
    "a norm after a relu": (lambda s, x: s.norm(s.conv(x).relu()), images, "conv2d relu"),
    "a norm of lines": (lambda s, x: s.lines(s.conv(x.sum(0)[:, :4])), images, "conv2d"),
    "dropout that is off, in place": (
        lambda s, x: functional.dropout(s.conv(x).flatten(1), training=False, inplace=True),
        images,
        "conv2d",
    ),
    "viewed": (lambda s, x: s.conv(x).view(x.shape[0], -1), images, "conv2d"),
}


@pytest.mark.parametrize(("body", "make", "gone"), CASES.values(), ids=CASES)
def test_fused_kernels_give_pytorchs_answer_with_its_nans(session, body, make, gone):
    model, x = model_of(body), make()
    graph = add_packed(session, exported(model, x))
    assert_close(graph.run(x), model(x), atol=1e-5, rtol=1e-5)
    assert operators(graph).isdisjoint(gone.split())
    x[1, 1, 1] = torch.nan
    assert_close(graph.run(x), model(x), atol=1e-5, rtol=1e-5, equal_nan=True)


def test_a_weight_that_is_also_read_otherwise_is_not_held_twice(session):
    model = model_of(lambda self, x: self.b(self.a(x)) + self.a.weight.sum())
    assert packing.packable(exported(model, rows()).graph) == {"b.weight": "packed"}


@pytest.mark.parametrize("why", ["not resident", "slower", "asked", "strides"])
def test_weights_stay_plain(session, monkeypatch, why):
    strided = why == "strides"
    model = model_of(lambda s, x: s.conv(x).as_strided((4,), (5,)) if strided else s.conv(x))
    converted, x = exported(model, images()), images()
    if why == "slower":
        monkeypatch.setattr("graphmill_worker.devices.cpu.packing_pays", lambda *_: False)
    options = {"layout": "contiguous"} if why == "asked" else {}
    graph = (
        session.add(converted)
        if why == "not resident"
        else add_packed(session, converted, **options)
    )
    assert_close(graph.run(x), model(x))
    assert not any(tensor.is_mkldnn for tensor in arguments(graph))


@pytest.mark.parametrize("layer", ["linear", "convolution"])
@pytest.mark.parametrize(("plain", "pays"), [(2.0, True), (0.5, False)])
def test_packing_is_kept_only_where_it_measures_faster(session, monkeypatch, layer, plain, pays):
    times = iter([9.0, 99.0] + [plain, 1.0] * 10)
    monkeypatch.setattr(measured, "_seconds", lambda call: (call(), next(times))[1])
    assert measured.packing_pays.__wrapped__(layer, "float32") == pays


def test_a_change_to_packed_rebuilds_and_holds_no_plain_copy(session):
    model, x = model_of(block), images()
    graph = session.add(exported(model, x))
    graph.run(x)
    session.change_formats({"conv.weight": Format("packed", "float32")})
    assert_close(graph.run(x), model(x))
    assert session.executor.counters()["builds"] == 2
    held = {id(tensor): tensor for tensor in arguments(graph)}.values()
    assert sum(tensor.is_mkldnn for tensor in held) == 1
    assert session.held() == sum(tensor.nbytes for tensor in held)


def test_a_convolution_is_repacked_for_its_input(session):
    model, geometry = nn.Conv2d(64, 256, 3, padding=1), ((1, 1), (1, 1), (1, 1), 1)
    dynamic = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    graph = add_packed(session, exported(model, torch.ones(2, 64, 9, 9), dynamic=dynamic))
    for side in (14, 2, 3, 14):
        x = torch.randn(2, 64, side, side)
        assert_close(graph.run(x), model(x))
        wanted = pack_convolution_weight(model.weight.detach(), geometry, x.shape)
        assert packed_layout(arguments(graph)[0]) == packed_layout(wanted)


NAMES = "conv.weight conv.bias norm.weight norm.bias norm.running_mean norm.running_var a.weight"


def both(self, x):
    return self.a(block(self, x).flatten(1)[:, :8])


@pytest.mark.parametrize("name", NAMES.split())
def test_an_assignment_reaches_what_is_made_from_it_in_that_session_alone(session, name):
    model, x = model_of(both), images()
    converted, other = exported(model, x), session.store.session(session.executor)
    graph, untouched = add_packed(session, converted), add_packed(other, converted)
    before = graph.run(x)
    untouched.run(x)
    assert other.held() == 0
    session.assign(**{name: model.state_dict()[name].mul_(1.5)})
    assert_close(graph.run(x), model(x))
    assert torch.equal(untouched.run(x), before)


@pytest.mark.parametrize("name", [name for name in NAMES.split() if "running" not in name])
def test_a_reader_follows_steps_that_stay_bit_equal_to_a_plain_loop(session, name):
    model, x = model_of(both), images()
    reader = add_packed(session, exported(model, x))
    reader.run(x)
    loss = copy.deepcopy(model)
    loss.function = lambda self, x: both(self, x).square().mean()
    trainer = session.add(exported(loss, x), optimizer=SGD, groups=[ParameterGroup([name], {})])
    optimizer = torch.optim.SGD([loss.get_parameter(name)], lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        (expected := loss(x)).backward()
        optimizer.step()
        assert torch.equal(trainer.run(x), expected)
        assert_close(reader.run(x), both(loss, x))
    assert torch.equal(session.values()[name], loss.get_parameter(name))
    assert_close(reader.run(x), both(loss, x))
    session.assign(**{name: model.get_parameter(name).detach()})
    assert_close(reader.run(x), model(x))


def test_a_reader_follows_running_statistics(session):
    model, x = model_of(block), images()
    reader = add_packed(session, exported(model, x))
    reader.run(x)
    writer = session.add(exported(model.train(), x), writes=True)
    for _ in range(2):
        assert torch.equal(writer.run(x), model.train()(x))
        assert_close(reader.run(x), model.eval()(x))


def test_a_dump_shows_every_node_and_a_profile_names_the_products(session):
    model, x = model_of(both), images()
    graph = add_packed(session, exported(model, x))
    graph.run(x)
    held = session.held()
    [outcome] = graph.submit(graph.work(x, dump=Dump(mode="all"))).outcomes
    dumped = {key: session.unpack(tensor) for key, tensor in outcome.dump.items()}
    assert_close(dumped["conv/conv2d/output"], model.conv(x))
    assert_close(dumped["norm/batch_norm/output"], model.norm(model.conv(x)))
    assert torch.equal(dumped["a/linear/input_1"], model.a.weight)
    assert session.held() == held
    [outcome] = graph.submit(graph.work(x, profile=True)).outcomes
    timed = {(node.layer, node.operator) for node in outcome.profile}
    assert timed >= {("conv", "aten.conv2d.default"), ("a", "aten.linear.default")}


def test_an_error_in_a_kernel_is_pytorchs_and_names_its_layer(session):
    graph = add_packed(session, exported(model_of(lambda s, x: s.a(x).relu()), rows()))
    graph.build()
    with pytest.raises(RuntimeError, match="cannot be multiplied") as raised:
        build_of(graph).module(*arguments(graph), torch.ones(2, 5, 7))
    assert build_of(graph).place_of(raised.value) == "aten.linear.default of layer 'a'"


def test_large_outputs_are_borrowed_beside_packed_weights(session):
    model, x = model_of(lambda self, x: self.a(x)), torch.randn(600, 5, 8)
    assert_close(add_packed(session, exported(model, x)).run(x), model(x))


def test_a_packed_weight_can_mend_its_blob(session):
    model, x = model_of(CASES["addmm"][0]), rows()
    add_packed(session, exported(model, x)).run(x)
    resident = session.executor._memory.sessions[session.id]
    [found] = resident.loaded_from(session.state.variables["a.weight"].blob)
    assert torch.equal(found, model.a.weight)
