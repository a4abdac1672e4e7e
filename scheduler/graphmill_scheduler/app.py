"""Puts a scheduler together, serves, and takes it apart again."""

import asyncio
import fcntl
import logging
import signal
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager
from pathlib import Path

from graphmill_models.broker.publisher import Publisher
from graphmill_models.errors import Conflict
from graphmill_models.settings import SchedulerSettings
from graphmill_scheduler.db.database import Database
from graphmill_scheduler.fleet import workers
from graphmill_scheduler.http.access import Authenticator
from graphmill_scheduler.http.api import application
from graphmill_scheduler.http.endpoints import ENDPOINTS
from graphmill_scheduler.http.exchanges import Services
from graphmill_scheduler.http.server import Server, listen
from graphmill_scheduler.monitoring.inference import InferenceStatistics
from graphmill_scheduler.monitoring.monitor import Monitor
from graphmill_scheduler.pipeline.commits import Commits
from graphmill_scheduler.pipeline.notices import Notices
from graphmill_scheduler.pipeline.outbox import Outbox
from graphmill_scheduler.pipeline.polls import WorkerPolls
from graphmill_scheduler.pipeline.pulses import Pulses
from graphmill_scheduler.pipeline.sweeps import Sweeper
from graphmill_scheduler.pipeline.waiters import Waiters
from graphmill_scheduler.storage.meter import Meter
from graphmill_scheduler.storage.objects import open_objects
from graphmill_scheduler.storage.tickets import Tickets
from graphmill_scheduler.storage.transfers import Blobs
from graphmill_scheduler.tenants import tokens

log = logging.getLogger(__name__)


async def serve(settings: SchedulerSettings) -> None:
    """Until SIGTERM or SIGINT."""
    async with _services(settings) as services:
        server = Server(settings, application(services, ENDPOINTS))

        def stop() -> None:
            server.should_exit = True
            services.waiters.close()

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop)
        tokenless = services.authenticator.open
        with listen(settings.host, settings.port, loopback_only=tokenless) as listener:
            host = f"[{settings.host}]" if ":" in settings.host else settings.host
            scheme = "https" if settings.tls_cert else "http"
            log.info("serving %s://%s:%d", scheme, host, listener.getsockname()[1])
            await server.serve([listener])


@asynccontextmanager
async def _services(settings: SchedulerSettings) -> AsyncIterator[Services]:
    async with AsyncExitStack() as stack:
        stack.enter_context(_sole_use(settings.database_url))
        database = stack.enter_context(closing(Database(settings.database_url)))
        publisher = Publisher(settings.broker_url, settings.broker_prefix)
        outbox = stack.enter_context(closing(Outbox(publisher)))
        commits = stack.enter_context(closing(Commits(database, outbox.publish)))
        await commits.write(workers.expel_incompatible)
        objects = open_objects(settings.blobs_url)
        blobs = Blobs(commits, objects, database.fleet)
        await blobs.claim()
        stack.push_async_callback(blobs.close)
        tickets = Tickets(commits, objects, blobs)
        stack.push_async_callback(tickets.close)
        commits.listeners.append(blobs.on_commit)
        monitor = stack.enter_context(
            closing(Monitor(commits, settings, blobs.checker.require_mark))
        )
        stored_tokens = await commits.read(tokens.any_stored)
        authenticator = Authenticator(commits, settings.token, settings.worker_token, stored_tokens)
        waiters, polls = Waiters(commits), WorkerPolls()
        pulses = Pulses(commits, settings.heartbeat_seconds)
        listeners = (authenticator, waiters, polls)
        commits.listeners += [listener.on_commit for listener in listeners]
        stack.enter_context(closing(Notices(database, *(each.on_notice for each in listeners))))
        sweeper, meter = Sweeper(commits, pulses, settings), Meter(commits)
        for routine in (sweeper.run(), meter.run(), authenticator.watch()):
            stack.callback(asyncio.create_task(routine).cancel)
        statistics = InferenceStatistics(commits)
        yield Services(
            settings,
            commits,
            waiters,
            polls,
            pulses,
            blobs,
            tickets,
            authenticator,
            statistics,
            monitor,
            meter,
        )


@contextmanager
def _sole_use(database_url: str) -> Iterator[None]:
    """SQLite cannot tell one scheduler of another's commits, so it may have only one."""
    if not database_url.startswith("sqlite:///"):
        yield
        return
    path = Path(database_url.removeprefix("sqlite:///")).resolve()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(f"{path}.lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Conflict(
                f"another scheduler is using {path}. Stop it, choose another home, "
                "or give both a PostgreSQL database"
            ) from None
        yield
