"""`graphmill sessions`, `graphs` and `variables`."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer
from msgspec.structs import asdict

from graphmill.cli.display import Columns, moment, print_fields, print_json, printable, say
from graphmill.cli.flags import AllTenants, Json, Tenant, Token, Url, connect
from graphmill.cli.scopes import Scope
from graphmill_models.errors import NotFound
from graphmill_models.limits import size_text

if TYPE_CHECKING:
    from graphmill import Client, Session

sessions = typer.Typer(name="sessions")

Name = Annotated[str, typer.Argument(metavar="SESSION")]
Only = Annotated[str | None, typer.Argument(metavar="[SESSION]", help="Default: every session.")]

COLUMNS: Columns[Any] = {
    "session": lambda info: info.name,
    "state": lambda info: (
        "broken"
        if info.broken
        else "paused"
        if info.paused
        else "stopped"
        if info.stopped
        else info.state
    ),
    "queued": lambda info: info.queued,
    "running": lambda info: info.running,
    "version": lambda info: info.version,
    "unsaved": lambda info: info.unsaved,
    "home": lambda info: info.home,
}
_WITH_SIZES: Columns[Any] = {
    **COLUMNS,
    "size": lambda info: None if info.bytes is None else size_text(info.bytes),
    "created by": lambda info: info.created_by,
}


@sessions.callback(invoke_without_command=True)
def _list(
    context: typer.Context,
    tenant: Tenant = None,
    all_tenants: AllTenants = False,
    sizes: Annotated[bool, typer.Option(help="Measure each, which is slow with many jobs.")] = True,
    json: Json = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """List, pause, resume, close or delete sessions."""
    if context.invoked_subcommand is None:
        scope = Scope(context, url, token, tenant, all_tenants)
        found = scope.gather(lambda client: client.sessions(sizes=sizes))
        scope.print("sessions", [session.snapshot for session in found], _WITH_SIZES, json)


@sessions.command()
def show(
    context: typer.Context,
    name: Name,
    tenant: Tenant = None,
    json: Json = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """Describe a session, with its checkpoints."""
    scope = Scope(context, url, token, tenant, all_tenants=False)
    session = scope.find(lambda client: client.find_session(name))
    info, checkpoints = session.snapshot, session.checkpoints()
    info.bytes = session.size()
    if json:
        print_json(asdict(info) | {"checkpoints": checkpoints})
        return
    print_fields(
        {heading: read(info) for heading, read in _WITH_SIZES.items()}
        | {
            "tenant": info.tenant,
            "created": moment(info.created_at),
            "options": _settings(info.options),
            "checkpoints": [f"{saved.name} (version {saved.version})" for saved in checkpoints],
            "dump": info.dump and (_settings(info.dump) or "every job"),
            "stopped": info.stopped,
            "drift": info.drift,
            "broken": info.broken,
        }
    )


def _settings(record: msgspec.Struct) -> list[str]:
    return [f"{key}={value}" for key, value in msgspec.to_builtins(record).items()]


@sessions.command()
def pause(
    context: typer.Context, name: Name, tenant: Tenant = None, url: Url = None, token: Token = None
) -> None:
    """Start none of a session's jobs. It still accepts them."""
    connect(context, url, token, tenant).find_session(name).pause()
    say(f"Paused {name}.")


@sessions.command()
def resume(
    context: typer.Context, name: Name, tenant: Tenant = None, url: Url = None, token: Token = None
) -> None:
    """Undo a pause, or let a session whose training has stopped take steps again."""
    connect(context, url, token, tenant).find_session(name).resume()
    say(f"Resumed {name}.")


@sessions.command()
def close(
    context: typer.Context, name: Name, tenant: Tenant = None, url: Url = None, token: Token = None
) -> None:
    """Let its jobs finish, checkpoint, and free the devices."""
    session = connect(context, url, token, tenant).find_session(name)
    if waiting := session.snapshot.queued + session.snapshot.running:
        say(f"Waiting for {waiting:,} jobs{', which are paused' * session.snapshot.paused}.")
    session.close()
    say(f"Closed {name}.")


@sessions.command()
def delete(
    context: typer.Context,
    name: Name,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    tenant: Tenant = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Remove a session with its graphs, variables and jobs."""
    session = connect(context, url, token, tenant).find_session(name)
    if not yes:
        info = session.snapshot
        creator = f", created by {info.created_by}," if info.created_by else ""
        question = f"Delete {name} of tenant {info.tenant}{creator} and all its data?"
        typer.confirm(printable(question), abort=True, err=True)
    session.delete()
    say(f"Deleted {name}.")


def of_each(
    scope: Scope,
    name: str | None,
    read: Callable[["Session"], list[dict[str, Any]]],
    find: Callable[["Client", str], "Session"] = lambda client, name: client.find_session(name),
) -> list[dict[str, Any]]:
    """The records of one session or of all, each with its tenant and its session."""

    def in_tenant(client: "Client") -> list[dict[str, Any]]:
        found = []
        for owner in [find(client, name)] if name else client.sessions():
            place = {"tenant": owner.snapshot.tenant, "session": owner.name}
            with suppress(NotFound):  # It was deleted meanwhile.
                found += [place | record for record in read(owner)]
        return found

    return scope.gather(in_tenant)


def graphs(
    context: typer.Context,
    session: Only = None,
    tenant: Tenant = None,
    all_tenants: AllTenants = False,
    json: Json = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """List graphs, with their inputs and outputs."""
    scope = Scope(context, url, token, tenant, all_tenants)
    records = of_each(scope, session, lambda owner: [asdict(g.snapshot) for g in owner.graphs()])
    columns: Columns[dict[str, Any]] = {
        "session": lambda graph: graph["session"],
        "graph": lambda graph: graph["name"],
        "memory needed": lambda graph: size_text(graph["bytes"]),
        "steps": lambda graph: graph["steps"],
        "built": lambda graph: not graph["needs_rebuild"],
        "writes": lambda graph: graph["writes"],
        "inputs": lambda graph: [f"{port.name}: {port}" for port in graph["signature"].inputs],
        "outputs": lambda graph: [f"{port.name}: {port}" for port in graph["signature"].outputs],
        "added by": lambda graph: graph["added_by"],
        "notice": lambda graph: graph["notice"],
    }
    scope.print("graphs", records, columns, json)


def variables(
    context: typer.Context,
    session: Only = None,
    tenant: Tenant = None,
    all_tenants: AllTenants = False,
    json: Json = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """List variables, with their formats and versions."""
    scope = Scope(context, url, token, tenant, all_tenants)
    records = of_each(
        scope,
        session,
        lambda owner: [{"name": n, **asdict(v)} for n, v in owner.variables().items()],
    )
    columns: Columns[dict[str, Any]] = {
        "session": lambda variable: variable["session"],
        "variable": lambda variable: variable["name"],
        "type": lambda variable: f"{variable['dtype']}{list(variable['shape'])}",
        "layout": lambda variable: variable["layout"],
        "resident": lambda variable: variable["resident_dtype"],
        "conversions": lambda variable: variable["changes"],
        "version": lambda variable: variable["version"],
    }
    scope.print("variables", records, columns, json)
