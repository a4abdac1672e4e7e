"""What an operator sees and changes: workers, tenants and tokens."""

from graphmill_models.api import fleet as api
from graphmill_models.api.basics import Empty
from graphmill_models.errors import Conflict
from graphmill_scheduler.commands import tenant_deletion
from graphmill_scheduler.fleet import confinement, workers
from graphmill_scheduler.http.exchanges import Exchange
from graphmill_scheduler.http.handlers import Endpoints
from graphmill_scheduler.queries.workers import listing
from graphmill_scheduler.tenants import tenants, tokens

endpoints = Endpoints("fleet")


@endpoints.serve(api.LIST_WORKERS)
async def list_workers(call: Exchange, _: Empty) -> api.Workers:
    return await call.read(listing, None if call.caller.role == "operator" else call.tenant)


@endpoints.serve(api.DRAIN)
async def drain_worker(call: Exchange, _: Empty) -> Empty:
    await call.write(workers.drain, call.worker)
    return Empty()


@endpoints.serve(api.RESUME)
async def resume_worker(call: Exchange, _: Empty) -> Empty:
    await call.write(workers.resume, call.worker)
    return Empty()


@endpoints.serve(api.EVICT)
async def evict(call: Exchange, request: api.Evict) -> Empty:
    await call.write(workers.evict, call.worker, request)
    return Empty()


@endpoints.serve(api.LIST_TENANTS)
async def list_tenants(call: Exchange, _: Empty) -> api.Tenants:
    return api.Tenants(await call.read(tenants.listing))


@endpoints.serve(api.SET_TENANT)
async def set_tenant(call: Exchange, request: api.SetTenant) -> api.TenantInfo:
    if request.confined and call.services.authenticator.open:
        raise Conflict(
            "with no token every worker is an operator, so no tenant can be confined. "
            "Start the scheduler with GRAPHMILL_TOKEN"
        )
    return await call.write(confinement.configure, call.name("tenant"), request)


@endpoints.serve(api.DELETE_TENANT)
async def delete_tenant(call: Exchange, _: Empty) -> Empty:
    await call.write(tenant_deletion.delete_tenant, call.name("tenant"))
    call.services.authenticator.forget()
    return Empty()


@endpoints.serve(api.LIST_TOKENS)
async def list_tokens(call: Exchange, _: Empty) -> api.Tokens:
    return api.Tokens(await call.read(tokens.listing))


@endpoints.serve(api.CREATE_TOKEN)
async def create_token(call: Exchange, request: api.CreateToken) -> api.TokenInfo:
    authenticator = call.services.authenticator
    if authenticator.open and request.role != "operator":
        raise Conflict(
            "once a token exists every caller needs one, so the first must have the role "
            f"operator; got {request.role}. Or start the scheduler with GRAPHMILL_TOKEN"
        )
    token = await call.write(tokens.create, request)
    authenticator.open = False
    return token


@endpoints.serve(api.REVOKE_TOKEN)
async def revoke_token(call: Exchange, _: Empty) -> Empty:
    await call.write(tokens.revoke, call.label("token"))
    call.services.authenticator.forget()
    return Empty()
