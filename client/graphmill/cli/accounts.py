"""`graphmill audit` and `graphmill usage`."""

import re
from datetime import UTC, date, datetime, timedelta
from typing import Annotated, Any

import typer

from graphmill.cli.display import Columns, duration, moment, say
from graphmill.cli.flags import AllTenants, By, Json, Limit, Tenant, Token, Url
from graphmill.cli.scopes import Scope
from graphmill_models.limits import size_text

_DAY = "A day in UTC, as 2027-01-31, or 7d for so many days ago."
Session = Annotated[
    str | None, typer.Option("--session", "-s", metavar="NAME", help="Only this session's.")
]
Since = Annotated[str | None, typer.Option("--since", metavar="DAY", help=_DAY)]
Until = Annotated[str | None, typer.Option("--until", metavar="DAY", help="The last day.")]

_AUDIT_COLUMNS: Columns[Any] = {
    "time": lambda entry: moment(entry.time),
    "by": lambda entry: entry.by,
    "action": lambda entry: entry.action if entry.tenant else f"{entry.action} (fleet)",
    "session": lambda entry: entry.session,
    "target": lambda entry: entry.target,
    "jobs": lambda entry: entry.count or None,
    "detail": lambda entry: entry.detail,
}
_DIMENSIONS: Columns[Any] = {
    "day": lambda row: row.day,
    "tenant": lambda row: row.tenant,
    "token": lambda row: row.token and _with_id(row.token),
    "session": lambda row: row.session,
}
_AMOUNTS: Columns[Any] = {
    "device time": lambda row: duration(row.device_seconds) if row.device_seconds else None,
    "stored": lambda row: size_text(row.stored_bytes) if row.stored_bytes else None,
}


def audit(
    context: typer.Context,
    action: Annotated[
        str | None,
        typer.Option("--action", metavar="ACTION", help="As session.delete, session or delete."),
    ] = None,
    session: Session = None,
    by: By = None,
    since: Since = None,
    until: Until = None,
    limit: Limit = 50,
    tenant: Tenant = None,
    all_tenants: AllTenants = False,
    json: Json = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """Show who deleted, cancelled, deployed or changed what."""
    chosen = _chosen(session, by, since, until, all_tenants)
    scope = Scope(context, url, token, tenant, all_tenants)
    found = scope.client.audit(action, **chosen, limit=limit + 1 if limit else None)
    scope.print("audit entries", found[: limit or None], _AUDIT_COLUMNS, json)
    if len(found) > limit > 0:
        say(f"These are the newest {limit}. --limit shows more.")


def usage(
    context: typer.Context,
    per: Annotated[
        list[str] | None,
        typer.Option(
            "--per",
            metavar="WHAT",
            help="Any of day, tenant, token and session, as in day,token. Default: all four.",
        ),
    ] = None,
    session: Session = None,
    by: By = None,
    since: Since = None,
    until: Until = None,
    tenant: Tenant = None,
    all_tenants: AllTenants = False,
    json: Json = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """Show device time and stored bytes. By default, of the last 30 days."""
    apart = [name for names in per or _DIMENSIONS for name in names.split(",")]
    if unknown := [name for name in apart if name not in _DIMENSIONS]:
        expected = ", ".join(_DIMENSIONS)
        raise typer.BadParameter(f"expected {expected}; got {unknown[0]!r}", param_hint="--per")
    chosen = _chosen(session, by, since or (None if until else "29d"), until, all_tenants)
    scope = Scope(context, url, token, tenant, all_tenants)
    rows = scope.client.usage(apart, **chosen)
    shown = {*apart, "tenant"} if all_tenants and "session" in apart else set(apart)
    columns = {name: read for name, read in _DIMENSIONS.items() if name in shown}
    days = "".join(f" {end} {chosen[end]}" for end in ("since", "until") if chosen[end])
    scope.print(f"usage{days}", rows, {**columns, **_AMOUNTS}, json, add_tenant=False)


def _with_id(actor: Any) -> str:
    """Two tokens may have one label, and each has rows of its own."""
    return f"{actor.label} ({actor.id})" if actor.label else str(actor.id)


def _chosen(
    session: str | None, by: str | None, since: str | None, until: str | None, all_tenants: bool
) -> dict[str, Any]:
    days = {"since": _day("--since", since), "until": _day("--until", until)}
    return {"session": session, "by": by, "all_tenants": all_tenants, **days}


def _day(flag: str, text: str | None) -> date | None:
    if text is None:
        return None
    if ago := re.fullmatch(r"([0-9]{1,4})d", text):
        return datetime.now(UTC).date() - timedelta(int(ago[1]))
    try:
        return date.fromisoformat(text)
    except ValueError:
        expected = "expected a day such as 2027-01-31, or 7d"
        raise typer.BadParameter(f"{expected}; got {text!r}", param_hint=flag) from None
