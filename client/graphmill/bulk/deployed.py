"""A graph on a server as the model of a run.

The run works in a fork of the graph's session, which shares its weights. So nothing that happens to
the one reaches the other: every row is answered by the model as it was when the run began.
"""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphmill import Client, Graph, Session
from graphmill.bulk.homes import KEEP_SECONDS
from graphmill.bulk.progress import Reporter
from graphmill.files.cache import cache_key
from graphmill_models.errors import Conflict, InvalidInput, NotFound, Unavailable

SCHEME = "graph:"

_FORK_ATTEMPTS = 3


def address_of(name: str) -> tuple[str, str] | None:
    """The session and the graph, if the name can stand for them. `model.pt2` is always a file."""
    match = re.fullmatch(r"([\w-]{1,64})\.([\w-]{1,64})", name.removeprefix(SCHEME), re.ASCII)
    if name.startswith(SCHEME) and not match:
        raise InvalidInput(f"expected {SCHEME}SESSION.GRAPH; got {name!r}")
    is_export = name.lower().endswith(".pt2") and not name.startswith(SCHEME)
    return (match[1], match[2]) if match and not is_export else None


def needs_server(name: str) -> bool:
    return bool(address_of(name)) and not Path(name).is_file()


@dataclass(frozen=True)
class Deployed:
    session: Session
    graph: Graph

    @classmethod
    def find(cls, client: Client | None, name: str) -> "Deployed | None":
        """None if the name is that of a file."""
        if client is None or (address := address_of(name)) is None:
            return None
        is_file = Path(name).is_file()
        try:
            session = client.find_session(address[0])
            found = cls(session, session.graph(address[1]))
        except (NotFound, Unavailable) as error:
            if is_file:
                return None
            hint = ". `graphmill graphs` lists them" * isinstance(error, NotFound)
            message = f"{name} is no file, so it was looked for as a deployed graph: {error}{hint}"
            raise type(error)(message) from None
        if is_file:
            raise InvalidInput(
                f"{name} is both a file and a graph on {client.url}. "
                f"Write ./{name} for the file, or {SCHEME}{name} for the graph"
            )
        if found.graph.snapshot.options.optimizer is not None:
            raise InvalidInput(
                f"{found.name} trains, so each row would be a step. "
                "Run a graph of the session that has no optimizer"
            )
        return found

    @property
    def name(self) -> str:
        return f"{self.session.name}.{self.graph.name}"

    def fingerprint(self, reporter: Reporter) -> str:
        """Changes with the graph, and with any write to its variables that was submitted so far."""
        state, held = self.session.snapshot, self.graph.variables
        known = self.session.variables()
        if held and (state.queued or state.running) and not state.paused:
            reporter.show(f"Waiting for the writes that are queued in {state.name}")
            self.session.get_variable(min(held, key=lambda name: math.prod(known[name].shape)))
            known = self.session.variables()
        version = max((known[name].version for name in held), default=0)
        return cache_key(self.graph.snapshot.fingerprint, state.created_at, version)

    def check_reads_only(self, client: Client, graph: Graph, reporter: Reporter) -> None:
        """`graph` is this one or its copy. Whether it writes is known only once it is built."""
        info = self.graph.snapshot
        if info.codec or not (info.writes and info.variables):
            return
        if info.needs_rebuild:
            if not client.workers():
                reporter.notify(f"Waiting for a worker to join {client.url}")
            reporter.show(f"Building {self.name}, to see whether it writes")
            graph.build().result()
        if graph.info().writes:
            raise InvalidInput(
                f"{self.name} changes its variables, so each row would alter the answers of "
                "those after it. Export it after model.eval(), or submit its jobs from Python"
            )

    def copy(self, client: Client, name: str, options: dict[str, Any]) -> tuple[Session, Graph]:
        """The graph under `options`, in a new session of that name."""
        fork = self._fork(client, name)
        graphs, planned = {graph.name: graph for graph in fork.graphs()}, self.graph.snapshot
        if planned.name not in graphs or (
            graphs[planned.name].snapshot.fingerprint != planned.fingerprint
        ):
            fork.delete()
            raise Conflict(f"{self.name} was replaced just now. Give the same command again")
        # A deadline or a priority that suits live requests does not suit a file's backlog.
        options = options | {"priority": options.get("priority") or 0}
        options |= {"deadline": KEEP_SECONDS} if planned.options.deadline else {}
        unused = next(f"copy{n}" for n in range(len(graphs) + 1) if f"copy{n}" not in graphs)
        return fork, fork.copy_graph(planned.name, unused, **options)

    def _fork(self, client: Client, name: str) -> Session:
        if self.session.info().paused:
            raise Conflict(
                f"the session {self.session.name!r} is paused. "
                f"Resume it with `graphmill sessions resume {self.session.name}`"
            )
        for attempts_left in reversed(range(_FORK_ATTEMPTS)):
            # An interrupted command may have left a fork, or have one queued, that holds no run.
            with suppress(NotFound):
                client.find_session(name).delete()
            try:
                return self.session.fork(name)
            except Conflict:
                if not attempts_left:
                    raise
        raise AssertionError
