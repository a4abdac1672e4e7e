"""Workers that speak the whole protocol to a real scheduler, and sleep instead of computing.

They read Celery's messages from their queues in the real Redis, without Celery.
"""

import asyncio
import base64
from dataclasses import dataclass
from typing import NoReturn

import aiohttp
import msgspec
from redis.asyncio import Redis

from benchmarks.simulations.residency import Residency
from graphmill_models.api import protocol, stacks
from graphmill_models.api.basics import Empty
from graphmill_models.api.protocol import Context, ContextKey, Heartbeat, Outcome, Report, Task
from graphmill_models.api.routes import ReplyT, RequestT, Route
from graphmill_models.broker.addresses import queue_name
from graphmill_models.errors import NotFound
from graphmill_models.http import exchanges
from graphmill_models.tensors import Tensor

LOAD_SECONDS = 0.05

_OUTPUTS = {"output": Tensor("float32", (1, 10), bytes(40))}


@dataclass
class Tally:
    jobs: int = 0
    resident: int = 0
    lost: int = 0
    """Leases that the scheduler took back."""


@dataclass(frozen=True)
class Scheduler:
    http: aiohttp.ClientSession

    async def call(
        self, route: Route[RequestT, ReplyT], request: RequestT, **path: object
    ) -> ReplyT:
        method, target, body = exchanges.outgoing(route, request, path)
        async with self.http.request(method, target, data=body) as response:
            reply = await response.read()
        if not response.ok:
            raise exchanges.refusal(response.status, reply)
        return exchanges.reply(route, reply)


class Worker:
    def __init__(self, name: str, scheduler: Scheduler, tally: Tally, job_seconds: float) -> None:
        self._name, self._scheduler, self._tally = name, scheduler, tally
        self._job_seconds = job_seconds
        self._device = asyncio.Lock()
        self._residency = Residency()
        self._contexts: dict[int, Context] = {}
        self._held: set[int] = set()
        self._news = asyncio.Event()
        self.joined = asyncio.Event()

    async def run(self) -> None:
        hello = protocol.Registration(protocol.VERSION, "", self._name, 0, "cpu", "none", "", 2**34)
        welcome = await self._scheduler.call(protocol.REGISTER, hello, worker=self._name)
        queue = welcome.prefix + queue_name(self._name)
        async with (
            Redis.from_url(welcome.broker, socket_timeout=None) as redis,
            asyncio.TaskGroup() as tasks,
        ):
            tasks.create_task(self._beat(welcome.heartbeat_seconds))
            await redis.ping()
            self.joined.set()
            while popped := await redis.brpop([queue]):
                arguments, _, _ = msgspec.json.decode(msgspec.json.decode(popped[1])["body"])
                if arguments:
                    tasks.create_task(self._perform(*arguments))
                else:
                    self._news.set()

    async def _beat(self, seconds: float) -> NoReturn:
        while True:
            self._news.clear()
            contexts = [self._contexts[session] for session in sorted(self._residency.sessions)]
            heartbeat = Heartbeat(list(self._held), contexts)
            await self._scheduler.call(protocol.HEARTBEAT, heartbeat, worker=self._name)
            timer = asyncio.get_running_loop().call_later(seconds, self._news.set)
            await self._news.wait()
            timer.cancel()

    async def _perform(self, number: int, payload: str | None) -> None:
        self._held.add(number)
        try:
            await self._serve(number, payload)
        except NotFound:
            self._tally.lost += 1
        finally:
            self._held.remove(number)

    async def _serve(self, number: int, payload: str | None) -> None:
        path = {"worker": self._name, "task": number}
        if payload is None:
            task = await self._scheduler.call(protocol.GET_TASK, Empty(), **path)
        else:
            task = msgspec.msgpack.decode(base64.b64decode(payload), type=Task)
        task.jobs = stacks.spread(task.jobs)
        async with self._device:
            resident = await self._load(task)
            await asyncio.sleep(seconds := self._job_seconds * len(task.jobs))
        outcomes = [Outcome(job.id, "succeeded", _OUTPUTS) for job in task.jobs]
        report = Report(outcomes, seconds, 0 if resident else LOAD_SECONDS, written=[])
        if (await self._scheduler.call(protocol.REPORT, report, **path)).accepted:
            self._tally.jobs += len(outcomes)
            self._tally.resident += len(outcomes) * resident
        else:
            self._tally.lost += 1

    async def _load(self, task: Task) -> bool:
        """Gives whether the session's variables were already here."""
        key = ContextKey(task.session)
        self._contexts[task.session] = Context(key, task.tenant, task.session_name, None, 2**20)
        if self._residency.use(task.session):
            return True
        path = {"worker": self._name, "task": task.id}
        await self._scheduler.call(protocol.GET_STATE, protocol.ReadState(), **path)
        await asyncio.sleep(LOAD_SECONDS)
        self._news.set()
        return False
