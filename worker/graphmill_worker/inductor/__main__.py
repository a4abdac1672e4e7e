"""Compiles the request in the folder that it is given, for as long as its input stays open."""

import gc
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

_LONGEST_REASON = 300


def main(folder: Path) -> None:
    threading.Thread(target=_end_with_parent, args=(folder,), daemon=True).start()
    gc.set_threshold(50_000, 20, 20)  # Imports make many objects and few cycles.
    # Importing torch takes seconds, during which the worker may die too.
    import msgspec

    from graphmill_worker.builds.artefacts import CompileRequest
    from graphmill_worker.builds.compiler import FAILURE_FILE, PACKAGE_FILE, REQUEST_FILE
    from graphmill_worker.inductor.packages import compile_package

    try:
        request = msgspec.json.decode((folder / REQUEST_FILE).read_bytes(), type=CompileRequest)
        compile_package(request, folder / PACKAGE_FILE)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:_LONGEST_REASON]
        (folder / FAILURE_FILE).write_text(f"{type(error).__name__}: {reason}")


def _end_with_parent(folder: Path) -> None:
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(folder, ignore_errors=True)
    # The group is this process's own, and holds the C++ compiler too.
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
