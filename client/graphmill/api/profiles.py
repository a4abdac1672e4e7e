"""Where a job's time went."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from graphmill_models.jobs import NodeTime

_ROOT = "(model)"


@dataclass(frozen=True, repr=False)
class Profile:
    """The time of each node, in the order run. Prints as a table by layer."""

    nodes: list[NodeTime]

    def __iter__(self) -> Iterator[NodeTime]:
        return iter(self.nodes)

    def __len__(self) -> int:
        return len(self.nodes)

    @property
    def seconds(self) -> float:
        return sum(node.seconds for node in self.nodes)

    def by_layer(self) -> dict[str, float]:
        """Each layer's seconds, without its sublayers', slowest first."""
        layers: dict[str, float] = {}
        for node in self.nodes:
            layers[node.layer] = layers.get(node.layer, 0.0) + node.seconds
        return dict(sorted(layers.items(), key=lambda layer: -layer[1]))

    def __repr__(self) -> str:
        counts, total = Counter(node.layer for node in self.nodes), self.seconds
        rows = [(layer or _ROOT, counts[layer], spent) for layer, spent in self.by_layer().items()]
        rows.append(("total", len(self.nodes), total))
        width = max(len(name) for name, _, _ in rows)
        lines = [f"{'layer':<{width}}  {'nodes':>6}  {'ms':>10}  {'share':>6}"]
        lines += [
            f"{name:<{width}}  {count:>6}  {spent * 1e3:>10.3f}  {spent / (total or 1):>6.1%}"
            for name, count, spent in rows
        ]
        return "\n".join(lines)

    def trace(self) -> dict[str, Any]:
        """In Chrome's trace format: one track of layers, and one of nodes."""
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": {"name": name}}
            for track, name in ((1, "layers"), (2, "nodes"))
        ]
        for layer, run in groupby(self.nodes, lambda node: node.layer):
            nodes = list(run)
            end = nodes[-1].start + nodes[-1].seconds
            events.append(_span(1, layer or _ROOT, nodes[0].start, end - nodes[0].start))
            events += [
                _span(2, node.operator, node.start, node.seconds, node=node.node, layer=layer)
                for node in nodes
            ]
        return {"traceEvents": events, "displayTimeUnit": "ms"}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a trace that Perfetto and `chrome://tracing` open."""
        from graphmill.files.writers import atomically

        with atomically(Path(path).expanduser()) as file:
            file.write(json.dumps(self.trace()).encode())


def _span(track: int, name: str, start: float, seconds: float, **args: str) -> dict[str, Any]:
    times = {"ts": start * 1e6, "dur": seconds * 1e6}
    return {"ph": "X", "name": name, "pid": 1, "tid": track, **times, "args": args}
