"""`graphmill jobs`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from graphmill.cli import display
from graphmill.cli.display import Columns, duration, moment, say
from graphmill.cli.flags import AllTenants, By, Json, Limit, Tenant, Token, Url, connect
from graphmill.cli.scopes import Scope
from graphmill_models import limits
from graphmill_models.errors import Conflict, InvalidInput, NotFound
from graphmill_models.ids import job_number
from graphmill_models.jobs import Status

if TYPE_CHECKING:
    from graphmill import Client, Job

jobs = typer.Typer(name="jobs")

Id = Annotated[str, typer.Argument(metavar="ID")]
Ids = Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="Or use the filters.")]
Session = Annotated[
    str | None, typer.Option("--session", "-s", metavar="NAME", help="Only this session's.")
]
Graph = Annotated[
    str | None, typer.Option("--graph", "-g", metavar="NAME", help="Only this graph's.")
]
State = Annotated[Status | None, typer.Option("--status", help="Only those in this state.")]
Tags = Annotated[
    list[str] | None,
    typer.Option("--tag", metavar="TAG", help="Only those with it. May be repeated."),
]
Everything = Annotated[bool, typer.Option("--all", help="Use no filter.")]

_ERROR_CHARACTERS = 80
_FILTERS = ("session", "graph", "status", "tags", "by")


def _ran(info: Any) -> bool:
    return bool(info.timings and info.timings.compute)


def _short_error(info: Any) -> str | None:
    text: str = info.error.error if info.error else ""
    return text if len(text) <= _ERROR_CHARACTERS else f"{text[: _ERROR_CHARACTERS - 3]}..."


COLUMNS: Columns[Any] = {
    "job": lambda info: info.id,
    "session": lambda info: info.session,
    "graph": lambda info: info.graph,
    "kind": lambda info: info.kind,
    "status": lambda info: info.status,
    "submitted": lambda info: moment(info.submitted_at),
    "by": lambda info: info.submitted_by,
    "compute": lambda info: duration(info.timings.compute) if _ran(info) else None,
    "tags": lambda info: info.tags,
    "error": _short_error,
}


@jobs.callback(invoke_without_command=True)
def _list(
    context: typer.Context,
    session: Session = None,
    graph: Graph = None,
    status: State = None,
    tags: Tags = None,
    by: By = None,
    limit: Limit = 50,
    tenant: Tenant = None,
    all_tenants: AllTenants = False,
    json: Json = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """List, inspect, cancel or retry jobs."""
    if context.invoked_subcommand is not None:
        return
    scope = Scope(context, url, token, tenant, all_tenants)
    filters = {"session": session, "graph": graph, "status": status, "tags": tags, "by": by}
    found = newest(scope, limit + 1 if limit else None, **filters)
    scope.print("jobs", found[: limit or None], COLUMNS, json)
    if len(found) > limit > 0:
        say(f"These are the newest {limit}. --limit shows more.")


def newest(scope: Scope, limit: int | None, **filters: Any) -> list[Any]:
    """The records of the jobs that match. Ids rise with time, across tenants too."""
    found = scope.gather(lambda client: client.jobs(**filters, limit=limit))
    found.sort(key=lambda job: -job_number(job.id))
    return [job.snapshot for job in found[:limit]]


@jobs.command()
def show(
    context: typer.Context,
    id: Id,
    tenant: Tenant = None,
    json: Json = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """Describe a job: what it waits for, or how it ended."""
    scope = Scope(context, url, token, tenant, all_tenants=False)
    info = scope.find(lambda client: client.job(id).info())
    if json:
        display.print_json(info)
        return
    timings = msgspec.structs.asdict(info.timings) if info.timings else {}
    display.print_fields(
        {
            "job": info.id,
            "tenant": info.tenant,
            "session": info.session,
            "graph": info.graph,
            "kind": info.kind,
            "status": info.status,
            "waiting for": info.waiting_for,
            "priority": info.priority,
            "tags": info.tags,
            "submitted": moment(info.submitted_at),
            "submitted by": info.submitted_by,
            "started": moment(info.started_at),
            "ended": moment(info.ended_at),
            "worker": info.worker,
            "attempts": info.attempts,
            "version": info.version,
            "batch size": info.batch_size,
            **{name.replace("_", " "): duration(seconds) for name, seconds in timings.items()},
            "error": info.error and info.error.error,
        }
    )


@jobs.command()
def cancel(
    context: typer.Context,
    ids: Ids = None,
    session: Session = None,
    graph: Graph = None,
    status: State = None,
    tags: Tags = None,
    by: By = None,
    everything: Everything = False,
    tenant: Tenant = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Cancel jobs, by id or by filter."""
    filters = _filters(context)
    client = connect(context, url, token, tenant)
    chosen = [client.job(id) for id in ids or ()]
    count = sum(job.cancel() for job in chosen) if ids else client.cancel_jobs(**filters)
    say(f"Cancelled {count:,} {'job' if count == 1 else 'jobs'}.")


@jobs.command()
def delete_results(
    context: typer.Context,
    ids: Ids = None,
    session: Session = None,
    graph: Graph = None,
    status: State = None,
    tags: Tags = None,
    by: By = None,
    everything: Everything = False,
    tenant: Tenant = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Free the results of jobs that have ended, by id or by filter."""
    filters = _filters(context)
    client = connect(context, url, token, tenant)
    for job in [client.job(id) for id in ids or ()]:
        job.delete_result()
    count = len(ids) if ids else client.delete_results(**filters)
    say(f"Deleted {count:,} {'result' if count == 1 else 'results'}.")


@jobs.command()
def retry(
    context: typer.Context,
    ids: Ids = None,
    session: Session = None,
    graph: Graph = None,
    status: State = None,
    tags: Tags = None,
    by: By = None,
    everything: Everything = False,
    tenant: Tenant = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Submit failed jobs anew, and print their new ids."""
    filters = _filters(context)
    if filters.setdefault("status", Status.FAILED) not in (Status.FAILED, Status.CANCELLED):
        raise typer.BadParameter(
            "only failed and cancelled jobs are retried", param_hint="--status"
        )
    client = connect(context, url, token, tenant)
    chosen = ids or [job.id for job in reversed(client.jobs(**filters))]
    count = 0
    for at in range(0, len(chosen), limits.PAGE_SIZE):
        for job in _retried(client, chosen[at : at + limits.PAGE_SIZE]):
            typer.echo(job.id)
            count += 1
    say(f"Retried {count:,} {'job' if count == 1 else 'jobs'}.")
    if count < len(chosen):
        raise typer.Exit(1)


def _retried(client: "Client", ids: list[str]) -> "list[Job]":
    """A request is all or nothing, so halving it finds the jobs that cannot be retried."""
    try:
        return client.retry_jobs(ids)
    except (Conflict, InvalidInput, NotFound) as error:
        if half := len(ids) // 2:
            return _retried(client, ids[:half]) + _retried(client, ids[half:])
        say(f"Skipped {ids[0]}: {error}")
        return []


@jobs.command()
def dump(
    context: typer.Context,
    id: Id,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .npz or .safetensors file to save.")
    ] = None,
    tenant: Tenant = None,
    json: Json = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """List the tensors dumped from a job, or save them."""
    from graphmill.files.arrays import LazyArray, write_npz, write_safetensors
    from graphmill.files.writers import atomically, check_writable

    writers = {".npz": write_npz, ".safetensors": write_safetensors}
    if output and output.suffix not in writers:
        raise typer.BadParameter("expected a .npz or .safetensors file", param_hint="--output")
    if output:
        check_writable(output)
    arrays = {
        f"{layer}/{node}/{part}": LazyArray.of(array)
        for layer, nodes in connect(context, url, token, tenant).job(id).dump().items()
        for node, parts in nodes.items()
        for part, array in parts.items()
    }
    if output is None:
        records = [{"name": n, "dtype": str(a.dtype), "shape": a.shape} for n, a in arrays.items()]
        columns: Columns[dict[str, Any]] = {
            "layer/node/part": lambda tensor: tensor["name"],
            "type": lambda tensor: f"{tensor['dtype']}{list(tensor['shape'])}",
        }
        display.print_listing("tensors", records, columns, json)
        return
    with atomically(output) as file:
        writers[output.suffix](file, arrays)
    say(f"Wrote {len(arrays):,} tensors to {output}")


@jobs.command()
def profile(
    context: typer.Context,
    id: Id,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Also save a trace, for Perfetto.")
    ] = None,
    tenant: Tenant = None,
    json: Json = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """Show a profiled job's time by layer."""
    from graphmill.files.writers import check_writable

    if output:
        check_writable(output)
    found = connect(context, url, token, tenant).job(id).profile()
    if json:
        display.print_json(found.nodes)
    else:
        typer.echo("\n".join(map(display.printable, str(found).splitlines())))
    if output:
        found.save(output)
        say(f"Wrote {output}")


def _filters(context: typer.Context) -> dict[str, Any]:
    """Those given after the subcommand or before it. Nothing is done to all jobs by accident."""
    levels = (context.parent.params if context.parent else {}, context.params)
    filters = {name: level[name] for level in levels for name in _FILTERS if level.get(name)}
    if bool(context.params["ids"]) == bool(filters or context.params["everything"]):
        raise typer.BadParameter("give either ids, or filters such as --session, or --all")
    return filters
