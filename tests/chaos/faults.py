"""What can be done to a rig. Each fault returns once its victim is back."""

import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.chaos import neighbours, rot
from tests.chaos.rigs import LEASE_SECONDS
from tests.services import alive, family, wait_until


class Fault(NamedTuple):
    kind: str
    seconds: float
    """How long a freeze or a partition lasts. A third of them outlast a lease."""
    moment: float
    """The share of its jobs that have ended when it strikes."""
    choice: int
    """Which of several schedulers or boxes."""


class Kind(NamedTuple):
    part: str
    strike: Callable
    weight: int


def kill(service, seconds):
    service.kill()
    time.sleep(seconds / 4)
    _revive(service)


def restart(service, _):
    service.stop()
    _revive(service)


def _revive(service):
    """As a service manager would: a scheduler exits if the database is away when it starts."""

    def serving():
        if not service.running:
            service.start(wait=False)
        return service.ready()

    wait_until(serving, f"{service.log.stem} to start", pause=0.1)


def freeze(service, seconds):
    service.freeze()
    time.sleep(seconds)
    service.thaw()


def wipe(redis, _):
    redis.wipe()


def signal_worker(number):
    def strike(box, _):
        workers = family(box.supervisor.pid)[2:3]  # After the supervisor and the template.
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                worker.send_signal(number)
        wait_until(lambda: not any(map(alive, workers)), "a worker to end")
        box.wait_ready()

    return strike


def kill_supervisor(box, _):
    processes = family(box.supervisor.pid)
    box.supervisor.process.kill()
    wait_until(lambda: not any(map(alive, processes)), "a worker to follow its supervisor")
    kill_box(box, _)


def freeze_supervisor(box, seconds):
    box.supervisor.process.send_signal(signal.SIGSTOP)
    time.sleep(seconds)
    box.supervisor.thaw()


def kill_box(box, _):
    box.supervisor.restart(wait=False)
    box.wait_ready()


def freeze_box(box, seconds):
    freeze(box.supervisor, seconds)
    box.wait_ready()


def cut_off(box, seconds):
    """It still gets tasks from the broker, and its reports arrive late."""
    with box.relay.partition():
        time.sleep(seconds)
    box.wait_ready()


def rot_cache(box, _):
    cache = Path(box.supervisor.options["env"]["GRAPHMILL_CACHE"])
    for path in cache.glob("blobs/*.*"):
        rot.flip_a_bit(path)


def disturb(way):
    def strike(neighbour, _):
        with neighbour.prepared(way) as harm:
            harm()

    return strike


# A worker's start is the dearest thing in a run, so the faults that force one are the fewer.
KINDS = {
    "kill a worker": Kind("box", signal_worker(signal.SIGKILL), 4),
    "terminate a worker": Kind("box", signal_worker(signal.SIGTERM), 1),
    "kill a supervisor": Kind("box", kill_supervisor, 1),
    "freeze a supervisor": Kind("box", freeze_supervisor, 2),
    "kill a box": Kind("box", kill_box, 1),
    "freeze a box": Kind("box", freeze_box, 5),
    "cut a box off": Kind("box", cut_off, 5),
    "kill a scheduler": Kind("scheduler", kill, 4),
    "restart a scheduler": Kind("scheduler", restart, 1),
    "freeze a scheduler": Kind("scheduler", freeze, 4),
    "kill PostgreSQL": Kind("postgres", kill, 4),
    "freeze PostgreSQL": Kind("postgres", freeze, 4),
    "kill Redis": Kind("redis", kill, 4),
    "freeze Redis": Kind("redis", freeze, 4),
    "wipe Redis": Kind("redis", wipe, 6),
    "rot a cache": Kind("box", rot_cache, 2),
    "rot stored blobs": Kind("store", rot.Store.rot, 2),
    **{way: Kind("neighbour", disturb(way), 1) for way in neighbours.WAYS},
}


def plan(rng, count):
    """Every kind once, and then each by its weight, so that even a short run has them all."""
    kinds = list(KINDS)
    repeats = [name for name, kind in KINDS.items() for _ in range(kind.weight - 1)]
    deck = []
    while len(deck) < count:
        deck += [*rng.permutation(kinds), *rng.permutation(repeats)]
    return [_draw(rng, str(kind)) for kind in rng.permutation(deck[:count])]


def _draw(rng, kind):
    leases = rng.uniform(1.2, 2.0) if rng.random() < 1 / 3 else rng.uniform(0.1, 0.6)
    return Fault(kind, leases * LEASE_SECONDS, rng.uniform(0.05, 0.6), int(rng.integers(6)))
