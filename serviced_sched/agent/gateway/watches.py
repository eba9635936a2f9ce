"""Remembers who waits for which keys to change, so that a change costs only its own notices."""

import threading
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Generic, TypeVar

Watcher = TypeVar("Watcher", bound=Hashable)


class Watches(Generic[Watcher]):
    """Each watch fires once. Any thread may call the methods."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_key: dict[str, dict[Watcher, None]] = {}  # A dictionary keeps their order.
        self._by_watcher: dict[Watcher, set[str]] = {}
        self._served: list[tuple[Watcher, dict[str, int | None]]] = []

    def open(self, watcher: Watcher) -> None:
        with self._lock:
            self._by_watcher[watcher] = set()

    def add(self, watcher: Watcher, keys: Collection[str]) -> int:
        """Call this before reading the keys. Returns how many watches the watcher now has."""
        with self._lock:
            if (watched := self._by_watcher.get(watcher)) is None:
                return 0
            watched.update(keys)
            for key in keys:
                self._by_key.setdefault(key, {})[watcher] = None
            return len(watched)

    def note_served(self, watcher: Watcher, versions: dict[str, int | None]) -> None:
        with self._lock:
            self._served.append((watcher, versions))

    def take_served(self) -> list[tuple[Watcher, dict[str, int | None]]]:
        with self._lock:
            served, self._served = self._served, []
        return served

    def fire(
        self,
        changed: Iterable[str],
        served: Iterable[tuple[Watcher, Mapping[str, int | None]]],
        versions: Mapping[str, int],
    ) -> dict[Watcher, list[str]]:
        """Removes the watches whose keys are stale, and returns those keys by watcher.

        A record may come and go between two polls of the cache, which then reports no change. So
        the versions that were served before the last poll are compared with the cache's too.
        """
        stale: dict[Watcher, list[str]] = defaultdict(list)
        with self._lock:
            pairs = [(watcher, key) for key in changed for watcher in self._by_key.get(key, ())]
            for watcher, read in served:
                pairs += ((watcher, key) for key in read if read[key] != versions.get(key))
            for watcher, key in pairs:
                if key in self._by_watcher.get(watcher, ()):
                    self._by_watcher[watcher].remove(key)
                    self._forget(watcher, key)
                    stale[watcher].append(key)
        return stale

    def close(self, watcher: Watcher) -> None:
        with self._lock:
            for key in self._by_watcher.pop(watcher, ()):
                self._forget(watcher, key)

    def _forget(self, watcher: Watcher, key: str) -> None:
        del self._by_key[key][watcher]
        if not self._by_key[key]:
            del self._by_key[key]
