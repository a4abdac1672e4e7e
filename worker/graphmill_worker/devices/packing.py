"""Measures, once in a process, whether this processor runs a layer faster on a packed weight."""

import logging
import time
from collections.abc import Callable
from functools import cache, partial

import torch

from graphmill_worker import torch_internals
from graphmill_worker.devices.interface import Layer

log = logging.getLogger(__name__)

_LEAST_GAIN = 1.1
_ROUNDS = 6
"""The quickest counts, since the first sets the kernel up and any may be interrupted."""

Call = Callable[[], object]


@cache
def packing_pays(layer: Layer, dtype: str) -> bool:
    if not torch_internals.onednn_packs(dtype):
        return False
    if layer == "step":
        return True
    calls = (_linear if layer == "linear" else _convolution)(getattr(torch, dtype))
    rounds = [list(map(_seconds, calls)) for _ in range(_ROUNDS)]
    plain, packed = map(min, zip(*rounds, strict=True))
    log.debug("a %s %s layer runs %.2f times as fast packed", dtype, layer, plain / packed)
    return bool(plain / packed >= _LEAST_GAIN)


def _linear(dtype: torch.dtype) -> tuple[Call, Call]:
    rows, weight = torch.ones(256, 768, dtype=dtype), torch.ones(768, 768, dtype=dtype)
    return (
        partial(torch.nn.functional.linear, rows, weight),
        partial(torch_internals.packed_linear, rows, torch_internals.pack_weight(weight), None),
    )


def _convolution(dtype: torch.dtype) -> tuple[Call, Call]:
    image, weight = (
        torch.ones(shape, dtype=dtype).contiguous(memory_format=torch.channels_last)
        for shape in ((1, 512, 7, 7), (512, 512, 3, 3))
    )
    geometry = (1, 1), (1, 1), (1, 1), 1
    packed = torch_internals.pack_convolution_weight(weight, geometry, image.shape)
    return (
        partial(torch.conv2d, image, weight, padding=1),
        partial(torch_internals.onednn_convolution, image, packed, None, *geometry),
    )


def _seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
