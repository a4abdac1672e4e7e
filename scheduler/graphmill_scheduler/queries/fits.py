"""Whether any worker could run a job, however long it waited."""

from sqlalchemy import select

from graphmill_models.limits import size_text
from graphmill_models.sql.tables import WORKERS
from graphmill_scheduler.db.statements import Statement
from graphmill_scheduler.db.transactions import Transaction
from graphmill_scheduler.policy.demands import Hardware, may_serve
from graphmill_scheduler.tenants import tenants

_KINDS = Statement(select(*WORKERS.c["state", "device", "arch", "memory", "tenant"]).distinct())


class Fleet:
    """Read once, to be asked about any number of sessions."""

    def __init__(self, tx: Transaction) -> None:
        self._kinds = [(state, Hardware(*hardware)) for state, *hardware in tx.tuples(_KINDS)]
        self._confined = set(tenants.confined(tx))

    def lacks(self, tenant: str, device: str, memory: int) -> str | None:
        """The worker that such a job must wait for, in words. None if an active one fits."""
        confined = tenant in self._confined
        allowed = [
            pair for pair in self._kinds if may_serve(pair[1].dedicated_to, tenant, confined)
        ]
        if not allowed and confined:
            return f"a worker dedicated to the confined tenant {tenant!r}: none is connected"
        if not allowed:
            return "a worker: none is connected"
        if not (active := [hardware for state, hardware in allowed if state == "active"]):
            return "a worker: all are drained or draining"
        if not (budgets := [hardware.memory for hardware in active if hardware.matches(device)]):
            kinds = ", ".join(sorted({f"{h.device.partition(':')[0]} ({h.arch})" for h in active}))
            return f"a worker with the device {device!r}: no worker fits, as the fleet has {kinds}"
        if memory > max(budgets):
            return (
                f"a worker with more memory: no worker fits, as the graph needs "
                f"{size_text(memory)} and the largest budget is {size_text(max(budgets))}"
            )
        return None
