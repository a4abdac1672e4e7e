"""Which operators get a check, because their kernel crashes on bad arguments and does not raise.

A crash takes the worker's other jobs with it. `make fuzz` finds the calls that need a row here.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch

from graphmill_models.graph import operators
from graphmill_models.graph.nodes import Node
from graphmill_worker.graphs import size_checks as sizes
from graphmill_worker.graphs import value_checks as values
from graphmill_worker.torch_internals import OpOverload, schema_of

Arguments = Mapping[str, Any]


class Guard(NamedTuple):
    operators: str
    check: Callable[..., None]
    """Raises, or changes nothing. It gets the arguments that it names, with None for any absent."""
    constants: Arguments = {}
    """Further arguments of the check."""
    needed: Callable[[Arguments, torch.device], bool] = lambda arguments, device: True
    """Decided as a graph is built, when only its constants are known."""
    compiles: bool = True
    """False if compiled code would drop the check."""


_BAGS = "embedding_bag _embedding_bag _embedding_bag_forward_only"
_BATCH_NORMS = """
    native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training _batch_norm_no_update
"""

_GUARDS = [
    Guard(_BATCH_NORMS, sizes.batch_norm),
    Guard("_weight_norm _weight_norm_interface", sizes.weight_norm),
    Guard("scaled_dot_product_attention", sizes.attention),
    Guard("_scaled_dot_product_flash_attention_for_cpu", sizes.flash_attention),
    Guard("_native_multi_head_attention _transformer_encoder_layer_fwd", sizes.fused_attention),
    Guard("rnn_relu rnn_tanh", sizes.recurrent, {"gates": 1}),
    Guard("gru", sizes.recurrent, {"gates": 3}),
    Guard("lstm", sizes.recurrent, {"gates": 4}),
    Guard("gru_cell", sizes.recurrent_cell, {"gates": 3}),
    Guard("lstm_cell", sizes.recurrent_cell, {"gates": 4}),
    Guard("max_pool1d max_pool1d_with_indices", sizes.windows, {"axes": 1}, sizes.is_dilated),
    Guard("max_pool2d max_pool2d_with_indices", sizes.windows, {"axes": 2}, sizes.is_dilated),
    Guard("max_pool3d max_pool3d_with_indices", sizes.windows, {"axes": 3}, sizes.is_dilated),
    Guard("avg_pool2d avg_pool3d", sizes.average, needed=sizes.has_divisor),
    Guard("_fft_c2c _fft_c2r _fft_r2c", sizes.fourier),
    Guard("pdist _pdist_forward", sizes.distances),
    Guard("_upsample_bicubic2d_aa _upsample_bilinear2d_aa", sizes.antialiasing),
    Guard("rrelu_with_noise", sizes.same_out),
    Guard(_BAGS, sizes.bags),
    Guard(_BAGS, values.bag_offsets, needed=values.on_cpu, compiles=False),
    Guard("repeat_interleave", values.repeat_counts, needed=values.counts_vary, compiles=False),
    Guard("lcm lcm_", values.multiple, needed=values.on_cpu, compiles=False),
    Guard("ctc_loss", values.labels, compiles=False),
    Guard("linalg_eigvals", values.finite_matrix, compiles=False),
    # The compile process judges a division itself, once tracing has found its dtype.
    Guard("div div_ divide divide_", values.quotient, needed=values.may_trap),
]
_BY_FAMILY = {
    f"aten.{name}": [guard for guard in _GUARDS if name in guard.operators.split()]
    for row in _GUARDS
    for name in row.operators.split()
}


def checks_for(
    op: OpOverload, arguments: Arguments, device: torch.device
) -> list[tuple[Callable[..., None], list[Any]]]:
    """The calls to make before this one."""
    return [
        (guard.check, [arguments.get(name, default) for name, default in defaults.items()])
        for guard, defaults in _guards_of(op)
        if guard.needed(arguments, device)
    ]


def survive_compiling(node: Node, device: torch.device) -> bool:
    """Whether compiled code would keep all of this node's checks."""
    guards = _BY_FAMILY.get(operators.family(node.op), [])
    return all(guard.compiles or not guard.needed(node.kwargs, device) for guard in guards)


@cache
def _guards_of(op: OpOverload) -> list[tuple[Guard, Arguments]]:
    """Each with the default of every argument that its check takes."""
    defaults = {parameter.name: parameter.default_value for parameter in schema_of(op).arguments}
    found: list[tuple[Guard, Arguments]] = []
    for guard in _BY_FAMILY.get(operators.family(str(op)), []):
        names, known = inspect.signature(guard.check).parameters, {**defaults, **guard.constants}
        found.append((guard, {name: known.get(name) for name in names}))
    return found
