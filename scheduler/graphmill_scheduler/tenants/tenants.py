"""Tenants, their limits, and the tokens that name them."""

import hashlib
import secrets
from typing import Any

from msgspec.structs import asdict, replace
from sqlalchemy import delete, select

from graphmill_models.api.fleet import CreateToken, SetTenant, TenantInfo, TokenInfo
from graphmill_models.errors import InvalidInput, NotFound
from graphmill_models.ids import check_name
from graphmill_models.sql.tables import (
    TENANTS,
    TOKENS,
)
from graphmill_scheduler.db.rows import Tenant
from graphmill_scheduler.db.statements import Query, Statement, given
from graphmill_scheduler.db.transactions import Transaction

_TENANTS = Query(Tenant, select(TENANTS).order_by(TENANTS.c.name))
_CONFINED = Statement(select(TENANTS.c.name).where(TENANTS.c.confined))

_tokens = select(*TOKENS.c["id", "tenant", "role", "label", "created_at", "dedicated"])
_TOKENS = Statement(_tokens.order_by(TOKENS.c.created_at))
_TOKEN = Statement(_tokens.where(given(TOKENS.c.hash)))
_ANY_TOKEN = Statement(select(TOKENS.c.id).limit(1))
_REVOKE = Statement(delete(TOKENS).where(given(TOKENS.c.id)))


def ensure(tx: Transaction, name: str) -> Tenant:
    return tx.get(Tenant, name) or tx.insert(Tenant(check_name("tenant", name)))


def configure(tx: Transaction, name: str, request: SetTenant) -> TenantInfo:
    tenant = ensure(tx, name)
    for field in request.__struct_fields__:
        if (value := getattr(request, field)) is not None:
            setattr(tenant, field, value)
    return _describe(tenant)


def listing(tx: Transaction) -> list[TenantInfo]:
    return [_describe(tenant) for tenant in tx.select(_TENANTS)]


def confined(tx: Transaction) -> list[str]:
    return tx.column(_CONFINED)


def is_confined(tx: Transaction, name: str) -> bool:
    tenant = tx.get(Tenant, name)
    return bool(tenant and tenant.confined)


def create_token(tx: Transaction, request: CreateToken) -> TokenInfo:
    if request.dedicated and request.role != "worker":
        raise InvalidInput(f"only a worker's token can be dedicated; got the role {request.role}")
    ensure(tx, request.tenant)
    token_id, secret = secrets.token_hex(6), "gm_" + secrets.token_urlsafe(32)
    row = {"id": token_id, "created_at": tx.now, **asdict(request)}
    tx.put(TOKENS, **row, hash=_hash(secret))
    return TokenInfo(**row, secret=secret)


def find_token(tx: Transaction, secret: str) -> TokenInfo | None:
    rows = tx.tuples(_TOKEN, hash=_hash(secret))
    return _token(*rows[0]) if rows else None


def tokens(tx: Transaction) -> list[TokenInfo]:
    return [_token(*row) for row in tx.tuples(_TOKENS)]


def any_token(tx: Transaction) -> bool:
    return tx.value(_ANY_TOKEN) is not None


def revoke_token(tx: Transaction, token_id: str) -> None:
    if not tx.run(_REVOKE, id=token_id):
        raise NotFound("no token has that id; `graphmill tokens` lists them")


def _token(*row: Any) -> TokenInfo:
    *columns, dedicated = row
    return replace(TokenInfo(*columns), dedicated=bool(dedicated))


def _hash(secret: str) -> str:
    # A secret is 256 random bits, so a fast hash without salt gives nothing away.
    return hashlib.sha256(secret.encode()).hexdigest()


def _describe(tenant: Tenant) -> TenantInfo:
    info = TenantInfo(*(getattr(tenant, field) for field in TenantInfo.__struct_fields__))
    return replace(info, confined=bool(tenant.confined))  # SQLite gives 0 or 1.
