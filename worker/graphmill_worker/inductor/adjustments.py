"""Where Inductor must behave otherwise than it does, and has no setting for it.

Each of these changes torch for the whole process, which compiles one graph and exits. Another torch
may ignore them without an error, so `check_generated` looks at the code that came out.
"""

import operator
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from graphmill_worker import torch_internals
from graphmill_worker.data.floats import is_inexact
from graphmill_worker.graphs.schemas import overloads_of

_INDEXING = """
    embedding gather index index_add index_copy index_fill index_put index_put_ index_reduce
    index_select max_unpool2d max_unpool3d multi_margin_loss multilabel_margin_loss_forward
    nll_loss2d_forward nll_loss_forward put scatter scatter_ scatter_add scatter_reduce
    scatter_reduce_ take
"""

_DIVISIONS = ("div", "floor_divide", "fmod", "remainder")

# Looked up at run time, so that compiling needs none of Python's headers.
_GIL_RELEASE = """
#include <dlfcn.h>

struct GraphmillGilRelease {
    template <typename Function>
    static Function* python(const char* name) {
        return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
    }
    void* saved = python<int()>("PyGILState_Check")()
        ? python<void*()>("PyEval_SaveThread")()
        : nullptr;
    ~GraphmillGilRelease() {
        if (saved) python<void(void*)>("PyEval_RestoreThread")(saved);
    }
};
"""
_GIL_GUARD = "GraphmillGilRelease graphmill_gil_release;"


def keep_torch_kernels_for_indexing() -> None:
    """Inductor's own wrap a negative token id around, and abort the process on one too large."""
    for name in _INDEXING.split():
        packet = getattr(torch.ops.aten, name)
        torch_internals.fall_back_to_eager_kernel(packet, overloads_of(packet))


def release_the_gil_while_running() -> None:
    """Torch's loader holds it for a whole batch, which would stop heartbeats and all fetching."""
    torch_internals.begin_generated_runs_with(_GIL_RELEASE, _GIL_GUARD)


def use_onednn_as_eager_does() -> None:
    """On weights that are arguments, and with nothing fused in: its ReLU turns a NaN into 0."""
    torch_internals.call_packed_linear_as_it_is()
    torch_internals.fuse_nothing_into_onednn_kernels()


def convolve_any_batch(shapes: ShapeEnv) -> None:
    """Tracing asks which kernel a convolution will use, which on a CPU changes at 16 rows.

    Only the result's layout is wanted, and below three spatial axes both kernels give the same.
    """

    def unconditionally(select: Any, source: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if source.device.type != "cpu" or source.dim() > 4:
            return select(source, *args, **kwargs)
        with shapes.suppress_guards():
            return select(source, *args, **kwargs)

    torch_internals.wrap_convolution_choice(unconditionally)


def check_traced(module: fx.GraphModule) -> None:
    """Eager raises on an integer's division by zero, and on the least integer's by -1.

    Compiled code may trap, or give a number.
    """
    divisions = {getattr(torch.ops.aten, name) for name in _DIVISIONS}
    divisions |= {operator.floordiv, operator.mod}
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes):
        if getattr(node.target, "overloadpacket", node.target) not in divisions:
            continue
        result, divisor = node.meta["val"], node.args[1]
        divisor = divisor.meta["val"] if isinstance(divisor, fx.Node) else divisor
        if not isinstance(result, torch.Tensor | torch.SymInt):
            continue
        if isinstance(result, torch.Tensor) and is_inexact(result):
            continue
        # Comparing a size makes the answer a condition of the build, so other sizes run eagerly.
        if isinstance(divisor, torch.Tensor) or divisor in (0, -1):
            raise RuntimeError("compiled code would not report an integer's division by zero")


def check_generated(files: Iterable[str]) -> None:
    code = "".join(Path(name).read_text() for name in files if name.endswith(".cpp"))
    if _GIL_GUARD not in code:
        raise RuntimeError(f"the code of torch {torch.__version__} would hold Python's lock")
    if "index out of bounds" in code:
        raise RuntimeError("compiled code would not report an index that is out of range")
