"""`graphmill checkpoints` and `graphmill tensorboard`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec.structs import asdict

import graphmill
from graphmill.cli import sessions, train
from graphmill.cli.display import Columns, moment, say
from graphmill.cli.flags import AllTenants, Json, Tenant, Token, Url, connect
from graphmill.cli.scopes import Scope
from graphmill_models.limits import size_text

_OWNER = "A session, or the name of a fine-tuning."

COLUMNS: Columns[Any] = {
    "session": lambda info: info["session"],
    "checkpoint": lambda info: info["name"],
    "step": lambda info: info["step"],
    "metrics": lambda info: [
        f"{k}={'nan' if v is None else f'{v:.4g}'}" for k, v in info["metrics"].items()
    ],
    "size": lambda info: size_text(info["bytes"]),
    "taken": lambda info: moment(info["created_at"]),
    "by": lambda info: info["created_by"],
    "notes": lambda info: info["notes"],
}


def checkpoints(
    context: typer.Context,
    session: Annotated[
        str | None, typer.Argument(metavar="[SESSION]", help=f"{_OWNER} Default: all.")
    ] = None,
    name: Annotated[str | None, typer.Argument(metavar="[CHECKPOINT]")] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Save its variables, as safetensors."),
    ] = None,
    tenant: Tenant = None,
    all_tenants: AllTenants = False,
    json: Json = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """List checkpoints with their steps, metrics and notes, or save one to a file."""
    if output and not name:
        raise typer.BadParameter("-o saves one checkpoint, so name it after its session")
    if output and all_tenants:
        raise typer.BadParameter("-o saves one checkpoint, so name its tenant with --tenant")
    scope = Scope(context, url, token, tenant, all_tenants)
    if output and session:
        say(f"Wrote {_session(scope.client, session).save_variables(output, checkpoint=name)}")
        return
    found = sessions.of_each(
        scope,
        session,
        lambda owner: [asdict(info) for info in owner.checkpoints() if name in (None, info.name)],
        _session,
    )
    if name and not found:
        raise graphmill.NotFound(f"the session {session!r} has no checkpoint named {name!r}")
    scope.print("checkpoints", found, COLUMNS, json)


def tensorboard(
    context: typer.Context,
    session: Annotated[str, typer.Argument(metavar="SESSION", help=_OWNER)],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FOLDER")],
    tenant: Tenant = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Export a session's summaries and evaluations, for TensorBoard to show."""
    folder = _session(connect(context, url, token, tenant), session).export_tensorboard(output)
    say(f"Wrote {folder}. See it with: tensorboard --logdir {folder}")


def _session(client: "graphmill.Client", name: str) -> "graphmill.Session":
    try:
        return client.find_session(name)
    except graphmill.NotFound:
        if tuning := train.find(client, name):
            return tuning.session
        raise
