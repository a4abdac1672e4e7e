"""Every use of torch's private names in the client, so that a new release has one file to check.

Importing this imports torch, so only code that was handed a torch object may do so.
"""

import inspect
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch._export.serde import serialize
from torch._ops import OpOverload as OpOverload
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch.export import ExportedProgram
from torch.utils._pytree import TreeSpec as TreeSpec
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only

from graphmill.convert.autocasts import is_decorated_off

Kernel = Callable[..., Any]

# Exports

SerializeError = serialize.SerializeError


def serialized(program: ExportedProgram) -> list[Any]:
    """Its graph, its inputs' and outputs' roles, and its sizes' ranges, as a .pt2 holds them."""
    serializer: Any = serialize.GraphModuleSerializer(
        program.graph_signature, program.module_call_graph
    )
    # Exports hold `math.ceil` and `round` of sizes, which torch's files have no place for.
    by_schema = serializer.serialize_sym_op_inputs
    serializer.serialize_sym_op_inputs = lambda op, args: (
        by_schema(op, args)
        if isinstance(op, OpOverload)
        else serializer.serialize_hoo_inputs(args, {})
    )
    records = (
        serializer.serialize_graph(program.graph_module),
        serializer.serialize_signature(program.graph_signature),
        serialize.serialize_range_constraints(program.range_constraints),
    )
    return list(map(serialize._dataclass_to_dict, records))


def guards_of(program: ExportedProgram) -> list[str]:
    return program._guards_code


def decomposition_of(operator: Any) -> Kernel:
    """What an export runs to learn the shapes of a composite operator's outputs."""
    kernel: Kernel = operator.py_kernels[torch._C.DispatchKey.CompositeImplicitAutograd]
    return kernel


def set_decompositions(kernels: Mapping[Any, Kernel]) -> None:
    """Patches torch, for every thread."""
    for operator, kernel in kernels.items():
        operator.py_kernels[torch._C.DispatchKey.CompositeImplicitAutograd] = kernel
        operator._dispatch_cache.clear()


@contextmanager
def checkpoints_replaced(instead: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    """On this thread, `torch.utils.checkpoint` only calls its function, inside that context.

    Models hold their own references to it, so what is patched is what it calls.
    """
    owner = threading.get_ident()
    module: Any = torch.utils.checkpoint
    plain, reentrant = module._checkpoint_without_reentrant_generator, module.CheckpointFunction

    def around() -> Iterator[None]:
        with instead():
            yield

    def start(*args: Any, **kwargs: Any) -> Any:
        return around() if threading.get_ident() == owner else plain(*args, **kwargs)

    def apply(function: Kernel, preserve: bool, *args: Any) -> Any:
        if threading.get_ident() != owner:
            return reentrant.apply(function, preserve, *args)
        with instead():
            return function(*args)

    module._checkpoint_without_reentrant_generator = start
    module.CheckpointFunction = SimpleNamespace(apply=apply)
    try:
        yield
    finally:
        module._checkpoint_without_reentrant_generator, module.CheckpointFunction = plain, reentrant


def _as_written(autocast: Any) -> bool | None:
    """False if it is being entered as a decorator that was written to be off."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "decorate_autocast":
            names = frame.f_locals
            is_off = names.get("autocast_instance") is autocast and is_decorated_off(names["func"])
            return False if is_off else None
    return None


@contextmanager
def autocasts_watched(
    around: Callable[[bool | None], AbstractContextManager[Any]],
) -> Iterator[None]:
    """On this thread, each autocast block also enters that context. It computes as it would have.

    `around` gets the `enabled` that was asked for, or None where that cannot be known.
    """
    owner, entered = threading.get_ident(), []
    kind: Any = torch.autocast
    make, enter, leave = kind.__init__, kind.__enter__, kind.__exit__

    def noting(
        self: Any,
        device_type: str,
        dtype: Any = None,
        enabled: Any = True,
        cache_enabled: Any = None,
    ) -> None:
        make(self, device_type, dtype, enabled, cache_enabled)
        self._asked_on = bool(enabled)

    def entering(self: Any) -> Any:
        if threading.get_ident() == owner:
            entered.append(
                around(self._asked_on if hasattr(self, "_asked_on") else _as_written(self))
            )
            entered[-1].__enter__()
        return enter(self)

    def leaving(self: Any, *error: Any) -> Any:
        if threading.get_ident() == owner and entered:
            entered.pop().__exit__(None, None, None)
        return leave(self, *error)

    kind.__init__, kind.__enter__, kind.__exit__ = noting, entering, leaving
    try:
        yield
    finally:
        kind.__init__, kind.__enter__, kind.__exit__ = make, enter, leave


# Modules


def uncompiled(module: nn.Module) -> nn.Module:
    """What `torch.compile` wrapped, or else the module itself."""
    return getattr(module, "_orig_mod", module)


def member_tables(module: nn.Module) -> list[dict[str, Any]]:
    return [module._buffers, module._modules, module._parameters]


def has_backward_hook(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


# Tensors


def gradient_hooks(tensor: Tensor) -> list[dict[Any, Any] | None]:
    """Its own table for each kind of hook, or None where it never had one."""
    return [tensor._backward_hooks, tensor._post_accumulate_grad_hooks]


def custom_function(step: Any) -> type | None:
    """The `autograd.Function` that recorded a step of a backward pass, if one did."""
    return getattr(step, "_forward_cls", None)


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def storage_id(tensor: Tensor) -> int:
    """Equal for all views of one storage, even an empty one."""
    address: int = tensor.untyped_storage()._cdata
    return address


def version_of(tensor: Tensor) -> int:
    """How often it has been written in place."""
    return tensor._version


def set_version(tensor: Tensor, version: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


# Operators


def cpu_attention(*args: Any, **kwargs: Any) -> Any:
    """The kernel that a decomposed export for the CPU may name."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*args, **kwargs)
