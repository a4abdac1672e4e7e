"""Renders chat templates, which are small programs that a client has uploaded.

Jinja2 would turn one into Python. MiniJinja interprets it over plain data, so it can reach no
object, file or socket. It could still loop or fill the memory, so it runs in a process of its own,
which the system ends at either limit. This file is that process's program too.
"""

import json
import os
import resource
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

from graphmill_models import limits
from graphmill_models.errors import InvalidInput

SECONDS = 2.0
"""Of the processor's time, for one conversation."""
MEMORY_BYTES = 512 * limits.MIB
MOST_CHARACTERS = 2 * limits.TEXT_BYTES


class ChatTemplate:
    """Thread-safe. Its process starts on first use, and ends when this object does."""

    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        self._source, self._special_tokens = source, special_tokens
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None

    def render(self, messages: list[dict[str, str]], today: datetime) -> str:
        """The prompt for the assistant's next turn. Some templates write the date into it."""
        with self._lock:
            reply = self._ask([self._special_tokens | {"messages": messages}, today.isoformat()])
        if "error" in reply:
            raise InvalidInput(f"the model's chat template failed: {reply['error']:.500}")
        return reply["text"]

    def _ask(self, request: object) -> dict[str, str]:
        if self._process and self._process.poll() is not None:  # No conversation's fault.
            self._process = None
            self._stop()
        is_new = self._process is None
        process = self._process = self._process or self._start()
        assert process.stdin
        assert process.stdout
        with suppress(BrokenPipeError):
            for line in [self._source] * is_new + [request]:
                print(json.dumps(line), file=process.stdin, flush=True)
        if (line := process.stdout.readline()).endswith("\n"):
            return dict(json.loads(line))
        self._process = None
        self._stop()
        if process.returncode > 0:
            return {"error": f"its process ended with the status {process.returncode}"}
        return {"error": f"it needs over {SECONDS:g} s or {limits.size_text(MEMORY_BYTES)}"}

    def _start(self) -> "subprocess.Popen[str]":
        # Not the whole environment, which holds the worker's token.
        libraries = {
            name: path for name, path in os.environ.items() if name.endswith("LIBRARY_PATH")
        }
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={"PYTHONPATH": os.pathsep.join(sys.path), **libraries},
            text=True,
        )
        self._stop = weakref.finalize(self, _stop, process)
        return process


def _stop(process: "subprocess.Popen[str]") -> None:
    with suppress(BrokenPipeError), process:
        process.kill()


def _serve() -> None:
    """Reads the template, and then answers each request with one line."""
    import minijinja

    with suppress(ValueError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    source = json.loads(input())
    # The settings and functions that transformers gives a template.
    environment = minijinja.Environment(
        loader={"chat": source}.get,
        trim_blocks=True,
        lstrip_blocks=True,
        debug=False,
        filters={"tojson": _to_json},
        globals={"raise_exception": _refuse, "add_generation_prompt": True, "tools": None},
    )
    for line in sys.stdin:
        values, today = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        try:
            strftime = datetime.fromisoformat(today).strftime
            environment.add_global("strftime_now", lambda form, write=strftime: write(form))
            text = environment.render_template("chat", documents=None, **values)
            if len(text) > MOST_CHARACTERS:
                _refuse(f"it wrote more than {MOST_CHARACTERS:,} characters")
            reply = {"text": text}
        except Exception as error:
            reply = {"error": str(error) or type(error).__name__}
        print(json.dumps(reply), flush=True)


def _to_json(value: Any, ensure_ascii: bool = False, **style: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **style)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


if __name__ == "__main__":
    _serve()
