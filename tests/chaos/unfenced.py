"""A scheduler that believes every report, lease or no lease. The checker must catch it.

Each report comes again a few reports later. A partition would bring a late one only by chance.
"""

import sys
from collections import defaultdict, deque
from unittest.mock import Mock, patch

from graphmill_models.api import stacks
from graphmill_scheduler.__main__ import main
from graphmill_scheduler.db.rows import Ending
from graphmill_scheduler.db.statements import Statement
from graphmill_scheduler.fleet import reports
from graphmill_scheduler.jobs import endings, results, transitions
from graphmill_scheduler.jobs.bodies import OUTCOMES

LATE_BY = 5

fenced, taken = reports.accept, deque()


def accept(tx, deliveries):
    if len(taken) > LATE_BY:
        believe(tx, taken.popleft())
    taken.extend(one.report for one in deliveries)
    return fenced(tx, deliveries)


def believe(tx, report):
    outcomes = {
        o.id: o for o in stacks.spread(report.outcomes) if o.status in ("succeeded", "failed")
    }
    ended = [
        job for job in results.jobs(tx, list(outcomes)) if job.status in ("succeeded", "failed")
    ]
    # The legal transitions are the second fence.
    from_anywhere = defaultdict(lambda: Statement(transitions._end))
    with patch.multiple(transitions, _move=Mock(), _END_FROM=from_anywhere):
        OUTCOMES.drop(tx, [job.id for job in ended])
        endings.end(tx, [Ending(job, outcomes[job.id]) for job in ended])


if __name__ == "__main__":
    reports.accept = accept
    sys.exit(main())
