"""The audit trail, and usage."""

from graphmill_models.api import accounts as api
from graphmill_models.errors import Unauthorized
from graphmill_scheduler.http.exchanges import Exchange
from graphmill_scheduler.http.handlers import Endpoints
from graphmill_scheduler.queries import accounts
from graphmill_scheduler.tenants import audit

endpoints = Endpoints("accounts")


@endpoints.serve(api.LIST_AUDIT)
async def list_audit(call: Exchange, request: api.ListAudit) -> api.AuditTrail:
    if (tenants := _tenants(call, request)) and call.caller.role == "operator":
        tenants.append(audit.FLEET)
    return await call.read(accounts.audit_trail, tenants, request)


@endpoints.serve(api.GET_USAGE)
async def get_usage(call: Exchange, request: api.ReadUsage) -> api.Usage:
    await call.services.meter.update(tenants := _tenants(call, request))
    return await call.read(accounts.usage, tenants, request)


def _tenants(call: Exchange, request: api.Scoped) -> list[str] | None:
    if request.all_tenants and call.caller.role != "operator":
        raise Unauthorized(f"only an operator's token sees all tenants; got {call.caller.role}")
    return None if request.all_tenants else [call.tenant]
