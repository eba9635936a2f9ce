"""Opens sockets in a container's network namespace, where its own `localhost` is."""

import ctypes
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol, runtime_checkable

from serviced_sched.runtime.interface import CopyRef, RuntimeFailure

_CLONE_NEWNET = 0x40000000


@runtime_checkable
class HasPrivateNetworks(Protocol):
    """A runtime whose instances may have network namespaces of their own."""

    def private_socket(self, ref: CopyRef, family: socket.AddressFamily) -> socket.socket | None:
        """Returns a new TCP socket for which `localhost` is the instance's own.

        Returns None if the instance shares its host's network. Raises OSError for a family that
        the host lacks.
        """


def open_socket_in(namespace: Path, family: socket.AddressFamily) -> socket.socket:
    """Returns a TCP socket that is not connected. Raises OSError if the family is not supported."""

    def enter_and_open() -> socket.socket:
        _enter(namespace)
        return socket.socket(family)

    # Only this thread enters the namespace, and it ends at once. The socket stays there.
    with ThreadPoolExecutor(1, "namespace") as thread:
        return thread.submit(enter_and_open).result()


def _enter(namespace: Path) -> None:
    try:
        with namespace.open("rb") as file:
            if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
                raise OSError(number := ctypes.get_errno(), os.strerror(number))
    except OSError as error:
        raise RuntimeFailure(
            "only an agent that is root on Docker's own host can reach a container's localhost "
            f"({error.strerror})"
        ) from error
