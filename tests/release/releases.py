"""The released versions of Graphmill, taken from this repository's history and run as processes."""

import pickle
import shutil
import subprocess
import sys
from pathlib import Path

from tests.services import clean_environment, require

RELEASES = ["5ee7f7ab0fcf6d6c0f868c5cdc04e7a3989e1d21"]
"""To guard a new release, add its commit here."""

ROOT = Path(__file__).parents[2]
FOLDERS = ("client", "models", "scheduler", "worker")


def unpack(commit, folder):
    """A shallow clone or a source archive lacks the commit."""
    git = [require(shutil.which("git"), "git"), "-C", ROOT]
    archive = subprocess.run([*git, "archive", commit, *FOLDERS, "docs"], capture_output=True)
    require(archive.returncode == 0, f"the history back to commit {commit[:7]}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return Code(folder)


class Code:
    """One version's four packages, which `PYTHONPATH` puts ahead of the installed ones."""

    def __init__(self, root):
        self.root = root
        self.variables = {"PYTHONPATH": ":".join(str(root / name) for name in FOLDERS)}
        # Otherwise every test here would compare today's code with itself, and pass.
        packages = "graphmill, graphmill_models, graphmill_scheduler, graphmill_worker"
        found = self.python("-c", f"import {packages}\nfor p in {packages}: print(p.__file__)")
        assert [Path(file).parents[2] for file in found.splitlines()] == [root] * len(FOLDERS)

    def python(self, *arguments, status=0, **settings):
        """Gives its standard output."""
        done = subprocess.run(
            [sys.executable, "-P", *map(str, arguments)],
            env=clean_environment(**settings) | self.variables,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout


class Program:
    """`program.py` in a process of its own, which pays once for importing torch and exporting."""

    def __init__(self, code, cache):
        self._process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("program.py")],
            env=clean_environment(cache=cache) | code.variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def call(self, function, fleet, *arguments):
        """Calls one of its functions with a client of `fleet`."""
        pickle.dump((function.__name__, fleet.url, fleet.token, arguments), self._process.stdin)
        self._process.stdin.flush()
        failure, value = pickle.load(self._process.stdout)
        assert not failure, failure
        return value

    def close(self):
        self._process.kill()
        self._process.communicate()
