import shutil
from contextlib import closing
from types import SimpleNamespace

import pytest
import trustme

from graphmill_models.api.sessions import LIST_SESSIONS, ListSessions
from graphmill_models.errors import Unavailable
from graphmill_models.http.transport import Transport
from tests.scheduler.http.scripted import EchoWorker, User
from tests.services import Redis, spare_port, wait_until


@pytest.fixture
def pem(tmp_path):
    names = ("ca", "other_ca", "cert", "key")
    pem = SimpleNamespace(**{name: tmp_path / f"{name}.pem" for name in names})
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(pem.ca)
    trustme.CA().cert_pem.write_to_path(pem.other_ca)
    certificate.cert_chain_pems[0].write_to_path(pem.cert)
    certificate.private_key_pem.write_to_path(pem.key)
    return pem


def test_the_scheduler_serves_those_who_trust_its_certificate(idle, pem, monkeypatch):
    monkeypatch.setenv("GRAPHMILL_CA_FILE", str(pem.ca))
    url = idle.start_scheduler(tls_cert=pem.cert, tls_key=pem.key).url
    with closing(Transport(url)) as transport:
        assert transport.call(LIST_SESSIONS, ListSessions()).sessions == []
    monkeypatch.delenv("GRAPHMILL_CA_FILE")
    with pytest.raises(Unavailable, match="GRAPHMILL_CA_FILE"):
        Transport(url).call(LIST_SESSIONS, ListSessions())
    with pytest.raises(ConnectionError):
        User(url).send("GET", "/healthz")


def test_tasks_go_only_to_a_redis_whose_certificate_is_trusted(idle, pem):
    redis, port = idle.adopt(Redis(idle.folder)), spare_port()
    redis.command += ["--tls-port", str(port), "--tls-auth-clients", "no"]
    redis.command += ["--tls-cert-file", str(pem.cert), "--tls-key-file", str(pem.key)]
    redis.start()
    settings = {"broker": f"rediss://127.0.0.1:{port}/0", "port": idle.port}
    wary = idle.start_scheduler(ca_file=pem.other_ca, **settings)
    user, worker = User(idle.url), EchoWorker(idle)
    user.submit(user.add_echo())
    wait_until(lambda: "CERTIFICATE_VERIFY_FAILED" in wary.output(), "the refusal")
    wary.kill()
    idle.start_scheduler(ca_file=pem.ca, **settings)
    with redis.connect() as connection:
        wait_until(lambda: worker.heartbeat() and connection.keys(f"*{worker.id}"), "the task")


def test_only_a_postgresql_whose_certificate_is_trusted_is_used(idle, pem, own_postgres):
    data = own_postgres.folder / "data"
    for source, copy in ((pem.cert, data / "server.crt"), (pem.key, data / "server.key")):
        shutil.copy(source, copy)
        shutil.chown(copy, data.stat().st_uid)
        copy.chmod(0o600)
    own_postgres.command.append("--ssl=on")
    own_postgres.restart()
    url = own_postgres.url("postgres") + "?sslmode=verify-full&sslrootcert="
    trusting = idle.start_scheduler(database=f"{url}{pem.ca}")
    assert User(trusting.url).ok("PUT", "/v1/sessions/s")["name"] == "s"
    wary = idle.start_scheduler(wait=False, database=f"{url}{pem.other_ca}")
    assert wary.wait() == 1
    assert "certificate verify failed" in wary.output()
