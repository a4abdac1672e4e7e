"""The rate at which a model would run, if the processor did only its multiplications and sums."""

import ctypes
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

from benchmarks.findings import Figure
from benchmarks.plans import Plan
from benchmarks.races import RATE

PEAK = "The processor's peak"

_STEPS = 20_000_000
_SOURCE = """
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
typedef float vector __attribute__((vector_size(4 * LANES)));
volatile vector kept;

/* Twelve independent chains, all in registers, keep every multiplier busy. */
#define EACH(F) F(0) F(1) F(2) F(3) F(4) F(5) F(6) F(7) F(8) F(9) F(10) F(11)
#define BEGIN(n) vector sum##n = kept;
#define STEP(n) sum##n = sum##n * factor + term;
#define END(n) kept = sum##n;

extern "C" long spin(long steps) {
    vector factor = kept, term = kept;
    EACH(BEGIN)
    for (long step = 0; step < steps; step++) { EACH(STEP) }
    EACH(END)
    return steps * 12 * LANES * 2;
}
"""


def peak(plan: Plan, operations_per_job: float) -> list[Figure]:
    """In jobs a second, and in float32 operations. Nothing for a GPU, or without `g++`."""
    if plan.device != "cpu" or not shutil.which("g++"):
        return []
    library = plan.folder() / "peak.so"
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC", "-x", "c++"]
    subprocess.run(["g++", *flags, "-", "-o", library], input=_SOURCE.encode(), check=True)
    spin = ctypes.CDLL(str(library)).spin
    spin.argtypes, spin.restype = [ctypes.c_long], ctypes.c_long

    def speed() -> float:
        began = perf_counter()
        done: int = sum(threads.map(spin, [_STEPS] * plan.threads))
        return done / (perf_counter() - began)

    with ThreadPoolExecutor(plan.threads) as threads:
        speeds = [max(speed() for _ in range(5)) for _ in range(plan.rounds)]
    return [
        Figure(PEAK, RATE, [each / operations_per_job for each in speeds], reference=True),
        Figure(f"{PEAK} in float32", "GFLOP/s", [each / 1e9 for each in speeds], reference=True),
    ]
