"""`graphmill doctor`, before faults that are real."""

import asyncio
import json
import os
import re
import shutil
import socket
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

import graphmill
from graphmill.selftest import inference, runs
from graphmill.selftest.bench import Inconclusive, WrongAnswer, gap
from graphmill.selftest.models import Negation
from graphmill_models.api import protocol
from graphmill_models.http.transport import Transport
from graphmill_models.settings import SchedulerSettings
from graphmill_scheduler import checkup
from graphmill_scheduler.db.database import Database
from graphmill_scheduler.storage.audits import PAGE_BLOBS
from graphmill_worker.torch_internals import TESTED_RELEASES
from tests.cluster import DEVICE, Fleet
from tests.models.test_transport import serving
from tests.scheduler.http.scripted import OWNER, User
from tests.services import Postgres
from tests.system.batches import command


@pytest.fixture(autouse=True)
def closed_port(tmp_path, monkeypatch):
    """This box's own scheduler is on a port that the test holds, and does not listen on."""
    for name in [name for name in os.environ if name.startswith("GRAPHMILL_")]:
        monkeypatch.delenv(name)
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        port = held.getsockname()[1]
        settings = {"PORT": port, "HOME": tmp_path / "home", "CACHE": tmp_path / "cache"}
        for name, value in (settings | {"DEVICES": "none"}).items():
            monkeypatch.setenv(f"GRAPHMILL_{name}", str(value))
        yield port


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("doctor"), token=OWNER, lease_seconds=600) as fleet:
        fleet.start_scheduler()
        User(fleet.url, OWNER).upload(b"a blob")
        yield fleet


@pytest.fixture
def fleet(running):
    """With one worker, which has only registered."""
    join(running, "first")
    yield running
    with closing(Transport(running.url, OWNER)) as transport:
        for worker in running.workers():
            transport.call(protocol.FAREWELL, protocol.Farewell(False, ""), worker=worker.id)


def join(fleet, name, release=graphmill.__version__, torch="2.13.0"):
    hello = protocol.Registration(protocol.VERSION, release, "box", 1, "cpu", "x86_64", torch, 1)
    with closing(Transport(fleet.url, OWNER)) as transport:
        transport.call(protocol.REGISTER, hello, worker=name)


def doctor(*flags):
    """What is amiss, as text by status and part."""
    outcome = command("doctor", "--json", *flags)
    amiss = {}
    for check in json.loads(outcome.out):
        if check["status"] != "ok":
            assert check["remedy"]
            key = f"{check['status']} {check['part']}"
            amiss[key] = f"{amiss.get(key, '')} {check['detail']} {check['remedy']}"
    assert outcome.status == any(key.startswith("fault") for key in amiss)
    return amiss


def doctor_of(fleet, token=OWNER):
    return doctor("--url", fleet.url, "--token", token)


def storage(tmp_path, **settings):
    """The checks of the database and of the blobs, without a process for each case."""
    return asyncio.run(checkup.check_storage(SchedulerSettings(home=tmp_path, **settings)))


def test_a_healthy_fleet_has_a_line_for_each_part(fleet):
    before = sorted(fleet.home.glob("blobs/*"))
    outcome = command("doctor", "--url", fleet.url, "--token", OWNER)
    parts = ["scheduler", "database", "broker", "blobs", "devices", "versions"]
    assert [line.split()[:2] for line in outcome.out.splitlines()] == [["ok", p] for p in parts]
    assert (outcome.status, sorted(fleet.home.glob("blobs/*"))) == (0, before)


def test_the_scheduler_of_this_box_is_found_with_the_token_in_its_home(fleet, monkeypatch):
    monkeypatch.setenv("GRAPHMILL_PORT", str(fleet.port))
    (fleet.home / "token").write_text(f"{OWNER}\n")
    assert doctor("--home", fleet.home) == {}


def test_a_fleet_without_an_active_worker_is_at_fault(running, request):
    assert "no worker has joined" in doctor_of(running)["fault devices"]
    request.getfixturevalue("fleet").client.drain("first")
    assert "workers resume" in doctor_of(running)["fault devices"]


def test_a_dead_broker_is_a_fault_with_its_remedy_below(fleet):
    fleet.redis.kill()
    outcome = command("doctor", "--url", fleet.url, "--token", OWNER)
    fleet.redis.start()
    fault, remedy = outcome.out.splitlines()[2:4]
    assert (outcome.status, fault.split()[:2]) == (1, ["fault", "broker"])
    assert "Start Redis" in remedy


def test_an_unmounted_folder_of_blobs_is_a_fault(fleet):
    folder = fleet.home / "blobs"
    mounted = folder.rename(fleet.home / "elsewhere")
    gone = doctor_of(fleet)
    folder.mkdir()
    empty = doctor_of(fleet)
    mounted.replace(folder)
    assert gone == empty
    assert next(folder.glob("fleet-*")).name in gone["fault blobs"]


@pytest.mark.slow
def test_a_locked_database_is_a_fault(fleet):
    with closing(sqlite3.connect(fleet.home / "graphmill.db", timeout=60)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        assert "a commit fails" in doctor_of(fleet)["fault database"]


def test_mixed_versions_are_warned_of_and_another_protocol_is_a_fault(fleet, monkeypatch):
    join(fleet, "old", release="0.0.1", torch="2.11.0")
    warnings = doctor_of(fleet)["warning versions"]
    assert ("workers run 0.0.1" in warnings, "2.11.0 and 2.13.0" in warnings) == (True, True)
    monkeypatch.setattr(graphmill, "__version__", "9.0")
    assert "this is Graphmill 9.0" in doctor_of(fleet)["warning versions"]
    monkeypatch.setattr(protocol, "VERSION", protocol.VERSION + 1)
    assert "refuses workers" in doctor_of(fleet)["fault versions"]


def test_a_wrong_token_is_a_fault_and_a_lesser_one_a_warning(fleet):
    assert list(doctor_of(fleet, "wrong")) == ["fault scheduler"]
    for role in ("client", "worker"):
        token = fleet.client.create_token(role).secret
        assert list(doctor_of(fleet, token)) == ["warning scheduler"]


def test_a_url_that_leads_to_no_scheduler_is_a_fault(closed_port):
    assert list(doctor("--url", f"http://127.0.0.1:{closed_port}")) == ["fault scheduler"]
    with serving((404, b"<html>\x1b[2J", {})) as other:
        outcome = command("doctor", "--url", other.url)
    assert (outcome.status, "HTTP 404" in outcome.out, "\x1b" in outcome.out) == (1, True, False)


@pytest.mark.slow
def test_a_scheduler_reports_a_database_that_is_unsynced_or_down(tmp_path):
    postgres = Postgres()
    try:
        database = postgres.start().create_database()
        with Fleet(tmp_path, token=OWNER, database=database) as fleet:
            fleet.start_scheduler()
            assert "fsync" in doctor_of(fleet)["warning database"]
            postgres.kill()
            amiss = doctor_of(fleet)
            assert (list(amiss), "Start PostgreSQL" in str(amiss)) == (["fault database"], True)
    finally:
        postgres.remove()


@pytest.mark.slow
def test_verifying_reaches_every_page_of_blobs_with_a_scheduler_or_without(tmp_path):
    contents = [str(number).encode() for number in range(PAGE_BLOBS + 1)]
    with Fleet(tmp_path, token=OWNER, broker=f"filesystem://{tmp_path}/broker") as fleet:
        scheduler, owner = fleet.start_scheduler(), User(fleet.url, OWNER)
        *_, last = digests = sorted(map(owner.upload, contents))
        next(fleet.home.glob(f"blobs/*/{digests[0]}*")).unlink()
        next(fleet.home.glob(f"blobs/*/{last}*")).write_bytes(b"")
        through = "--verify", "--url", fleet.url, "--token"
        assert "operator" in doctor(*through, owner.invite("client").token)["fault blobs"]
        found = doctor(*through, OWNER)["fault blobs"]
        scheduler.kill()
        assert doctor("--verify", "--home", fleet.home)["fault blobs"] == found
    assert [digest for digest in digests if digest in found] == [digests[0], last]
    assert f"verified {len(contents)} blobs" in found


def test_a_new_box_is_fit_and_is_left_as_it_was(tmp_path):
    amiss = doctor("--devices", "cpu")
    assert "graphmill up" in amiss["warning scheduler"]
    assert [key for key in amiss if key.startswith("fault")] == []
    assert list(tmp_path.iterdir()) == []


def test_with_no_scheduler_each_broken_part_is_named(tmp_path, closed_port, monkeypatch):
    (file := tmp_path / "file").touch()
    monkeypatch.setenv("GRAPHMILL_CACHE", str(file / "cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "no-such-gpu")
    monkeypatch.setenv("CXX", "no-such-compiler")
    amiss = doctor(
        *("--database", f"postgresql://me:hunter2@127.0.0.1:{closed_port}/db"),
        *("--broker", f"redis://:hunter2@127.0.0.1:{closed_port}"),
        *("--blobs", file / "blobs", "--devices", "cuda:0,cuda:1"),
    )
    assert "Connection refused" in amiss["fault database"]
    assert "Connection refused" in amiss["fault broker"]
    assert "cannot be made" in amiss["fault blobs"]
    for reason in ("cuda:0: torch", "there is no device cuda:1", "GRAPHMILL_CACHE"):
        assert reason in amiss["fault devices"]
    assert "no-such-compiler" in amiss["warning devices"]
    assert "hunter2" not in str(amiss)


def test_a_box_without_redis_or_with_a_broken_torch_is_told(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('libtorch_cpu.so is missing')")
    (tmp_path / "nvidia-smi").touch(0o755)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("GRAPHMILL_DEVICES")
    amiss = doctor()
    assert "libtorch_cpu.so is missing" in amiss["fault devices"]
    assert "jobs will run on the CPU: torch cannot be loaded" in amiss["warning devices"]
    assert "Install redis-server" in amiss["warning broker"]


def device_checks(*flags):
    outcome = command("doctor", "--json", *flags)
    checks = json.loads(outcome.out)
    assert outcome.status == any(check["status"] == "fault" for check in checks)
    return {check["detail"].partition(": ")[0]: check for check in checks}


@pytest.mark.slow
def test_a_sound_device_passes_every_test_and_only_the_report_is_left(
    tmp_path, monkeypatch, closed_port
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRAPHMILL_URL", f"http://127.0.0.1:{closed_port}")
    checks = device_checks("--device", DEVICE)
    assert [check for check in checks.values() if check["status"] != "ok"] == []
    assert {"inference", "training", "generation", "CUDA graphs", "replay"} < checks.keys()
    assert [file.name for file in tmp_path.iterdir()] == ["graphmill-doctor.txt"]
    report = (tmp_path / "graphmill-doctor.txt").read_text()
    assert all(check["detail"] in report for check in checks.values())
    assert f"torch {torch.__version__.partition('+')[0]}" in report
    assert re.search(r"worker=HOST-(cpu|cuda0)-", report)


@pytest.mark.slow
def test_a_wrong_answer_is_a_fault_and_the_tests_after_it_still_run(tmp_path, monkeypatch):
    def leaks(bench):
        raise RuntimeError(f"hunter22 at redis://:hunter33@box in {Path.home()}/model.py")

    def untested(bench):
        raise Inconclusive("not tested", "Install it.")

    tests = {"transfers": inference.large_tensors, "leaks": leaks, "untested": untested}
    monkeypatch.setattr(runs, "_tests", lambda: tests)
    # The oracle, on this side only, is one bit away from what was exported.
    monkeypatch.setattr(Negation, "forward", lambda _, x: -x * (1 + 1e-7 * torch.is_grad_enabled()))
    monkeypatch.setenv("HF_TOKEN", "hunter22")
    monkeypatch.setenv("UNRELATED", "hunter44")
    checks = device_checks("--device", "cpu", "--report", tmp_path / "report.txt")
    assert [check["status"] for check in checks.values()] == ["ok", "fault", "fault", "warning"]
    assert "differs from the CPU's" in checks["transfers"]["detail"]
    report = (tmp_path / "report.txt").read_text()
    assert "RuntimeError: *** at redis://:***@box in ~/model.py" in report
    assert "hunter" not in report


@pytest.mark.slow
def test_only_the_fleet_sees_the_gpus_and_a_torch_that_records_nothing_is_named(
    tmp_path, monkeypatch
):
    def visible(bench):
        [worker] = bench.client.workers()
        parents = psutil.Process(worker.pid).parents()
        supervisor = next(each for each in parents if each.cmdline()[-1] == "graphmill_worker")
        return str([each["CUDA_VISIBLE_DEVICES"] for each in (os.environ, supervisor.environ())])

    def on_an_older_torch(bench):
        monkeypatch.setattr(inference, "torch", SimpleNamespace(**vars(torch)))
        inference.torch.__version__ = "2.12.1+cu130"
        return inference.repeated_shapes(replace(bench, device="cuda:0"))

    monkeypatch.setattr(runs, "_tests", lambda: {"visible": visible, "older": on_an_older_torch})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    checks = device_checks("--device", "cpu", "--report", tmp_path / "report.txt")
    assert checks["visible"]["detail"] == "visible: ['', '3,5']"
    assert "CUDA_VISIBLE_DEVICES=3,5" in (tmp_path / "report.txt").read_text()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "3,5"
    assert checks["older"]["status"] == "warning"
    assert "none is recorded on torch 2.12," in checks["older"]["detail"]


def test_the_doctor_knows_the_releases_on_which_a_worker_records():
    assert inference.RECORDING_RELEASES == TESTED_RELEASES


def test_a_gpu_that_cannot_be_used_is_one_fault_with_the_workers_reason(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-00000000-feed")
    [check] = device_checks("--device", "cuda", "--report", tmp_path / "report.txt").values()
    assert check["status"] == "fault"
    assert re.fullmatch(
        r"cuda:0: no worker starts: torch .* cannot use the GPU: .*", check["detail"]
    )
    report = (tmp_path / "report.txt").read_text()
    assert (check["detail"] in report, "feed" in report) == (True, False)


@pytest.mark.parametrize(
    "flags",
    [
        ["--device", "cuda:0,cuda:1"],
        ["--device", "tpu"],
        ["--device", ""],
        ["--device", "cpu", "--verify"],
        ["--device", "cpu", "--devices", "cpu"],
        ["--report", "report.txt"],
    ],
)
def test_flags_that_a_devices_test_would_ignore_are_refused(flags):
    assert command("doctor", *flags).status == 2


@pytest.mark.parametrize("got", [[1.0, float("nan")], [1.0, 2.1], [[1.0, 2.0]]])
def test_a_nan_a_gap_and_another_shape_are_each_a_wrong_answer(got):
    assert gap("it", [[1.0, 2.01]], [[1.0, 2.0]], 0.01) == pytest.approx(0.005)
    with pytest.raises(WrongAnswer):
        gap("it", [got], [[1.0, 2.0]], 0.01)


def test_a_damaged_or_newer_database_is_a_fault(tmp_path):
    Database(f"sqlite:///{(file := tmp_path / 'graphmill.db')}").close()
    with closing(sqlite3.connect(file)) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    newer, _ = storage(tmp_path)
    file.write_bytes(b"not a database" * 100)
    damaged, _ = storage(tmp_path)
    assert (newer.status, "newer release" in newer.detail) == ("fault", True)
    assert (damaged.status, "backup" in damaged.remedy) == ("fault", True)


def test_a_read_only_database_is_a_fault(tmp_path, postgres, postgres_url):
    name = postgres_url.rpartition("/")[2]
    postgres.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    database, _ = storage(tmp_path, database=postgres_url)
    assert (database.status, "read-only" in database.detail) == ("fault", True)


@pytest.mark.parametrize("database", ["mysql://box/db", "postgresql://me:hunter2@box:port/db"])
def test_malformed_urls_are_faults(tmp_path, database):
    checks = storage(tmp_path, database=database, blobs="gs://bucket")
    checks.append(checkup.check_broker(SchedulerSettings(broker="amqp://box")))
    assert [(check.status, check.remedy[:7]) for check in checks] == [("fault", "Correct")] * 3
    assert "hunter2" not in str(checks)


def test_a_disk_that_is_nearly_full_is_warned_of(tmp_path, monkeypatch):
    monkeypatch.setattr(checkup, "LOW_SPACE_BYTES", shutil.disk_usage(tmp_path).total + 1)
    assert [check.status for check in storage(tmp_path)] == ["warning"] * 2


def test_a_broker_that_other_boxes_cannot_reach_is_warned_of(running):
    check = checkup.check_broker(SchedulerSettings(host="0.0.0.0", broker=running.redis.url))
    assert (check.status, "GRAPHMILL_WORKER_BROKER" in check.remedy) == ("warning", True)
