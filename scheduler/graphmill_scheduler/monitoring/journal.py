"""Logs how jobs end: failures always, and the rest at the debug level."""

import logging
from collections import defaultdict
from typing import Any

from graphmill_models.ids import job_id
from graphmill_models.jobs import Status
from graphmill_scheduler.db.effects import Effects

log = logging.getLogger(__name__)

JOBS_A_LINE = 100
REASON_CHARACTERS = 2000


def on_commit(effects: Effects) -> None:
    """Jobs that ended alike share a line, so that a mass failure cannot stall the scheduler."""
    ended = effects.ended
    if not log.isEnabledFor(logging.DEBUG):
        failed = Status.FAILED
        ended = [job for job in ended if job.result.status is failed]
    alike = defaultdict[Any, list[str]](list)
    for job in ended:
        result = job.result
        fate = (result.status, result.error, job.tenant, job.session, job.worker)
        alike[fate] += map(job_id, job.numbers)
    for (status, error, tenant, session, worker), ids in alike.items():
        level = logging.WARNING if status is Status.FAILED else logging.DEBUG
        reason = f": {error.error[:REASON_CHARACTERS]}" if error else ""
        place = {"tenant": tenant, "session": session} | ({"worker": worker} if worker else {})
        for start in range(0, len(ids), JOBS_A_LINE):
            jobs = ids[start : start + JOBS_A_LINE]
            subject = "a job" if len(jobs) == 1 else f"{len(jobs)} jobs"
            fields = {"jobs": jobs, "status": status.value, **place}
            log.log(level, "%s %s%s", subject, status.value, reason, extra=fields)
