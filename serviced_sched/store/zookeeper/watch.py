"""Follows znodes with lasting watches, whose events only mark what the next poll must read.

What this store has itself written is known without reading it.
"""

from collections.abc import Callable, Collection
from functools import partial

from serviced_sched.store.interface import Record, Scope, StoreUnavailable, folder_of
from serviced_sched.store.zookeeper.acl import worker_permissions
from serviced_sched.store.zookeeper.config import EnsembleAddress
from serviced_sched.store.zookeeper.connection import DENIED, Connection, Inbox
from serviced_sched.store.zookeeper.protocol import HIDDEN, Readings
from serviced_sched.store.zookeeper.session import Session

MAX_ROUNDS = 20  # of reading in one poll, in search of a consistent cut


class ZooKeeperFeed:
    def __init__(
        self, link: Session, address: EnsembleAddress, scope: Scope, wake: Callable[[], None]
    ) -> None:
        self.closed = False
        self._link = link
        self._address = address
        self._scope = scope
        self._wake = wake
        self._inbox = Inbox(scope, self.wake)
        self._watching_on: Connection | None = None
        # Whoever makes a record chooses its ACL. A worker that hides one must not blind the
        # schedulers to the rest, so it is given as empty, which is corrupt. It may make no events.
        self._hidden: set[str] = set()
        self._reported: dict[str, int] = {}  # the hash of each reading
        self._owes_full_view = True

    def poll(self, *, fresh: bool = False) -> dict[str, Record | None]:
        if self.closed:
            raise StoreUnavailable("the feed is closed")
        connection = self._link.connection()
        try:
            cut = self._catch_up(connection, fresh)
        except BaseException:
            self._stop_watching()  # no telling which watches are set
            raise
        if cut is not None:
            self._owes_full_view = False
            return self._report(cut)
        self.wake()
        if fresh or self._owes_full_view:
            raise StoreUnavailable("the store is changing too fast to be read consistently")
        return self._report(self._inbox.take_loose())

    def hush(self, folders: Collection[str]) -> None:
        self._scope.hushed = folders

    def close(self) -> None:
        self.closed = True
        self._stop_watching()  # the server's watches, which other feeds may share, stay

    def wake(self) -> None:
        if not self.closed:
            self._wake()

    def _catch_up(self, connection: Connection, fresh: bool) -> Readings | None:
        """None if the atomic folders could not be read at a consistent cut."""
        is_new = connection is not self._watching_on
        if fresh or is_new:  # a new server may be behind the last
            connection.exchange([connection.sync])
        if is_new:
            self._start_over(connection)
        stale = self._inbox.stale()
        for _ in range(MAX_ROUNDS):
            if stale:
                self._read(connection, {*stale, *self._hidden})
            connection.check_open()  # or some replies may have come over its successor
            if (cut := self._inbox.take_cut()) is not None:
                return cut
            stale = self._inbox.stale(only_atomic=True)
        return None

    def _start_over(self, connection: Connection) -> None:
        self._stop_watching()
        self._watching_on, self._owes_full_view = connection, True
        self._inbox = Inbox(self._scope, self.wake)
        connection.watch(self._inbox, [*self._scope.folders, *self._scope.keys])
        folders, list_of = sorted(self._scope.folders), connection.kazoo.get_children_async
        requests = (partial(list_of, self._address.path(folder)) for folder in folders)
        listings = connection.exchange(requests, may_be_denied=True)
        for folder, names in zip(folders, listings, strict=True):
            if names is DENIED:
                raise connection.denial(f"read {folder}")
            self._inbox.doubt([f"{folder}/{name}" for name in names or ()])
        self._inbox.doubt([*self._scope.keys, *self._reported])

    def _stop_watching(self) -> None:
        connection, self._watching_on = self._watching_on, None
        if connection:
            connection.unwatch(self._inbox)

    def _read(self, connection: Connection, keys: Collection[str]) -> None:
        records = connection.read(keys, self._inbox.learn)
        self._hidden = {key for key, record in records.items() if record is HIDDEN}
        if self._hidden:
            connection.check_admitted()
        for key in self._hidden:
            if key in self._scope.keys or not worker_permissions(folder_of(key)):
                raise connection.denial(f"read {key}")

    def _report(self, records: Readings) -> dict[str, Record | None]:
        news: dict[str, Record | None] = {}
        for key, reading in records.items():
            if reading is None:
                if self._reported.pop(key, None) is not None:
                    news[key] = None
            elif (stamp := hash(reading)) != self._reported.get(key):
                self._reported[key], news[key] = stamp, reading[0]
        return news
