"""A fleet of real processes that one test, or one module, may do anything to.

scheduler, worker = fleet.start_scheduler(), fleet.start_worker()
job = fleet.client.session("s").add_graph(...).submit(...)
fleet.kill_worker_process()      # its supervisor reports the death, and starts another
worker.kill()                    # the whole box vanishes
scheduler.restart()
fleet.redis.wipe()
"""

import os
import signal
import sys
from contextlib import closing, suppress
from functools import cached_property

import graphmill
from graphmill_models.api.basics import Empty
from graphmill_models.api.fleet import LIST_WORKERS
from graphmill_models.errors import Unauthorized, Unavailable
from graphmill_models.http.transport import Transport
from tests.services import Redis, Service, clean_environment, family, spare_port, wait_until

__all__ = ["BAD_INDEX", "DEVICE", "GRAPHMILL", "Fleet", "wait_until"]

DEVICE = os.environ.get("GRAPHMILL_TEST_DEVICE", "cpu")
BAD_INDEX = "out of range" if DEVICE == "cpu" else "device-side assert"
"""What a job's error says of an index that is out of range."""
GRAPHMILL = [os.path.join(os.path.dirname(sys.executable), "graphmill")]
SHORT_LEASES = {"heartbeat_seconds": 0.25, "lease_seconds": 4}


class Fleet:
    """Settings are named as in `graphmill_models.settings`, and these are the schedulers'.

    Without a `broker` it starts a Redis of its own. No worker shares a folder with a scheduler.
    """

    def __init__(self, folder, **settings):
        self.folder, self.home, self.port = folder, folder / "home", spare_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.token = settings.get("token")
        self.services = []
        self.settings = {"home": self.home, **SHORT_LEASES, **settings}
        if "broker" not in settings:
            self.redis = self.adopt(Redis(folder)).start()
            self.settings["broker"] = self.redis.url

    @cached_property
    def client(self):
        return graphmill.connect(self.url, self.token)

    def start_scheduler(self, wait=True, variables=None, **settings):
        """The first serves `fleet.url`. Each has a `.url`, which a restart keeps."""
        first = not any(service.log.name.startswith("scheduler") for service in self.services)
        settings = {"port": self.port if first else spare_port(), **self.settings, **settings}
        url = f"{'https' if settings.get('tls_cert') else 'http'}://127.0.0.1:{settings['port']}"
        service = self._module(
            "scheduler", settings, variables, lambda: self._listing(url) is not None
        )
        service.url = url
        return service.start(wait)

    def start_worker(self, devices=DEVICE, wait=True, variables=None, **settings):
        """A supervisor, with one worker process for each of `devices`, as in `"cpu,cpu"`."""
        cache = self.folder / f"cache-{len(self.services)}"
        settings = {"url": self.url, "token": self.token, "cache": cache, **settings}

        def joined():
            return len(self.workers(service, settings["url"])) == len(devices.split(","))

        service = self._module("worker", {"devices": devices, **settings}, variables, joined)
        return service.start(wait)

    def workers(self, service=None, url=None):
        """The workers that the scheduler lists: all, or the live processes of one supervisor."""
        listed = self._listing(url or self.url) or []
        if service is None or not listed:
            return listed
        pids = {process.pid for process in family(service.pid)}
        return [worker for worker in listed if worker.pid in pids]

    def is_serving(self):
        return self._listing(self.url) is not None

    def kill_worker_process(self, worker_id=None, number=signal.SIGKILL):
        """Signals one worker's process, by default the first, and gives its record."""
        ours = [worker for service in self.services for worker in self.workers(service)]
        worker = next(worker for worker in ours if worker_id in (None, worker.id))
        os.kill(worker.pid, number)
        return worker

    def adopt(self, service):
        """Has the service ended with the fleet."""
        self.services.append(service)
        return service

    def close(self):
        if "client" in vars(self):
            self.client.close()
        for service in reversed(self.services):
            service.kill()
        for service in self.services:
            if service.log.exists():
                # Pytest shows this if the test failed.
                print(f"--- {service.log.name}\n{service.output()[-6000:]}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _module(self, name, settings, variables, ready):
        command = [sys.executable, "-P", "-m", f"graphmill_{name}"]
        log = self.folder / f"{name}-{len(self.services)}.log"
        environment = clean_environment(**settings) | (variables or {})
        return self.adopt(Service(command, log, ready, env=environment))

    def _listing(self, url):
        with closing(Transport(url, self.token, 0, timeout=2)) as transport, suppress(Unavailable):
            try:
                return transport.call(LIST_WORKERS, Empty()).workers
            except Unauthorized:
                return []
        return None
