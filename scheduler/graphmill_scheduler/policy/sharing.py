"""How a new graph's variables meet those that its session already has."""

from collections import Counter
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from graphmill_models.errors import Conflict, InvalidGraph
from graphmill_models.graph.graphs import Variable
from graphmill_models.options import GraphOptions
from graphmill_models.tensors import Digest, TensorSpec
from graphmill_scheduler.policy import globs
from graphmill_scheduler.policy.definitions import Upload, session_name

_IF_THE_SAME = "For another model that is right, and a prefix= says so. If it is the same model,"


class Existing(Struct, frozen=True):
    declared: Variable
    origin: Digest
    saved: Digest
    holders: frozenset[str]
    """The graphs that hold it."""


class Plan(Struct):
    bindings: dict[str, str]
    created: dict[str, Variable]
    """By the graph's own names, as the session will declare them."""
    replaced: dict[str, Variable]


def plan(
    graph: str,
    upload: Upload,
    options: GraphOptions,
    existing: Mapping[str, Existing],
    *,
    replacing: bool,
) -> Plan:
    known = {alias: name for name, e in existing.items() for alias in (*e.declared.aliases, name)}
    result, clashes, repeated = Plan({}, {}, {}), [], {}
    for variable in upload.variables:
        value = upload.weights[variable.name]
        declared = _declare(graph, variable, value, options)
        matches = {known[n] for n in (declared.name, *declared.aliases) if n in known}
        if len(matches) > 1:
            raise Conflict(
                f"the graph ties {globs.sample(sorted(matches))}, which are separate in the "
                "session. Give it a prefix= to keep its variables apart"
            )
        name = result.bindings[variable.name] = matches.pop() if matches else declared.name
        if (held := existing.get(name)) is None:
            result.created[variable.name] = declared
            continue
        ours, theirs = _spec(variable), _spec(held.declared)
        own = replacing and graph in held.holders
        if variable.kind == "constant" or (ours == theirs and options.variables == "keep"):
            continue
        if ours != theirs:
            if held.holders - {graph} or not (own or options.variables == "replace"):
                raise Conflict(
                    f"the session's variable {name!r} is {theirs}, and this graph's is {ours}. "
                    "Give the graph a prefix= to keep its variables apart"
                )
            result.replaced[variable.name] = declared
        elif options.variables == "replace" or (own and value != held.origin):
            result.replaced[variable.name] = declared
        elif own:
            repeated[variable.name] = declared
        elif value not in (held.origin, held.saved):
            clashes.append(name)
    if result.replaced:
        # New weights come whole: a bias that starts at zero in both must not keep its training.
        result.replaced |= repeated
    if clashes:
        raise Conflict(
            f"the session already has other values for {globs.sample(clashes)}. If this is "
            f'another model, keep the two apart with prefix="{graph}.". If it is the same one, '
            'pass variables="keep" to use the session\'s values, or variables="replace" to '
            "overwrite them for every graph, trained or not"
        )
    if doubled := [name for name, n in Counter(result.bindings.values()).items() if n > 1]:
        raise InvalidGraph(
            f"several of the graph's variables would become the session's {globs.sample(doubled)}. "
            "Choose another prefix= or strip_prefix="
        )
    return result


def near_miss(result: Plan, existing: Mapping[str, Existing], options: GraphOptions) -> str | None:
    """A warning for a graph that would share the session's variables but for a leading name."""
    new = {v.name: _spec(v) for v in result.created.values() if v.kind != "constant"}
    old = {name: _spec(e.declared) for name, e in existing.items() if e.declared.kind != "constant"}
    if options.prefix or old.keys() & set(result.bindings.values()):
        return None
    if prefix := _common_prefix(new, old):
        return (
            f"this graph shares no variable with the session, because its names start with "
            f"{prefix!r}. {_IF_THE_SAME} add it with strip_prefix={prefix!r}"
        )
    if prefix := _common_prefix(old, new):
        return (
            f"this graph shares no variable with the session, whose names start with {prefix!r}. "
            f"{_IF_THE_SAME} add it with prefix={prefix!r}, or the other graph with "
            f"strip_prefix={prefix!r}"
        )
    return None


def _common_prefix(longer: dict[str, TensorSpec], shorter: dict[str, TensorSpec]) -> str | None:
    prefixes = Counter(
        name[: end + 1]
        for name, spec in longer.items()
        for end, letter in enumerate(name)
        if letter == "." and shorter.get(name[end + 1 :]) == spec
    )
    # Unrelated models have a few names and shapes in common by chance.
    return next((p for p, count in prefixes.most_common(1) if 2 * count >= len(shorter)), None)


def _declare(graph: str, variable: Variable, value: Digest, options: GraphOptions) -> Variable:
    """A constant is private to its graph, and another value is another constant."""
    names = [session_name(name, options) for name in (variable.name, *variable.aliases)]
    if variable.kind == "constant":
        sizes = "x".join(map(str, variable.shape))
        names = [f"{graph}/{variable.name}@{variable.dtype}-{sizes}-{value[:16]}"]
    return replace(variable, name=names[0], aliases=tuple(names[1:]))


def _spec(variable: Variable) -> TensorSpec:
    return TensorSpec(variable.shape, variable.dtype)
