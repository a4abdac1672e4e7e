"""Every use of torch's private names, so that a new release of torch has one file to check.

To support one, add it to `TESTED_RELEASES`, name it in `.ci/newest-torch`, and run that.
"""

import importlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_unflatten as tree_unflatten

TESTED_RELEASES = ("2.13", "2.14")
"""Compiling patches torch, and another release could ignore a patch without raising an error."""


def _release() -> str:
    return ".".join(torch.__version__.split(".")[:2])


def untested_release() -> str | None:
    """Why nothing may be compiled with the installed torch, if that is so."""
    if _release() in TESTED_RELEASES:
        return None
    tested = " and ".join(TESTED_RELEASES)
    return f"compiling is tested on torch {tested}, and this worker has {torch.__version__}"


# Operators


def schema_of(overload: Any) -> Any:
    return overload._schema


def has_operator(namespace: str, name: str) -> bool:
    return bool(torch._C._jit_get_schemas_for_operator(f"{namespace}::{name}"))


def has_kernel(overload: Any) -> bool:
    return torch._C._dispatch_has_kernel(overload.name())


def is_script_builtin(overload: Any) -> bool:
    """Whether it is one of the overloads on numbers, lists and text that share a kernel's name."""
    schema = overload._schema
    on_tensor = schema.arguments and str(schema.arguments[0].type) == "Tensor"
    return not has_kernel(overload) and (not on_tensor or "..." in str(schema))


def chosen_overload(packet: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """The overload that calling the packet would run, or None."""
    try:
        name = torch._C._jit_resolve_packet(packet._qualified_op_name, *args, **kwargs)
    except RuntimeError:
        return None
    return getattr(packet, name)


def fits_schema(overload: OpOverload, arguments: dict[str, Any]) -> bool:
    try:
        torch._C._check_schema_allow_fake_script_object(overload._schema, **arguments)
    except RuntimeError:
        return False
    return True


# Eager runs


def has_values(*arguments: Any) -> bool:
    """False if any is a meta tensor, or what tracing puts in place of a tensor or a size."""
    return all(
        type(each) in (torch.Tensor, torch.nn.Parameter) and not each.is_meta
        for each in arguments
        if not isinstance(each, int | float | complex | None)
    )


def times_written(tensor: torch.Tensor) -> int:
    return tensor._version


def leave_new_memory_unfilled() -> None:
    """With deterministic kernels, torch would write over all of it, even a cache of many GiB."""
    torch._C._set_deterministic_fill_uninitialized_memory(False)


def node_at_line(module: fx.GraphModule, line: int) -> fx.Node | None:
    """The node behind a line of the generated `forward`, counted from its first."""
    index = (module._lineno_map or {}).get(line)
    return None if index is None else list(module.graph.nodes)[index]


def forget_generated_source(filename: str) -> None:
    fx.graph_module._loader.eval_cache.pop(filename, None)


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Its indices and values as they are. The public calls would first add up the repeats."""
    return tensor._indices(), tensor._values()


# Packed weights


def onednn_packs(dtype: str) -> bool:
    if not has_onednn_x86_kernels():
        return False
    has_bf16 = torch.cpu.get_capabilities().get("avx512_bf16")
    return dtype == "float32" or (dtype == "bfloat16" and bool(has_bf16))


def pack_weight(weight: torch.Tensor, usual_rows: int = 32) -> torch.Tensor:
    """A linear layer's, in blocks that oneDNN chooses. Only `packed_linear` can read it."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, usual_rows)  # type: ignore[no-any-return]


def packed_linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
    return torch.ops.mkldnn._linear_pointwise.default(input, weight, bias, "none", [], "")


def pack_convolution_weight(
    weight: torch.Tensor, geometry: Iterable[Any], input: torch.Size | None = None
) -> torch.Tensor:
    """`geometry` is the padding, stride, dilation and groups."""
    weight = weight.contiguous(memory_format=torch.channels_last)
    return torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, input)  # type: ignore[no-any-return]


def packed_layout(weight: torch.Tensor) -> bytes:
    """Equal for weights that are packed alike."""
    return bytes(torch.ops.mkldnn._get_mkldnn_serialized_md(weight).numpy())


def onednn_convolution(*arguments: Any) -> Any:
    """Takes the input, a weight that may be packed, the bias and then the geometry."""
    return torch.ops.mkldnn._convolution_pointwise.default(*arguments, "none", [], "")


# CUDA


def free_cublas_workspaces() -> None:
    """cuBLAS keeps one for each stream and thread, and makes another when it next needs it."""
    torch._C._cuda_clearCublasWorkspaces()


def abandon_capture(graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> None:
    """Frees the memory pool of a graph whose `capture_end` has raised.

    Torch 2.13 frees only that of a capture which has ended, and may go on allocating to another.
    Later releases see to both, and a second release of the pool would abort the process.
    """
    if _release() == "2.13" and not _has_ended(graph):
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        torch._C._cuda_releasePool(torch.cuda.current_device(), pool)
    graph.reset()


def _has_ended(graph: torch.cuda.CUDAGraph) -> bool:
    with suppress(RuntimeError):
        graph.pool()
        return True
    return False


# Compiled builds


def load_package(package: Path) -> Any:
    """Gives an object whose `run` takes a list of tensors."""
    # `aoti_load_package` would import all of Inductor into the worker, and parse the calling
    # convention anew on every call. Running single-threaded lets a CUDA graph capture it.
    return torch._C._aoti.AOTIModelPackageLoader(str(package), "model", True, 1, -1)


# The rest is for the compile process. Importing Inductor takes seconds and much memory, so each
# function imports what it needs, and a worker never pays.


def require_cpp_compiler() -> None:
    from torch._inductor.cpp_builder import get_cpp_compiler

    get_cpp_compiler()


def fake_tensor_mode(shapes: Any) -> Any:
    from torch._subclasses import FakeTensorMode

    return FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)


def functionalized(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.func.functionalize` would fix a transformer's batch and length at the example's."""
    from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize

    return dispatch_functionalize(function, FunctionalTensorMode())


def compile_ahead_of_time(
    module: fx.GraphModule, arguments: tuple[torch.Tensor, ...], options: dict[str, Any]
) -> Any:
    """Gives the names of the files that were generated."""
    from torch._inductor import aot_compile

    return aot_compile(module, arguments, options=options)


def write_package(package: Path, files: Any) -> None:
    from torch._inductor.package.package import package_aoti

    package_aoti(str(package), files)


def fall_back_to_eager_kernel(packet: Any, overloads: Iterable[OpOverload]) -> None:
    """Patches Inductor to call an operator as it is, where it would generate code for it."""
    from torch._inductor import decomposition, lowering

    for overload in overloads:
        decomposition.decompositions.pop(overload, None)
    lowering.make_fallback(packet, warn=False, override_decomp=True)  # type: ignore[no-untyped-call]


def begin_generated_runs_with(declarations: str, statement: str) -> None:
    """Patches Inductor to add C++ to the top of its file, and to the start of its `run`."""
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu

    wrapper_class: Any = CppWrapperCpu
    begin_run = wrapper_class.write_wrapper_decl

    def begin_run_with_statement(wrapper: Any) -> None:
        begin_run(wrapper)
        wrapper.header.splice(declarations)
        wrapper.prefix.writeline(statement)

    wrapper_class.write_wrapper_decl = begin_run_with_statement


def wrap_convolution_choice(wrapper: Callable[..., Any]) -> None:
    """Patches the choice of a convolution's kernel. `wrapper` gets torch's own choice first."""
    torch._C._select_conv_backend = partial(wrapper, torch._C._select_conv_backend)


def fuse_nothing_into_onednn_kernels() -> None:
    """Patches Inductor to leave their results to its own loops."""
    from torch._inductor.fx_passes import mkldnn_fusion

    mkldnn_fusion._mkldnn_fusion_init = lambda: None  # type: ignore[assignment]


def call_packed_linear_as_it_is() -> None:
    """Patches Inductor, whose own lowering takes only a constant weight, to tune for."""
    from torch._inductor import ir, lowering, mkldnn_ir

    def lower(*arguments: Any) -> Any:
        return ir.TensorBox.create(mkldnn_ir.LinearUnary.create(*arguments))  # type: ignore[no-untyped-call]

    if torch._C._has_mkldnn:
        lowering.lowerings[torch.ops.mkldnn._linear_pointwise.default] = lower


def inference_batch_norm() -> Any:
    return torch.ops.aten._native_batch_norm_legit_no_training.default


def has_onednn_x86_kernels() -> bool:
    return torch._C._has_mkldnn and not torch.ops.mkldnn._is_mkldnn_acl_supported()


def load_compiler() -> None:
    """Many of torch's functions do this at their first call, which then takes over a second."""
    importlib.import_module("torch._dynamo")
