"""`make chaos`: jobs and faults on real processes, and then the checker's verdict."""

import argparse
import io
import os
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path

# Before torch loads: bit-equality needs equal thread counts here and in the workers.
os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np

from tests.chaos import checker, faults
from tests.chaos.runs import Run


def main():
    parser = argparse.ArgumentParser("python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="of the inputs and the faults")
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--keep", action="store_true", help="keep the logs even if all is well")
    flags = parser.parse_args()
    # As an exception, so that no process outlives the run.
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    folder, began = Path(tempfile.mkdtemp(prefix="graphmill-chaos-")), time.monotonic()
    print(f"seed {flags.seed}, with logs in {folder}", file=sys.stderr)
    plan = faults.plan(np.random.default_rng(flags.seed), flags.faults)
    # A fleet prints its logs as it closes, which is meant for pytest.
    with redirect_stdout(io.StringIO()):
        run = Run(flags.seed, flags.jobs, plan, _announce).perform(folder)
    _summarise(run, time.monotonic() - began)

    verdict = checker.check(run.ledger)
    for name, offenders in vars(verdict).items():
        print(f"{name.replace('_', ' ')}: {len(offenders)}", *offenders[:10], sep="\n  ")
    passed = verdict == checker.Verdict()
    if passed and not flags.keep:
        shutil.rmtree(folder)
    return 0 if passed else 1


def _announce(strike):
    print(f"{strike.at:6.1f} s  {strike.kind}, with {strike.unended} jobs open", file=sys.stderr)


def _summarise(run, seconds):
    feed, strikes = run.ledger.feed, run.strikes
    steps = sum(account.steps or 0 for account in run.ledger.accounts.values())
    print(f"{len(feed)} jobs in {seconds:.0f} s: {_tally(ending.status for ending in feed)}")
    print(f"{steps} training steps took effect")
    print(f"{sum(ending.attempts > 1 for ending in feed)} jobs were leased more than once")
    print(f"{sum(this.rotted for this in run.ledger.rounds)} stored blobs were damaged")
    print(f"{len(strikes)} faults: {_tally(strike.kind for strike in strikes)}")
    print(f"{sum(strike.unended > 0 for strike in strikes)} faults struck with jobs open")


def _tally(names):
    return ", ".join(f"{count} {name}" for name, count in Counter(names).most_common())


if __name__ == "__main__":
    sys.exit(main())
