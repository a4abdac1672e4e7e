"""Which tenants a listing covers. It says so, or an empty one would pass for an idle fleet."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

import typer

import graphmill
from graphmill.cli.display import Columns, print_listing, say
from graphmill.cli.flags import connect, is_typed, nearest

if TYPE_CHECKING:
    from graphmill import Client

T = TypeVar("T")

_OTHERS_NAMED = 3


class Scope:
    """Made from the command's `--url`, `--token`, `--tenant` and `--all-tenants`."""

    def __init__(
        self,
        context: typer.Context,
        url: str | None,
        token: str | None,
        tenant: str | None,
        all_tenants: bool,
        patience: float | None = None,
    ) -> None:
        if all_tenants and is_typed(context, "tenant"):
            raise typer.BadParameter("give either --tenant or --all-tenants")
        self.client, self.all_tenants = connect(context, url, token, tenant, patience), all_tenants
        self._token, self._patience = nearest(context, "token", token), patience
        identity = self.client.identity()
        self.tenant, self.is_operator = identity.tenant, identity.role == "operator"
        if all_tenants and not self.is_operator:
            raise graphmill.Unauthorized(
                f"--all-tenants needs an operator's token; this one sees only {self.tenant!r}"
            )

    def __str__(self) -> str:
        return "all tenants" if self.all_tenants else f"tenant {self.tenant}"

    def tenants(self) -> list[Any]:
        """Every tenant's record, for an operator."""
        return self.client.tenants() if self.is_operator else []

    def gather(self, read: Callable[["Client"], Sequence[T]]) -> list[T]:
        """A session that `read` names need only be in some of the tenants."""
        if not self.all_tenants:
            return list(read(self.client))
        found, tenants, missed = list[T](), self.tenants(), 0
        for tenant in tenants:
            try:
                with self.acting_in(tenant.name) as client:
                    found += read(client)
            except graphmill.NotFound:
                if (missed := missed + 1) == len(tenants):
                    raise
        return found

    def find(self, read: Callable[["Client"], T]) -> T:
        """If it is not in this tenant, an operator is told which has it."""
        try:
            return read(self.client)
        except graphmill.NotFound as error:
            hint = ""
            for tenant in self.tenants():
                with suppress(graphmill.NotFound), self.acting_in(tenant.name) as client:
                    read(client)
                    hint = f". Add --tenant {tenant.name}, which has one"
                    break
            raise graphmill.NotFound(f"in {self}, {error}{hint}") from None

    @contextmanager
    def acting_in(self, tenant: str) -> Iterator["Client"]:
        if tenant == self.tenant:
            yield self.client
            return
        url, patience = self.client.url, self._patience
        with graphmill.connect(url, self._token, patience=patience, tenant=tenant) as client:
            yield client

    def columns(self, columns: Columns[T]) -> Columns[T]:
        return {"tenant": _tenant_of, **columns} if self.all_tenants else columns

    def print(
        self,
        what: str,
        records: Sequence[T],
        columns: Columns[T],
        as_json: bool,
        add_tenant: bool = True,
    ) -> None:
        """Only the records go to stdout."""
        if records or as_json:
            say(f"{what.capitalize()} in {self}:")
        where = "any tenant" if self.all_tenants else self
        columns = self.columns(columns) if add_tenant else columns
        print_listing(f"{what} in {where}", records, columns, as_json)
        if hint := self.hint(self.tenants(), is_empty=not records):
            say(hint)

    def hint(self, tenants: list[Any], is_empty: bool = False) -> str | None:
        """Says what the other tenants have, if the listing could mislead without that."""
        others = [tenant for tenant in tenants if tenant.name != self.tenant]
        busy = sorted((tenant for tenant in others if tenant.jobs), key=lambda t: -t.jobs)
        if self.all_tenants or not (busy or (is_empty and others)):
            return None
        names = [f"{t.name} ({t.jobs:,})" if busy else t.name for t in busy or others]
        rest = len(names) - _OTHERS_NAMED
        named = ", ".join(names[:_OTHERS_NAMED]) + f" and {rest:,} more" * (rest > 0)
        subject = "Other tenants have jobs queued or running" if busy else "There are other tenants"
        return f"{subject}: {named}. Add --all-tenants, or --tenant NAME."


def _tenant_of(record: Any) -> object:
    return record["tenant"] if isinstance(record, dict) else record.tenant
