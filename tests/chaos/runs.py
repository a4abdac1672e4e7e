"""One chaos run: lets the jobs in share by share, and strikes while each share is under way."""

import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

import graphmill
from tests.chaos import rot
from tests.chaos.clients import MIX, Pace
from tests.chaos.faults import KINDS
from tests.chaos.ledgers import Ending, Ledger
from tests.chaos.neighbours import Neighbour
from tests.chaos.rigs import TOKEN, Rig
from tests.services import PATIENCE, wait_until

_OVERLAP_SECONDS = 1.5
"""If jobs are held up this long by earlier faults, the next strikes on top of them."""
_LAST_SESSION = "last"


class Strike(NamedTuple):
    kind: str
    at: float
    unended: int
    """Jobs that had been let in, and were not yet in the feed."""


class Run:
    def __init__(self, seed, jobs, faults, on_strike=lambda strike: None, overlap=True):
        self._seed, self._jobs, self._faults, self._on_strike = seed, jobs, faults, on_strike
        self._overlap, self._pace = overlap, Pace()
        self.ledger = Ledger()
        self.strikes = []

    def perform(self, folder, workers=3, scheduler_command=None):
        with ExitStack() as stack:
            rig = Rig(stack, folder, workers, scheduler_command)
            rig.wait_ready()
            client = stack.enter_context(graphmill.connect(rig.url, TOKEN))
            follower = self._spawn(_follow, client, self.ledger.feed)
            users = [self._spawn(user.run, self._pace) for user in self._users(client)]
            store = rot.Store(rig.fleet.home / "blobs", client, self.ledger.rounds)
            neighbour = Neighbour(client, rig.schedulers, rig.gates)
            stack.callback(neighbour.client.close)
            try:
                self._strike_all(rig, store, neighbour)
                self._pace.allow(1)
                for user in users:
                    self._wait_while_jobs_end(lambda user=user: not user.is_alive())
                client.session(_LAST_SESSION).submit_op("neg", np.ones(1)).wait(PATIENCE)
                follower.join(PATIENCE)
                self._spawn(_follow, client, self.ledger.final_feed).join(PATIENCE)
            except (AssertionError, TimeoutError, graphmill.Error):
                self.ledger.errors.append(traceback.format_exc())
        return self

    def _users(self, client):
        for number, (name, (kind, share)) in enumerate(MIX.items()):
            rng = np.random.default_rng([self._seed, number])
            session = client.session(name, checkpoint_every=100)
            user = kind(session, rng, max(1, round(share * self._jobs)))
            self.ledger.accounts[name] = user.account
            yield user

    def _strike_all(self, rig, store, neighbour):
        """No part suffers two faults at once."""
        parts = {"box": rig.boxes, "scheduler": rig.schedulers, "neighbour": [neighbour]}
        parts |= {"postgres": [rig.postgres], "redis": [rig.fleet.redis], "store": [store]}
        feed, began, suffering = self.ledger.feed, time.monotonic(), {}
        share = self._jobs / max(len(self._faults), 1)
        with ThreadPoolExecutor(sum(map(len, parts.values()))) as strikers:
            for number, fault in enumerate(self._faults):
                if not self._overlap:
                    wait(suffering.values())
                kind = KINDS[fault.kind]
                victim = _victim(parts[kind.part], fault.choice, suffering)
                self._wait_for_endings((number - 2) * share)
                due, until = len(feed) + fault.moment * share, time.monotonic() + _OVERLAP_SECONDS
                self._pace.allow((number + 1) / len(self._faults))
                while len(feed) < due and time.monotonic() < until:
                    time.sleep(0.005)
                suffering[victim] = strikers.submit(kind.strike, victim, fault.seconds)
                unended = round((number + 1) * share) - len(feed)
                self.strikes.append(Strike(fault.kind, time.monotonic() - began, unended))
                self._on_strike(self.strikes[-1])
            for recovery in suffering.values():
                recovery.result()

    def _wait_for_endings(self, count):
        self._wait_while_jobs_end(lambda: len(self.ledger.feed) >= count)

    def _wait_while_jobs_end(self, condition):
        feed = self.ledger.feed
        while not condition():
            assert not self.ledger.errors, "a client has given up"
            seen = len(feed)
            wait_until(lambda seen=seen: condition() or len(feed) > seen, "a job to end")

    def _spawn(self, work, *args):
        def guarded():
            try:
                work(*args)
            except Exception:
                self.ledger.errors.append(traceback.format_exc())

        thread = threading.Thread(target=guarded, daemon=True)
        thread.start()
        return thread


def _victim(candidates, choice, suffering):
    """Waits until one of them has recovered from its last fault."""

    def sound():
        return [part for part in candidates if part not in suffering or suffering[part].done()]

    chosen = wait_until(sound, "a recovery")
    victim = chosen[choice % len(chosen)]
    if victim in suffering:
        suffering[victim].result()
    return victim


def _follow(client, feed):
    for job in client.finished():
        info = job.snapshot
        if info.session == _LAST_SESSION:
            return
        if info.kind == "run" and not info.session.startswith(rot.SESSIONS):
            feed.append(Ending(info.id, info.session, str(info.status), info.attempts))
