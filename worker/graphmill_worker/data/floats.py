"""Tells finite values from NaNs and infinities, in any dtype."""

import torch


def has_nan(tensor: torch.Tensor) -> bool:
    return is_inexact(tensor) and bool(tensor.isnan().any())


def finite(tensor: torch.Tensor) -> torch.Tensor:
    return widened(tensor).isfinite()


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Few kernels take 8-bit floats, and 16 bits would round the tolerance itself."""
    return tensor.float() if tensor.element_size() < 4 else tensor
