import json
from contextlib import closing

import pytest

from graphmill_models.broker.consumers import celery_settings
from graphmill_models.broker.publisher import Publisher, nudge, task_message
from graphmill_models.errors import InvalidInput, Unavailable


def test_messages_keep_their_order_in_a_folder_until_its_queue_is_deleted(tmp_path):
    publisher = Publisher(f"filesystem://{tmp_path}", "")
    publisher.send(task_message("w", "build", 1, b"abc"))
    publisher.send(task_message("w", "checkpoint", 2, None))
    publisher.send(nudge("w"))
    messages = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("*/*"))]
    assert [(each["headers"]["task"], json.loads(each["body"])[0]) for each in messages] == [
        ("graphmill.build", [1, "YWJj"]),
        ("graphmill.run", [2, None]),
        ("graphmill.nudge", []),
    ]
    publisher.delete_queue("w")
    assert list(tmp_path.iterdir()) == []


def test_publisher_gives_up_on_a_frozen_redis_and_carries_on_after_a_restart(fleet):
    with closing(Publisher(fleet.redis.url, "mill:")) as publisher, fleet.redis.connect() as redis:
        publisher.send(nudge("w"))
        fleet.redis.freeze()
        with pytest.raises(Unavailable, match=str(fleet.redis.port)):
            publisher.send(nudge("w"))
        fleet.redis.restart()
        publisher.ping()
        publisher.send(nudge("w"))
        assert redis.keys() == [b"mill:worker.w"]
        publisher.delete_queue("w")
        assert redis.keys() == []


def test_errors_leave_out_the_password(redis_url):
    with pytest.raises(Unavailable) as refused:
        Publisher(redis_url.replace("//", "//nobody:hunter2@"), "").ping()
    with pytest.raises(InvalidInput, match="redis://HOST") as unknown:
        Publisher("amqp://guest:hunter2@box", "")
    assert "hunter2" not in f"{refused.value} {unknown.value}"


@pytest.mark.parametrize("query", ["colour=red", "db=two", "ssl_ca_certs=/etc/ca.pem"])
def test_option_that_redis_cannot_take_is_refused(query):
    for read in (Publisher, celery_settings):
        with pytest.raises(InvalidInput, match=query) as refusal:
            read(f"redis://box?{query}&password=hunter2", "")
        assert "hunter2" not in str(refusal.value)


def test_celerys_tools_find_the_querys_login_and_database_in_the_url():
    settings = celery_settings("redis://[::1]/1?db=2&password=a%40b", "")
    assert settings["broker_url"] == "redis://:a%40b@[::1]:6379/2"


def test_tls_to_redis_verifies_the_certificate(monkeypatch):
    monkeypatch.setenv("GRAPHMILL_CA_FILE", "/etc/ca.pem")
    assert celery_settings("rediss://box:6380/0", "")["broker_use_ssl"] == {
        "ssl_cert_reqs": "required",
        "ssl_check_hostname": True,
        "ssl_ca_certs": "/etc/ca.pem",
    }
