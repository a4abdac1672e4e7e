"""The options of sessions, graphs and jobs. `None` inherits: job from graph from session."""

import difflib
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar, get_args, get_type_hints

import msgspec
from msgspec import Meta, Struct

from graphmill_models import limits
from graphmill_models.errors import InvalidInput
from graphmill_models.ids import Name, Text
from graphmill_models.patterns import in_words

Seconds = Annotated[float, Meta(gt=0, le=1e10)]
Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Priority = Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)]
Seed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Rate = Annotated[float, Meta(ge=0, le=1e10)]
Layout = Literal["contiguous", "channels_last"]
HeldLayout = Literal[Layout, "packed", "packed_transposed"]
"""A packed matrix is held as the processor's kernel for linear layers reads it fastest."""
Precision = Literal["exact", "bf16", "fp16"]

PRECISION_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}


class Options(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """What a job may set, and a graph or a session may set for its jobs."""

    priority: Priority | None = None
    deadline: Seconds | None = None
    time_limit: Seconds | None = None
    keep_for: Seconds | None = None
    tags: Annotated[tuple[Text, ...], Meta(max_length=limits.TAGS)] | None = None
    profile: bool | None = None
    seed: Seed | None = None
    lr: Rate | None = None

    def given(self) -> dict[str, Any]:
        return {k: v for k, v in msgspec.structs.asdict(self).items() if v is not None}


class JobOptions(Options, frozen=True, kw_only=True):
    stream: Name | None = None
    params: dict[str, Any] | None = None
    """The settings of a raw item's task. They are checked against the graph's recipe."""

    def __post_init__(self) -> None:
        try:
            size = len(msgspec.msgpack.encode(self.params)) if self.params else 0
        except (OverflowError, TypeError, UnicodeError, RecursionError) as error:
            raise ValueError(f"params must be plain data: {error}") from None
        if size > limits.PARAMS_BYTES:
            raise ValueError(f"params take at most {limits.size_text(limits.PARAMS_BYTES)}")


class GraphOptions(Options, frozen=True, kw_only=True):
    max_batch: Count | None = None
    pad: dict[Text, bool | int | float] | None = None
    layout: Literal["auto", "contiguous", "channels_last"] | None = None
    precision: Precision | None = None
    compile: Literal["auto", "never", "always"] | None = None
    summary: tuple[Text, ...] | None = None
    prefix: Text | None = None
    strip_prefix: Text | None = None
    variables: Literal["keep", "replace"] | None = None
    optimizer: dict[str, Any] | None = None
    loss: Text | None = None
    trainable: tuple[Text, ...] | None = None
    clip_norm: Annotated[float, Meta(gt=0)] | None = None
    accumulate: Count | None = None
    loss_scale: bool | Annotated[float, Meta(gt=0, le=2**60)] | None = None
    recompute: tuple[Text, ...] | None = None
    outputs: Annotated[tuple[Text, ...], Meta(min_length=1)] | None = None
    stop_on_failure: bool | None = None


class SessionOptions(GraphOptions, frozen=True, kw_only=True):
    device: Name | None = None
    max_format_changes: Annotated[int, Meta(ge=0, le=1000)] | None = None
    checkpoint_every: Count | None = None
    deterministic: bool | None = None


DEFAULTS = SessionOptions(
    priority=0,
    keep_for=7 * 24 * 3600.0,
    layout="auto",
    precision="exact",
    compile="auto",
    device="any",
    max_format_changes=1,
    checkpoint_every=500,
    deterministic=False,
)

OptionsT = TypeVar("OptionsT", bound=Options)
StructT = TypeVar("StructT", bound=Struct)
_LISTS = ("tags", "summary", "trainable", "recompute", "outputs")


def parse(kind: type[StructT], given: Mapping[str, Any]) -> StructT:
    """Checks a user's keyword arguments. One string may stand for a list of one."""
    known = kind.__struct_fields__
    for name in given.keys() - known:
        close = difflib.get_close_matches(name, known, n=1)
        hint = f"did you mean {close[0]!r}?" if close else f"expected one of {', '.join(known)}"
        if not close and "params" in known:
            hint += f". A model's own setting goes in params={{{name!r}: …}}"
        raise InvalidInput(f"unknown option {name!r}; {hint}")
    _check_optimizer(given.get("optimizer"))
    values = {k: [v] if k in _LISTS and isinstance(v, str) else v for k, v in given.items()}
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"bad option: {explain(kind, error)}") from None


def explain(kind: type, error: msgspec.ValidationError) -> str:
    """Adds the values that a field may take, which msgspec leaves out."""
    match = re.fullmatch(r"Invalid enum value (.*) - at `\$\.(\w+)`", str(error), re.DOTALL)
    if not match:
        return in_words(error)
    hint = get_type_hints(kind)[match[2]]
    literal = get_args(hint)[0] if type(None) in get_args(hint) else hint
    choices = ", ".join(repr(str(choice)) for choice in get_args(literal) or literal)
    return f"{match[2]} is one of {choices}; got {match[1]}"


def _check_optimizer(optimizer: object) -> None:
    """Users often pass torch's optimiser or its class. Neither can be sent, so say what can."""
    if optimizer is None:
        return
    try:
        msgspec.convert(msgspec.to_builtins(optimizer), dict[str, Any])
    except (TypeError, msgspec.ValidationError):
        raise InvalidInput(
            'optimizer is a name with arguments, as in {"name": "AdamW", "lr": 1e-3}; '
            f"got {' '.join(repr(optimizer).split()):.80}"
        ) from None


def resolve(own: OptionsT, *above: Options) -> OptionsT:
    """Fills what `own` leaves open from the levels above it, nearest first."""
    values: dict[str, Any] = {}
    levels: list[Options] = [own, *above]
    for level in reversed(levels):
        values |= level.given()
    return type(own)(**{k: values[k] for k in own.__struct_fields__ if k in values})
