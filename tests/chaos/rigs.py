"""The processes of a chaos run: PostgreSQL, Redis, two schedulers, and a box for each worker."""

import secrets
from contextlib import closing
from functools import partial
from typing import NamedTuple
from urllib.parse import urlsplit

from tests.chaos.neighbours import BUDGET
from tests.cluster import Fleet, wait_until
from tests.relays import Relay
from tests.services import Postgres, Service
from tests.system import gated

LEASE_SECONDS = 3.0
TOKEN = secrets.token_hex()
SETTINGS = {"heartbeat_seconds": 0.5, "lease_seconds": LEASE_SECONDS, "checkpoint_seconds": 20}


class Box(NamedTuple):
    """A supervisor with one worker, and its own way to the schedulers."""

    supervisor: Service
    relay: Relay

    def wait_ready(self):
        """Asks seldom, since a start takes seconds and the cores are busy."""
        wait_until(self.supervisor.ready, f"{self.supervisor.log.stem} to join", pause=0.5)


class Rig:
    def __init__(self, stack, folder, workers, scheduler_command=None):
        """Everything ends with `stack`."""
        self.postgres = Postgres()
        stack.callback(self.postgres.remove)
        database = self.postgres.start().create_database()
        self.fleet = stack.enter_context(Fleet(folder, database=database, token=TOKEN, **SETTINGS))
        self.schedulers = [self._scheduler(scheduler_command) for _ in range(2)]
        ports = [urlsplit(scheduler.url).port for scheduler in self.schedulers]
        front, *relays = [stack.enter_context(closing(Relay(*ports))) for _ in range(workers + 1)]
        self.url = front.url
        (gates := folder / "gates").mkdir()
        self.gates = gates
        start = partial(self.fleet.start_worker, "cpu", False, gated.environment(gates))
        self.boxes = [Box(start(url=relay.url, memory=BUDGET), relay) for relay in relays]

    def wait_ready(self):
        for part in (*self.schedulers, *self.boxes):
            part.wait_ready()

    def _scheduler(self, command):
        scheduler = self.fleet.start_scheduler(wait=False)
        if command:
            scheduler.command = command
            scheduler.restart(wait=False)
        return scheduler
