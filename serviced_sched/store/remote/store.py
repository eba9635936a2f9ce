"""The `Store` of a joined worker. Each call is one request to a scheduler's gateway."""

import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import Protocol

from serviced_sched.model.errors import BadInput
from serviced_sched.security.identity_folder import IdentityFolder
from serviced_sched.store.interface import (
    Conflict,
    Feed,
    Operation,
    Record,
    Scope,
    StoreUnavailable,
    check_commit,
    checked_keys,
)
from serviced_sched.store.remote import protocol
from serviced_sched.store.remote.protocol import MAX_KEYS, Done, Outcome, Request

# This is called with keys that have changed, or with None when the connection comes or goes.
OnStale = Callable[[Collection[str] | None], None]

_ERRORS: dict[str, type[Exception]] = {
    "conflict": Conflict,
    "not allowed": protocol.NotAllowed,
    "not carried out": protocol.NotCarriedOut,
}


class Channel(Protocol):
    """Carries requests to a gateway, and stays connected to one by itself."""

    def check_connected(self) -> None:
        """Raises StoreUnavailable, with the cause, if there is no connection."""

    def call(self, request: Request) -> Outcome: ...

    def close(self) -> None: ...


def _open_websocket(folder: IdentityFolder, session_timeout: float, on_stale: OnStale) -> Channel:
    from serviced_sched.store.remote.channel import WebSocketChannel

    return WebSocketChannel(folder, session_timeout, on_stale)


class RemoteStore:
    """Connects in the background, and wakes its feeds when it has.

    It reaches only what `agent/gateway/policy.py` allows, and its feeds follow only keys.
    """

    def __init__(
        self,
        folder: IdentityFolder,
        session_timeout: float,
        open_channel: Callable[[IdentityFolder, float, OnStale], Channel] = _open_websocket,
    ) -> None:
        if not session_timeout > 0:
            raise BadInput(f"{session_timeout:g} is not a session timeout; use seconds, such as 10")
        self._feeds_lock = threading.Lock()
        self._feeds: list[_RemoteFeed] = []
        self._channel = open_channel(folder, session_timeout, self._mark_stale)

    def read(self, keys: Iterable[str]) -> dict[str, Record]:
        done = _read(self._channel, checked_keys(keys), watch=False)
        if done.withheld:
            raise protocol.NotAllowed(f"this host runs nothing that needs {done.withheld[0]}")
        return done.records

    def commit(self, operations: Sequence[Operation]) -> None:
        check_commit(operations)
        _call(self._channel, protocol.Commit(tuple(map(protocol.Write.of, operations))))

    def secret(self, name: str) -> bytes | None:
        """Returns the value of the secret APP.NAME, which the scheduler decrypts, if it exists."""
        record = _call(self._channel, protocol.ReadSecret(name)).records.get(name)
        return record.data if record else None

    def feed(
        self,
        wake: Callable[[], None],
        *,
        folders: Collection[str] = (),
        keys: Collection[str] = (),
        atomic: Collection[str] = (),
    ) -> Feed:
        scope = Scope(folders, keys, atomic)
        if scope.folders:
            raise protocol.NotAllowed("a worker cannot list the cluster's records; ask a scheduler")
        feed = _RemoteFeed(self._channel, scope, wake)
        with self._feeds_lock:
            self._feeds = [*(other for other in self._feeds if not other.is_closed), feed]
        wake()
        return feed

    def close(self) -> None:
        with suppress(StoreUnavailable):  # Then the session ends after its timeout.
            self._channel.call(protocol.Goodbye())
        self._channel.close()

    def _mark_stale(self, keys: Collection[str] | None) -> None:
        for feed in self._feeds:
            feed.mark_stale(keys)


class _RemoteFeed:
    """A notice only marks a key as stale. The next poll reads it, and asks for another notice.

    A key that is withheld counts as unchanged, and stays stale, so each poll asks for it again.
    """

    def __init__(self, channel: Channel, scope: Scope, wake: Callable[[], None]) -> None:
        self.is_closed = False
        self._channel, self._scope, self._wake = channel, scope, wake
        self._lock = threading.Lock()
        self._stale = set(scope.keys)
        self._reported: dict[str, int] = {}  # by key: the hash of the record that a poll returned

    def mark_stale(self, keys: Collection[str] | None) -> None:
        followed = self._scope.keys if keys is None else self._scope.keys.intersection(keys)
        with self._lock:
            self._stale |= followed
        if not self.is_closed and (keys is None or self._scope.is_urgent(followed)):
            self._wake()

    def poll(self, *, fresh: bool = False) -> dict[str, Record | None]:
        if self.is_closed:
            raise StoreUnavailable("the feed is closed")
        self._channel.check_connected()
        with self._lock:
            stale, self._stale = sorted(self._scope.keys if fresh else self._stale), set()
        if not stale:
            return {}
        try:
            done = _read(self._channel, stale, watch=True)
        except BaseException:
            with self._lock:
                self._stale.update(stale)
            raise
        with self._lock:
            self._stale.update(done.withheld)
        records, changes = done.records, dict[str, Record | None]()
        for key in sorted(set(stale).difference(done.withheld)):
            if key not in records:
                if self._reported.pop(key, None) is not None:
                    changes[key] = None
            elif (fingerprint := hash(records[key])) != self._reported.get(key):
                self._reported[key], changes[key] = fingerprint, records[key]
        return changes

    def mute(self, folders: Collection[str]) -> None:
        self._scope.muted = folders

    def close(self) -> None:
        self.is_closed = True


def _read(channel: Channel, keys: Sequence[str], *, watch: bool) -> Done:
    records, withheld = dict[str, Record](), list[str]()
    for start in range(0, len(keys) or 1, MAX_KEYS):
        done = _call(channel, protocol.Read(tuple(keys[start : start + MAX_KEYS]), watch))
        records |= done.records
        withheld += done.withheld
    return Done(records, tuple(withheld))


def _call(channel: Channel, request: Request) -> Done:
    outcome = channel.call(request)
    if isinstance(outcome, protocol.Failed):
        raise _ERRORS.get(outcome.kind, StoreUnavailable)(outcome.text)
    return outcome
