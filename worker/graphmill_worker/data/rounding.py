"""Whether two runs' outputs differ by no more than rounding explains."""

import torch

_SAMPLED_VALUES = 1 << 16


def close(
    got: torch.Tensor, expected: torch.Tensor, tolerance: float, least_size: float = 0.0
) -> bool:
    """A float may differ by this share of its own size plus the typical one. Integers may not.

    All values that are not finite count as one, since the order of a sum decides between them.
    """
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return False
    if not is_inexact(expected):
        return torch.equal(got, expected)
    slack = tolerance * max(typical_size(expected), least_size)
    got, expected = (t.where(t.isfinite(), torch.nan) for t in map(widened, (got, expected)))
    return torch.allclose(got, expected, tolerance, slack, equal_nan=True)


def typical_size(tensor: torch.Tensor) -> float:
    """The median size, without zeros and without the lowest value, which may be a mask's fill."""
    if not is_inexact(tensor):
        return 0.0
    values = widened(tensor.flatten()[:: tensor.numel() // _SAMPLED_VALUES + 1])
    values = values[values.isfinite() & (values != 0)]
    if len(values) and not values.is_complex():
        values = values[values > values.min()]
    return float(values.abs().median()) if len(values) else 0.0


def has_nan(tensor: torch.Tensor) -> bool:
    return is_inexact(tensor) and bool(tensor.isnan().any())


def finite(tensor: torch.Tensor) -> torch.Tensor:
    return widened(tensor).isfinite()


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Few kernels take 8-bit floats, and 16 bits would round the tolerance itself."""
    return tensor.float() if tensor.element_size() < 4 else tensor
