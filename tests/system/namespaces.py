"""Network namespaces of a test's own. They need root's rights."""

import ctypes
import os
import secrets
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress

from tests.services import require


def ip(words):
    return subprocess.check_output(["ip", *words.split()], text=True)


@contextmanager
def inside(namespace):
    """Moves this thread there, with the sockets and threads that it then makes."""

    def enter(file):
        assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0

    with open("/proc/thread-self/ns/net") as before, open(f"/run/netns/{namespace}") as there:
        enter(there)
        try:
            yield
        finally:
            enter(before)


@contextmanager
def loopback_alone():
    """For servers whose ports are fixed, or that listen on every address. None outlives it."""
    require(shutil.which("ip") and os.geteuid() == 0, "iproute2, with root's rights,")
    namespace = f"graphmill-{secrets.token_hex(6)}"
    ip(f"netns add {namespace}")
    try:
        ip(f"-n {namespace} link set lo up")
        # Some look-ups find nothing on a box whose only address is 127.0.0.1.
        ip(f"-n {namespace} address add 127.0.0.2/8 dev lo")
        with inside(namespace):
            yield
    finally:
        # Such as a Slurm job, which is no descendant of the daemon that started it.
        for pid in {*map(int, ip(f"netns pids {namespace}").split())} - {os.getpid()}:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        ip(f"netns delete {namespace}")
