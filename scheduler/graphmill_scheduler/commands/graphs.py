"""Adding, copying, replacing and removing a session's graphs."""

from collections import defaultdict

from msgspec.structs import replace

from graphmill_models import options
from graphmill_models.api.sessions import AddGraph, CopyGraph, GraphInfo, Graphs
from graphmill_models.api.variables import Assign
from graphmill_models.errors import Conflict, InvalidGraph
from graphmill_models.graph import graphs
from graphmill_models.graph.optimizers import Training
from graphmill_models.ids import check_name
from graphmill_models.options import GraphOptions
from graphmill_models.tensors import Tensor, Tensors
from graphmill_scheduler.commands import commands
from graphmill_scheduler.db.packing import pack
from graphmill_scheduler.db.rows import Graph, Revision, Session, Variable
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.jobs import keys
from graphmill_scheduler.policy import advice, sharing
from graphmill_scheduler.policy import definitions as policy
from graphmill_scheduler.policy.definitions import Definition, Upload
from graphmill_scheduler.sessions import definitions, events, manifests, sessions, variables
from graphmill_scheduler.sessions.manifests import Manifest
from graphmill_scheduler.tenants import actors, audit, blobs

_NOT_FOR_COPIES = {"prefix", "strip_prefix", "variables"}
_RESETS = "which resets trained weights unless the upload's weights are the same as last time"
_OLD_CODEC = (
    "this graph was first added from another place or revision, or with other labels, prompts or "
    "tokenizer settings, and encode and decode still use those. For the new ones pass "
    f"replace=True, {_RESETS}"
)


def add(
    tx: Transaction,
    tenant: str,
    name: str,
    graph: str,
    request: AddGraph,
    read: graphs.Graph | Upload,
) -> GraphInfo:
    """The graph's summary will do, unless it `needs_nodes`."""
    session = sessions.find_open(tx, tenant, name)
    parsed = None if isinstance(read, Upload) else read
    upload = read if isinstance(read, Upload) else policy.summarise(read, request)
    if corrected := _corrected(tx, session, graph, upload, request.options, parsed):
        return _install(tx, session, graph, corrected)
    if same := _already_there(tx, session, graph, upload, request.options, request.replace):
        info = _info(tx, same)
        if not policy.same_codec(upload, definitions.of(tx, same.revision).upload):
            info.warnings.append(_OLD_CODEC)
        return info
    chosen = policy.resolve(upload, request.options, sessions.own_options(session))
    existing = _existing(tx, session)
    plan = sharing.plan(graph, upload, chosen, existing, replacing=request.replace)
    definition = policy.define(graph, upload, request.options, chosen, plan.bindings)
    _declare(tx, session, upload, plan)
    info = _install(tx, session, graph, definition, new_weights=bool(plan.replaced))
    info.warnings += filter(None, [sharing.near_miss(plan, existing, chosen)])
    return info


def copy(tx: Transaction, tenant: str, name: str, graph: str, request: CopyGraph) -> GraphInfo:
    session = sessions.find_open(tx, tenant, name)
    source = definitions.of(tx, sessions.find_graph(tx, session, graph).revision)
    for option in {*request.options.given(), *request.unset} & _NOT_FOR_COPIES:
        raise InvalidGraph(f"a copy holds the same variables, so it takes no {option}")
    given = options.resolve(request.options, policy.without(source.given, request.unset))
    if same := _already_there(tx, session, request.name, source.upload, given, replacing=False):
        return _info(tx, same)
    chosen = policy.resolve(source.upload, given, sessions.own_options(session))
    if "optimizer" in request.unset and chosen.optimizer is not None:
        raise InvalidGraph(f"the session {name!r} has an optimizer, so each of its graphs trains")
    definition = policy.define(request.name, source.upload, given, chosen, source.bindings)
    return _install(tx, session, request.name, definition)


def remove(tx: Transaction, tenant: str, name: str, graph_name: str) -> None:
    """Its variables stay the session's, with their values and counts."""
    session = sessions.find(tx, tenant, name)
    graph = sessions.find_graph(tx, session, graph_name)
    _retire(tx, session, graph)
    events.drop_summaries(tx, tenant, events.DropSummaries(session.id, graph_name, tx.serial))
    tx.delete(graph)
    audit.record(tx, tenant, "graph.remove", name, graph_name)


def needs_nodes(tx: Transaction, tenant: str, name: str, graph: str, request: AddGraph) -> bool:
    """Whether adding it means comparing it, node by node, with one that version 0.1 stored."""
    session = tx.named(Session, "tenant", tenant, name)
    if not (known := session and tx.named(Graph, "session", session.id, graph)):
        return False
    stored = definitions.of(tx, known.revision).upload
    return stored.lowered is None and stored.weights == request.weights


def describe(tx: Transaction, tenant: str, name: str, graph: str) -> GraphInfo:
    return _info(tx, sessions.find_graph(tx, sessions.find(tx, tenant, name), graph))


def listing(tx: Transaction, tenant: str, name: str) -> Graphs:
    found = sessions.graphs_of(tx, sessions.find(tx, tenant, name))
    return Graphs([_info(tx, graph) for graph in found])


def _already_there(
    tx: Transaction,
    session: Session,
    name: str,
    upload: Upload,
    given: GraphOptions,
    replacing: bool,
) -> Graph | None:
    if (graph := tx.named(Graph, "session", session.id, check_name("graph", name))) is None:
        return None
    stored = definitions.of(tx, graph.revision)
    same_codec = policy.same_codec(upload, stored.upload)
    parts = {
        "operations": stored.upload.graph == upload.graph,
        "weights": stored.upload.weights == upload.weights,
        "options": _same_options(stored.given, given),
        "labels, prompts, tokenizer or image settings": same_codec is not False,
    }
    if all(parts.values()) and (same_codec or not replacing):
        return graph
    if not replacing:
        other = " and ".join(part for part, same in parts.items() if not same)
        raise Conflict(
            f"the session already has a graph named {name!r}, with other {other}. "
            "To keep both, choose another name, and give an unrelated model a prefix= too. "
            f"Or pass replace=True, {_RESETS}"
        )
    return None


def _corrected(
    tx: Transaction,
    session: Session,
    name: str,
    upload: Upload,
    given: GraphOptions,
    parsed: graphs.Graph | None,
) -> Definition | None:
    """The stored graph's definition brought up to date, if this is the same call made again."""
    if (graph := tx.named(Graph, "session", session.id, name)) is None:
        return None
    stored = definitions.of(tx, graph.revision)
    if _same_options(stored.given, given) and policy.corrects(upload, parsed, stored.upload):
        return policy.define(name, upload, given, stored.options, stored.bindings)
    return None


def _same_options(first: GraphOptions, second: GraphOptions) -> bool:
    return replace(first, variables=None) == replace(second, variables=None)


def _existing(tx: Transaction, session: Session) -> dict[str, sharing.Existing]:
    holders: dict[str, set[str]] = defaultdict(set)
    for graph in sessions.graphs_of(tx, session):
        for name in definitions.of(tx, graph.revision).bindings.values():
            holders[name].add(graph.name)
    saved = manifests.current(tx, session).variables
    return {
        name: sharing.Existing(
            v.declared, v.origin, saved[name].blob or "", frozenset(holders[name])
        )
        for name, v in variables.of(tx, session).items()
    }


def _declare(tx: Transaction, session: Session, upload: Upload, plan: sharing.Plan) -> None:
    """New variables exist at once. New values for old ones are a write, in its turn."""
    known = variables.of(tx, session)
    created: Tensors = {}
    replaced: Tensors = {}
    for own, declared in (plan.created | plan.replaced).items():
        name, blob = plan.bindings[own], upload.weights[own]
        blobs.require(tx, session.tenant, {blob: declared.nbytes})
        value = Tensor(declared.dtype, declared.shape, blob=blob)
        if (variable := known.get(name)) is None:
            created[name] = value
            tx.insert(
                Variable(tx.next_serial(), session.id, name, pack(declared), blob, value.dtype)
            )
            continue
        replaced[name], variable.origin = value, blob
        if variable.spec != value.spec:
            variable.declaration = pack(replace(declared, name=name))
            variable.layout, variable.resident_dtype = "contiguous", value.dtype
            session.formats += 1
    if created:
        old = manifests.current(tx, session)
        manifests.install(tx, session, Manifest(old.variables | created, old.trainers))
    if replaced and session.broken:
        raise Conflict(session.broken)
    if replaced:
        commands.enqueue(tx, session, Assign(replaced), internal=True)


def _install(
    tx: Transaction, session: Session, name: str, definition: Definition, new_weights: bool = False
) -> GraphInfo:
    # Below its revisions' ids, and above those of any earlier graph of that name.
    number = tx.next_serial()
    revision = definitions.add(tx, session, name, definition)
    variables.mark_written(tx, session, definition.trainable)
    detail = "overwrote the session's variables" if new_weights else None
    if graph := tx.named(Graph, "session", session.id, name):
        _retire(tx, session, graph, heir=None if new_weights else definition.training)
        graph.revision, graph.built = revision, None
        audit.record(tx, session.tenant, "graph.replace", session.name, name, detail)
    else:
        graph = tx.insert(Graph(number, session.id, name, revision))
        audit.record(tx, session.tenant, "graph.add", session.name, name, detail)
    info = _info(tx, graph)
    info.warnings += advice.about(definition)
    return info


def _retire(tx: Transaction, session: Session, graph: Graph, heir: Training | None = None) -> None:
    """Its optimiser's state goes too, unless a replacement carries on with it."""
    sessions.check_no_draft_is_arriving(session)
    training = definitions.of(tx, graph.revision).training
    if training and training.trainer != (heir and heir.trainer):
        commands.enqueue(tx, session, commands.Reset(training.trainer), internal=True)
    tx.need(Revision, graph.revision).retired = True
    sessions.nudge_residents(tx, session)


def _info(tx: Transaction, graph: Graph) -> GraphInfo:
    definition, revision = definitions.of(tx, graph.revision), tx.need(Revision, graph.revision)
    upload = definition.upload
    return GraphInfo(
        name=graph.name,
        signature=definition.signature,
        options=definition.options,
        variables=[definition.bindings[v.name] for v in upload.variables if v.kind != "constant"],
        needs_rebuild=graph.needs_rebuild,
        writes=revision.writes is None or bool(revision.writes),
        added_by=actors.describe(tx, revision.actor),
        steps=graph.steps,
        bytes=definition.memory,
        codec=upload.codec,
        notice=revision.notice,
        fingerprint=keys.model_of(tx, graph),
        submitted=graph.submitted,
        files=upload.files,
        built=graph.built is not None,
    )
