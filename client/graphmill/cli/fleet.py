"""`graphmill workers`, `tokens` and `tenants`."""

import re
import time
from enum import StrEnum
from typing import Annotated, Any, Literal

import typer

from graphmill.cli.display import Columns, duration, moment, print_json, print_listing, say
from graphmill.cli.flags import Json, Token, Url, connect
from graphmill.cli.scopes import Scope
from graphmill_models.errors import InvalidInput
from graphmill_models.ids import DEFAULT_TENANT
from graphmill_models.limits import size_text

workers = typer.Typer(name="workers")
tokens = typer.Typer(name="tokens")
tenants = typer.Typer(name="tenants")

Worker = Annotated[str, typer.Argument(metavar="WORKER")]
Name = Annotated[str, typer.Argument(metavar="TENANT")]
Everyones = Annotated[
    bool, typer.Option("--all-tenants", "-A", help="For operators, to whom it is the default.")
]

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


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


def _expiry(token: Any) -> str | None:
    has_expired = token.expires_at is not None and token.expires_at <= time.time()
    return f"{moment(token.expires_at)} (expired)" if has_expired else moment(token.expires_at)


def _devices(tenant: Any) -> str:
    return (
        f"{tenant.devices:,} of {tenant.max_devices:,}"
        if tenant.max_devices
        else f"{tenant.devices:,}"
    )


def worker_columns(tenant: str) -> Columns[Any]:
    """Another tenant's session is shown with that tenant's name."""

    def sessions(worker: Any) -> list[str]:
        return sorted({f"{c.tenant}/" * (c.tenant != tenant) + c.session for c in worker.contexts})

    return {**_WORKER_COLUMNS, "sessions": sessions}


_WORKER_COLUMNS: Columns[Any] = {
    "worker": lambda worker: worker.id,
    "host": lambda worker: worker.host,
    "pid": lambda worker: worker.pid,
    "device": lambda worker: worker.device,
    "arch": lambda worker: worker.arch,
    "state": lambda worker: worker.state,
    "serves": lambda worker: worker.tenant or "shared",
    "tasks": lambda worker: worker.tasks,
    "memory": _memory,
}
_TOKEN_COLUMNS: Columns[Any] = {
    "token": lambda token: token.id,
    "tenant": lambda token: token.tenant,
    "role": _role,
    "created": lambda token: moment(token.created_at),
    "expires": _expiry,
    "last used": lambda token: moment(token.last_used_at),
    "label": lambda token: token.label,
}
TENANT_COLUMNS: Columns[Any] = {
    "tenant": lambda tenant: tenant.name,
    "weight": lambda tenant: f"{tenant.weight:g}",
    "waiting": lambda tenant: f"{tenant.waiting:,} of {tenant.max_waiting:,}",
    "stored": lambda t: f"{size_text(t.stored_bytes + t.inline_bytes)} of {size_text(t.max_bytes)}",
    "device time": lambda tenant: duration(tenant.device_seconds),
    "workers": lambda tenant: "dedicated" if tenant.confined else "any",
    "devices": _devices,
    "state": lambda tenant: tenant.state,
}


@workers.callback(invoke_without_command=True)
def _list_workers(
    context: typer.Context,
    all_tenants: Everyones = False,
    json: Json = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """List, drain, resume or evict workers."""
    if context.invoked_subcommand is None:
        scope = Scope(context, url, token, None, all_tenants)
        if found := scope.client.workers():
            say(f"Workers for {'all tenants' if scope.is_operator else scope}:")
        what = "workers" if scope.is_operator else f"workers for {scope}"
        print_listing(what, found, worker_columns(scope.tenant), json)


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
    context: typer.Context,
    all_tenants: Everyones = False,
    json: Json = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """List, create or revoke access tokens."""
    if context.invoked_subcommand is None:
        print_listing("tokens", connect(context, url, token).tokens(), _TOKEN_COLUMNS, json)


@tokens.command()
def create(
    context: typer.Context,
    role: Annotated[Role, typer.Option(help="What it may do.")] = Role.CLIENT,
    tenant: Annotated[
        str, typer.Option(envvar="GRAPHMILL_TENANT", help="Whose sessions it sees.")
    ] = DEFAULT_TENANT,
    label: Annotated[
        str | None, typer.Option(help="Who holds it. Shown on all that it does.")
    ] = None,
    expires_in: Annotated[
        str | None, typer.Option(metavar="TIME", help="As 90d, 12h, 30m or 45s. Default: never.")
    ] = None,
    dedicated: Annotated[
        bool, typer.Option("--dedicated", help="For a worker that serves this tenant alone.")
    ] = False,
    json: Json = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """Create a token, and print its secret."""
    seconds = None if expires_in is None else _seconds(expires_in)
    client = connect(context, url, token)
    created = client.create_token(
        role.value, tenant, label, dedicated=dedicated, expires_in=seconds
    )
    if json:
        print_json(created)
    else:
        typer.echo(created.secret)
    say(f"Created the {_role(created)} token {created.id}, in the tenant {created.tenant}.")
    say("Its secret is not shown again.")
    if created.expires_at:
        say(f"It expires at {moment(created.expires_at)}.")
    if role is Role.WORKER and tenant != DEFAULT_TENANT and not dedicated:
        say(f"It reaches every tenant that is not confined. For {tenant} alone, add --dedicated.")


def _seconds(text: str) -> float:
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([smhd])", text)
    if not match or not float(match[1]):
        expected = "expected a time such as 90d, 12h, 30m or 45s"
        raise typer.BadParameter(f"{expected}; got {text!r}", param_hint="--expires-in")
    return float(match[1]) * _SECONDS[match[2]]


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
    context: typer.Context,
    all_tenants: Everyones = False,
    json: Json = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """List tenants, or weight, limit, confine and delete them."""
    if context.invoked_subcommand is None:
        print_listing("tenants", connect(context, url, token).tenants(), TENANT_COLUMNS, json)


@tenants.command("set")
def set_tenant(
    context: typer.Context,
    name: Name,
    weight: Annotated[float | None, typer.Option(help="Its share of device time.")] = None,
    max_waiting: Annotated[int | None, typer.Option(min=0, help="The most jobs waiting.")] = None,
    max_bytes: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The most stored, as in 100GiB.")
    ] = None,
    max_devices: Annotated[
        str | None,
        typer.Option(metavar="N", help="The most shared workers at once, or any for no cap."),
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
    cap = _cap(max_devices)
    client = connect(context, url, token)
    tenant = client.set_tenant(
        name,
        weight=weight,
        max_waiting=max_waiting,
        max_bytes=size,
        max_devices=cap,
        confined=confined,
    )
    if json:
        print_json(tenant)
    else:
        print_listing("tenants", [tenant], TENANT_COLUMNS, as_json=False)


def _cap(text: str | None) -> int | Literal["any"] | None:
    if text is None:
        return None
    if text == "any":
        return "any"
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text):
        expected = "expected a number from 1, or any"
        raise typer.BadParameter(f"{expected}; got {text!r}", param_hint="--max-devices")
    return int(text)


@tenants.command("delete")
def delete_tenant(
    context: typer.Context,
    name: Name,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Return once its data is gone.")] = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """Revoke a tenant's tokens, and remove its sessions, jobs and blobs."""
    client = connect(context, url, token)
    for tenant in [] if yes else [t for t in client.tenants() if t.name == name]:
        stored = size_text(tenant.stored_bytes + tenant.inline_bytes)
        has = f"It stores {stored}, and has {tenant.jobs:,} jobs queued or running"
        typer.confirm(f"{has}. Delete the tenant {name} and all its data?", abort=True, err=True)
    client.delete_tenant(name)
    while wait and any(t.name == name and t.state == "deleting" for t in client.tenants()):
        time.sleep(0.1)
    say(f"Deleted {name}." if wait else f"Deleting {name}. It is listed until its data is gone.")
