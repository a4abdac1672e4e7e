"""Processes that a test owns, and may kill, freeze and start again on the same port."""

import os
import random
import resource
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import psycopg
import pytest
import redis

from graphmill.launcher.private import redis_program
from graphmill_models.broker.publisher import Publisher
from graphmill_models.errors import Unavailable

PATIENCE = 120
TOOLS = Path(__file__).parent.parent / ".tools" / "bin"


def wait_until(condition, what="the condition", timeout=PATIENCE, pause=0.05):
    """Polls until `condition()` is true, and returns its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what} after {timeout} s"
        time.sleep(pause)
    return value


def require(found, what):
    """Skips the test on a laptop that lacks something. CI must have it."""
    if not found and os.environ.get("CI") == "true":
        pytest.fail(f"{what} is not installed")
    return found or pytest.skip(f"{what} is not installed")


def tool(name):
    """A program that `.ci/run` installs from conda-forge, or else one on PATH."""
    return require(shutil.which(name, path=TOOLS) or shutil.which(name), name)


def status_of(url):
    """The status that a probe gets, or None while nothing answers."""
    parts = urlsplit(url)
    with suppress(OSError), closing(HTTPConnection(parts.netloc, timeout=5)) as connection:
        connection.request("GET", parts.path)
        return connection.getresponse().status
    return None


def spare_port():
    """Below the ephemeral range, so that no outgoing connection takes it during a restart."""
    for port in random.SystemRandom().sample(range(12000, 32000, 2), 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


def family(pid):
    """A process and all its descendants, parents first."""
    try:
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def clean_environment(**settings):
    """This environment without a developer's own settings, and with these as `GRAPHMILL_*`."""
    kept = {name: text for name, text in os.environ.items() if not name.startswith("GRAPHMILL_")}
    given = {name: value for name, value in settings.items() if value is not None}
    return kept | {f"GRAPHMILL_{name.upper()}": str(value) for name, value in given.items()}


class Service:
    """Signals go to the whole family of processes, as if to a box of their own."""

    def __init__(self, command, log, ready=lambda: True, **options):
        self.command, self.log, self.ready = [str(part) for part in command], log, ready
        self.options = options
        self.process = None

    @property
    def pid(self):
        return self.process.pid

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    def output(self):
        return self.log.read_text(errors="replace")

    def start(self, wait=True):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **self.options
            )
        return self.wait_ready() if wait else self

    def wait_ready(self):
        wait_until(lambda: not self.running or self.ready(), f"{self.log.stem} to start")
        assert self.running, f"{self.log.stem} exited:\n{self.output()}"
        return self

    @contextmanager
    def files_limited(self, nbytes):
        """As on a full disk, for any file that would grow past this. A restart ends it."""
        process, usual = self.process, resource.getrlimit(resource.RLIMIT_FSIZE)

        def limit(size):
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (size, usual[1]))

        limit(nbytes)
        try:
            yield
        finally:
            limit(usual[0])

    def wait(self):
        return self.process.wait(PATIENCE)

    def stop(self):
        """Asks politely, and gives the exit status."""
        self.process.terminate()
        return self.wait()

    def kill(self):
        # Frozen first, so that none of them can report or replace another.
        self.freeze()
        victims = self._signal(signal.SIGKILL)
        if victims:
            self.wait()
            wait_until(lambda: not any(map(alive, victims)), f"{self.log.stem} to die")

    def restart(self, wait=True):
        self.kill()
        return self.start(wait)

    def freeze(self):
        self._signal(signal.SIGSTOP)

    def thaw(self):
        self._signal(signal.SIGCONT)

    def _signal(self, number):
        members = family(self.pid) if self.running else []
        for member in members:
            with suppress(psutil.NoSuchProcess):
                member.send_signal(number)
        return members


class Redis(Service):
    def __init__(self, folder):
        self.port = spare_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        program = require(redis_program(), "redis-server")
        command = [program, "--bind", "127.0.0.1", "--port", self.port, "--save", ""]
        super().__init__(command, folder / "redis.log", self._answers, cwd=folder)

    def connect(self):
        return redis.Redis.from_url(self.url)

    def wipe(self):
        with self.connect() as connection:
            connection.flushall()

    def _answers(self):
        with suppress(Unavailable), closing(Publisher(self.url, "")) as publisher:
            publisher.ping()
            return True
        return False


def postgres_programs():
    on_path = [Path(found).resolve() for found in [shutil.which("initdb")] if found]
    found = on_path or sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    return require(found, "PostgreSQL")[-1].parent


class Postgres(Service):
    """Its files are outside pytest's folders, which only their owner may enter."""

    def __init__(self, syncs=False):
        initdb = postgres_programs() / "initdb"
        self.folder, self.port = Path(tempfile.mkdtemp(prefix="graphmill-pg-")), spare_port()
        options = {"cwd": self.folder}
        if os.geteuid() == 0:
            options["user"] = "nobody"
            shutil.chown(self.folder, "nobody")
        setup = [initdb, "-D", "data", "-U", "graphmill", "-A", "trust", "-E", "UTF8", "--no-sync"]
        subprocess.run([*setup, "--no-locale"], check=True, stdout=subprocess.DEVNULL, **options)
        # With -F it survives its own death but not the machine's, which no test causes.
        command = [initdb.with_name("postgres"), "-D", "data", "-k", "", *([] if syncs else ["-F"])]
        command += ["-h", "127.0.0.1", "-p", self.port]
        super().__init__(command, self.folder / "postgres.log", self._answers, **options)

    def url(self, database):
        return f"postgresql://graphmill@127.0.0.1:{self.port}/{database}"

    def create_database(self, like="template1"):
        """The URL of a new database: empty, or a copy of the one at the URL `like`."""
        name = f"test_{uuid.uuid4().hex}"
        self.execute(f"CREATE DATABASE {name} TEMPLATE {like.rpartition('/')[2]}")
        return self.url(name)

    def drop_database(self, url):
        self.execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def execute(self, statement):
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(statement)

    def remove(self):
        if self.running:
            self.thaw()
            self.process.send_signal(signal.SIGQUIT)
            self.wait()
        shutil.rmtree(self.folder)

    def _answers(self):
        with suppress(psycopg.OperationalError):
            self.execute("SELECT 1")
            return True
        return False


class PgBouncer(Service):
    def __init__(self, postgres, **settings):
        found = shutil.which("pgbouncer") or shutil.which("/usr/sbin/pgbouncer")
        program = require(found, "PgBouncer")
        self.port = spare_port()
        settings |= {"listen_addr": "127.0.0.1", "listen_port": self.port, "unix_socket_dir": ""}
        server = f"* = host=127.0.0.1 port={postgres.port} user=graphmill"
        lines = ["[databases]", server, "[pgbouncer]", "auth_type = any"]
        lines += [f"{name} = {value}" for name, value in settings.items()]
        config = postgres.folder / f"pgbouncer-{self.port}.ini"
        config.write_text("\n".join(lines))
        log = config.with_suffix(".log")
        super().__init__([program, config], log, self._answers, **postgres.options)

    def url(self, database):
        return f"postgresql://graphmill@127.0.0.1:{self.port}/{database}"

    def _answers(self):
        return "process up" in self.output()
