"""Decides, on real batches, whether another way to run a graph may take over from the present."""

import statistics
import time
from collections.abc import Sequence

import torch

from graphmill_models.independence import close
from graphmill_worker.data import floats
from graphmill_worker.data.tensors import as_array
from graphmill_worker.devices.interface import Device, Outputs, Runner

TIMED_ROUNDS = 3
"""They follow one round that is not timed, in which kernels are chosen and memory is mapped."""

LEAST_GAIN = 1.03

_TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float64: 1e-9}
_FLOAT32_TOLERANCE = 1e-4


class Trial:
    """Until it is decided, each batch runs both ways and gets the incumbent's answer."""

    def __init__(self, device: Device, challenger: Runner, *, must_gain: bool) -> None:
        self.won = False
        self.rejection: str | None = None
        self._device, self._challenger, self._must_gain = device, challenger, must_gain
        self._gains: list[float] = []

    def run(
        self, incumbent: Runner, variables: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]
    ) -> Outputs:
        # A graph may write its inputs. If the incumbent raises, the batch is at fault.
        copies = [tensor.clone() for tensor in inputs]
        expected, before = timed(self._device, incumbent, variables, copies)
        try:
            got, after = timed(self._device, self._challenger, variables, inputs)
            same = agree(got, expected, _tolerance([*variables, *inputs, *expected]))
        except Exception as error:
            self._device.check(error)
            if not self._device.is_out_of_memory(error):
                self.rejection = f"it failed where eager did not: {first_line(error)}"
            return expected
        # Any two ways agree on a batch that is all NaN.
        if same and not any(floats.finite(output).any() for output in expected):
            return expected
        self._gains.append(before / after)
        self._decide(same)
        return expected

    def _decide(self, same: bool) -> None:
        if not same:
            self.rejection = "its answers differ from eager's"
        elif not self._must_gain:
            self.won = True
        elif len(self._gains) > TIMED_ROUNDS:
            gain = statistics.median(self._gains[1:])
            self.won = gain >= LEAST_GAIN
            self.rejection = None if self.won else f"it ran at {gain:.2f} times eager's speed"


def timed(
    device: Device,
    runner: Runner,
    variables: Sequence[torch.Tensor],
    inputs: Sequence[torch.Tensor],
) -> tuple[Outputs, float]:
    """By the host's clock, because the time to launch kernels is much of what a tier saves."""
    device.synchronize()
    start = time.perf_counter()
    outputs = runner(variables, inputs)
    device.synchronize()
    return outputs, time.perf_counter() - start


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def agree(got: Outputs, expected: Outputs, tolerance: float) -> bool:
    pairs = zip(map(as_array, got), map(as_array, expected), strict=False)
    return len(got) == len(expected) and all(close(*pair, tolerance) for pair in pairs)


def _tolerance(tensors: Sequence[torch.Tensor]) -> float:
    """That of the coarsest float that went in or came out."""
    dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
    found = (_TOLERANCES.get(dtype, _FLOAT32_TOLERANCE) for dtype in dtypes)
    return max(found, default=_FLOAT32_TOLERANCE)
