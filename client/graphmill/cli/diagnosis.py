"""Finds out what keeps jobs from running: from the scheduler if it answers, else from this box."""

import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import get_args

import msgspec

import graphmill
from graphmill.launcher import cluster, private
from graphmill_models.api import protocol
from graphmill_models.api.basics import Empty
from graphmill_models.api.blobs import OFFER, Offer
from graphmill_models.api.health import AUDIT, HEALTH, Audit, Check, Health, Part, ReadAudit
from graphmill_models.errors import Error, Unauthorized, Unavailable
from graphmill_models.http.transport import Transport
from graphmill_models.limits import size_text
from graphmill_models.logs import redact
from graphmill_models.settings import SchedulerSettings, Settings, WorkerSettings

_SILENCE_SECONDS = 45.0
"""Longer than the scheduler waits for all of its parts."""


def diagnose(url: str | None, settings: SchedulerSettings, workers: WorkerSettings) -> list[Check]:
    """Without a `url`, the scheduler is the one that these settings would start on this box."""
    address, token = _scheduler(url, settings)
    health = None
    try:
        with closing(Transport(address, token, patience=0, timeout=_SILENCE_SECONDS)) as transport:
            checks, health = _ask(transport)
    except Unavailable as error:
        checks = [_absent(error, expected=bool(url))]
        if _has_parts_here(url, settings):
            checks += _run("graphmill_scheduler.checkup", "database", settings)
            checks += [] if settings.broker else [_check_private_broker()]
    except Error as error:
        remedy = "Point --url or GRAPHMILL_URL at a Graphmill scheduler of this release."
        checks = [Check("scheduler", "fault", f"{redact(address)}: {error}", remedy)]
    if workers.device_names != [] and (workers.devices or health is None):
        checks += _run("graphmill_worker.checkup", "devices", workers)
    checks.append(_check_versions(health))
    return sorted(checks, key=lambda check: get_args(Part).index(check.part))


def verify_blobs(url: str | None, settings: SchedulerSettings) -> Iterator[Check]:
    """A fault for each damaged blob, as it is found, and then the total."""
    count = size = damaged = 0
    try:
        for page in _audit(url, settings):
            count, size = count + page.blobs, size + page.bytes
            damaged += len(page.damaged)
            yield from page.damaged
    except Error as error:
        remedy = "Mend the faults above, and verify again with an operator's token."
        yield Check("blobs", "fault", f"verifying stopped after {count} blobs: {error}", remedy)
        return
    total = f"verified {count} blobs, {size_text(size)}"
    if damaged:
        yield Check("blobs", "fault", f"{total}: {damaged} damaged", "Mend those above.")
    else:
        yield Check("blobs", "ok", f"{total}: none is damaged")


def _audit(url: str | None, settings: SchedulerSettings) -> Iterator[Audit]:
    address, token = _scheduler(url, settings)
    with closing(Transport(address, token, patience=0, timeout=_SILENCE_SECONDS)) as transport:
        try:
            transport.call(OFFER, Offer([]))
        except Unavailable:
            if not _has_parts_here(url, settings):
                raise
            yield from _audit_here(settings)
            return
        # It may take hours, which a scheduler's restart should not waste.
        transport.patience = 60
        yield (page := transport.call(AUDIT, ReadAudit()))
        while page.next is not None:
            yield (page := transport.call(AUDIT, ReadAudit(page.next or None)))


def _audit_here(settings: SchedulerSettings) -> Iterator[Audit]:
    command = [sys.executable, "-P", "-m", "graphmill_scheduler.checkup", "--verify"]
    environment, pipe = os.environ | settings.environment(), subprocess.PIPE
    with subprocess.Popen(command, env=environment, stdout=pipe, stderr=pipe, text=True) as audit:
        for line in audit.stdout or ():
            yield msgspec.json.decode(line, type=Audit)
        reason = "".join(audit.stderr or ()).strip().rpartition("\n")[2]
    if audit.returncode:
        raise Unavailable(redact(reason))


def _scheduler(url: str | None, settings: SchedulerSettings) -> tuple[str, str | None]:
    """Its address, and the token for it."""
    token = settings.token or (None if url else _kept_token(settings))
    return url or cluster.local_url(settings), token


def _has_parts_here(url: str | None, settings: SchedulerSettings) -> bool:
    """Another box's scheduler has its parts there, unless this one's settings name some."""
    return bool(not url or settings.database or settings.broker or settings.blobs)


def _ask(transport: Transport) -> tuple[list[Check], Health | None]:
    with suppress(Unauthorized):
        health = transport.call(HEALTH, Empty())
        return [Check("scheduler", "ok", redact(transport.url)), *health.checks], health
    remedy = "Give an operator's token, in --token or GRAPHMILL_TOKEN."
    try:
        # Every role may ask this, so it tells a lesser token from a wrong one.
        transport.call(OFFER, Offer([]))
    except Unauthorized as error:
        return [Check("scheduler", "fault", str(error), remedy)], None
    detail = f"{redact(transport.url)} accepts this token, but shows its parts only to operators"
    return [Check("scheduler", "warning", detail, remedy)], None


def _absent(error: Unavailable, expected: bool) -> Check:
    if expected:
        remedy = "Start it, or correct --url or GRAPHMILL_URL. Its log says why it stopped."
        return Check("scheduler", "fault", str(error), remedy)
    return Check("scheduler", "warning", str(error), "Run `graphmill up`, or name one with --url.")


def _kept_token(settings: SchedulerSettings) -> str | None:
    """The one that `graphmill up --host` made."""
    with suppress(OSError):
        return (settings.home / "token").read_text().strip()
    return None


def _check_private_broker() -> Check:
    if program := private.redis_program():
        return Check("broker", "ok", f"a private one, run by {program}")
    detail = "there is no redis-server, so the broker is a folder that other boxes cannot use"
    return Check("broker", "warning", detail, "Install redis-server, or set GRAPHMILL_BROKER.")


def _check_versions(health: Health | None) -> Check:
    here = f"Graphmill {graphmill.__version__}"
    if health is None or (health.release, health.protocol) == (
        graphmill.__version__,
        protocol.VERSION,
    ):
        return Check("versions", "ok", f"{here} on Python {platform.python_version()}")
    detail = f"this is {here}, and the scheduler runs {health.release}"
    remedy = "Install the scheduler's release here."
    if health.protocol == protocol.VERSION:
        return Check("versions", "warning", detail, remedy)
    detail += f", which refuses workers of protocol {protocol.VERSION} like this box's"
    return Check("versions", "fault", detail, remedy)


def _run(module: str, part: Part, settings: Settings) -> list[Check]:
    """The checks of a package that the client does not import."""
    command, environment = [sys.executable, "-P", "-m", module], os.environ | settings.environment()
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode == 0:
        return msgspec.json.decode(done.stdout, type=list[Check])
    reason = redact(done.stderr.strip().rpartition("\n")[2])
    remedy = "Check the GRAPHMILL_* variables, or reinstall Graphmill."
    return [Check(part, "fault", f"the check could not run: {reason}", remedy)]
