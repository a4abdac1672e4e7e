"""`deploy/slurm/worker.sbatch`, submitted to a real Slurm."""

import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from graphmill_models.limits import MIB
from tests.cluster import Fleet
from tests.services import family, wait_until
from tests.system import drains, gated
from tests.system.namespaces import loopback_alone
from tests.system.slurm import Slurm

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "deploy/slurm/worker.sbatch"
TOKEN, WORKER_TOKEN = "the-operators-token", "the-workers-token"


@pytest.fixture(scope="module")
def site():
    with loopback_alone(), ExitStack() as endings:
        # A short path, for the sockets in it.
        folder = Path(endings.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        fleet = endings.enter_context(Fleet(folder, token=TOKEN, worker_token=WORKER_TOKEN))
        scheduler = fleet.start_scheduler(wait=False)
        site = Site(fleet, Slurm(folder, fleet))
        scheduler.wait_ready()
        yield site
        for log in folder.glob("graphmill-*.log"):
            print(f"--- {log.name}\n{log.read_text()}")


class Site:
    def __init__(self, fleet, slurm):
        self.client, self.url, self.folder = fleet.client, fleet.url, fleet.folder
        self.slurm = slurm
        (self.folder / "a token").write_text(f"{WORKER_TOKEN}\n")
        (self.folder / "scratch").mkdir()
        self._variables = gated.environment(self.folder) | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "TMPDIR": str(self.folder / "scratch"),
            # Whoever submits it may well have this set.
            "GRAPHMILL_TOKEN": TOKEN,
        }

    def lend(self, *flags, token="a token", **variables):
        arguments = ["--parsable", *flags, SCRIPT, self.url, token]
        return self.slurm.run("sbatch", *arguments, **self._variables | variables)

    def wait_for_end(self, job):
        """It must leave nothing on the node."""
        state = self.slurm.wait_for_end(job)
        assert not list(self.folder.glob("scratch/*"))
        return state

    def log(self, job):
        path = self.folder / f"graphmill-{job}.log"
        return path.read_text() if path.exists() else ""


def shell_of(worker):
    return next(each for each in psutil.Process(worker.pid).parents() if each.name() == "bash")


def test_a_missing_token_is_named(site):
    job = site.lend(token="missing")
    assert site.wait_for_end(job) == "FAILED"
    assert "cannot read a token" in site.log(job)


def test_gpus_that_are_not_there_are_not_replaced_by_the_cpu(site):
    job = site.lend("--gpus-per-node=2", CUDA_VISIBLE_DEVICES="0")
    assert site.wait_for_end(job) == "FAILED"
    assert "there is no device cuda:1" in site.log(job)


def test_each_node_gets_a_worker_within_its_share_and_drains_when_it_is_taken(site):
    job = site.lend("--nodes=2", "--cpus-per-task=3")
    wait_until(lambda: site.log(job).count("ready on") == 2, "both workers")
    for worker in (workers := site.client.workers()):
        drains.check_is_no_operator(worker, site.url, TOKEN)
        assert (worker.device, worker.memory_bytes) == ("cpu", 750 * MIB)
    variables = [psutil.Process(worker.pid).environ() for worker in workers]
    shares = {(each["SLURMD_NODENAME"], each["OMP_NUM_THREADS"]) for each in variables}
    assert shares == {("first", "3"), ("second", "3")}

    # Later releases of Slurm signal no other process, if they track them by cgroup.
    shell_of(workers[0]).terminate()
    wait_until(lambda: len(site.client.workers()) == 1, "one node's worker to leave")

    with drains.checked(site.client, site.folder) as drain:
        site.slurm.run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=:")
        drain.wait_for_start()
        # A preemption's own two signals may arrive as one.
        for process in family(shell_of(drain.worker).pid):
            process.terminate()
        wait_until(lambda: "srun: forcing job termination" in site.log(job))
    assert site.wait_for_end(job) == "PREEMPTED"
    assert site.log(job).count(" drained ") == 2


def test_an_allocation_drains_before_its_time_is_up(site):
    job = site.lend()
    with drains.checked(site.client, site.folder):
        site.slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=2")
    assert site.wait_for_end(job) == "COMPLETED"
