"""`python -m benchmarks [MEASURE ...]`: measures, prints, and updates the performance page."""

import argparse
import os
import signal
import sys
import tempfile
import time
import traceback
from datetime import date
from importlib import import_module
from pathlib import Path

from benchmarks import machines, pages
from benchmarks.findings import Record
from benchmarks.plans import ROOT, Plan

# In the order of running: `memory` fills a database that `backlog` uses.
MEASURES = {
    "tiny": "throughput",
    "lone": "latency",
    "text": "throughput",
    "image": "throughput",
    "embeddings": "embeddings",
    "serving": "serving",
    "generation": "generation",
    "memory": "volume",
    "backlog": "volume",
    "startup": "startup",
    "training": "training",
    "tuning": "tuning",
    "recovery": "recovery",
    "fairness": "fairness",
    "swapping": "swapping",
    "isolation": "isolation",
    "scale": "scale",
}
ROUNDS = 3


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("measures", nargs="*", help=f"any of {', '.join(MEASURES)} (default: all)")
    add("--device", default="cpu", help="cpu or cuda:N (default: cpu)")
    add("--threads", type=int, default=1, help="compute threads of every contestant (default: 1)")
    add("--rounds", type=int, help=f"of each race (default: {ROUNDS}, or 1 with --quick)")
    add("--quick", action="store_true", help="tiny sizes, only to see that it works")
    add("--only-graphmill", action="store_true", help="start no peers")
    add("--render", action="store_true", help="measure nothing; redraw from the stored figures")
    add("--output", type=Path, help="the folder to update (default: docs/, after a full run only)")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.measures if name not in MEASURES]:
        parser.error(f"unknown measure {unknown[0]!r}; expected any of {', '.join(MEASURES)}")
    if arguments.threads < 1:
        parser.error(f"--threads must be at least 1; got {arguments.threads}")
    if arguments.rounds is None:
        arguments.rounds = 1 if arguments.quick else ROUNDS
    if arguments.rounds < 1:
        parser.error(f"--rounds must be at least 1; got {arguments.rounds}")
    if not (arguments.output or arguments.quick or arguments.only_graphmill):
        arguments.output = ROOT / "docs"
    return arguments


def measure(name: str, plan: Plan) -> Record:
    if plan.device == "cpu":
        # Plain loops run in this process, and must have the allocator setting that a worker has.
        import_module("graphmill_worker.devices.cpu").keep_freed_pages()
    began = time.monotonic()
    findings = getattr(import_module(f"benchmarks.measures.{MEASURES[name]}"), name)(plan)
    flags = " --quick" * plan.quick + " --only-graphmill" * plan.only_graphmill
    flags += f" --rounds {plan.rounds}" * (plan.rounds != ROUNDS)
    command = f"python -m benchmarks {name} --device {plan.device} --threads {plan.threads}{flags}"
    machine = machines.describe(plan.device)
    return Record(command, str(date.today()), machine, round(time.monotonic() - began), findings)


def main() -> int:
    arguments = parse()
    if arguments.render:
        pages.update(arguments.output or ROOT / "docs", {})
        return 0
    # Set before torch loads, and inherited by every contestant.
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(arguments.threads)
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    # Ending by an exception is what stops the servers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    failed = []
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        flags = (arguments.quick, arguments.only_graphmill)
        plan = Plan(arguments.device, arguments.threads, *flags, Path(scratch), arguments.rounds)
        for name in (name for name in MEASURES if name in (arguments.measures or MEASURES)):
            print(f"measuring {name}", file=sys.stderr)
            try:
                record = measure(name, plan)
            except Exception:
                traceback.print_exc()
                failed.append(name)
                continue
            pages.show(name, record)
            if arguments.output:
                pages.update(arguments.output, {name: record})
    if failed:
        print(f"these measures failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
