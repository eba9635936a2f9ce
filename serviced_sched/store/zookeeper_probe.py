"""Questions about an ensemble and what it holds. None of them changes a znode."""

import posixpath
import re
import socket
import struct
import threading
import time
from contextlib import closing
from functools import partial
from typing import Literal, NamedTuple

from kazoo.exceptions import NoAuthError
from kazoo.hosts import collect_hosts
from kazoo.protocol.serialization import Close, Connect

from serviced_sched.store import layout
from serviced_sched.store.interface import StoreUnavailable
from serviced_sched.store.mirror import Mirror
from serviced_sched.store.zookeeper import ZooKeeperStore
from serviced_sched.store.zookeeper_address import Address
from serviced_sched.store.zookeeper_client import Connection
from serviced_sched.store.zookeeper_link import Link

_MAX_REPLY = 4096
_MAX_MILLISECONDS = 2**31 - 1
_LENGTH = struct.Struct("!i")
_REQUEST_HEADER = struct.Struct("!ii")  # its number, and its kind
_SESSION_REPLY = struct.Struct("!iii")  # length, protocol version, and the timeout granted


class Member(NamedTuple):
    server: str
    state: Literal["serving", "no quorum", "hangs up", "stranger", "silent"]
    detail: str = ""  # its mode if it serves, and the error if it is silent
    version: str = ""
    granted_session: float = 0.0  # in place of the one that was asked for
    shortest_session: float = 0.0  # two ticks, unless minSessionTimeout is set


def probe_member(server: str, session_timeout: float, timeout: float) -> Member:
    (address,), _ = collect_hosts(server)
    try:
        with socket.create_connection(address, timeout) as connection:
            connection.sendall(b"srvr")  # the one command that is allowed by default
            reply = _read(connection, _MAX_REPLY).decode(errors="replace")
        if not (mode := re.search(r"^Mode: (\S+)", reply, re.MULTILINE)):
            if "not currently serving" in reply:
                return Member(server, "no quorum")
            return Member(server, "stranger" if reply else "hangs up")
        if mode[1] == "read-only":
            return Member(server, "no quorum")
        version = re.search(r"version: ([\d.]+)", reply)
        granted, shortest = (
            _negotiate(address, wish, timeout) for wish in (session_timeout, 0.001)
        )
    except (ConnectionResetError, BrokenPipeError, struct.error):
        return Member(server, "hangs up")
    except OSError as error:
        return Member(server, "silent", error.strerror or str(error))
    return Member(server, "serving", mode[1], version[1] if version else "", granted, shortest)


def _negotiate(address: tuple[str, int], seconds: float, timeout: float) -> float:
    """The timeout that a session would get. kazoo does not tell, so this opens and ends one."""
    wish = min(round(seconds * 1000), _MAX_MILLISECONDS)
    with socket.create_connection(address, timeout) as connection:
        _send(connection, bytes(Connect(0, 0, wish, 0, bytes(16), False).serialize()))
        granted: int = _SESSION_REPLY.unpack(_read(connection, _SESSION_REPLY.size))[2]
        _send(connection, _REQUEST_HEADER.pack(1, Close.type))
        _read(connection, _MAX_REPLY)  # until it hangs up
    return granted / 1000


def _send(connection: socket.socket, request: bytes) -> None:
    connection.sendall(_LENGTH.pack(len(request)) + request)


def _read(connection: socket.socket, limit: int) -> bytes:
    with connection.makefile("rb") as reply:
        return reply.read(limit)


def unwritable_path(address: Address, timeout: float) -> str | None:
    """A znode under which an agent would have to create and may not. Raises StoreUnavailable."""
    connected = threading.Event()
    with closing(Link(address, 2 * timeout, on_change=connected.set)) as link:
        connected.wait(timeout)
        connection = link.connection()
        for path in (address.root or "/", address.path(layout.AGENTS)):
            if not _may_create_under(connection, parent := _nearest(connection, path)):
                return parent
    return None


def _nearest(connection: Connection, path: str) -> str:
    """The path, or the closest of its ancestors that exists."""
    while (
        path != "/" and not connection.exchange([partial(connection.kazoo.exists_async, path)])[0]
    ):
        path = posixpath.dirname(path)
    return path


def _may_create_under(connection: Connection, parent: str) -> bool:
    # A new znode has version 0, so the check always fails and takes the creation back with it.
    path = posixpath.join(parent, "serviced-sched-doctor")
    multi = connection.kazoo.transaction()
    multi.create(path, ephemeral=True)
    multi.check(path, 1)
    ((creation, _),) = connection.exchange([multi.commit_async])
    return not isinstance(creation, NoAuthError)


def read_store(address: Address, timeout: float) -> tuple[Mirror, dict[str, bytes]]:
    """All that a mirror holds, and the cluster's and the token's records as they are."""
    connected = threading.Event()
    with closing(ZooKeeperStore(str(address), address.root or "/", 2 * timeout)) as store:
        store.feed(connected.set)
        if not connected.wait(timeout):
            raise StoreUnavailable(f"ZooKeeper at {address} gave no session in {timeout:g} s")
        records = store.read([layout.CLUSTER, layout.ADMIN_TOKEN])
        with Mirror(store, time.time, lambda: None).current() as mirror:
            return mirror, {key: record.data for key, record in records.items()}
