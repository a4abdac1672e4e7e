"""The supervisor starts each device's template as `python -m graphmill_worker.process`."""

import gc
import importlib
import logging
import sys
from typing import NoReturn

from graphmill_models import logs
from graphmill_models.settings import WorkerSettings
from graphmill_worker.supervision import scratch, templates
from graphmill_worker.supervision.exits import Exit, leave

log = logging.getLogger("graphmill_worker.process")


def main(ids: str, news: str, holder: str, device: str, workers_on_device: str) -> NoReturn:
    settings = WorkerSettings.from_environment()
    logs.configure(settings.log_format, settings.log_level, [settings.token], device=device)
    scratch.claim()
    # Collections during the imports find little, and are a seventh of the start.
    gc.disable()
    # A broken installation must end as `CANNOT_START`, which the supervisor does not retry.
    try:
        from graphmill_worker.process import incarnation

        if device != "cpu":
            importlib.import_module("graphmill_worker.devices.cuda")  # Once, for every restart.
    except Exception as error:
        log.debug("while starting", exc_info=True)
        leave(Exit.CANNOT_START, f"cannot start a worker on {device}: {error}")

    def work(worker_id: str) -> NoReturn:
        incarnation.main(worker_id, int(ids), int(holder), device, int(workers_on_device))

    templates.serve(int(ids), int(news), work)


if __name__ == "__main__":
    main(*sys.argv[1:])
