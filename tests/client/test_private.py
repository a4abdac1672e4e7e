from pathlib import Path
from urllib.parse import urlsplit

import pytest

from graphmill.launcher import private
from graphmill_models.settings import SchedulerSettings


@pytest.fixture(autouse=True)
def redis_is_installed(monkeypatch):
    monkeypatch.setattr(private, "redis_program", lambda: "redis-server")


def test_broker_of_a_loopback_scheduler_opens_no_port(tmp_path_factory):
    broker = private.broker(SchedulerSettings(home=tmp_path_factory.mktemp("h")))
    assert broker.url.startswith("redis+socket:///")
    assert "port 0" in Path(broker.command[-1]).read_text().splitlines()


def test_broker_for_other_boxes_has_a_lasting_password_that_no_listing_shows(tmp_path_factory):
    settings = SchedulerSettings(home=tmp_path_factory.mktemp("h"), host="0.0.0.0", port=9000)
    broker = private.broker(settings)
    url, config = urlsplit(broker.worker_url), Path(broker.command[-1])
    assert url.port == 9001
    assert f"requirepass {url.password}" in config.read_text().splitlines()
    assert url.password not in " ".join(broker.command)
    for path in (config, settings.home / "broker-password"):
        assert path.stat().st_mode & 0o077 == 0
    assert private.broker(settings) == broker
