"""The store of a real cluster. The key folder/name is the znode root/folder/name."""

import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

from kazoo.exceptions import BadVersionError, NoAuthError, NodeExistsError, NoNodeError

from serviced_sched.model.errors import BadInput
from serviced_sched.store import layout
from serviced_sched.store.interface import (
    Check,
    Conflict,
    Delete,
    Feed,
    Operation,
    Record,
    Scope,
    check_commit,
    checked_keys,
    folder_of,
)
from serviced_sched.store.zookeeper import protocol
from serviced_sched.store.zookeeper.acl import OPEN_POLICY, Tree
from serviced_sched.store.zookeeper.config import NO_SECURITY, EnsembleAddress, Security
from serviced_sched.store.zookeeper.connection import Connection
from serviced_sched.store.zookeeper.session import Session
from serviced_sched.store.zookeeper.watch import ZooKeeperFeed

_MAX_SESSION_TIMEOUT = (2**31 - 1) // 1000  # sent as 32 bits of milliseconds


class ZooKeeperStore:
    """Connects in the background, and wakes its feeds when it has.

    A call that hears nothing for half of `session_timeout` raises StoreUnavailable. The servers
    silently clamp the session's own timeout, by default to between 2 and 20 of their ticks.
    """

    def __init__(
        self,
        hosts: str,
        root: str,
        session_timeout: float,
        security: Security = NO_SECURITY,
        *,
        is_managed: bool = False,
    ) -> None:
        if not 0 < session_timeout <= _MAX_SESSION_TIMEOUT:
            raise BadInput(f"{session_timeout:g} is not a session timeout; use seconds, such as 10")
        self._address = EnsembleAddress.parse(hosts, root, security)._replace(is_managed=is_managed)
        self._tree = Tree(self._address)
        self._feeds_lock = threading.Lock()
        self._feeds: list[ZooKeeperFeed] = []
        self._session = Session(self._address, session_timeout, on_change=self._wake_feeds)

    def read(self, keys: Iterable[str]) -> dict[str, Record]:
        wanted = checked_keys(keys)
        connection = self._session.connection()
        records = connection.read(wanted, lambda _: None, fresh=True)
        if any(record is protocol.HIDDEN for record in records.values()):
            raise connection.denial("read or change some znodes")
        return {key: reading[0] for key, reading in records.items() if reading}

    def commit(self, operations: Sequence[Operation]) -> None:
        check_commit(operations)  # ZooKeeper would disconnect after a request that is too large.
        connection = self._session.connection()
        failure = self._send_multi(connection, operations)
        if failure and _lacks_folder(*failure):
            created = {each.key for each in operations if each.version is None}
            # A new cluster gets all its folders now, or each first write would be sent twice.
            all_folders = layout.FOLDERS if layout.CLUSTER in created else ()
            self._tree.make_folders(connection, {*map(folder_of, created), *all_folders})
            failure = self._send_multi(connection, operations)
        if failure:
            operation, error = failure
            if isinstance(error, BadVersionError | NodeExistsError | NoNodeError):
                raise Conflict(operation.key)
            if isinstance(error, NoAuthError):
                raise connection.denial(f"change {folder_of(operation.key)}/")
            raise connection.request_error(error)

    def protect(self) -> int:
        """Gives every znode its proper ACL, and returns how many it changed. For schedulers."""
        return self._tree.protect(self._session.connection())

    def set_servers(self, servers: tuple[str, ...]) -> None:
        """Changes where it reconnects. The connection and the session stay."""
        self._session.set_servers(servers)

    def reconfigure(self, voters: Iterable[str], version: int) -> None:
        """Replaces the ensemble's voters, which are given as lines of its configuration.

        Raises StoreUnavailable if the configuration no longer has this version, or if most of the
        new voters are not in sync.
        """
        connection = self._session.connection()
        members = ",".join(voters)
        connection.exchange(
            [partial(connection.kazoo.reconfig_async, None, None, members, version)]
        )

    def feed(
        self,
        wake: Callable[[], None],
        *,
        folders: Collection[str] = (),
        keys: Collection[str] = (),
        atomic: Collection[str] = (),
    ) -> Feed:
        feed = ZooKeeperFeed(self._session, self._address, Scope(folders, keys, atomic), wake)
        with self._feeds_lock:
            self._feeds = [*(other for other in self._feeds if not other.closed), feed]
        if self._session.is_connected:
            wake()
        return feed

    def close(self) -> None:
        self._session.close()

    def _wake_feeds(self) -> None:
        for feed in self._feeds:
            feed.wake()

    def _send_multi(
        self, connection: Connection, operations: Sequence[Operation]
    ) -> tuple[Operation, Exception] | None:
        """Sends one commit. If an operation fails, returns it with its error."""
        if not operations:
            return None
        creates = any(operation.version is None for operation in operations)
        policy = self._tree.policy(connection) if creates else OPEN_POLICY
        parts = (
            [] if policy.version is None else [protocol.check(self._address.root, policy.version)]
        )
        root_checks, written = len(parts), dict[str, Record | None]()
        for operation in operations:
            key, path = operation.key, self._address.path(operation.key)
            if isinstance(operation, Check):
                parts.append(protocol.check(path, operation.version))
            elif isinstance(operation, Delete):
                parts.append(protocol.delete(path, operation.version))
                written[key] = None
            elif operation.version is None:
                if operation.ephemeral:
                    self._session.has_ephemerals = True
                acl = policy.acl(key)
                parts.append(protocol.create(path, operation.data, acl, operation.ephemeral))
                written[key] = Record(operation.data, 0)
            else:
                parts.append(protocol.replace(path, operation.data, operation.version))
                written[key] = Record(operation.data, operation.version + 1)
        if not (failure := connection.commit(parts, written)):
            return None
        if failure.position >= root_checks:
            return operations[failure.position - root_checks], failure.error
        if self._tree.policy(connection, reread=True) == policy:
            raise connection.denial("create records")
        return self._send_multi(connection, operations)


def _lacks_folder(operation: Operation, error: Exception) -> bool:
    return operation.version is None and isinstance(error, NoNodeError)
