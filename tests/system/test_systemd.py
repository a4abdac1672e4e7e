"""`deploy/systemd`, with no service manager: its tools read it, and its units run as processes.

Only paths are mapped. No user is changed, and nothing is sandboxed.
"""

import os
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

import graphmill
from graphmill_models.settings import DEFAULT_URL, WorkerSettings
from tests.cluster import Fleet
from tests.services import Service, alive, family, require, status_of, wait_until
from tests.system import drains, gated
from tests.system.namespaces import loopback_alone

ROOT = Path(__file__).parents[2]
UNITS = ROOT / "deploy/systemd"


def program(name):
    return require(shutil.which(name), "systemd")


def installed(text, folder):
    """With the manual's paths as they are here."""
    text = text.replace("/opt/graphmill/.venv/bin", str(Path(sys.executable).parent))
    text = text.replace("/opt/graphmill", str(ROOT))
    return re.sub(r"(?=/etc/graphmill|/var/(lib|cache)/)", str(folder), text)


def read(text):
    """Each key's values, of a unit or of an environment file."""
    found = defaultdict(list)
    for key, value in re.findall(r"(?m)^(\w+)=(.*)", text):
        found[key].append(value)
    return found


class Unit(Service):
    """Stands in for systemd. `filled` is what an operator writes in its environment file."""

    def __init__(self, name, folder, **filled):
        self.keys = read(installed((UNITS / f"graphmill-{name}.service").read_text(), folder))
        [file] = map(Path, self.keys["EnvironmentFile"])
        example = (UNITS / file.name).read_text()
        assert all(re.search(f"(?m)^#?{key}=", example) for key in filled)
        variables = read("\n".join([*self.keys["Environment"], example]))
        self.variables = {key: values[-1] for key, values in variables.items()} | filled
        self.writable = [
            folder / parent / name
            for key, parent in (("StateDirectory", "var/lib"), ("CacheDirectory", "var/cache"))
            for name in " ".join(self.keys[key]).split()
        ]
        for path in self.writable:
            path.mkdir(parents=True, exist_ok=True)
        [command] = self.keys["ExecStart"]
        environment = {"PATH": os.environ["PATH"], "HOME": "/dev/null", **self.variables}
        super().__init__(command.split(), folder / f"{name}.log", cwd="/", env=environment)

    def ask_to_stop(self):
        assert self.keys["KillMode"] == ["mixed"]
        assert not self.keys["ExecStop"] + self.keys["KillSignal"]
        self.process.terminate()


@pytest.fixture
def units(tmp_path):
    made, plugins = [], gated.environment(tmp_path)

    def unit(name, hidden=None, **filled):
        """An empty folder covers `hidden`, as if it were another user's."""
        made.append(unit := Unit(name, tmp_path, **filled))
        unit.options["env"] |= plugins
        if hidden:
            cover = 'mount -t tmpfs empty "$0" && exec "$@"'
            unit.command = ["unshare", "--mount", "sh", "-c", cover, hidden, *unit.command]
        return unit.start(wait=False)

    yield unit
    for each in made:
        each.kill()
        print(f"--- {each.log.name}\n{each.output()[-4000:]}")


def test_systemd_finds_no_fault_in_the_units(tmp_path):
    files = [*UNITS.glob("*.service"), *UNITS.glob("*.timer")]
    for file in files:
        (tmp_path / file.name).write_text(installed(file.read_text(), tmp_path))
    verify = [program("systemd-analyze"), "verify", *(tmp_path / file.name for file in files)]
    done = subprocess.run(verify, capture_output=True, text=True)
    # An unknown key is only a warning, and other units of this box may earn some too.
    complaints = [line for line in done.stderr.splitlines() if "graphmill-" in line]
    assert (len(files), done.returncode, complaints) == (4, 0, [])


def test_each_units_user_is_made_and_workers_have_their_own(tmp_path):
    (tmp_path / "etc").mkdir()
    file = UNITS / "graphmill.sysusers"
    make = [program("systemd-sysusers"), "--root", tmp_path, "--dry-run", file]
    made = subprocess.run(make, capture_output=True, text=True, check=True).stderr
    users = {file.stem: read(file.read_text())["User"][0] for file in UNITS.glob("*.service")}
    assert set(re.findall(r"Creating user '?([\w-]+)", made)) == set(users.values())
    assert users["graphmill-worker"] != users["graphmill-scheduler"] == users["graphmill-backup"]


def test_a_worker_has_the_time_and_the_scheduler_that_a_drain_needs(tmp_path):
    unit = Unit("worker", tmp_path)
    drain_seconds = WorkerSettings.from_environment(unit.variables).drain_seconds
    assert int(unit.keys["TimeoutStopSec"][0]) >= drain_seconds + 10
    assert "graphmill-scheduler.service" in unit.keys["After"][0].split()


def test_a_bad_setting_is_not_tried_again(units):
    unit = units("scheduler", GRAPHMILL_TOKEN="same", GRAPHMILL_WORKER_TOKEN="same")
    assert [str(unit.wait())] == unit.keys["RestartPreventExitStatus"]
    assert "must differ" in unit.output()


@pytest.mark.slow
def test_a_worker_with_a_refused_token_or_an_unfit_gpu_is_not_tried_again(units, tmp_path):
    with Fleet(tmp_path, token="the-operators-token") as fleet:
        fleet.start_scheduler()
        for device, reason in (("cpu", "refused this worker"), ("cuda:999", "cannot use the GPU")):
            settings = {"GRAPHMILL_TOKEN": "wrong", "GRAPHMILL_DEVICES": device}
            unit = units("worker", GRAPHMILL_URL=fleet.url, **settings)
            assert str(unit.wait()) in unit.keys["RestartPreventExitStatus"][0].split()
            assert reason in unit.output()


@pytest.mark.slow
@loopback_alone()
def test_the_units_run_a_job_drain_back_up_and_stop(units, tmp_path):
    url, token, worker_token = DEFAULT_URL, "the-operators-token", "the-workers-token"
    tokens = {"GRAPHMILL_TOKEN": token, "GRAPHMILL_WORKER_TOKEN": worker_token}
    require(shutil.which("redis-server") and shutil.which("sqlite3"), "redis-server or sqlite3")
    scheduler = units("scheduler", **tokens)
    [home] = scheduler.writable
    worker = units("worker", home, GRAPHMILL_TOKEN=worker_token, GRAPHMILL_DEVICES="cpu")
    wait_until(lambda: status_of(f"{url}/readyz") == 200 or not scheduler.running)
    with graphmill.connect(url, token) as client, drains.checked(client, tmp_path) as drain:
        drains.check_is_no_operator(drain.worker, url, token)
        processes = family(scheduler.pid) + family(worker.pid)
        worker.ask_to_stop()
    assert worker.wait() == 0

    backup = units("backup", **tokens)
    assert backup.wait() == 0
    assert Path(backup.output().strip(), "graphmill.db").exists()
    scheduler.ask_to_stop()
    assert scheduler.wait() == 0
    assert not any(map(alive, processes))
    assert not any(secret in scheduler.output() + worker.output() for secret in tokens.values())
    allowed = {*scheduler.writable, *worker.writable, *backup.writable}
    assert set(tmp_path.glob("var/*/*")) == allowed
    assert all(any(folder.iterdir()) for folder in allowed)
