"""Shares the process's open files, so that no kind of caller can lock out another.

Idle connections get a quarter of them, and joined hosts get half. The rest is for the requests that
are being answered, and for the agent's own work.
"""

import resource
import socket
from asyncio import sslproto
from contextlib import suppress
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

STATE_KEY = "connection"

_MAX_IDLE = 4096  # however many files it may open, since each connection takes memory

# asyncio gives each TLS connection a buffer of 256 KiB, and has no setting for it.
sslproto.SSLProtocol.max_size = 32 * 1024


def open_file_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


class _Connection(socket.socket):
    listener: "Listener"

    def close(self) -> None:
        self.listener.idle.pop(self.fileno(), None)
        super().close()


class Listener(socket.socket):
    """Makes room for a new connection by ending the one that has been idle for longest.

    It works below TLS, so a handshake that never finishes counts too. Only the server's thread may
    use it.
    """

    def __init__(self, original: socket.socket) -> None:
        super().__init__(fileno=original.dup().detach())
        self.idle: dict[int, _Connection] = {}  # by file descriptor, oldest first
        self._original = original
        self._max_idle = min(open_file_limit() // 4, _MAX_IDLE)

    def accept(self) -> tuple[socket.socket, Any]:
        if len(self.idle) > self._max_idle:
            with suppress(OSError):
                self.idle.pop(next(iter(self.idle))).shutdown(socket.SHUT_RDWR)
            raise BlockingIOError  # The event loop closes that one before it accepts more.
        accepted, address = super().accept()
        connection = self.idle[accepted.fileno()] = _Connection(fileno=accepted.fileno())
        accepted.detach()
        connection.listener = self
        return connection, address

    def close(self) -> None:
        self._original.close()
        super().close()


class KeepWhileInUse:
    """Keeps a connection off its listener's idle list while a route serves it."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection: _Connection | None = scope.get("state", {}).get(STATE_KEY)
        if connection:
            connection.listener.idle.pop(connection.fileno(), None)
        try:
            await self._app(scope, receive, send)
        finally:
            if connection and connection.fileno() >= 0:
                connection.listener.idle[connection.fileno()] = connection
