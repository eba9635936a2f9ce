"""Follows znodes with plain watches, which only mark what the next poll must reread.

The invariant, on one connection: each followed folder and key is either dirty, or watched since
it was last read. ZooKeeper sends a watch event before any reply that shows the change. So if a
folder is clean once the events before the last reply have been handled, what was read of it is
exactly what it held at that reply: a consistent cut.
"""

import threading
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

from serviced_sched.store.interface import Record, StoreUnavailable
from serviced_sched.store.validation import Scope, folder_of
from serviced_sched.store.zookeeper_acl import WORKER_FOLDERS
from serviced_sched.store.zookeeper_address import Address
from serviced_sched.store.zookeeper_client import DENIED, Connection
from serviced_sched.store.zookeeper_link import Link

MAX_ROUNDS = 20  # of rereading in one poll, in search of a consistent cut

# Names one write: its zxid, since versions restart when a znode is recreated, and its time,
# since zxids restart when ZooKeeper is wiped.
_Stamp = tuple[int, int]


class _Reading(NamedTuple):
    record: Record
    stamp: _Stamp


# Whoever makes a record chooses its ACL. A worker that hides one must not blind the schedulers to
# the rest, so it is given as empty, which is corrupt.
_HIDDEN = _Reading(Record(b"", 0), (-1, -1))


class ZooKeeperFeed:
    def __init__(
        self, link: Link, address: Address, scope: Scope, wake: Callable[[], None]
    ) -> None:
        self.closed = False
        self._link = link
        self._address = address
        self._scope = scope
        self._wake = wake
        self._dirty_lock = threading.Lock()
        self._dirty: set[str] = set()  # folders and keys
        self._watching_on: Connection | None = None
        self._members: dict[str, set[str]] = {}  # the watched keys of each folder
        self._hidden: set[str] = set()  # unwatched, so each new listing tries them again
        self._unreported: dict[str, _Reading | None] = {}
        self._reported: dict[str, _Stamp] = {}
        self._owes_full_view = True

    def poll(self, *, fresh: bool = False) -> dict[str, Record | None]:
        if self.closed:
            raise StoreUnavailable("the feed is closed")
        connection = self._link.connection()
        try:
            consistent = self._catch_up(connection, fresh)
        except BaseException:
            self._watching_on = None  # no telling which watches are set
            raise
        if consistent:
            self._owes_full_view = False
            return self._report(list(self._unreported))
        self.wake()
        if fresh or self._owes_full_view:
            raise StoreUnavailable("the store is changing too fast to be read consistently")
        return self._report([key for key in self._unreported if not self._is_atomic(key)])

    def close(self) -> None:
        self.closed = True  # kazoo cannot remove a watch; each goes when it fires

    def wake(self) -> None:
        if not self.closed:
            self._wake()

    def _catch_up(self, connection: Connection, fresh: bool) -> bool:
        """Whether the atomic folders have been read at a consistent cut."""
        is_new = connection is not self._watching_on
        if fresh or is_new:  # a new server may be behind the last
            connection.exchange([connection.sync])
            connection.await_watches()
        if is_new:
            self._start_over(connection)
        dirty = self._take_dirty(lambda _: True)
        # Held-back news was dirty when the last poll ended, so it is never skipped here.
        for _ in range(MAX_ROUNDS):
            if not dirty:
                break
            self._reread(connection, dirty)
            if not any(map(self._is_atomic, dirty)):
                dirty = set()
                break
            connection.await_watches()
            dirty = self._take_dirty(self._is_atomic)
        with self._dirty_lock:
            self._dirty |= dirty
        connection.check_open()  # or some replies may have come over its successor
        return not dirty

    def _start_over(self, connection: Connection) -> None:
        self._watching_on = connection
        self._owes_full_view = True
        self._members = {folder: set() for folder in self._scope.folders}
        self._unreported = dict.fromkeys(self._reported)  # gone, unless it is found again
        with self._dirty_lock:
            self._dirty = {*self._scope.folders, *self._scope.keys}

    def _reread(self, connection: Connection, dirty: set[str]) -> None:
        folders = dirty & self._scope.folders
        keys = dirty - folders
        listings = self._fetch(connection, connection.kazoo.get_children_async, folders)
        for folder, names in listings.items():
            listed = {f"{folder}/{name}" for name in names or ()}
            gone = self._members[folder] - listed
            self._unreported.update(dict.fromkeys(gone))
            keys -= gone
            keys |= (listed - self._members[folder]) | (listed & self._hidden)
            self._hidden -= gone
            self._members[folder] = listed
        for key, reply in self._fetch(connection, connection.kazoo.get_async, keys).items():
            self._hidden.discard(key)
            if reply is DENIED:
                self._hidden.add(key)
                self._unreported[key] = _HIDDEN
            elif reply is None:
                self._unreported[key] = None
                # It has no watch now. If it returns, the folder's listing must find it new.
                self._members.get(folder_of(key), set()).discard(key)
            else:
                data, stat = reply
                record = Record(data or b"", stat.version)
                self._unreported[key] = _Reading(record, (stat.mzxid, stat.mtime))

    def _fetch(
        self, connection: Connection, method: Callable[..., Any], names: Collection[str]
    ) -> dict[str, Any]:
        """Read and watch folders or keys; None for each that is missing."""

        def ask(method: Callable[..., Any], names: Collection[str]) -> dict[str, Any]:
            paths = map(self._address.path, names)
            requests = (partial(method, path, self._on_event) for path in paths)
            found = dict(zip(names, connection.exchange(requests, may_be_denied=True), strict=True))
            for name, reply in found.items():
                if reply is DENIED and (
                    self._is_named(name) or folder_of(name) not in WORKER_FOLDERS
                ):
                    raise connection.denial(f"read {name}")
            return found

        replies: dict[str, Any] = {}
        while names:
            replies |= ask(method, names)
            # Only `exists` can watch for creation. A folder's own watch does that for its keys.
            missing = [name for name in names if replies[name] is None and self._is_named(name)]
            stats = ask(connection.kazoo.exists_async, missing)
            names = [name for name, stat in stats.items() if stat]  # created meanwhile
        return replies

    def _report(self, keys: list[str]) -> dict[str, Record | None]:
        news: dict[str, Record | None] = {}
        for key in keys:
            reading = self._unreported.pop(key)
            if reading is None:
                if self._reported.pop(key, None):
                    news[key] = None
            elif reading.stamp != self._reported.get(key):
                self._reported[key] = reading.stamp
                news[key] = reading.record
        return news

    def _on_event(self, event: Any) -> None:
        if event.path is None:  # the connection broke, which the link reports
            return
        with self._dirty_lock:
            self._dirty.add(self._address.key_or_folder(event.path))
        self.wake()

    def _take_dirty(self, wanted: Callable[[str], bool]) -> set[str]:
        with self._dirty_lock:
            taken = set(filter(wanted, self._dirty))
            self._dirty -= taken
        return taken

    def _is_atomic(self, key_or_folder: str) -> bool:
        return folder_of(key_or_folder) in self._scope.atomic

    def _is_named(self, key_or_folder: str) -> bool:
        return key_or_folder in self._scope.folders or key_or_folder in self._scope.keys
