"""What the agent and its network daemon share: a folder, and messages over a socket in it."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from serviced_sched import __version__
from serviced_sched.model.network_paths import Arrivals
from serviced_sched.model.network_view import HostView, NetworkSettings
from serviced_sched.model.report import NetworkReport
from serviced_sched.model.value import Value

T = TypeVar("T")

TIMEOUT = 120.0  # a host with thousands of peers takes a while to set up


class Request(Value, frozen=True):
    """A request to the daemon. Every version of the daemon understands `status` and `exit`."""

    action: Literal["status", "apply", "probes", "exit"] = "status"
    view: HostView | None = None
    number: int = 0  # identifies this view in a `Status`


class Status(Value, frozen=True):
    identity: str = ""  # the version and the settings with which the daemon started
    number: int = 0  # of the view that it holds
    has_rules: bool = False  # that view's rules are in force, even if there is a fault
    fault: str = ""
    mtu: int = 0
    report: NetworkReport = NetworkReport()
    arrivals: Arrivals | None = None  # in answer to `probes`


class DaemonFolder:
    """The daemon's files. Only the folder's owner may enter it, which also protects the socket."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.key, self.settings = path / "private-key", path / "settings.json"
        self.view, self.socket = path / "view.json", path / "socket"
        self.lock, self.log = path / "lock", path / "daemon.log"

    @classmethod
    def of_agent(cls, data_dir: Path, name: str) -> "DaemonFolder":
        return cls(data_dir / f"{name}.network")

    def saved_view(self) -> HostView:
        """Returns the last view, or an empty one. The agent can rebuild it from the store."""
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(self.view.read_bytes(), type=HostView)
        return HostView()

    @contextmanager
    def socket_address(self) -> Iterator[str]:
        """Yields a short name for the socket, whose real path may be too long for the kernel."""
        folder = os.open(self.path, os.O_PATH)
        try:
            yield f"/proc/self/fd/{folder}/{self.socket.name}"
        finally:
            os.close(folder)

    def request(self, request: Request) -> Status:
        """Sends a request to the daemon. Raises OSError if none answers."""
        with socket.socket(socket.AF_UNIX) as connection, self.socket_address() as address:
            connection.settimeout(TIMEOUT)
            connection.connect(address)
            send(connection, request)
            return receive(connection, Status)


def identity_of(settings: NetworkSettings) -> str:
    """Returns a text that differs whenever the daemon must be replaced.

    It is not the settings' JSON, which includes a default value if a flag has given it.
    """
    return f"{__version__} {settings!r}"


def version_in(identity: str) -> str:
    return identity.partition(" ")[0]


def send(connection: socket.socket, message: Value) -> None:
    connection.sendall(msgspec.json.encode(message))
    connection.shutdown(socket.SHUT_WR)


def receive(connection: socket.socket, kind: type[T]) -> T:
    with connection.makefile("rb") as stream:
        try:
            return msgspec.json.decode(stream.read(), type=kind)
        except msgspec.DecodeError as error:
            raise ConnectionError(f"the message is unreadable: {error}") from error
