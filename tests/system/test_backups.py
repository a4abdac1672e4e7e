"""`deploy/backup.sh` and `deploy/restore.sh`."""

import fcntl
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import graphmill
from graphmill_models.tensors import digest
from tests.cluster import Fleet
from tests.scheduler.http.scripted import User
from tests.services import clean_environment, require
from tests.system import toys
from tests.system.lessons import Lesson

DEPLOY = Path(__file__).parents[2] / "deploy"


def attempt(name, argument, fleet, **settings):
    require(shutil.which("sqlite3") and shutil.which("pg_dump"), "sqlite3 or pg_dump")
    options = {"env": clean_environment(**fleet.settings | settings), "cwd": fleet.folder}
    return subprocess.run([DEPLOY / name, argument], capture_output=True, text=True, **options)


def run(name, argument, fleet, **settings):
    done = attempt(name, argument, fleet, **settings)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def refusal(name, argument, fleet, **settings):
    done = attempt(name, argument, fleet, **settings)
    assert (done.returncode, done.stdout) == (1, "")
    return done.stderr


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def new_database(request):
    if request.param == "sqlite":
        return lambda: None
    return request.getfixturevalue("postgres").create_database


def test_fleet_restored_from_a_backup_taken_under_load_carries_on(tmp_path, new_database):
    with Fleet(tmp_path, database=new_database(), lease_seconds=3) as fleet:
        scheduler, worker = fleet.start_scheduler(wait=False), fleet.start_worker("cpu")
        lesson = Lesson(fleet.client, checkpoint_every=20)
        graph = fleet.client.session("wide").add_graph("g", toys.wide_scale(), compile="never")
        lesson.learn(30)
        lesson.submit(200)
        jobs = graph.submit_many([np.full((1, 20_000), n, np.float32) for n in range(20)])
        backup = run("backup.sh", tmp_path / "backups", fleet)
        later = graph.submit(toys.row(1))

        worker.kill()
        scheduler.kill()
        shutil.rmtree(fleet.home)
        fleet.settings["database"] = new_database()
        run("restore.sh", backup, fleet)
        fleet.start_scheduler(wait=False, port=fleet.port)
        fleet.start_worker("cpu")

        lesson.submit(5)
        lesson.check()
        assert [job.result()["output"].mean() for job in jobs] == toys.doubled(20)
        with pytest.raises(graphmill.NotFound):
            later.status()
        assert lesson.jobs[-1].id > later.id


def test_backup_that_lacks_a_blob_fails_and_a_collected_one_is_kept(fleet, tmp_path):
    fleet.start_scheduler()
    user, backups = User(fleet.url), tmp_path / "backups"

    def remove(data):
        [path] = (fleet.home / "blobs").rglob(f"{digest(data)}*")
        path.unlink()

    user.upload(b"copied, and then collected")
    run("backup.sh", backups, fleet)
    remove(b"copied, and then collected")
    shutil.rmtree(*backups.glob("2*"))
    complete = run("backup.sh", backups, fleet)

    user.upload(b"collected before it was copied")
    remove(b"collected before it was copied")
    assert "a blob is missing or damaged" in refusal("backup.sh", backups, fleet)
    assert list(backups.glob("2*")) == [Path(complete)]


def test_what_cannot_work_is_refused_and_nothing_is_overwritten(fleet, tmp_path):
    fleet.start_scheduler()
    User(fleet.url).upload(b"weights")
    backup, home = run("backup.sh", "relative", fleet), tmp_path / "new home"
    assert "in a bucket" in refusal("backup.sh", "relative", fleet, blobs="s3://bucket/fleet")
    assert "docker compose run" in refusal("backup.sh", "relative", fleet, home=home)
    with (tmp_path / "relative/lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another backup" in refusal("backup.sh", "relative", fleet)

    assert "that backup.sh printed" in refusal("restore.sh", "relative", fleet, home=home)
    assert "a database already" in refusal("restore.sh", backup, fleet, blobs=home)
    assert "not empty" in refusal("restore.sh", backup, fleet, home=home, blobs=fleet.home)
    assert "is of SQLite" in refusal("restore.sh", backup, fleet, database="postgresql:///unused")
    [copy] = (tmp_path / "relative/blobs").rglob(f"{digest(b'weights')}*")
    copy.write_bytes(b"rotten")
    assert "damaged" in refusal("restore.sh", backup, fleet, home=home)
    copy.write_bytes(b"weights")
    run("restore.sh", backup, fleet, home=home)
    assert [path.read_bytes() for path in home.rglob(copy.name)] == [b"weights"]
