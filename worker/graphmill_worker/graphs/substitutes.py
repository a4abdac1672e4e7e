"""What a GPU calls in place of an operator that torch runs only, or otherwise, on a CPU.

A graph names no device, and was most likely exported and checked on a CPU. So it must give the same
answer on a GPU, even where plain PyTorch would refuse it there.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from graphmill_models.graph import operators
from graphmill_worker.data.floats import is_inexact
from graphmill_worker.torch_internals import OpOverload, schema_of, tree_leaves, tree_map_only

Arguments = dict[str, Any]
Substitute = Callable[[OpOverload, Arguments], Any]

CPU_ATTENTION = "aten._scaled_dot_product_flash_attention_for_cpu"


def callable_for(op: OpOverload, device: torch.device, first_only: bool = False) -> Any:
    """It is called as the operator is. With `first_only`, no other result of it is read."""
    return op if device.type == "cpu" else _off_the_cpu(op, first_only)


@cache
def _off_the_cpu(op: OpOverload, first_only: bool) -> Any:
    family = operators.family(str(op))
    names = [parameter.name for parameter in schema_of(op).arguments]
    substitute = _attention if family == CPU_ATTENTION and first_only else SUBSTITUTES.get(family)

    def substituted(*args: Any, **kwargs: Any) -> Any:
        return (substitute or _on_host)(op, dict(zip(names, args, strict=False)) | kwargs)

    def tried_first(*args: Any, **kwargs: Any) -> Any:
        try:
            return op(*args, **kwargs)
        except RuntimeError as error:
            # cuDNN refuses integers in words of its own.
            tensors = (leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor))
            if not isinstance(error, NotImplementedError) and any(map(is_inexact, tensors)):
                raise
        return substituted(*args, **kwargs)

    return substituted if substitute else tried_first if family in INCOMPLETE else op


def _on_host(op: OpOverload, arguments: Arguments) -> Any:
    """Its results go back to the device, and so does what it writes in place."""
    device = next(leaf.device for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor))
    copies = tree_map_only(Tensor, Tensor.cpu, arguments)
    result, written = op(**copies), {}
    for name in (parameter.name for parameter in schema_of(op).arguments if parameter.is_write):
        target, copy = arguments[name], copies[name]
        target = target if target.shape == copy.shape else target.resize_(copy.shape)
        written[id(copy)] = target.copy_(copy)
    return tree_map_only(
        Tensor, lambda t: written[id(t)] if id(t) in written else t.to(device), result
    )


def _reading_on_host(name: str, op: OpOverload, arguments: Arguments) -> Any:
    """For an argument that is a tensor in some overloads, and that torch reads as plain numbers."""
    if isinstance(value := arguments.get(name), Tensor):
        arguments[name] = value.cpu()
    return op(**arguments)


def _least_squares(op: OpOverload, arguments: Arguments) -> Any:
    """CUDA has only `gels`, which is silently wrong for a matrix that lacks full rank."""
    return op(**arguments) if arguments.get("driver") == "gels" else _on_host(op, arguments)


def _counts(op: OpOverload, arguments: Arguments) -> Any:
    """CUDA has neither 16-bit float, and refuses fp16 with the same error type as a mistake."""
    is_lacking = arguments["self"].dtype in (torch.float16, torch.bfloat16)
    return _on_host(op, arguments) if is_lacking else op(**arguments)


def _recurrent(op: OpOverload, arguments: Arguments) -> Any:
    """cuDNN wants contiguous states, and has a backward pass only for a layer in training."""
    arguments["hx"] = tree_map_only(Tensor, Tensor.contiguous, arguments["hx"])
    if torch.is_grad_enabled() and not arguments["train"]:
        arguments |= {"train": True, "dropout": 0.0}
    # Torch's switch for deterministic kernels does not cover cuDNN's recurrent ones.
    was_enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = was_enabled and not torch.are_deterministic_algorithms_enabled()
    try:
        return _reading_on_host("batch_sizes", op, arguments)
    finally:
        torch.backends.cudnn.enabled = was_enabled


def _attention(op: OpOverload, arguments: Arguments) -> Any:
    """By whichever kernel the device has. None of them gives the second result, a logsumexp."""
    query, key, value = (arguments[name] for name in ("query", "key", "value"))
    mask, is_causal = arguments.get("attn_mask"), arguments.get("is_causal", False)
    if arguments.get("dropout_p") or (mask is not None and not mask.is_floating_point()):
        return _on_host(op, arguments)  # For its refusal.
    if mask is not None and is_causal:
        seen = query.new_ones((query.size(2), key.size(2)), dtype=torch.bool).tril()
        mask, is_causal = mask.where(seen, -torch.inf), False
    # The CPU's kernel adds a float32 mask to scores of any precision. CUDA's want one dtype.
    dtype = query.dtype if mask is None else torch.promote_types(query.dtype, mask.dtype)
    output = scaled_dot_product_attention(
        query.to(dtype),
        key.to(dtype),
        value.to(dtype),
        None if mask is None else mask.to(dtype),
        is_causal=is_causal,
        scale=arguments.get("scale"),
        enable_gqa=bool(query.size(1) != key.size(1)),
    )
    return output.to(query.dtype), output.new_empty(0)


SUBSTITUTES: dict[str, Substitute] = {
    CPU_ATTENTION: _on_host,
    "aten.histc": _counts,
    "aten.histogram": _on_host,
    "aten.linalg_lstsq": _least_squares,
    "aten.randint_like": partial(_reading_on_host, "high"),
    "aten.tensor_split": partial(_reading_on_host, "tensor_indices_or_sections"),
    **dict.fromkeys(("aten.gru", "aten.lstm", "aten.rnn_relu", "aten.rnn_tanh"), _recurrent),
}

_INCOMPLETE = """
    _upsample_bicubic2d_aa _upsample_bilinear2d_aa addbmm addbmm_ addmm addmm_ addmv addmv_ angle
    avg_pool1d avg_pool2d avg_pool3d baddbmm baddbmm_ bilinear bmm chain_matmul dot einsum
    igamma igamma_ igammac igammac_ inner linalg_matmul linalg_matrix_power linalg_multi_dot linear
    matmul matrix_power max_pool2d max_pool2d_with_indices max_pool3d max_pool3d_with_indices mm mv
    narrow_copy scatter_reduce scatter_reduce_ special_gammainc special_gammaincc tensordot
    upsample_bicubic2d upsample_bilinear2d vdot
"""
INCOMPLETE = operators.CONVOLUTIONS | {f"aten.{name}" for name in _INCOMPLETE.split()}
"""CUDA lacks some of their dtypes or overloads, most often the integers. Those go to the host.

Torch's own tests list each operator's dtypes on both, in `common_methods_invocations.op_db`.
"""
