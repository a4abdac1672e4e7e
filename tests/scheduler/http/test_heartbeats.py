"""Heartbeats share a read, and neither a tenant nor another worker can spoil it."""

import asyncio
import threading
from contextlib import closing

from graphmill_models.api.protocol import Heartbeat
from graphmill_scheduler.db.database import Database
from graphmill_scheduler.fleet.heartbeats import Heard
from graphmill_scheduler.pipeline.commits import READERS, Commits
from graphmill_scheduler.pipeline.pulses import Pulses
from tests.scheduler.store.stage import Stage
from tests.services import PATIENCE


def test_a_heartbeat_is_answered_while_every_reader_is_busy(tmp_path):
    async def beat(database):
        worker, done = Stage(database).join(), threading.Event()
        with closing(Commits(database, lambda effects: None)) as commits:
            reads = [commits.read(lambda tx: done.wait(PATIENCE)) for _ in range(READERS)]
            await Pulses(commits, 1.0).answer_if_quiet(Heard(worker, None, Heartbeat([], [])))
            done.set()
            return await asyncio.gather(*reads)

    with closing(Database(f"sqlite:///{tmp_path}/graphmill.db")) as database:
        assert asyncio.run(beat(database)) == [True] * READERS


def test_a_heartbeat_that_cannot_be_stored_is_refused(owner):
    [worker] = owner.ok("GET", "/v1/workers")["workers"]
    beat = {"tasks": [], "contexts": [], "counters": {"batches": 2**70}}
    reply = owner.send("POST", f"/v1/workers/{worker['id']}/heartbeat", beat)
    assert (reply.status, "out of range" in reply.json["error"]) == (400, True)
