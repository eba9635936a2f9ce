"""The store of a real cluster. A key is the znode root/folder/name."""

import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

from kazoo.exceptions import (
    BadVersionError,
    NoAuthError,
    NodeExistsError,
    NoNodeError,
    RolledBackError,
)

from serviced_sched.model.errors import BadInput
from serviced_sched.store.interface import Check, Conflict, Delete, Feed, Operation, Record
from serviced_sched.store.validation import Scope, check_commit, checked_keys, folder_of
from serviced_sched.store.zookeeper_address import Address
from serviced_sched.store.zookeeper_client import Connection
from serviced_sched.store.zookeeper_feed import ZooKeeperFeed
from serviced_sched.store.zookeeper_link import Link
from serviced_sched.store.zookeeper_security import NO_SECURITY, Security
from serviced_sched.store.zookeeper_tree import OPEN_POLICY, Tree

_MAX_SESSION_TIMEOUT = (2**31 - 1) // 1000  # sent as 32 bits of milliseconds


class ZooKeeperStore:
    """Connects in the background, and wakes its feeds when it has.

    A call that hears nothing for half of `session_timeout` raises StoreUnavailable. The servers
    silently clamp the session's own timeout, by default to between 2 and 20 of their ticks.
    """

    def __init__(
        self, hosts: str, root: str, session_timeout: float, security: Security = NO_SECURITY
    ) -> None:
        if not 0 < session_timeout <= _MAX_SESSION_TIMEOUT:
            raise BadInput(f"{session_timeout:g} is not a session timeout; use seconds, such as 10")
        self._address = Address.parse(hosts, root, security)
        self._tree = Tree(self._address)
        self._feeds_lock = threading.Lock()
        self._feeds: list[ZooKeeperFeed] = []
        self._link = Link(self._address, session_timeout, on_change=self._wake_feeds)

    def read(self, keys: Iterable[str]) -> dict[str, Record]:
        wanted = checked_keys(keys)
        connection = self._link.connection()
        gets = [partial(connection.kazoo.get_async, self._address.path(key)) for key in wanted]
        _, *replies = connection.exchange([connection.sync, *gets])
        return {
            key: Record(reply[0] or b"", reply[1].version)
            for key, reply in zip(wanted, replies, strict=True)
            if reply
        }

    def commit(self, operations: Sequence[Operation]) -> None:
        check_commit(operations)  # ZooKeeper answers an oversize request by hanging up
        connection = self._link.connection()
        failure = self._send_multi(connection, operations)
        if failure and _lacks_folder(*failure):
            created = (each.key for each in operations if each.version is None)
            self._tree.make_folders(connection, set(map(folder_of, created)))
            failure = self._send_multi(connection, operations)
        if failure:
            operation, error = failure
            if isinstance(error, BadVersionError | NodeExistsError | NoNodeError):
                raise Conflict(operation.key)
            if isinstance(error, NoAuthError):
                raise connection.denial(f"change {folder_of(operation.key)}/")
            raise connection.refusal(error)

    def protect(self) -> int:
        """As a scheduler, give every znode the ACL that is due. Returns how many had another."""
        return self._tree.protect(self._link.connection())

    def feed(
        self,
        wake: Callable[[], None],
        *,
        folders: Collection[str] = (),
        keys: Collection[str] = (),
        atomic: Collection[str] = (),
    ) -> Feed:
        feed = ZooKeeperFeed(self._link, self._address, Scope(folders, keys, atomic), wake)
        with self._feeds_lock:
            self._feeds = [*(other for other in self._feeds if not other.closed), feed]
        if self._link.is_connected:
            wake()
        return feed

    def close(self) -> None:
        self._link.close()

    def _wake_feeds(self) -> None:
        for feed in self._feeds:
            feed.wake()

    def _send_multi(
        self, connection: Connection, operations: Sequence[Operation]
    ) -> tuple[Operation, Exception] | None:
        """The operation that failed, if one did, and why."""
        if not operations:
            return None
        multi = connection.kazoo.transaction()
        creates = any(operation.version is None for operation in operations)
        policy = self._tree.policy(connection) if creates else OPEN_POLICY
        if is_guarded := policy.version is not None:
            multi.check(self._address.root, policy.version)
        for operation in operations:
            path = self._address.path(operation.key)
            if isinstance(operation, Check):
                multi.check(path, operation.version)
            elif isinstance(operation, Delete):
                multi.delete(path, operation.version)
            elif operation.version is None:
                if operation.ephemeral:
                    self._link.has_ephemerals = True
                multi.create(path, operation.data, policy.acl(operation.key), operation.ephemeral)
            else:
                multi.set_data(path, operation.data, operation.version)
        (results,) = connection.exchange([multi.commit_async])
        if is_guarded and _is_cause(results.pop(0)):
            if self._tree.policy(connection, reread=True) == policy:
                raise connection.denial("create records")
            return self._send_multi(connection, operations)
        # kazoo returns the errors: RolledBackError up to the cause, and filler after it.
        for operation, result in zip(operations, results, strict=True):
            if _is_cause(result):
                return operation, result
        return None


def _is_cause(result: object) -> bool:
    return isinstance(result, Exception) and not isinstance(result, RolledBackError)


def _lacks_folder(operation: Operation, error: Exception) -> bool:
    return operation.version is None and isinstance(error, NoNodeError)
