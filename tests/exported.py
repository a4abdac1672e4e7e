"""Runs a converted model as a worker would, and plain PyTorch beside it."""

import copy

import torch
from torch.utils import _pytree as pytree

from graphmill_models.graph import graphs, validation
from graphmill_models.graph.precision import plan
from graphmill_models.tensors import TensorSpec
from graphmill_worker.graphs.modules import build_module

CPU = torch.device("cpu")


def load_variables(converted):
    """Each variable's value, from the bytes that would be uploaded."""
    values = {}
    for variable in converted.graph.variables:
        data, dtype = converted.weights[variable.name](), getattr(torch, variable.dtype)
        assert len(data) == variable.nbytes
        flat = (
            torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.zeros(0, dtype=dtype)
        )
        values[variable.name] = flat.reshape(variable.shape)
    return values


def specs_of(graph, inputs):
    return {
        port.name: TensorSpec(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
        for port, tensor in zip(graph.signature.inputs, inputs, strict=True)
    }


class Built:
    """A graph that went through its wire format, with variables that last between calls."""

    def __init__(self, converted, precision=None):
        data = graphs.encode(converted.graph)
        self.graph = validation.parse(data, graphs.custom_operators(converted.graph))
        self.variables = load_variables(converted)
        for name in plan(self.graph).variables if precision else ():
            self.variables[name] = self.variables[name].to(precision)
        self.module = build_module(self.graph, CPU, precision)

    def __call__(self, *inputs):
        self.graph.signature.check(specs_of(self.graph, inputs))
        return self.module(*self.variables.values(), *(x.clone() for x in inputs))


def flat_tensors(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def assert_matches(built, model, *args, **kwargs):
    """The same outputs from the same seed, in the dtypes that the signature promises."""
    torch.manual_seed(0)
    expected = flat_tensors(model(*copy.deepcopy(args), **kwargs))
    torch.manual_seed(0)
    got = built(*flat_tensors((args, kwargs)))
    torch.testing.assert_close(list(got), expected, equal_nan=True, rtol=1e-4, atol=1e-4)
    assert [getattr(torch, port.dtype) for port in built.graph.signature.outputs] == [
        tensor.dtype for tensor in got
    ]


class Function(torch.nn.Module):
    """A module from a function that is given the module and its inputs."""

    def __init__(self, function, buffers=None, **attributes):
        super().__init__()
        self.function = function
        for name, value in (buffers or {}).items():
            self.register_buffer(name, value)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x, y=None):
        return self.function(self, x) if y is None else self.function(self, x, y)
