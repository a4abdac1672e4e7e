"""Gives a step of generation an argument for each weight that it holds packed.

For a few rows, rearranging a weight costs more than the product. So a step packs even one that is
also read otherwise, as an embedding that is tied to the output layer is. That one is held twice.
"""

from collections.abc import Callable

from msgspec.structs import replace

from graphmill_models.graph.graphs import Graph, Variable
from graphmill_models.graph.nodes import Node, Ref, references
from graphmill_models.graph.packing import PRODUCTS, PackedLayout, linear_weight, variables_by_value


def with_packed_weights(
    graph: Graph, packs: Callable[[Node, Variable], bool]
) -> tuple[Graph, dict[str, PackedLayout]]:
    """The graph with an argument for each weight that it `packs`, and those arguments' layouts."""
    body, count, held = graph.body, len(graph.variables), variables_by_value(graph)
    nodes, layouts, replaced = [], {}, set()
    for node in body.nodes:
        if (weight := linear_weight(node, held)) and packs(node, held[weight]):
            product = PRODUCTS[node.op]
            packed = f"{weight}\n{product.layout}"  # No name of the graph's own has a line break.
            held[packed], layouts[packed] = held[weight], product.layout
            replaced.add(weight)
            node = replace(node, kwargs={**node.kwargs, product.weight: Ref(packed)})
        nodes.append(node)
    read = references(*body.outputs, *(argument for n in nodes for argument in n.arguments()))
    for unused in replaced.difference(read):
        del held[unused]
    body = replace(body, inputs=[*held, *body.inputs[count:]], nodes=nodes)
    return replace(graph, variables=list(held.values()), body=body), layouts
