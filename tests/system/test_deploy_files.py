"""The scripts and the alert rules, each read by its own tool."""

import os
import subprocess
from pathlib import Path

from tests.services import tool

DEPLOY = Path(__file__).parents[2] / "deploy"


def test_shellcheck_finds_no_fault_in_the_scripts():
    scripts = [*DEPLOY.rglob("*.sh"), *DEPLOY.rglob("*.sbatch")]
    assert len(scripts) == 4
    subprocess.run([tool("shellcheck"), *scripts], check=True)


def test_a_submitters_secrets_do_not_reach_srun(tmp_path):
    for name in ("srun", "graphmill"):
        (tmp_path / name).write_text('#!/bin/sh\necho "$@"; env\n')
        (tmp_path / name).chmod(0o755)
    (tmp_path / "token").write_text("the workers' token")
    secrets = dict.fromkeys(["GRAPHMILL_TOKEN", "GRAPHMILL_DATABASE", "PGPASSWORD"], "hunter2")
    job = dict.fromkeys(["SLURM_JOB_ID", "SLURM_JOB_NUM_NODES", "SLURM_CPUS_PER_TASK"], "1")
    variables = secrets | job | {"PATH": f"{tmp_path}:{os.defpath}", "GRAPHMILL_MEMORY": "1GiB"}
    command = ["bash", DEPLOY / "slurm/worker.sbatch", "unused", tmp_path / "token"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    assert "GRAPHMILL_MEMORY=1GiB" in done.stdout
    assert "hunter2" not in done.stdout + done.stderr
    assert all(f"env -u {name} sbatch" in done.stderr for name in secrets)


def test_promtool_accepts_the_alert_rules():
    subprocess.run([tool("promtool"), "check", "rules", DEPLOY / "alerts.yml"], check=True)
