"""Whether two tensors are equal but for rounding: a model may pick other kernels while exported."""

import torch
from torch import Tensor

_MASK_FILL = 1e8
"""Values of this size stand for infinity, and say nothing of how large the others are."""

_BINS = 1021
"""A prime, so that no bin lines up with a row or a column."""


def close(got: Tensor, expected: Tensor, tolerance: float = 1e-4, floor: float = 0.0) -> bool:
    """`tolerance` is a share of the largest value, and grows for coarse dtypes."""
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return False
    got, expected = got.detach().cpu(), expected.detach().cpu()
    if not (expected.is_floating_point() or expected.is_complex()):
        return torch.equal(got, expected)
    tolerance = max(tolerance, 8 * torch.finfo(expected.dtype).eps)
    if expected.element_size() < 4:
        got, expected = got.float(), expected.float()
    slack = tolerance * largest(expected) + floor
    return torch.allclose(got, expected, tolerance, slack, equal_nan=True)


def largest(tensor: Tensor) -> float:
    sizes = tensor.abs()
    return float(sizes.where(sizes < _MASK_FILL, 0).max()) if sizes.numel() else 0.0


def folded(tensor: Tensor) -> Tensor:
    """A few sums that stand for a tensor of any size, so that many can be kept and compared."""
    flat = tensor.detach().to_dense().flatten().to(torch.promote_types(tensor.dtype, torch.float32))
    whole = len(flat) - len(flat) % _BINS
    sums = flat[:whole].view(-1, _BINS).sum(0)
    sums[: len(flat) - whole] += flat[whole:]
    return sums.cpu()
