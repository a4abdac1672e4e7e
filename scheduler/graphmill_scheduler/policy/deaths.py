"""What follows when a worker dies: who pays, how the culprit is found, and how long it waits."""

import math

MAX_DEATHS = 3
"""A job fails when so many workers have died while running nothing else."""

RESTART_SECONDS = 5.0
"""What a death costs the fleet beyond the task's own time: a new process, and reloading."""

PIECES = 32
"""A search for the culprit splits a task so many ways. Halves would take ten rounds, and a round
costs a restart, where a piece costs only a task. This way the largest task takes two."""

FREE_DEATHS = 4
"""One bad job can cause so many in a row, which says nothing about its graph."""

FIRST_REST_SECONDS = 2.0
LONGEST_REST_SECONDS = 60.0


def piece(suspects: int) -> int:
    """How many of so many suspects may share their next task."""
    return math.ceil(suspects / PIECES)


def is_resting(deaths: int, seconds_since_last: float) -> bool:
    """A graph that keeps killing waits twice as long each time. A clock put back ends the wait."""
    if deaths <= FREE_DEATHS:
        return False
    doublings = min(deaths - FREE_DEATHS - 1, 16)
    return 0 <= seconds_since_last < min(FIRST_REST_SECONDS * 2**doublings, LONGEST_REST_SECONDS)
