"""Watches a changing set of the leader's network records in the store."""

import logging
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import TypeVar

from serviced_sched.model.cluster import Cluster
from serviced_sched.model.network import DEFAULT_RANGE
from serviced_sched.store import layout, records
from serviced_sched.store.interface import Feed, Record, Store, folder_of

log = logging.getLogger(__name__)

T = TypeVar("T")

_META_KEYS = (layout.CLUSTER, layout.RESTORED, layout.SETTINGS)
_MAX_FEEDS = 16


class RecordWatcher:
    """Keeps the last value of a record that is missing or unreadable, so that traffic goes on.

    It keeps the last value of every record while the store is another cluster's, or has gone back
    in time.
    """

    def __init__(
        self,
        store: Store,
        cluster: str,
        wake: Callable[[], None],
        known: Mapping[str, object],
        address_range: str = DEFAULT_RANGE,
    ) -> None:
        self.records, self.range = dict(known), address_range
        self._store, self._cluster, self._wake = store, cluster, wake
        self._meta_feed = store.feed(wake, keys=_META_KEYS)
        # A feed's keys are fixed. New keys get a feed of their own, so the others are not reread.
        self._feeds: list[tuple[frozenset[str], Feed]] = []
        self._wanted: frozenset[str] = frozenset()
        self._pending: dict[str, object] = {}  # read from the store, but not yet accepted
        self._is_own_cluster = self._is_restored = self._has_changed = False

    def watch(self, keys: Collection[str]) -> None:
        wanted = frozenset(keys)
        if wanted == self._wanted:
            return
        for key in self._wanted - wanted:
            self.records.pop(key, None)
            self._pending.pop(key, None)
        is_full = len(self._feeds) >= _MAX_FEEDS
        feeds, self._feeds, self._wanted = self._feeds, [], wanted
        for feed_keys, feed in feeds:
            if feed_keys <= wanted and not is_full:
                self._feeds.append((feed_keys, feed))
            else:
                feed.close()
        if new := wanted.difference(*(feed_keys for feed_keys, _ in self._feeds)):
            self._feeds.append((new, self._store.feed(self._wake, keys=new)))

    def take_changed(self) -> bool:
        """Whether a record has changed since the last call."""
        has_changed, self._has_changed = self._has_changed, False
        return has_changed

    def poll(self, *, is_ahead: bool) -> None:
        """Reads the changes. `is_ahead` means that the store has gone back in time.

        Raises StoreUnavailable.
        """
        for _, feed in self._feeds:
            for key, record in feed.poll().items():
                if (value := _decode(key, record, records.KINDS[folder_of(key)])) is not None:
                    self._pending[key] = value
        self._poll_meta()  # last, so that it is no older than the records
        is_current = self._is_own_cluster and not (self._is_restored or is_ahead)
        accepted = [
            k
            for k in self._pending
            if is_current or (self._is_own_cluster and k not in self.records)
        ]
        for key in accepted:
            self.records[key] = self._pending.pop(key)
            self._has_changed = True

    def _poll_meta(self) -> None:
        changes = self._meta_feed.poll()
        if layout.CLUSTER in changes:
            record = changes[layout.CLUSTER]
            with suppress(layout.CorruptRecord):  # the agent's membership reports and rewrites it
                found = layout.decode(record.data, Cluster).id if record else ""
                self._is_own_cluster = found == self._cluster
                if not self._is_own_cluster:
                    self._pending.clear()
        if layout.RESTORED in changes:
            self._is_restored = changes[layout.RESTORED] is not None
        settings = _decode(layout.SETTINGS, changes.get(layout.SETTINGS), records.SETTINGS)
        if settings:
            self.range = settings.network_range


def _decode(key: str, record: Record | None, kind: records.RecordKind[T]) -> T | None:
    try:
        return layout.decode_checked(key, record.data, kind) if record else None
    except layout.CorruptRecord as error:
        log.error("ignoring the record %s: %s", key, error)
        return None
