"""What one connection has heard for one feed, in the order in which the server said it."""

import threading
from collections.abc import Callable, Collection
from itertools import chain

from serviced_sched.store.validation import Scope, folder_of
from serviced_sched.store.zookeeper.requests import Reading, Readings


class Inbox:
    """ZooKeeper sends all the events of a commit before any reply that shows it.

    So while no atomic key is stale, what is known of those is a consistent cut.
    """

    def __init__(self, scope: Scope, wake: Callable[[], None]) -> None:
        self._scope, self._wake = scope, wake
        self._lock = threading.Lock()
        self._stale: set[str] = set()  # changed since it was last read or written here
        self._known: dict[str, Reading | None] = {}

    def hear(self, changed: Collection[str], written: Readings) -> None:
        """`written` is by a commit over this connection, which is later than all `changed`."""
        stale, known = self._scope.among(changed), self._scope.among(written)
        if stale or known:
            with self._lock:
                self._stale.update(stale)
                self._stale.difference_update(known)
                self._known.update((key, written[key]) for key in known)
            if self._scope.is_urgent(chain(stale, known)):
                self._wake()

    def learn(self, read: Readings) -> None:
        with self._lock:
            self._stale.difference_update(read)
            self._known.update(read)

    def doubt(self, keys: Collection[str]) -> None:
        with self._lock:
            self._stale.update(keys)

    def stale(self, *, only_atomic: bool = False) -> list[str]:
        with self._lock:
            return [key for key in self._stale if not only_atomic or self._is_atomic(key)]

    def take_cut(self) -> dict[str, Reading | None] | None:
        """All that is known; None if that might show part of a commit."""
        with self._lock:
            if any(map(self._is_atomic, self._stale)):
                return None
            known, self._known = self._known, {}
            return known

    def take_loose(self) -> dict[str, Reading | None]:
        """What is known outside the atomic folders."""
        with self._lock:
            keys = [key for key in self._known if not self._is_atomic(key)]
            return {key: self._known.pop(key) for key in keys}

    def _is_atomic(self, key: str) -> bool:
        return folder_of(key) in self._scope.atomic
