"""`docker-compose.yml`, with no engine: Compose reads it, and its services run as processes.

Only host names, ports and volumes' paths are mapped. No image is built or pulled.
"""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import graphmill
from tests.services import Service, postgres_programs, require, spare_port, tool, wait_until
from tests.system import toys

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
EXAMPLE = ROOT / ".env.example"
SECRETS = {name: secrets.token_hex(32) for name in re.findall(r"(?m)^(\w+)=", EXAMPLE.read_text())}


def compose(*flags, **variables):
    command = [tool("docker-compose"), "--env-file", EXAMPLE, *flags, "config", "--format", "json"]
    return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)


@pytest.fixture(scope="module")
def services():
    read = compose("--profile", "gpu", **SECRETS)
    assert (read.returncode, read.stderr) == (0, "")
    return json.loads(read.stdout.replace("$$", "$"))["services"]


class Host:
    """Stands in for the engine, and for what each image adds to its service."""

    def __init__(self, services):
        require(shutil.which("redis-server"), "redis-server")
        self.path = f"{Path(sys.executable).parent}:{postgres_programs()}:{os.environ['PATH']}"
        self.services, self.started = services, {}
        self.ports = {port: str(spare_port()) for port in ("5432", "6379", "8470")}
        # Outside pytest's folders, which only their owner may enter.
        self.folder = Path(tempfile.mkdtemp(prefix="graphmill-compose-"))
        self.folder.chmod(0o755)

    def up(self, name):
        if name in self.started:
            return
        for needed, terms in self.services[name].get("depends_on", {}).items():
            assert terms["condition"] == "service_healthy"
            self.up(needed)
        assert not self.is_healthy(name)
        if name == "postgres":
            self._make_database()
        command = self.services[name]["command"]
        if "build" in self.services[name]:
            command = [*json.loads(re.search(r"(?m)^ENTRYPOINT (.*)", DOCKERFILE)[1]), *command]
        command, log = [self._mapped(name, part) for part in command], self.folder / f"{name}.log"
        service = Service(command, log, lambda: self.is_healthy(name), **self._options(name))
        self.started[name] = service
        service.start(wait=False)
        # Its health check starts an interpreter, which is too dear to poll with.
        ready = {"scheduler": "serving", "worker": "ready on"}.get(name, "")
        wait_until(lambda: ready in service.output() or not service.running, f"{name} to start")
        service.wait_ready()

    def is_healthy(self, name):
        kind, *test = self.services[name]["healthcheck"]["test"]
        return self.execute(name, *{"CMD": [], "CMD-SHELL": ["sh", "-c"]}[kind], *test) == 0

    def execute(self, name, *command, **options):
        command = [self._mapped(name, part) for part in command]
        return subprocess.run(command, **self._options(name), **options).returncode

    def down(self):
        for name, service in reversed(self.started.items()):
            if name == "postgres":
                service.stop()
            service.kill()
            print(f"--- {name}\n{service.output()[-4000:]}")
        shutil.rmtree(self.folder)

    def _options(self, name):
        service = self.services[name]
        image = dict(re.findall(r"(?m)^ENV (\w+)=(.*)", DOCKERFILE)) if "build" in service else {}
        variables = image | service["environment"]
        home = self.folder / name
        home.mkdir(exist_ok=True)
        environment = {key: self._mapped(name, value) for key, value in variables.items()}
        options = {"cwd": home, "env": {"PATH": self.path, "HOME": str(home), **environment}}
        if name == "postgres" and os.geteuid() == 0:
            shutil.chown(home, "nobody")
            options["user"] = "nobody"
        return options

    def _mapped(self, name, text):
        text = re.sub(rf"\b({'|'.join(self.services)})(?=:\d)|0\.0\.0\.0", "127.0.0.1", text)
        text = re.sub(rf"\b({'|'.join(self.ports)})\b", lambda port: self.ports[port[0]], text)
        if text.startswith("/"):
            volumes = {v["target"]: v["source"] for v in self.services[name].get("volumes", [])}
            return str(self.folder / name / volumes.get(text, "no-volume"))
        return text

    def _make_database(self):
        """As the image's entry point does, from the same variables."""
        script = """
            echo "$POSTGRES_PASSWORD" > password
            initdb -U "$POSTGRES_USER" --pwfile password -A scram-sha-256 -E UTF8 --no-sync
            echo "unix_socket_directories = ''" >> "$PGDATA/postgresql.conf"
            echo "CREATE DATABASE $POSTGRES_DB" | postgres --single -F postgres
        """
        assert self.execute("postgres", "sh", "-ec", script) == 0


@pytest.fixture
def host(services):
    host = Host(services)
    yield host
    host.down()


@pytest.mark.parametrize("lacking", SECRETS)
def test_no_secret_has_a_default(lacking):
    read = compose(**{name: text for name, text in SECRETS.items() if name != lacking})
    assert read.returncode != 0
    assert lacking in read.stderr


def test_only_the_scheduler_is_published_and_only_on_loopback(services):
    ports = [(name, port) for name, spec in services.items() for port in spec.get("ports", [])]
    assert [(name, port["host_ip"]) for name, port in ports] == [("scheduler", "127.0.0.1")]


def test_the_image_does_not_run_as_root():
    assert int(re.findall(r"(?m)^USER (.*)", DOCKERFILE)[-1]) > 0


def test_the_gpu_worker_is_started_only_by_its_profile_and_is_given_every_gpu(services):
    assert set(services) - set(json.loads(compose(**SECRETS).stdout)["services"]) == {"gpu-worker"}
    gpu, cpu = services["gpu-worker"], services["worker"]
    [wanted] = gpu["deploy"]["resources"]["reservations"]["devices"]
    assert (wanted["count"], wanted["capabilities"]) == (-1, ["gpu"])
    assert (gpu["command"], gpu["environment"]) == (["worker"], cpu["environment"])


@pytest.mark.slow
def test_the_services_become_healthy_run_a_job_and_stop_cleanly(host):
    host.up("worker")
    assert list(host.started) == ["postgres", "redis", "scheduler", "worker"]
    url = f"http://127.0.0.1:{host.ports['8470']}"
    with graphmill.connect(url, SECRETS["GRAPHMILL_TOKEN"]) as client:
        graph = client.session("s").add_graph("g", toys.scale())
        assert toys.values([graph.run(toys.row(21))]) == [42]
    assert not host.is_healthy("gpu-worker")
    assert host.execute("scheduler", "graphmill", "doctor", "--url", "http://scheduler:8470") == 0

    assert list(host.folder.glob("scheduler/blobs/blobs/*/*"))
    assert list(host.folder.glob("worker/cache/blobs/*"))
    assert list(host.folder.glob("postgres/database/PG_VERSION"))
    assert not list(host.folder.glob("*/no-volume"))
    assert [host.started[name].stop() for name in ("worker", "scheduler")] == [0, 0]
    logs = "".join(service.output() for service in host.started.values())
    assert not any(secret in logs for secret in SECRETS.values())
