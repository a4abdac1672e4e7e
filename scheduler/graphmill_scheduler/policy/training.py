"""Turns a graph's optimiser options into its groups of variables, and checks them."""

from typing import Any

import msgspec

from graphmill_models.errors import InvalidGraph, InvalidInput
from graphmill_models.graph import optimizers
from graphmill_models.graph.graphs import Variable, WrongGradients
from graphmill_models.graph.optimizers import ParameterGroup, Training
from graphmill_models.graph.signatures import Signature
from graphmill_models.options import GraphOptions
from graphmill_models.tensors import digest
from graphmill_scheduler.policy import globs

_FIRST_LOSS_SCALE = 2.0**16


def plan(
    name: str,
    variables: list[Variable],
    bindings: dict[str, str],
    loss: str,
    faults: list[WrongGradients],
    chosen: GraphOptions,
) -> Training:
    arguments = dict(chosen.optimizer or {})
    optimizer, by_glob = arguments.pop("name", None), arguments.pop("groups", {})
    if not isinstance(optimizer, str):
        raise InvalidGraph('optimizer needs a name, as in {"name": "AdamW", "lr": 1e-3}')
    optimizers.check(optimizer, arguments)

    parameters = [v for v in variables if v.kind == "parameter" and "float" in v.dtype]
    names = {v.name: (v.name, *v.aliases, bindings[v.name]) for v in parameters}
    trainable = [v.name for v in parameters if v.requires_grad]
    try:
        if chosen.trainable is not None:
            trainable = globs.select("trainable", chosen.trainable, names)
        groups = _groups(optimizer, by_glob, {key: names[key] for key in trainable})
    except InvalidInput as error:
        raise InvalidGraph(str(error)) from None
    if not trainable:
        raise InvalidGraph("no parameter had requires_grad; name some with trainable=")

    # The optimiser's state carries over to a replacement that has the same shape of state.
    shapes = {v.name: (bindings[v.name], v.dtype, v.shape) for v in parameters}
    layout = (optimizer, [[shapes[n] for n in group.variables] for group in groups])
    others = [group.optimizer for group in groups if group.optimizer]
    trainer = f"{name}-{digest(msgspec.json.encode([*layout, *others]))[:12]}"
    for fault in faults:
        if fault.loss == loss and (wrong := set(trainable).intersection(fault.variables)):
            raise InvalidGraph(
                f"the graph would train {globs.sample(sorted(wrong))} with other gradients than "
                f"its module's: {fault.reason}"
            )
    scale = _FIRST_LOSS_SCALE if chosen.loss_scale is True else chosen.loss_scale or None
    settings = (chosen.clip_norm, chosen.accumulate or 1, scale)
    training = Training(trainer, optimizer, arguments, groups, loss, *settings)
    for group in groups:
        _check_group(training, group, {v.name: len(v.shape) for v in parameters})
    return training


def _check_group(training: Training, group: ParameterGroup, ranks: dict[str, int]) -> None:
    optimizer, arguments = training.settings_of(group)
    optimizers.check(optimizer, arguments)
    if optimizer == "Muon" and (others := [name for name in group.variables if ranks[name] != 2]):
        raise InvalidGraph(
            f"Muon trains only matrices; got {globs.sample(others)}. Give it a group of its own, "
            'as in {"name": "AdamW", "groups": {"layers.*.weight": {"name": "Muon"}}}'
        )


def _groups(
    optimizer: str, by_glob: Any, names: dict[str, tuple[str, ...]]
) -> list[ParameterGroup]:
    """A variable joins the first group whose glob matches it. The rest come first."""
    try:
        by_glob = msgspec.convert(by_glob, dict[str, dict[str, Any]])
    except msgspec.ValidationError:
        raise InvalidGraph(
            'groups maps globs to arguments, as in {"*.bias": {"weight_decay": 0}}'
        ) from None
    free, groups = dict.fromkeys(names), []
    for glob, arguments in by_glob.items():
        members = [name for name in globs.select("groups", [glob], names) if name in free]
        for name in members:
            del free[name]
        own = arguments.get("name", optimizer)
        optimizers.check(own, {})
        rest = {key: value for key, value in arguments.items() if key != "name"}
        groups.append(ParameterGroup(members, rest, None if own == optimizer else own))
    return [group for group in (ParameterGroup(list(free), {}), *groups) if group.variables]


def loss_of(signature: Signature, name: str | None) -> str:
    outputs = {port.name: port for port in signature.outputs}
    name = name or (next(iter(outputs)) if len(outputs) == 1 else "loss")
    if name not in outputs:
        raise InvalidGraph(f"say which output to minimise with loss=; they are {list(outputs)}")
    port = outputs[name]
    if not port.is_number:
        raise InvalidGraph(f"the loss must be one floating-point number; {name!r} is {port}")
    return name
