"""What `agent` and `up` share: the socket, the log, and the way they end.

An agent's log, as text or as one JSON object on each line.
"""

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

from serviced_sched.cli.output import printable, printable_lines
from serviced_sched.client.config import DEFAULT_LISTEN, HOST_PATTERN

_ADDRESS = re.compile(
    rf"(?:(?P<host>{HOST_PATTERN})|\[(?P<ipv6>.+)\])?(?::(?P<port>\d{{1,5}}))?", re.ASCII
)
_LISTEN_FIXES = {
    errno.EADDRINUSE: "stop what listens there, or choose another port",
    errno.EACCES: "choose a port above 1023",
}


def split_address(text: str) -> tuple[str, int | None]:
    """HOST, HOST:PORT, :PORT, or an IPv6 address, in brackets where it has a port."""
    with suppress(ValueError):
        return str(ipaddress.ip_address(text)), None
    found = _ADDRESS.fullmatch(text)
    if not found or int(found["port"] or 0) > 65535 or (found["host"] or "").isdecimal():
        raise ValueError(f"{text!r} is not an address; write it like {DEFAULT_LISTEN}")
    host = str(ipaddress.IPv6Address(found["ipv6"])) if found["ipv6"] else found["host"] or ""
    return host, int(found["port"]) if found["port"] else None


def url_of(host: str, port: int, *, tls: bool = False) -> str:
    scheme = "https" if tls else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def listen_on(address: str) -> socket.socket:
    host, port = split_address(address)
    if port is None:
        raise ValueError(f"{address!r} has no port; write it like {DEFAULT_LISTEN}")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        cause = (error.strerror or "").partition(" (while")[0]  # the rest repeats the address
        fix = _LISTEN_FIXES.get(error.errno or 0, "give one of this host's own addresses")
        raise ValueError(f"cannot listen on {address}: {cause}; {fix}") from None
    # Inherited by each connection. Without it a small reply can wait 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def specific_host(listener: socket.socket) -> str | None:
    """None if it listens on every address."""
    host: str = listener.getsockname()[0]
    return None if ipaddress.ip_address(host).is_unspecified else host


def warm_up() -> None:
    """Load now what a scheduler's first command and first cycle would otherwise wait for."""
    from serviced_sched.model.expressions.requirement import parse_requirement
    from serviced_sched.model.host import DEFAULT_STRATEGY
    from serviced_sched.placement.strategies import why_unusable

    parse_requirement('name != ""')
    why_unusable(DEFAULT_STRATEGY, {})


def tune_interpreter() -> None:
    """For a process that holds a whole cluster, and whose threads hand work to each other."""
    gc.freeze()  # the modules, which would be searched for cycles again and again
    gc.set_threshold(50_000, 20, 100)
    sys.setswitchinterval(0.001)  # how long a reply from the store may wait for the planner


def stop_signal() -> threading.Event:
    """Set by the first SIGINT, SIGTERM or SIGHUP."""
    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            # Setting it here could deadlock with the interrupted thread's own wait.
            signal.signal(number, lambda *_: threading.Thread(target=stopping.set).start())
    return stopping


def exit_now(status: int) -> NoReturn:
    """Without waiting for background work, such as a pull, which the next agent takes up."""
    logging.shutdown()
    with suppress(OSError):  # the reader of a pipe gets Ctrl-C too
        sys.stdout.flush()
    os._exit(status)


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
