"""What `graphmill deploy` does: puts a model under a name, and harms no other by it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from graphmill import Client, Graph, Session, hf
from graphmill.bulk.deployed import SCHEME, address_of
from graphmill.bulk.models import load_model
from graphmill.bulk.progress import Reporter
from graphmill.bulk.runs import SESSION_PREFIX
from graphmill.convert import Converted
from graphmill.requests.arguments import parse_options
from graphmill_models.api.sessions import GraphInfo
from graphmill_models.api.variables import VariableInfo
from graphmill_models.errors import Conflict, InvalidGraph, InvalidInput
from graphmill_models.options import GraphOptions
from graphmill_models.tensors import Digest, digest

_KEYWORD = re.compile(r'\b(strip_prefix|prefix|variables)=("?)([^"\s]*)\2')


@dataclass(frozen=True)
class Deployment:
    graph: Graph
    outcome: Literal["added", "replaced", "unchanged"]
    notices: list[str]


def deploy(
    client: Client, model: str, target: str, options: dict[str, Any], reporter: Reporter
) -> Deployment:
    """`options` are those of the graph, and the session's `device`."""
    session_name, name = _address(target)
    options = dict(options)
    device = options.pop("device", None)
    parse_options(GraphOptions, {key: value for key, value in options.items() if value != ""})
    client.workers()  # An export takes minutes, and should not end in a wrong URL.
    source = load_model(model, reporter).source
    assert isinstance(source, Converted | hf.HubModel)
    converted = source.converted if isinstance(source, hf.HubModel) else source

    reporter.show("Uploading the model")
    session = client.session(session_name, device=device)
    graphs = {graph.name: graph.snapshot for graph in session.graphs()}
    before, known = graphs.pop(name, None), session.variables()
    if (before or session.snapshot).options.optimizer is not None:
        raise Conflict(
            f"{target if before else 'each graph of ' + session_name} trains, and deploy adds "
            "only graphs that do not. Choose another name"
        )
    options |= _naming(name, options, before, bool(known))
    weights = _weights(converted, options, session)
    differing = [n for n in weights if n in known and known[n].origin != weights[n]]
    if differing and not options.get("variables"):
        _check_nothing_is_lost(target, [n for n in weights if n in known], known, graphs)
        options["variables"] = "replace"
    try:
        graph = session.add_graph(name, source, replace=True, **options)
    except (Conflict, InvalidGraph) as error:
        raise type(error)(_KEYWORD.sub(_as_flag, str(error))) from None

    after = graph.snapshot
    notices = _changed_options(before, after) if before else []
    if not before and known and options["prefix"] == f"{name}.":
        notices.append(f"Its variables start with '{name}.', apart from the session's others")
    now = session.variables()
    was_reset = differing and all(now[n].origin == weights[n] for n in differing)
    if not was_reset and any(now[n].modified or n in differing for n in weights if n in now):
        notices.append(f"It has the session's present values, which are not the weights in {model}")
    same = before and _identity(before) == _identity(after)
    return Deployment(graph, "unchanged" if same else "replaced" if before else "added", notices)


def _address(target: str) -> tuple[str, str]:
    if (address := address_of(target)) is None:
        hint = f". For a graph called pt2, write {SCHEME}{target}" * target.endswith(".pt2")
        raise InvalidInput(
            "after the model, expected SESSION.GRAPH, each of 1 to 64 letters, digits, '_' or '-'; "
            f"got {target!r}{hint}"
        )
    if address[0].startswith(SESSION_PREFIX):
        raise InvalidInput(
            f"a session whose name starts with {SESSION_PREFIX!r} belongs to `graphmill run`, "
            "which deletes it. Choose another name"
        )
    return address


def _naming(
    name: str, options: Mapping[str, Any], before: GraphInfo | None, is_shared: bool
) -> dict[str, str | None]:
    """A replacement keeps its variables' names. A newcomer gets its own, unless told to share."""
    if before:
        usual = {"prefix": before.options.prefix, "strip_prefix": before.options.strip_prefix}
    else:
        apart = is_shared and not (options.get("variables") or options.get("strip_prefix"))
        usual = {"prefix": f"{name}." if apart else None, "strip_prefix": None}
    return {key: options.get(key, value) or None for key, value in usual.items()}


def _weights(model: Converted, options: Mapping[str, Any], session: Session) -> dict[str, Digest]:
    """By the names that the session would give them."""
    defaults = session.snapshot.options
    prefix = options["prefix"] or defaults.prefix or ""
    strip = options["strip_prefix"] or defaults.strip_prefix or ""
    weights: dict[str, Digest] = {}
    for variable in model.graph.variables:
        if variable.kind != "constant":
            names = (prefix + n.removeprefix(strip) for n in (variable.name, *variable.aliases))
            weights |= dict.fromkeys(names, digest(model.weights[variable.name]()))
    return weights


def _check_nothing_is_lost(
    target: str, names: list[str], known: Mapping[str, VariableInfo], others: dict[str, GraphInfo]
) -> None:
    """New weights come whole, so they overwrite every one of `names`."""
    if modified := [name for name in names if known[name].modified]:
        loss = f"values that were trained or set in the session, such as {modified[0]!r}"
    elif sharers := [name for name, info in others.items() if set(names) & set(info.variables)]:
        loss = f"the weights of {', '.join(map(repr, sharers))} too"
    else:
        return
    raise Conflict(
        f"deploying this to {target} would overwrite {loss}. To leave those alone, give it "
        "variables of its own, with a new --prefix such as v2. To run it on them, add "
        "--variables keep. To overwrite them for good, add --variables replace"
    )


def _as_flag(match: re.Match[str]) -> str:
    return f"--{match[1].replace('_', '-')} {match[3]}".rstrip()


def _identity(info: GraphInfo) -> object:
    return info.fingerprint, _settings(info)


def _settings(info: GraphInfo) -> dict[str, Any]:
    return {key: value for key, value in info.options.given().items() if key != "variables"}


def _changed_options(before: GraphInfo, after: GraphInfo) -> list[str]:
    """A flag that is left out is not inherited, which must not pass unseen."""
    old, new = _settings(before), _settings(after)
    return [
        f"Its {key} is now {new.get(key, 'unset')}, and was {old.get(key, 'unset')}"
        for key in old | new
        if old.get(key) != new.get(key)
    ]
