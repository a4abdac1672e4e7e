import json
import subprocess
import sys

import pytest

from graphmill_models.errors import InvalidInput
from graphmill_models.logs import redact
from graphmill_models.settings import SchedulerSettings, WorkerSettings


def test_flag_beats_variable_which_beats_default():
    environment = {"GRAPHMILL_PORT": "1", "GRAPHMILL_HOST": "box", "GRAPHMILL_LEASE_SECONDS": ""}
    settings = SchedulerSettings.from_environment(environment, port=2, host=None)
    assert (settings.port, settings.host, settings.lease_seconds) == (2, "box", 10)


def test_settings_reach_another_process_unchanged(tmp_path):
    settings = SchedulerSettings(home=tmp_path, token="null", heartbeat_seconds=0.25)
    assert SchedulerSettings.from_environment(settings.environment()) == settings


@pytest.mark.parametrize(
    ("text", "size"), [("8GiB", 8 << 30), ("1.5 MB", 1_500_000), ("2Gi", 2 << 30), ("512", 512)]
)
def test_memory_is_read_as_people_write_it(text, size):
    assert WorkerSettings(memory=text).memory_bytes == size


@pytest.mark.parametrize(
    ("kind", "name", "text", "message"),
    [
        (SchedulerSettings, "PORT", "http", "GRAPHMILL_PORT cannot be 'http'"),
        (SchedulerSettings, "LEASE_SECONDS", "1", "at least twice"),
        (SchedulerSettings, "HEARTBEAT_SECONDS", "nan", "cannot be 'nan'"),
        (SchedulerSettings, "LOG_FORMAT", "xml", "GRAPHMILL_LOG_FORMAT"),
        (WorkerSettings, "MEMORY", "lots", "such as 8GiB"),
        (WorkerSettings, "MEMORY", "0", "such as 8GiB"),
        (SchedulerSettings, "TOKEN", "from a file\n", "no space or newline"),
        (SchedulerSettings, "WORKER_TOKEN", "from a file\n", "GRAPHMILL_WORKER_TOKEN must be"),
        (SchedulerSettings, "WORKER_TOKEN", "alone", "so GRAPHMILL_TOKEN must be too"),
        (WorkerSettings, "PROBES", "8472", "a host and a port"),
        (WorkerSettings, "PROBES", "box:65536", "a host and a port"),
        (WorkerSettings, "DEVICES", "cpu,gpu", "'cpu' or 'cuda:N'; got 'gpu'"),
    ],
)
def test_bad_setting_is_refused_with_what_was_expected(kind, name, text, message):
    with pytest.raises(InvalidInput, match=message):
        kind.from_environment({f"GRAPHMILL_{name}": text})


def test_workers_may_not_be_given_the_operators_token():
    with pytest.raises(InvalidInput, match="every worker would be an operator"):
        SchedulerSettings(token="same", worker_token="same")


@pytest.mark.parametrize(
    "url",
    [
        "redis://:hunter2@box",
        "postgresql://me:a@hunter2@box/db",
        "postgresql://me:a/hunter2@box/db",
        "x://box?password=hunter2",
        "x://box?sslpassword=hunter2",
        "redis://box:6379?db=2&password=a@hunter2",
        "postgresql://me:hunter2@box:1,[::1]:2/db?oauth_client_secret=hunter2",
    ],
)
def test_passwords_are_never_shown(url):
    settings = SchedulerSettings(database=url, token="hunter2", worker_token="hunter2 too")
    assert "hunter2" not in redact(url) + repr(settings)
    assert "box" in redact(url)


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_log_record_is_one_line_with_its_fields_and_no_secret(log_format):
    program = f"""
import logging
from graphmill_models import logs
logs.configure({log_format!r}, secrets=["hunter2"], worker="w1")
logging.info("token hunter2 at redis://:swordfish@box\\nforged line", extra={{"job": "1f"}})
"""
    (line,) = subprocess.run(
        [sys.executable, "-c", program], capture_output=True
    ).stderr.splitlines()
    assert b"hunter2" not in line
    assert b"swordfish" not in line
    if log_format == "json":
        assert json.loads(line).items() >= {"job": "1f", "worker": "w1", "level": "info"}.items()
    else:
        assert line.endswith(b"worker=w1 job=1f")
