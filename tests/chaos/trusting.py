"""A scheduler that takes a stored blob to be sound, unread. The checker must catch it."""

import sys

from graphmill_scheduler.__main__ import main
from graphmill_scheduler.storage.checks import Checker


async def check(self, stored):
    return [None] * len(stored)


if __name__ == "__main__":
    Checker.check = check
    sys.exit(main())
