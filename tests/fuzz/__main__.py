"""`python -m tests.fuzz` prints each call of an allowed operator that kills its process."""

import argparse
import sys

from tests.fuzz.fuzzer import Fuzzer, overloads


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--calls", type=int, default=40, help="for each parameter")
    parser.add_argument("--only", default="", help="a pattern of the operators' names")
    options = parser.parse_args()
    fuzzer, found = Fuzzer(options.seed), {}
    for overload in overloads(options.only):
        found[overload] = findings = fuzzer.fuzz(overload, options.calls)
        for death, call in findings.crashes:
            print(death, *call, flush=True)
    crashes = sum(len(each.crashes) for each in found.values())
    reached = {op.overloadpacket for op, each in found.items() if each.succeeded}
    print(
        "Never succeeded:",
        *sorted({str(op.overloadpacket) for op in found if op.overloadpacket not in reached}),
    )
    print(
        f"{len({op.overloadpacket for op in found})} operators, {len(found)} overloads,",
        f"{sum(each.calls for each in found.values())} calls,",
        f"{sum(each.succeeded for each in found.values())} succeeded,",
        f"{sum(each.too_slow for each in found.values())} too slow, {crashes} crashed",
    )
    return int(crashes > 0)


if __name__ == "__main__":
    sys.exit(main())
