"""kazoo's sockets, made here so that they can be hung up on and their failures told apart."""

import socket
import ssl
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from kazoo.handlers.threading import SequentialThreadingHandler

from serviced_sched.model.tls import speaks_tls, tls_error_behind
from serviced_sched.store.zookeeper_security import Security, StoreDenied, wants_tls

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
        self.current_socket: socket.socket | None = None

    def create_connection(self, address: tuple[str, int], hostname: str, **_: Any) -> socket.socket:
        port = address[1]
        plain = super().create_connection(address=address, timeout=self._connect_timeout)
        try:
            created = self._security.secured(plain, hostname, port)
        except StoreDenied as denial:
            self._on_trouble(denial)
            raise ConnectionAbortedError from denial  # so that kazoo tries the next server
        self.current_socket = created
        self._connections += 1
        if self._severed:
            hang_up(created)
        elif isinstance(created, ssl.SSLSocket):
            self._report_alerts(created, hostname, port)
        elif self._connections == _FRUITLESS_CONNECTIONS and not self.has_had_session:
            threading.Thread(target=self._suspect_tls, args=(hostname, port), daemon=True).start()
        return created

    def select(self, readers: list[Any], *others: Any) -> Any:
        """One TLS record may hold several replies, and the system knows nothing of those left."""
        if decrypted := [s for s in readers if isinstance(s, ssl.SSLSocket) and s.pending()]:
            return decrypted, [], []
        return super().select(readers, *others)

    def sever(self) -> None:
        """Hang up now, and on every later connection before a request is sent."""
        self._severed = True
        hang_up(self.current_socket)

    def _report_alerts(self, secured: ssl.SSLSocket, host: str, port: int) -> None:
        """Under TLS 1.3, a server judges the client's certificate after the handshake has ended."""

        def first_recv(size: int) -> bytes:
            try:
                received = ssl.SSLSocket.recv(secured, size)
            except ssl.SSLError as error:
                if tls_error_behind(error):
                    self._on_trouble(self._security.handshake_failure(error, host, port))
                raise
            del secured.recv
            return received

        secured.recv = first_recv  # type: ignore[assignment, method-assign]

    def _suspect_tls(self, host: str, port: int) -> None:
        if speaks_tls(host, port, self._connect_timeout):
            self._on_trouble(wants_tls(host, port))


def hang_up(connected: socket.socket | None) -> None:
    if connected:
        with suppress(OSError):  # kazoo has closed it already
            # A TLS socket's own method turns encryption off first, under a thread that is writing.
            socket.socket.shutdown(connected, socket.SHUT_RDWR)
