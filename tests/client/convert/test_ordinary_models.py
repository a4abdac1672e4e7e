"""Ordinary exports, in memory and from a file, against plain PyTorch."""

import copy

import pytest
import torch
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch.export import Dim

from graphmill.convert import convert
from graphmill_models.graph import graphs
from graphmill_worker.graphs.modules import written_variables
from tests.exported import Built, Function, assert_matches, load_variables


def without_gradients(m, x):
    with torch.no_grad():
        scale = m.fc(x).abs().max()
    return m.fc(x) / scale


def with_autocast(m, x):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        low = m.fc(x)
        with torch.autocast("cpu", enabled=False):
            exact = m.fc(x)
    with torch.autocast("cuda", enabled=False):
        return low, exact, m.fc(x)


def slice_assignment(m, x):
    out = torch.empty(x.shape[0], 6)
    out[:, :4] = x
    out[:, 4:] = 2.5
    out[out < 0] = 0
    return out


def counter(m, x):
    m.calls += 1
    m.state[1:3].add_(x.sum(0)[:2])
    return x * m.calls + m.state


def reassigned_state(m, x):
    m.state = m.state * 0.5 + x.mean(0)
    return x + m.state


def branch(m, x):
    return torch.cond(x.sum() > 0, lambda x: m.fc(x), lambda x: x.cos(), (x,))


def loop(m, x):
    return while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, m.fc(x)), (torch.tensor(0), x))


def running_sum(m, x):
    return scan(lambda total, row: (total + row, total * row), torch.zeros(4), x)


def linear(function):
    return Function(function, fc=nn.Linear(4, 4))


def images(*layers):
    return nn.Sequential(nn.Conv2d(3, 4, 3), *layers), (3, 8, 8)


def plain(function, shape=(4,)):
    return Function(lambda _, x: function(x)), shape


MODELS = {
    "mlp": lambda: (nn.Sequential(nn.Linear(4, 8), nn.GELU("tanh"), nn.Linear(8, 2)), (4,)),
    "dropout": lambda: (nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.RReLU()), (4,)),
    "batch norm in training": lambda: images(nn.BatchNorm2d(4), nn.ReLU(True), nn.Flatten()),
    "instance norm": lambda: images(nn.InstanceNorm2d(4, track_running_stats=True), nn.PReLU()),
    "pooling": lambda: images(nn.MaxPool2d(2), nn.GroupNorm(2, 4), nn.AdaptiveAvgPool2d(1)),
    "upsampling": lambda: images(
        nn.Upsample(scale_factor=1.5, mode="bilinear"),
        nn.ConvTranspose2d(4, 4, 2),
        nn.ReflectionPad2d(1),
        nn.PixelShuffle(2),
    ),
    "transformer": lambda: (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (5, 8)),
    "lstm": lambda: (nn.LSTM(4, 3, batch_first=True, bidirectional=True), (2, 4)),
    "gru cell": lambda: (nn.GRUCell(4, 3), (4,)),
    "weight norm": lambda: (nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)), (4,)),
    "spectral norm": lambda: (nn.utils.parametrizations.spectral_norm(nn.Linear(4, 2)), (4,)),
    "identity": lambda: (nn.Identity(), (4,)),
    "several results": lambda: plain(
        lambda x: (*x.topk(2), *x.split(3, 1), torch.var_mean(x, 1)[1])
    ),
    "einsum": lambda: plain(lambda x: torch.einsum("...i,...j->...ij", x, x)),
    "non-finite": lambda: plain(
        lambda x: (x.masked_fill(x > 0, -torch.inf), x.clamp(max=torch.inf) * torch.nan)
    ),
    "complex": lambda: plain(lambda x: (torch.fft.rfft(x) * (1 + 2j), torch.fft.fft(x).abs())),
    "linear algebra": lambda: plain(lambda x: torch.linalg.inv(x @ x.mT + torch.eye(3)), (3, 3)),
    "casts": lambda: plain(lambda x: (x.half(), x.to("cpu", torch.int8), x.bfloat16(), x > 0)),
    "factories": lambda: plain(lambda x: torch.arange(x.shape[0])[:, None] / 2 + x.new_ones(4)),
    "random": lambda: plain(lambda x: x + torch.randn(4) + torch.empty_like(x).uniform_(-1, 2)),
    "random integers": lambda: plain(lambda x: torch.randint_like(x, 2, 9)),
    "literal tensors": lambda: plain(lambda x: x[:, [0, 2]] * torch.tensor([2.0, 3.0]).add_(1)),
    "data-dependent": lambda: plain(lambda x: (x[x > 0], x.nonzero(), x * x.max().item())),
    "size arithmetic": lambda: plain(lambda x: x / x.shape[0] ** 0.5 + (x.shape[0] + 1) // 2),
    "input written": lambda: plain(lambda x: x.mul_(2) + 1),
    "slice assignment": lambda: (Function(slice_assignment), (4,)),
    "attribute": lambda: (Function(lambda m, x: x + m.table, table=torch.randn(4)), (4,)),
    "no_grad": lambda: (linear(without_gradients), (4,)),
    "autocast": lambda: (linear(with_autocast), (4,)),
    "counter": lambda: (
        Function(counter, {"calls": torch.tensor(0), "state": torch.ones(4)}),
        (4,),
    ),
    "reassigned": lambda: (Function(reassigned_state, {"state": torch.ones(4)}), (4,)),
    "cond": lambda: (linear(branch), (4,)),
    "map": lambda: (linear(lambda m, x: map_rows(lambda row: m.fc(row), x)), (4,)),
    "while_loop": lambda: (linear(loop), (4,)),
    "scan": lambda: (Function(running_sum), (4,)),
}


def exported(name):
    torch.manual_seed(0)
    model, shape = MODELS[name]()
    example = (torch.randn(3, *shape),)
    program = torch.export.export(copy.deepcopy(model), example, dynamic_shapes=({0: Dim.AUTO},))
    return model, shape, program


def assert_behaves_as(converted, model, shape):
    built, before = Built(converted), load_variables(converted)
    dynamic = isinstance(built.graph.signature.inputs[0].shape[0], str)
    with torch.no_grad():
        for rows, sign in ((3, 1), (5, -1), (1, 1)):
            x = torch.randn(rows if dynamic else 3, *shape) + sign
            assert_matches(built, model, x)
    for name, value in model.state_dict().items():
        torch.testing.assert_close(built.variables[name], value)
    changed = {name for name in before if not torch.equal(before[name], built.variables[name])}
    assert written_variables(built.graph) == changed


@pytest.mark.parametrize("name", MODELS)
def test_a_program_and_its_file_give_one_graph_that_behaves_as_the_model(name, tmp_path):
    model, shape, program = exported(name)
    torch.export.save(program, tmp_path / "model.pt2")
    from_file = convert(tmp_path / "model.pt2")
    assert graphs.encode(from_file.graph) == graphs.encode(convert(program).graph)
    assert_behaves_as(from_file, model, shape)


@pytest.mark.parametrize("table", [{}, None], ids=["functional", "core aten"])
@pytest.mark.parametrize(
    "name", ["batch norm in training", "counter", "input written", "slice assignment", "upsampling"]
)
def test_a_decomposed_export_behaves_as_the_model_and_writes_back_its_buffers(name, table):
    model, shape, program = exported(name)
    assert_behaves_as(convert(program.run_decompositions(table)), model, shape)
