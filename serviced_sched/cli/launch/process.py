"""The process-level parts of `agent` and `up`: the listening socket, signals, logging and exit."""

import errno
import gc
import ipaddress
import json
import logging
import os
import re
import signal
import socket
import sys
import threading
from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal, NoReturn

from serviced_sched.cli.output import escape_controls, escape_lines
from serviced_sched.client.config import DEFAULT_LISTEN, HOST_PATTERN

_ADDRESS = re.compile(
    rf"(?:(?P<host>{HOST_PATTERN})|\[(?P<ipv6>.+)\])?(?::(?P<port>\d{{1,5}}))?", re.ASCII
)
_LISTEN_FIXES = {
    errno.EADDRINUSE: "stop what listens there, or choose another port",
    errno.EACCES: "choose a port above 1023",
}


LogFormat = Literal["text", "json"]
LogLevel = Literal["debug", "info", "warning", "error"]


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        """Escapes the message, since a container's output in it must not fake a log line."""
        return escape_controls(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        """Escapes the traceback that follows the message, for the same reason."""
        return escape_lines(super().format(record))


class _JsonFormatter(logging.Formatter):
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


def split_address(text: str) -> tuple[str, int | None]:
    """Parses HOST, HOST:PORT, :PORT, an IPv6 address or [IPV6]:PORT into a host and a port."""
    with suppress(ValueError):
        return str(ipaddress.ip_address(text)), None
    found = _ADDRESS.fullmatch(text)
    if not found or int(found["port"] or 0) > 65535 or (found["host"] or "").isdecimal():
        raise ValueError(f"{text!r} is not an address; write it like {DEFAULT_LISTEN}")
    host = str(ipaddress.IPv6Address(found["ipv6"])) if found["ipv6"] else found["host"] or ""
    return host, int(found["port"]) if found["port"] else None


def join_address(host: str, port: int | None) -> str:
    """The inverse of `split_address`."""
    if port is None:
        return host
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_unspecified(host: str) -> bool:
    """Returns whether a socket that is bound to this host listens on all addresses."""
    return host in ("", "0.0.0.0", "::")


def url_of(host: str, port: int, *, tls: bool = False) -> str:
    return f"{'https' if tls else 'http'}://{join_address(host, port)}"


def listen_on(address: str) -> socket.socket:
    host, port = split_address(address)
    if port is None:
        raise ValueError(f"{address!r} has no port; write it like {DEFAULT_LISTEN}")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        cause = (error.strerror or "").partition(" (while")[0]  # The rest repeats the address.
        fix = _LISTEN_FIXES.get(error.errno or 0, "give one of this host's own addresses")
        raise ValueError(f"cannot listen on {address}: {cause}; {fix}") from None
    # Each connection inherits this option. Without it, a small reply can wait 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def specific_host(listener: socket.socket) -> str | None:
    """Returns the address that the socket listens on, or None if it listens on all of them."""
    host: str = listener.getsockname()[0]
    return None if ipaddress.ip_address(host).is_unspecified else host


def warm_up() -> None:
    """Loads the code that a scheduler's first command and first cycle would otherwise wait for."""
    from serviced_sched.model.expressions.requirement import parse_requirement
    from serviced_sched.model.host import DEFAULT_STRATEGY
    from serviced_sched.placement.strategies import why_unusable

    parse_requirement('name != ""')
    why_unusable(DEFAULT_STRATEGY, {})


def tune_interpreter() -> None:
    """Tunes Python for a process that holds a whole cluster and passes work between threads."""
    gc.freeze()  # The collector would otherwise search the loaded modules again and again.
    gc.set_threshold(50_000, 20, 100)
    # This is how long a reply from the store may wait for the planner's thread.
    sys.setswitchinterval(0.001)


def watch_stop_signals() -> threading.Event:
    """Returns an event that the first SIGINT, SIGTERM or SIGHUP sets."""
    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            # Setting the event in the handler could deadlock, if the interrupted thread waits on
            # it.
            signal.signal(number, lambda *_: threading.Thread(target=stopping.set).start())
    return stopping


def exit_now(status: int) -> NoReturn:
    """Exits without waiting for background work, such as a pull. The next agent resumes it."""
    logging.shutdown()
    with suppress(OSError):  # The program that reads the pipe gets Ctrl-C too, and may be gone.
        sys.stdout.flush()
    os._exit(status)


def silence_store_log() -> None:
    """The store logs each error that it raises. With no handler, Python would print it twice."""
    store_log = logging.getLogger("serviced_sched.store")
    if not store_log.handlers:
        store_log.addHandler(logging.NullHandler())


def start_logging(level: LogLevel, log_format: LogFormat = "text") -> None:
    """Sets up the log. Libraries log only warnings and errors, since the rest can hold tokens."""
    handler = logging.StreamHandler()
    handler.setFormatter(
        _JsonFormatter()
        if log_format == "json"
        else _TextFormatter("%(asctime)s %(levelname)-7s %(message)s")
    )
    number = logging.getLevelNamesMapping()[level.upper()]
    logging.basicConfig(handlers=[handler], level=max(number, logging.WARNING))
    logging.getLogger("serviced_sched").setLevel(number)
    logging.captureWarnings(True)
    threading.excepthook = _log_crash


def _log_crash(crash: threading.ExceptHookArgs) -> None:
    """Logs a thread's uncaught exception. Python's own report would ignore the log format."""
    name = crash.thread.name if crash.thread else "a thread"
    logging.getLogger(__name__).error("%s failed", name, exc_info=crash.exc_value)
