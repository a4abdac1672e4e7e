"""Tenants, and their limits."""

from msgspec.structs import asdict
from sqlalchemy import func, or_, select

from graphmill_models.api.fleet import SetTenant, TenantInfo
from graphmill_models.errors import Conflict
from graphmill_models.ids import check_name
from graphmill_models.sql.tables import SESSIONS, TASKS, TENANTS, WORKERS
from graphmill_scheduler.db.rows import Tenant
from graphmill_scheduler.db.statements import Query, Statement
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.tenants import audit, first_builds

_TENANTS = Query(
    Tenant, select(TENANTS).where(TENANTS.c.state != "deleted").order_by(TENANTS.c.name)
)
_CONFINED = Statement(select(TENANTS.c.name).where(TENANTS.c.confined))

_DEVICES = Statement(
    select(SESSIONS.c.tenant, func.count(TASKS.c.worker.distinct()))
    .where(SESSIONS.c.id == TASKS.c.session, WORKERS.c.id == TASKS.c.worker)
    .where(WORKERS.c.tenant.is_(None), WORKERS.c.state == "active")
    .where(or_(TASKS.c.kind != "checkpoint", TASKS.c.alone))
    .group_by(SESSIONS.c.tenant)
)
_unended = SESSIONS.c.queued + SESSIONS.c.running
_JOBS = Statement(
    select(SESSIONS.c.tenant, func.sum(_unended - first_builds.QUEUED - first_builds.RUNNING))
    .where(_unended > 0)
    .group_by(SESSIONS.c.tenant)
)


def ensure(tx: Transaction, name: str) -> Tenant:
    """For whatever is about to add to it. A tenant exists once something names it."""
    tenant = tx.get(Tenant, name) or tx.insert(Tenant(check_name("tenant", name)))
    if tenant.state == "deleting":
        raise Conflict(f"the tenant {name!r} is being deleted")
    if tenant.state == "deleted":
        raise Conflict(
            f"the tenant {name!r} was deleted; `graphmill tenants set {name}` makes a new one"
        )
    return tenant


def establish(tx: Transaction, name: str) -> Tenant:
    """For an operator's own act, which alone may give a deleted tenant's name to a new one."""
    if (old := tx.get(Tenant, name)) and old.state == "deleted":
        for field, value in asdict(Tenant(name)).items():
            setattr(old, field, value)
    return ensure(tx, name)


def configure(tx: Transaction, name: str, request: SetTenant) -> TenantInfo:
    tenant, changes = establish(tx, name), []
    for field, asked in asdict(request).items():
        old, new = getattr(tenant, field), None if asked == "any" else asked
        if asked is not None and new != old:
            setattr(tenant, field, new)
            changes.append(f"{field} {_in_words(field, old)} -> {_in_words(field, new)}")
    if changes:
        audit.record(tx, name, "tenant.set", target=name, detail=", ".join(changes))
    return _describe(tx, [tenant])[0]


def listing(tx: Transaction) -> list[TenantInfo]:
    return _describe(tx, tx.select(_TENANTS))


def names(tx: Transaction) -> list[str]:
    return [tenant.name for tenant in tx.select(_TENANTS)]


def devices(tx: Transaction) -> dict[str, int]:
    """What counts against a cap: the active shared workers on which each tenant has a slot."""
    return dict(tx.tuples(_DEVICES))


def confined(tx: Transaction) -> list[str]:
    return tx.column(_CONFINED)


def is_confined(tx: Transaction, name: str) -> bool:
    tenant = tx.get(Tenant, name)
    return bool(tenant and tenant.confined)


def _in_words(field: str, value: object) -> str:
    if field == "confined":
        return "yes" if value else "no"
    return "any" if value is None else str(value)


def _describe(tx: Transaction, found: list[Tenant]) -> list[TenantInfo]:
    in_use, jobs = devices(tx), dict(tx.tuples(_JOBS))
    return [_info(tx, t, in_use.get(t.name, 0), int(jobs.get(t.name, 0))) for t in found]


def _info(tx: Transaction, tenant: Tenant, devices: int, jobs: int) -> TenantInfo:
    fields = {key: value for key, value in asdict(tenant).items() if hasattr(TenantInfo, key)}
    fields["confined"] = bool(tenant.confined)  # SQLite gives 0 or 1.
    fields["waiting"] = first_builds.waiting_without(tx, tenant)
    return TenantInfo(**fields, devices=devices, jobs=jobs)
