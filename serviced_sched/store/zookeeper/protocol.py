"""Requests that kazoo lacks, or makes too slowly. They need ZooKeeper 3.6.

kazoo calls `deserialize` on the thread that reads the socket, so each `heard` is called in the
order in which the server spoke.

A connection's socket as kazoo sees it: buffered, and with the watch events taken out.

kazoo knows only watches that fire once, and spends four system calls on each message.

kazoo's sockets, made here so that they can be hung up on and their failures told apart.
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

from kazoo.exceptions import EXCEPTIONS, NoAuthError, NoNodeError
from kazoo.handlers.threading import SequentialThreadingHandler
from kazoo.security import ACL

from serviced_sched.security.tls import speaks_tls, tls_error_behind
from serviced_sched.store.interface import Record
from serviced_sched.store.zookeeper.config import Security, StoreDenied, wants_tls

_INT = struct.Struct("!i")
_HEADER = struct.Struct("!i?i")  # of one part: its type, whether it is the end, and its error
_REPLY = struct.Struct("!4xq")  # its zxid: that of the commit, if it answers one
_STAT = struct.Struct("!8xq16xi32x")  # the zxid of the last write, and the version
_END = _HEADER.pack(-1, True, -1)
_FAILED = -1
_CREATE, _DELETE, _GET, _SET, _CHECK = (_HEADER.pack(kind, False, -1) for kind in (1, 2, 4, 5, 13))
_PERSISTENT_AND_RECURSIVE = _INT.pack(1)

Reading = tuple[Record, int]  # with its write's zxid, as versions restart when a znode is remade
Readings = Mapping[str, Reading | None]

HIDDEN: Reading = Record(b"", 0), 0  # in place of a record that may not be read


def create(path: str, data: bytes, acl: Sequence[ACL], ephemeral: bool) -> bytes:
    entries = b"".join(map(_entry, acl))
    parts = _text(path), _INT.pack(len(data)), data, _INT.pack(len(acl)), entries
    return b"".join((_CREATE, *parts, _INT.pack(ephemeral)))


def replace(path: str, data: bytes, version: int) -> bytes:
    return b"".join((_SET, _text(path), _INT.pack(len(data)), data, _INT.pack(version)))


def delete(path: str, version: int) -> bytes:
    return _DELETE + _text(path) + _INT.pack(version)


def check(path: str, version: int) -> bytes:
    return _CHECK + _text(path) + _INT.pack(version)


class Failure(NamedTuple):
    position: int  # of the part that caused it
    error: Exception


class Commit:
    """Its reply lists its one Failure, if any: kazoo wants a list. Else `heard` gets its zxid."""

    type = 14

    def __init__(self, parts: Sequence[bytes], heard: Callable[[int], None]) -> None:
        self._parts, self._heard = parts, heard

    def serialize(self) -> bytes:
        return b"".join((*self._parts, _END))

    def deserialize(self, reply: bytes, at: int) -> list[Failure]:
        if _HEADER.unpack_from(reply, at)[0] != _FAILED:
            self._heard(_REPLY.unpack_from(reply)[0])
            return []
        size = _HEADER.size + _INT.size
        codes = (_HEADER.unpack_from(reply, at + n * size)[2] for n in range(len(self._parts)))
        return [next(Failure(n, EXCEPTIONS[code]()) for n, code in enumerate(codes) if code)]


class ReadMany:
    """Its reply has each key's reading, None or HIDDEN."""

    type = 22

    def __init__(self, root: str, keys: Sequence[str], heard: Callable[[Readings], None]) -> None:
        self._root, self._keys, self._heard = root, keys, heard

    def serialize(self) -> bytes:
        return b"".join(_GET + _text(f"{self._root}/{key}") + b"\0" for key in self._keys) + _END

    def deserialize(self, reply: bytes, at: int) -> Readings:
        records: dict[str, Reading | None] = {}
        for key in self._keys:
            kind, _, code = _HEADER.unpack_from(reply, at)
            (length,) = _INT.unpack_from(reply, at + _HEADER.size)
            at += _HEADER.size + _INT.size
            if kind != _FAILED:
                end = at + max(length, 0)  # -1 for a znode that was made with no data
                zxid, version = _STAT.unpack_from(reply, end)
                records[key] = Record(reply[at:end], version), zxid
                at = end + _STAT.size
            elif code in (NoNodeError.code, NoAuthError.code):
                records[key] = HIDDEN if code == NoAuthError.code else None
            else:
                raise EXCEPTIONS[code]()
        self._heard(records)
        return records


class Watch:
    """From its reply on, every change at or below the path makes an event. It need not exist."""

    type = 106

    def __init__(self, path: str) -> None:
        self._path = path

    def serialize(self) -> bytes:
        return _text(self._path) + _PERSISTENT_AND_RECURSIVE

    def deserialize(self, reply: bytes, at: int) -> bool:
        return True


class Sync:
    """After it, this server shows every commit that had been acknowledged to anyone."""

    type = 9

    def __init__(self, heard: Callable[[], None]) -> None:
        self._heard = heard

    def serialize(self) -> bytes:
        return _text("/")

    def deserialize(self, reply: bytes, at: int) -> bool:
        self._heard()
        return True


def _text(text: str) -> bytes:
    data = text.encode()
    return _INT.pack(len(data)) + data


@lru_cache(maxsize=32)
def _entry(entry: ACL) -> bytes:
    return _INT.pack(entry.perms) + _text(entry.id.scheme) + _text(entry.id.id)


_FRAME = struct.Struct("!Ii")  # its length, and the id of the request that it answers
_EVENT_ID = -1
_EVENT_PATH_AT = 32
_READ_AT_ONCE = 64 * 1024


class Wire:
    """Only `hang_up` may be called from another thread than kazoo's.

    While a reply is awaited, events are held until it has been read. It may be that of the very
    commit that caused them, which then tells all that they would.
    """

    def __init__(self, connected: socket.socket, on_alert: Callable[[ssl.SSLError], None]) -> None:
        self.on_events: Callable[[], None] = lambda: None
        self.fileno, self.setblocking = connected.fileno, connected.setblocking
        self.close = connected.close
        self._socket, self._on_alert = connected, on_alert
        self._received = bytearray()
        self._reply = memoryview(b"")  # what kazoo has yet to read of one
        self._events: list[str] = []
        self._awaited = 0
        self._has_replied = self._has_heard = self._has_ended = False

    def take_events(self) -> list[str]:
        """The paths that changed before the reply that is being read."""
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
        """Whether `recv` would give part of a reply, or the end."""
        if not self._reply:
            self._find_reply()
        return bool(self._reply) or self._has_ended

    def pull(self) -> None:
        """For when the system says that the socket is readable."""
        try:
            # More than a TLS record, so that none of one is left where the system cannot see it.
            data = self._socket.recv(_READ_AT_ONCE)
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
            return
        except ssl.SSLError as error:
            if not self._has_heard:  # TLS 1.3 judges a client's certificate after the handshake
                self._on_alert(error)
            raise
        self._received += data
        self._has_heard, self._has_ended = True, not data

    def hang_up(self) -> None:
        with suppress(OSError):  # kazoo has closed it already
            # A TLS socket's own method turns encryption off first, under a thread that is writing.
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


_FRUITLESS_CONNECTIONS = 3  # after which it is worth asking whether the port is for TLS


class Handler(SequentialThreadingHandler):  # type: ignore[misc]
    """Keeps hold of kazoo's socket: kazoo has no way to drop a connection but keep its session.

    kazoo's own TLS trusts the system's authorities besides the given one, and hides its errors.
    """

    def __init__(
        self, security: Security, connect_timeout: float, on_trouble: Callable[[StoreDenied], None]
    ) -> None:
        super().__init__()
        self._security, self._on_trouble = security, on_trouble
        self._connect_timeout = connect_timeout
        self._severed = False
        self._connections = 0
        self.has_had_session = False
        self.wire: Wire | None = None

    def create_connection(self, address: tuple[str, int], hostname: str, **_: Any) -> Wire:
        port = address[1]
        plain = super().create_connection(address=address, timeout=self._connect_timeout)
        try:
            created = self._security.secured(plain, hostname, port)
        except StoreDenied as denial:
            self._on_trouble(denial)
            raise ConnectionAbortedError from denial  # so that kazoo tries the next server
        self.wire = wire = Wire(created, partial(self._report_alert, hostname, port))
        self._connections += 1
        is_fruitless = self._connections == _FRUITLESS_CONNECTIONS and not self.has_had_session
        if self._severed:
            wire.hang_up()
        elif is_fruitless and not isinstance(created, ssl.SSLSocket):
            threading.Thread(target=self._suspect_tls, args=(hostname, port), daemon=True).start()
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
                wire.pull()
        return [wire] * wire.pending() + others, [], []

    def sever(self) -> None:
        """Hang up now, and on every later connection before a request is sent."""
        self._severed = True
        if self.wire:
            self.wire.hang_up()

    def _report_alert(self, host: str, port: int, error: ssl.SSLError) -> None:
        if tls_error_behind(error):
            self._on_trouble(self._security.handshake_failure(error, host, port))

    def _suspect_tls(self, host: str, port: int) -> None:
        if speaks_tls(host, port, self._connect_timeout):
            self._on_trouble(wants_tls(host, port))
