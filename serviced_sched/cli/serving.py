"""What `agent` and `up` share: the socket, the log, and the way they end."""

import ipaddress
import logging
import os
import signal
import socket
import sys
import threading
from typing import NoReturn

from serviced_sched.model.errors import BadInput


def split_address(option: str, text: str) -> tuple[str, int | None]:
    """HOST, HOST:PORT, :PORT, or an IPv6 address, in brackets where it has a port."""
    host, colon, port = text.strip().rpartition(":")
    if not colon or (":" in host and not host.endswith("]")):
        return text.strip().strip("[]"), None
    if not port.isdecimal() or int(port) > 65535 or "/" in host:
        raise BadInput(f"--{option}: {text!r} is not an address; write it like 10.0.0.5:4980")
    return host.strip("[]"), int(port)


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def listen_on(address: str) -> socket.socket:
    host, port = split_address("listen", address)
    if port is None:
        raise BadInput(f"--listen: {address!r} has no port; write it like 127.0.0.1:4980")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise BadInput(f"--listen: cannot listen on {address}: {error.strerror}") from None
    # Inherited by each connection. Without it a small reply can wait 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def specific_host(listener: socket.socket) -> str | None:
    """None if it listens on every address."""
    host: str = listener.getsockname()[0]
    return None if ipaddress.ip_address(host).is_unspecified else host


def start_logging(level: int) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)-7s %(message)s", level=logging.WARNING)
    logging.getLogger("serviced_sched").setLevel(level)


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
    sys.stdout.flush()
    os._exit(status)
