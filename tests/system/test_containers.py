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
from tests.services import (
    PATIENCE,
    Service,
    postgres_programs,
    require,
    spare_port,
    tool,
    wait_until,
)
from tests.system import drains, gated, image, toys

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / ".env.example"
SECRETS = {name: secrets.token_hex(32) for name in re.findall(r"(?m)^(\w+)=$", EXAMPLE.read_text())}


def compose(*flags, env_file=EXAMPLE, **variables):
    command = [tool("docker-compose"), "--env-file", env_file, *flags, "config", "--format", "json"]
    return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)


@pytest.fixture(scope="module")
def services():
    read = compose("--profile", "*", **SECRETS)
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
        self.plugins = gated.environment(self.folder)

    def up(self, name):
        if name in self.started:
            return
        self._start_needed(name)
        assert not self.is_healthy(name)
        if name == "postgres":
            self._make_database()
        command = self.services[name]["command"]
        if "build" in self.services[name]:
            command = [*image.ENTRYPOINT, *command]
        command, log = [self._mapped(name, part) for part in command], self.folder / f"{name}.log"
        service = Service(command, log, lambda: self.is_healthy(name), **self._options(name))
        self.started[name] = service
        service.start(wait=False)
        # Its health check starts an interpreter, which is too dear to poll with.
        ready = {"scheduler": "serving", "worker": "ready on"}.get(name, "")
        wait_until(lambda: ready in service.output() or not service.running, f"{name} to start")
        service.wait_ready()

    def run(self, name, *arguments):
        """As `docker compose run`. It gives the exit status."""
        self._start_needed(name)
        return self.execute(name, *self.services[name]["entrypoint"], *arguments)

    def is_healthy(self, name):
        kind, *test = self.services[name]["healthcheck"]["test"]
        return self.execute(name, *{"CMD": [], "CMD-SHELL": ["sh", "-c"]}[kind], *test) == 0

    def execute(self, name, *command, **options):
        command = [self._mapped(name, part) for part in command]
        return subprocess.run(command, **self._options(name), **options).returncode

    def down(self, *volumes):
        """Removes the containers, and these volumes."""
        for name, service in reversed(self.started.items()):
            if name == "postgres":
                service.stop()
            service.kill()
            print(f"--- {name}\n{service.output()[-4000:]}")
        self.started = {}
        for volume in volumes:
            shutil.rmtree(self.folder / "volumes" / volume)

    def _start_needed(self, name):
        for needed, terms in self.services[name].get("depends_on", {}).items():
            assert terms["condition"] == "service_healthy"
            self.up(needed)

    def _options(self, name):
        service = self.services[name]
        variables = (image.VARIABLES if "build" in service else {}) | service["environment"]
        home = self.folder / name
        home.mkdir(exist_ok=True)
        environment = {key: self._mapped(name, value) for key, value in variables.items()}
        environment |= {"PATH": self.path, "HOME": str(home), **self.plugins}
        options = {"cwd": home, "env": environment}
        if name == "postgres" and os.geteuid() == 0:
            for folder in (home, environment["PGDATA"]):
                shutil.chown(folder, "nobody")
            options["user"] = "nobody"
        return options

    def _mapped(self, name, text):
        text = re.sub(rf"\b({'|'.join(self.services)})(?=:\d)|0\.0\.0\.0", "127.0.0.1", text)
        text = re.sub(rf"\b({'|'.join(self.ports)})\b", lambda port: self.ports[port[0]], text)
        volumes = self.services[name].get("volumes", [])
        mounts = {volume["target"]: self._volume(volume["source"]) for volume in volumes}
        if os.geteuid() != 0:
            text = text.replace(f"chown -R {image.USER}", f"chown -R {os.geteuid()}")
        return re.sub(r"(?<!\S)/\S+", lambda path: image.mounted(path[0], mounts), text)

    def _volume(self, source):
        if source == str(ROOT / "deploy"):
            return Path(source)
        (folder := self.folder / "volumes" / Path(source).name).mkdir(parents=True, exist_ok=True)
        return folder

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
    shutil.rmtree(host.folder)


@pytest.mark.parametrize("lacking", SECRETS)
def test_no_secret_has_a_default(lacking):
    read = compose(**{name: text for name, text in SECRETS.items() if name != lacking})
    assert read.returncode != 0
    assert lacking in read.stderr


def test_only_the_scheduler_is_published_and_only_on_loopback(services):
    ports = [(name, port) for name, spec in services.items() for port in spec.get("ports", [])]
    assert [(name, port["host_ip"]) for name, port in ports] == [("scheduler", "127.0.0.1")]


def test_the_image_does_not_run_as_root():
    assert image.USER > 0


def test_an_earlier_releases_env_file_is_told_what_to_add(tmp_path):
    env_file = tmp_path / ".env"
    env_file.write_text("GRAPHMILL_TOKEN=a\nPOSTGRES_PASSWORD=b\nREDIS_PASSWORD=c\n")
    added = {"GRAPHMILL_WORKER_TOKEN": "d", "COMPOSE_PROFILES": "cpu"}
    for lacking in added:
        given = {name: text for name, text in added.items() if name != lacking}
        read = compose(env_file=env_file, **given)
        assert read.returncode != 0
        assert re.search(f"{lacking}.* .env.*docs/deployment.md", read.stderr)
    assert compose(env_file=env_file, **added).returncode == 0


@pytest.mark.parametrize(
    ("flags", "variables", "workers"),
    [
        ([], {}, {"worker"}),
        (["--profile", "gpu"], {}, {"gpu-worker"}),
        ([], {"COMPOSE_PROFILES": "gpu"}, {"gpu-worker"}),
        ([], {"COMPOSE_PROFILES": "cpu,gpu"}, {"worker", "gpu-worker"}),
    ],
)
def test_a_profile_starts_its_own_workers_alone(flags, variables, workers):
    started = json.loads(compose(*flags, **SECRETS, **variables).stdout)["services"]
    assert set(started) == {"postgres", "redis", "scheduler", *workers}


def test_only_the_scheduler_is_given_the_operators_token(services):
    holders = [name for name, spec in services.items() if SECRETS["GRAPHMILL_TOKEN"] in str(spec)]
    assert holders == ["scheduler"]


def test_the_gpu_worker_is_given_every_gpu_and_fails_without_one(host, capfd):
    gpu, cpu = host.services["gpu-worker"], host.services["worker"]
    [wanted] = gpu["deploy"]["resources"]["reservations"]["devices"]
    assert (wanted["count"], wanted["capabilities"]) == (-1, ["gpu"])
    assert (gpu["environment"], gpu["healthcheck"]) == (cpu["environment"], cpu["healthcheck"])
    command = ["env", "CUDA_VISIBLE_DEVICES=", *image.ENTRYPOINT, *gpu["command"]]
    assert host.execute("gpu-worker", *command, timeout=PATIENCE) == 1
    assert "there is no device cuda:0" in capfd.readouterr().err


@pytest.mark.slow
def test_the_services_run_a_job_drain_and_are_restored_from_a_backup(host):
    host.up("worker")
    assert list(host.started) == ["postgres", "redis", "scheduler", "worker"]
    url, token = f"http://127.0.0.1:{host.ports['8470']}", SECRETS["GRAPHMILL_TOKEN"]
    volumes, worker = host.folder / "volumes", host.started["worker"]
    with graphmill.connect(url, token) as client:
        drains.check_is_no_operator(client.workers()[0], url, token)
        graph = client.session("s").add_graph("g", toys.scale())
        assert toys.values([graph.run(toys.row(21))]) == [42]
        assert host.execute("scheduler", "graphmill", "doctor", "--url", url) == 0
        assert list(volumes.glob("cache/blobs/*"))
        assert list(volumes.glob("database/PG_VERSION"))

        with drains.checked(client, host.folder) as drain:
            worker.process.terminate()
            drain.wait_for_start()
            assert not host.is_healthy("worker")
        assert worker.wait() == 0

        assert host.run("backup") == 0
        [backup] = volumes.glob("backups/2*")
        assert host.run("restore", "--check", f"/backups/{backup.name}") == 0
        assert host.started["scheduler"].stop() == 0
        logs = "".join(service.output() for service in host.started.values())
        assert not any(secret in logs for secret in SECRETS.values())

        host.down("database", "blobs")
        assert host.run("restore", f"/backups/{backup.name}") == 0
        owners = {path.stat().st_uid for path in volumes.glob("blobs/**/*")}
        assert owners == {os.geteuid() or image.USER}
        host.up("scheduler")
        drain.check_saved()
