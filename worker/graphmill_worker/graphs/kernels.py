"""Products on packed weights, with the sum and the ReLU that follow them.

A graph does not record its values' shapes, so these look as they run. What oneDNN is not sure to
take goes to torch's own operator, which gives the answer or the usual error.

What follows a product overwrites its result. oneDNN could do that in the same pass, but its ReLU
turns a NaN into 0, and its sum and GELU are no faster so.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from graphmill_worker import torch_internals
from graphmill_worker.torch_internals import pack_convolution_weight, packed_layout

Geometry = tuple[Any, ...]
"""A convolution's padding, stride, dilation and groups."""


def linear(input: Tensor, weight: Tensor, bias: Tensor | None, *then: Any) -> Tensor:
    if input.dtype == weight.dtype and input.dim() and input.size(-1) == weight.size(1):
        return _finished(torch_internals.packed_linear(input, weight, bias), *then)
    return _finished(torch.nn.functional.linear(input, weight.to_dense(), bias), *then)


def convolution(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, *then: Any
) -> Tensor:
    padding, stride, dilation, groups = geometry
    is_images = input.dim() == 4 and 0 not in input.shape and input.dtype == weight.dtype
    if not is_images or input.size(1) != weight.size(1) * groups:
        result = torch.conv2d(input, weight.to_dense(), bias, stride, padding, dilation, groups)
        return _finished(result, *then)
    if weight.is_mkldnn:
        _repack(weight, geometry, input.shape)
    return _finished(torch_internals.onednn_convolution(input, weight, bias, *geometry), *then)


def folded_weight(
    weight: Tensor, gain: Tensor | None, variance: Tensor | None, epsilon: float, geometry: Geometry
) -> Tensor:
    """A convolution's, packed. With a `variance`, it is scaled as that batch norm would scale."""
    if variance is not None:
        weight = weight * _scale(gain, variance, epsilon).reshape(-1, 1, 1, 1)
    return pack_convolution_weight(weight, geometry)


def folded_bias(
    mean: Tensor,
    bias: Tensor | None,
    gain: Tensor | None,
    shift: Tensor | None,
    variance: Tensor,
    epsilon: float,
) -> Tensor:
    scaled = (-mean if bias is None else bias - mean) * _scale(gain, variance, epsilon)
    return scaled if shift is None else scaled + shift


def _scale(gain: Tensor | None, variance: Tensor, epsilon: float) -> Tensor:
    return (1 if gain is None else gain) / torch.sqrt(variance + epsilon)


def _repack(weight: Tensor, geometry: Geometry, input: torch.Size) -> None:
    """oneDNN chooses its blocks by the input's shape. From other blocks it runs five times slower.

    Every holder of the weight gets the new blocks, with the same values.
    """
    if packed_layout(weight) != _layout_for(weight.shape, geometry, input):
        weight.data = pack_convolution_weight(weight.to_dense(), geometry, input)


@lru_cache(4096)
def _layout_for(weight: torch.Size, geometry: Geometry, input: torch.Size) -> bytes:
    blank = torch.empty(weight, memory_format=torch.channels_last)
    return packed_layout(pack_convolution_weight(blank, geometry, input))


def _finished(result: Tensor, added: Any, in_place: bool, relu: bool) -> Tensor:
    """Nothing else reads `result`, so it is overwritten wherever that gives the same."""
    if added is not None:
        is_alike = isinstance(added, Tensor) and added.dtype == result.dtype
        fits = in_place or (is_alike and added.shape == result.shape)
        result = result.add_(added) if fits else result + added
    return result.relu_() if relu else result
