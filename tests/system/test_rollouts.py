"""A rollout holds up no urgent job, and every job's answer is PyTorch's for its own version."""

import copy

import pytest
import torch

from tests.cluster import wait_until
from tests.system import toys

BACKLOG = 3000


def tuned(model):
    """Its first layer stays, so that the two versions share some weights."""
    model = copy.deepcopy(model)
    with torch.no_grad():
        model[2].weight.neg_()
    return model


def load(session, model):
    return session.load_variables(model.state_dict(), wait=False)


def assign(session, model):
    return session.set_variable("2.weight", model[2].weight.detach(), wait=False)


def replace(session, model):
    program = torch.export.export(model, (torch.ones(2, 4),), dynamic_shapes=({0: toys.ROWS},))
    session.add_graph("g", program, replace=True, max_batch=64)


@pytest.mark.parametrize(
    "roll_out", [load, *(pytest.param(way, marks=pytest.mark.slow) for way in (assign, replace))]
)
def test_an_urgent_job_passes_a_backlog_that_keeps_its_weights(client, session, roll_out):
    old, new = toys.mlp(), tuned(toys.mlp())
    x = torch.randn(BACKLOG, 4, generator=torch.Generator().manual_seed(0))
    graph = session.add_graph("g", toys.mlp_program(), max_batch=64)
    graph.run(x[:1])

    session.pause()
    backlog = graph.submit_many(x.split(1), priority=-1)
    roll_out(session, new)
    urgent = graph.submit(x[:2], priority=1)
    session.resume()

    # These take turns with the backlog on the one worker.
    for row in x[:10].split(1):
        toys.assert_matches(graph.run(row, priority=1), new, row)
    toys.assert_matches(urgent.result(), new, x[:2])
    answers = torch.cat([torch.from_numpy(job.result()["output"]) for job in backlog])
    toys.assert_matches({"output": answers}, old, x)
    assert urgent.info().started_at <= backlog[0].info().started_at
    assert [job.info().version for job in (backlog[-1], urgent)] == [0, 1]

    def held():
        contexts = (context for worker in client.workers() for context in worker.contexts)
        return [context.graph for context in contexts if context.session == session.name]

    wait_until(lambda: held().count("g") == 1, "the release of the old version")


def test_a_reader_that_waits_for_another_session_keeps_the_steps_before_it(client, session):
    """The step is unsaved, and the write must have it saved to pin it."""
    gate = client.session(f"{session.name}-gate")
    gate.pause()
    held = gate.add_graph("g", toys.scale(1.0)).submit(toys.row(5))
    reads = session.add_graph("reads", toys.scale(2.0))
    step = session.add_graph(
        "trains", toys.Scale(2.0), example=torch.ones(()), optimizer={"name": "SGD", "lr": 1}
    )
    reads.run(toys.row(1))
    step.run(torch.tensor(-1.0))

    early = reads.submit(held.output("output"))
    session.set_variable("factor", [10.0])
    assert reads.run(toys.row(5))["output"] == 5 * 10
    gate.resume()
    assert early.result()["output"] == 5 * (2 + 1)
    gate.delete()
