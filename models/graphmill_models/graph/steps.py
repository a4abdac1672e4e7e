"""The graph of a model that generates: one step, over the new tokens of any number of sequences.

    (tokens[T], positions[T], keep[S]) -> logits[S, vocabulary]

The sequences' tokens lie end to end, and `keep` picks those whose successor is wanted. All that
mixes tokens goes through one operator. On a worker, that stores their keys and values and attends
to each sequence's earlier ones, so the same graph reads prompts and writes answers, at once.

An encoder-decoder also maps `source`, one sequence's prompt or sound, to `memory`: the keys and
values that its decoder attends to, as `[layer, 2, head, position, width]`.
"""

from msgspec.structs import replace

from graphmill_models.errors import InvalidGraph
from graphmill_models.graph.graphs import Graph
from graphmill_models.graph.nodes import references
from graphmill_models.graph.operators import ATTENTION, family

TOKENS, POSITIONS, KEEP, LOGITS = "tokens", "positions", "keep", "logits"
SOURCE, MEMORY = "source", "memory"

ATTENTION_SCHEMA = (
    "(Tensor query, Tensor? key, Tensor? value, int layer, float scale, int window, float softcap,"
    " Tensor? bias) -> Tensor"
)
"""Tensors are `[token, head, width]`. Without a key, it attends to that layer of the `memory`.

A token sees itself and the `window - 1` before it, or with 0 all of them. `bias` is added to the
scores by `[head, distance]`, and its last column stands for every greater distance.
"""


def is_step(graph: Graph) -> bool:
    return any(family(node.op) == ATTENTION for node in graph.body.nodes)


def parts(graph: Graph) -> list[Graph]:
    """The step itself, and then the encoder if there is one."""
    ports = {port.name for port in (*graph.signature.inputs, *graph.signature.outputs)}
    if ports - {SOURCE, MEMORY} != {TOKENS, POSITIONS, KEEP, LOGITS}:
        raise InvalidGraph(f"{ATTENTION} is only for the graph of an hf: model that generates")
    step = _part(graph, [TOKENS, POSITIONS, KEEP], LOGITS)
    return [step, _part(graph, [SOURCE], MEMORY)] if SOURCE in ports else [step]


def _part(graph: Graph, inputs: list[str], output: str) -> Graph:
    """With only these inputs and that output, and without the nodes that need another input."""
    signature, body, count = graph.signature, graph.body, len(graph.variables)
    values = {port.name: v for port, v in zip(signature.inputs, body.inputs[count:], strict=True)}
    absent = {value for name, value in values.items() if name not in inputs}
    for node in body.nodes:
        if absent.intersection(references(*node.arguments())):
            absent.add(node.name)
    [at] = [at for at, port in enumerate(signature.outputs) if port.name == output]
    ports = {port.name: port for port in signature.inputs}
    return replace(
        graph,
        signature=replace(
            signature, inputs=[ports[name] for name in inputs], outputs=[signature.outputs[at]]
        ),
        body=replace(
            body,
            inputs=[*body.inputs[:count], *(values[name] for name in inputs)],
            nodes=[node for node in body.nodes if node.name not in absent],
            outputs=[body.outputs[at]],
        ),
    )
