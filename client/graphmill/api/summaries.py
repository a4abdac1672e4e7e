"""What a graph keeps of each step, and a session's curves as TensorBoard reads them."""

from collections.abc import Iterable, Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from graphmill.transport.values import Arrays
from graphmill_models.api.variables import Evaluation, Event
from graphmill_models.arrays import Array
from graphmill_models.errors import InvalidInput

_SUFFIX = ".graphmill"


class Summary(dict[str, Array]):
    """A step's summary outputs by name. What else is known of the step is in attributes."""

    def __init__(self, event: Event, values: Arrays) -> None:
        super().__init__(values)
        self.step, self.time = event.step, event.details.time
        self.lr, self.gradient_norm = event.details.lr, event.details.gradient_norm
        """None if the step only accumulated."""
        self.restored = event.details.restored
        """The checkpoint that was restored just before it, if any was."""


class _Point(NamedTuple):
    tag: str
    step: int
    time: float | None
    value: float | None


def write_tensorboard(
    folder: Path, graphs: Mapping[str, Iterable[Summary]], evaluations: list[Evaluation]
) -> None:
    """In place of an earlier export there, whose points would otherwise show twice."""
    if find_spec("tensorboard") is None:
        raise InvalidInput("exporting needs TensorBoard: pip install tensorboard")
    from tensorboard.compat.proto.event_pb2 import Event as Record
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    for earlier in folder.glob(f"events.out.tfevents.*{_SUFFIX}"):
        earlier.unlink()
    writer = EventFileWriter(str(folder), filename_suffix=_SUFFIX)
    try:
        for point in _points(graphs, evaluations):
            if point.value is not None:
                record = Record(step=point.step, wall_time=point.time or 0.0)
                record.summary.value.add(tag=point.tag, simple_value=point.value)
                writer.add_event(record)
    finally:
        writer.close()


def _points(
    graphs: Mapping[str, Iterable[Summary]], evaluations: list[Evaluation]
) -> Iterator[_Point]:
    for graph, summaries in graphs.items():
        for summary in summaries:
            real = {n: v for n, v in summary.items() if v.size == 1 and v.dtype.kind != "c"}
            own = {"lr": summary.lr, "gradient_norm": summary.gradient_norm}
            own["restored"] = 1.0 if summary.restored else None
            for name, value in (own | {n: float(v.item()) for n, v in real.items()}).items():
                yield _Point(f"{graph}/{name}", summary.step, summary.time, value)
    for at, found in enumerate(evaluations):
        step = at if found.step is None else found.step
        for name, value in found.metrics.items():
            yield _Point(f"evaluation/{found.name}/{name}", step, found.time, value)
