"""A compiled build: what it was compiled for, and how a worker loads and calls it."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import msgspec
import torch
from msgspec import Struct

from graphmill_models.graph.expressions import Expression, evaluate
from graphmill_models.graph.graphs import Graph
from graphmill_models.tensors import Shape, digest
from graphmill_worker.devices.interface import Device, Outputs
from graphmill_worker.torch_internals import load_package

VERSION = 4
"""Raised whenever the compile process would make other code from the same request."""

_CONDITIONS = "extra/graphmill.json"

VariableStrides = tuple[tuple[str, Shape | None], ...]
"""Each variable's dtype and strides. One that is packed has none."""

InputForm = tuple[tuple[str, tuple[int | None, ...]], ...]
"""Each input's dtype and shape, with None for a size that may vary."""


class CompileRequest(Struct, frozen=True):
    """All that the compile process is told. It never sees a value."""

    graph: Graph
    device: str
    precision: str | None
    threads: int
    formats: VariableStrides
    form: InputForm
    example: list[Shape]
    """Typical shapes of the inputs. They guide tuning, and are no part of the key."""

    def key(self, device: Device) -> str:
        what = msgspec.structs.replace(self, example=[])
        where = (VERSION, device.features, str(torch.__version__), torch.version.git_version)
        return digest(msgspec.json.encode((what, where), order="deterministic"))


def strides_of(variables: Sequence[torch.Tensor]) -> VariableStrides:
    return tuple((str(each.dtype), None if each.is_mkldnn else each.stride()) for each in variables)


def size_name(position: int, axis: int) -> str:
    """What the conditions call one axis of one input."""
    return f"{position}.{axis}"


def add_conditions(package: Path, conditions: list[Expression]) -> None:
    with zipfile.ZipFile(package, "a") as archive:
        archive.writestr(_conditions_entry(archive), msgspec.json.encode(conditions))


def _conditions_entry(archive: zipfile.ZipFile) -> str:
    # Torch's loader wants every entry under one root folder.
    return f"{archive.namelist()[0].partition('/')[0]}/{_CONDITIONS}"


class Artefact:
    """Native code that checks nothing itself: on other strides or sizes it is silently wrong."""

    def __init__(self, package: Path, formats: VariableStrides) -> None:
        with zipfile.ZipFile(package) as archive:
            stored = archive.read(_conditions_entry(archive))
        self._conditions = msgspec.json.decode(stored, type=list[Expression])
        self._formats = formats
        self._loader = load_package(package)

    def accepts(self, variables: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> bool:
        """Whether the compiler's assumptions hold. The caller has checked the inputs' form."""
        sizes = {
            size_name(position, axis): size
            for position, tensor in enumerate(inputs)
            for axis, size in enumerate(tensor.shape)
        }
        holds = all(evaluate(condition, sizes) for condition in self._conditions)
        return holds and strides_of(variables) == self._formats

    def __call__(
        self, variables: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]
    ) -> Outputs:
        return tuple(self._loader.run([*variables, *(tensor.contiguous() for tensor in inputs)]))
