"""Runs a converted graph node by node, so that what is checked is what a worker will be sent."""

import builtins
import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch

from graphmill_models.graph import nodes, operators
from graphmill_models.graph.nodes import Block, Node

_PYTHON_MODULES = {"builtins": builtins, "math": math, "operator": operator, "torch": torch}

Observer = Callable[[Node, Any], None]
"""Is shown each node's result."""


class Interpreter:
    def __init__(self, device: torch.device, observer: Observer | None = None) -> None:
        self._device, self._observer = device, observer

    def run(self, block: Block, inputs: Sequence[Any]) -> list[Any]:
        values = dict(zip(block.inputs, inputs, strict=True))
        last_use = {name: n.name for n in block.nodes for name in nodes.references(*n.arguments())}
        last_use |= dict.fromkeys(nodes.references(*block.outputs), "")
        for node in block.nodes:
            args = self._argument(node.args, values)
            kwargs = {name: self._argument(value, values) for name, value in node.kwargs.items()}
            values[node.name] = self._call(node.op, args, kwargs)
            if self._observer:
                self._observer(node, values[node.name])
            for name in nodes.references(*node.arguments()):
                if last_use[name] == node.name:
                    values.pop(name, None)
        return [self._argument(output, values) for output in block.outputs]

    def _call(self, op: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        namespace, *path = op.split(".")
        if op in operators.CONTROL_FLOW:
            return getattr(self, f"_{path[0]}")(*args)
        if op == operators.GETITEM or op in operators.ARITHMETIC:
            return getattr(_PYTHON_MODULES[namespace], path[0])(*args)
        if op == "aten.view.default":
            return kwargs["self"].reshape(kwargs["size"])  # As a worker does, for any strides.
        return reduce(getattr, path, getattr(torch.ops, namespace))(**kwargs)

    def _cond(self, test: Any, if_true: Block, if_false: Block, operands: list[Any]) -> list[Any]:
        return self.run(if_true if test else if_false, operands)

    def _while_loop(self, test: Block, body: Block, carried: list[Any], rest: list[Any]) -> Any:
        while self.run(test, [*carried, *rest])[0]:
            carried = self.run(body, [*carried, *rest])
        return carried

    def _map_impl(self, body: Block, sliced: list[Any], rest: list[Any]) -> list[Any]:
        return self._scan(body, [], sliced, rest)

    def _scan(
        self, body: Block, carried: list[Any], sliced: list[Any], rest: list[Any]
    ) -> list[Any]:
        steps = []
        for slices in zip(*sliced, strict=True):
            results = self.run(body, [*carried, *slices, *rest])
            carried = results[: len(carried)]
            steps.append(results[len(carried) :])
        return [*carried, *map(torch.stack, zip(*steps, strict=True))]

    def _wrap_with_autocast(
        self, dtype: torch.dtype, enabled: bool, body: Block, operands: list[Any]
    ) -> list[Any]:
        with torch.autocast(self._device.type, dtype, enabled):
            return self.run(body, operands)

    def _argument(self, argument: Any, values: dict[str, Any]) -> Any:
        match argument:
            case nodes.Ref(name):
                return values[name]
            case list():
                return [self._argument(item, values) for item in argument]
            case nodes.NonFinite(value):
                return float(value)
            case nodes.Complex(real, imag):
                return complex(*self._argument([real, imag], values))
            case nodes.DType(name) | nodes.MemoryFormat(name):
                return getattr(torch, name)
            case nodes.Device():
                return self._device
        return argument
