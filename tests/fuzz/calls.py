"""One call of an operator, as plain data, and the ways in which a worker makes it."""

import math
from typing import NamedTuple

import torch

from graphmill_models.graph import nodes
from graphmill_models.graph.graphs import Graph
from graphmill_models.graph.signatures import Port, Signature
from graphmill_worker.graphs.modules import build_module, release_module
from graphmill_worker.graphs.schemas import resolve_operator
from graphmill_worker.ops.manager import apply
from graphmill_worker.torch_internals import tree_leaves
from tests.fuzz.arguments import T, made


class Call(NamedTuple):
    op: str
    arguments: dict
    way: str = "op"
    """As a single `op`, `backward` too, as a `graph`, or on `meta` tensors as an op is sized."""

    def run(self, place=lambda tensor: tensor):
        """Gives the outputs, followed by any gradients. `place` may move a tensor in memory."""
        device, tensors = torch.device("meta" if self.way == "meta" else "cpu"), []

        def make(plain):
            tensor = plain.make().to(device) if self.way == "meta" else place(plain.make())
            if self.way == "backward" and tensor.is_floating_point():
                tensor = tensor.detach().requires_grad_()
            tensors.append(tensor)
            return tensor

        arguments = {name: made(value, make) for name, value in self.arguments.items()}
        if self.way == "graph":
            module = build_module(self.graph(), device)
            release_module(module)
            result = module(*tensors)
        else:
            result = apply(resolve_operator(self.op), arguments, device)
        # A view outside its storage crashes only when it is read.
        outputs = [x.clone() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        for output in outputs:
            if output.requires_grad:
                output.sum().abs().backward(retain_graph=True)
        return outputs + [tensor.grad for tensor in tensors if tensor.grad is not None]

    def graph(self):
        """A graph of this one node, whose inputs are the tensors."""
        ports = []

        def encode(value):
            match value:
                case T():
                    ports.append(Port(f"x{len(ports)}", value.dtype, value.shape))
                    return nodes.Ref(ports[-1].name)
                case list():
                    return [encode(item) for item in value]
                case float() if not math.isfinite(value):
                    return nodes.NonFinite(str(value))
                case torch.dtype():
                    return nodes.DType(str(value).removeprefix("torch."))
                case torch.memory_format():
                    return nodes.MemoryFormat(str(value).removeprefix("torch."))
            return value

        kwargs = {name: encode(value) for name, value in self.arguments.items()}
        node = nodes.Node("y", self.op, kwargs=kwargs)
        body = nodes.Block([port.name for port in ports], [node], [nodes.Ref("y")])
        return Graph(signature=Signature(ports, []), variables=[], body=body)
