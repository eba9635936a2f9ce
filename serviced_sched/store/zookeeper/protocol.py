"""Speaks ZooKeeper's wire protocol where kazoo does not, or is too slow.

This is the only module that may use kazoo's private parts, which is why kazoo's version is pinned.
It has three parts:

- Requests that kazoo lacks, or builds too slowly. They need ZooKeeper 3.6. kazoo calls their
  `deserialize` on the thread that reads the socket, so each `on_reply` is called in the order in
  which the server sent the replies.
- `Wire`, the socket as kazoo sees it. It is buffered, and takes out the watch events. kazoo knows
  only watches that fire once, and makes four system calls for each message.
- `Handler`, which opens kazoo's sockets, so that we can disconnect them and see why they fail.
"""

import select
import socket
import ssl
import struct
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

from kazoo.client import KazooClient
from kazoo.exceptions import EXCEPTIONS, NoAuthError, NoNodeError
from kazoo.handlers.threading import SequentialThreadingHandler
from kazoo.protocol.serialization import Close, Connect
from kazoo.security import ACL

from serviced_sched.security.tls import speaks_tls, tls_error_behind
from serviced_sched.store.interface import Record
from serviced_sched.store.zookeeper.config import Security, StoreDenied, tls_required

_INT = struct.Struct("!i")
_HEADER = struct.Struct("!i?i")  # one part's type, whether it is the end, and its error code
_REPLY = struct.Struct("!4xq")  # a reply's zxid, which for a commit is that commit's
_STAT = struct.Struct("!8xq16xi32x")  # the zxid of the last write, and the version
_END = _HEADER.pack(-1, True, -1)
_FAILED = -1
_CREATE, _DELETE, _GET, _SET, _CHECK = (_HEADER.pack(kind, False, -1) for kind in (1, 2, 4, 5, 13))
_PERSISTENT_AND_RECURSIVE = _INT.pack(1)

_FRAME = struct.Struct("!Ii")  # a message's length, and the id of the request that it answers
_EVENT_ID = -1
_EVENT_PATH_AT = 32
_RECEIVE_BYTES = 64 * 1024
_FAILED_CONNECTIONS = 3  # After this many, the handler checks whether the port needs TLS.

# A record with the zxid of its last write. Versions alone restart when a znode is created again.
Reading = tuple[Record, int]
Readings = Mapping[str, Reading | None]

HIDDEN: Reading = Record(b"", 0), 0  # stands for a record that the ACL hides


def send(kazoo: KazooClient, request: object) -> Any:
    """Sends one of the requests below, and returns kazoo's pending result."""
    result = kazoo.handler.async_result()
    kazoo._call(request, result)  # kazoo has no public way to add a kind of request.
    return result


def open_session(timeout_milliseconds: int) -> bytes:
    """Returns the message that asks for a new session, for use on a socket without kazoo."""
    request = bytes(Connect(0, 0, timeout_milliseconds, 0, bytes(16), False).serialize())
    return _INT.pack(len(request)) + request


def close_session() -> bytes:
    """Returns the message that ends a session, for use on a socket without kazoo."""
    request = _INT.pack(1) + _INT.pack(Close.type)  # its number, and its type
    return _INT.pack(len(request)) + request


def create(path: str, data: bytes, acl: Sequence[ACL], ephemeral: bool) -> bytes:
    entries = b"".join(map(_pack_acl_entry, acl))
    parts = _pack_text(path), _INT.pack(len(data)), data, _INT.pack(len(acl)), entries
    return b"".join((_CREATE, *parts, _INT.pack(ephemeral)))


def replace(path: str, data: bytes, version: int) -> bytes:
    return b"".join((_SET, _pack_text(path), _INT.pack(len(data)), data, _INT.pack(version)))


def delete(path: str, version: int) -> bytes:
    return _DELETE + _pack_text(path) + _INT.pack(version)


def check(path: str, version: int) -> bytes:
    return _CHECK + _pack_text(path) + _INT.pack(version)


class Failure(NamedTuple):
    position: int  # of the part that caused it
    error: Exception


class Commit:
    """Applies all of its parts, or none.

    On success, `on_reply` is given the zxid, and the reply is an empty list. Otherwise the reply is
    a list of one Failure. kazoo requires a list.
    """

    type = 14

    def __init__(self, parts: Sequence[bytes], on_reply: Callable[[int], None]) -> None:
        self._parts, self._on_reply = parts, on_reply

    def serialize(self) -> bytes:
        return b"".join((*self._parts, _END))

    def deserialize(self, reply: bytes, offset: int) -> list[Failure]:
        if _HEADER.unpack_from(reply, offset)[0] != _FAILED:
            self._on_reply(_REPLY.unpack_from(reply)[0])
            return []
        size = _HEADER.size + _INT.size
        codes = (_HEADER.unpack_from(reply, offset + n * size)[2] for n in range(len(self._parts)))
        return [next(Failure(n, EXCEPTIONS[code]()) for n, code in enumerate(codes) if code)]


class ReadMany:
    """Reads many records. The reply has a Reading, None or HIDDEN for each key."""

    type = 22

    def __init__(
        self, root: str, keys: Sequence[str], on_reply: Callable[[Readings], None]
    ) -> None:
        self._root, self._keys, self._on_reply = root, keys, on_reply

    def serialize(self) -> bytes:
        return (
            b"".join(_GET + _pack_text(f"{self._root}/{key}") + b"\0" for key in self._keys) + _END
        )

    def deserialize(self, reply: bytes, offset: int) -> Readings:
        records: dict[str, Reading | None] = {}
        for key in self._keys:
            kind, _, code = _HEADER.unpack_from(reply, offset)
            (length,) = _INT.unpack_from(reply, offset + _HEADER.size)
            offset += _HEADER.size + _INT.size
            if kind != _FAILED:
                end = offset + max(length, 0)  # -1 for a znode that was made with no data
                zxid, version = _STAT.unpack_from(reply, end)
                records[key] = Record(reply[offset:end], version), zxid
                offset = end + _STAT.size
            elif code in (NoNodeError.code, NoAuthError.code):
                records[key] = HIDDEN if code == NoAuthError.code else None
            else:
                raise EXCEPTIONS[code]()
        self._on_reply(records)
        return records


class Watch:
    """Sets a persistent watch on a path and on everything below it. The path need not exist."""

    type = 106

    def __init__(self, path: str) -> None:
        self._path = path

    def serialize(self) -> bytes:
        return _pack_text(self._path) + _PERSISTENT_AND_RECURSIVE

    def deserialize(self, reply: bytes, offset: int) -> bool:
        return True


class Sync:
    """Makes this server catch up with every commit that has been acknowledged to anyone."""

    type = 9

    def __init__(self, on_reply: Callable[[], None]) -> None:
        self._on_reply = on_reply

    def serialize(self) -> bytes:
        return _pack_text("/")

    def deserialize(self, reply: bytes, offset: int) -> bool:
        self._on_reply()
        return True


class Wire:
    """A buffered socket for kazoo. Other threads than kazoo's may call only `disconnect`.

    While a reply is awaited, events are held back until it has been read. The reply may be to the
    commit that caused those events, and then the changed records need not be read again.
    """

    def __init__(self, connected: socket.socket, on_alert: Callable[[ssl.SSLError], None]) -> None:
        self.on_events: Callable[[], None] = lambda: None
        self.fileno, self.setblocking = connected.fileno, connected.setblocking
        self.close = connected.close
        self._socket, self._on_alert = connected, on_alert
        self._received = bytearray()
        self._reply = memoryview(b"")  # the part of a reply that kazoo has not read yet
        self._events: list[str] = []
        self._awaited = 0
        self._has_replied = self._has_received = self._has_ended = False

    def take_events(self) -> list[str]:
        """Returns the paths that changed before the reply that is being read."""
        events, self._events = self._events, []
        return events

    def send(self, rest_of_request: bytes) -> int:
        sent = self._socket.send(rest_of_request)
        self._awaited += sent == len(rest_of_request)
        return sent

    def recv(self, size: int) -> bytes:
        part, self._reply = self._reply[:size], self._reply[size:]
        return bytes(part)

    def pending(self) -> bool:
        """Returns whether `recv` would give part of a reply, or the end of the stream."""
        if not self._reply:
            self._find_reply()
        return bool(self._reply) or self._has_ended

    def read_socket(self) -> None:
        """Fills the buffer. Call it when the system says that the socket is readable."""
        try:
            # This asks for more than a TLS record, so that no data stays in the TLS layer's
            # buffer, where `poll` cannot see it.
            data = self._socket.recv(_RECEIVE_BYTES)
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
            return
        except ssl.SSLError as error:
            if not self._has_received:  # TLS 1.3 checks our certificate after the handshake.
                self._on_alert(error)
            raise
        self._received += data
        self._has_received, self._has_ended = True, not data

    def disconnect(self) -> None:
        with suppress(OSError):  # kazoo has already closed it.
            # A TLS socket's own method turns encryption off, even while a thread is writing.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def _find_reply(self) -> None:
        if self._has_replied and self._events:
            self.on_events()
        data, start = self._received, 0
        while not self._reply and start + _FRAME.size <= len(data):
            length, request = _FRAME.unpack_from(data, start)
            if (end := start + 4 + length) > len(data):
                break
            if request == _EVENT_ID:
                self._events.append(data[start + _EVENT_PATH_AT : end].decode())
            else:
                self._reply = memoryview(data[start:end])
                self._awaited -= 1
            start = end
        del data[:start]
        self._has_replied = bool(self._reply)
        if self._events and not (self._reply or self._awaited):
            self.on_events()


class Handler(SequentialThreadingHandler):  # type: ignore[misc]
    """Opens and keeps kazoo's socket, since kazoo cannot drop a connection and keep its session.

    It also starts TLS. kazoo's own TLS trusts the system's CAs as well as the given one, and hides
    its errors.
    """

    def __init__(
        self, security: Security, connect_timeout: float, on_error: Callable[[StoreDenied], None]
    ) -> None:
        super().__init__()
        self._security, self._on_error = security, on_error
        self.connect_timeout = connect_timeout
        self._is_disconnected_for_good = False
        self._connections = 0
        self.has_had_session = False
        self.wire: Wire | None = None

    def create_connection(self, address: tuple[str, int], hostname: str, **_: Any) -> Wire:
        port = address[1]
        plain = super().create_connection(address=address, timeout=self.connect_timeout)
        try:
            created = self._security.wrap_socket(plain, hostname, port)
        except StoreDenied as denial:
            self._on_error(denial)
            raise ConnectionAbortedError from denial  # so that kazoo tries the next server
        self.wire = wire = Wire(created, partial(self._report_alert, hostname, port))
        self._connections += 1
        keeps_failing = self._connections == _FAILED_CONNECTIONS and not self.has_had_session
        if self._is_disconnected_for_good:
            wire.disconnect()
        elif keeps_failing and not isinstance(created, ssl.SSLSocket):
            threading.Thread(target=self._check_for_tls, args=(hostname, port), daemon=True).start()
        return wire

    def select(self, readers: list[Any], writers: list[Any], _: Any, timeout: float) -> Any:
        """kazoo waits either to write to the wire, or to read from it and perhaps another."""
        wire, poller = self.wire, select.poll()
        assert wire
        if writers:
            poller.register(wire, select.POLLOUT)
            return [], writers if poller.poll(1000 * timeout) else [], []
        for reader in readers:
            poller.register(reader, select.POLLIN)
        deadline = time.monotonic() + timeout
        others: list[Any] = []
        while not (wire.pending() or others) and (left := deadline - time.monotonic()) > 0:
            fired = dict(poller.poll(1000 * left))
            others = [each for each in readers if each is not wire and each.fileno() in fired]
            if wire.fileno() in fired:
                wire.read_socket()
        return [wire] * wire.pending() + others, [], []

    def disconnect_for_good(self) -> None:
        """Disconnects now, and drops every later connection before a request is sent."""
        self._is_disconnected_for_good = True
        if self.wire:
            self.wire.disconnect()

    def _report_alert(self, host: str, port: int, error: ssl.SSLError) -> None:
        if tls_error_behind(error):
            self._on_error(self._security.handshake_failure(error, host, port))

    def _check_for_tls(self, host: str, port: int) -> None:
        if speaks_tls(host, port, self.connect_timeout):
            self._on_error(tls_required(host, port))


def _pack_text(text: str) -> bytes:
    data = text.encode()
    return _INT.pack(len(data)) + data


@lru_cache(maxsize=32)
def _pack_acl_entry(entry: ACL) -> bytes:
    return _INT.pack(entry.perms) + _pack_text(entry.id.scheme) + _pack_text(entry.id.id)
