"""The guard that a job's batch-mates and its padding do not change its answer.

`max_batch` and `pad` are the user's claims, and a wrong one raises no error. So the guard runs a
few of a batch's rows alone, and compares. That costs time, so it does it ever more seldom. Two
things make it look at once: a NaN in the outputs, and far more padding than has passed before.
"""

from collections.abc import Callable, Sequence

import torch

from graphmill_models.graph.signatures import Signature
from graphmill_models.independence import changed_output, tolerance_for
from graphmill_worker.batching.batches import Batch, row_count, rows_of
from graphmill_worker.batching.planner import BatchPlanner
from graphmill_worker.data import floats
from graphmill_worker.data.tensors import Job, as_array, as_torch, on_device
from graphmill_worker.devices.interface import Device

Rerun = Callable[[list[torch.Tensor]], list[torch.Tensor]]
"""Runs the graph eagerly, from inputs on the device to outputs of the declared shapes."""

_RECHECK_FACTOR = 8
_PADDING_FACTOR = 2


class _Schedule:
    """Due for the 1st batch that proves something, then the 8th, the 64th and so on."""

    def __init__(self) -> None:
        self._count, self._next = 1, 1

    def due(self) -> bool:
        if self._count >= self._next:
            return True
        self._count += 1
        return False

    def proved(self) -> None:
        self._next *= _RECHECK_FACTOR
        self._count += 1


class Guard:
    def __init__(
        self, planner: BatchPlanner, signature: Signature, dtypes: set[str], device: Device
    ) -> None:
        """`dtypes` are all that the graph computes in. The coarsest sets the tolerance."""
        self._planner, self._signature, self._device = planner, signature, device
        self._tolerance = tolerance_for(dtypes)
        self.reset()

    def reset(self) -> None:
        """What held for the old weights is not known of new ones."""
        self._joining, self._padding = _Schedule(), _Schedule()
        self._passed_padding: dict[str, float] = {}

    def passes(self, batch: Batch, outputs: Sequence[torch.Tensor], rerun: Rerun) -> bool:
        """Whether the batch's outputs may be used. If not, batching or padding has been stopped."""
        schedule = self._padding if batch.padded else self._joining
        due = schedule.due()
        if due or self._has_more_padding(batch) or any(map(floats.has_nan, outputs)):
            return self._compare(batch, outputs, rerun, schedule if due else None)
        return True

    def may_split(self, job: Job, rerun: Rerun) -> bool:
        """Whether the job's rows may run in parts, by a test of two distinct ones together."""
        if not self._joining.due():
            return True
        other = _last_distinct_row([as_torch(value) for value in job.inputs.values()])
        pieces = [self._piece(job, row)[0] for row in (0, other or row_count(job) - 1)]
        if (sample := self._planner.batch(pieces)) is None:
            return False
        return self._compare(sample, rerun(sample.joined(self._device)), rerun, self._joining)

    def _has_more_padding(self, batch: Batch) -> bool:
        """A little padding can move an output by less than the tolerance, where much would not."""
        return any(
            share > _PADDING_FACTOR * self._passed_padding.get(name, 0.0)
            for name, (share, _) in batch.most_padded.items()
        )

    def _compare(
        self, batch: Batch, outputs: Sequence[torch.Tensor], rerun: Rerun, due: _Schedule | None
    ) -> bool:
        joined = batch.joined(self._device)
        other, has_nan = _last_distinct_row(joined), any(map(floats.has_nan, outputs))
        rows = [row for _, row in batch.most_padded.values()] + [0, other or batch.rows - 1]
        # A row that brought its own NaN has it alone too, and cannot show that it spreads.
        rows += [_first_finite_row(joined)] if has_nan else []
        for row in dict.fromkeys(rows):
            if not self._holds_alone(batch, row, joined, outputs, rerun):
                return False
        if other and not has_nan:
            for name, (share, _) in batch.most_padded.items():
                self._passed_padding[name] = max(share, self._passed_padding.get(name, 0.0))
            if due:
                due.proved()
        return True

    def _holds_alone(
        self,
        batch: Batch,
        row: int,
        joined: Sequence[torch.Tensor],
        outputs: Sequence[torch.Tensor],
        rerun: Rerun,
    ) -> bool:
        job, within = batch.locate(row)
        piece, first = self._piece(job, within)
        start = row - within + first
        unpadded = self._planner.input_shapes(piece)
        try:
            alone = rerun(on_device(piece, self._signature.inputs, self._device.copy_in))
        except (RuntimeError, IndexError, ValueError) as error:
            self._device.check(error)
            if self._device.is_out_of_memory(error):
                raise
            if self._planner.outputs.squeezed(unpadded):
                self._planner.outputs.keep_apart(unpadded)
            else:
                reason = f"a row that runs in a batch fails alone: {error!s:.200}"
                self._planner.stop(batch, reason)
            return False
        shapes = self._planner.outputs.declared(unpadded) if batch.padded else None
        if (name := self._differing(outputs, start, alone, shapes)) is None:
            return True
        padded = [tensor[start : start + row_count(piece)].clone() for tensor in joined]
        if batch.padded and self._differing(outputs, start, rerun(padded)) is None:
            self._planner.stop_padding(
                f"padding changes output {name!r}. Pad the attention mask too, with 0, "
                "or leave pad out"
            )
        else:
            self._planner.stop_joining(
                f"the other rows of a batch change output {name!r}, so the graph mixes "
                "rows along axis 0. Leave max_batch out"
            )
        return False

    def _piece(self, job: Job, row: int) -> tuple[Job, int]:
        """The fewest of the job's rows that hold this one, and where they start."""
        count = self._planner.fewest_rows(job)
        first = min(row, row_count(job) - count)
        return rows_of(job, first, first + count), first

    def _differing(
        self,
        outputs: Sequence[torch.Tensor],
        start: int,
        alone: Sequence[torch.Tensor],
        trimmed_to: Sequence[tuple[int, ...]] | None = None,
    ) -> str | None:
        """The first output whose rows from `start` are not what they were alone."""
        names = [port.name for port in self._signature.outputs]
        return changed_output(
            dict(zip(names, map(as_array, outputs), strict=True)),
            start,
            dict(zip(names, map(as_array, alone), strict=True)),
            self._tolerance,
            dict(zip(names, trimmed_to, strict=True)) if trimmed_to else None,
        )


def _first_finite_row(tensors: Sequence[torch.Tensor]) -> int:
    rows = [floats.finite(tensor).reshape(len(tensor), -1) for tensor in tensors]
    return int(torch.cat(rows, 1).all(1).int().argmax())


def _last_distinct_row(tensors: Sequence[torch.Tensor]) -> int:
    """The last row that is not the same as the first, or 0 if there is none."""
    last = 0
    for tensor in tensors:
        if tensor.numel():
            rows = tensor.contiguous().view(-1).view(torch.uint8).view(len(tensor), -1)
            last = max([last, *(rows != rows[0]).any(1).nonzero()[-1:].flatten().tolist()])
    return last
