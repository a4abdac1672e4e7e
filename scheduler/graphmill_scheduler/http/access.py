"""Who is calling, and whether they may."""

import asyncio
import hmac
import re
import time
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from graphmill_models.api.routes import Role
from graphmill_models.errors import Unauthorized, Unavailable
from graphmill_models.ids import DEFAULT_TENANT, check_name
from graphmill_models.settings import is_loopback
from graphmill_scheduler.db.effects import Effects
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.pipeline.commits import Commits
from graphmill_scheduler.pipeline.notices import Notice
from graphmill_scheduler.tenants import tenants

REMEMBER_SECONDS = 1.0
"""How long another scheduler may go on taking a token that was revoked."""

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9.]+))(?::[0-9]+)?")


class Caller(NamedTuple):
    tenant: str
    role: Role
    dedicated_to: str | None = None
    """For a dedicated worker's token, its tenant."""
    barred: frozenset[str] = frozenset()
    """For a shared worker's token, the confined tenants."""

    def require(self, roles: Collection[Role]) -> None:
        if self.role != "operator" and self.role not in roles:
            needed = " or ".join(dict.fromkeys([*roles, "operator"]))
            raise Unauthorized(f"this needs a token with the role {needed}; got {self.role}")

    @property
    def is_tenants_own(self) -> bool:
        """Such a token may be in the tenant's hands, so it is trusted no more than the tenant."""
        return self.role == "client" or self.dedicated_to is not None

    def reaches(self, tenant: str) -> bool:
        return tenant == self.tenant if self.is_tenants_own else tenant not in self.barred

    def acting_in(self, tenant: str | None) -> "Caller":
        tenant = tenant or self.tenant
        if self.reaches(tenant):
            return self._replace(tenant=check_name("tenant", tenant))
        if self.is_tenants_own:
            holder = "dedicated worker" if self.dedicated_to else "client"
            raise Unauthorized(f"a {holder}'s token acts only in its own tenant, {self.tenant!r}")
        raise Unauthorized(f"the tenant {tenant!r} is confined to its dedicated workers")


OWNER = Caller(DEFAULT_TENANT, "operator")


class Authenticator:
    def __init__(self, commits: Commits, token: str | None, stored_tokens: bool) -> None:
        self.open = not (token or stored_tokens)
        """Until there is a token, whoever reaches loopback is the owner. It never opens again."""
        self._commits = commits
        self._token = token.encode() if token else None
        self._known: dict[str, asyncio.Task[Caller]] = {}
        """Look-ups by header, shared from their start, so that a busy token costs one."""
        self._known_until = 0.0

    async def watch(self) -> None:
        """Closes once another scheduler has stored the first token."""
        while self.open:
            await asyncio.sleep(REMEMBER_SECONDS)
            with suppress(Unavailable):
                if await self._commits.read(tenants.any_token):
                    self.open = False

    def forget(self) -> None:
        self._known, self._known_until = {}, time.monotonic() + REMEMBER_SECONDS

    def on_commit(self, effects: Effects) -> None:
        if effects.confinement_changed:
            self.forget()

    def on_notice(self, notice: Notice) -> None:
        """A second is too long: shared workers get a tenant's tasks as soon as it is let out."""
        if notice.confinement_changed or notice.anything:
            self.forget()

    async def identify(self, authorization: str) -> Caller:
        if self.open:
            return OWNER
        if time.monotonic() > self._known_until:
            self.forget()
        if authorization not in self._known:
            self._known[authorization] = asyncio.create_task(self._look_up(authorization))
        return await self._known[authorization]

    async def _look_up(self, authorization: str) -> Caller:
        scheme, _, secret = authorization.partition(" ")
        if scheme.lower() != "bearer" or not (secret := secret.strip()):
            raise Unauthorized(
                "this scheduler needs a token: set GRAPHMILL_TOKEN, "
                "or send the header 'Authorization: Bearer TOKEN'"
            )
        if self._token and hmac.compare_digest(secret.encode("latin-1"), self._token):
            return OWNER
        return await self._commits.read(_holder_of, secret)


def _holder_of(tx: Transaction, secret: str) -> Caller:
    if (token := tenants.find_token(tx, secret)) is None:
        raise Unauthorized("the token is unknown, or was revoked")
    if token.dedicated:
        return Caller(token.tenant, token.role, dedicated_to=token.tenant)
    barred = tenants.confined(tx) if token.role == "worker" else ()
    return Caller(token.tenant, token.role, barred=frozenset(barred))


@lru_cache(maxsize=64)
def check_local(host: str, origin: str) -> None:
    """Keeps a web page from using its visitor's browser to reach a scheduler that has no token.

    The page's own name shows in `Origin` or, once that name points at loopback, in `Host`.
    """
    name = _HOST.fullmatch(host.lower())
    if not name or not is_loopback(name[1] or name[2]):
        raise Unauthorized(
            f"with no token, a scheduler answers only to a loopback Host; got {host[:200]!r}"
        )
    if origin and origin not in (f"http://{host}", f"https://{host}"):
        raise Unauthorized(
            f"with no token, a scheduler serves only its own pages; got the Origin {origin[:200]!r}"
        )
