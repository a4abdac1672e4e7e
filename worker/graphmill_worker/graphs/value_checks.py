"""Checks that read a tensor's values. They pass over a tensor that has only a shape."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from graphmill_worker.torch_internals import has_values


def on_cpu(arguments: Mapping[str, Any], device: torch.device) -> bool:
    """Elsewhere, reading a value would wait for the device."""
    return device.type == "cpu"


def may_trap(arguments: Mapping[str, Any], device: torch.device) -> bool:
    """Only a CPU traps, and only when it truncates a quotient by what could be -1."""
    divisor = arguments.get("other")
    # Beside an int32 tensor, a constant is cut to 32 bits.
    harmless = isinstance(divisor, int | float) and (divisor + 1) % 2**32 != 0
    return on_cpu(arguments, device) and arguments.get("rounding_mode") is not None and not harmless


def quotient(self: Any, other: Any, rounding_mode: str | None) -> None:
    if rounding_mode != "trunc" or not has_values(self, other):
        return
    # Narrower integers are widened before they are divided.
    if (dtype := torch.result_type(self, other)) in (torch.int32, torch.int64):
        least = torch.iinfo(dtype).min
        dividend, divisor = (torch.as_tensor(each).to(dtype) for each in (self, other))
        if (by_minus_one := divisor == -1).any() and (by_minus_one & (dividend == least)).any():
            raise OverflowError(f"{least} divided by -1 does not fit in {dtype}")


def multiple(self: Tensor, other: Tensor) -> None:
    """The least integer has no absolute value, so torch's greatest common divisor can be -1."""
    if has_values(self, other):
        quotient(self, torch.gcd(self, other), "trunc")


def counts_vary(arguments: Mapping[str, Any], device: torch.device) -> bool:
    return on_cpu(arguments, device) and not isinstance(arguments.get("repeats"), int)


def repeat_counts(repeats: Tensor | int) -> None:
    if isinstance(repeats, Tensor) and has_values(repeats) and repeats.numel():
        if (least := int(repeats.min())) < 0:
            raise ValueError(f"expected repeats of at least 0; got {least}")
        if (total := float(repeats.sum(dtype=torch.float64))) >= 2**62:
            raise OverflowError(f"the repeats add up to {total:.3g}, which no tensor can hold")


def bag_offsets(indices: Tensor, offsets: Tensor) -> None:
    if has_values(offsets) and offsets.numel():
        least, most = map(int, offsets.aminmax())
        if least < 0 or most > len(indices):
            bad = least if least < 0 else most
            raise IndexError(f"expected offsets from 0 to {len(indices)}; got {bad}")


def finite_matrix(self: Tensor) -> None:
    if has_values(self) and not self.isfinite().all():
        raise ValueError("linalg_eigvals expects a finite matrix; got a NaN or an infinity")


def labels(log_probs: Tensor, targets: Tensor, target_lengths: Any) -> None:
    if not has_values(targets):
        return
    lengths = torch.as_tensor(target_lengths, device=targets.device).reshape(-1, 1)
    # What lies past a target's length is padding, and is never read.
    used = lengths if targets.dim() > 1 else lengths.sum()
    labels = targets.masked_select(torch.arange(targets.shape[-1], device=targets.device) < used)
    classes = log_probs.shape[-1]
    if len(bad := labels[(labels < 0) | (labels >= classes)]):
        raise IndexError(f"ctc_loss expects labels from 0 to {classes - 1}; got {int(bad[0])}")
