"""A device that computes with real values, and refuses what CUDA refuses.

Its tensors say that they are on `meta`, since torch without CUDA cannot differentiate others.
Which kernels it lacks comes from the list that torch's own dispatcher is generated from.
"""

from functools import cache
from importlib.resources import files

import torch
import yaml
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from graphmill_worker.torch_internals import schema_of

aten = torch.ops.aten

ELSEWHERE = torch.device("meta")
_FOR_FLOATS_ONLY = {aten.addmm, aten.addmm_, aten.bmm, aten.mm, aten.max_pool2d_with_indices}


@cache
def registrations():
    """For each overload, such as `add.Tensor`, the dispatch keys that have a kernel."""
    text = files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_text()
    entries = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    by_name = {entry["func"].partition("(")[0]: entry for entry in entries}

    def keys(entry):
        found = {key.strip() for listed in entry.get("dispatch", ()) for key in listed.split(",")}
        if "ufunc_inner_loop" in entry:
            found |= {"CPU", "CUDA"}
        if delegate := entry.get("structured_delegate"):
            found |= keys(by_name[delegate])
        return found or {"CompositeImplicitAutograd"}

    return {name: keys(entry) for name, entry in by_name.items()}


def lacks_cuda_kernel(overload):
    keys = registrations().get(overload, ())
    return "CPU" in keys and not any(key == "CUDA" or key.startswith("Composite") for key in keys)


class Remote(torch.Tensor):
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        made = cls._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device=ELSEWHERE, **layout
        )
        made.held = held
        return made

    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        raise AssertionError("use it under Elsewhere")


class Elsewhere(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        remote = {id(tensor.held): tensor for tensor in tensors if isinstance(tensor, Remote)}
        if remote:
            _refuse_as_cuda_would(op, tensors)
        goes_there = kwargs["device"] == ELSEWHERE if kwargs.get("device") else bool(remote)
        if kwargs.get("device"):
            kwargs["device"] = torch.device("cpu")
        args, kwargs = tree_map_only(Remote, lambda tensor: tensor.held, (args, kwargs))
        result = op(*args, **kwargs)
        if not goes_there:
            return result
        return tree_map_only(
            torch.Tensor, lambda t: remote[id(t)] if id(t) in remote else Remote(t), result
        )


def _refuse_as_cuda_would(op, tensors):
    if lacks_cuda_kernel(op.name().removeprefix("aten::")):
        raise NotImplementedError(f"could not run {schema_of(op).name} on CUDA")
    if op.overloadpacket in _FOR_FLOATS_ONLY and not tensors[0].is_floating_point():
        raise NotImplementedError(f"{op} is not implemented for {tensors[0].dtype}")
    if op.overloadpacket is aten.convolution and not tensors[0].is_floating_point():
        raise RuntimeError("cuDNN has no such data type")
    if op.overloadpacket is aten.histc and tensors[0].dtype is torch.float16:
        raise RuntimeError("HalfTensor is not supported")
    if op.overloadpacket is aten.histc and tensors[0].dtype is torch.bfloat16:
        raise NotImplementedError("histc is not implemented for bfloat16")
    if op is aten.randint_like.Tensor and not tensors[1].is_cpu:
        raise RuntimeError("high must be on the CPU")
    if op is not aten.copy_.default and any(t.dim() and t.is_cpu for t in tensors):
        raise RuntimeError(f"{op} expected all tensors to be on the same device")
