"""Keeps copies of the tensors that pass through chosen layers."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch

from graphmill_models.errors import JobFailed
from graphmill_models.jobs import Dump
from graphmill_models.limits import GIB, size_text
from graphmill_worker.devices.interface import Device

DUMP_BYTES = 4 * GIB

Parts = Mapping[str, torch.Tensor]


class NodeSite(NamedTuple):
    """Where in a graph something ran."""

    node: str
    layer: str
    operator: str


class Dumper:
    def __init__(self, device: Device, dump: Dump) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._device, self._dump = device, dump
        self._bytes = 0

    def wants(self, site: NodeSite, side: str) -> bool:
        """`side` is `input` or `output`. A glob that matches a layer takes in those inside it."""
        if self._dump.mode not in (side, "all"):
            return False
        if self._dump.layers is None:
            return True
        steps = site.layer.split(".")
        paths = [".".join(steps[:count]) for count in range(1, len(steps) + 1)]
        return any(fnmatchcase(path, glob) for glob in self._dump.layers for path in paths)

    def keep(self, site: NodeSite, parts: Parts) -> None:
        """Copies now, because a later node may change a tensor in place."""
        self._bytes += sum(tensor.nbytes for tensor in parts.values())
        if self._bytes > DUMP_BYTES:
            raise JobFailed(
                f"a job's dump holds at most {size_text(DUMP_BYTES)}; this one passed that at node "
                f"{site.node!r}. Choose fewer layers, or dump a smaller input"
            )
        copies = self._device.copy_out(list(parts.values()), snapshot=True)
        for part, copy in zip(parts, copies, strict=True):
            self.tensors[f"{site.layer}/{site.node}/{part}"] = copy
