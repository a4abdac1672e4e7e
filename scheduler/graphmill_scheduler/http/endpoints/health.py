"""The health of the scheduler's parts, for `graphmill doctor`."""

import asyncio
from importlib.metadata import version

from graphmill_models.api import protocol
from graphmill_models.api.basics import Empty
from graphmill_models.api.health import AUDIT, HEALTH, Audit, Check, Health, ReadAudit
from graphmill_models.errors import Unavailable
from graphmill_scheduler import checkup
from graphmill_scheduler.http.exchanges import Exchange
from graphmill_scheduler.http.handlers import Endpoints
from graphmill_scheduler.queries.workers import registrations
from graphmill_scheduler.storage.audits import audit

endpoints = Endpoints("fleet")

_RELEASE = version("graphmill")
_COMMIT_SECONDS = 6.0
"""Longer than a frozen scheduler can hold the others up."""


@endpoints.serve(AUDIT)
async def audit_blobs(call: Exchange, request: ReadAudit) -> Audit:
    return await audit(call.read, call.services.blobs.checker, request.after or "")


@endpoints.serve(HEALTH)
async def check_health(call: Exchange, _: Empty) -> Health:
    settings = call.services.settings
    (database, blobs), broker = await asyncio.gather(
        checkup.check_storage(settings), asyncio.to_thread(checkup.check_broker, settings)
    )
    workers = []
    if database.status != "fault":
        try:
            # As a write, which shows that this scheduler's commits get through.
            joined = await asyncio.wait_for(call.write(registrations), _COMMIT_SECONDS)
            workers = checkup.check_workers(joined, _RELEASE)
            workers += await call.read(checkup.check_confinement, settings.broker_url)
        except (Unavailable, TimeoutError) as error:
            detail = f"it can be read, but a commit fails: {str(error) or 'no answer'}"
            remedy = "End whatever holds a lock on it, or free some space on its disk."
            database = Check("database", "fault", detail, remedy)
    return Health(_RELEASE, protocol.VERSION, [database, broker, blobs, *workers])
