import inspect

import pytest
import torch

from graphmill_models.errors import InvalidGraph
from graphmill_models.graph import optimizers


def defaults(name):
    _, *parameters = inspect.signature(getattr(torch.optim, name)).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters}


def test_every_torch_optimizer_but_lbfgs_is_known():
    classes = {name for name in torch.optim.__all__ if name[0].isupper()}
    assert optimizers.ARGUMENTS.keys() == classes - {"Optimizer", "LBFGS"}


@pytest.mark.parametrize("name", optimizers.ARGUMENTS)
def test_arguments_are_those_of_torch_and_its_defaults_pass(name):
    assert optimizers.ARGUMENTS[name].keys() == defaults(name).keys()
    optimizers.check(name, defaults(name))


@pytest.mark.parametrize("name", optimizers.ARGUMENTS)
def test_torch_takes_every_value_that_passes(name):
    values = [-1, 0, 0.5, 1, 2.0, True, None, "x", (0.5, 0.9), (0.9, 1.5), (None, 1.0), (-1, 0.5)]
    for argument in defaults(name):
        for value in values:
            try:
                optimizers.check(name, {argument: value})
            except InvalidGraph:
                continue
            made = getattr(torch.optim, name)([torch.zeros(2, 2)], **{argument: value})
            assert made.defaults[argument] == value


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("adamw", {}, "did you mean 'AdamW'"),
        ("Optimizer", {}, "expected one of ASGD"),
        (["SGD"], {}, "unknown optimizer"),
        ("LBFGS", {}, "many times a step"),
        ("Adam", {"wieght_decay": 0.1}, "did you mean 'weight_decay'"),
        ("Adam", {"lr": "1e-3"}, "lr must be a number of at least 0; got '1e-3'"),
        ("Adam", {"lr": float("nan")}, "lr must be"),
        ("Adam", {"betas": [0.9]}, "betas must be"),
        ("Adam", {"fused": True, "foreach": True}, "got both"),
        ("SGD", {"nesterov": True}, "needs a momentum"),
    ],
)
def test_a_bad_optimizer_is_refused_with_the_reason(name, arguments, message):
    with pytest.raises(InvalidGraph, match=message):
        optimizers.check(name, arguments)
