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
    """A daemon of any version understands `status` and `exit`."""

    action: Literal["status", "apply", "probes", "exit"] = "status"
    view: HostView | None = None
    number: int = 0  # by which the agent knows this view in a status


class Status(Value, frozen=True):
    identity: str = ""  # of the version and the settings with which it started
    number: int = 0  # of the view that it holds
    has_rules: bool = False  # that view's rules are in force, even if there is a fault
    fault: str = ""
    mtu: int = 0
    report: NetworkReport = NetworkReport()
    arrivals: Arrivals | None = None  # in answer to `probes`


class Folder:
    """Only its owner may enter it, which also guards the socket."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.key, self.settings = path / "private-key", path / "settings.json"
        self.view, self.socket = path / "view.json", path / "socket"
        self.lock, self.log = path / "lock", path / "daemon.log"

    @classmethod
    def of_agent(cls, data_dir: Path, name: str) -> "Folder":
        return cls(data_dir / f"{name}.network")

    def saved_view(self) -> HostView:
        """An unreadable one costs nothing that the agent cannot read from the store again."""
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(self.view.read_bytes(), type=HostView)
        return HostView()

    @contextmanager
    def socket_address(self) -> Iterator[str]:
        """A short name for the socket, whose real path may be longer than the kernel allows."""
        folder = os.open(self.path, os.O_PATH)
        try:
            yield f"/proc/self/fd/{folder}/{self.socket.name}"
        finally:
            os.close(folder)

    def ask(self, request: Request) -> Status:
        """Raises OSError if no daemon answers."""
        with socket.socket(socket.AF_UNIX) as connection, self.socket_address() as address:
            connection.settimeout(TIMEOUT)
            connection.connect(address)
            send(connection, request)
            return receive(connection, Status)


def identity_of(settings: NetworkSettings) -> str:
    """Not the settings' JSON, which keeps a value that equals the default if a flag gave it."""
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
