import os
import subprocess
import sys
import tempfile
from pathlib import Path

from graphmill_worker.supervision import scratch

WORKER = """
import os
from graphmill_worker.supervision import scratch

scratch.claim()
print(os.environ["TMPDIR"], flush=True)
input()
"""


def test_a_folder_lasts_as_long_as_its_process_and_no_longer(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", WORKER], env=environment, **pipes) as worker:
        (build := Path(worker.stdout.readline().strip(), "build.so")).touch()
        (bystander := tmp_path / "other").mkdir()
        scratch.sweep()
        assert build.exists()
        worker.kill()
    scratch.sweep()
    assert list(tmp_path.iterdir()) == [bystander]
