"""Runs a scheduler with the settings in the environment, until SIGTERM or SIGINT."""

import gc
import os
import resource
import sys
from contextlib import suppress

import uvloop

from graphmill_models import logs
from graphmill_models.errors import Error
from graphmill_models.settings import SchedulerSettings


def main() -> int:
    # Imports and requests make many objects and few cycles, so this comes before both.
    gc.set_threshold(50_000, 20, 20)
    from graphmill_scheduler.app import serve

    try:
        settings = SchedulerSettings.from_environment()
        tokens = [settings.token, settings.worker_token]
        logs.configure(settings.log_format, settings.log_level, tokens)
        # The home or the blobs' folder may exist already, and be open to other users.
        os.umask(0o077)
        _allow_many_connections()
        gc.freeze()  # What the imports made never dies.
        uvloop.run(serve(settings))
    except (Error, OSError) as error:
        print(f"graphmill scheduler: {logs.redact(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _allow_many_connections() -> None:
    """Each waiting caller holds a descriptor, and the usual soft limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS refuses its own hard limit, which is infinite.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


if __name__ == "__main__":
    sys.exit(main())
