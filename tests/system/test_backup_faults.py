"""The backup scripts against damage, leftovers and each form of a setting, with no fleet."""

import os
import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from graphmill_models.tensors import digest
from tests.services import require

DEPLOY = Path(__file__).parents[2] / "deploy"
WEIGHTS = b"weights" * 20_000
BLOB = "blobs/ab/weights-1"


class Box:
    """A home with one blob, and a folder for its backups."""

    def __init__(self, folder):
        require(shutil.which("sqlite3"), "sqlite3")
        self.folder, self.home, self.new = folder, folder / "home", folder / "new home"
        self.live, self.copy = self.home / BLOB, folder / "backups" / BLOB
        self.live.parent.mkdir(parents=True)
        self.live.write_bytes(WEIGHTS)
        (self.home / "blobs/fleet-a").touch()
        with closing(sqlite3.connect(self.home / "graphmill.db")) as database, database:
            database.execute("CREATE TABLE blobs (digest, location, ready)")
            database.execute("INSERT INTO blobs VALUES (?, 'ab/weights-1', 1)", [digest(WEIGHTS)])

    def run(self, *command, **settings):
        variables = {f"GRAPHMILL_{name.upper()}": str(text) for name, text in settings.items()}
        path = f"{self.folder}/bin:{os.environ['PATH']}"
        variables |= {"PATH": path, "HOME": str(self.folder)}
        return subprocess.run(
            command, cwd=self.folder, env=variables, capture_output=True, text=True
        )

    def try_backup(self, **settings):
        return self.run(DEPLOY / "backup.sh", "backups", **{"home": self.home} | settings)

    def backup(self, **settings):
        done = self.try_backup(**settings)
        assert done.returncode == 0, done.stderr
        # The next may be taken in the same second.
        made = Path(done.stdout.strip())
        return made.rename(made.with_name(f"number {len(list(made.parent.iterdir()))}"))

    def restore(self, *arguments, **settings):
        return self.run(DEPLOY / "restore.sh", *arguments, **{"home": self.new} | settings)

    def stand_in(self, program, script):
        (file := self.folder / "bin" / program).parent.mkdir(exist_ok=True)
        file.write_text(f"#!/bin/sh\n{script}\n")
        file.chmod(0o755)
        return file


@pytest.fixture
def box(tmp_path):
    return Box(tmp_path)


def refused(done):
    assert (done.returncode, done.stdout) == (1, "")
    return done.stderr


DAMAGE = pytest.mark.parametrize("damaged", [WEIGHTS[:9], WEIGHTS.upper()], ids=["short", "rotten"])


@DAMAGE
def test_a_damaged_live_blob_does_not_replace_a_good_copy(box, damaged):
    first, copied = box.backup(), box.copy.stat().st_ino
    box.live.write_bytes(damaged)
    box.backup()
    assert box.copy.stat().st_ino == copied
    assert box.restore(first).returncode == 0
    assert (box.new / BLOB).read_bytes() == WEIGHTS


@DAMAGE
def test_a_damaged_copy_is_made_again_unless_the_live_blob_is_damaged_too(box, damaged):
    box.backup()
    box.copy.write_bytes(damaged)
    box.live.write_bytes(damaged)
    assert "ab/weights-1" in refused(box.try_backup())
    box.live.write_bytes(WEIGHTS)
    box.backup()
    assert box.copy.read_bytes() == WEIGHTS


def test_an_interrupted_copy_leaves_no_short_file(box):
    limited = "sh", "-c", 'ulimit -f 100 && exec "$0" backups', DEPLOY / "backup.sh"
    refused(box.run(*limited, home=box.home))
    assert not box.copy.exists()
    assert box.restore(box.backup()).returncode == 0


def test_a_blob_that_was_being_uploaded_is_copied_again_before_the_slow_check(box):
    box.live.rename(box.folder / "whole")
    box.live.write_bytes(WEIGHTS[:9])
    upload = f"cp '{box.folder}/whole' '{box.live}'"
    box.stand_in("sqlite3", f'{upload}; exec {shutil.which("sqlite3")} "$@"')
    collect = f"[ \"$1\" != --check ] || rm '{box.live}'"
    box.stand_in("sha256sum", f'{collect}; exec {shutil.which("sha256sum")} "$@"')
    box.backup()
    assert (box.live.exists(), box.copy.read_bytes()) == (False, WEIGHTS)


@pytest.mark.parametrize("suffix", ["", "-wal", "-shm", "-journal"])
def test_a_restore_refuses_what_is_left_of_another_database(box, suffix):
    box.new.mkdir()
    (left := box.new / f"graphmill.db{suffix}").touch()
    assert f"move {left} away" in refused(box.restore(box.backup()))
    assert list(box.new.iterdir()) == [left]


@pytest.mark.parametrize("part", ["graphmill.db", "sums", "checksums", "token", f"../{BLOB}"])
def test_a_truncated_part_fails_the_check_and_the_restore(box, part):
    (box.home / "token").write_text("the operator's token")
    backup = box.backup()
    assert "is whole" in box.restore("--check", backup, home=box.home).stdout
    os.truncate(backup / part, 10)
    assert "damaged" in refused(box.restore("--check", backup))
    assert not box.new.exists()
    assert "damaged" in refused(box.restore(backup))
    assert not list(box.new.glob("graphmill.db*")) + list(box.new.glob("blobs/*"))


def test_a_check_that_is_asked_for_last_restores_nothing(box):
    assert "after any --check" in refused(box.restore(box.backup(), "--check"))
    assert not box.new.exists()


def test_tokens_come_back_private_and_a_homes_own_is_kept(box):
    for name in ("token", "worker-token"):
        (box.home / name).write_text("old")
    box.new.mkdir()
    (box.new / "token").write_text("new")
    done = box.restore(backup := box.backup())
    assert (done.returncode, "/token is kept" in done.stderr) == (0, True)
    assert [(box.new / name).read_text() for name in ("token", "worker-token")] == ["new", "old"]
    copies = [*backup.glob("*token"), box.new / "worker-token"]
    assert [file.stat().st_mode & 0o777 for file in copies] == [0o600] * 3


def test_only_the_live_stores_mark_is_restored(box):
    box.backup()
    (box.home / "blobs/fleet-a").rename(box.home / "blobs/fleet-b")
    assert box.restore(box.backup()).returncode == 0
    assert [mark.name for mark in box.new.glob("blobs/fleet-*")] == ["fleet-b"]


def test_urls_of_files_are_read_as_the_scheduler_reads_them(box):
    database, blobs = "sqlite:///home/graphmill.db", f"file://{box.home}/blobs"
    backup = box.backup(home="elsewhere", database=database, blobs=blobs)
    done = box.restore(backup, database=f"sqlite:///{box.folder}/a/b.db", blobs="file://~/c/blobs")
    assert done.returncode == 0
    assert (box.folder / "a/b.db").read_bytes() == (backup / "graphmill.db").read_bytes()
    assert (box.folder / "c" / BLOB).read_bytes() == WEIGHTS


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("database", "mysql://me:hunter2@db/graphmill"),
        ("database", "sqlite:///graphmill.db?timeout=1"),
        ("database", "postgresql://db/graphmill?user=me&password=hunter2"),
        ("blobs", "gs://me:hunter2@bucket"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused_by_name(box, name, text):
    box.stand_in("pg_dump", "exit 9")
    for said in map(refused, [box.try_backup(**{name: text}), box.restore("any", **{name: text})]):
        assert (f"GRAPHMILL_{name.upper()}" in said, "hunter2" in said) == (True, False)


@pytest.mark.parametrize(
    ("url", "place", "password"),
    [
        ("postgres://me:a%40b%2f%25411@a:1,b:2/g?x=y", "me@a:1,b:2/g?x=y", "a@b/%411"),
        (r"postgresql+psycopg://me:/?:*\n $x%zz%@db/g", "me@db/g", r"/?:*\n $x%zz%"),
        ("postgresql://me@db:1/g", "me@db:1/g", ""),
        ("postgresql://db:1/g?user=me@site", "db:1/g?user=me@site", ""),
    ],
)
def test_postgresqls_password_is_on_no_command_line(box, url, place, password):
    (backup := box.backup()).joinpath("graphmill.dump").touch()
    for program in ("pg_dump", "pg_restore"):
        box.stand_in(program, 'printf "%s\\n" "$@" "PGPASSWORD=$PGPASSWORD" >&2; exit 1')
    for done in (box.try_backup(database=url), box.restore(backup, database=url)):
        *arguments, variable = refused(done).splitlines()
        assert [each for each in arguments if "://" in each] == [f"postgresql://{place}"]
        assert variable == f"PGPASSWORD={password}"
