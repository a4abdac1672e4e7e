"""Good bytes mend a damaged blob by every way in, and nothing new comes to rely on the damage."""

import json
import os
import shutil
import uuid
from contextlib import closing, suppress
from http.client import IncompleteRead

import numpy as np
import obstore
import pytest
import torch
from torch import nn

import graphmill
from graphmill_models import limits
from graphmill_models.http.transport import Transport
from graphmill_models.tensors import digest
from tests.cluster import Fleet, wait_until
from tests.scheduler.http.scripted import User
from tests.seaweed import BUCKET
from tests.system import toys
from tests.system.batches import command

pytestmark = pytest.mark.filterwarnings("ignore:this graph shares no variable")


class Tally(nn.Module):
    """It writes `total`, and only reads `factor`."""

    def __init__(self, factor):
        super().__init__()
        self.register_buffer("factor", torch.tensor(factor))
        self.register_buffer("total", torch.zeros(1))

    def forward(self, x):
        return self.total.add_(x * self.factor).clone()


class Loss(toys.Scale):
    def forward(self, x):
        return super().forward(x).sum()


@pytest.fixture(scope="module", params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def fleet(request, tmp_path_factory):
    """A folder goes with SQLite, and a bucket with PostgreSQL."""
    with Fleet(tmp_path_factory.mktemp("fleet"), lease_seconds=30) as fleet:
        with pytest.MonkeyPatch.context() as monkeypatch:
            if request.param == "s3":
                seaweed = request.getfixturevalue("seaweed")
                seaweed.configure(monkeypatch)
                seaweed.warm_up()
                database = request.getfixturevalue("postgres").create_database()
                fleet.settings |= {"blobs": f"s3://{BUCKET}/rot", "database": database}
            fleet.start_scheduler(wait=False)
        fleet.cache = fleet.folder / "cache"
        fleet.start_worker("cpu", cache=fleet.cache)
        in_folder = request.param == "folder"
        fleet.store = (
            obstore.store.LocalStore(fleet.home / "blobs") if in_folder else seaweed.store("rot")
        )
        yield fleet


@pytest.fixture
def session(fleet):
    return fleet.client.session(uuid.uuid4().hex, compile="never")


def damage(fleet, value):
    """Overwrites three bytes of the blob that holds a value, and gives its hash."""
    data = bytes(value)
    paths = [entry["path"] for entry in obstore.list(fleet.store).collect()]
    [path] = [path for path in paths if path.startswith(f"{digest(data)[:2]}/{digest(data)}")]
    obstore.put(fleet.store, path, bytes(byte ^ 0xFF for byte in data[:3]) + data[3:])
    return digest(data)


def empty_the_worker(fleet):
    """All that it needs next must come from the store."""
    fleet.client.evict(fleet.client.workers()[0].id)
    wait_until(lambda: not fleet.client.workers()[0].contexts, "the eviction")
    with suppress(FileNotFoundError):
        shutil.rmtree(fleet.cache / "blobs")


def value(number):
    return np.float32([number])


@pytest.mark.parametrize("size", [10, 2 * limits.MIB], ids=["small", "large enough to presign"])
def test_an_upload_mends_it(fleet, size):
    data = os.urandom(size)
    with closing(Transport(fleet.url)) as transport:
        transport.upload(data, digest(data))
        stored = fleet.client.tenants()[0].stored_bytes
        damage(fleet, data)
        transport.upload(data, digest(data))
        assert transport.download(digest(data)) == data
    assert fleet.client.tenants()[0].stored_bytes == stored


@pytest.mark.parametrize("size", [10, 2 * limits.MIB])
def test_a_download_that_checks_nothing_never_gets_it_whole(fleet, size):
    user, data = User(fleet.url), os.urandom(size)
    path = f"/v1/blobs/{user.upload(data)}"
    damage(fleet, data)
    with suppress(IncompleteRead):
        assert user.send("GET", path).status == 404
    assert user.send("GET", path).status == 404


def test_weights_that_are_offered_again_mend_it(fleet, session):
    session.add_graph("g", toys.scale(21.0))
    damage(fleet, value(21))
    assert session.add_graph("other", toys.scale(21.0)).run(toys.row(2))["output"] == 42


@pytest.mark.parametrize("width", [20_000, 600_000])
def test_an_output_is_not_found_until_a_job_makes_it_again(fleet, session, width):
    graph, x = session.add_graph("g", toys.wide_scale()), np.full((1, width), 22, np.float32)
    job = graph.submit(x)
    damage(fleet, job.result()["output"])
    np.testing.assert_array_equal(graph.run(x)["output"], 2 * x)
    np.testing.assert_array_equal(job.result()["output"], 2 * x)
    name = damage(fleet, 2 * x)
    for _ in range(2):
        with pytest.raises(graphmill.NotFound, match=f"{name} .*damaged"):
            job.result()


def test_a_checkpoint_with_the_values_of_a_damaged_one_keeps_its_step(fleet, session):
    graph = session.add_graph("g", Tally([23.0]), example=torch.ones(1))
    session.checkpoint("start")
    graph.run(value(3))
    session.checkpoint("first")
    session.restore("start")
    damage(fleet, value(69))
    graph.run(value(3))
    session.checkpoint("second")
    empty_the_worker(fleet)
    assert graph.run(value(1))["output"] == 69 + 23


def test_a_checkpoint_mends_the_variables_that_it_did_not_change(fleet, session):
    """One is only read. The other is an earlier step's result, which no client could upload."""
    idle = session.add_graph("idle", Tally([24.0]), example=torch.ones(1), prefix="idle.")
    busy = session.add_graph("busy", Tally([25.0]), example=torch.ones(1), prefix="busy.")
    idle.run(value(3))
    session.checkpoint("first")
    busy.run(value(3))
    for number in (72, 25):
        damage(fleet, value(number))
    shutil.rmtree(fleet.cache / "blobs")
    session.checkpoint("second")
    empty_the_worker(fleet)
    assert [graph.run(value(1))["output"] for graph in (idle, busy)] == [72 + 24, 75 + 25]


def test_a_checkpoint_mends_an_idle_optimisers_state(fleet, session):
    def add(name, factor):
        optimizer = {"name": "SGD", "lr": 1, "momentum": 0.5}
        options = {"example": torch.ones(1), "optimizer": optimizer, "prefix": name}
        return session.add_graph(name, Loss(factor), **options)

    idle, busy = add("idle", 260.0), add("busy", 270.0)
    idle.run(value(26))
    session.checkpoint("first")
    busy.run(value(27))
    damage(fleet, value(26))
    session.checkpoint("second")
    empty_the_worker(fleet)
    idle.run(value(1))
    assert session.get_variable("idlefactor") == 260 - 26 - (26 / 2 + 1)


def test_a_checkpoint_mends_a_variable_from_the_workers_cache(fleet, session):
    session.add_graph("lowered", toys.scale(28.001), precision="bf16", prefix="a.").run(toys.row(1))
    session.add_graph("g", toys.counter()).run(value(28))
    damage(fleet, value(28.001))
    session.checkpoint("saved")
    assert session.get_variable("a.factor") == value(28.001)


def test_damaged_values_are_not_restored_loaded_forked_or_named(fleet, session):
    graph = session.add_graph("g", Tally([29.0]), example=torch.ones(1))
    graph.run(value(3))
    harmed = session.checkpoint("harmed")
    for copy_current in (session.checkpoint, session.fork):
        damage(fleet, value(87))
        with pytest.raises(graphmill.NotFound, match=r"'total'.*damaged"):
            copy_current(f"{session.name}-copy")
        session.set_variable("total", value(87))
    graph.run(value(1))
    for take_up in (
        session.restore,
        session.load_variables,
        lambda checkpoint: session.fork(f"{session.name}-copy", checkpoint),
    ):
        damage(fleet, value(87))
        with pytest.raises(graphmill.NotFound, match=r"'total'.*damaged"):
            take_up(harmed)
        User(fleet.url).upload(bytes(value(87)))
    assert session.get_variable("total") == 87 + 29


def test_doctor_names_each_damaged_blob_and_changes_nothing(fleet, session):
    def faults():
        outcome = command("doctor", "--verify", "--json", "--url", fleet.url)
        checks = [check for check in json.loads(outcome.out) if check["status"] == "fault"]
        assert outcome.status == bool(checks)
        return {name: check for check in checks for name in harmed if name in check["detail"]}

    tally = session.add_graph("tally", Tally([31.0]), example=torch.ones(1))
    tally.run(value(3))
    session.checkpoint("third")
    x = np.full((1, 20_000), 32, np.float32)
    wide = session.add_graph("wide", toys.wide_scale(), prefix="wide.")
    ended = wide.submit(x)
    ended.wait()
    session.pause()
    waiting = wide.submit(x + 1)
    good = [bytes(value(93)), bytes(2 * x), bytes(x + 1)]
    harmed = variable, output, given = [damage(fleet, data) for data in good]
    with pytest.raises(graphmill.NotFound):
        ended.result()

    found = faults()
    assert f"'total' in checkpoint 'third' of session '{session.name}'" in found[variable]["detail"]
    assert f"output of job {ended.id}" in found[output]["detail"]
    assert f"input of job {waiting.id}" in found[given]["detail"]
    assert "restore" in found[variable]["remedy"]
    assert faults() == found
    for data in good:
        User(fleet.url).upload(data)
    assert faults() == {}
