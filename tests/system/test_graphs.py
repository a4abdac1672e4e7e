import numpy as np
import pytest
import torch
from torch import nn

import graphmill
from graphmill_models.http.transport import Transport
from tests.system import toys
from tests.system.toys import row

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)


class Pair(nn.Module):
    def forward(self, a, extra):
        return {"sum": a + extra["b"], "top": a.max()}


class Wrapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = toys.mlp()

    def forward(self, x):
        return self.model(x).sum()


@pytest.fixture
def uploads(monkeypatch):
    sizes, upload = [], Transport.upload

    def counted(self, data, digest):
        sizes.append(len(data))
        upload(self, data, digest)

    monkeypatch.setattr(Transport, "upload", counted)
    return sizes


def test_a_program_a_file_and_a_module_all_match_pytorch(session, tmp_path):
    torch.export.save(toys.mlp_program(), tmp_path / "mlp.pt2")
    graphs = [
        session.add_graph("program", toys.mlp_program()),
        session.add_graph("file", tmp_path / "mlp.pt2"),
        session.add_graph("module", toys.mlp(), example=torch.ones(1, 4)),
    ]
    for graph in graphs:
        toys.assert_matches(graph.run(X), toys.mlp(), X)
        toys.assert_matches(graph.run(X[:1]), toys.mlp(), X[:1])
    assert {graph.name for graph in session.graphs()} == {"program", "file", "module"}


def test_a_graph_describes_itself(session):
    graph = session.add_graph("g", toys.mlp_program())
    assert (graph.inputs["input"].dtype, graph.inputs["input"].shape[1]) == ("float32", 4)
    assert list(graph.outputs) == ["output"]
    assert sorted(graph.variables) == sorted(toys.mlp().state_dict())
    assert f"{session.name}.g (input: float32[" in repr(graph)
    with pytest.raises(graphmill.InvalidInput, match="only an hf: graph"):
        graph.encode("text")


def test_weights_are_uploaded_once_however_often_they_are_added(session, uploads):
    model = nn.Linear(64, 64)
    nn.init.constant_(model.bias, int(session.name[-5:], 16))
    nn.init.constant_(model.weight, int(session.name[-5:], 16))
    program = torch.export.export(model, (torch.ones(1, 64),))
    session.add_graph("a", program)
    assert uploads.count(64 * 64 * 4) == 1
    uploads.clear()
    session.add_graph("a", program)
    session.add_graph("b", program, prefix="b.")
    session.copy_graph("a", "c", priority=1)
    assert uploads == []


def test_another_graph_under_a_name_is_a_conflict_unless_it_replaces(session):
    graph = session.add_graph("g", toys.scale())
    session.pause()
    accepted = graph.submit(row(1))
    with pytest.raises(graphmill.Conflict, match="replace"):
        session.add_graph("g", toys.scale(3.0))
    session.add_graph("g", toys.scale(3.0), replace=True)
    session.resume()
    assert accepted.result()["output"] == 2
    assert graph.run(row(1))["output"] == 3


def test_a_handle_follows_a_replacement_with_other_inputs(session):
    handles = [session.add_graph("g", toys.scale()) for _ in range(3)]
    session.add_graph("g", toys.mlp_program(), replace=True)
    toys.assert_matches(handles[0].run(X), toys.mlp(), X)
    toys.assert_matches(handles[1].submit_many([X])[0].result(), toys.mlp(), X)
    toys.assert_matches(next(handles[2].map([X])), toys.mlp(), X)


def test_a_removed_graph_finishes_its_jobs_and_takes_no_more(session):
    graph = session.add_graph("g", toys.scale())
    session.pause()
    job = graph.submit(row(4))
    session.remove_graph("g")
    session.resume()
    assert job.result()["output"] == 8
    with pytest.raises(graphmill.NotFound, match="'g'"):
        graph.submit(row(1))
    with pytest.raises(graphmill.NotFound, match="'g'"):
        session.graph("g")


@pytest.mark.parametrize(
    "inputs", [None, X, {"input": graphmill.TensorSpec((5, 4), torch.float32)}], ids=type
)
def test_a_build_clears_needs_rebuild(session, inputs):
    graph = session.add_graph("g", toys.mlp_program())
    assert graph.needs_rebuild is True
    assert graph.build(inputs).wait() == "succeeded"
    assert (graph.needs_rebuild, graph.steps) == (False, 0)
    graph.run(X)
    assert graph.steps == 1


def test_a_build_for_wrong_shapes_is_refused(session):
    graph = session.add_graph("g", toys.mlp_program())
    with pytest.raises(graphmill.InvalidInput, match="axis 1 of input 'input' must be 4"):
        graph.build(graphmill.TensorSpec((5, 3), np.float32))


def test_options_resolve_as_job_then_graph_then_session(client, session):
    session.delete()
    session = client.session(session.name, priority=1, tags="team")
    plain = session.add_graph("plain", toys.scale())
    urgent = session.copy_graph("plain", "urgent", priority=np.int64(2))
    jobs = [plain.submit(row(1)), urgent.submit(row(1)), urgent.submit(row(1), priority=3)]
    assert [(job.info().priority, job.info().tags) for job in jobs] == [
        (priority, ("team",)) for priority in (1, 2, 3)
    ]


def test_unknown_and_misplaced_options_are_errors(session):
    with pytest.raises(graphmill.InvalidInput, match="did you mean 'precision'"):
        session.add_graph("g", toys.scale(), presicion="bf16")
    graph = session.add_graph("g", toys.scale())
    with pytest.raises(graphmill.InvalidInput, match="unknown option 'max_batch'"):
        graph.submit(row(1), max_batch=2)


def test_what_is_no_model_is_refused_with_what_would_be(session, tmp_path):
    torch.save(toys.mlp().state_dict(), tmp_path / "weights.pt2")
    with pytest.raises(graphmill.InvalidGraph, match=r"torch\.export"):
        session.add_graph("g", tmp_path / "weights.pt2")
    with pytest.raises(graphmill.InvalidGraph, match="got a dict"):
        session.add_graph("g", {})
    assert session.graphs() == []


def test_nested_inputs_go_in_as_the_model_takes_them(session):
    program = torch.export.export(Pair(), (torch.ones(2), {"b": torch.ones(2)}))
    graph = session.add_graph("g", program)
    for inputs in ({"a": [1, 2], "extra": {"b": [3, 4]}}, ([1, 2], [3, 4])):
        result = graph.run(inputs)
        assert (result["sum"].tolist(), result["top"]) == ([4, 6], 2)


def test_the_schedulers_warnings_point_at_the_callers_line(session):
    session.add_graph("evaluate", toys.mlp_program())
    program = torch.export.export(Wrapped(), (torch.ones(2, 4),))
    with pytest.warns(UserWarning, match="strip_prefix") as caught:
        session.add_graph("train", program)
    assert caught[0].filename == __file__
