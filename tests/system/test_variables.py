"""Variables that graphs share by name, and their formats."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import graphmill
from tests.exported import Function
from tests.system import toys
from tests.system.batches import command
from tests.system.learners import (
    CONVOLUTIONS,
    PROBE,
    Loop,
    add_evaluation,
    add_training,
    assert_close,
    assert_trained_as,
    evaluation_program,
    submit_steps,
)
from tests.system.toys import row


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 3), nn.Linear(3, 5, bias=False)
        self.head.weight = self.embed.weight
        self.unused = nn.Linear(2, 2)
        self.register_buffer("offset", torch.ones(5), persistent=False)

    def forward(self, ids):
        return self.head(self.embed(ids)) + self.offset + torch.tensor([1.0, 2, 3, 4, 5])


def changed(session):
    return {n: (v.layout, v.changes) for n, v in session.variables().items() if v.changes}


def test_other_values_under_one_name_are_a_conflict_with_three_ways_out(session):
    def answers():
        return {graph.name: graph.run(row(1))["output"].item() for graph in session.graphs()}

    session.add_graph("first", toys.scale(2.0))
    with pytest.raises(graphmill.Conflict, match=r"'factor'.*prefix=.*\"keep\".*\"replace\""):
        session.add_graph("second", toys.scale(3.0))
    session.add_graph("apart", toys.scale(3.0), prefix="other.")
    session.add_graph("keeps", toys.scale(3.0), variables="keep")
    assert answers() == {"first": 2, "apart": 3, "keeps": 2}
    session.add_graph("replaces", toys.scale(3.0), variables="replace")
    session.set_variable("other.factor", [5])
    assert answers() == {"first": 3, "apart": 5, "keeps": 3, "replaces": 3}


def test_a_graph_that_is_added_after_training_sees_it(session):
    submit_steps(add_training(session), range(3))
    assert_close(add_evaluation(session).run(PROBE), Loop().train(range(3)).evaluate())
    session.checkpoint()
    late = add_evaluation(session, "after-a-checkpoint")
    assert_close(late.run(PROBE), Loop().train(range(3)).evaluate())


def test_a_wrapped_model_is_warned_that_it_shares_nothing(session):
    add_evaluation(session)
    with pytest.warns(UserWarning, match=r"strip_prefix='model\.'"):
        add_training(session, strip_prefix=None)


def test_tied_weights_are_one_variable_and_a_saved_file_loads_strictly(session, tmp_path):
    model, ids = Tied(), torch.arange(5)
    graph = session.add_graph("g", torch.export.export(model, (ids,)))
    session.set_variable("head.weight", torch.eye(5, 3))
    model.load_state_dict(load_file(session.save_variables(tmp_path / "tied")), strict=True)
    assert torch.equal(model.embed.weight, torch.eye(5, 3))
    toys.assert_matches(graph.run(ids), model, ids)
    session.load_variables(model.state_dict())
    with pytest.raises(graphmill.InvalidInput, match="is tied to"):
        session.load_variables({"head.weight": torch.eye(5, 3), "embed.weight": torch.ones(5, 3)})


def test_a_rollout_with_one_wrong_value_changes_none(session):
    graph = session.add_graph("g", toys.mlp_program())
    with pytest.raises(graphmill.InvalidInput, match=r"'2\.bias' is float32\[2\]"):
        session.load_variables({"0.bias": torch.ones(8), "2.bias": torch.ones(3)})
    toys.assert_matches(graph.run(torch.ones(1, 4)), toys.mlp(), torch.ones(1, 4))
    assert session.info().version == 0


def test_auto_layout_changes_only_the_convolutions_that_no_graph_writes(cluster, session):
    train, evaluate = add_training(session, trainable="3.*"), add_evaluation(session)
    evaluate.build().result()
    assert changed(session) == {"0.weight": ("channels_last", 1)}
    listing = json.loads(command("variables", session.name, "--json", "--url", cluster.url).out)
    assert "channels_last" in str(listing)
    submit_steps(train, range(3))
    loop = Loop()
    loop.optimizer = torch.optim.AdamW(loop.model[3].parameters(), 0.01)
    assert_trained_as(session, loop.train(range(3)))


def test_a_change_of_layout_waits_for_a_checkpoint_and_leaves_training_as_it_was(session):
    train = add_training(session)
    submit_steps(train, range(3))
    last = add_evaluation(session, layout="channels_last").submit(PROBE)
    submit_steps(train, range(3, 6))
    assert_close(last.result(), Loop().train(range(3)).evaluate())
    assert changed(session) == dict.fromkeys(CONVOLUTIONS, ("channels_last", 1))
    assert [checkpoint.version for checkpoint in session.checkpoints()] == [3]
    assert_trained_as(session, Loop().train(range(6)))


@pytest.mark.parametrize("limit", [0, 3])
def test_two_graphs_flip_a_layout_only_up_to_the_sessions_limit(client, session, limit):
    flipping = client.session(f"{session.name}-flips", max_format_changes=limit)
    layouts = ["channels_last", "contiguous"]
    graphs = [flipping.add_graph(name, evaluation_program(), layout=name) for name in layouts]
    for graph in graphs * 4:
        assert_close(graph.run(PROBE), Loop().evaluate())
    assert flipping.variables()["0.weight"].changes == limit
    assert not any(graph.needs_rebuild for graph in graphs)
    flipping.delete()


def wide():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 2)), torch.randn(3, 256)


def test_packing_is_a_counted_change_and_follows_assignments_and_restores(session):
    model, x = wide()
    plain = session.add_graph("plain", model, example=x, layout="contiguous")
    plain.build().result()
    graph = session.copy_graph("plain", "packed", layout="auto")
    toys.assert_matches(graph.run(x), model, x)
    assert (changed(session), plain.needs_rebuild) == ({"0.weight": ("packed", 1)}, True)
    session.checkpoint("before")
    session.set_variable("0.weight", torch.zeros(512, 256))
    assert_close(graph.run(x), model(torch.zeros_like(x)).detach())
    session.restore("before")
    toys.assert_matches(graph.run(x), model, x)
    np.testing.assert_array_equal(session.get_variable("0.weight"), model[0].weight.detach())


def test_a_frozen_weight_of_a_training_graph_is_not_packed(session):
    model, x = wide()
    loss = Function(lambda self, x: self.net(x).sum(), net=model)
    training = {"optimizer": {"name": "SGD"}, "trainable": "*2.*", "strip_prefix": "net."}
    session.add_graph("train", loss, example=x, **training)
    toys.assert_matches(session.add_graph("evaluate", model, example=x).run(x), model, x)
    assert changed(session) == {}


def test_lower_precision_leaves_float64_as_it_is_and_says_so(session):
    graph = session.add_graph("g", toys.scale(1.001, torch.float64), precision="bf16")
    assert graph.run(np.ones((1, 1)))["output"] == 1.001
    assert session.variables()["factor"].resident_dtype == "float64"


def test_an_exact_graph_stays_exact_beside_bf16_and_both_see_a_step(session):
    train = add_training(session, optimizer={"name": "AdamW", "lr": 0.2})
    exact = add_evaluation(session, layout="contiguous")
    before = exact.run(PROBE)["output"]
    rough = session.copy_graph("evaluate", "rough", precision="bf16")
    rounded = rough.run(PROBE)["output"]
    assert 0 < abs(rounded - before).max() < 0.05
    weight = session.variables()["6.weight"]
    assert (weight.dtype, weight.resident_dtype, weight.changes) == ("float32", "bfloat16", 1)
    assert exact.needs_rebuild
    np.testing.assert_array_equal(exact.run(PROBE)["output"], before)

    loop = Loop()
    loop.optimizer = torch.optim.AdamW(loop.model.parameters(), 0.2)
    for step in range(2):
        submit_steps(train, [step])
        before, after = loop.evaluate(), loop.train([step]).evaluate()
        assert_close(exact.run(PROBE), after)
        error = abs(rough.run(PROBE)["output"] - after.numpy()).max()
        assert error < (after - before).abs().max() / 10
    assert_trained_as(session, loop)
