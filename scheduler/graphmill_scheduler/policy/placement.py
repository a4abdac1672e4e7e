"""Whose task is placed next. `slots` then finds it a worker.

Tenants take turns by their weighted device time. Within a tenant, the most urgent session goes
first, and equally urgent ones take turns.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Collection

from msgspec.structs import replace

from graphmill_scheduler.policy.demands import Assignment, Demand, Share, Snapshot
from graphmill_scheduler.policy.slots import Slots


def place(snapshot: Snapshot) -> list[Assignment]:
    slots = Slots(snapshot)
    queues: dict[str, list[tuple[int, int, int, int, Demand]]] = defaultdict(list)
    for d in snapshot.demands:
        if snapshot.shares[d.tenant].debt:
            d = replace(d, alone=True, tasks=1)
        queues[d.tenant].append((-d.priority, 0, d.served, d.session, d))
    for queue in queues.values():
        heapq.heapify(queue)
    waiting = {name: snapshot.shares[name] for name in queues}
    turns = sorted((_turn(share, waiting.values()), name) for name, share in waiting.items())

    assignments = []
    while turns and slots.room:
        used, tenant = heapq.heappop(turns)
        queue = queues[tenant]
        urgency, given, served, session, demand = heapq.heappop(queue)
        if worker := slots.assign(demand, remaining=demand.tasks - given):
            assignments.append(Assignment(demand, worker))
            used += demand.seconds / snapshot.shares[tenant].weight
            if given + 1 < demand.tasks:
                heapq.heappush(queue, (urgency, given + 1, served, session, demand))
        elif slots.is_at_cap(tenant):
            continue
        if queue:
            heapq.heappush(turns, (used, tenant))
    return assignments


def _turn(share: Share, waiting: Collection[Share]) -> float:
    """However much a killer is owed, those who have waited through its restart go before it."""
    if not share.debt:
        return share.used
    held_up = (other for other in waiting if other.served < share.served)
    behind = (math.nextafter(other.used + other.debt, math.inf) for other in held_up)
    return max([share.used + share.debt, *behind])
