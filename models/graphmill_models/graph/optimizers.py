"""The `torch.optim` classes that a training graph may name: their arguments, and their size."""

import difflib
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from graphmill_models.errors import InvalidGraph


class ParameterGroup(Struct, frozen=True):
    """One of an optimiser's parameter groups."""

    variables: list[str]
    """By the graph's own names, in its order."""
    arguments: dict[str, Any]
    """Those that differ from the optimiser's own, such as a lower `lr`."""
    optimizer: str | None = None
    """Set if it has another than the graph's. It then inherits no argument."""


class Training(Struct, frozen=True):
    trainer: str
    """The name under which a checkpoint keeps this optimiser's state."""
    optimizer: str
    arguments: dict[str, Any]
    groups: list[ParameterGroup]
    loss: str
    clip_norm: float | None
    accumulate: int
    loss_scale: float | None = None
    """The scale to begin with."""

    def settings_of(self, group: ParameterGroup) -> tuple[str, dict[str, Any]]:
        """The group's optimiser, and all the arguments that were given for it."""
        if group.optimizer:
            return group.optimizer, group.arguments
        return self.optimizer, self.arguments | group.arguments


@dataclass(frozen=True)
class Rule:
    expected: str
    holds: Callable[[Any], bool]


def _number(expected: str, holds: Callable[[float], bool]) -> Rule:
    return Rule(expected, lambda v: type(v) in (int, float) and abs(v) < math.inf and holds(v))


def _or_none(rule: Rule) -> Rule:
    return Rule(f"{rule.expected}, or None", lambda v: v is None or rule.holds(v))


def _sequence(*items: Rule) -> Rule:
    return Rule(
        f"({'; '.join(item.expected for item in items)})",
        lambda v: (
            isinstance(v, list | tuple)
            and len(v) == len(items)
            and all(item.holds(value) for item, value in zip(items, v, strict=True))
        ),
    )


_ANY = _number("a number", lambda _: True)
_AMOUNT = _number("a number of at least 0", lambda v: v >= 0)
_BETA = _number("a number from 0 to below 1", lambda v: 0 <= v < 1)
_FLAG = Rule("True or False", lambda v: isinstance(v, bool))
_OFF = Rule("False, since a worker runs each step eagerly and alone", lambda v: v is False)

_RULES = {
    "betas": _sequence(_BETA, _BETA),
    "rho": _number("a number from 0 to 1", lambda v: 0 <= v <= 1),
    "beta2_decay": _number("a number of at most 0", lambda v: v <= 0),
    "d": _number("a number of at least 1", lambda v: v >= 1),
    "etas": _sequence(
        _number("a number between 0 and 1", lambda v: 0 < v < 1),
        _number("a number above 1", lambda v: v > 1),
    ),
    "step_sizes": _sequence(_AMOUNT, _AMOUNT),
    "ns_coefficients": _sequence(_ANY, _ANY, _ANY),
    "ns_steps": Rule("an integer from 0 to 99", lambda v: type(v) is int and 0 <= v < 100),
    "adjust_lr_fn": Rule(
        "'original', 'match_rms_adamw' or None",
        lambda v: v in (None, "original", "match_rms_adamw"),
    ),
    **dict.fromkeys(("foreach", "fused"), _or_none(_FLAG)),
    **dict.fromkeys(("capturable", "differentiable"), _OFF),
    **dict.fromkeys(
        ("amsgrad", "centered", "decoupled_weight_decay", "maximize", "nesterov"), _FLAG
    ),
}
"""Any argument that is not listed here is a number of at least 0."""


def _takes(names: str, **special: Rule) -> dict[str, Rule]:
    return {name: _RULES.get(name, _AMOUNT) for name in names.split()} | special


_USUAL = "lr foreach maximize differentiable"
_MOMENTS = f"{_USUAL} betas eps weight_decay capturable"
_POSITIVE = _number("a number above 0", lambda v: v > 0)

ARGUMENTS = {
    "ASGD": _takes(f"{_USUAL} lambd alpha t0 weight_decay capturable"),
    "Adadelta": _takes(f"{_USUAL} rho eps weight_decay capturable"),
    "Adafactor": _takes(
        "lr beta2_decay d weight_decay foreach maximize", eps=_sequence(_or_none(_AMOUNT), _AMOUNT)
    ),
    "Adagrad": _takes(f"{_USUAL} lr_decay weight_decay initial_accumulator_value eps fused"),
    "Adam": _takes(f"{_MOMENTS} amsgrad fused decoupled_weight_decay"),
    "AdamW": _takes(f"{_MOMENTS} amsgrad fused"),
    "Adamax": _takes(_MOMENTS),
    "Muon": _takes("lr weight_decay momentum nesterov ns_coefficients eps ns_steps adjust_lr_fn"),
    "NAdam": _takes(f"{_MOMENTS} momentum_decay decoupled_weight_decay"),
    "RAdam": _takes(f"{_MOMENTS} decoupled_weight_decay"),
    "RMSprop": _takes(f"{_USUAL} alpha eps weight_decay momentum centered capturable"),
    "Rprop": _takes(f"{_USUAL} etas step_sizes capturable"),
    "SGD": _takes(f"{_USUAL} momentum dampening weight_decay nesterov fused"),
    "SparseAdam": _takes("betas maximize", lr=_POSITIVE, eps=_POSITIVE),
}


_STATE_TENSORS = {
    **dict.fromkeys(("Adafactor", "SGD"), 0),
    **dict.fromkeys(("ASGD", "Adagrad", "Muon", "RMSprop"), 1),
}
"""For each weight, how many tensors of its size an optimiser keeps. The others keep two."""


def check(name: str, arguments: dict[str, Any]) -> None:
    """Raises `InvalidGraph` unless a worker can make `torch.optim.NAME(..., **arguments)`.

    For a parameter group, pass the optimiser's arguments overlaid with the group's.
    """
    if name == "LBFGS":
        raise InvalidGraph(
            "LBFGS runs the model many times a step, and a job is one forward and backward pass; "
            f"expected one of {', '.join(ARGUMENTS)}"
        )
    if not isinstance(name, str) or name not in ARGUMENTS:
        raise InvalidGraph(f"unknown optimizer {name!r:.80}; {_hint(str(name), ARGUMENTS)}")
    rules = ARGUMENTS[name]
    for argument, value in arguments.items():
        if argument not in rules:
            raise InvalidGraph(f"{name} has no argument {argument!r:.80}; {_hint(argument, rules)}")
        if not rules[argument].holds(value):
            raise InvalidGraph(
                f"{name}'s {argument} must be {rules[argument].expected}; got {value!r:.80}"
            )
    if arguments.get("foreach") and arguments.get("fused"):
        raise InvalidGraph(f"{name} takes foreach or fused; got both")
    lacks_momentum = not arguments.get("momentum") or arguments.get("dampening")
    if name == "SGD" and arguments.get("nesterov") and lacks_momentum:
        raise InvalidGraph("SGD's nesterov needs a momentum above 0, and no dampening")


def footprint(training: Training, sizes: Mapping[str, int]) -> int:
    """The bytes of gradients and optimiser state, known before either exists."""
    total = 0
    for group in training.groups:
        name, given = training.settings_of(group)
        extras = ["amsgrad", "centered"] + ["momentum"] * (name != "Muon")
        state = _STATE_TENSORS.get(name, 2) + sum(bool(given.get(e)) for e in extras)
        gradients = 1 if training.accumulate == 1 else 2
        total += (state + gradients) * sum(sizes[variable] for variable in group.variables)
    return total


def _hint(given: str, known: Collection[str]) -> str:
    by_lowercase = {name.lower(): name for name in known}
    close = difflib.get_close_matches(given[:80].lower(), by_lowercase, n=1)
    return (
        f"did you mean {by_lowercase[close[0]]!r}?"
        if close
        else f"expected one of {', '.join(known)}"
    )
