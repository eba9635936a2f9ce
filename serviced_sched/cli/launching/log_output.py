"""An agent's log, as text or as one JSON object on each line."""

import json
import logging
import threading
from datetime import UTC, datetime
from typing import Literal

from serviced_sched.cli.output import printable, printable_lines

LogFormat = Literal["text", "json"]
LogLevel = Literal["debug", "info", "warning", "error"]


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        """A message may quote a container's output, which must not forge a line."""
        return printable(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        """So may the traceback that follows it."""
        return printable_lines(super().format(record))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def start_logging(level: LogLevel, form: LogFormat = "text") -> None:
    """Libraries say no more than warnings, since their chatter can hold tokens."""
    handler = logging.StreamHandler()
    handler.setFormatter(
        _Json() if form == "json" else _Text("%(asctime)s %(levelname)-7s %(message)s")
    )
    number = logging.getLevelNamesMapping()[level.upper()]
    logging.basicConfig(handlers=[handler], level=max(number, logging.WARNING))
    logging.getLogger("serviced_sched").setLevel(number)
    logging.captureWarnings(True)
    threading.excepthook = _log_crash


def _log_crash(crash: threading.ExceptHookArgs) -> None:
    """Python's own report would bypass the format."""
    name = crash.thread.name if crash.thread else "a thread"
    logging.getLogger(__name__).error("%s failed", name, exc_info=crash.exc_value)
