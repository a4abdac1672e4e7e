"""Every use of torch's private names, so that a new release of torch has one file to check.

To support one, add it to `TESTED_RELEASES`, name it in `.ci/newest-torch`, and run that.
"""

from collections.abc import Callable, Iterable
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


def untested_release() -> str | None:
    """Why nothing may be compiled with the installed torch, if that is so."""
    if ".".join(torch.__version__.split(".")[:2]) in TESTED_RELEASES:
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


def node_at_line(module: fx.GraphModule, line: int) -> fx.Node | None:
    """The node behind a line of the generated `forward`, counted from its first."""
    index = (module._lineno_map or {}).get(line)
    return None if index is None else list(module.graph.nodes)[index]


def forget_generated_source(filename: str) -> None:
    fx.graph_module._loader.eval_cache.pop(filename, None)


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Its indices and values as they are. The public calls would first add up the repeats."""
    return tensor._indices(), tensor._values()


# CUDA


def free_cublas_workspaces() -> None:
    """cuBLAS keeps one for each stream and thread, and makes another when it next needs it."""
    torch._C._cuda_clearCublasWorkspaces()


def stop_allocating_to_pool(pool: tuple[int, int]) -> None:
    torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)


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


def inference_batch_norm() -> Any:
    return torch.ops.aten._native_batch_norm_legit_no_training.default


def has_onednn_x86_kernels() -> bool:
    return torch._C._has_mkldnn and not torch.ops.mkldnn._is_mkldnn_acl_supported()


def onednn_convolution(*arguments: Any) -> Any:
    """With nothing fused into it yet."""
    return torch.ops.mkldnn._convolution_pointwise.default(*arguments, "none", [], "")
