import os
import subprocess
import sys

import pytest
from starlette.routing import compile_path

from graphmill_scheduler.http.endpoints import ENDPOINTS
from tests.scheduler.http.scripted import OWNER, EchoWorker, User, open_fleet

CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,"
    "response_schema_conformance,ignored_auth"
)
CONFIG = """
[parameters]
"path.session" = "s"
"path.graph" = "echo"
"path.group" = "g"
"path.job" = "{job}"
"path.worker" = "{worker}"
"query.wait" = 0
"""


@pytest.fixture(scope="module")
def populated(tmp_path_factory):
    with open_fleet(tmp_path_factory.mktemp("openapi"), token=OWNER) as fleet:
        fleet.start_scheduler()
        user = User(fleet.url, OWNER)
        graph = user.add_echo(session="s", max_batch=4)
        user.ok("PUT", "/v1/sessions/s/groups/g", {"graph": "echo"})
        with EchoWorker(fleet).serving() as worker:
            job = user.result(user.submit(graph, [1, "NaN"]))["id"]
            (fleet.folder / "schemathesis.toml").write_text(
                CONFIG.format(job=job, worker=worker.id)
            )
            yield fleet


def test_the_document_is_valid_openapi(populated):
    import schemathesis  # Here, so that only the process that runs this test waits for it.

    document = User(populated.url).ok("GET", "/openapi.json")
    schemathesis.openapi.from_dict(document).validate()
    names = [op["operationId"] for path in document["paths"].values() for op in path.values()]
    assert len(set(names)) == len(names)


@pytest.mark.slow
@pytest.mark.parametrize(
    "selection",
    [
        ["--exclude-method=DELETE", "--exclude-path-regex=/(pause|drain|farewell)$"],
        ["--include-path-regex=/(pause|drain|farewell)$"],
        ["--include-method=DELETE"],
    ],
    ids=["with things to find", "stopping them", "deleting them"],
)
def test_generated_requests_get_the_replies_that_the_document_promises(populated, selection):
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{populated.url}/openapi.json"]
    command += [f"--header=Authorization: Bearer {OWNER}", f"--checks={CHECKS}", *selection]
    command += ["--phases=fuzzing", "--generation-deterministic", "--suppress-health-check=all"]
    command += [f"--max-examples={os.environ.get('GRAPHMILL_TEST_EXAMPLES', 5)}", "--no-shrink"]
    run = subprocess.run(command, cwd=populated.folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_no_path_is_hidden_by_one_that_is_tried_before_it():
    paths = list(dict.fromkeys(endpoint.path for endpoint in ENDPOINTS))
    patterns = [compile_path(path)[0] for path in paths]
    for position, path in enumerate(paths):
        assert not any(pattern.match(path) for pattern in patterns[:position]), path
