"""`add_graph` with a module: what the comparison finds reaches the user, now or at a later copy."""

import asyncio
import random

import pytest
import torch
from torch import nn

import graphmill
from tests.exported import Function

X = torch.ones(2, 1)
SGD = {"name": "SGD", "lr": 0.1}


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: -grad)


def adversarial(reverse=Reverse.apply):
    torch.manual_seed(0)
    layers = {"body": nn.Linear(1, 1), "head": nn.Linear(1, 1)}
    return Function(lambda m, x: m.head(reverse(m.body(x))).square().mean(), **layers)


def assert_steps_as(session, graph, model):
    graph.run(X)
    model(X).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    for name, value in model.state_dict().items():
        torch.testing.assert_close(torch.from_numpy(session.get_variable(name)), value)


def test_a_custom_backward_is_refused_and_the_way_out_gives_its_step(session):
    with pytest.raises(graphmill.InvalidGraph, match=r"body\.weight.*backward of Reverse.*detach"):
        session.add_graph("train", adversarial(), example=X, optimizer=SGD)
    rewritten = adversarial(lambda x: x.detach() + (-x) - (-x).detach())
    graph = session.add_graph("train", rewritten, example=X, optimizer=SGD)
    assert_steps_as(session, graph, adversarial())


def test_it_still_runs_and_a_copy_may_train_only_what_is_in_front_of_it(session):
    model = adversarial()
    assert session.add_graph("loss", model, example=X).run(X)["output"] == model(X).item()
    with pytest.raises(graphmill.InvalidGraph, match="Reverse"):
        session.copy_graph("loss", "train", optimizer=SGD)
    head = session.copy_graph("loss", "train", optimizer=SGD, trainable="head.*")
    model.body.requires_grad_(False)
    assert_steps_as(session, head, model)


def test_a_sessions_optimiser_counts_and_the_check_can_be_skipped(client, session):
    training = client.session(f"{session.name}-training", optimizer=SGD)
    with pytest.raises(graphmill.InvalidGraph, match="Reverse"):
        training.add_graph("g", adversarial(), example=X)
    training.add_graph("g", adversarial(), example=X, check=False)
    with pytest.raises(graphmill.InvalidGraph, match="Reverse"):
        training.add_graph("g", adversarial(), example=X)
    training.delete()


def test_the_async_client_checks_modules_that_are_added_together(cluster, session):
    noisy = Function(lambda _, x: x + random.random())
    models = {"noisy": noisy, "a": nn.Dropout(), "b": nn.Dropout()}

    async def add():
        async with await graphmill.connect_async(cluster.url) as client:
            own = await client.session(session.name)
            adding = [own.add_graph(name, model, example=X) for name, model in models.items()]
            adding.append(own.add_graph("unchecked", noisy, example=X, check=False))
            return await asyncio.gather(*adding, return_exceptions=True)

    with pytest.warns(UserWarning, match="dropout"):
        refused, *added = asyncio.run(add())
    assert isinstance(refused, graphmill.InvalidGraph)
    assert [graph.name for graph in added] == ["a", "b", "unchecked"]


def test_state_in_a_plain_attribute_counts_from_where_the_module_stood(session):
    model = Function(lambda m, x: m.total.add_(x.mean()).clone(), total=torch.zeros(()))
    with pytest.warns(UserWarning, match="plain attribute 'total'"):
        graph = session.add_graph("g", model, example=X)
    assert [graph.run(X)["output"] for _ in range(3)] == [1, 2, 3]
    assert (session.get_variable("total"), model.total) == (3, 0)


@pytest.mark.filterwarnings("error::UserWarning")
def test_training_mode_is_warned_of_only_without_an_optimiser(session):
    layers = nn.Linear(1, 2), nn.BatchNorm1d(2), nn.Dropout(), Function(lambda _, x: x.sum())
    model = nn.Sequential(*layers)
    session.add_graph("train", model, example=X, optimizer=SGD)
    with pytest.warns(UserWarning, match=r"BatchNorm in layer '1', dropout in layer '2'.*eval\(\)"):
        session.add_graph("program", torch.export.export(model, (X,)))
    session.add_graph("evaluate", model.eval(), example=X)
