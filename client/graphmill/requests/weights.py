"""Weights on their way in, with a model or without, and on their way out to a file."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from graphmill.requests.arguments import parse_options
from graphmill.transport.blobs import StoredArrays, upload_lazily
from graphmill.transport.links import Link
from graphmill.transport.values import to_array
from graphmill_models.api.sessions import AddGraph
from graphmill_models.api.variables import VariableInfo
from graphmill_models.arrays import Array, numpy_dtype, raw
from graphmill_models.errors import InvalidGraph, InvalidInput
from graphmill_models.graph import graphs
from graphmill_models.options import GraphOptions
from graphmill_models.tensors import Tensor, Tensors

Source = Mapping[str, Callable[[], Any]]
"""For each variable, a function that gives its value."""


async def upload_model(
    link: Link,
    model: Any,
    options: Mapping[str, Any],
    *,
    example: Any,
    dynamic_shapes: Any,
    check: bool,
) -> tuple[AddGraph, list[str]]:
    """Converts a model and uploads what the scheduler lacks of it. Gives its warnings too."""
    from graphmill import hf
    from graphmill.convert import Converted, convert

    parse_options(GraphOptions, options)
    codec, kept = {}, {}
    if isinstance(model, str) and model.startswith("hf:"):
        if example is not None or dynamic_shapes is not None:
            raise InvalidGraph(
                f"example and dynamic_shapes apply only to an nn.Module; got {model}"
            )
        model = await link.offload(partial(hf.load, model))
    if isinstance(model, hf.HubModel):
        files = {name: partial(memoryview, data) for name, data in model.files.items()}
        digests = await upload_lazily(link, files)
        kept = {} if model.codec else digests  # A recipe names its own.
        model, codec, options = model.converted, model.codec, {**model.options, **options}
    if not isinstance(model, Converted):
        export = partial(
            convert, model, example=example, dynamic_shapes=dynamic_shapes, check=check
        )
        model = await link.offload(export)
    weights = await upload_lazily(link, model.weights)
    data = memoryview(graphs.encode(model.graph))
    graph = (await upload_lazily(link, {"graph": lambda: data}))["graph"]
    chosen = parse_options(GraphOptions, options)
    request = AddGraph(graph, weights, chosen, codec=codec, wrong_gradients=model.wrong_gradients)
    request.files = kept
    return request, model.warnings


async def upload_values(link: Link, source: Source, known: Mapping[str, VariableInfo]) -> Tensors:
    """Converts each value as an input would be. Unknown names are for the scheduler to judge."""
    specs = {}

    def read(name: str) -> memoryview:
        dtype = known[name].dtype if name in known else None
        array = to_array(f"variable {name!r}", source[name](), dtype)
        specs[name] = array.dtype.name, array.shape
        return raw(array)

    for name in source:
        if not isinstance(name, str):
            raise InvalidInput(f"a variable's name is a string; got {name!r}")
    digests = await upload_lazily(link, {name: partial(read, name) for name in source})
    return {name: Tensor(*specs[name], blob=blob) for name, blob in digests.items()}


def read_file(path: str | os.PathLike[str]) -> Source:
    from graphmill.files.arrays import read_safetensors
    from graphmill.files.snapshots import FileSnapshot

    file = Path(path).expanduser()
    if not file.is_file():
        raise InvalidInput(f"expected a safetensors file; there is none at {str(file)!r}")
    arrays = read_safetensors(FileSnapshot(file, file.name)).arrays
    return {name: lazy.whole for name, lazy in arrays.items()}


def write_file(link: Link, path: Path, tensors: Tensors) -> Path:
    """Blocks. Holds one variable in memory at a time."""
    from graphmill.files.arrays import LazyArray, write_safetensors
    from graphmill.files.writers import atomically

    stored = StoredArrays(link, lambda: tensors)

    def chunks(name: str) -> Iterator[Array]:
        yield stored[name]

    arrays = {
        name: LazyArray(numpy_dtype(tensor.dtype), tensor.shape, partial(chunks, name))
        for name, tensor in tensors.items()
    }
    with atomically(path) as file:
        write_safetensors(file, arrays)
    return path
