"""What a commit tells its listeners, made without a database."""

import itertools

from graphmill_models.api.jobs import Result
from graphmill_models.errors import Failure
from graphmill_models.ids import job_id
from graphmill_models.jobs import Status, Timings
from graphmill_scheduler.db.effects import Ended

SUBMITTED_AT = 1_800_000_000.0

_numbers = itertools.count(1)


def ended(count=1, *, tenant="default", waited=1.0, ran=0.5, error=None):
    """With `ran=None`, jobs that never started."""
    status, failure = (Status.FAILED, Failure(error)) if error else (Status.SUCCEEDED, None)
    started = ran is not None
    return [
        Ended(
            tenant=tenant,
            number=number,
            result=Result(job_id(number), status, error=failure),
            session="s",
            kind="run",
            worker="w1" if started else None,
            submitted_at=SUBMITTED_AT,
            started_at=SUBMITTED_AT + waited if started else None,
            ended_at=SUBMITTED_AT + waited + (ran or 0),
            timings=Timings(compute=ran) if started else None,
        )
        for number in itertools.islice(_numbers, count)
    ]
