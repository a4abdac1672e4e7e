"""Outputs that stay on the device for the jobs that are waiting for them."""

import torch

from graphmill_models.ids import job_id
from graphmill_models.tensors import Output

_MOST_OUTPUTS = 4096


class KeptOutputs:
    """The newest that fit. Each is also stored, so losing one costs only a download."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._tensors: dict[Output, torch.Tensor] = {}

    def find(self, origin: Output) -> torch.Tensor | None:
        """Safe while another thread computes."""
        return self._tensors.get(origin)

    def keep(self, job: int, name: str, tensor: torch.Tensor, limit: int) -> None:
        self._drop(origin := Output(job_id(job), name))
        if tensor.nbytes > limit:
            return
        while len(self._tensors) >= _MOST_OUTPUTS or self.nbytes + tensor.nbytes > limit:
            self._drop(next(iter(self._tensors)))
        # A copy, since the output may be a view of a variable or of its whole batch.
        self._tensors[origin] = tensor.detach().clone(memory_format=torch.contiguous_format)
        self.nbytes += tensor.nbytes

    def clear(self) -> None:
        self._tensors.clear()
        self.nbytes = 0

    def _drop(self, origin: Output) -> None:
        if (tensor := self._tensors.pop(origin, None)) is not None:
            self.nbytes -= tensor.nbytes
