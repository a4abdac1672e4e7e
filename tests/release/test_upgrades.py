"""What a release stored opens whole, and its clients go on working."""

import json
import signal
import uuid
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
import sqlalchemy as sa
import torch

import graphmill
from graphmill_scheduler.db.database import Database
from graphmill_scheduler.db.engines import open_engine
from tests.cluster import Fleet
from tests.release import program
from tests.release.answers import affine, assert_right
from tests.release.releases import Program
from tests.scheduler.store.stage import Stage


@pytest.fixture(scope="module")
def old_program(release):
    with closing(Program(release, release.root / "cache")) as running:
        yield running


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    from tests.client.hf.tiny import save_bert

    return save_bert(tmp_path_factory.mktemp("bert"))


def start(fleet, code):
    """With leases so long that none expires by itself."""
    scheduler = fleet.start_scheduler(False, code.variables, lease_seconds=600)
    worker = fleet.start_worker("cpu", False, code.variables, cache=fleet.folder / "cache")
    return scheduler.wait_ready(), worker


KILLED_WHILE_MIGRATING = """
import os, signal, sys
import sqlalchemy as sa
from graphmill_scheduler.db.database import Database
@sa.event.listens_for(sa.Engine, "after_cursor_execute")
def die(connection, cursor, statement, *_):
    if statement.startswith(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
Database(sys.argv[1])
"""


def contents(url):
    """Each table's columns, indexes and rows."""
    engine = open_engine(url)
    with engine.connect() as connection:
        schema = sa.inspect(connection)
        found = {
            table: (
                [column["name"] for column in schema.get_columns(table)],
                sorted(index["name"] for index in schema.get_indexes(table)),
                sorted(connection.exec_driver_sql(f"SELECT * FROM {table}"), key=repr),
            )
            for table in schema.get_table_names()
        }
    engine.dispose()
    return found


def interrupt_the_migration(today, url):
    """Halfway, once it has changed rows, and after its last statement."""
    before = contents(url)
    for statement in ("UPDATE tenants SET inline_bytes", "UPDATE alembic_version"):
        today.python("-c", KILLED_WHILE_MIGRATING, url, statement, status=-signal.SIGKILL)
        assert contents(url) == before


@pytest.mark.parametrize(
    ("database", "with_hf"),
    [
        pytest.param("sqlite", False, id="sqlite"),
        pytest.param("sqlite", True, id="sqlite-hf", marks=pytest.mark.slow),
        pytest.param("postgresql", True, id="postgresql-hf", marks=pytest.mark.slow),
    ],
)
def test_a_home_left_by_kill_9_opens_and_its_work_is_finished(
    request, release, today, old_program, tmp_path, monkeypatch, database, with_hf
):
    url = request.getfixturevalue("postgres_url") if database == "postgresql" else None
    model = request.getfixturevalue("bert") if with_hf else None
    monkeypatch.setenv("GRAPHMILL_CACHE", str(release.root / "cache"))
    with Fleet(tmp_path, database=url, token="secret") as fleet:
        scheduler, worker = start(fleet, release)
        ids = old_program.call(program.begin, fleet, "old", model)
        # A frozen worker is still given tasks, so some jobs are running when the lights go out.
        worker.freeze()
        ids = old_program.call(program.leave, fleet, "old", ids)
        assert fleet.client.jobs(status="running")
        token = release.python("-m", "graphmill", "tokens", "create", url=fleet.url, token="secret")
        first = next(fleet.client.finished())
        scheduler.kill()
        worker.kill()
        fleet.redis.wipe()
        url = url or f"sqlite:///{fleet.home}/graphmill.db"
        interrupt_the_migration(today, url)

        fleet.start_scheduler(wait=False, port=fleet.port)
        fleet.start_worker("cpu", cache=tmp_path / "cache")
        with graphmill.connect(fleet.url, token.strip()) as client:
            with pytest.warns(UserWarning, match="'interrupted' .* cannot be compared"):
                assert_right(program.collect(client, "old", ids), model)
            graph = client.session("old").graph("affine")
            # Today's code added the last two of these, and so can compare them.
            with pytest.raises(graphmill.Conflict, match="item 4 had other inputs"):
                graph.submit_all(map(program.rows, [20, 21, 22, 23, 0]), "interrupted")
            with pytest.raises(graphmill.Conflict, match="has 5 items; got only 4"):
                graph.submit_all(map(program.rows, range(4)), "done")
            others = {job.id for job in client.jobs(limit=1000)} - {first.id}
            feed = islice(client.finished(after=first.cursor), len(others))
            assert {job.id for job in feed} == others
            # The release recorded no token, and what it stored is measured all the same.
            assert client.job(first.id).info().submitted_by is None
            assert client.find_session("old").snapshot.created_by is None
            [listed] = fleet.client.tokens()
            assert graph.submit(program.rows(0)).info().submitted_by.id == listed.id
            assert (listed.expires_at, listed.created_by) == (None, None)
            [unknown] = [row for row in client.usage("token", session="old") if not row.token]
            assert unknown.device_seconds > 0 < unknown.stored_bytes
        with closing(Database(url)) as opened:
            assert Stage(opened).inline_bytes()


@pytest.mark.slow
def test_a_released_client_works_with_todays_server(old_program, cluster, client, bert):
    name = f"old-{uuid.uuid4().hex[:8]}"
    ids = old_program.call(program.begin, cluster, name, bert)
    ids = old_program.call(program.leave, cluster, name, ids)
    assert_right(old_program.call(program.collect, cluster, name, ids), bert)
    graph = client.session(name).graph("affine")
    assert graph.submit_all(map(program.rows, range(20, 25)), "interrupted").snapshot.succeeded == 5
    with pytest.raises(graphmill.Conflict, match="item 1 had other inputs"):
        graph.submit_all(map(program.rows, [20, 0, 22, 23, 24]), "interrupted")
    for session in client.sessions():
        if session.name.startswith(name):
            session.delete()


@pytest.mark.slow
def test_a_released_command_works_with_todays_server(release, client, session, tmp_path):
    def command(*arguments, status=0):
        settings = {"url": client.url, "cache": tmp_path}
        return release.python("-m", "graphmill", *arguments, status=status, **settings)

    def listed(field, *arguments):
        return [record[field] for record in json.loads(command(*arguments, "--json"))]

    x, model, inputs = program.rows(0, 5), tmp_path / "affine.pt2", tmp_path / "in.npz"
    torch.export.save(program.affine_export(), model)
    np.savez(inputs, x=x)
    command("run", model, inputs, "--detach", "--name", session.name)
    command("result", session.name, "--wait", "--delete", "-o", tmp_path / "out.npz")
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["output"], affine(x))

    graph = session.add_graph("affine", program.affine_export())
    command("sessions", "pause", session.name)
    job = graph.submit(x)
    assert "the session to be resumed" in command("jobs", "show", job.id)
    command("jobs", "cancel", job.id)
    assert job.status() == "cancelled"

    assert job.id in listed("id", "jobs", "--session", session.name)
    assert session.name in listed("name", "sessions")
    assert listed("name", "graphs", session.name) == ["affine"]
    assert listed("name", "variables", session.name) == ["scale"]
    assert listed("id", "workers") == [worker.id for worker in client.workers()]
    # It is right about the one fault: a worker started from its installation would be refused.
    checks = json.loads(command("doctor", "--json", status=1))
    assert [check["part"] for check in checks if check["status"] != "ok"] == ["versions"]


@pytest.mark.slow
def test_a_released_client_lists_sessions_that_use_newer_features(release, client):
    newer = {"stop_on_failure": True, "deterministic": True}
    with client.session(f"new-{uuid.uuid4().hex[:8]}", **newer) as session:
        session.add_graph("affine", program.affine_export(), outputs="output")
        assert session.info().options.stop_on_failure
        assert session.graph("affine").info().options.outputs == ("output",)

        def names(*arguments):
            text = release.python("-m", "graphmill", *arguments, "--json", url=client.url)
            return {record["name"] for record in json.loads(text)}

        assert session.name in names("sessions")
        assert names("graphs", session.name) == {"affine"}
        assert names("variables", session.name) == set(session.variables())
    session.delete()


@pytest.mark.slow
def test_a_released_client_lists_packed_weights_as_contiguous(release, client, session):
    x = torch.ones(2, 512)
    session.add_graph("wide", torch.nn.Linear(512, 512), example=x).run(x)
    assert session.variables()["weight"].layout == "packed"
    text = release.python("-m", "graphmill", "variables", session.name, "--json", url=client.url)
    assert {record["layout"] for record in json.loads(text)} == {"contiguous"}


CUT_SHORT = """
from contextlib import suppress
from itertools import islice
from graphmill.batch.feeds import Feed
from graphmill.cli import main
def items(feed, *arguments, whole=Feed.items):
    yield from islice(whole(feed, *arguments), 2)
    raise LookupError
Feed.items = items
with suppress(LookupError):
    main()
"""


@pytest.mark.slow
def test_a_run_of_texts_that_a_release_began_is_resumed_and_fetched(
    release, client, bert, tmp_path, monkeypatch
):
    import transformers

    from tests.client.hf.tiny import TEXTS
    from tests.system.batches import command

    monkeypatch.setenv("GRAPHMILL_CACHE", str(cache := release.root / "cache"))
    (texts := tmp_path / "in.txt").write_text("\n".join(TEXTS), "utf-8")
    arguments = ("run", f"hf:{bert}", texts, "--name", "begun")
    release.python("-c", CUT_SHORT, *arguments, url=client.url, cache=cache)
    assert client.session("run-begun").group("rows").progress().submitted == 2
    resumed = command(*arguments, "--url", client.url)
    assert "Carrying on" in resumed.err
    assert command("result", "begun", "--delete", "--url", client.url).out == resumed.out
    scores = [json.loads(line)["score"] for line in resumed.out.splitlines()]
    expected = transformers.pipeline("text-classification", bert, truncation=True)(TEXTS)
    assert scores == pytest.approx([answer["score"] for answer in expected], abs=1e-4)
