"""The client: sessions, jobs across them, and the fleet."""

from collections.abc import AsyncGenerator, Generator, Iterable, Sequence
from datetime import date
from typing import Any, Literal, Self

from graphmill.api.jobs import AsyncJob
from graphmill.api.sessions import AsyncSession
from graphmill.requests.arguments import checked, fresh_key, listed, parse_options
from graphmill.transport.links import Link
from graphmill_models import limits
from graphmill_models.api import accounts, fleet, jobs, monitoring, sessions
from graphmill_models.api.basics import Empty
from graphmill_models.api.routes import Role
from graphmill_models.ids import DEFAULT_TENANT, check_name, job_number
from graphmill_models.options import SessionOptions


def connect_async(
    url: str | None = None,
    token: str | None = None,
    *,
    patience: float | None = None,
    tenant: str | None = None,
) -> "AsyncClient":
    """As `connect`, with every call awaited. Use `async with`, or `await client.close()`."""
    from graphmill.transport.aio import LoopLink  # Only asyncio programs pay to import aiohttp.

    return AsyncClient(LoopLink(url, token, patience, tenant))


class AsyncClient:
    """A connection to a scheduler, from `connect_async`. Tasks of one event loop may share it."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self.url = link.url

    def __repr__(self) -> str:
        return f"<Client of {self.url}{', closed' if self._link.closed else ''}>"

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *details: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Makes the callbacks that are due, and disconnects. Submitted jobs go on."""
        await self._link.close()

    async def session(self, /, name: str, create: bool = True, **options: Any) -> AsyncSession:
        """Creates or reopens a session. Options given again must agree with the stored ones.

        They are `device`, `max_format_changes`, `checkpoint_every`, `deterministic`, and defaults
        for the options of its graphs and jobs.
        """
        request = sessions.OpenSession(parse_options(SessionOptions, options), bool(create))
        name = check_name("session", name)
        info = await self._link.call(sessions.OPEN_SESSION, request, session=name)
        return AsyncSession(self._link, info)

    async def find_session(self, name: str) -> AsyncSession:
        """A session as it is: neither created, nor reopened if it is closed."""
        name = check_name("session", name)
        info = await self._link.call(sessions.GET_SESSION, Empty(), session=name)
        return AsyncSession(self._link, info)

    async def sessions(self, *, sizes: bool = False) -> list[AsyncSession]:
        """All of this tenant's sessions, closed ones too, by name.

        With `sizes`, each is measured, and its `snapshot` has its `bytes`.
        """
        request, found = sessions.ListSessions(sizes=bool(sizes)), []
        while True:
            page = await self._link.call(sessions.LIST_SESSIONS, request)
            found += [AsyncSession(self._link, info) for info in page.sessions]
            if page.next is None:
                return found
            request.after = page.next

    async def job(self, id: str) -> AsyncJob:
        """The job with that id, whoever submitted it. Raises `NotFound` if there is none."""
        job = AsyncJob(self._link, _job_id(id))
        await job.info()
        return job

    async def jobs(
        self,
        session: str | None = None,
        graph: str | None = None,
        status: str | None = None,
        tags: str | Sequence[str] | None = None,
        *,
        by: str | None = None,
        limit: int | None = None,
    ) -> list[AsyncJob]:
        """The jobs that match, newest first.

        A job must have all of `tags`. `by` is the label or id of the token that submitted it.
        """
        request = checked(jobs.ListJobs, **_selection(session, graph, status, tags, by))
        found: list[AsyncJob] = []
        while limit is None or len(found) < limit:
            request.limit = _page_size(limit, len(found))
            page = await self._link.call(jobs.LIST_JOBS, request)
            found += [AsyncJob(self._link, info.id, snapshot=info) for info in page.jobs]
            if page.next is None:
                break
            request.after = page.next
        return found

    async def finished(
        self, session: str | None = None, after: str | None = None
    ) -> AsyncGenerator[AsyncJob, None]:
        """An endless feed of jobs as they end. Pass a job's `cursor` as `after` to resume."""
        request = checked(
            jobs.ReadFeed, session=_name(session), after=after, wait=limits.POLL_SECONDS
        )
        while True:
            page = await self._link.call(jobs.FEED, request)
            for info in page.jobs:
                yield AsyncJob(self._link, info.id, snapshot=info)
            request.after = page.next

    async def cancel_jobs(
        self,
        session: str | None = None,
        graph: str | None = None,
        status: str | None = None,
        tags: str | Sequence[str] | None = None,
        *,
        by: str | None = None,
    ) -> int:
        """Cancels every job that matches and has not ended. Gives how many."""
        selection = checked(jobs.Selection, **_selection(session, graph, status, tags, by))
        return (await self._link.call(jobs.CANCEL_MANY, selection)).count

    async def delete_results(
        self,
        session: str | None = None,
        graph: str | None = None,
        status: str | None = None,
        tags: str | Sequence[str] | None = None,
        *,
        by: str | None = None,
    ) -> int:
        """Frees the results of every ended job that matches. Gives how many. Summaries stay."""
        selection = checked(jobs.Selection, **_selection(session, graph, status, tags, by))
        return (await self._link.call(jobs.DELETE_RESULTS, selection)).count

    async def retry_jobs(self, failed: Iterable[Any]) -> list[AsyncJob]:
        """Submits failed or cancelled jobs, or their ids, anew: all or none. Gives the new jobs."""
        ids = [_job_id(getattr(job, "id", job)) for job in listed(failed)]
        if not ids:
            return []
        accepted = await self._link.call(jobs.RETRY, jobs.Retry(ids, fresh_key()))
        return [AsyncJob(self._link, job) for job in accepted.ids]

    async def workers(self) -> list[fleet.WorkerInfo]:
        """The live workers, each with its device, state, memory and contexts."""
        return (await self._link.call(fleet.LIST_WORKERS, Empty())).workers

    async def drain(self, id: str) -> None:
        """Has a worker finish its batch, checkpoint its sessions, and take no more jobs."""
        await self._link.call(fleet.DRAIN, Empty(), worker=id)

    async def resume(self, id: str) -> None:
        """Undoes `drain`."""
        await self._link.call(fleet.RESUME, Empty(), worker=id)

    async def evict(self, id: str, session: str | None = None) -> None:
        """Has a worker free the memory of one session, or of all. They return on demand."""
        await self._link.call(fleet.EVICT, checked(fleet.Evict, session=_name(session)), worker=id)

    async def tokens(self) -> list[fleet.TokenInfo]:
        """The tokens that have not been revoked, without their secrets."""
        return (await self._link.call(fleet.LIST_TOKENS, Empty())).tokens

    async def create_token(
        self,
        role: Role = "client",
        tenant: str = DEFAULT_TENANT,
        label: str | None = None,
        *,
        dedicated: bool = False,
        expires_in: float | None = None,
    ) -> fleet.TokenInfo:
        """A new token. Its `secret` is in this record, and is never shown again.

        A worker's token serves every tenant that is not confined, or if `dedicated` only its own.
        It stops working after `expires_in` seconds, if that is given.
        """
        terms = {"dedicated": dedicated, "expires_in": expires_in}
        request = checked(fleet.CreateToken, role=role, tenant=tenant, label=label, **terms)
        return await self._link.call(fleet.CREATE_TOKEN, request)

    async def revoke_token(self, id: str) -> None:
        """Ends a token's access."""
        await self._link.call(fleet.REVOKE_TOKEN, Empty(), token=id)

    async def tenants(self) -> list[fleet.TenantInfo]:
        """Each tenant's weight, limits and use."""
        return (await self._link.call(fleet.LIST_TENANTS, Empty())).tenants

    async def set_tenant(
        self,
        name: str,
        *,
        weight: float | None = None,
        max_waiting: int | None = None,
        max_bytes: int | None = None,
        max_devices: int | Literal["any"] | None = None,
        confined: bool | None = None,
    ) -> fleet.TenantInfo:
        """Sets a tenant's share of device time, or its limits on waiting jobs and stored bytes.

        `max_devices` caps the shared workers that run its jobs at once, and `"any"` lifts the cap.
        Only the workers that are dedicated to a `confined` tenant get its jobs and its data.
        """
        limits = {"max_waiting": max_waiting, "max_bytes": max_bytes, "max_devices": max_devices}
        request = checked(fleet.SetTenant, weight=weight, confined=confined, **limits)
        return await self._link.call(fleet.SET_TENANT, request, tenant=check_name("tenant", name))

    async def delete_tenant(self, name: str) -> None:
        """Revokes its tokens at once, and then removes all its data. It is listed until then."""
        await self._link.call(fleet.DELETE_TENANT, Empty(), tenant=check_name("tenant", name))

    async def identity(self) -> monitoring.Identity:
        """This client's role, and the tenant in which it acts."""
        return await self._link.call(monitoring.GET_IDENTITY, Empty())

    async def audit(
        self,
        action: str | None = None,
        *,
        session: str | None = None,
        by: str | None = None,
        since: date | str | None = None,
        until: date | str | None = None,
        all_tenants: bool = False,
        limit: int | None = None,
    ) -> list[accounts.AuditEntry]:
        """Who deleted, cancelled or changed what, newest first.

        `action` is as `"session.delete"`, `"session"` or `"delete"`. `by` is a token's label or id.
        `since` and `until` are the first and the last day, in UTC.
        """
        scope = _scope(session, by, since, until, all_tenants)
        request = checked(accounts.ListAudit, action=action, **scope)
        found: list[accounts.AuditEntry] = []
        while limit is None or len(found) < limit:
            request.limit = _page_size(limit, len(found))
            page = await self._link.call(accounts.LIST_AUDIT, request)
            found += page.entries
            if page.next is None:
                break
            request.after = page.next
        return found

    async def usage(
        self,
        per: str | Sequence[str] | None = None,
        *,
        session: str | None = None,
        by: str | None = None,
        since: date | str | None = None,
        until: date | str | None = None,
        all_tenants: bool = False,
    ) -> list[accounts.UsageRow]:
        """Device time and stored bytes, chosen as in `audit`.

        `per` is any of `"day"`, `"tenant"`, `"token"` and `"session"`: by default, all four.
        """
        scope = _scope(session, by, since, until, all_tenants)
        request = checked(accounts.ReadUsage, per=listed(per), **scope)
        return (await self._link.call(accounts.GET_USAGE, request)).rows


def _page_size(limit: int | None, found: int) -> int:
    return limits.PAGE_SIZE if limit is None else min(limits.PAGE_SIZE, limit - found)


def _scope(
    session: object, by: object, since: object, until: object, all_tenants: object
) -> dict[str, Any]:
    days = {"since": since, "until": until}
    return {"session": _name(session), "by": by, "all_tenants": all_tenants, **days}


def _job_id(id: object) -> str:
    job_number(str(id))
    return str(id)


def _name(handle_or_name: object) -> object:
    return getattr(handle_or_name, "name", handle_or_name)


def _selection(
    session: object, graph: object, status: object, tags: object, by: object
) -> dict[str, Any]:
    return {
        "session": _name(session),
        "graph": _name(graph),
        "status": status,
        "tags": listed(tags),
        "by": by,
    }
