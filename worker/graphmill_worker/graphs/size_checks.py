"""Checks that read sizes and plain arguments, and no tensor's values.

So they never wait for a device, and tracing turns them into conditions of a compiled build.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool | None,
) -> None:
    channels = input.size(1)
    _count(channels, weight=weight, bias=bias, running_mean=running_mean, running_var=running_var)
    if not training and (running_mean is None or running_var is None):
        raise ValueError("expected running_mean and running_var, since this is not training")


def weight_norm(v: Tensor, g: Tensor, dim: int) -> None:
    # Along any other axis, torch broadcasts.
    if dim in (0, v.dim() - 1):
        _filled(v=v)
        _count(v.size(dim), g=g)


def attention(key: Tensor, value: Tensor) -> None:
    if key.size(-2) != value.size(-2):
        raise ValueError(f"expected a value for each of {key.size(-2)} keys; got {value.size(-2)}")


def flash_attention(query: Tensor, key: Tensor, value: Tensor) -> None:
    _rank(4, query=query, key=key)
    _shape((query.size(0), *key.shape[1:]), key=key, value=value)
    if 0 in (*query.shape[1:], *key.shape[1:]) or query.size(1) % key.size(1):
        raise ValueError(
            "expected no empty axis but the batch, and the key's heads to divide the query's; "
            f"got a query of {list(query.shape)} and a key of {list(key.shape)}"
        )


def fused_attention(
    num_head: int | None, num_heads: int | None, qkv_weight: Tensor, qkv_bias: Tensor
) -> None:
    if 0 in (num_head, num_heads):
        raise ValueError("expected at least one head; got 0")
    if qkv_bias.dtype != qkv_weight.dtype:
        raise ValueError(f"expected qkv_bias to be {qkv_weight.dtype}; got {qkv_bias.dtype}")


def recurrent_cell(gates: int, input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor) -> None:
    for state in hx if isinstance(hx, list) else [hx]:
        _rank(2, input=input, hx=state)
        _shape((gates * state.size(1), input.size(1)), w_ih=w_ih)
        _shape((gates * state.size(1), state.size(1)), w_hh=w_hh)


def recurrent(
    gates: int,
    input: Tensor | None,
    data: Tensor,
    batch_sizes: Tensor,
    hx: Any,
    params: list[Tensor],
    has_biases: bool,
    num_layers: int,
    bidirectional: bool,
    batch_first: bool | None,
) -> None:
    """A packed sequence comes as `data` and `batch_sizes`, in place of `input`."""
    hidden, cell = hx if isinstance(hx, list) else (hx, hx)
    if input is None:
        _rank(2, data=data)
        _filled(batch_sizes=batch_sizes)
        rows, features = hidden.size(1), data.size(1)
    else:
        _rank(3, input=input)
        rows, features = input.size(0 if batch_first else 1), input.size(2)
    directions = 2 if bidirectional else 1
    for state in (hidden, cell):
        _shape((num_layers * directions, rows, state.size(-1)), hx=state)
    width, projected = cell.size(2), hidden.size(2)
    later = [(gates * width, projected), *[(gates * width,)] * (2 if has_biases else 0)]
    later += [(projected, width)] if projected != width else []
    if len(params) != (count := num_layers * directions * (1 + len(later))):
        raise ValueError(f"expected {count} params; got {len(params)}")
    given = iter(params)
    for at in range(num_layers * directions):
        first = (gates * width, features if at < directions else projected * directions)
        for shape in (first, *later):
            _shape(shape, params=next(given))


def bags(indices: Tensor, offsets: Tensor, include_last_offset: bool) -> None:
    _rank(1, indices=indices)
    if offsets.numel() <= include_last_offset and indices.numel():
        raise ValueError(f"expected offsets of at least one bag for {indices.numel()} indices")


def fourier(self: Tensor, dim: list[int], last_dim_size: int | None) -> None:
    if len(set(dim)) < len(dim) or not all(0 <= axis < self.dim() for axis in dim):
        raise IndexError(f"expected distinct axes from 0 to {self.dim() - 1}; got {dim}")
    if not dim and (last_dim_size is not None or not self.is_complex()):
        raise IndexError("expected at least one axis")
    if last_dim_size is not None and not 0 < last_dim_size < 2 * self.size(dim[-1]):
        raise ValueError(f"{self.size(dim[-1])} frequencies cannot give {last_dim_size} values")


def distances(self: Tensor) -> None:
    _rank(2, self=self)
    if _learns(self) and self.size(0) == 0:
        raise ValueError("expected at least one row, since a gradient is wanted")


def antialiasing(
    self: Tensor | None, output_size: list[int], scales_h: float | None, scales_w: float | None
) -> None:
    for axis, scale in ((-2, scales_h), (-1, scales_w)):
        # The size may have been rounded up.
        if self is not None and scale and 0 < self.size(axis) * scale <= output_size[axis] - 1:
            raise ValueError(f"{self.size(axis)} scaled by {scale} is not {output_size[axis]}")


def is_dilated(arguments: Mapping[str, Any], device: torch.device) -> bool:
    dilation = arguments.get("dilation", 1)
    return device.type == "cpu" and any(gap != 1 for gap in _each(1, dilation))


def windows(
    axes: int,
    self: Tensor,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
) -> None:
    """A window that steps over the whole input gives -inf, whose gradient is written outside it."""
    if not _learns(self):
        return
    lists = (_each(axes, of) for of in (kernel_size, stride or kernel_size, padding, dilation))
    for size, kernel, step, pad, gap in zip(self.shape[-axes:], *lists, strict=True):
        end = size + pad - gap * (kernel - 1) + (step - 1 if ceil_mode else 0)
        if gap > size and any(start % gap >= size for start in range(-pad, min(0, end), step)):
            raise ValueError(f"dilation {gap} leaves a window only padding, which has no gradient")


def has_divisor(arguments: Mapping[str, Any], device: torch.device) -> bool:
    return device.type == "cpu" and arguments.get("divisor_override") is not None


def average(self: Tensor, divisor_override: int) -> None:
    if divisor_override == -1 and not self.is_floating_point():
        raise OverflowError("a sum of integers divided by -1 may not fit: negate the sum instead")


def same_out(self: Tensor, out: Tensor | None) -> None:
    if out is not None:
        _shape(self.shape, out=out)


def _learns(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _each(axes: int, value: int | list[int]) -> list[int]:
    values = value if isinstance(value, list) else [value]
    return values * axes if len(values) == 1 else values


def _count(count: int, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.numel() != count:
            raise ValueError(f"expected {name} to have {count} elements; got {tensor.numel()}")


def _filled(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.numel() == 0:
            raise ValueError(f"expected {name} to have elements; got {list(tensor.shape)}")


def _rank(rank: int, /, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.dim() != rank:
            raise ValueError(f"expected {name} to be {rank}-dimensional; got {list(tensor.shape)}")


def _shape(shape: Sequence[int], /, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.shape != shape:
            raise ValueError(f"expected {name} of shape {list(shape)}; got {list(tensor.shape)}")
