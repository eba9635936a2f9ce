"""Follows a changing set of the leader's network records in the store."""

import logging
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from serviced_sched.agent.network.view import RECORD_KINDS
from serviced_sched.model.cluster import Cluster, Settings
from serviced_sched.model.network import DEFAULT_RANGE
from serviced_sched.store import layout, records
from serviced_sched.store.interface import Feed, Record, Store, folder_of

log = logging.getLogger(__name__)

_ABOUT_THE_STORE = (layout.CLUSTER, layout.RESTORED, layout.SETTINGS)
_MOST_FEEDS = 16


class RecordFollower:
    """A record that is missing or unreadable keeps its last value, so absence stops no traffic.

    So does every record while the store is another cluster's, or has gone back in time.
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
        self._about = store.feed(wake, keys=_ABOUT_THE_STORE)
        # A feed's keys are fixed. New keys get a feed of their own, so the others are not reread.
        self._feeds: list[tuple[frozenset[str], Feed]] = []
        self._wanted: frozenset[str] = frozenset()
        self._held: dict[str, object] = {}  # read, but not believed yet
        self._is_own = self._is_restored = self._has_news = False

    def follow(self, keys: Collection[str]) -> None:
        wanted = frozenset(keys)
        if wanted == self._wanted:
            return
        for key in self._wanted - wanted:
            self.records.pop(key, None)
            self._held.pop(key, None)
        is_full = len(self._feeds) >= _MOST_FEEDS
        feeds, self._feeds, self._wanted = self._feeds, [], wanted
        for own, feed in feeds:
            if own <= wanted and not is_full:
                self._feeds.append((own, feed))
            else:
                feed.close()
        if new := wanted.difference(*(own for own, _ in self._feeds)):
            self._feeds.append((new, self._store.feed(self._wake, keys=new)))

    def take_news(self) -> bool:
        """Whether a record has changed since the last call."""
        has_news, self._has_news = self._has_news, False
        return has_news

    def poll(self, *, is_ahead: bool) -> None:
        """`is_ahead` says that the worker knows more than the store. Raises StoreUnavailable."""
        for _, feed in self._feeds:
            for key, record in feed.poll().items():
                if (value := _decoded(key, record, RECORD_KINDS[folder_of(key)])) is not None:
                    self._held[key] = value
        self._read_about_the_store()  # afterwards, so that it is no older than the records
        is_current = self._is_own and not (self._is_restored or is_ahead)
        believed = [k for k in self._held if is_current or (self._is_own and k not in self.records)]
        for key in believed:
            self.records[key] = self._held.pop(key)
            self._has_news = True

    def _read_about_the_store(self) -> None:
        news = self._about.poll()
        if layout.CLUSTER in news:
            record = news[layout.CLUSTER]
            with suppress(layout.CorruptRecord):  # the membership reports it, and rewrites it
                found = layout.decode(record.data, Cluster).id if record else ""
                self._is_own = found == self._cluster
                if not self._is_own:
                    self._held.clear()
        if layout.RESTORED in news:
            self._is_restored = news[layout.RESTORED] is not None
        settings = _decoded(layout.SETTINGS, news.get(layout.SETTINGS), Settings)
        if isinstance(settings, Settings):
            self.range = settings.network_range


def _decoded(key: str, record: Record | None, kind: type) -> object:
    try:
        return records.decode(key, record.data, kind) if record else None
    except layout.CorruptRecord as error:
        log.error("ignoring the record %s: %s", key, error)
        return None
