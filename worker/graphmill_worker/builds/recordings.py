"""The tier for small batches whose shapes repeat: a recorded run, such as a CUDA graph."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch

from graphmill_worker.builds.trials import Trial, timed
from graphmill_worker.devices.interface import Device, Outputs, Recording, Runner, RunRecorder

REPEATS = 8
SMALL_SECONDS = 0.02
"""A longer batch is not held up by launching its kernels, so a recording would only hold memory."""

MOST_RECORDINGS = 16
_MOST_SHAPES = 1024


@dataclass
class _Shape:
    small_runs: int = 0
    recording: Recording | None = None
    trial: Trial | None = None
    refused: bool = False


class Recordings:
    """One build's recordings. Each is kept only if it agrees, and measures faster."""

    def __init__(self, device: Device, recorder: RunRecorder, counters: Counter[str]) -> None:
        self._device, self._recorder, self._counters = device, recorder, counters
        self._shapes: dict[Hashable, _Shape] = {}
        self._addresses: object = None
        self._recordable = True

    @property
    def nbytes(self) -> int:
        return sum(recording.nbytes for recording in self._held())

    def clear(self) -> None:
        self._shapes = {}

    def run(
        self, runner: Runner, variables: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]
    ) -> Outputs:
        shape = self._shape(variables, inputs) if self._recordable else None
        if shape is None or shape.refused:
            return runner(variables, inputs)
        if shape.trial is not None:
            outputs = shape.trial.run(runner, variables, inputs)
            self._apply_verdict(shape, shape.trial)
            return outputs
        if shape.recording is not None:
            return shape.recording(inputs)
        due = shape.small_runs >= REPEATS
        # The run may write its inputs, and a batch that it fails on must not be recorded.
        originals = [tensor.clone() for tensor in inputs] if due else inputs
        outputs, seconds = timed(self._device, runner, variables, inputs)
        shape.small_runs += seconds < SMALL_SECONDS
        if due:
            self._record(shape, runner, variables, originals)
        return outputs

    def _shape(
        self, variables: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]
    ) -> _Shape | None:
        # A recording reads the addresses that it was made with, whatever lies there now.
        if (
            addresses := [(v.data_ptr(), v.stride(), v.dtype) for v in variables]
        ) != self._addresses:
            self._addresses, self._shapes = addresses, {}
        key = tuple((tensor.shape, tensor.dtype) for tensor in inputs)
        if key not in self._shapes and len(self._shapes) < _MOST_SHAPES:
            self._shapes[key] = _Shape()
        return self._shapes.get(key)

    def _record(
        self,
        shape: _Shape,
        runner: Runner,
        variables: Sequence[torch.Tensor],
        inputs: Sequence[torch.Tensor],
    ) -> None:
        if len(self._held()) >= MOST_RECORDINGS:
            shape.refused = True
            return
        try:
            shape.recording = recording = self._recorder(runner, variables, inputs)
        except Exception as error:
            self._device.check(error)
            self._counters["cuda_graph_rejections"] += 1
            shape.refused = True
            self._recordable = self._device.is_out_of_memory(error)
            if not self._recordable:
                self.clear()
            return
        shape.trial = Trial(self._device, lambda _, given: recording(given), must_gain=True)

    def _apply_verdict(self, shape: _Shape, trial: Trial) -> None:
        if trial.won:
            self._counters["cuda_graph_swaps"] += 1
            shape.trial = None
        elif trial.rejection:
            self._counters["cuda_graph_rejections"] += 1
            shape.trial, shape.recording, shape.refused = None, None, True

    def _held(self) -> list[Recording]:
        # Copied first, since a heartbeat's thread asks for the bytes while a batch runs.
        return [shape.recording for shape in list(self._shapes.values()) if shape.recording]
