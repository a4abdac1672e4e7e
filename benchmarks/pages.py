"""Stores records, and draws the performance page's tables and chart from them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import msgspec
from rich.console import Console
from rich.markdown import Markdown

from benchmarks import charts
from benchmarks.findings import Figure, Record, Target, number
from benchmarks.plans import ROOT

PAGE, FIGURES, CHART = "performance.md", "performance.json", "performance.svg"

_BLOCK = re.compile(r"<!-- (\w+) -->\n.*?<!-- /\1 -->", re.DOTALL)


def show(name: str, record: Record) -> None:
    targets = _targets(record.findings.targets)
    Console().print(Markdown(f"## {name}\n\n{_section(record)}\n\n{targets}"))


def update(folder: Path, new: Mapping[str, Record]) -> None:
    """Merges these records into the stored ones. The page's prose is always that in docs/."""
    store, page = folder / FIGURES, (ROOT / "docs" / PAGE).read_text()
    stored = store.read_bytes() if store.exists() else b"{}"
    merged = msgspec.json.decode(stored, type=dict[str, Record]) | dict(new)
    records = {name: merged[name] for name in _BLOCK.findall(page) if name in merged}
    blocks = {name: _section(record) for name, record in records.items()}
    blocks["targets"] = _targets([t for r in records.values() for t in r.findings.targets])
    folder.mkdir(parents=True, exist_ok=True)
    if records:
        store.write_bytes(msgspec.json.format(msgspec.json.encode(records)) + b"\n")
    if chart := charts.draw(records):
        (folder / CHART).write_text(chart)
        blocks["targets"] += f"\n\n![Graphmill beside its peers, as in the tables below]({CHART})"

    def fill(match: re.Match[str]) -> str:
        name = match[1]
        return f"<!-- {name} -->\n{blocks.get(name) or 'Not measured.'}\n<!-- /{name} -->"

    (folder / PAGE).write_text(_BLOCK.sub(fill, page))


def _section(record: Record) -> str:
    table = _table(("", "Median", "Range of the rounds"), map(_figure, record.findings.figures))
    origin = f"`{record.command}`, {record.date}, in {record.seconds:.0f} s on {record.machine}."
    return f"{table}\n\n{record.findings.sizes}\n\n{origin}"


def _figure(figure: Figure) -> tuple[str, str, str]:
    samples = figure.samples
    spread = f"{number(min(samples))} to {number(max(samples))}" if len(samples) > 1 else ""
    return figure.label, _quantity(figure.value, figure.unit), spread


def _targets(targets: Sequence[Target]) -> str:
    return _table(("Measure", "Target", "Measured", ""), map(_target, targets)) if targets else ""


def _target(target: Target) -> tuple[str, str, str, str]:
    bounds = {"at least": target.least, "at most": target.most}
    wanted = [f"{word} {_quantity(n, target.unit)}" for word, n in bounds.items() if n is not None]
    if target.value is None:
        return target.label, " and ".join(wanted), "not measured", ""
    verdict = "met" if target.met else "**missed**"
    return target.label, " and ".join(wanted), _quantity(target.value, target.unit), verdict


def _quantity(value: float, unit: str) -> str:
    return f"{number(value)}{'' if unit in ('', '%') else ' '}{unit}"


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (heads, ["---"] * len(heads), *rows))
