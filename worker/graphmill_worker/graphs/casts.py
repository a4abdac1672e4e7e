"""The casts around a product that runs in a lower precision.

A graph does not record its values' dtypes, so these look as they run. A product that the model
computes in anything but float32 is left as it is.
"""

from typing import Any

import torch


def lowered(operand: Any, precision: torch.dtype, mask: torch.Tensor | None) -> Any:
    """Attention stays exact under a float mask, which may hold a bias for each position."""
    if isinstance(operand, list):
        return [lowered(item, precision, mask) for item in operand]
    exact = operand.dtype != torch.float32 or (mask is not None and mask.is_floating_point())
    return operand if exact else operand.to(precision)


def raised(result: Any, operand: torch.Tensor | None) -> Any:
    """`operand` is one as it was before it was lowered, or None if all were held lowered."""
    if isinstance(result, tuple):
        return tuple(raised(item, operand) for item in result)
    return result.float() if operand is None or operand.dtype == torch.float32 else result
