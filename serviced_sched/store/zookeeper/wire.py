"""A connection's socket as kazoo sees it: buffered, and with the watch events taken out.

kazoo knows only watches that fire once, and spends four system calls on each message.
"""

import socket
import ssl
import struct
from collections.abc import Callable
from contextlib import suppress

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
