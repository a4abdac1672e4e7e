import os
import subprocess
import sys

import pytest

from graphmill_models.api.protocol import Welcome
from graphmill_models.errors import InvalidInput, Unavailable
from graphmill_worker.process import inbox
from tests.services import spare_port


def join(broker):
    return inbox.Inbox("http://127.0.0.1:8470", "w", Welcome(broker, "", 1, 10))


@pytest.mark.parametrize(
    "broker",
    ["filesystem://{folder}", "redis+socket://{folder}/r.sock", "redis://127.0.0.1:{port}"],
)
def test_worker_says_why_it_cannot_use_another_boxs_private_broker(broker, tmp_path, monkeypatch):
    monkeypatch.setattr(inbox, "_is_this_box", lambda host: False)
    with pytest.raises(InvalidInput, match="graphmill up --host"):
        join(broker.format(folder=tmp_path, port=spare_port()))


@pytest.mark.parametrize("broker", ["filesystem://{home}/broker", "redis+socket://{home}/r/r.sock"])
def test_worker_says_the_same_of_a_private_broker_in_another_users_home(broker, tmp_path):
    (home := tmp_path / "home").mkdir(mode=0)
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        with pytest.raises(InvalidInput, match="graphmill up --host"):
            join(broker.format(home=home))
    finally:
        os.seteuid(user)
        home.rmdir()


def test_broker_that_is_merely_down_is_worth_another_try(tmp_path):
    with pytest.raises(Unavailable):
        join(f"redis+socket://{tmp_path}/r.sock")


def test_unspecified_broker_host_means_the_schedulers():
    assert inbox._as_seen_from_here("redis://:pw@0.0.0.0:8471", "box") == "redis://:pw@box:8471"
    assert inbox._as_seen_from_here("redis://0.0.0.0:8471", "::1") == "redis://[::1]:8471"
    assert inbox._as_seen_from_here("redis://other:6379", "box") == "redis://other:6379"


def test_a_broken_transport_is_found_on_import_and_so_before_joining():
    script = "import sys; sys.modules['kombu.transport.redis'] = None"
    script += "; import graphmill_worker.process.inbox"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ModuleNotFoundError: import of kombu.transport.redis" in done.stderr
