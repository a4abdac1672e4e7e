"""The parts that every job computes with. A worker has one of each."""

from collections import Counter
from dataclasses import dataclass

from graphmill_worker.devices.events import EventManager
from graphmill_worker.devices.interface import Device
from graphmill_worker.state.memory import Memory


@dataclass(frozen=True)
class Runtime:
    device: Device
    events: EventManager
    memory: Memory
    counters: Counter[str]
