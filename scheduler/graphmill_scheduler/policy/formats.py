"""Which variables' formats a build changes."""

from msgspec import Struct

from graphmill_models.api.protocol import Format
from graphmill_models.graph.packing import PackedLayout
from graphmill_models.options import PRECISION_DTYPES, GraphOptions


class Use(Struct, frozen=True):
    """A variable as one graph uses it."""

    dtype: str
    format: Format
    changes: int
    convolution_weight: bool
    written: bool
    lowered: bool
    """Whether the graph would hold it in a lower precision, if it asked for one."""
    packable: PackedLayout | None
    trained_with: bool
    """Whether a training graph holds it. That takes it plain, even if it is frozen."""


def wanted(use: Use, options: GraphOptions) -> Format:
    layout, is_fixed = use.format.layout, not use.written and options.optimizer is None
    if use.convolution_weight and options.layout in ("contiguous", "channels_last"):
        layout = options.layout
    elif use.packable and options.layout == "contiguous":
        layout = "contiguous"
    elif use.packable and is_fixed and not use.trained_with:
        layout = use.packable
    elif use.convolution_weight and is_fixed and layout != "packed":
        layout = "channels_last"
    lower = PRECISION_DTYPES.get(options.precision or "exact")
    return Format(layout, lower if lower and use.lowered else use.dtype)


def changes(uses: dict[str, Use], options: GraphOptions, limit: int) -> dict[str, Format]:
    """The limit keeps two graphs from flipping a variable for ever."""
    return {
        name: wish
        for name, use in uses.items()
        if use.changes < limit and (wish := wanted(use, options)) != use.format
    }
