"""`python -m graphmill.keeper` is the process that the launcher starts."""

import sys

from graphmill.launcher.keeper import main

if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
