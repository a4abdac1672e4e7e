"""Who is calling, and whether they may."""

import asyncio
import hmac
import re
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

from graphmill_models.api.routes import Role
from graphmill_models.errors import Unauthorized, Unavailable
from graphmill_models.ids import DEFAULT_TENANT, check_name
from graphmill_models.settings import is_loopback
from graphmill_scheduler.db.effects import Effects
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.pipeline.commits import Commits
from graphmill_scheduler.pipeline.notices import Notice
from graphmill_scheduler.tenants import actors, tenants, tokens

P = ParamSpec("P")
T = TypeVar("T")

REMEMBER_SECONDS = 1.0
"""How long another scheduler may go on taking a token that was revoked, or any an expired one."""

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9.]+))(?::[0-9]+)?")


class Caller(NamedTuple):
    tenant: str
    role: Role
    actor: str
    """Its token's id."""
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


OWNER = Caller(DEFAULT_TENANT, "operator", actors.OWNER)
ANYONE = Caller(DEFAULT_TENANT, "operator", actors.ANONYMOUS)


@dataclass(slots=True)
class Writer:
    """Writes on a token's behalf: what it makes bears the token, and what it undoes is audited."""

    commits: Commits
    actor: str

    def __call__(
        self, change: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> asyncio.Future[T]:
        def step(tx: Transaction) -> T:
            return change(tx, *args, **kwargs)

        return self.commits.enqueue(lambda tx: tx.acting_as(self.actor, step))


class Authenticator:
    def __init__(
        self, commits: Commits, token: str | None, worker_token: str | None, stored_tokens: bool
    ) -> None:
        self.open = not (token or stored_tokens)
        """Until there is a token, whoever reaches loopback is the owner. It never opens again."""
        self._commits = commits
        self._token = token.encode() if token else None
        self._worker_token = worker_token.encode() if worker_token else None
        self._known: dict[str, asyncio.Task[Caller]] = {}
        """Look-ups by header, shared from their start, so that a busy token costs one."""
        self._known_until = 0.0
        self._of_the_fleet: set[str] = set()
        """Secrets that have proved to be no client's. A heartbeat may wait for their look-up."""

    async def watch(self) -> None:
        """Closes once another scheduler has stored the first token."""
        while self.open:
            await asyncio.sleep(REMEMBER_SECONDS)
            with suppress(Unavailable):
                if await self._commits.read(tokens.any_stored):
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
            return ANYONE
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
        if self._worker_token and hmac.compare_digest(secret.encode("latin-1"), self._worker_token):
            confined = await self._commits.read_urgently(tenants.confined)
            return Caller(DEFAULT_TENANT, "worker", actors.WORKERS, barred=frozenset(confined))
        read = self._commits.read_urgently if secret in self._of_the_fleet else self._commits.read
        caller, used_at = await read(_holder_of, secret)
        if caller.role != "client":
            self._of_the_fleet.add(secret)
        if used_at is not None:
            # No request waits for this, or fails with it. A later look-up repeats one that is lost.
            noted = self._commits.write(tokens.note_use, caller.actor, used_at)
            noted.add_done_callback(asyncio.Future.exception)
        return caller


def _holder_of(tx: Transaction, secret: str) -> tuple[Caller, float | None]:
    """Also the time of this use, if it is worth storing."""
    token = tokens.authenticate(tx, secret)
    dedicated_to = token.tenant if token.dedicated else None
    barred = tenants.confined(tx) if token.role == "worker" and not dedicated_to else ()
    caller = Caller(token.tenant, token.role, token.id, dedicated_to, frozenset(barred))
    return caller, tx.now if tokens.use_is_news(tx, token) else None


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
