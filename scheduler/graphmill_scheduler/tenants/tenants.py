"""Tenants, their limits, and the tokens that name them."""

import hashlib
import secrets

from graphmill_models.api.fleet import CreateToken, SetTenant, TenantInfo, TokenInfo
from graphmill_models.errors import NotFound
from graphmill_models.ids import check_name
from graphmill_scheduler.db.rows import Tenant
from graphmill_scheduler.db.transactions import Transaction

_TOKEN = "SELECT id, tenant, role, label, created_at FROM tokens"


def ensure(tx: Transaction, name: str) -> Tenant:
    return tx.get(Tenant, name) or tx.insert(Tenant(check_name("tenant", name)))


def configure(tx: Transaction, name: str, request: SetTenant) -> TenantInfo:
    tenant = ensure(tx, name)
    for field in request.__struct_fields__:
        if (value := getattr(request, field)) is not None:
            setattr(tenant, field, value)
    return _describe(tenant)


def listing(tx: Transaction) -> list[TenantInfo]:
    return [_describe(tenant) for tenant in tx.select(Tenant, "true ORDER BY name")]


def create_token(tx: Transaction, request: CreateToken) -> TokenInfo:
    ensure(tx, request.tenant)
    token_id, secret = secrets.token_hex(6), "gm_" + secrets.token_urlsafe(32)
    row = (token_id, request.tenant, request.role, request.label, tx.now)
    tx.run(
        "INSERT INTO tokens (id, tenant, role, label, created_at, hash) VALUES (?, ?, ?, ?, ?, ?)",
        *row,
        _hash(secret),
    )
    return TokenInfo(*row, secret)


def find_token(tx: Transaction, secret: str) -> TokenInfo | None:
    rows = tx.tuples(f"{_TOKEN} WHERE hash = ?", _hash(secret))
    return TokenInfo(*rows[0]) if rows else None


def tokens(tx: Transaction) -> list[TokenInfo]:
    return [TokenInfo(*row) for row in tx.tuples(f"{_TOKEN} ORDER BY created_at")]


def any_token(tx: Transaction) -> bool:
    return tx.value("SELECT 1 FROM tokens LIMIT 1") is not None


def revoke_token(tx: Transaction, token_id: str) -> None:
    if not tx.run("DELETE FROM tokens WHERE id = ?", token_id).rowcount:
        raise NotFound("no token has that id; `graphmill tokens` lists them")


def _hash(secret: str) -> str:
    # A secret is 256 random bits, so a fast hash without salt gives nothing away.
    return hashlib.sha256(secret.encode()).hexdigest()


def _describe(tenant: Tenant) -> TenantInfo:
    return TenantInfo(*(getattr(tenant, field) for field in TenantInfo.__struct_fields__))
