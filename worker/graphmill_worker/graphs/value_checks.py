"""Checks for the everyday bad values on which a torch kernel crashes where it should raise."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

Check = Callable[..., None]
"""Takes the operator's arguments under their names in its schema."""


def _check_matrix(**arguments: Any) -> None:
    matrix = arguments["self"]
    if not matrix.is_meta and not matrix.isfinite().all():
        raise ValueError("linalg_eigvals expects a finite matrix; got a NaN or an infinity")


def _check_labels(
    log_probs: torch.Tensor, targets: torch.Tensor, target_lengths: Any, **_: Any
) -> None:
    if targets.is_meta:
        return
    lengths = torch.as_tensor(target_lengths, device=targets.device).reshape(-1, 1)
    # What lies past a target's length is padding, and is never read.
    used = lengths if targets.dim() > 1 else lengths.sum()
    labels = targets.masked_select(torch.arange(targets.shape[-1], device=targets.device) < used)
    classes = log_probs.shape[-1]
    if len(bad := labels[(labels < 0) | (labels >= classes)]):
        raise IndexError(f"ctc_loss expects labels from 0 to {classes - 1}; got {int(bad[0])}")


CHECKS: Mapping[str, Check] = {
    "aten.ctc_loss": _check_labels,
    "aten.linalg_eigvals": _check_matrix,
}
