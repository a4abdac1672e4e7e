"""A scheduler that believes every report, lease or no lease. The checker must catch it."""

import sys
from collections import defaultdict
from unittest.mock import Mock, patch

from graphmill_scheduler.__main__ import main
from graphmill_scheduler.db.rows import Ending, Task
from graphmill_scheduler.db.statements import Statement
from graphmill_scheduler.fleet import reports
from graphmill_scheduler.jobs import endings, results, transitions
from graphmill_scheduler.jobs.retention import _DROP_OUTCOMES

fenced = reports.accept


def accept(tx, worker, number, report):
    if tx.get(Task, number):
        return fenced(tx, worker, number, report)
    outcomes = {o.id: o for o in report.outcomes if o.status in ("succeeded", "failed")}
    ended = [
        job for job in results.jobs(tx, list(outcomes)) if job.status in ("succeeded", "failed")
    ]
    # The legal transitions are the second fence, and the key of `outcomes` the third.
    from_anywhere = defaultdict(lambda: Statement(transitions._end))
    with patch.multiple(transitions, _move=Mock(), _END_FROM=from_anywhere):
        tx.run(_DROP_OUTCOMES, ids=[job.id for job in ended])
        endings.end(tx, [Ending(job, outcomes[job.id]) for job in ended])
    return True


if __name__ == "__main__":
    reports.accept = accept
    sys.exit(main())
