"""Checks the database, broker and blob store that some settings name, and leaves them as they were.

A scheduler serves the result. Where none runs, `graphmill doctor` runs this module, which prints
it as JSON for the settings in the environment. With `--verify`, it prints the pages of an audit.
"""

import asyncio
import os
import secrets
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec

from graphmill_models import limits
from graphmill_models.api.fleet import WorkerState
from graphmill_models.api.health import Check, Part
from graphmill_models.api.protocol import Registration
from graphmill_models.broker.addresses import local_path, redis_options
from graphmill_models.broker.publisher import Publisher
from graphmill_models.errors import Conflict, Error, InvalidInput
from graphmill_models.logs import redact
from graphmill_models.settings import SchedulerSettings, is_loopback
from graphmill_scheduler.db import health
from graphmill_scheduler.db.database import Database
from graphmill_scheduler.db.health import Facts
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.queries.workers import live
from graphmill_scheduler.storage.audits import audit
from graphmill_scheduler.storage.checks import Checker
from graphmill_scheduler.storage.objects import Objects, folder_of, open_objects
from graphmill_scheduler.storage.streams import once
from graphmill_scheduler.storage.transfers import mark
from graphmill_scheduler.tenants import tenants

PATIENCE_SECONDS = 10.0
LOW_SPACE_BYTES = limits.GIB

_MEND_POSTGRES = (
    "Start PostgreSQL, or correct the host, user, password or name in GRAPHMILL_DATABASE. "
    "The database must exist already."
)
_MEND_SQLITE = "Check the file's permissions, or restore it from a backup."
_MEND_REDIS = (
    "Start Redis, or correct the host or password in GRAPHMILL_BROKER. Jobs wait till then."
)
_MEND_FOLDER = "Mount the folder and let this user write to it, or correct GRAPHMILL_BLOBS."
_MEND_BUCKET = (
    "Check that the bucket exists, that AWS_ENDPOINT_URL and AWS_REGION lead to it, and that "
    "the AWS_* credentials may get, put, delete and list there."
)


async def check_storage(settings: SchedulerSettings) -> list[Check]:
    database, facts = await _check_database(settings.database_url)
    return [database, await _check_blobs(settings.blobs_url, facts.fleet_with_blobs)]


def check_broker(settings: SchedulerSettings) -> Check:
    """Blocks for about a second at most."""
    url, handed_out = settings.broker_url, settings.worker_broker_url
    try:
        with closing(Publisher(url, settings.broker_prefix)) as publisher:
            publisher.ping()
    except InvalidInput as error:
        return Check("broker", "fault", str(error), "Correct GRAPHMILL_BROKER.")
    except (Error, OSError) as error:
        return Check("broker", "fault", str(error), _MEND_REDIS)
    private = local_path(handed_out) or is_loopback(urlsplit(handed_out).hostname or "")
    if private and not is_loopback(settings.host):
        detail = f"workers on other boxes cannot reach {redact(handed_out)}"
        return Check(
            "broker", "warning", detail, "Set GRAPHMILL_WORKER_BROKER to a Redis they can."
        )
    return Check("broker", "ok", redact(url))


def check_workers(workers: Sequence[tuple[WorkerState, Registration]], release: str) -> list[Check]:
    if not workers:
        remedy = "Run `graphmill worker`. If one is running, its log says why it cannot join."
        return [Check("devices", "fault", "no worker has joined, so jobs wait", remedy)]
    active = Counter(
        f"{hello.device.partition(':')[0]} ({hello.arch})"
        for state, hello in workers
        if state == "active"
    )
    if active:
        kinds = ", ".join(f"{count} on {kind}" for kind, count in sorted(active.items()))
        checks = [Check("devices", "ok", f"active workers: {kinds}")]
    else:
        remedy = "Run `graphmill workers resume WORKER`, or start another worker."
        checks = [Check("devices", "fault", "every worker is drained, so jobs wait", remedy)]
    if others := sorted({hello.release for _, hello in workers} - {release}):
        detail = f"the scheduler runs Graphmill {release}, and workers run {', '.join(others)}"
        checks.append(Check("versions", "warning", detail, "Replace those workers in turn."))
    if len(torches := sorted({hello.torch for _, hello in workers})) > 1:
        detail = f"workers run torch {' and '.join(torches)}, so a replay may not be bit-equal"
        checks.append(Check("versions", "warning", detail, "Give every worker the same torch."))
    return checks


def check_confinement(tx: Transaction, broker_url: str) -> list[Check]:
    """Warns of what leaves tenants less apart than their operator may think."""
    workers, confined, checks = live(tx), tenants.confined(tx), []
    served = {worker.tenant for worker in workers if worker.state == "active"}
    if unserved := sorted(set(confined) - served):
        detail = f"confined tenants have no active worker, so jobs wait: {', '.join(unserved)}"
        remedy = "Start a worker with a token from `graphmill tokens create --dedicated`."
        checks.append(Check("devices", "warning", detail, remedy))
    if confined and (unbound := [worker.id for worker in workers if worker.operator]):
        detail = f"workers hold an operator's token, which reaches confined tenants: {unbound[0]}"
        detail += f" and {len(unbound) - 1} more" if unbound[1:] else ""
        remedy = "Give them a token from `graphmill tokens create --role worker`."
        checks.append(Check("devices", "warning", detail, remedy))
    if any(worker.tenant for worker in workers) and _lacks_password(broker_url):
        detail = "it has no password, so a dedicated worker's box that finds it can use it"
        checks.append(Check("broker", "warning", detail, "Give Redis a password."))
    return checks


def _lacks_password(broker_url: str) -> bool:
    return not (local_path(broker_url) or redis_options(broker_url).get("password"))


async def _check_database(url: str) -> tuple[Check, Facts]:
    file = Path(url.removeprefix("sqlite:///")) if url.startswith("sqlite:///") else None
    if file and not os.path.exists(file):
        return _check_unmade("database", file), Facts()
    name = str(file or redact(url))
    try:
        facts = await asyncio.wait_for(asyncio.to_thread(health.inspect, url), PATIENCE_SECONDS)
    except Conflict as error:
        remedy = "Install the release that last ran on this database, or a later one."
        return Check("database", "fault", str(error), remedy), Facts()
    except (InvalidInput, ValueError) as error:
        remedy = "Correct GRAPHMILL_DATABASE, or install what it needs."
        return Check("database", "fault", redact(str(error)), remedy), Facts()
    except (Error, TimeoutError) as error:
        detail = f"{name}: {str(error) or 'no answer'}"
        return Check("database", "fault", detail, _MEND_SQLITE if file else _MEND_POSTGRES), Facts()
    return _judge_database(name, file, facts), facts


def _judge_database(name: str, file: Path | None, facts: Facts) -> Check:
    if facts.read_only:
        remedy = "Point GRAPHMILL_DATABASE at the primary, with a user that may write."
        return Check("database", "fault", f"{name} is read-only", remedy)
    if not facts.synced:
        detail = f"{name} does not sync its commits, so a power cut can lose accepted jobs"
        return Check("database", "warning", detail, "Turn fsync and synchronous_commit on.")
    detail = f"{name}, " + (f"schema {facts.revision}" if facts.revision else "still empty")
    return _check_space("database", file, detail) if file else Check("database", "ok", detail)


async def _check_blobs(url: str, fleet: str | None) -> Check:
    try:
        folder = folder_of(url)
        if folder and not os.path.isdir(folder):
            return _unmarked(url, fleet) if fleet else _check_unmade("blobs", folder)
        objects = open_objects(url)
    except (InvalidInput, OSError) as error:
        remedy = "Correct GRAPHMILL_BLOBS, or install the extra that it needs."
        return Check("blobs", "fault", str(error), remedy)
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            await _write_and_read(objects)
            if fleet and not await _holds(objects, mark(fleet)):
                return _unmarked(url, fleet)
    except OSError as error:
        detail = f"{url}: {str(error) or 'no answer'}"
        return Check("blobs", "fault", detail, _MEND_FOLDER if folder else _MEND_BUCKET)
    return _check_space("blobs", folder, url) if folder else Check("blobs", "ok", url)


async def _write_and_read(objects: Objects) -> None:
    location = f"checkup-{secrets.token_hex(8)}"
    try:
        await objects.write(location, once(location.encode()))
        _, chunks = await objects.open(location)
        if b"".join([chunk async for chunk in chunks]) != location.encode():
            raise OSError("it gave back other bytes than were written")
    finally:
        await objects.delete([location])


async def _holds(objects: Objects, location: str) -> bool:
    try:
        await objects.open(location)
    except FileNotFoundError:
        return False
    return True


def _unmarked(url: str, fleet: str) -> Check:
    remedy = (
        "Mount them there, or set GRAPHMILL_BLOBS to where they are. If they are lost for good, "
        f"create the empty file {mark(fleet)} there."
    )
    return Check("blobs", "fault", f"the database's blobs are not in {url}", remedy)


def _check_unmade(part: Part, path: Path) -> Check:
    nearest = next(place for place in (path, *path.absolute().parents) if os.path.exists(place))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        detail = f"{path} cannot be made: {nearest} is not a folder that this user may write to"
        return Check(part, "fault", detail, "Choose another path, or change its owner.")
    return _check_space(part, nearest, f"{path}, to be made at the first start")


def _check_space(part: Part, path: Path, detail: str) -> Check:
    free = shutil.disk_usage(path).free
    detail = f"{detail}, {limits.size_text(free)} free"
    if free < LOW_SPACE_BYTES:
        remedy = "Free some space on its disk, or delete sessions that are done."
        return Check(part, "warning" if free else "fault", detail, remedy)
    return Check(part, "ok", detail)


async def _print_audit(settings: SchedulerSettings) -> None:
    verdict, facts = await _check_database(settings.database_url)
    if not facts.revision:
        sys.exit(f"there is no database of blobs to read: {verdict.detail}")
    with closing(Database(settings.database_url, migrate=False)) as database:
        checker = Checker(open_objects(settings.blobs_url), mark(database.fleet))

        async def read(query: Callable[..., Any], *args: Any) -> Any:
            return database.read(lambda tx: query(tx, *args))

        after: str | None = ""
        while after is not None:
            page = await audit(read, checker, after)
            print(msgspec.json.encode(page).decode(), flush=True)
            after = page.next


def main() -> None:
    settings = SchedulerSettings.from_environment()
    if sys.argv[1:] == ["--verify"]:
        asyncio.run(_print_audit(settings))
        return
    checks = asyncio.run(check_storage(settings))
    # A private broker exists only while its scheduler runs.
    checks += [check_broker(settings)] if settings.broker else []
    print(msgspec.json.encode(checks).decode())


if __name__ == "__main__":
    main()
