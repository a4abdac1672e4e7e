"""Tokens. A revoked one keeps its row, so that what it made and did still shows its label."""

import hashlib
import secrets
from datetime import UTC, datetime

from msgspec import Struct
from msgspec.structs import asdict, replace
from sqlalchemy import func, or_, select, update

from graphmill_models.api.fleet import CreateToken, TokenInfo
from graphmill_models.api.routes import Role
from graphmill_models.errors import InvalidInput, NotFound, Unauthorized
from graphmill_models.sql.tables import TOKENS
from graphmill_scheduler.db.statements import Query, Statement, given, param, params
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.tenants import actors, audit, tenants

USE_SECONDS = 60.0
"""A token's use is stored at most this often, however many requests and schedulers it has."""


class Token(Struct):
    id: str
    tenant: str
    role: Role
    label: str | None
    created_at: float
    dedicated: bool
    expires_at: float | None
    last_used_at: float | None
    actor: str | None

    @property
    def is_tenants_own(self) -> bool:
        return self.role == "client" or self.dedicated


_in_force = TOKENS.c.revoked_at.is_(None)
_tokens = select(TOKENS).where(_in_force)
_ALL = Query(Token, _tokens.order_by(TOKENS.c.created_at))
_WITH_HASH = Query(Token, _tokens.where(given(TOKENS.c.hash)))
_WITH_ID = Query(Token, _tokens.where(given(TOKENS.c.id)))
_ANY = Statement(select(TOKENS.c.id).where(_in_force).limit(1))
_revoke = update(TOKENS).where(_in_force).values(params("revoked_at"))
_REVOKE = Statement(_revoke.where(given(TOKENS.c.id)))
_REVOKE_OWN = Statement(
    _revoke.where(given(TOKENS.c.tenant), or_(TOKENS.c.role == "client", TOKENS.c.dedicated))
)
_NOTE_USE = Statement(
    update(TOKENS)
    .where(given(TOKENS.c.id), func.coalesce(TOKENS.c.last_used_at, 0) < param("last_used_at"))
    .values(params("last_used_at"))
)


def create(tx: Transaction, request: CreateToken) -> TokenInfo:
    if request.dedicated and request.role != "worker":
        raise InvalidInput(f"only a worker's token can be dedicated; got the role {request.role}")
    secret = "gm_" + secrets.token_urlsafe(32)
    token = Token(
        secrets.token_hex(6),
        request.tenant,
        request.role,
        request.label,
        tx.now,
        request.dedicated,
        expires_at=request.expires_in and tx.now + request.expires_in,
        last_used_at=None,
        actor=tx.actor,
    )
    tenants.establish(tx, token.tenant)
    tx.put(TOKENS, **asdict(token), hash=_hash(secret))
    audit.record(tx, _audited_in(token), "token.create", target=token.id, detail=_in_words(token))
    return replace(_info(tx, token), secret=secret)


def authenticate(tx: Transaction, secret: str) -> Token:
    found = tx.select(_WITH_HASH, hash=_hash(secret))
    if not found:
        raise Unauthorized("the token is unknown, or was revoked")
    [token] = found
    if token.expires_at is not None and token.expires_at <= tx.now:
        raise Unauthorized(f"the token expired at {_moment(token.expires_at)}")
    return token


def use_is_news(tx: Transaction, token: Token) -> bool:
    return tx.now - (token.last_used_at or 0.0) >= USE_SECONDS


def note_use(tx: Transaction, token_id: str, time: float) -> None:
    tx.run(_NOTE_USE, id=token_id, last_used_at=time)


def listing(tx: Transaction) -> list[TokenInfo]:
    """An expired one is listed until it is revoked, so that its holder's trouble can be traced."""
    return [_info(tx, token) for token in tx.select(_ALL)]


def any_stored(tx: Transaction) -> bool:
    """An expired one counts, so that the passing of time never opens a scheduler."""
    return tx.value(_ANY) is not None


def revoke(tx: Transaction, token_id: str) -> None:
    if not (found := tx.select(_WITH_ID, id=token_id)):
        raise NotFound("no token has that id; `graphmill tokens` lists them")
    [token] = found
    tx.run(_REVOKE, id=token_id, revoked_at=tx.now)
    audit.record(tx, _audited_in(token), "token.revoke", target=token.id, detail=_in_words(token))


def revoke_own(tx: Transaction, tenant: str) -> int:
    """Says how many. An operator's or a shared worker's is the fleet's, whatever it names."""
    return tx.run(_REVOKE_OWN, tenant=tenant, revoked_at=tx.now)


def _audited_in(token: Token) -> str:
    return token.tenant if token.is_tenants_own else audit.FLEET


def _in_words(token: Token) -> str:
    role = "dedicated worker" if token.dedicated else token.role
    expiry = token.expires_at and f"until {_moment(token.expires_at)}"
    return ", ".join(part for part in (token.label, role, expiry) if part)


def _moment(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S} UTC"


def _info(tx: Transaction, token: Token) -> TokenInfo:
    fields = asdict(replace(token, dedicated=bool(token.dedicated)))  # SQLite gives 0 or 1.
    created_by = actors.describe(tx, fields.pop("actor"))
    return TokenInfo(**fields, created_by=created_by)


def _hash(secret: str) -> str:
    # A secret is 256 random bits, so a fast hash without salt gives nothing away.
    return hashlib.sha256(secret.encode()).hexdigest()
