"""A session's variables: their declarations and formats. Their values are in its manifest."""

from sqlalchemy import select, update

from graphmill_models.api.protocol import Format
from graphmill_models.api.variables import VariableInfo, Variables
from graphmill_models.errors import InvalidInput, NotFound
from graphmill_models.sql.tables import VARIABLES
from graphmill_models.tensors import Tensors
from graphmill_scheduler.db.rows import Graph, Session, Variable
from graphmill_scheduler.db.statements import Query, Statement, among, given, params
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.policy import formats, globs
from graphmill_scheduler.sessions import definitions, manifests, sessions

_VARIABLES = Query(
    Variable, select(VARIABLES).where(given(VARIABLES.c.session)).order_by(VARIABLES.c.id)
)
_STAMP = Statement(
    update(VARIABLES)
    .where(given(VARIABLES.c.session), among(VARIABLES.c.name, "names"))
    .values(params("version"))
)


def of(tx: Transaction, session: Session) -> dict[str, Variable]:
    """Constants too."""
    return {v.name: v for v in tx.select(_VARIABLES, session=session.id)}


def public(tx: Transaction, session: Session) -> dict[str, Variable]:
    """Those that users name, with a tied weight under each of its names."""
    return {
        name: variable
        for variable in of(tx, session).values()
        if (declared := variable.declared).kind != "constant"
        for name in (variable.name, *declared.aliases)
    }


def find(known: dict[str, Variable], name: str) -> Variable:
    if name not in known:
        raise NotFound(f"no variable is named {name!r}; the session has {globs.sample(known)}")
    return known[name]


def listing(tx: Transaction, tenant: str, name: str) -> Variables:
    session = sessions.find(tx, tenant, name)
    saved = manifests.current(tx, session).variables
    is_busy = session.unsaved or session.queued or session.running

    def info(v: Variable) -> VariableInfo:
        declared = v.declared
        modified = saved[v.name].blob != v.origin or bool(v.written and is_busy)
        state = (v.layout, v.resident_dtype, v.changes, v.version, v.origin, modified)
        return VariableInfo(declared.shape, declared.dtype, *state, declared.nbytes)

    return Variables({name: info(v) for name, v in public(tx, session).items()})


def check_values(tx: Transaction, session: Session, values: Tensors) -> Tensors:
    """Gives the values under the variables' main names."""
    known = public(tx, session)
    checked: Tensors = {}
    for name, value in values.items():
        declared = find(known, name).declared
        if (value.dtype, value.shape) != (declared.dtype, declared.shape):
            raise InvalidInput(
                f"the variable {name!r} is {declared.dtype}{list(declared.shape)}; got {value.spec}"
            )
        if value.blob is None or value.data is not None:
            raise InvalidInput(f"the value for {name!r} must be uploaded as a blob")
        if checked.setdefault(declared.name, value).blob != value.blob:
            raise InvalidInput(f"{name!r} is tied to {declared.name!r}, but their values differ")
    return checked


def state_dict(
    tx: Transaction, session: Session, names: list[str] | None, graph: str | None
) -> dict[str, str]:
    """From the names that a saved file should have to the session's variables."""
    if graph is None:
        chosen = {n: v.name for n, v in public(tx, session).items() if v.declared.persistent}
    else:
        definition = definitions.of(tx, sessions.find_graph(tx, session, graph).revision)
        chosen = {
            name: definition.bindings[variable.name]
            for variable in definition.upload.variables
            if variable.persistent
            for name in (variable.name, *variable.aliases)
        }
    if names is None:
        return chosen
    return {n: chosen[n] for n in globs.select("names", names, {n: [n] for n in chosen})}


def mark_written(tx: Transaction, session: Session, names: list[str]) -> None:
    if names:
        known = of(tx, session)
        for name in known.keys() & set(names):
            known[name].written = True


def format_changes(tx: Transaction, session: Session, graph: Graph) -> dict[str, Format]:
    """What a build of the graph would change now."""
    definition, known = definitions.of(tx, graph.revision), of(tx, session)
    trained_with = _trained_with(tx, session) if definition.upload.packable else set()
    uses = {}
    for declared in definition.upload.variables:
        variable = known[definition.bindings[declared.name]]
        uses[variable.name] = formats.Use(
            declared.dtype,
            Format(variable.layout, variable.resident_dtype),
            variable.changes,
            declared.name in definition.upload.convolution_weights,
            variable.written,
            definition.upload.lowers(declared),
            definition.upload.packable.get(declared.name),
            variable.name in trained_with,
        )
    limit = sessions.setting(session, "max_format_changes")
    return formats.changes(uses, definition.options, limit)


def _trained_with(tx: Transaction, session: Session) -> set[str]:
    held = (definitions.of(tx, graph.revision) for graph in sessions.graphs_of(tx, session))
    return {name for each in held if each.training for name in each.bindings.values()}


def change_formats(tx: Transaction, session: Session, changes: dict[str, Format]) -> None:
    """Counts each change, and marks every graph that holds a changed variable."""
    if not changes:
        return
    known = of(tx, session)
    for name, new in changes.items():
        variable = known[name]
        variable.layout, variable.resident_dtype = new.layout, new.dtype
        variable.changes += 1
    session.formats += 1
    for graph in sessions.graphs_of(tx, session):
        if changes.keys() & set(definitions.of(tx, graph.revision).bindings.values()):
            graph.marked = session.formats


def stamp(tx: Transaction, session: Session, names: list[str]) -> None:
    """Notes that the session's latest write changed these variables."""
    tx.run(_STAMP, session=session.id, names=names, version=session.version)
