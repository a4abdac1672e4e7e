"""An autocast block for another device than the export's."""

import pytest
import torch
from torch import nn

from graphmill.convert import convert
from tests.exported import Built, Function

X = torch.randn(2, 4, generator=torch.Generator().manual_seed(0))

pytestmark = pytest.mark.filterwarnings("ignore:.*Disabling autocast")


def under(device="cuda", **settings):
    def forward(m, x):
        with torch.autocast(device, **settings):
            lowered = m.low(x)
            with torch.autocast("cuda", enabled=False):
                return lowered, m.exact(x)

    return Function(forward, low=nn.Linear(4, 4), exact=nn.Linear(4, 4))


def lowered_outputs(converted, model):
    got = Built(converted, torch.bfloat16)(X)
    return [not torch.equal(ours, theirs) for ours, theirs in zip(got, model(X), strict=True)]


@pytest.mark.parametrize(("dtype", "name"), [(torch.bfloat16, "bf16"), (None, "fp16")])
def test_a_modules_block_is_warned_of_and_the_graphs_precision_lowers_it(dtype, name):
    converted = convert(model := under(dtype=dtype), example=X)
    [warning] = converted.warnings
    assert f"precision={name!r}" in warning
    torch.testing.assert_close(Built(converted)(X), model(X), rtol=0, atol=0)
    assert lowered_outputs(converted, model) == [True, False]


@pytest.mark.parametrize("settings", [{"enabled": False}, {"dtype": torch.float32}])
def test_a_block_that_asks_for_no_lower_precision_is_not_warned_of(settings):
    assert convert(under(**settings), example=X).warnings == []


@pytest.mark.parametrize("has_gpu", [False, True])
def test_an_export_is_warned_of_whether_or_not_torch_turned_its_block_off(
    tmp_path, monkeypatch, has_gpu
):
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: not has_gpu)
    torch.export.save(torch.export.export(model := under(), (X,)), tmp_path / "model.pt2")
    converted = convert(tmp_path / "model.pt2")
    assert ("did nothing" if has_gpu else "is off in the export") in converted.warnings[0]
    assert lowered_outputs(converted, model) == [has_gpu, False]


def test_a_block_that_decorates_a_function_is_warned_of():
    forward = torch.autocast("cuda")(lambda m, x: m.fc(x))
    [warning] = convert(Function(forward, fc=nn.Linear(4, 4)), example=X).warnings
    assert "torch.autocast('cuda')" in warning


@pytest.mark.filterwarnings("ignore:.*is deprecated")
def test_a_decorator_is_warned_of_unless_it_is_written_to_be_off():
    is_wanted = True

    @torch.autocast("cuda", enabled=False)
    def off(m, x):
        return m.fc(x)

    @torch.cuda.amp.autocast(enabled=False)
    @torch.no_grad()
    def off_in_the_older_way(m, x):
        return m.fc(x)

    @torch.autocast("cpu", enabled=False)
    @torch.autocast("cuda", enabled=is_wanted)
    def on(m, x):
        return m.fc(x)

    for forward in (off, off_in_the_older_way):
        converted = convert(model := Function(forward, fc=nn.Linear(4, 4)), example=X)
        assert converted.warnings == []
        assert torch.equal(Built(converted, torch.bfloat16)(X)[0], model(X))
    assert len(convert(Function(on, fc=nn.Linear(4, 4)), example=X).warnings) == 1


def test_the_advised_block_is_followed():
    def forward(m, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return m.fc(x)

    converted = convert(Function(forward, fc=nn.Linear(4, 4)), example=X)
    assert (converted.warnings, Built(converted)(X)[0].dtype) == ([], torch.bfloat16)
