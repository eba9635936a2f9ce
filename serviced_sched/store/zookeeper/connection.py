"""Sends requests to ZooKeeper, so that they can neither hang nor pile up.

A `Client` wraps kazoo, and outlasts reconnections. A `Connection` lasts until the next disconnect.
An `Inbox` collects what one connection has learnt for one feed.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

from kazoo.client import KazooClient
from kazoo.exceptions import KazooException, NoAuthError, NoNodeError
from kazoo.handlers.threading import KazooTimeoutError
from kazoo.retry import KazooRetry

from serviced_sched.store.interface import Record, Scope, StoreUnavailable, folder_of
from serviced_sched.store.zookeeper.config import EnsembleAddress, StoreDenied
from serviced_sched.store.zookeeper.protocol import (
    Commit,
    Failure,
    Handler,
    Reading,
    Readings,
    ReadMany,
    Sync,
    Watch,
    send,
)

Request = Callable[[], Any]  # calls one of kazoo's *_async methods
SessionId = tuple[int, bytes]  # the session's number and password

DENIED = object()  # stands for the reply to a request that an ACL forbids

# kazoo blocks its caller, with no timeout, once about 278 requests are queued. Those of a dropped
# connection count until the next has cleared them away, so two connections' worth must fit.
_MAX_IN_FLIGHT = 128
_MAX_IN_FLIGHT_PER_CALL = 96  # so that a long read leaves room for other threads
_READ_AT_ONCE = 64  # records, each of which may be 1 MB
_MAX_RECONNECT_DELAY = 0.25  # kazoo's default of an hour would let sessions expire

_kazoo_log = logging.getLogger(f"{__name__}.kazoo")
_kazoo_log.setLevel(logging.ERROR)  # it warns at every attempt to connect


class Client:
    """A kazoo client. It reconnects by itself, with a new session if the old one has expired."""

    def __init__(
        self,
        address: EnsembleAddress,
        session_timeout: float,
        resume: SessionId | None,
        on_error: Callable[[StoreDenied], None],
    ) -> None:
        security = address.security
        # Half of the session is for noticing a silent server, and half for resuming on another.
        self.reply_timeout = session_timeout / 2
        self._session_timeout = session_timeout
        servers = _attempts(address)
        self.handler = Handler(security, session_timeout / len(servers), on_error)
        self.kazoo = KazooClient(
            hosts=",".join(servers),
            randomize_hosts=not address.is_managed,
            timeout=session_timeout,
            client_id=resume,
            handler=self.handler,
            # kazoo presents these on each connection, before any request.
            auth_data=[("digest", f"{security.user}:{each}") for each in security.own_passwords],
            connection_retry=KazooRetry(max_tries=-1, delay=0.05, max_delay=_MAX_RECONNECT_DELAY),
            logger=_kazoo_log,
        )

    def set_servers(self, address: EnsembleAddress) -> None:
        """Applies from the next time that it connects."""
        servers = _attempts(address)
        self.handler.connect_timeout = self._session_timeout / len(servers)
        self.kazoo.set_hosts(",".join(servers))

    def abandon(self) -> None:
        """Stops without telling the server, so that another client can resume the session."""
        self.handler.disconnect_for_good()
        self._stop_in_background()

    def end_session(self) -> None:
        """Stops, and waits a limited time for the server to confirm, if there is one."""
        stopping = self._stop_in_background()
        if self.kazoo.connected:
            stopping.join(self.reply_timeout)
        self.handler.disconnect_for_good()

    def _stop_in_background(self) -> threading.Thread:
        # kazoo's stop() waits without limit for its threads, which may be resolving a name.
        def stop() -> None:
            self.kazoo.stop()
            self.kazoo.close()

        thread = threading.Thread(target=stop, name="zookeeper-stop", daemon=True)
        thread.start()
        return thread


def _attempts(address: EnsembleAddress) -> tuple[str, ...]:
    """Returns the servers to list, so that no attempt to connect can use up the session.

    A server that is starting can accept and never answer. kazoo gives a handshake one share of the
    session for each server listed.
    """
    return address.servers * 3 if len(address.servers) == 1 else address.servers


class Inbox:
    """Collects the changes that one connection has learnt for one feed, in the server's order.

    ZooKeeper sends all the events of a commit before any reply that shows that commit. So while no
    atomic key is stale, the known atomic records show only whole commits.
    """

    def __init__(self, scope: Scope, wake: Callable[[], None]) -> None:
        self._scope, self._wake = scope, wake
        self._lock = threading.Lock()
        self._stale: set[str] = set()  # keys that changed since they were last read or written
        self._known: dict[str, Reading | None] = {}

    def add_changes(self, changed: Collection[str], written: Readings) -> None:
        """`written` comes from a commit over this connection, which is later than `changed`."""
        stale, known = self._scope.select(changed), self._scope.select(written)
        if stale or known:
            with self._lock:
                self._stale.update(stale)
                self._stale.difference_update(known)
                self._known.update((key, written[key]) for key in known)
            if self._scope.is_urgent(chain(stale, known)):
                self._wake()

    def add_readings(self, read: Readings) -> None:
        with self._lock:
            self._stale.difference_update(read)
            self._known.update(read)

    def mark_stale(self, keys: Collection[str]) -> None:
        with self._lock:
            self._stale.update(keys)

    def stale(self, *, only_atomic: bool = False) -> list[str]:
        with self._lock:
            return [key for key in self._stale if not only_atomic or self._is_atomic(key)]

    def take_consistent(self) -> dict[str, Reading | None] | None:
        """Returns all known records, or None if they might show part of a commit."""
        with self._lock:
            if any(map(self._is_atomic, self._stale)):
                return None
            known, self._known = self._known, {}
            return known

    def take_non_atomic(self) -> dict[str, Reading | None]:
        """Returns the known records outside the atomic folders."""
        with self._lock:
            keys = [key for key in self._known if not self._is_atomic(key)]
            return {key: self._known.pop(key) for key in keys}

    def _is_atomic(self, key: str) -> bool:
        return folder_of(key) in self._scope.atomic


class Connection:
    """One unbroken connection to a server. Watches last exactly as long as it does.

    `on_denied` is called with each refusal, and with whether this client is locked out altogether.
    """

    def __init__(
        self,
        client: Client,
        address: EnsembleAddress,
        on_denied: Callable[[StoreDenied, bool], None],
    ) -> None:
        self._on_denied = on_denied
        self.kazoo = client.kazoo
        self.is_open = True
        self._address = address
        assert client.handler.wire
        self._wire = client.handler.wire
        self._wire.on_events = self._deliver_changes
        self._inboxes: set[Inbox] = set()
        self._reply_timeout = client.reply_timeout
        self._permits = threading.Semaphore(_MAX_IN_FLIGHT)

    def exchange(self, requests: Iterable[Request], *, may_be_denied: bool = False) -> list[Any]:
        """Pipelines the requests, and returns their replies, with None for a missing znode.

        With `may_be_denied`, the reply is DENIED if the ACL forbids a znode but allows the root.
        """
        replies = self._pipeline(requests)
        if any(reply is DENIED for reply in replies):
            if not may_be_denied:
                raise self.denial("read or change some znodes")
            self.check_password()
        return replies

    def denial(self, action: str, under: str = "") -> StoreDenied:
        """Reports a refused action, and returns the error to raise.

        ZooKeeper lets any password connect, so this first checks whether the password is wrong.
        """
        self.check_password()
        who, root = self._address.security.user or "agent", under or self._address.root or "/"
        problem = f"ZooKeeper does not let {who}s {action} under {root}"
        fix = "start a scheduler that has the passwords, which creates the cluster and repairs ACLs"
        return self.report(StoreDenied(problem, fix))

    def report(self, denial: StoreDenied, *, locked_out: bool = False) -> StoreDenied:
        self._on_denied(denial, locked_out)
        return denial

    def check_password(self) -> None:
        """Raises LockedOut if this client may not even read the root."""
        root = self._address.root or "/"
        if self._pipeline([partial(self.kazoo.get_async, root)]) == [DENIED]:
            raise self.report(self._address.security.locked_out(root), locked_out=True)

    def _pipeline(self, requests: Iterable[Request]) -> list[Any]:
        replies = []
        in_flight: deque[Any] = deque()
        held = 0
        try:
            for request in requests:
                # Waiting for a permit while holding some could deadlock, so reuse one instead.
                if held < _MAX_IN_FLIGHT_PER_CALL and self._permits.acquire(blocking=not held):
                    held += 1
                else:
                    replies.append(self._reply(in_flight.popleft()))
                self.check_open()  # Otherwise kazoo would keep it for the next connection.
                in_flight.append(request())
            replies.extend(map(self._reply, in_flight))
        except KazooException as error:
            raise self.request_error(error) from error
        finally:
            if held:
                self._permits.release(held)
        return replies

    def sync(self) -> Any:
        """Sends a request after which this server shows every commit acknowledged so far."""
        return self._send(Sync(self._deliver_changes))

    def read(
        self, keys: Collection[str], on_read: Callable[[Readings], None], *, fresh: bool = False
    ) -> Readings:
        """Reads the keys. `on_read` is given each reply, in order with the watch events."""

        def on_reply(records: Readings) -> None:
            self._deliver_changes()
            on_read(records)

        listed, root = list(keys), self._address.root
        groups = (listed[n : n + _READ_AT_ONCE] for n in range(0, len(listed), _READ_AT_ONCE))
        reads = [partial(self._send, ReadMany(root, group, on_reply)) for group in groups]
        records: dict[str, Reading | None] = {}
        replies = self.exchange([self.sync, *reads])[1:] if fresh else self.exchange(reads)
        for reply in replies:
            records |= reply
        return records

    def commit(
        self, parts: Sequence[bytes], written: Mapping[str, Record | None]
    ) -> Failure | None:
        def on_reply(zxid: int) -> None:
            self._deliver_changes(
                {key: record and (record, zxid) for key, record in written.items()}
            )

        request = Commit(parts, on_reply)
        failures: list[Failure] = self.exchange([partial(self._send, request)])[0]
        return failures[0] if failures else None

    def watch(self, inbox: Inbox, folders_and_keys: Iterable[str]) -> None:
        self._inboxes.add(inbox)
        paths = map(self._address.path, folders_and_keys)
        self.exchange(partial(self._send, Watch(path)) for path in paths)

    def unwatch(self, inbox: Inbox) -> None:
        self._inboxes.discard(inbox)

    def _send(self, request: object) -> Any:
        return send(self.kazoo, request)

    def _deliver_changes(self, written: Readings | None = None) -> None:
        """Gives the watch events to the inboxes. It runs on the thread that reads the socket."""
        written = written or {}
        names = set(map(self._address.key_or_folder, self._wire.take_events())) - written.keys()
        changed = {name for name in names if name.count("/") == 1}
        if changed or written:
            for inbox in tuple(self._inboxes):
                inbox.add_changes(changed, written)

    def check_open(self) -> None:
        if not (self.is_open and self.kazoo.connected):
            raise StoreUnavailable(f"lost the connection to ZooKeeper at {self._address}")

    def request_error(self, error: Exception) -> StoreUnavailable:
        kind = type(error).__name__  # kazoo's errors have no message
        return StoreUnavailable(f"a request to ZooKeeper at {self._address} failed with {kind}")

    def _reply(self, result: Any) -> Any:
        try:
            return result.get(timeout=self._reply_timeout)
        except NoNodeError:
            return None
        except NoAuthError:
            return DENIED
        except KazooTimeoutError:
            # kazoo does not ping while requests flow, so it would never notice a silent server.
            # Disconnecting makes it fail all that is pending, and resume the session elsewhere.
            self.is_open = False
            self._wire.disconnect()
            raise StoreUnavailable(
                f"ZooKeeper at {self._address} did not answer in {self._reply_timeout:g} s"
            ) from None
