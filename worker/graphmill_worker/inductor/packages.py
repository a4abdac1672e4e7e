"""From a request to an AOTInductor package that takes the variables as arguments."""

from pathlib import Path
from typing import Any, cast

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from graphmill_models.graph import packing
from graphmill_worker import torch_internals
from graphmill_worker.builds.artefacts import CompileRequest, add_conditions, size_name
from graphmill_worker.devices.cuda import choose_kernels
from graphmill_worker.graphs.modules import build_module
from graphmill_worker.inductor import adjustments
from graphmill_worker.inductor.conditions import conditions_of
from graphmill_worker.inductor.convolutions import fuse_convolutions
from graphmill_worker.ops import plugins

_OPTIONS = {
    "aot_inductor.package": True,
    # A header is worth precompiling only for a cache that outlives the compile.
    "aot_inductor.precompile_headers": False,
    "cpp_cache_precompile_headers": False,
    # Rounds between fused bf16 and fp16 operators, as eager does.
    "emulate_precision_casts": True,
}


def compile_package(request: CompileRequest, package: Path) -> None:
    torch_internals.require_cpp_compiler()
    plugins.operators()
    torch.set_num_threads(request.threads)
    choose_kernels()
    shapes = ShapeEnv()
    adjustments.keep_torch_kernels_for_indexing()
    adjustments.release_the_gil_while_running()
    adjustments.use_onednn_as_eager_does()
    adjustments.convolve_any_batch(shapes)

    variables, inputs = _arguments(request, shapes)
    symbols = {
        cast(torch.SymInt, size).node.expr: size_name(position, axis)
        for position, tensor in enumerate(inputs)
        for axis, size in enumerate(tensor.shape)
        if isinstance(size, torch.SymInt)
    }
    with torch.no_grad():
        module = _trace(request, variables, inputs)
        adjustments.check_traced(module)
        if request.device == "cpu" and fuse_convolutions(module):
            module = make_fx(module, tracing_mode="symbolic")(*variables, *inputs)
        files = torch_internals.compile_ahead_of_time(module, (*variables, *inputs), dict(_OPTIONS))
    adjustments.check_generated(files)
    torch_internals.write_package(package, files)
    # Read last, since Inductor adds assumptions of its own.
    add_conditions(package, conditions_of(shapes, symbols))


def _arguments(
    request: CompileRequest, shapes: ShapeEnv
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    mode = torch_internals.fake_tensor_mode(shapes)
    with mode:
        variables = [_variable(request, at) for at in range(len(request.graph.variables))]
    inputs: list[torch.Tensor] = []
    for (dtype, sizes), shape in zip(request.form, request.example, strict=True):
        kinds = [DimDynamic.DYNAMIC if size is None else DimDynamic.STATIC for size in sizes]
        example = torch.empty(shape, dtype=_dtype(dtype), device=request.device)
        inputs.append(mode.from_tensor(example, symbolic_context=StatelessSymbolicContext(kinds)))
    return variables, inputs


def _variable(request: CompileRequest, position: int) -> torch.Tensor:
    """A packed one is traced as the plain one that its kernel takes, and is handed on as it is."""
    graph, (name, strides) = request.graph, request.formats[position]
    shape, dtype = graph.variables[position].shape, _dtype(name)
    if strides is not None:
        return torch.empty_strided(shape, strides, dtype=dtype, device=request.device)
    if len(shape) == 4:
        return torch.empty(shape, dtype=dtype, memory_format=torch.channels_last)
    user = packing.users(graph.body)[graph.body.inputs[position]][0]
    is_transposed = user and packing.PRODUCTS[user.op].layout == "packed_transposed"
    return torch.empty(shape[::-1] if is_transposed else shape, dtype=dtype)


def _trace(
    request: CompileRequest, variables: list[torch.Tensor], inputs: list[torch.Tensor]
) -> fx.GraphModule:
    precision = _dtype(request.precision) if request.precision else None
    formats = zip(request.graph.body.inputs, request.formats, strict=False)
    packed = {value for value, (_, strides) in formats if strides is None}
    device = torch.empty(0, device=request.device).device
    eager = build_module(request.graph, device, precision, packed)

    def run(*arguments: torch.Tensor) -> Any:
        # Inputs stay as they came, so that eager can take over from a compiled run that fails.
        copies = [tensor.clone() for tensor in arguments[len(variables) :]]
        return eager(*arguments[: len(variables)], *copies)

    functional = torch_internals.functionalized(run)
    module: fx.GraphModule = make_fx(functional, tracing_mode="symbolic")(*variables, *inputs)
    return module


def _dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name.removeprefix("torch."))
    return dtype
