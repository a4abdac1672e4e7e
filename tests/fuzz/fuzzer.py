"""Calls each allowed operator with spoilt arguments, in a child process that it may kill.

A call that ends in a new way, be it only a new message, is kept and spoilt further. So the calls
work their way past an operator's checks, and into its kernel.
"""

import ctypes
import faulthandler
import gc
import mmap
import os
import pickle
import random
import re
import resource
import signal
import warnings
from contextlib import suppress
from typing import NamedTuple

import psutil
import torch

from graphmill_models.graph import operators
from graphmill_models.limits import KIB, MIB
from graphmill_worker.graphs.schemas import overloads_of, resolve_operator
from graphmill_worker.torch_internals import has_kernel, schema_of
from tests.fuzz.arguments import T, plausible, spoilt
from tests.fuzz.calls import Call
from tests.fuzz.starts import start_of

SECONDS_A_CALL = 0.1
"""Of processor time. A longer call is skipped: that is for a job's `time_limit` to end."""
SPARE_MEMORY = 256 * MIB
MOST_DEATHS = 6
"""Of one overload's children, crashed or too slow."""

_SLOT_BYTES, _SLOTS = 64 * KIB, 24
_WAYS = {"op": 80, "backward": 16, "graph": 3, "meta": 1}
"""How often each is taken. The last two reach the same guards, and cost ten times as much."""


class Findings(NamedTuple):
    calls: int
    succeeded: int
    too_slow: int
    crashes: list[tuple[str, Call]]


def overloads(pattern=""):
    packets = [
        resolve_operator(name) for name in sorted(operators.ATEN) if re.search(pattern, name)
    ]
    return [
        overload for packet in packets for overload in overloads_of(packet) if has_kernel(overload)
    ]


class Fuzzer:
    """Make it in a process of its own, since it forks, and sets torch to one thread."""

    def __init__(self, seed):
        self._seed = seed
        self._note = mmap.mmap(-1, 64 * KIB)
        """What the child is about to call, and its counts so far."""
        self._slots = [_before_a_wall() for _ in range(_SLOTS)]
        torch.set_num_threads(1)
        warnings.simplefilter("ignore")
        # What torch loads on first use would otherwise be loaded by every child.
        square = T("float32", (2, 2))
        for way in _WAYS:
            self._call(Call("aten.add.Tensor", {"self": square, "other": square}, way))
        torch.fft.irfft(torch.fft.rfft(square.make() @ square.make()))
        # A child's collector would otherwise copy every page of torch's objects.
        gc.freeze()

    def fuzz(self, overload, effort):
        parameters = schema_of(overload).arguments
        # One that fills an `out` shares its kernel with one that does not.
        calls = effort * len(parameters) // (8 if any(p.is_out for p in parameters) else 1) + 1
        done, succeeded, too_slow, crashes = 0, 0, 0, []
        for life in range(MOST_DEATHS):
            rng = random.Random(f"{self._seed} {overload} {life}")
            death = _in_a_child(self._explore, overload, calls - done, rng)
            count, successes, last = pickle.loads(self._note)
            done, succeeded = done + count, succeeded + successes
            if death == signal.SIGPROF:
                too_slow += 1
            elif death:
                crashes.append((signal.Signals(death).name, last))
            if done >= calls:
                break
        return Findings(done, succeeded, too_slow, crashes)

    def _explore(self, overload, calls, rng):
        parameters, start = schema_of(overload).arguments, start_of(overload)
        sound, refused, successes = [], {}, 0
        for count in range(1, calls + 1):
            if count <= 8 or rng.random() < (0.03 if sound else 0.3):
                arguments = plausible(parameters, rng) | (start if count % 4 else {})
            else:
                from_sound = sound and (not refused or rng.random() < 0.8)
                arguments = rng.choice(sound if from_sound else list(refused.values()))
                for _ in range(rng.choice([1, 1, 2])):
                    arguments = spoilt(arguments, parameters, rng)
            call = Call(str(overload), arguments, rng.choices([*_WAYS], _WAYS.values())[0])
            note = pickle.dumps((count, successes, call))
            self._note[: len(note)] = note
            signal.setitimer(signal.ITIMER_PROF, SECONDS_A_CALL)
            try:
                self._call(call)
            except Exception as error:
                refused.setdefault(re.sub(r"[^a-z ]", "", str(error)[:60]), arguments)
            else:
                successes += 1
                sound.append(arguments)

    def _call(self, call):
        slots = iter(self._slots)

        def place(tensor):
            if not tensor.numel() or (slot := next(slots, None)) is None:
                return tensor
            return slot[-tensor.nbytes :].view(tensor.dtype).view(tensor.shape).copy_(tensor)

        call.run(place)


def _before_a_wall():
    """Bytes that end at a page which may not be touched, so that reading past them crashes."""
    memory = mmap.mmap(-1, _SLOT_BYTES + mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    slot = torch.frombuffer(memory, dtype=torch.uint8, count=_SLOT_BYTES)
    assert not ctypes.CDLL(None).mprotect(
        ctypes.c_void_p(slot.data_ptr() + _SLOT_BYTES), mmap.PAGESIZE, 0
    )
    return slot


def _in_a_child(work, *arguments):
    """The signal that ended it, or 0."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        # LAPACK's and oneDNN's way to refuse an argument may be to exit.
        return -status if status <= 0 else signal.SIGQUIT
    with suppress(BaseException):
        faulthandler.disable()
        # Some kernels print before they fail.
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        memory = psutil.Process().memory_info().vms + SPARE_MEMORY
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        # A corrupted heap can deadlock, which takes no processor time.
        signal.alarm(20)
        work(*arguments)
        os._exit(0)
    os._exit(1)
