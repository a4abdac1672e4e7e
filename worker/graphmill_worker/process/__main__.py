"""The supervisor starts each worker process as `python -m graphmill_worker.process`."""

import sys

from graphmill_worker.process.incarnation import main

if __name__ == "__main__":
    main(*sys.argv[1:])
