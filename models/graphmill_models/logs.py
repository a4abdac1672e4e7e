"""Logs, as text or as one JSON object a line, with secrets taken out.

Whatever a record is given as `extra`, such as `{"jobs": ["1f"]}`, becomes a field.
"""

import json
import logging
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Literal

LogFormat = Literal["text", "json"]
LogLevel = Literal["debug", "info", "warning", "error"]

ON_CPU_INSTEAD = "this box has NVIDIA's driver, but jobs will run on the CPU"
"""How that warning begins. A launcher that sends the log to a file repeats it to its user."""

# A password may hold `/` and `@`. Its bound keeps the search linear in a user's text.
_IN_LOGIN = re.compile(r"(://[^:/\s]*:)\S{0,4096}(?=@)")
_IN_QUERY = re.compile(r"(password=|client_secret=|scram_(?:client|server)_key=)[^&\s]*", re.I)
_BUILT_IN = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}
_LIBRARIES = ("alembic", "celery", "kombu", "uvicorn")


def redact(text: str) -> str:
    """The text, without the password of any URL in it."""
    # The query first, or an `@` in it would pass for the end of a login.
    return _IN_LOGIN.sub(r"\1***", _IN_QUERY.sub(r"\1***", text))


def configure(
    log_format: LogFormat = "text",
    level: LogLevel = "info",
    secrets: Iterable[str | None] = (),
    **fields: str,
) -> None:
    """Sends the process's logs to stderr. `fields` are added to every record."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(log_format, [secret for secret in secrets if secret], fields))
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    logging.captureWarnings(True)
    for library in _LIBRARIES:
        logging.getLogger(library).setLevel(max(logging.WARNING, logging.root.level))


class _Formatter(logging.Formatter):
    def __init__(self, log_format: LogFormat, secrets: list[str], fields: dict[str, str]) -> None:
        super().__init__()
        self._log_format, self._secrets, self._fields = log_format, secrets, fields

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level, message = record.levelname.lower(), self._clean(record.getMessage())
        extra = {name: value for name, value in vars(record).items() if name not in _BUILT_IN}
        fields = {
            name: self._clean(value) if isinstance(value, str) else value
            for name, value in (self._fields | extra).items()
        }
        trace = self._clean(self.formatException(record.exc_info)) if record.exc_info else ""
        if self._log_format == "json":
            head = {"time": time, "level": level, "logger": record.name, "message": message}
            tail = {"exception": trace} if trace else {}
            return json.dumps(fields | head | tail, default=lambda value: self._clean(str(value)))
        pairs = [f"{name}={self._clean(str(value))}" for name, value in fields.items()]
        lines = [" ".join([time, f"{level:7}", message, *pairs]), *trace.splitlines()]
        # Users' text can neither forge a line nor steer a terminal.
        return "\n    ".join(
            line if line.isprintable() else line.encode("unicode_escape").decode() for line in lines
        )

    def _clean(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return redact(text)
