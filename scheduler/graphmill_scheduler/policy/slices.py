"""Sessions that do not fit a device together take it in slices.

Served in strict turns, two such sessions would evict each other after every task, and the device
would spend its time loading. So a large session that has been loaded keeps its place for ten times
as long as the loading took, as long as it has work.
"""

from collections.abc import Container, Sequence

from msgspec import Struct
from msgspec.structs import replace

SWAPS_IN_A_SLICE = 10
LONGEST_SECONDS = 600.0

SMALL_SHARE = 1 / 16


class Claim(Struct, frozen=True):
    """A session's need for room on a device."""

    session: int
    tenant: str
    priority: int
    memory: int
    in_slice: bool = False
    """It goes on using the device, whoever else waits."""


class Slice(Struct, frozen=True):
    """It is remembered after its time, for as long as its session is thought to be loaded."""

    claim: Claim
    swap: float | None = None
    """The seconds that loading took. None until its first task has ended."""
    began: float = 0.0
    served: float = 0.0
    """When its latest task ended."""

    def holds(self, now: float, running: bool) -> bool:
        """It outlasts a pause as long as a swap, since a client may wait for each result."""
        if self.swap is None:
            return running
        length = min(SWAPS_IN_A_SLICE * self.swap, LONGEST_SECONDS)
        return 0 <= now - self.began < length and (running or now - self.served < self.swap)


def is_small(claim: Claim, budget: int) -> bool:
    """Such a session is quick to load, so it neither gets a slice nor waits for one."""
    return claim.memory <= budget * SMALL_SHARE


def claims(slices: Sequence[Slice], running: Container[int], now: float) -> list[Claim]:
    """After its slice, a session keeps its room only until its task ends. Then turns decide."""
    return [
        replace(s.claim, in_slice=holds)
        for s in slices
        if (holds := s.holds(now, s.claim.session in running)) or s.claim.session in running
    ]


def admits(held: Sequence[Claim], claim: Claim, budget: int) -> bool:
    """Whether a session may use a device now. It may evict its own tenant's less urgent ones."""
    if is_small(claim, budget) or any(o.session == claim.session and o.in_slice for o in held):
        return True
    others = (other for other in held if other.session != claim.session)
    kept = [o for o in others if o.tenant != claim.tenant or o.priority >= claim.priority]
    return claim.memory + sum(other.memory for other in kept) <= budget


def after_lease(slices: Sequence[Slice], claim: Claim, budget: int) -> Sequence[Slice]:
    """A session that must be loaded begins a slice, and pushes out the least recently served."""
    is_loaded = any(
        s.claim.session == claim.session and s.claim.memory >= claim.memory for s in slices
    )
    if is_loaded or is_small(claim, budget):
        return slices
    others = [s for s in slices if s.claim.session != claim.session]
    others.sort(key=lambda s: (s.swap is None, s.served))
    while others and claim.memory + sum(s.claim.memory for s in others) > budget:
        del others[0]
    return [*others, Slice(claim)]


def after_task(slices: Sequence[Slice], session: int, loading: float, now: float) -> list[Slice]:
    """Only a first task sets the length, or a session that always loads would never yield."""

    def served(own: Slice) -> Slice:
        if own.swap is None:
            return Slice(own.claim, swap=loading, began=now, served=now)
        return replace(own, served=now)

    return [served(s) if s.claim.session == session else s for s in slices]
