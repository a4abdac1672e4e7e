"""The comparison with the peers as bars, in one SVG that follows the reader's light or dark."""

from collections.abc import Iterator, Mapping
from html import escape

from benchmarks.findings import Figure, Record, number

PANELS = {
    "tiny": ("Tiny MLP", "jobs a second; longer is better"),
    "lone": ("A lone tiny job", "milliseconds; shorter is better"),
    "text": ("DistilBERT", "jobs a second; longer is better"),
    "image": ("ResNet-50", "jobs a second; longer is better"),
    "embeddings": ("MiniLM embeddings", "jobs a second; longer is better"),
}

_MARGIN, _WIDTH, _LABELS, _BARS, _HEAD, _ROW = 20, 440, 178, 180, 40, 24
_STYLE = """
svg { --paper: #fff; --ink: #1f2328; --soft: #59636e; --peer: #9aa4af; --ours: #0969da }
@media (prefers-color-scheme: dark) {
  svg { --paper: #0d1117; --ink: #e6edf3; --soft: #9198a1; --peer: #656c76; --ours: #4493f8 }
}
text { font: 13px system-ui, sans-serif; fill: var(--ink) }
.paper { fill: var(--paper) }
.title { font-size: 15px; font-weight: 600 }
.note { font-size: 12px; font-weight: 400; fill: var(--soft) }
.ours path { fill: var(--ours) }
.ours text { font-weight: 600 }
.peer path { fill: var(--peer) }
.reference path { fill: none; stroke: var(--peer) }
.reference text { fill: var(--soft) }
"""
_LEGEND = "Outlined bars do not treat each row as a job. A pointed bar runs off the scale."


def draw(records: Mapping[str, Record]) -> str | None:
    panels = {name: _contestants(records[name]) for name in PANELS if name in records}
    if not panels:
        return None
    pitch = _HEAD + _ROW * max(map(len, panels.values()))
    width = _WIDTH * min(2, len(panels)) + _MARGIN
    height = pitch * ((len(panels) + 1) // 2) + 2 * _MARGIN + 8
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}">',
        f"<style>{_STYLE}</style>",
        f'<rect class="paper" width="{width}" height="{height}" rx="8"/>',
    ]
    for at, (name, figures) in enumerate(panels.items()):
        x, y = _MARGIN + at % 2 * _WIDTH, _MARGIN + at // 2 * pitch
        parts += [f'<g transform="translate({x} {y})">', *_panel(name, figures), "</g>"]
    parts.append(f'<text class="note" x="{_MARGIN}" y="{height - _MARGIN}">{_LEGEND}</text>')
    return "\n".join([*parts, "</svg>", ""])


def _contestants(record: Record) -> list[Figure]:
    """Those in the unit of the first figure, with the references last."""
    figures = record.findings.figures
    return sorted((f for f in figures if f.unit == figures[0].unit), key=lambda f: f.reference)


def _panel(name: str, figures: list[Figure]) -> Iterator[str]:
    title, note = PANELS[name]
    yield f'<text class="title" y="12">{title}<tspan class="note" dx="8">{note}</tspan></text>'
    longest = max(figure.value for figure in figures if not figure.reference)
    scale = min(max(figure.value for figure in figures), 1.3 * longest)
    for row, figure in enumerate(figures):
        length = max(1, round(_BARS * min(1, figure.value / scale)))
        end = "l7 7 l-7 7" if figure.value > scale else "v14"
        kind = "ours" if figure.label.startswith("Graphmill") else "peer"
        yield (
            f'<g class="{"reference" if figure.reference else kind}" '
            f'transform="translate({_LABELS} {26 + row * _ROW})">'
            f'<text x="-{_LABELS}" y="11.5">{escape(figure.label)}</text>'
            f'<path d="M0 0 h{length} {end} H0 z"/>'
            f'<text x="{length + 11}" y="11.5">{number(figure.value)}</text></g>'
        )
