"""A real Slurm, whose nodes are all this box. It keeps to one folder, and uses no cgroups."""

import os
import re
import secrets
import shutil
import socket
import subprocess

from tests.services import Service, require, wait_until

NODES = ("first", "second")


def program(name):
    return require(shutil.which(name) or shutil.which(name, path="/usr/sbin"), "Slurm")


class Slurm:
    """Its ports are fixed, so it needs a network namespace of its own."""

    def __init__(self, folder, fleet):
        self.folder = folder
        self.environment = {"SLURM_CONF": str(folder / "slurm.conf")}
        self._configure()
        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        flags = [f"--{flag}={folder}/munge.{name}" for flag, name in files.items()]
        munge = [program("munged"), "--foreground", "--force", *flags]
        fleet.adopt(Service(munge, folder / "munge.log", (folder / "munge.socket").exists)).start()
        daemons = {"slurmctld": [program("slurmctld"), "-D", "-c"]}
        daemons |= {node: [program("slurmd"), "-D", "-N", node] for node in NODES}
        for name, command in daemons.items():
            fleet.adopt(Service(command, folder / f"{name}.log", env=self.environment)).start()
        wait_until(lambda: self.run("sinfo", "--noheader", "--format=%T") == "idle", "the nodes")

    def run(self, name, *arguments, **variables):
        command, environment = [program(name), *map(str, arguments)], self.environment | variables
        return subprocess.check_output(command, cwd=self.folder, env=environment, text=True).strip()

    def state(self, job):
        return re.search(r"JobState=(\w+)", self.run("scontrol", "show", "job", job))[1]

    def wait_for_end(self, job):
        wait_until(lambda: not self.run("squeue", "--noheader"), f"Slurm's job {job} to end")
        return self.state(job)

    def _configure(self):
        folder = self.folder
        (key := folder / "munge.key").touch(mode=0o600)
        key.write_bytes(secrets.token_bytes(128))
        (folder / "state").mkdir()
        lines = f"""
            ClusterName=test
            SlurmctldHost={socket.gethostname().partition(".")[0]}(127.0.0.1)
            AuthInfo=socket={folder}/munge.socket
            StateSaveLocation={folder}/state
            SlurmctldPidFile={folder}/slurmctld.pid
            SlurmdPidFile={folder}/%n.pid
            SlurmdSpoolDir={folder}/%n
            SlurmdParameters=config_overrides
            ProctrackType=proctrack/linuxproc
            SelectType=select/cons_tres
            SelectTypeParameters=CR_CPU_Memory
            SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
            DefMemPerCPU=500
            MailProg=/bin/true
            GresTypes=gpu
            PreemptType=preempt/partition_prio
            PreemptMode=CANCEL
            PartitionName=spare Nodes=ALL PriorityTier=1 Default=YES
            PartitionName=urgent Nodes=ALL PriorityTier=2
        """.split("\n")
        size = "CPUs=8 RealMemory=8000 Gres=gpu:2"
        lines += [
            f"NodeName={node} NodeHostname=localhost NodeAddr=127.0.0.1 Port={port} {size}"
            for port, node in enumerate(NODES, 7000)
        ]
        (folder / "slurm.conf").write_text("\n".join(map(str.strip, lines)) + "\n")
        # Slurm counts a GPU only if it has a file.
        for number in range(2):
            os.symlink(os.devnull, folder / f"gpu{number}")
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1] Flags=no_gpu_env\n")
        (folder / "plugstack.conf").touch()
