"""Inspects an ensemble and what it holds, for `doctor`. Nothing here changes a znode."""

import posixpath
import re
import select
import socket
import ssl
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Literal, NamedTuple

from kazoo.exceptions import NoAuthError

from serviced_sched.security.tls import speaks_tls, tls_error_behind
from serviced_sched.store import layout
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.interface import StoreUnavailable
from serviced_sched.store.zookeeper import protocol
from serviced_sched.store.zookeeper.acl import Identities, is_open, list_levels, read_acls
from serviced_sched.store.zookeeper.config import (
    NO_SECURITY,
    EnsembleAddress,
    Security,
    StoreDenied,
    split_server,
    tls_required,
)
from serviced_sched.store.zookeeper.connection import Connection
from serviced_sched.store.zookeeper.session import Session
from serviced_sched.store.zookeeper.store import ZooKeeperStore

_TLS_PROBE_TIMEOUT = 1.0
_PROMPT_REPLY = 0.3
_MAX_REPLY = 4096
_MAX_MILLISECONDS = 2**31 - 1
_SESSION_REPLY = struct.Struct("!iii")  # length, protocol version, and the timeout granted


class EnsembleMember(NamedTuple):
    """What one server answered. A "stranger" is a program other than ZooKeeper."""

    server: str
    state: Literal["serving", "no quorum", "hangs up", "stranger", "silent", "denied"]
    detail: str = ""  # its mode if it serves, and the error if it is silent
    version: str = ""
    granted_session: float = 0.0  # the timeout that it grants for the one that was asked for
    shortest_session: float = 0.0  # two ticks, unless minSessionTimeout is set
    denial: StoreDenied | None = None
    certificate: bytes = b""  # as DER


def probe_member(
    server: str, session_timeout: float, timeout: float, security: Security = NO_SECURITY
) -> EnsembleMember:
    host, port = split_server(server)

    def connect() -> socket.socket:
        return security.wrap_socket(socket.create_connection((host, port), timeout), host, port)

    try:
        member = _query_member(server, connect, session_timeout)
    except StoreDenied as denial:
        return EnsembleMember(server, "denied", denial=denial)
    except (ConnectionResetError, BrokenPipeError, ssl.SSLEOFError, struct.error):
        member = EnsembleMember(server, "hangs up")
    except OSError as error:
        if tls_error_behind(error):
            return EnsembleMember(
                server, "denied", denial=security.handshake_failure(error, host, port)
            )
        return EnsembleMember(server, "silent", error.strerror or str(error))
    may_need_tls = member.state in ("hangs up", "stranger") and not security.ca_file
    if may_need_tls and speaks_tls(host, port, min(timeout / 4, _TLS_PROBE_TIMEOUT)):
        return EnsembleMember(server, "denied", denial=tls_required(host, port))
    return member


def _query_member(
    server: str, connect: Callable[[], socket.socket], session_timeout: float
) -> EnsembleMember:
    with connect() as connection:
        certificate = (
            connection.getpeercert(True) if isinstance(connection, ssl.SSLSocket) else None
        )
        connection.sendall(b"srvr")  # the one command that is allowed by default
        if not select.select([connection], [], [], _PROMPT_REPLY)[0]:
            connection.sendall(b"\n")  # a TLS port waits for a fifth byte before it hangs up
        reply = _read(connection, _MAX_REPLY).decode(errors="replace")
    if not (mode := re.search(r"^Mode: (\S+)", reply, re.MULTILINE)):
        if "not currently serving" in reply:
            return EnsembleMember(server, "no quorum")
        return EnsembleMember(server, "stranger" if reply else "hangs up")
    if mode[1] == "read-only":
        return EnsembleMember(server, "no quorum")
    version = re.search(r"version: ([\d.]+)", reply)
    granted, shortest = (_granted_timeout(connect, asked) for asked in (session_timeout, 0.001))
    found = EnsembleMember(
        server, "serving", mode[1], version[1] if version else "", granted, shortest
    )
    return found._replace(certificate=certificate or b"")


def _granted_timeout(connect: Callable[[], socket.socket], seconds: float) -> float:
    """Returns the timeout that a session gets. kazoo does not tell, so this opens and ends one."""
    asked = min(round(seconds * 1000), _MAX_MILLISECONDS)
    with connect() as connection:
        connection.sendall(protocol.open_session(asked))
        granted: int = _SESSION_REPLY.unpack(_read(connection, _SESSION_REPLY.size))[2]
        connection.sendall(protocol.close_session())
        _read(connection, _MAX_REPLY)  # until it hangs up
    return granted / 1000


def _read(connection: socket.socket, limit: int) -> bytes:
    with connection.makefile("rb") as reply:
        return reply.read(limit)


@contextmanager
def connection_to(address: EnsembleAddress, timeout: float) -> Iterator[Connection]:
    """Opens a session for the `with` block. Raises StoreUnavailable."""
    connected = threading.Event()
    with closing(Session(address, 2 * timeout, on_change=connected.set)) as session:
        connected.wait(timeout)
        yield session.connection()


def unwritable_path(connection: Connection, address: EnsembleAddress) -> str | None:
    """Returns a znode under which the agent must create others but may not, if there is one."""
    agents = address.path(layout.AGENTS)
    is_worker = address.security.user == "worker"  # A worker leaves the folders to a scheduler.
    for path in (address.root or "/", agents):
        parent = _nearest_existing(connection, path)
        if (parent == agents or not is_worker) and not _may_create_under(connection, parent):
            return parent
    return None


class Audit(NamedTuple):
    total: int
    open: list[str]
    unexpected: list[str]  # These are not open, but their ACL is not the proper one.
    other_worker_password: bool


def audit_acls(connection: Connection, address: EnsembleAddress) -> Audit | None:
    """Checks the ACL of every znode. Returns None if there is no root."""
    (root,) = connection.exchange([partial(connection.kazoo.get_async, address.root or "/")])
    if not root:
        return None
    identities, security = Identities.from_root(root[0]), address.security
    paths = [path for level in list_levels(connection, address.root) for path in level]
    acls = read_acls(connection, [*address.parents, *filter(None, paths)])
    opened = {path for path, acl in acls.items() if acl and is_open(acl)}
    unexpected = [path for path in paths if acls.get(path, ()) is None]
    if not identities or security.user != "scheduler":  # Others are not shown the hashes.
        return Audit(len(acls), sorted(opened), unexpected, False)
    wanted = {path: identities.acl(address.key_or_folder(path)) for path in paths}
    unexpected = [path for path in paths if acls.get(path, wanted[path]) != wanted[path]]
    has_other_password = not identities.matches("worker", security.worker_passwords)
    return Audit(len(acls), sorted(opened), unexpected, has_other_password)


def _nearest_existing(connection: Connection, path: str) -> str:
    """Returns the path, or the closest of its ancestors that exists."""
    while (
        path != "/" and not connection.exchange([partial(connection.kazoo.exists_async, path)])[0]
    ):
        path = posixpath.dirname(path)
    return path


def _may_create_under(connection: Connection, parent: str) -> bool:
    # A new znode has version 0, so the check always fails, which undoes the creation.
    path = posixpath.join(parent, "serviced-sched-doctor")
    multi = connection.kazoo.transaction()
    multi.create(path, ephemeral=True)
    multi.check(path, 1)
    ((creation, _),) = connection.exchange([multi.commit_async])
    return not isinstance(creation, NoAuthError)


def read_store(address: EnsembleAddress, timeout: float) -> tuple[StoreCache, dict[str, bytes]]:
    """Returns a full cache, and the raw records of the cluster and of the admin token."""
    connected = threading.Event()
    with closing(
        ZooKeeperStore(str(address), address.root or "/", 2 * timeout, address.security)
    ) as store:
        store.feed(connected.set)
        if not connected.wait(timeout):
            raise StoreUnavailable(f"ZooKeeper at {address} gave no session in {timeout:g} s")
        records = store.read([layout.CLUSTER, layout.ADMIN_TOKEN])
        with StoreCache(store, time.time, lambda: None).current() as cache:
            return cache, {key: record.data for key, record in records.items()}
