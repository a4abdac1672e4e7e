"""From a single op's plain data to one overload of an allowed operator, and its arguments."""

from collections.abc import Mapping
from typing import Any

import torch

from graphmill_models.errors import InvalidGraph, InvalidInput
from graphmill_models.graph import operators
from graphmill_models.tensors import ITEM_BYTES
from graphmill_worker.data.tensors import spec_of
from graphmill_worker.graphs.schemas import overloads_of, resolve_operator
from graphmill_worker.ops import plugins
from graphmill_worker.torch_internals import (
    OpOverload,
    chosen_overload,
    fits_schema,
    has_kernel,
    schema_of,
)

_STRICT_TYPES = {"bool": bool, "ScalarType": torch.dtype, "MemoryFormat": torch.memory_format}
"""`torch.ops` takes any integer for these, where `torch.std(x, 1)` means an axis by it."""


def qualified(name: str) -> str:
    """`matmul` is short for `aten.matmul`, and `sum.dim_IntList` for `aten.sum.dim_IntList`."""
    short = f"aten.{name}"
    is_short = "." not in name or (operators.is_allowed(short) and not _is_allowed(name))
    return short if is_short else name


def decode(value: Any, inputs: Mapping[str, torch.Tensor], depth: int = 0) -> Any:
    """One argument of a `Call`, with its special mappings replaced."""
    match value:
        case None | bool() | int() | float() | str():
            return value
        case list() | tuple() if depth < 2:
            return [decode(item, inputs, depth + 1) for item in value]
        case {"tensor": str(name)} if name in inputs:
            return inputs[name]
        case {"dtype": str(name)} if name in ITEM_BYTES:
            return getattr(torch, name)
        case {"complex": [int() | float() as real, int() | float() as imaginary]}:
            return complex(real, imaginary)
    raise InvalidInput(
        "an argument of a single op is a number, text, None, a dtype, one of the job's tensors "
        f"or a list of these; got {value!r:.200}"
    )


def resolve(name: str, args: list[Any], kwargs: dict[str, Any]) -> OpOverload:
    """The overload that is named, or else the one that torch picks for these arguments."""
    if not _is_allowed(name):
        raise InvalidInput(
            f"the operator {name[:200]} is not allowed; expected an aten operator that only "
            "computes, such as 'matmul', or one that a plug-in on the worker allows"
        )
    try:
        found = resolve_operator(name)
    except InvalidGraph as error:
        raise InvalidInput(str(error)) from None
    overloads = [found] if isinstance(found, OpOverload) else overloads_of(found)
    usable = [overload for overload in overloads if _computes(overload)]
    # Only torch's own choice knows which operators take a number in place of a tensor.
    chosen = found if isinstance(found, OpOverload) else chosen_overload(found, args, kwargs)
    for overload in sorted(usable, key=lambda overload: overload is not chosen):
        fits = overload is chosen or fits_schema(overload, by_name(overload, args, kwargs))
        if fits and _fits_strictly(overload, args, kwargs):
            return overload
    got = [*map(_described, args), *(f"{k}={_described(v)}" for k, v in kwargs.items())]
    expected = " or ".join(str(schema_of(overload)) for overload in usable)
    raise InvalidInput(
        f"{name} cannot take ({', '.join(got):.400}); "
        f"expected {expected or 'an overload on tensors, with no out argument'}"
    )


def by_name(overload: OpOverload, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments in the order of the schema, and under its names."""
    parameters = {parameter.name: parameter for parameter in schema_of(overload).arguments}
    given = dict(zip(parameters, args, strict=False)) | kwargs
    return {name: _listed(given[name], parameters[name]) for name in parameters if name in given}


def _listed(value: Any, parameter: Any) -> Any:
    """As in `torch.conv2d(..., padding=1)`, one integer stands for a list of them."""
    if type(value) is int and "List[int]" in str(parameter.type):
        return [value] * (parameter.N or 1)
    return value


def _is_allowed(name: str) -> bool:
    return operators.is_allowed(name, plugins.registry().operators)


def _computes(overload: Any) -> bool:
    """Leaves out TorchScript's overloads on lists and strings, and those that fill an `out`."""
    writes_out = any(parameter.is_out for parameter in schema_of(overload).arguments)
    return not writes_out and has_kernel(overload)


def _fits_strictly(overload: OpOverload, args: list[Any], kwargs: dict[str, Any]) -> bool:
    parameters = schema_of(overload).arguments
    positional = sum(not parameter.kwarg_only for parameter in parameters)
    given = by_name(overload, args, kwargs)
    if len(args) > positional or len(given) != len(args) + len(kwargs):
        return False
    for parameter in parameters:
        if parameter.name not in given and not parameter.has_default_value():
            return False
        kind = str(parameter.real_type).removeprefix("Optional[").removesuffix("]")
        value = given.get(parameter.name)
        if value is not None and not isinstance(value, _STRICT_TYPES.get(kind, object)):
            return False
    return True


def _described(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_described, value))}]"
    return str(spec_of(value)) if isinstance(value, torch.Tensor) else repr(value)
