"""Follows znodes with persistent watches. An event only marks what the next poll must read.

The feed need not read what its own store has written, because the commit already gave the values.
"""

from collections.abc import Callable, Collection
from functools import partial

from serviced_sched.store.interface import Record, Scope, StoreUnavailable, folder_of
from serviced_sched.store.zookeeper.acl import worker_permissions
from serviced_sched.store.zookeeper.config import EnsembleAddress
from serviced_sched.store.zookeeper.connection import DENIED, Connection, Inbox
from serviced_sched.store.zookeeper.protocol import HIDDEN, Readings
from serviced_sched.store.zookeeper.session import Session

_MAX_ROUNDS = 20  # how often one poll reads again, to get a view of only whole commits


class ZooKeeperFeed:
    def __init__(
        self, session: Session, address: EnsembleAddress, scope: Scope, wake: Callable[[], None]
    ) -> None:
        self.closed = False
        self._session = session
        self._address = address
        self._scope = scope
        self._wake = wake
        self._inbox = Inbox(scope, self.wake)
        self._watching_on: Connection | None = None
        # Whoever creates a record chooses its ACL. A worker that hides one must not stop the
        # schedulers from reading the rest, so a hidden record is reported as empty, which is
        # corrupt. It may cause no events, so it is read again with every other change.
        self._hidden: set[str] = set()
        self._reported: dict[str, int] = {}  # by key: the hash of the reading that a poll returned
        self._needs_full_read = True

    def poll(self, *, fresh: bool = False) -> dict[str, Record | None]:
        if self.closed:
            raise StoreUnavailable("the feed is closed")
        connection = self._session.connection()
        try:
            readings = self._catch_up(connection, fresh)
        except BaseException:
            self._stop_watching()  # It is unknown which watches were set.
            raise
        if readings is not None:
            self._needs_full_read = False
            return self._report(readings)
        self.wake()
        if fresh or self._needs_full_read:
            raise StoreUnavailable("the store is changing too fast to be read consistently")
        return self._report(self._inbox.take_non_atomic())

    def mute(self, folders: Collection[str]) -> None:
        self._scope.muted = folders

    def close(self) -> None:
        self.closed = True
        self._stop_watching()  # The server's watches stay, because other feeds may share them.

    def wake(self) -> None:
        if not self.closed:
            self._wake()

    def _catch_up(self, connection: Connection, fresh: bool) -> Readings | None:
        """Reads what has changed. Returns None if the atomic folders never stopped changing."""
        is_new = connection is not self._watching_on
        if fresh or is_new:  # A new server may be behind the last one.
            connection.exchange([connection.sync])
        if is_new:
            self._start_over(connection)
        stale = self._inbox.stale()
        for _ in range(_MAX_ROUNDS):
            if stale:
                self._read(connection, {*stale, *self._hidden})
            connection.check_open()  # Some replies may have come over a newer connection.
            if (readings := self._inbox.take_consistent()) is not None:
                return readings
            stale = self._inbox.stale(only_atomic=True)
        return None

    def _start_over(self, connection: Connection) -> None:
        self._stop_watching()
        self._watching_on, self._needs_full_read = connection, True
        self._inbox = Inbox(self._scope, self.wake)
        connection.watch(self._inbox, [*self._scope.folders, *self._scope.keys])
        folders, list_of = sorted(self._scope.folders), connection.kazoo.get_children_async
        requests = (partial(list_of, self._address.path(folder)) for folder in folders)
        listings = connection.exchange(requests, may_be_denied=True)
        for folder, names in zip(folders, listings, strict=True):
            if names is DENIED:
                raise connection.denial(f"read {folder}")
            self._inbox.mark_stale([f"{folder}/{name}" for name in names or ()])
        self._inbox.mark_stale([*self._scope.keys, *self._reported])

    def _stop_watching(self) -> None:
        connection, self._watching_on = self._watching_on, None
        if connection:
            connection.unwatch(self._inbox)

    def _read(self, connection: Connection, keys: Collection[str]) -> None:
        records = connection.read(keys, self._inbox.add_readings)
        self._hidden = {key for key, record in records.items() if record is HIDDEN}
        if self._hidden:
            connection.check_password()
        for key in self._hidden:
            if key in self._scope.keys or not worker_permissions(folder_of(key)):
                raise connection.denial(f"read {key}")

    def _report(self, records: Readings) -> dict[str, Record | None]:
        changes: dict[str, Record | None] = {}
        for key, reading in records.items():
            if reading is None:
                if self._reported.pop(key, None) is not None:
                    changes[key] = None
            elif (fingerprint := hash(reading)) != self._reported.get(key):
                self._reported[key], changes[key] = fingerprint, reading[0]
        return changes
