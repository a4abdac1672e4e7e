"""`graphmill workers`, `tokens` and `tenants`."""

import time
from enum import StrEnum
from typing import Annotated, Any

import typer

from graphmill.cli.display import Columns, duration, moment, print_json, print_listing, say
from graphmill.cli.flags import Json, Token, Url, connect
from graphmill_models.errors import InvalidInput
from graphmill_models.ids import DEFAULT_TENANT
from graphmill_models.limits import size_text

workers = typer.Typer(name="workers")
tokens = typer.Typer(name="tokens")
tenants = typer.Typer(name="tenants")

Worker = Annotated[str, typer.Argument(metavar="WORKER")]


class Role(StrEnum):
    CLIENT = "client"
    WORKER = "worker"
    OPERATOR = "operator"


def _memory(worker: Any) -> str:
    used = sum(context.bytes for context in worker.contexts)
    return f"{size_text(used)} of {size_text(worker.memory_bytes)}"


def _role(token: Any) -> str:
    if token.role != "worker":
        return str(token.role)
    return "dedicated worker" if token.dedicated else "shared worker"


WORKER_COLUMNS: Columns[Any] = {
    "worker": lambda worker: worker.id,
    "host": lambda worker: worker.host,
    "pid": lambda worker: worker.pid,
    "device": lambda worker: worker.device,
    "arch": lambda worker: worker.arch,
    "state": lambda worker: worker.state,
    "serves": lambda worker: worker.tenant or "shared",
    "tasks": lambda worker: worker.tasks,
    "memory": _memory,
    "sessions": lambda worker: sorted({context.session for context in worker.contexts}),
}
_TOKEN_COLUMNS: Columns[Any] = {
    "token": lambda token: token.id,
    "tenant": lambda token: token.tenant,
    "role": _role,
    "created": lambda token: moment(token.created_at),
    "label": lambda token: token.label,
}
TENANT_COLUMNS: Columns[Any] = {
    "tenant": lambda tenant: tenant.name,
    "weight": lambda tenant: f"{tenant.weight:g}",
    "waiting": lambda tenant: f"{tenant.waiting:,} of {tenant.max_waiting:,}",
    "stored": lambda t: f"{size_text(t.stored_bytes + t.inline_bytes)} of {size_text(t.max_bytes)}",
    "device time": lambda tenant: duration(tenant.device_seconds),
    "workers": lambda tenant: "dedicated" if tenant.confined else "any",
}


@workers.callback(invoke_without_command=True)
def _list_workers(
    context: typer.Context, json: Json = False, url: Url = None, token: Token = None
) -> None:
    """List, drain, resume or evict workers."""
    if context.invoked_subcommand is None:
        print_listing("workers", connect(context, url, token).workers(), WORKER_COLUMNS, json)


@workers.command()
def drain(
    context: typer.Context,
    worker: Worker,
    wait: Annotated[bool, typer.Option("--wait", help="Return once it is drained.")] = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """Move all work off a worker."""
    client = connect(context, url, token)
    client.drain(worker)
    while wait and any(w.id == worker and w.state == "draining" for w in client.workers()):
        time.sleep(0.1)
    say(f"{'Drained' if wait else 'Draining'} {worker}.")


@workers.command()
def resume(context: typer.Context, worker: Worker, url: Url = None, token: Token = None) -> None:
    """Undo a drain."""
    connect(context, url, token).resume(worker)
    say(f"Resumed {worker}.")


@workers.command()
def evict(
    context: typer.Context,
    worker: Worker,
    session: Annotated[
        str | None, typer.Option("--session", "-s", metavar="NAME", help="Default: every session.")
    ] = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Free a worker's memory. Sessions return on demand."""
    connect(context, url, token).evict(worker, session)
    say(f"Evicting {session or 'every session'} from {worker}.")


@tokens.callback(invoke_without_command=True)
def _list_tokens(
    context: typer.Context, json: Json = False, url: Url = None, token: Token = None
) -> None:
    """List, create or revoke access tokens."""
    if context.invoked_subcommand is None:
        print_listing("tokens", connect(context, url, token).tokens(), _TOKEN_COLUMNS, json)


@tokens.command()
def create(
    context: typer.Context,
    role: Annotated[Role, typer.Option(help="What it may do.")] = Role.CLIENT,
    tenant: Annotated[str, typer.Option(help="Whose sessions it sees.")] = DEFAULT_TENANT,
    label: Annotated[str | None, typer.Option(help="A reminder of what it is for.")] = None,
    dedicated: Annotated[
        bool, typer.Option("--dedicated", help="For a worker that serves this tenant alone.")
    ] = False,
    json: Json = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """Create a token, and print its secret."""
    client = connect(context, url, token)
    created = client.create_token(role.value, tenant, label, dedicated=dedicated)
    if json:
        print_json(created)
    else:
        typer.echo(created.secret)
    say(f"Created the {_role(created)} token {created.id}. Its secret is not shown again.")
    if role is Role.WORKER and tenant != DEFAULT_TENANT and not dedicated:
        say(f"It reaches every tenant that is not confined. For {tenant} alone, add --dedicated.")


@tokens.command()
def revoke(
    context: typer.Context,
    id: Annotated[str, typer.Argument(metavar="ID", help="As listed, not the secret.")],
    url: Url = None,
    token: Token = None,
) -> None:
    """End a token's access."""
    connect(context, url, token).revoke_token(id)
    say(f"Revoked {id}.")


@tenants.callback(invoke_without_command=True)
def _list_tenants(
    context: typer.Context, json: Json = False, url: Url = None, token: Token = None
) -> None:
    """List tenants, or weight, limit and confine them."""
    if context.invoked_subcommand is None:
        print_listing("tenants", connect(context, url, token).tenants(), TENANT_COLUMNS, json)


@tenants.command("set")
def set_tenant(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="TENANT")],
    weight: Annotated[float | None, typer.Option(help="Its share of device time.")] = None,
    max_waiting: Annotated[int | None, typer.Option(min=0, help="The most jobs waiting.")] = None,
    max_bytes: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The most stored, as in 100GiB.")
    ] = None,
    confined: Annotated[
        bool | None,
        typer.Option("--confined/--not-confined", help="Only its dedicated workers may serve it."),
    ] = None,
    json: Json = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """Set a tenant's weight or limits, or confine it."""
    from graphmill_models.settings import parse_size

    try:
        size = None if max_bytes is None else parse_size("it", max_bytes)
    except InvalidInput as error:
        raise typer.BadParameter(str(error), param_hint="--max-bytes") from None
    client = connect(context, url, token)
    tenant = client.set_tenant(
        name, weight=weight, max_waiting=max_waiting, max_bytes=size, confined=confined
    )
    if json:
        print_json(tenant)
    else:
        print_listing("tenants", [tenant], TENANT_COLUMNS, as_json=False)
