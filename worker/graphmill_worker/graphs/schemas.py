"""From an allowed operator's name to the torch operator, and from named arguments to its call."""

import builtins
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from graphmill_models.errors import InvalidGraph
from graphmill_models.graph import operators
from graphmill_worker.graphs import attention
from graphmill_worker.torch_internals import OpOverload, has_operator, schema_of

_PYTHON_MODULES = {"builtins": builtins, "math": math, "operator": operator, "torch": torch}

_PLACEMENT_DEFAULTS = ("generator", "layout", "pin_memory")
"""Arguments that are the worker's to choose."""

attention.register()


def resolve_operator(name: str) -> Any:
    """`aten.add.Tensor` gives that overload, and `aten.add` the packet that picks among them.

    A custom operator resolves if this process has registered it: `parse` says which may run.
    """
    if not (operators.is_allowed(name) or operators.is_custom(name)):
        raise InvalidGraph(f"the operator {name[:200]} is not allowed")
    namespace, base, *overload = name.split(".")
    if not has_operator(namespace, base):
        raise InvalidGraph(
            f"this worker's torch {torch.__version__} has no operator {namespace}.{base}. "
            "Install the package that defines it on the workers"
        )
    packet = getattr(getattr(torch.ops, namespace), base)
    if not overload:
        return packet
    if overload[0] not in packet.overloads():
        raise InvalidGraph(
            f"{namespace}.{base} has no overload {overload[0]!r} in this worker's torch "
            f"{torch.__version__}; expected one of {packet.overloads()}"
        )
    return getattr(packet, overload[0])


def overloads_of(packet: Any) -> list[OpOverload]:
    return [getattr(packet, name) for name in packet.overloads()]


def resolve_arithmetic(name: str) -> Callable[..., Any]:
    if name not in operators.ARITHMETIC and name != operators.GETITEM:
        raise InvalidGraph(f"the operator {name[:200]} is not allowed")
    module, function = name.split(".")
    resolved: Callable[..., Any] = getattr(_PYTHON_MODULES[module], function)
    return resolved


def bind(
    op: OpOverload, given: Mapping[str, Any], device: torch.device
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Arguments for a call on `device`. Keywords are the schema's strings, not the graph's."""
    parameters = schema_of(op).arguments
    if unknown := given.keys() - {parameter.name for parameter in parameters}:
        raise InvalidGraph(
            f"{op} takes {[parameter.name for parameter in parameters]} in this worker's torch "
            f"{torch.__version__}; got {sorted(unknown)}"
        )
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    for position, parameter in enumerate(parameters):
        optional = parameter.has_default_value()
        if str(parameter.type) in ("Device", "Optional[Device]"):
            value: Any = device
        elif optional and (parameter.name not in given or parameter.name in _PLACEMENT_DEFAULTS):
            continue
        elif parameter.name in given:
            value = given[parameter.name]
        else:
            raise InvalidGraph(f"{op} needs the argument {parameter.name!r}")
        if position == len(args) and not parameter.kwarg_only:
            args.append(value)
        else:
            kwargs[parameter.name] = value
    return tuple(args), kwargs
