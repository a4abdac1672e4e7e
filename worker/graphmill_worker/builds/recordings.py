"""The tier for small batches whose shapes repeat: a recorded run, such as a CUDA graph.

A recording keeps all of its run's activations, and only saves time. So it takes only room that is
free, and it is the first thing to go when something else needs the room.
"""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch

from graphmill_worker.builds.trials import Trial, first_line, timed
from graphmill_worker.devices.interface import Device, Outputs, Recording, Runner, RunRecorder

log = logging.getLogger(__name__)

REPEATS = 8
SMALL_SECONDS = 0.02
"""A longer batch is not held up by launching its kernels, so a recording would only hold memory."""

MOST_RECORDINGS = 16
_MOST_SHAPES = 1024


@dataclass
class _Shape:
    nbytes: int
    """What its recording takes. Until one has been made, only its inputs are known."""
    small_runs: int = 0
    repeats: int = REPEATS
    """How many small runs earn it a recording."""
    recording: Recording | None = None
    trial: Trial | None = None
    refused: bool = False

    def put_off(self) -> None:
        """Each wait is longer, or it would be recorded and freed in turn for ever."""
        self.recording = self.trial = None
        self.small_runs, self.repeats = 0, 2 * self.repeats


class Recordings:
    """One build's recordings. Each is kept only if it fits, agrees, and measures faster."""

    def __init__(
        self,
        device: Device,
        recorder: RunRecorder,
        counters: Counter[str],
        room: Callable[[], int],
    ) -> None:
        """`room` says how many more bytes they may take."""
        self._device, self._recorder, self._counters, self._room = device, recorder, counters, room
        self._shapes: dict[Hashable, _Shape] = {}
        self._addresses: object = None
        self._recordable = True

    @property
    def nbytes(self) -> int:
        return sum(shape.nbytes for shape in self._recorded())

    def clear(self) -> None:
        """Forgets all that it has learnt."""
        recorded, self._shapes = len(self._recorded()), {}
        if recorded:
            self._device.return_memory()

    def free(self) -> None:
        """Gives up its memory. Shapes that go on repeating are recorded again."""
        for shape in self._recorded():
            self._counters["cuda_graph_evictions"] += 1
            shape.put_off()

    def run(
        self, runner: Runner, variables: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]
    ) -> Outputs:
        shape = self._shape(variables, inputs) if self._recordable else None
        if shape is None or shape.refused:
            return runner(variables, inputs)
        if shape.trial is not None:
            outputs = shape.trial.run(runner, variables, inputs)
            self._apply_verdict(shape, shape.trial.won, shape.trial.rejection)
            return outputs
        if shape.recording is not None:
            return shape.recording(inputs)
        is_earned = shape.small_runs >= shape.repeats
        if is_earned and (len(self._recorded()) >= MOST_RECORDINGS or shape.nbytes > self._room()):
            return runner(variables, inputs)
        # The run may write its inputs, and a batch that it fails on must not be recorded.
        originals = [tensor.clone() for tensor in inputs] if is_earned else inputs
        outputs, seconds = timed(self._device, runner, variables, inputs)
        shape.small_runs += seconds < SMALL_SECONDS
        if is_earned and not self._record(shape, runner, variables, originals):
            # No other tensor can use a dead recording's memory until the device has it back.
            self._device.return_memory()
        return outputs

    def _shape(
        self, variables: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]
    ) -> _Shape | None:
        # A recording reads the addresses that it was made with, whatever lies there now.
        addresses = [(v.data_ptr(), v.stride(), v.dtype) for v in variables]
        if addresses != self._addresses:
            self._addresses = addresses
            self.clear()
        key = tuple((tensor.shape, tensor.dtype) for tensor in inputs)
        if key not in self._shapes and len(self._shapes) < _MOST_SHAPES:
            self._shapes[key] = _Shape(sum(tensor.nbytes for tensor in inputs))
        return self._shapes.get(key)

    def _record(
        self,
        shape: _Shape,
        runner: Runner,
        variables: Sequence[torch.Tensor],
        inputs: Sequence[torch.Tensor],
    ) -> bool:
        """Says whether the shape now has a recording, on trial."""
        try:
            recording = self._recorder(runner, variables, inputs)
        except Exception as error:
            self._device.check(error)
            self._note_rejection(f"it could not be captured: {first_line(error)}")
            if self._device.is_out_of_memory(error):
                shape.put_off()
            else:
                self._recordable, self._shapes = False, {}
            return False
        shape.nbytes = recording.nbytes
        if shape.nbytes > self._room():
            self._note_rejection("the memory budget has no room for it")
            shape.put_off()
            return False
        shape.recording = recording
        shape.trial = Trial(self._device, lambda _, given: recording(given), must_gain=True)
        return True

    def _apply_verdict(self, shape: _Shape, won: bool, rejection: str | None) -> None:
        if won:
            self._counters["cuda_graph_swaps"] += 1
            shape.trial = None
        elif rejection:
            self._note_rejection(rejection)
            shape.trial, shape.recording, shape.refused = None, None, True
            self._device.return_memory()

    def _note_rejection(self, reason: str) -> None:
        self._counters["cuda_graph_rejections"] += 1
        log.info("a CUDA graph was not kept: %s", reason)

    def _recorded(self) -> list[_Shape]:
        # Copied first, since a heartbeat's thread asks for the bytes while a batch runs.
        return [shape for shape in list(self._shapes.values()) if shape.recording]
