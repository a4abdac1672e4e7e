"""Jobs of different lengths share their linear layers, and no padding is computed."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from graphmill_models.ids import job_id
from graphmill_models.tensors import Output
from graphmill_worker.devices.cpu import CpuDevice
from graphmill_worker.torch_internals import onednn_packs
from tests.exported import Function
from tests.worker.harness import ROWS_AND_LENGTH, exported
from tests.worker.packed import add_packed, arguments, build_of
from tests.worker.packed import session as session

LENGTHS = (9, 2, 30, 5, 2, 8, 1, 9)


@pytest.fixture(autouse=True, params=["plain", "packed"])
def free_parts(request, monkeypatch, session):
    monkeypatch.setattr(CpuDevice, "weights_per_call", 0)
    monkeypatch.setattr(CpuDevice, "packs", lambda *_: request.param == "packed")


def encoder(self, ids):
    hidden = self.norm(self.table(ids) + self.places[: ids.shape[1]])
    heads = self.a(hidden).view(*ids.shape, 2, 4).transpose(1, 2)
    mixed = functional.scaled_dot_product_attention(heads, heads, heads, (ids > 0)[:, None, None])
    hidden = self.norm(self.b(mixed.transpose(1, 2).flatten(2)) + hidden)
    return functional.gelu(self.a(hidden)) * self.norm.weight


BODIES = {
    "encoder": encoder,
    "positions added": lambda s, ids: s.a(s.table(ids)) + s.places[: ids.shape[1]],
    "a row's first added": lambda s, ids: s.a(x := s.table(ids)) + s.b(x[:, :1]),
    "a gate of one value": lambda s, ids: s.a(x := s.table(ids)) * x[..., :1],
    "a weight that varies": lambda s, ids: s.a(s.table(ids)) * (1 + s.norm.bias),
    "addmm": lambda s, ids: torch.addmm(s.a.bias, s.table(ids).flatten(0, 1), s.a.weight).view(
        *ids.shape, 8
    ),
    "a weight of the job's own": lambda s, ids: functional.linear(
        s.a(s.table(ids)), s.b.weight * ids.shape[1]
    ),
    "lengths first": lambda s, ids: s.a(s.table(ids).transpose(0, 1)).transpose(0, 1),
    "scaled by its length": lambda s, ids: s.a(s.table(ids)) * ids.shape[1],
    "a norm over two axes": lambda s, ids: functional.layer_norm(
        s.a(s.table(ids)[:, :, None].expand(-1, -1, 2, -1) * s.places[:2]), (2, 8)
    ),
}


def add(session, body, **options):
    layers = {"table": nn.Embedding(20, 8), "a": nn.Linear(8, 8), "b": nn.Linear(8, 8)}
    model = Function(body, {"places": torch.randn(64, 8)}, norm=nn.LayerNorm(8), **layers)
    example = torch.ones(2, 3, dtype=torch.int64)
    converted = exported(model, example, dynamic=ROWS_AND_LENGTH)
    pad = {converted.graph.signature.inputs[0].name: 0}
    return model, add_packed(session, converted, max_batch=16, pad=pad, **options)


def texts():
    return [torch.randint(1, 20, (1 + at % 2, length)) for at, length in enumerate(LENGTHS)]


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_each_job_of_one_batch_gets_the_answer_that_it_has_alone(session, body):
    (model, graph), jobs = add(session, body), texts()
    report = graph.submit(*jobs)
    assert_close(session.answers(report), [model(ids) for ids in jobs])
    assert (report.notice, session.executor.counters()["batches"]) == (None, 1)


def test_a_linear_layer_is_called_once_on_the_real_positions(session):
    (_, graph), jobs = add(session, encoder), texts()
    graph.build()
    with torch.profiler.profile(record_shapes=True) as profile:
        build_of(graph).lockstep(arguments(graph), [[ids] for ids in jobs])
    shapes = [event.input_shapes[0] for event in profile.events() if "linear" in event.name]
    assert shapes == [[sum(ids.numel() for ids in jobs), 8]] * 3


def test_lowered_products_are_shared_too(session, monkeypatch):
    monkeypatch.setattr(CpuDevice, "packs", lambda _, layer, dtype: onednn_packs(dtype))
    (model, graph), jobs = add(session, encoder, precision="bf16"), texts()
    assert_close(graph.map(*jobs), [model(ids) for ids in jobs], atol=0.03, rtol=0)
    assert session.executor.counters()["batches"] == 1


def test_a_chained_job_keeps_its_own_rows(session):
    (model, graph), jobs = add(session, encoder), texts()
    works = [graph.work(ids, chained=True) for ids in jobs]
    graph.map(*works)
    name = graph.signature.outputs[0].name
    for work, ids in zip(works, jobs, strict=True):
        kept = session.executor._memory.find_kept(session.id, Output(job_id(work.id), name))
        assert_close(kept, model(ids))


def test_a_bad_job_fails_alone_and_names_its_layer(session):
    (model, graph), jobs = add(session, encoder), texts()
    jobs[3][0, 0] = 99
    report = graph.submit(*jobs)
    assert "of layer 'table'" in report.outcomes.pop(3).error.error
    assert_close(session.answers(report), [model(ids) for ids in jobs[:3] + jobs[4:]])


def test_the_guard_finds_rows_that_mix_within_a_part(session):
    model, graph = add(session, lambda s, ids: (x := s.a(s.table(ids))) - x.mean(0))
    report = graph.submit(*(jobs := texts()))
    assert_close(session.answers(report), [model(ids) for ids in jobs])
    assert "runs unbatched" in report.notice


def test_the_guard_finds_padding_that_shows_within_a_part(session):
    model, graph = add(session, lambda s, ids: s.a(s.table(ids)).sum(1))
    graph.build()
    planner = build_of(graph).planner
    planner.part_allowance = planner.part_allowance._replace(free=3)
    report = graph.submit(*(jobs := texts()))
    assert_close(session.answers(report), [model(ids) for ids in jobs])
    assert "runs unpadded" in report.notice


def test_a_graph_that_changes_a_tensor_is_padded_as_usual(session):
    model, graph = add(session, lambda s, ids: s.a(x := s.table(ids)) + s.b(x.mul_(2)))
    assert_close(graph.map(*(jobs := texts())), [model(ids) for ids in jobs])
    assert build_of(graph).planner.part_allowance is None
