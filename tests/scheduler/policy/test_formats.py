"""Which layout a build wants for a weight that can be packed."""

import pytest
from msgspec.structs import replace

from graphmill_models.api.protocol import Format
from graphmill_models.options import GraphOptions
from graphmill_scheduler.policy.formats import Use, changes, wanted

PLAIN, PACKED = Format("contiguous", "float32"), Format("packed", "float32")
WEIGHT = Use("float32", PLAIN, 0, False, False, True, "packed", False)
CONVOLVED = {"convolution_weight": True}


@pytest.mark.parametrize(
    ("use", "options", "layout"),
    [
        ({}, {}, "packed"),
        ({"packable": "packed_transposed"}, {}, "packed_transposed"),
        ({"packable": None}, {}, "contiguous"),
        ({"written": True}, {}, "contiguous"),
        ({"trained_with": True}, {}, "contiguous"),
        ({}, {"optimizer": {"name": "SGD"}}, "contiguous"),
        ({"format": PACKED}, {"layout": "contiguous"}, "contiguous"),
        ({}, {"layout": "channels_last"}, "packed"),
        (CONVOLVED, {}, "packed"),
        (CONVOLVED, {"layout": "channels_last"}, "channels_last"),
        (CONVOLVED | {"trained_with": True}, {}, "channels_last"),
        (CONVOLVED | {"packable": None, "format": PACKED}, {}, "packed"),
    ],
)
def test_only_what_no_graph_trains_or_writes_is_packed(use, options, layout):
    chosen = GraphOptions(**{"layout": "auto"} | options)
    assert wanted(replace(WEIGHT, **use), chosen).layout == layout


def test_packing_and_lowering_are_one_change_and_the_limit_holds():
    options = GraphOptions(layout="auto", precision="bf16")
    uses = {"fresh": WEIGHT, "spent": replace(WEIGHT, changes=1)}
    assert changes(uses, options, 1) == {"fresh": Format("packed", "bfloat16")}
