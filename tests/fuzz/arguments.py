"""Arguments for any operator, as plain data: first plausible ones, and then spoilt one by one."""

import math
import re
from typing import NamedTuple

import torch

LEAST, MOST = -(2**63), 2**63 - 1
INTEGERS = [0, 0, -1, -1, 1, 2, 3, 4, 5, -2, -7, 64, 2**31 - 1, 2**31, -(2**31), 2**32, 2**62]
INTEGERS += [MOST, LEAST]
FLOATS = [0.0, -1.0, 0.5, 1.0, 2.0, 1e-30, 1e30, -1e30, math.inf, -math.inf, math.nan]
DTYPES = ["float32", "float64", "float16", "bfloat16", "complex64", "bool"]
DTYPES += ["int64", "int64", "int32", "int16", "int8", "uint8"]

_TEXTS = {
    "UPLO": ["L", "U"],
    "approximate": ["none", "tanh"],
    "driver": ["gels", "gelsy", "gelsd", "gelss"],
    "equation": ["ij,jk", "ii", "...i,...i", "ij->"],
    "indexing": ["ij", "xy"],
    "interpolation": ["linear", "nearest", "lower"],
    "mode": ["constant", "reflect", "replicate", "circular", "reduced", "complete", "r"],
    "norm": ["ortho", "forward"],
    "padding": ["same", "valid"],
    "reduce": ["sum", "prod", "mean", "amax", "add", "multiply"],
    "rounding_mode": ["trunc", "floor"],
    "side": ["left", "right"],
}
_HOLDS_INTEGERS = re.compile("ind(ex|ices)|offsets|lengths|repeats|sorter|batch_sizes|pivots")
_IS_A_VECTOR = re.compile(r"bias|running_|^b_|offsets|lengths|vec|scale|zero_point|per_sample")


class T(NamedTuple):
    """A tensor, whose values repeat until it is full."""

    dtype: str
    shape: tuple
    values: tuple = (1, 0, 1)

    def __repr__(self):
        return f"T{self[:2] if self.values == self._field_defaults['values'] else self[:]}"

    def make(self):
        count, dtype = math.prod(self.shape), getattr(torch, self.dtype)
        values = [self._held(value, dtype) for value in self.values]
        return torch.tensor((values * count)[:count], dtype=dtype).view(self.shape)

    def _held(self, value, dtype):
        if dtype.is_floating_point or dtype.is_complex or dtype is torch.bool:
            return value
        bounds = torch.iinfo(dtype)
        return int(min(bounds.max, max(bounds.min, value)))


def made(value, make=T.make):
    if isinstance(value, list):
        return [made(item, make) for item in value]
    return make(value) if isinstance(value, T) else value


def plausible(parameters, rng):
    """Of one dtype and one size throughout, which is what most operators take."""
    like = T(rng.choice(["float32"] * 3 + ["int64"]), (2,) * rng.choice([1, 2, 2, 3, 4, 4, 5]))
    return {
        each.name: _plausible(each, like, rng)
        for each in parameters
        if not each.has_default_value() or rng.random() < 0.3
    }


def spoilt(arguments, parameters, rng):
    parameter = rng.choice(parameters)
    tensors = {name: value for name, value in arguments.items() if isinstance(value, T)}
    like = next(iter(tensors.values()), T("float32", (2, 2)))
    if tensors and rng.random() < 0.15:
        # Changed alike, they still agree with each other, and so get past the first checks.
        other = _spoilt(like, rng)
        field = next((f for f in T._fields if getattr(other, f) != getattr(like, f)), "dtype")
        alike = [name for name, t in tensors.items() if getattr(t, field) == getattr(like, field)]
        change = {field: getattr(other, field)}
        return arguments | {name: tensors[name]._replace(**change) for name in alike}
    old = arguments.get(parameter.name)
    if isinstance(old, T | list | int | float) and rng.random() < 0.85:
        return arguments | {parameter.name: _spoilt(old, rng)}
    return arguments | {parameter.name: _plausible(parameter, like, rng)}


def _plausible(parameter, like, rng):
    def of(kind):
        name, (outer, _, inner) = parameter.name, kind.removesuffix("]").partition("[")
        match outer:
            case "Optional":
                return None if rng.random() < 0.3 else of(inner)
            case "List":
                return [of(inner)] * (parameter.N or rng.choice([1, 2, len(like.shape)]))
            case "Tensor":
                dtype = "int64" if _HOLDS_INTEGERS.search(name) else like.dtype
                dtype = "bool" if name in ("mask", "condition") else dtype
                vector = _IS_A_VECTOR.search(name) or rng.random() < 0.15
                return T(dtype, (2,) if vector else like.shape)
            case "int" | "SymInt":
                return rng.choice([0, 1, 1] if re.search("pad|dim|dilat|group", name) else [1, 2])
            case "number":
                return rng.choice([1, 2, 0.5])
            case "float":
                return rng.choice([0.5, 1.0, 2.0])
            case "bool" | "SymBool":
                return rng.random() < 0.5
            case "str":
                return rng.choice(_TEXTS.get(name, ["fro", "nuc"]))
            case "ScalarType":
                return getattr(torch, rng.choice(DTYPES))
            case "MemoryFormat":
                return rng.choice([torch.contiguous_format, torch.channels_last])
        return None

    return of(str(parameter.real_type))


def _spoilt(value, rng):
    match value:
        case T():
            return _spoilt_tensor(value, rng)
        case bool():
            return not value
        case int():
            return rng.choice(INTEGERS)
        case float():
            return rng.choice(FLOATS)
        case [_, *_]:
            at = rng.randrange(len(value))
            item = _spoilt(value[at], rng)
            one = [*value[:at], item, *value[at + 1 :]]
            return rng.choice(
                [one, one, one, [item] * len(value), value[1:], value + value[:1], []]
            )
    return value


def _spoilt_tensor(tensor, rng):
    shape, choice = list(tensor.shape), rng.random()
    if choice < 0.15:
        return tensor._replace(dtype=rng.choice(DTYPES))
    if choice < 0.45:
        edge = rng.choice(FLOATS if "float" in tensor.dtype else [*INTEGERS, LEAST, LEAST, -1])
        return tensor._replace(values=rng.choice([(edge,), (0, edge), (edge, 1), (0, edge, 1)]))
    if choice < 0.8 and shape:
        shape[rng.randrange(len(shape))] = rng.choice([0, 0, 1, 1, 2, 3, 5, 33])
    else:
        shape = rng.choice([shape[1:], shape[:-1], [*shape, 2], [1, *shape], [], [0]])
    return tensor._replace(shape=tuple(shape)) if math.prod(shape) <= 4096 else tensor
