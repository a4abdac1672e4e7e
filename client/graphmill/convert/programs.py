"""Reads an `ExportedProgram` in memory, through the same serialiser that writes `.pt2` files."""

import warnings
from functools import partial

import msgspec
import torch
from torch.export import ExportedProgram

from graphmill.convert import exports, torch_internals, trees
from graphmill.convert.exports import Export, Tree, Weight
from graphmill.convert.torch_internals import FakeTensor, TreeSpec, tree_leaves
from graphmill_models.errors import InvalidGraph


def read_program(program: ExportedProgram) -> Export:
    held = {**program.state_dict, **program.constants}
    weights = {name: _weight(name, value) for name, value in held.items()}
    _warn_of_repeated_inputs(program)
    try:
        # As they would be read back from a file: no enums or tuples.
        body, roles, ranges = msgspec.to_builtins(torch_internals.serialized(program))
    except (torch_internals.SerializeError, AssertionError) as error:
        cause = error.__cause__ or error
        raise InvalidGraph(
            f"torch cannot serialise this export ({str(cause)[:300]}). Write that step with "
            "operators on tensors"
        ) from error
    call = program.module_call_graph[0].signature
    if call is None:
        raise InvalidGraph("the export does not describe its arguments; export the model again")
    return Export(
        body=msgspec.convert(body, exports.Body),
        roles=msgspec.convert(roles, exports.Roles),
        argument_names=call.forward_arg_names or [],
        inputs=_tree(call.in_spec),
        outputs=_tree(call.out_spec),
        ranges=msgspec.convert(ranges, dict[str, exports.Range]),
        guards=torch_internals.guards_of(program),
        weights=weights,
    )


def _warn_of_repeated_inputs(program: ExportedProgram) -> None:
    tensors = [x for x in tree_leaves(program.example_inputs) if isinstance(x, torch.Tensor)]
    if len(set(map(id, tensors))) < len(tensors):
        warnings.warn(
            "the export's example gave one tensor for two inputs, so the graph reads only one of "
            "them. If jobs will give them different values, export again with a clone",
            stacklevel=2,
        )


def _tree(spec: TreeSpec) -> Tree:
    if spec.is_leaf():
        return Tree(None, [])
    kind = f"{spec.type.__module__}.{spec.type.__name__}"
    record = spec.type if kind.startswith("torch.return_types.") else spec.context
    context = getattr(record, "__match_args__", spec.context)
    return trees.branch(kind, context, [_tree(child) for child in spec.children()])


def _weight(name: str, value: object) -> Weight:
    if isinstance(value, FakeTensor) or (isinstance(value, torch.Tensor) and value.is_meta):
        raise InvalidGraph(
            f"{name!r} has no values. Export a model whose weights are loaded, not on the meta "
            "device"
        )
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or not isinstance(value, torch.Tensor):
        raise InvalidGraph(
            f"{name!r} is a {type(value).__name__}; expected a plain tensor. Replace tensor "
            "subclasses and custom objects with plain tensors, and export again"
        )
    if value.layout != torch.strided:
        raise InvalidGraph(f"{name!r} is {value.layout}; make it dense with to_dense()")
    dtype, shape = str(value.dtype).removeprefix("torch."), tuple(value.shape)
    place = (value.device, value.data_ptr(), dtype, shape, value.stride())
    return Weight(dtype, shape, value.requires_grad, place, partial(_read, value))


def _read(tensor: torch.Tensor) -> memoryview:
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().data
