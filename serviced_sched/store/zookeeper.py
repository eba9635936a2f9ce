"""The store of a real cluster. A key is the znode root/folder/name."""

import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

from kazoo.exceptions import BadVersionError, NodeExistsError, NoNodeError, RolledBackError

from serviced_sched.model.errors import BadInput
from serviced_sched.store.interface import Check, Conflict, Delete, Feed, Operation, Record
from serviced_sched.store.validation import Scope, check_commit, checked_keys, folder_of
from serviced_sched.store.zookeeper_address import Address
from serviced_sched.store.zookeeper_client import Connection
from serviced_sched.store.zookeeper_feed import ZooKeeperFeed
from serviced_sched.store.zookeeper_link import Link

_MAX_SESSION_TIMEOUT = (2**31 - 1) // 1000  # sent as 32 bits of milliseconds


class ZooKeeperStore:
    """Connects in the background, and wakes its feeds when it has.

    A call that hears nothing for half of `session_timeout` raises StoreUnavailable. The servers
    silently clamp the session's own timeout, by default to between 2 and 20 of their ticks.
    """

    def __init__(self, hosts: str, root: str, session_timeout: float) -> None:
        if not 0 < session_timeout <= _MAX_SESSION_TIMEOUT:
            raise BadInput(f"{session_timeout:g} is not a session timeout; use seconds, such as 10")
        self._address = Address.parse(hosts, root)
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
            self._create_folders(connection, operations)
            failure = self._send_multi(connection, operations)
        if failure:
            operation, error = failure
            if isinstance(error, BadVersionError | NodeExistsError | NoNodeError):
                raise Conflict(operation.key)
            raise connection.refusal(error)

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
        for operation in operations:
            path = self._address.path(operation.key)
            if isinstance(operation, Check):
                multi.check(path, operation.version)
            elif isinstance(operation, Delete):
                multi.delete(path, operation.version)
            elif operation.version is None:
                multi.create(path, operation.data, ephemeral=operation.ephemeral)
            else:
                multi.set_data(path, operation.data, operation.version)
        (results,) = connection.exchange([multi.commit_async])
        # kazoo returns the errors: RolledBackError up to the cause, and filler after it.
        for operation, result in zip(operations, results, strict=True):
            if isinstance(result, Exception) and not isinstance(result, RolledBackError):
                return operation, result
        return None

    def _create_folders(self, connection: Connection, operations: Sequence[Operation]) -> None:
        folders = {folder_of(each.key) for each in operations if each.version is None}
        paths = map(self._address.path, folders)
        connection.exchange(partial(connection.kazoo.ensure_path_async, path) for path in paths)


def _lacks_folder(operation: Operation, error: Exception) -> bool:
    return operation.version is None and isinstance(error, NoNodeError)
