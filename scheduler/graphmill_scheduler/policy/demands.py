"""What placement decides on: sessions' demands, workers' loads and tenants' shares."""

from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct

from graphmill_scheduler.policy import slices, speeds
from graphmill_scheduler.policy.slices import Claim
from graphmill_scheduler.policy.speeds import Speed

SLOTS = 2


class Demand(Struct, frozen=True, omit_defaults=True, gc=False):
    """What a session could lease now."""

    session: int
    tenant: str
    priority: int = 0
    served: int = 0
    tasks: int = 1
    seconds: float = 1.0
    """Expected of each task."""
    device: str = "any"
    memory: int = 0
    home: str | None = None
    """The only worker that may serve it."""
    near: str | None = None
    """The worker that ran what it follows in a chain or a stream."""
    alone: bool = False
    """Its jobs are under suspicion, and need a worker to themselves."""
    confined: bool = False
    """Its tenant is."""
    size: int = 0
    """The bytes of input in each task."""
    speeds: dict[str, Speed] = {}
    """Its graph's, by kind of device."""
    since: float = 0.0
    """When it began to wait."""

    def seconds_on(self, kind: str) -> float:
        if (per_byte := speeds.expected(self.speeds, kind)) is not None:
            return per_byte * (self.size or 1)
        return self.seconds if speeds.is_cpu(kind) else self.seconds / speeds.GPU_GUESS

    @property
    def pool(self) -> str:
        """Names the workers that could serve it, if they have the memory."""
        return self.home or (f"{self.tenant}/{self.device}" if self.confined else self.device)

    @property
    def claim(self) -> Claim:
        return Claim(self.session, self.tenant, self.priority, self.memory)


def may_serve(dedicated_to: str | None, tenant: str, confined: bool) -> bool:
    """A dedicated worker serves its own tenant, and a shared one any that is not confined."""
    return dedicated_to == tenant if dedicated_to else not confined


class Hardware(Struct, frozen=True, cache_hash=True):
    device: str
    arch: str
    memory: int
    dedicated_to: str | None = None

    @property
    def kind(self) -> str:
        """Workers of one kind are taken to be equally fast."""
        return f"{self.devices[1]}/{self.arch}"

    @property
    def devices(self) -> tuple[str, ...]:
        """The values of a session's `device` that allow it."""
        return ("any", self.device.partition(":")[0], self.arch)

    @property
    def pools(self) -> list[str]:
        own = [f"{self.dedicated_to}/{device}" for device in self.devices if self.dedicated_to]
        return [*self.devices, *own]

    def matches(self, device: str) -> bool:
        return device in self.devices

    def fits(self, demand: Demand) -> bool:
        allowed = may_serve(self.dedicated_to, demand.tenant, demand.confined)
        return allowed and self.matches(demand.device) and demand.memory <= self.memory


class WorkerLoad(Struct, gc=False):
    """A worker that takes tasks, and how busy it is."""

    worker: str
    hardware: Hardware
    tasks: int = 0
    free_in: float = 0.0
    """Seconds until it is expected to have finished them."""
    claims: tuple[Claim, ...] = ()
    """Of the large sessions that are using it, or are next to."""
    sessions: int = 0
    """How many it holds. Of equally free workers, the emptiest is least likely to evict one."""

    def suits(self, demand: Demand) -> bool:
        return self.worker == demand.home if demand.home else self.hardware.fits(demand)

    def admits(self, demand: Demand) -> bool:
        return not self.claims or slices.admits(self.claims, demand.claim, self.hardware.memory)


class Share(Struct, frozen=True):
    used: float
    weight: float
    debt: float = 0.0
    """Its last task killed a worker. So its next waits for others' turns, and runs alone."""
    served: int = 0
    """Orders tenants by when they last had a lease, or killed a worker."""
    max_devices: int | None = None


class Snapshot(Struct, frozen=True):
    demands: Sequence[Demand]
    loads: Sequence[WorkerLoad]
    shares: Mapping[str, Share]
    residents: Mapping[int, Collection[str]]
    """The workers that hold each session's variables."""
    held: Mapping[str, Collection[str]] = {}
    """For each tenant with a cap, the shared workers on which it has tasks."""
    now: float = 0.0


class Assignment(Struct, frozen=True, gc=False):
    demand: Demand
    worker: str
