"""A store in memory. It follows the store's contract exactly, and network.py adds the faults."""

import threading

from serviced_sched.store.interface import (
    Check,
    Conflict,
    Put,
    Record,
    Scope,
    StoreUnavailable,
    check_commit,
    checked_keys,
)


class MemoryDatabase:
    def __init__(self):
        self.records = {}
        self.owners = {}  # the session of each ephemeral key
        self.feeds = []
        self.observers = []  # each is called with a commit's changes and its sender
        self.lock = threading.RLock()

    def connect(self):
        return Connection(self)

    def apply(self, operations, session, sender=None):
        with self.lock:
            changes = {}
            for operation in operations:
                current = self.records.get(operation.key)
                if operation.version != (current.version if current else None):
                    raise Conflict(operation.key)
                if isinstance(operation, Put):
                    version = current.version + 1 if current else 0
                    changes[operation.key] = Record(operation.data, version)
                elif not isinstance(operation, Check):
                    changes[operation.key] = None
            self.owners |= {put.key: session for put in operations if is_tied_to_session(put)}
            self.change(changes, sender)

    def end_session(self, session):
        with self.lock:
            self.change({key: None for key, owner in self.owners.items() if owner is session})

    def change(self, changes, sender=None):
        for key, record in changes.items():
            if record:
                self.records[key] = record
            else:
                del self.records[key]
                self.owners.pop(key, None)
        for feed in self.feeds:
            if followed := {key: record for key, record in changes.items() if key in feed.scope}:
                feed.notice(followed)
        for observer in self.observers if changes else ():
            observer(changes, sender)


def is_tied_to_session(operation):
    return isinstance(operation, Put) and operation.ephemeral and operation.version is None


class Connection:
    def __init__(self, database):
        self.database = database
        self.session = object()
        self.feeds = []
        self.is_closed = False

    def read(self, keys):
        wanted, records = checked_keys(keys), self.database.records
        with self.database.lock:
            self.check_open()
            return {key: records[key] for key in wanted if key in records}

    def commit(self, operations):
        check_commit(operations)
        self.check_open()
        self.database.apply(operations, self.session)

    def feed(self, wake, *, folders=(), keys=(), atomic=()):
        feed = self.make_feed(Scope(folders, keys, atomic), wake)
        with self.database.lock:
            self.feeds.append(feed)
            self.database.feeds.append(feed)
        wake()
        return feed

    def make_feed(self, scope, wake):
        return Feed(self, scope, wake)

    def close(self):
        self.is_closed = True
        self.close_feeds()
        self.database.end_session(self.session)

    def close_feeds(self):
        for feed in self.feeds:
            feed.close()

    def check_open(self):
        if self.is_closed:
            raise StoreUnavailable("the store is closed")


class Feed:
    def __init__(self, connection, scope, wake):
        self.connection, self.scope, self.wake = connection, scope, wake
        self.is_closed = False
        self.needs_full_view = True
        self.unread = {}
        self._delivered = {}

    def notice(self, changes):
        self.unread |= changes
        if self.scope.is_urgent(changes):
            self.wake()

    def mute(self, folders):
        self.scope.muted = folders

    def poll(self, *, fresh=False):
        with self.connection.database.lock:
            self.connection.check_open()
            if self.is_closed:
                raise StoreUnavailable("the feed is closed")
            news, self.unread = self.unread, {}
            if self.needs_full_view:
                records = self.connection.database.records
                news = dict.fromkeys(self._delivered)
                news |= {key: record for key, record in records.items() if key in self.scope}
                self.needs_full_view = False
        news = {
            key: record for key, record in news.items() if record is not self._delivered.get(key)
        }
        for key, record in news.items():
            if record:
                self._delivered[key] = record
            else:
                del self._delivered[key]
        return news

    def close(self):
        with self.connection.database.lock:
            if not self.is_closed:
                self.is_closed = True
                self.connection.database.feeds.remove(self)
