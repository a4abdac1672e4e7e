"""`python -m graphmill_worker` runs one worker for each device, as the environment says."""

import sys

from graphmill_models import logs
from graphmill_models.errors import Error
from graphmill_models.settings import WorkerSettings
from graphmill_worker.supervision.supervisor import Supervisor


def main() -> int:
    try:
        settings = WorkerSettings.from_environment()
        logs.configure(settings.log_format, settings.log_level, [settings.token])
        return Supervisor(settings).run()
    except Error as error:
        print(f"graphmill worker: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
